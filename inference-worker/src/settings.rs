//! The `[worker]` section of a recipe.

use std::num::NonZeroU32;

use rollcage_model::Device;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct WorkerSettings {
    /// Where to sample, if not on `model.device`.
    pub device: Option<Device>,
    /// Memory for keys and values, of which up to an eighth keeps the starts of earlier prompts.
    /// Work that does not fit waits, or is computed again.
    pub kv_cache_mib: NonZeroU32,
    /// The most tokens in one pass through the model. Longer prompts are prefilled in chunks.
    pub batch_tokens: NonZeroU32,
}

impl Default for WorkerSettings {
    fn default() -> Self {
        Self {
            device: None,
            kv_cache_mib: const { NonZeroU32::new(2048).unwrap() },
            batch_tokens: const { NonZeroU32::new(768).unwrap() },
        }
    }
}
