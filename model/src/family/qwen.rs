//! Qwen2 and Qwen2.5, with biases on queries, keys and values; and Qwen3, with a norm on each head.

use super::config::{Config, Defaults};
use crate::architecture::QueryKeyNorms;
use crate::{Architecture, Module};

pub(super) fn describe_2(config: Config) -> Result<Architecture, String> {
    let mut model = config.plain(Defaults::LLAMA)?;
    model.biased = vec![Module::Query, Module::Key, Module::Value];
    slide_late_layers(config, &mut model)?;
    Ok(model)
}

pub(super) fn describe_3(config: Config) -> Result<Architecture, String> {
    let mut model = config.plain(Defaults { head_dim: Some(128), ..Defaults::LLAMA })?;
    config.bias(&mut model, "attention_bias", &Module::ATTENTION);
    for layer in &mut model.layers {
        layer.mixer.query_key_norms = Some(QueryKeyNorms::EachHead);
    }
    slide_late_layers(config, &mut model)?;
    Ok(model)
}

fn slide_late_layers(config: Config, model: &mut Architecture) -> Result<(), String> {
    let window = match config.0.get("sliding_window") {
        _ if !config.is_on("use_sliding_window") => None,
        Some(_) => config.count("sliding_window")?,
        None => Some(4096),
    };
    // Despite its name, this many layers come before the first one with a window.
    let first = config.get("max_window_layers")?.unwrap_or(28);
    config.slide(model, window, |index| index >= first)
}
