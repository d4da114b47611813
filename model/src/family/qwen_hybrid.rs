//! Qwen3-Next and Qwen3.5: most layers are recurrent, and the others gate their attention and rotate
//! only part of a head. Beside any experts there is a shared one.

use rollcage_kernels::{Nonlinearity, RecurrentHeads};
use serde::Deserialize;

use super::config::{Config, Defaults, MISFIT};
use super::qwen;
use crate::Architecture;
use crate::architecture::{Dense, Experts, Mixer, Projections};

/// A GPU keeps a column of a head's state in one unit's registers, and a head in one cube.
const LARGEST_HEAD: usize = 256;
const WIDEST_CONVOLUTION: usize = 16;

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    LinearAttention,
}

fn recurrent_heads(config: Config) -> Result<RecurrentHeads, String> {
    let heads = RecurrentHeads {
        key: config.count("linear_num_key_heads")?.unwrap_or(16),
        value: config.count("linear_num_value_heads")?.unwrap_or(32),
        key_dim: config.count("linear_key_head_dim")?.unwrap_or(128),
        value_dim: config.count("linear_value_head_dim")?.unwrap_or(128),
        convolution: config.count("linear_conv_kernel_dim")?.unwrap_or(4),
    };
    if !heads.value.is_multiple_of(heads.key) {
        return Err(MISFIT.into());
    }
    if heads.key_dim.max(heads.value_dim) > LARGEST_HEAD
        || !(2..=WIDEST_CONVOLUTION).contains(&heads.convolution)
    {
        return Err(format!(
            "recurrent layers are supported with heads of up to {LARGEST_HEAD}, and a convolution of 2 to {WIDEST_CONVOLUTION} tokens"
        ));
    }
    Ok(heads)
}

fn hybrid(config: Config, key_value_heads: usize, is_fused: bool) -> Result<Architecture, String> {
    if config.nonlinearity("hidden_act")?.is_some_and(|kind| kind != Nonlinearity::Silu) {
        config.refuse("hidden_act", |_| true)?;
    }
    let defaults = Defaults {
        key_value_heads: Some(key_value_heads),
        head_dim: Some(256),
        turned_share: Some(0.25),
        ..Defaults::LLAMA
    };
    let mut model = qwen::normed(config, defaults)?;
    model.norm_offset = 1.0;
    let types = config.for_each_layer::<LayerType>("layer_types", &model)?;
    let period = config.count("full_attention_interval")?.unwrap_or(4);
    for (index, layer) in model.layers.iter_mut().enumerate() {
        let is_recurrent = match &types {
            Some(types) => types[index] == LayerType::LinearAttention,
            None => !(index + 1).is_multiple_of(period),
        };
        if is_recurrent {
            layer.mixer = Mixer::Recurrent { is_fused };
            model.recurrent_heads = Some(recurrent_heads(config)?);
        }
    }
    if model.attentions_mut().next().is_none() {
        return Err("a model with no layer of full attention is not supported".into());
    }
    for (_, attention) in model.attentions_mut() {
        attention.projections = Projections::Gated;
    }
    Ok(model)
}

fn add_shared_experts(config: Config, model: &mut Architecture) -> Result<(), String> {
    let size = config.required("shared_expert_intermediate_size")?;
    for layer in model.layers.iter_mut().filter(|layer| layer.feed.experts.is_some()) {
        layer.feed.dense = Some(Dense { size, is_fused: false });
    }
    Ok(())
}

pub(super) fn describe_3_5(config: Config) -> Result<Architecture, String> {
    hybrid(config, 4, false)
}

pub(super) fn describe_3_5_moe(config: Config) -> Result<Architecture, String> {
    let mut model = hybrid(config, 2, false)?;
    config
        .mix(&mut model, Experts::of_size(config.required("moe_intermediate_size")?), |_| true)?;
    add_shared_experts(config, &mut model)?;
    Ok(model)
}

pub(super) fn describe_next(config: Config) -> Result<Architecture, String> {
    let mut model = hybrid(config, 2, true)?;
    qwen::mix_some_layers(config, &mut model, config.get("norm_topk_prob")?.unwrap_or(true))?;
    add_shared_experts(config, &mut model)?;
    Ok(model)
}
