//! The `[model]` and `[lora]` sections of a recipe.

use std::num::NonZeroUsize;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Device, Module};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ModelSettings {
    /// A folder, or a name on the Hugging Face hub.
    pub name: String,
    /// A PEFT folder to start from. Its shape replaces `[lora]`.
    #[serde(default)]
    pub adapter: Option<std::path::PathBuf>,
    /// `auto`, `cpu`, `cuda`, `cuda:N` or `wgpu`.
    #[serde(default)]
    pub device: Device,
    /// A Jinja file in place of the model's own chat template, or `plain`: the messages' texts,
    /// joined. A model that has no template uses `plain`.
    #[serde(default)]
    pub chat_template: Option<String>,
    /// Extra variables for the chat template.
    #[serde(default)]
    pub chat_template_kwargs: serde_json::Map<String, serde_json::Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct LoraSettings {
    /// At most 1,024.
    pub rank: NonZeroUsize,
    /// The update is scaled by `alpha / rank`.
    pub alpha: f64,
    /// Scale by `alpha / sqrt(rank)` instead of `alpha / rank`.
    pub use_rslora: bool,
    /// The linear layers that are adapted. The embedding and the head stay frozen.
    pub target_modules: Vec<Module>,
}

impl Default for LoraSettings {
    fn default() -> Self {
        Self {
            rank: const { NonZeroUsize::new(16).unwrap() },
            alpha: 32.0,
            use_rslora: false,
            target_modules: Module::ALL.into(),
        }
    }
}

impl LoraSettings {
    /// Beyond this an adapter is as large as the weights it adapts.
    const MAX_RANK: usize = 1024;

    /// What the product of an adapter's two matrices is multiplied by.
    pub(crate) fn scale(&self) -> f32 {
        let rank = self.rank.get() as f64;
        (self.alpha / if self.use_rslora { rank.sqrt() } else { rank }) as f32
    }

    pub fn validate(&self) -> Result<(), String> {
        if self.rank.get() > Self::MAX_RANK {
            return Err(format!("lora.rank is {}; use at most {}", self.rank, Self::MAX_RANK));
        }
        if !(self.alpha.is_finite() && self.alpha > 0.0) {
            return Err(format!("lora.alpha is {}; use a positive number, such as 32", self.alpha));
        }
        if self.target_modules.is_empty() {
            return Err("lora.target_modules is empty; name a module, such as \"q_proj\"".into());
        }
        Ok(())
    }
}
