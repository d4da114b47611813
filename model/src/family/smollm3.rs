//! SmolLM3: a Llama in which some layers do not rotate their queries and keys.

use super::config::{Config, Defaults};
use crate::rope::Rope;
use crate::{Architecture, Module};

const DEFAULTS: Defaults = Defaults {
    key_value_heads: Some(4),
    rope_theta: 2_000_000.0,
    tied_head: true,
    ..Defaults::LLAMA
};

pub(super) fn describe(config: Config) -> Result<Architecture, String> {
    let mut model = config.plain(DEFAULTS)?;
    config.bias(&mut model, "attention_bias", &Module::ATTENTION);
    config.bias(&mut model, "mlp_bias", &Module::FEED_FORWARD);

    // Despite its name, the list has a 1 for each layer that does rotate.
    let listed = config.for_each_layer::<u8>("no_rope_layers", &model)?;
    let interval = config.count("no_rope_layer_interval")?.unwrap_or(4);
    let is_unrotated = |index: usize| match &listed {
        Some(listed) => listed[index] == 0,
        None => (index + 1).is_multiple_of(interval),
    };
    let no_rope = model.ropes.len();
    model.ropes.push(Rope::none(model.heads.dim));
    for (index, attention) in model.attentions_mut() {
        if is_unrotated(index) {
            attention.rope = no_rope;
        }
    }

    let mut window = None;
    if config.is_on("use_sliding_window") {
        window = config.count("sliding_window")?;
    }
    config.slide(&mut model, window, is_unrotated)?;
    Ok(model)
}
