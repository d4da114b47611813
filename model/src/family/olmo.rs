//! OLMo 2: the norms stand after each branch, and queries and keys are normed over all their heads.
//! OLMo 3 adds layers with a window, to which a scaling of the rotation does not apply.

use super::config::{Config, Defaults};
use crate::architecture::{Norms, QueryKeyNorms};
use crate::{Architecture, Module};

const THETA_OF_3: f64 = 500_000.0;

fn olmo(config: Config, rope_theta: f64) -> Result<Architecture, String> {
    let mut model = config.plain(Defaults { norm_epsilon: 1e-5, rope_theta, ..Defaults::LLAMA })?;
    config.bias(&mut model, "attention_bias", &Module::ATTENTION);
    for layer in &mut model.layers {
        layer.mixer_norms = Norms { before: None, after: Some("post_attention_layernorm") };
        layer.feed_norms = Norms { before: None, after: Some("post_feedforward_layernorm") };
    }
    for (_, attention) in model.attentions_mut() {
        attention.query_key_norms = Some(QueryKeyNorms::AllHeads);
    }
    Ok(model)
}

pub(super) fn describe_2(config: Config) -> Result<Architecture, String> {
    olmo(config, Defaults::LLAMA.rope_theta)
}

pub(super) fn describe_3(config: Config) -> Result<Architecture, String> {
    let mut model = olmo(config, THETA_OF_3)?;
    let window = config.count("sliding_window")?.unwrap_or(4096);
    config.slide(&mut model, Some(window), |index| !(index + 1).is_multiple_of(4))?;
    config.rotate_by_kind(&mut model, [THETA_OF_3; 2])?;
    Ok(model)
}
