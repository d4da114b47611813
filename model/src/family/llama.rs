//! Llama, and the many models that share its layers, such as SmolLM2.

use super::config::{Config, Defaults};
use crate::{Architecture, Module};

pub(super) fn describe(config: Config) -> Result<Architecture, String> {
    let mut model = config.plain(Defaults::LLAMA)?;
    config.bias(&mut model, "attention_bias", &Module::ATTENTION);
    config.bias(&mut model, "mlp_bias", &Module::FEED_FORWARD);
    Ok(model)
}
