//! gpt-oss: attention with sinks, a short window in every other layer, and experts with a clamped gate.

use rollcage_kernels::{Clamp, Nonlinearity};
use serde_json::json;

use super::config::{Config, Defaults};
use crate::architecture::Experts;
use crate::{Architecture, Module};

const DEFAULTS: Defaults = Defaults {
    key_value_heads: Some(8),
    head_dim: Some(64),
    norm_epsilon: 1e-5,
    rope_theta: 150_000.0,
    ..Defaults::LLAMA
};

pub(super) fn describe(config: Config) -> Result<Architecture, String> {
    let usual = json!({
        "attention_bias": true,
        "rope_parameters":
            {"rope_type": "yarn", "factor": 32.0, "truncate": false, "original_max_position_embeddings": 4096},
    });
    let config = Config(&config.completed(usual));
    let mut model = config.plain(DEFAULTS)?;
    config.bias(&mut model, "attention_bias", &Module::ATTENTION);
    let window = config.count("sliding_window")?.unwrap_or(128);
    config.slide(&mut model, Some(window), |index| index.is_multiple_of(2))?;
    for (_, attention) in model.attentions_mut() {
        attention.has_sinks = true;
    }

    let experts = Experts {
        router: "mlp.router",
        has_biases: true,
        is_interleaved: true,
        ..Experts::of_size(config.required("intermediate_size")?)
    };
    config.mix(&mut model, experts, |_| true)?;
    let steepness = config.factor("swiglu_alpha")?.unwrap_or(1.702);
    let limit = config.factor("swiglu_limit")?.unwrap_or(7.0);
    for layer in &mut model.layers {
        layer.feed.nonlinearity = Nonlinearity::Clamped(Clamp::new(steepness, limit));
    }
    Ok(model)
}
