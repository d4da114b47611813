//! Gemma 3, for text: norms on both sides of each branch, and mostly layers with a window, which
//! have a rotation of their own.

use rollcage_kernels::Nonlinearity;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::config::{Config, Defaults};
use crate::architecture::{Norms, QueryKeyNorms};
use crate::rope::RopeConfig;
use crate::{Architecture, Module};

const DEFAULTS: Defaults = Defaults {
    key_value_heads: Some(4),
    head_dim: Some(256),
    norm_epsilon: 1e-6,
    rope_theta: 1_000_000.0,
    tied_head: true,
};

/// The `rope_parameters` of transformers 5.
#[derive(Default, Deserialize)]
struct Ropes {
    full_attention: Option<Map<String, Value>>,
    sliding_attention: Option<RopeConfig>,
}

pub(super) fn describe(config: Config) -> Result<Architecture, String> {
    config.refuse("final_logit_softcapping", |_| true)?;
    config.refuse("use_bidirectional_attention", |value| value == true)?;
    let mut model = config.plain(DEFAULTS)?;
    config.bias(&mut model, "attention_bias", &Module::ATTENTION);
    model.embedding_scale = (model.hidden_size as f32).sqrt();
    model.norm_offset = 1.0;

    let window = config.count("sliding_window")?.unwrap_or(4096);
    let period = config.count("sliding_window_pattern")?.unwrap_or(6);
    config.slide(&mut model, Some(window), |index| !(index + 1).is_multiple_of(period))?;

    let ropes: Ropes = config.get("rope_parameters")?.unwrap_or_default();
    if let Some(mut keys) = ropes.full_attention {
        // As in transformers, a `rope_scaling` beside them changes those of the full layers.
        keys.extend(config.get::<Map<_, _>>("rope_scaling")?.unwrap_or_default());
        let scaling =
            RopeConfig::deserialize(keys).map_err(|error| format!("`rope_parameters`: {error}"))?;
        let theta = config.get("rope_theta")?.unwrap_or(DEFAULTS.rope_theta);
        (model.ropes[0], model.context_length) = config.rope(scaling, theta, model.heads.dim)?;
    }
    let theta = config.get("rope_local_base_freq")?.unwrap_or(10_000.0);
    let scaling = ropes.sliding_attention.unwrap_or_default();
    let local_rope = model.ropes.len();
    model.ropes.push(config.rope(scaling, theta, model.heads.dim)?.0);

    let scalar = config.count("query_pre_attn_scalar")?.unwrap_or(256);
    let nonlinearity = config.nonlinearity("hidden_activation")?.unwrap_or(Nonlinearity::GeluTanh);
    for layer in &mut model.layers {
        layer.mixer.norms =
            Norms { before: Some("input_layernorm"), after: Some("post_attention_layernorm") };
        layer.mixer.query_key_norms = Some(QueryKeyNorms::EachHead);
        layer.mixer.scale = (scalar as f32).sqrt().recip();
        if layer.mixer.is_windowed {
            layer.mixer.rope = local_rope;
        }
        layer.feed.norms = Norms {
            before: Some("pre_feedforward_layernorm"),
            after: Some("post_feedforward_layernorm"),
        };
        layer.feed.nonlinearity = nonlinearity;
    }
    Ok(model)
}
