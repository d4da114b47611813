//! Names in a checkpoint. Norms and matrices add `.weight` to theirs.

/// Within a layer.
pub(crate) const SINKS: &str = "self_attn.sinks";
pub(crate) const TAPS: &str = "linear_attn.conv1d.weight";
pub(crate) const LOG_RATES: &str = "linear_attn.A_log";
pub(crate) const DECAY_BIASES: &str = "linear_attn.dt_bias";
pub(crate) const STATE_NORM: &str = "linear_attn.norm";
pub(crate) const AFTER_LAYER_INPUT: &str = "post_per_layer_input_norm";
pub(crate) const LAYER_SCALE: &str = "layer_scalar";

/// Before the head.
pub(crate) const NORM: &str = "model.norm";

/// What makes the layers' own embeddings.
pub(crate) const LAYER_EMBEDDING: &str = "model.embed_tokens_per_layer";
pub(crate) const LAYER_PROJECTION: &str = "model.per_layer_model_projection";
pub(crate) const LAYER_PROJECTION_NORM: &str = "model.per_layer_projection_norm";

pub(crate) fn in_layer(layer: usize, part: &str) -> String {
    format!("model.layers.{layer}.{part}")
}

/// These two are whole names.
pub(crate) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(crate) const HEAD: &str = "lm_head.weight";
