//! Gemma 3 and 4, for text: norms on both sides of each branch, and mostly layers with a window,
//! which have a rotation of their own.

use std::collections::BTreeMap;

use rollcage_kernels::{Heads, Nonlinearity};
use serde::Deserialize;
use serde_json::json;

use super::config::{Config, Defaults, check_heads};
use crate::architecture::{Norms, Projections, QueryKeyNorms};
use crate::{Architecture, Module};

const DEFAULTS: Defaults = Defaults {
    key_value_heads: Some(4),
    head_dim: Some(256),
    rope_theta: 1_000_000.0,
    tied_head: true,
    ..Defaults::LLAMA
};
const WINDOW_THETA: f64 = 10_000.0;

/// What both have. One layer in `period` has no window, unless the config lists them.
fn gemma(config: Config, window: usize, period: usize) -> Result<Architecture, String> {
    let mut model = config.plain(DEFAULTS)?;
    config.bias(&mut model, "attention_bias", &Module::ATTENTION);
    model.embedding_scale = (model.hidden_size as f32).sqrt();
    model.logit_cap = config.factor("final_logit_softcapping")?;
    let window = config.count("sliding_window")?.unwrap_or(window);
    config.slide(&mut model, Some(window), |index| !(index + 1).is_multiple_of(period))?;

    let nonlinearity = config.nonlinearity("hidden_activation")?.unwrap_or(Nonlinearity::GeluTanh);
    for layer in &mut model.layers {
        layer.mixer_norms =
            Norms { before: Some("input_layernorm"), after: Some("post_attention_layernorm") };
        layer.feed_norms = Norms {
            before: Some("pre_feedforward_layernorm"),
            after: Some("post_feedforward_layernorm"),
        };
        layer.feed.nonlinearity = nonlinearity;
    }
    for (_, attention) in model.attentions_mut() {
        attention.query_key_norms = Some(QueryKeyNorms::EachHead);
    }
    Ok(model)
}

pub(super) fn describe_3(config: Config) -> Result<Architecture, String> {
    // The published models with vision leave these out.
    let sizes = json!({"num_attention_heads": 8, "vocab_size": 262_208, "max_position_embeddings": 131_072});
    let config = Config(&config.completed(sizes));
    config.refuse("final_logit_softcapping", |_| true)?;
    config.refuse("use_bidirectional_attention", |value| value == true)?;
    let mut model = gemma(config, 4096, config.count("sliding_window_pattern")?.unwrap_or(6))?;
    model.norm_offset = 1.0;
    let window_theta = config.get("rope_local_base_freq")?.unwrap_or(WINDOW_THETA);
    config.rotate_by_kind(&mut model, [DEFAULTS.rope_theta, window_theta])?;
    let scalar = config.count("query_pre_attn_scalar")?.unwrap_or(256);
    for (_, attention) in model.attentions_mut() {
        attention.scale = (scalar as f32).sqrt().recip();
    }
    Ok(model)
}

/// What `per_layer_config` may change in a layer.
#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
struct OwnHeads {
    head_dim: Option<usize>,
    num_key_value_heads: Option<usize>,
}

/// The heads of the layers that have no window.
fn full_heads(config: Config, model: &mut Architecture) -> Result<Heads, String> {
    let own = match config.get::<BTreeMap<usize, OwnHeads>>("per_layer_config")? {
        Some(listed) => {
            let of_layer = |index| listed.get(&index).copied().unwrap_or_default();
            let of_last = of_layer(model.layers.len() - 1);
            let expected = |is_windowed| if is_windowed { OwnHeads::default() } else { of_last };
            if model.attentions_mut().any(|(index, it)| of_layer(index) != expected(it.is_windowed))
            {
                return Err("`per_layer_config` is supported only if it gives all layers without a window the same heads".into());
            }
            of_last
        }
        None => OwnHeads {
            head_dim: config.count("global_head_dim")?.or(Some(512)),
            num_key_value_heads: config
                .count("num_global_key_value_heads")?
                .filter(|_| config.is_on("attention_k_eq_v")),
        },
    };
    let heads = Heads {
        key_value: own.num_key_value_heads.unwrap_or(model.heads.key_value),
        dim: own.head_dim.unwrap_or(model.heads.dim),
        ..model.heads
    };
    check_heads(heads).map(|()| heads)
}

/// The last layers read the keys and values of the last layer of their kind that has its own.
fn share_keys(config: Config, model: &mut Architecture) -> Result<(), String> {
    let shared = config.get("num_kv_shared_layers")?.unwrap_or(0);
    let first_shared = model.layers.len().saturating_sub(shared);
    let mut latest = [None; 2];
    for (index, attention) in model.attentions_mut() {
        let latest = &mut latest[usize::from(attention.is_windowed)];
        if index < first_shared {
            *latest = Some(index);
        } else {
            let source =
                latest.ok_or("`num_kv_shared_layers` leaves a kind of layer without keys")?;
            attention.projections = Projections::QueriesOnly { source };
        }
    }
    if config.is_on("use_double_wide_mlp") {
        for dense in model.layers[first_shared..].iter_mut().flat_map(|it| &mut it.feed.dense) {
            dense.size *= 2;
        }
    }
    Ok(())
}

pub(super) fn describe_4(config: Config) -> Result<Architecture, String> {
    let ropes = json!({"rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
    }});
    let config = Config(&config.completed(ropes));
    config.refuse("enable_moe_block", |value| value == true)?;
    config.refuse("use_bidirectional_attention", |value| value == "all")?;
    let mut model = gemma(config, 512, 6)?;
    if let Some((_, last)) = model.attentions_mut().last() {
        last.is_windowed = false;
    }
    model.heads = full_heads(config, &mut model)?;
    config.rotate_by_kind(&mut model, [DEFAULTS.rope_theta, WINDOW_THETA])?;
    for (_, attention) in model.attentions_mut() {
        attention.scale = 1.0;
        attention.normalizes_values = true;
        if config.is_on("attention_k_eq_v") && !attention.is_windowed {
            attention.projections = Projections::KeysAsValues;
        }
    }
    share_keys(config, &mut model)?;
    model.has_layer_scales = true;
    let size = config.get("hidden_size_per_layer_input")?.unwrap_or(256);
    model.layer_input_size = (size > 0).then_some(size);
    let rows = config.count("vocab_size_per_layer_input")?.unwrap_or(262_144);
    if size > 0 && rows != model.vocab_size {
        return Err(
            "`vocab_size_per_layer_input` is supported only if it equals `vocab_size`".into()
        );
    }
    Ok(model)
}
