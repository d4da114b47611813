//! The `[worker]` section of a recipe, and the sizes that come of it.

use std::num::NonZeroU32;

use rollcage_model::{Architecture, Device};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct WorkerSettings {
    /// Where to sample, if not on `model.device`.
    pub device: Option<Device>,
    /// Memory for keys and values, of which up to an eighth keeps earlier prompts and replies.
    /// Work that does not fit waits, or is computed again. Unless set, it follows the free memory:
    /// up to 2048 on a CPU.
    pub kv_cache_mib: Option<NonZeroU32>,
    /// The most tokens in one pass through the model. Longer prompts are prefilled in chunks.
    /// Unless set, it follows the free memory: up to 8192 on CUDA, and 768 elsewhere.
    pub batch_tokens: Option<NonZeroU32>,
}

/// The sizes of [`WorkerSettings`], once a memory plan has settled those that were not set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkerSizes {
    pub kv_cache_mib: usize,
    pub batch_tokens: usize,
}

impl WorkerSizes {
    /// The most that a pass holds beside its logits, idle buffers included.
    pub fn pass_bytes(&self, model: &Architecture, element_bytes: usize) -> u64 {
        let queries = model.heads.query * model.heads.dim;
        let qkv = model.heads.all() * model.heads.dim;
        // A product may need a second buffer of its result's size.
        let feed_forward = 5 * model.hidden_size + 5 * model.intermediate_size;
        let layer = feed_forward + 2 * queries + 2 * qkv + model.extra_norm_inputs();
        // The last layer goes on with only the rows that are asked about, in buffers of their own.
        let last_layer = feed_forward + 2 * model.hidden_size + queries;
        // Attention's result before it is narrowed.
        let wide = queries * size_of::<f32>();
        (self.batch_tokens * ((layer + last_layer) * element_bytes + wide)) as u64
    }
}
