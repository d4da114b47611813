//! OLMo 2: the norms stand after each branch, and queries and keys are normed over all their heads.

use super::config::{Config, Defaults};
use crate::architecture::{Norms, QueryKeyNorms};
use crate::{Architecture, Module};

pub(super) fn describe(config: Config) -> Result<Architecture, String> {
    let mut model = config.plain(Defaults { norm_epsilon: 1e-5, ..Defaults::LLAMA })?;
    config.bias(&mut model, "attention_bias", &Module::ATTENTION);
    for layer in &mut model.layers {
        layer.mixer.norms = Norms { before: None, after: Some("post_attention_layernorm") };
        layer.mixer.query_key_norms = Some(QueryKeyNorms::AllHeads);
        layer.feed.norms = Norms { before: None, after: Some("post_feedforward_layernorm") };
    }
    Ok(model)
}
