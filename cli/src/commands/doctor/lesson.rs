//! A few steps of the whole loop, in which a model with random weights learns to write even token ids.

use std::fmt;
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use rollcage_model::ModelFiles;
use rollcage_trainer::Event;
use serde::Serialize;

use crate::commands::train::whole_loop;
use crate::devices::Place;
use crate::recipe::Recipe;
use crate::terminal::Terminal;

const SETTINGS: [&str; 10] = [
    "train.steps=7",
    "train.max_empty_steps=7",
    "train.batch_size=256",
    "optimizer.learning_rate=0.01",
    "worker.kv_cache_mib=16",
    "envs.synthetic.learnable=true",
    "envs.synthetic.group_size=128",
    "envs.synthetic.prompt_words=36",
    "envs.synthetic.train_max_tokens=2",
    "train.recompute=always",
];
/// Chance is a half, and a sound device ends close to 1.
const LEARNED: f64 = 0.8;

/// With d between the sampler's log-probability of a token and the trainer's.
#[derive(Clone, Copy)]
struct Gap {
    /// Of exp(d) - d - 1, over a step's tokens.
    mean: f64,
    /// Of d.
    largest: f64,
}

/// What rounding alone may make of the gap.
const GAP_IN_F32: Gap = Gap { mean: 1e-8, largest: 1e-3 };
const GAP_IN_16_BITS: Gap = Gap { mean: 5e-4, largest: 0.125 };

/// The gaps are those of the worst step.
#[derive(Serialize)]
pub(super) struct Lesson {
    first_reward: f64,
    last_reward: f64,
    sampler_gap: f64,
    sampler_gap_mean_limit: f64,
    sampler_gap_max: f64,
    sampler_gap_limit: f64,
}

impl Lesson {
    /// `stored_bytes` is the size of a number in the KV cache.
    pub(super) async fn give(
        place: &Place,
        stored_bytes: usize,
        terminal: &Terminal,
    ) -> Result<Self> {
        let model = tempfile::tempdir()?;
        ModelFiles::random("tiny", model.path())?;
        let name = toml::Value::from(model.path().to_string_lossy().as_ref());
        let own = [format!("model.name={name}"), format!("model.device={}", place.device)];
        let recipe =
            Recipe::load("bench-judge", &[&SETTINGS.map(String::from)[..], &own].concat())?;
        let steps = Mutex::new(Vec::new());
        let events = |event: Event| {
            if let Event::Stepped { metrics, .. } = event {
                steps.lock().unwrap_or_else(PoisonError::into_inner).push(metrics.clone());
            }
        };
        let out = tempfile::tempdir()?;
        whole_loop(&recipe, out.path(), false, Default::default(), terminal, &events).await?;

        let steps = steps.into_inner().unwrap_or_else(PoisonError::into_inner);
        let series = |name| steps.iter().filter_map(move |metrics| metrics.get(name).copied());
        // NaN counts as the worst.
        let worst = |name| series(name).map(f64::abs).max_by(f64::total_cmp).unwrap_or(f64::NAN);
        let limit = if stored_bytes == size_of::<f32>() { GAP_IN_F32 } else { GAP_IN_16_BITS };
        Ok(Self {
            first_reward: series("train/reward").next().unwrap_or(f64::NAN),
            last_reward: series("train/reward").next_back().unwrap_or(f64::NAN),
            sampler_gap: worst("train/sampler_gap"),
            sampler_gap_mean_limit: limit.mean,
            sampler_gap_max: worst("train/sampler_gap_max"),
            sampler_gap_limit: limit.largest,
        })
    }

    pub(super) fn passed(&self) -> bool {
        self.first_reward < LEARNED
            && self.last_reward >= LEARNED
            && self.sampler_gap <= self.sampler_gap_mean_limit
            && self.sampler_gap_max <= self.sampler_gap_limit
    }
}

impl fmt::Display for Lesson {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "reward {:.2} to {:.2} (at least {LEARNED}); between sampler and trainer, a mean gap of \
             {:.1e} (at most {:.0e}) and a largest of {:.1e} (at most {})",
            self.first_reward,
            self.last_reward,
            self.sampler_gap,
            self.sampler_gap_mean_limit,
            self.sampler_gap_max,
            self.sampler_gap_limit
        )
    }
}
