//! Rotary frequencies, with the scalings that stretch them for long contexts.

use std::f64::consts::TAU;

use burn::tensor::backend::Backend;
use burn::tensor::{Tensor, TensorData};
use rollcage_kernels::Rotation;
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Default, Deserialize)]
pub(crate) struct RopeConfig {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    older_type: Option<String>,
    rope_theta: Option<f64>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<usize>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    attention_factor: Option<f64>,
    truncate: Option<bool>,
    mscale: Option<f64>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rope {
    /// Radians per position, for each pair of a head's dimensions.
    frequencies: Vec<f32>,
    amplitude: f32,
    /// All that those two are computed from. Their own last bits may differ between machines.
    settings: Value,
}

impl RopeConfig {
    fn kind(&self) -> &str {
        self.rope_type.as_deref().or(self.older_type.as_deref()).unwrap_or("default")
    }

    /// With what transformers takes from the rest of `config.json`.
    pub(crate) fn completed(
        mut self,
        original_length: Option<usize>,
        stated_length: usize,
    ) -> Self {
        let original = original_length.or(self.original_max_position_embeddings);
        self.original_max_position_embeddings = original;
        if self.kind() == "yarn" {
            self.factor =
                self.factor.or(original.map(|length| stated_length as f64 / length as f64));
        }
        self
    }

    /// Qwen's model cards turn YaRN on without raising `max_position_embeddings`.
    pub(crate) fn context_length(&self, stated: usize) -> usize {
        match (self.kind(), self.factor, self.original_max_position_embeddings) {
            ("yarn", Some(factor), Some(original)) => {
                stated.max((factor * original as f64) as usize)
            }
            _ => stated,
        }
    }

    pub(crate) fn build(
        &self,
        theta: f64,
        dim: usize,
        stated_length: usize,
    ) -> Result<Rope, String> {
        let theta = self.rope_theta.unwrap_or(theta);
        let factor = self.factor.unwrap_or(1.0);
        let original = self.original_max_position_embeddings.unwrap_or(stated_length) as f64;
        let ramp = |value: f64, from: f64, to: f64| ((value - from) / (to - from)).clamp(0.0, 1.0);
        let mut amplitude = 1.0;
        let mut settings = json!({"theta": theta});
        // The share of each frequency that is slowed by `factor`.
        let slowed: Box<dyn Fn(usize, f64) -> f64> = match self.kind() {
            // Dynamic scaling starts only past the stated length, which is never exceeded.
            "default" | "dynamic" => Box::new(|_, _| 0.0),
            "linear" => {
                settings["linear"] = json!(factor);
                Box::new(|_, _| 1.0)
            }
            "llama3" => {
                let low = self.low_freq_factor.unwrap_or(1.0);
                let high = self.high_freq_factor.unwrap_or(4.0);
                settings["llama3"] = json!([factor, original, low, high]);
                Box::new(move |_, frequency| 1.0 - ramp(original * frequency / TAU, low, high))
            }
            "yarn" if self.mscale.is_none() => {
                amplitude = self.attention_factor.unwrap_or(1.0 + 0.1 * factor.max(1.0).ln());
                let pair_turning =
                    |turns: f64| dim as f64 * (original / (turns * TAU)).ln() / (2.0 * theta.ln());
                let fast = self.beta_fast.unwrap_or(32.0);
                let slow = self.beta_slow.unwrap_or(1.0);
                let truncates = self.truncate.unwrap_or(true);
                settings["yarn"] =
                    json!([factor, original, fast, slow, truncates, self.attention_factor]);
                let mut first = pair_turning(fast);
                let mut last = pair_turning(slow);
                if truncates {
                    (first, last) = (first.floor(), last.ceil());
                }
                let (first, last) = (first.max(0.0), last.min(dim as f64 - 1.0));
                Box::new(move |pair, _| ramp(pair as f64, first, last.max(first + 0.001)))
            }
            other => {
                return Err(format!(
                    "this `{other}` RoPE scaling is not supported; linear, dynamic, llama3 and plain yarn are"
                ));
            }
        };
        let frequency = |pair: usize| {
            // Rounded as transformers rounds it, since positions magnify the last bit.
            let plain = f64::from(1.0 / (theta as f32).powf((2 * pair) as f32 / dim as f32));
            let slowed = slowed(pair, plain);
            (plain * (1.0 - slowed + slowed / factor)) as f32
        };
        let frequencies = (0..dim / 2).map(frequency).collect();
        Ok(Rope { frequencies, amplitude: amplitude as f32, settings })
    }
}

impl Rope {
    /// Leaves heads as they are.
    pub(crate) fn none(dim: usize) -> Self {
        Self { frequencies: vec![0.0; dim / 2], amplitude: 1.0, settings: Value::Null }
    }

    pub(crate) fn settings(&self) -> &Value {
        &self.settings
    }

    /// The table for this many positions.
    pub(crate) fn rotation<B: Backend>(&self, positions: usize, device: &B::Device) -> Rotation<B> {
        let [cos, sin] = [f32::cos, f32::sin].map(|wave| {
            let values = (0..positions).flat_map(|position| {
                self.frequencies
                    .iter()
                    .map(move |rate| wave(position as f32 * rate) * self.amplitude)
            });
            let shape = [positions, self.frequencies.len()];
            Tensor::from_data(TensorData::new(values.collect(), shape), device)
        });
        Rotation { cos, sin }
    }
}
