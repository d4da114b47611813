//! Qwen2 and Qwen2.5, with biases on queries, keys and values; and Qwen3, with a norm on each head,
//! and in some models experts.

use super::config::{Config, Defaults};
use crate::architecture::{Experts, QueryKeyNorms};
use crate::{Architecture, Module};

pub(super) fn describe_2(config: Config) -> Result<Architecture, String> {
    let mut model = config.plain(Defaults::LLAMA)?;
    model.biased = vec![Module::Query, Module::Key, Module::Value];
    slide_late_layers(config, &mut model)?;
    Ok(model)
}

/// Qwen3's attention, with no window.
pub(super) fn normed(config: Config, defaults: Defaults) -> Result<Architecture, String> {
    let mut model = config.plain(defaults)?;
    config.bias(&mut model, "attention_bias", &Module::ATTENTION);
    for (_, attention) in model.attentions_mut() {
        attention.query_key_norms = Some(QueryKeyNorms::EachHead);
    }
    Ok(model)
}

pub(super) fn describe_3(config: Config) -> Result<Architecture, String> {
    let mut model = normed(config, Defaults { head_dim: Some(128), ..Defaults::LLAMA })?;
    slide_late_layers(config, &mut model)?;
    Ok(model)
}

pub(super) fn describe_3_moe(config: Config) -> Result<Architecture, String> {
    let mut model = normed(config, Defaults { key_value_heads: Some(4), ..Defaults::LLAMA })?;
    config.slide(&mut model, window(config)?, |_| true)?;
    mix_some_layers(config, &mut model, config.is_on("norm_topk_prob"))?;
    Ok(model)
}

/// Gives experts to the layers that the config does not leave dense.
pub(super) fn mix_some_layers(
    config: Config,
    model: &mut Architecture,
    renormalizes: bool,
) -> Result<(), String> {
    let dense: Vec<usize> = config.get("mlp_only_layers")?.unwrap_or_default();
    let period = config.count("decoder_sparse_step")?.unwrap_or(1);
    let experts =
        Experts { renormalizes, ..Experts::of_size(config.required("moe_intermediate_size")?) };
    config
        .mix(model, experts, |index| !dense.contains(&index) && (index + 1).is_multiple_of(period))
}

fn window(config: Config) -> Result<Option<usize>, String> {
    match config.0.get("sliding_window") {
        _ if !config.is_on("use_sliding_window") => Ok(None),
        Some(_) => config.count("sliding_window"),
        None => Ok(Some(4096)),
    }
}

fn slide_late_layers(config: Config, model: &mut Architecture) -> Result<(), String> {
    // Despite its name, this many layers come before the first one with a window.
    let first = config.get("max_window_layers")?.unwrap_or(28);
    config.slide(model, window(config)?, |index| index >= first)
}
