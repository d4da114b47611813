//! The `[worker]` section of a recipe, and the sizes that come of it.

use std::num::NonZeroU32;

use rollcage_model::{Architecture, Device, Widths};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct WorkerSettings {
    /// Where to sample, if not on `model.device`.
    pub device: Option<Device>,
    /// Memory for keys and values, of which up to an eighth keeps earlier prompts and replies.
    /// The states of recurrent layers, if the model has any, take half.
    /// Work that does not fit waits, or is computed again. Unless set, it follows the free memory:
    /// up to 2048 on a CPU.
    pub kv_cache_mib: Option<NonZeroU32>,
    /// The most tokens in one pass through the model. Longer prompts are prefilled in chunks.
    /// Unless set, it follows the free memory: up to 8192 on CUDA, and 768 elsewhere.
    pub batch_tokens: Option<NonZeroU32>,
    /// With `train.tuning = "full"`, keep the untrained weights as a second copy. Unless set, it is
    /// true if an environment uses them, as the default judge does.
    pub keep_untrained: Option<bool>,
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
        let hidden = model.hidden_size;
        let of_layer = |widths: Widths| {
            // A product may need a second buffer of its result's size.
            let feed_forward = 5 * hidden + 5 * widths.inner;
            let more = widths.more_kept + widths.more_passing;
            let layer = feed_forward + 2 * widths.mixed + 2 * widths.qkv + more;
            // The last layer goes on with only the rows that are asked about, in buffers of their own.
            let last_layer = feed_forward + 2 * hidden + widths.mixed + widths.more_passing;
            // The mixer's result before it is narrowed, and a recurrent one's inputs.
            let wide = widths.mixed + if widths.training_floats > 0 { 2 * widths.qkv } else { 0 };
            (layer + last_layer) * element_bytes + wide * size_of::<f32>()
        };
        let layers: usize = model.distinct_widths().into_iter().map(of_layer).sum();
        (self.batch_tokens * (layers + model.carried_width() * element_bytes)) as u64
    }
}
