//! The `[model]` and `[lora]` sections of a recipe.

use std::num::NonZeroUsize;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use crate::architecture::Stored;
use crate::{Architecture, Device, Module};

/// How the frozen weights are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Quantize {
    None,
    Nf4,
}

impl Quantize {
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Nf4 => "nf4",
        }
    }
}

impl FromStr for Quantize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        serde_json::from_value(text.into()).map_err(|_| format!("`{text}` is neither nf4 nor none"))
    }
}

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
    /// `nf4` shrinks the layers' frozen weights to 4.5 bits as they load, and `none` does not. Unless
    /// set, it is as `adapter` was trained.
    #[serde(default)]
    pub quantize: Option<Quantize>,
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
    /// The linear layers that are adapted, such as `["q_proj", "v_proj"]`. Unless set, all that the
    /// model has, as with `"all-linear"`. The embedding, the head and routers stay frozen.
    #[serde(deserialize_with = "named_or_all")]
    pub target_modules: Option<Vec<Module>>,
    /// Also adapt the matrices of every routed expert.
    pub experts: bool,
}

fn named_or_all<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Vec<Module>>, D::Error> {
    match serde_json::Value::deserialize(input)? {
        value if value == "all-linear" => Ok(None),
        value => serde_json::from_value(value).map_err(serde::de::Error::custom),
    }
}

impl Default for LoraSettings {
    fn default() -> Self {
        Self {
            rank: const { NonZeroUsize::new(16).unwrap() },
            alpha: 32.0,
            use_rslora: false,
            target_modules: None,
            experts: false,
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
        if self.target_modules.as_ref().is_some_and(Vec::is_empty) && !self.experts {
            return Err("lora.target_modules is empty; name a module, such as \"q_proj\"".into());
        }
        Ok(())
    }

    pub(crate) fn adapts(&self, stored: &Stored) -> bool {
        match stored.module {
            Some(module) => self.target_modules.as_ref().is_none_or(|all| all.contains(&module)),
            None => self.experts && stored.linear.is_of_experts(),
        }
    }

    /// Refuses what the model has no place for, since less would be trained than was meant.
    pub fn check_against(&self, model: &Architecture) -> Result<(), String> {
        if self.experts && model.routing.is_none() {
            return Err("lora.experts is on, but this model has no experts; leave it out".into());
        }
        let modules = model.modules();
        let mut named = self.target_modules.iter().flatten();
        let Some(absent) = named.find(|module| !modules.contains(module)) else { return Ok(()) };
        let names = Vec::from_iter(modules.iter().map(|module| module.name()));
        let experts = model.routing.map_or("", |_| ", and lora.experts = true adapts its experts");
        Err(format!(
            "lora.target_modules names {}, which this model lacks; it has {}{experts}",
            absent.name(),
            names.join(", ")
        ))
    }
}
