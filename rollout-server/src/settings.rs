//! The `[queue]` section of a recipe, and the options of an outside source.

use std::num::NonZeroU32;

use rollcage_proto::v1::OutsideSource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::store::Millis;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct QueueSettings {
    /// Room for the batches that no checkpoint contains yet, and as much again for outside groups
    /// that wait for a batch. When it is full, the trainer checkpoints early.
    pub budget_mib: NonZeroU32,
    /// The longest that one rollout may take.
    pub rollout_timeout_seconds: NonZeroU32,
    /// A host, a worker or an environment that has been silent for this long is taken for dead.
    pub silence_seconds: NonZeroU32,
}

impl Default for QueueSettings {
    fn default() -> Self {
        Self {
            budget_mib: const { NonZeroU32::new(4096).unwrap() },
            rollout_timeout_seconds: const { NonZeroU32::new(7200).unwrap() },
            silence_seconds: const { NonZeroU32::new(30).unwrap() },
        }
    }
}

impl QueueSettings {
    /// Roles report about once a second, so less would take the living for dead.
    const LEAST_SILENCE_SECONDS: u32 = 3;

    pub fn validate(self) -> Result<(), String> {
        match self.silence_seconds.get() {
            Self::LEAST_SILENCE_SECONDS.. => Ok(()),
            _ => Err(format!(
                "queue.silence_seconds must be at least {}",
                Self::LEAST_SILENCE_SECONDS
            )),
        }
    }

    pub(crate) fn budget_bytes(self) -> u64 {
        u64::from(self.budget_mib.get()) << 20
    }

    pub(crate) fn silence(self) -> Millis {
        1000 * Millis::from(self.silence_seconds.get())
    }

    /// Signs of life are written no more often than this, since each write waits for the disk.
    pub(crate) fn refresh(self) -> Millis {
        self.silence() / 6
    }
}

/// An `[envs.NAME]` section whose groups come from outside.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct OutsideSettings {
    /// Batches are shared among environments in proportion to this.
    weight: f64,
    /// The least share of each batch that this environment gets, from 0 to 1.
    min_batch_allocation: f64,
    /// For groups that do not say how they were sampled.
    rollout_temperature: f64,
}

impl Default for OutsideSettings {
    fn default() -> Self {
        Self { weight: 1.0, min_batch_allocation: 0.0, rollout_temperature: 1.0 }
    }
}

impl OutsideSettings {
    /// An error starts with the option's name.
    pub fn source(self, name: &str) -> Result<OutsideSource, String> {
        let Self { weight, min_batch_allocation, rollout_temperature } = self;
        let temperature = rollout_temperature as f32;
        let source = OutsideSource { name: name.into(), weight, min_batch_allocation, temperature };
        check_source(&source).map(|()| source)
    }
}

pub(crate) fn check_source(source: &OutsideSource) -> Result<(), String> {
    check_share(source.weight, source.min_batch_allocation)?;
    match source.temperature.is_normal() && source.temperature > 0.0 {
        true => Ok(()),
        false => Err("rollout_temperature must be above 0".into()),
    }
}

pub(crate) fn check_share(weight: f64, min_batch_allocation: f64) -> Result<(), String> {
    if !(weight.is_finite() && weight > 0.0) {
        return Err("weight must be above 0".into());
    }
    match (0.0..=1.0).contains(&min_batch_allocation) {
        true => Ok(()),
        false => Err("min_batch_allocation must be from 0 to 1".into()),
    }
}
