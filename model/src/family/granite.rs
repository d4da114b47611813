//! Granite: a Llama with a scalar on the embedding, on each branch, on attention and on the logits.

use super::config::{Config, Defaults};
use crate::architecture::Experts;
use crate::{Architecture, Module};

pub(super) fn describe(config: Config) -> Result<Architecture, String> {
    let mut model = config.plain(Defaults::LLAMA)?;
    config.bias(&mut model, "attention_bias", &Module::ATTENTION);
    config.bias(&mut model, "mlp_bias", &Module::FEED_FORWARD);
    let scalar = |key| config.factor(key).map(|value| value.unwrap_or(1.0));
    model.embedding_scale = scalar("embedding_multiplier")?;
    model.branch_scale = scalar("residual_multiplier")?;
    model.logit_scale = scalar("logits_scaling")?.recip();
    for (_, attention) in model.attentions_mut() {
        attention.scale = scalar("attention_multiplier")?;
    }
    Ok(model)
}

pub(super) fn describe_moe(config: Config) -> Result<Architecture, String> {
    let mut model = describe(config)?;
    let experts = Experts {
        name: "block_sparse_moe.experts",
        router: "block_sparse_moe.router",
        ..Experts::of_size(config.required("intermediate_size")?)
    };
    config.mix(&mut model, experts, |_| true)?;
    Ok(model)
}
