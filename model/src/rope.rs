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
    mscale_all_dim: Option<f64>,
    short_factor: Option<Vec<f64>>,
    pub(crate) partial_rotary_factor: Option<f64>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rope {
    /// Radians per position, for each pair of a head's first dimensions. The rest stay as they are.
    frequencies: Vec<f32>,
    amplitude: f32,
    head_dim: usize,
    /// A query is multiplied by `1 + beta · ln(1 + ⌊position / period⌋)`.
    query_scaling: Option<(f32, usize)>,
    /// All that those are computed from. Their own last bits may differ between machines.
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
        if matches!(self.kind(), "yarn" | "longrope") {
            self.factor =
                self.factor.or(original.map(|length| stated_length as f64 / length as f64));
        }
        self
    }

    /// Qwen's model cards turn YaRN on without raising `max_position_embeddings`.
    ///
    /// Past its original length, LongRoPE changes the angles of all tokens, the earlier ones too. A
    /// token's probability would depend on what follows it, so that length is the limit.
    pub(crate) fn context_length(&self, stated: usize) -> usize {
        match (self.kind(), self.factor, self.original_max_position_embeddings) {
            ("yarn", Some(factor), Some(original)) => {
                stated.max((factor * original as f64) as usize)
            }
            ("longrope", _, Some(original)) => stated.min(original),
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
        let mut divisors = vec![1.0; dim / 2];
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
            "proportional" => {
                let share = self.partial_rotary_factor.unwrap_or(1.0);
                let turning = (share * dim as f64) as usize / 2;
                divisors.iter_mut().skip(turning).for_each(|divisor| *divisor = f64::INFINITY);
                settings["proportional"] = json!([factor, turning]);
                Box::new(|_, _| 1.0)
            }
            "longrope" => {
                let listed = self.short_factor.clone().filter(|list| list.len() == dim / 2);
                divisors = listed.ok_or_else(|| {
                    format!("`longrope` needs a `short_factor` of {} numbers", dim / 2)
                })?;
                let usual = (1.0 + factor.max(1.0).ln() / original.ln()).sqrt();
                amplitude = self.attention_factor.unwrap_or(usual);
                settings["longrope"] = json!([divisors, factor, original, self.attention_factor]);
                Box::new(|_, _| 0.0)
            }
            "yarn" => {
                let growth = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
                let mut usual = growth(1.0);
                if let Some((over, under)) = self.mscale.zip(self.mscale_all_dim)
                    && over * under != 0.0
                {
                    usual = growth(over) / growth(under);
                    settings["mscale"] = json!([over, under]);
                }
                amplitude = self.attention_factor.unwrap_or(usual);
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
                    "this `{other}` RoPE scaling is not supported; linear, dynamic, llama3, yarn, longrope and proportional are"
                ));
            }
        };
        let frequency = |pair: usize| {
            // Rounded as transformers rounds it, since positions magnify the last bit.
            let plain = f64::from(1.0 / (theta as f32).powf((2 * pair) as f32 / dim as f32));
            let slowed = slowed(pair, plain);
            (plain * (1.0 - slowed + slowed / factor) / divisors[pair]) as f32
        };
        let frequencies = (0..dim / 2).map(frequency).collect();
        Ok(Rope { frequencies, amplitude: amplitude as f32, settings, ..Rope::none(dim) })
    }
}

impl Rope {
    /// Leaves heads as they are.
    pub(crate) fn none(dim: usize) -> Self {
        Self {
            frequencies: vec![0.0; dim / 2],
            amplitude: 1.0,
            head_dim: dim,
            query_scaling: None,
            settings: Value::Null,
        }
    }

    /// The same rotation of the first dimensions of a head that may be larger.
    pub(crate) fn within(mut self, head_dim: usize) -> Self {
        if head_dim != self.head_dim {
            self.settings["turned"] = json!(self.head_dim);
        }
        Self { head_dim, ..self }
    }

    pub(crate) fn scale_queries(&mut self, beta: f32, period: usize) {
        self.settings["queries"] = json!([beta, period]);
        self.query_scaling = Some((beta, period));
    }

    pub(crate) fn settings(&self) -> &Value {
        &self.settings
    }

    pub(crate) fn angles_per_token(&self) -> usize {
        self.head_dim * if self.query_scaling.is_some() { 2 } else { 1 }
    }

    /// The kernels turn a head's two halves against each other. If only part of a head turns, this
    /// order of its dimensions puts those pairs first in each half. Queries and keys both take it,
    /// which leaves their products as they were.
    pub(crate) fn order(&self) -> Option<Vec<usize>> {
        let pairs = self.frequencies.len();
        let middle_of_rest = pairs + self.head_dim / 2;
        let parts =
            [0..pairs, 2 * pairs..middle_of_rest, pairs..2 * pairs, middle_of_rest..self.head_dim];
        (2 * pairs < self.head_dim).then(|| parts.into_iter().flatten().collect())
    }

    /// The table for this many positions.
    pub(crate) fn rotation<B: Backend>(&self, positions: usize, device: &B::Device) -> Rotation<B> {
        let mut rows = Vec::from_iter((0..positions).map(|position| (position, 1.0)));
        if let Some((beta, period)) = self.query_scaling {
            let scale = |position: usize| 1.0 + beta * ((position / period) as f32).ln_1p();
            rows.extend((0..positions).map(|position| (position, scale(position))));
        }
        let half = self.head_dim / 2;
        let [cos, sin] = [f32::cos, f32::sin].map(|wave| {
            let values = rows.iter().flat_map(|&(position, scale)| {
                (0..half).map(move |pair| match self.frequencies.get(pair) {
                    Some(rate) => wave(position as f32 * rate) * self.amplitude * scale,
                    None => wave(0.0) * scale,
                })
            });
            Tensor::from_data(TensorData::new(values.collect(), [rows.len(), half]), device)
        });
        Rotation { cos, sin, query_offset: rows.len() - positions }
    }
}
