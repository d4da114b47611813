//! Adapters as PEFT's folders.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use rollcage_storage::replace_file;
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::checkpoint::{read_header, widen};
use crate::peft_config::{CONFIG, PeftConfig};
use crate::{Adapter, Architecture, Error, Quantize, TRAINED_TEMPLATE, split_revision};

const TENSORS: &str = "adapter_model.safetensors";
/// In a folder's tensors, holds [`Base::fingerprint`].
const BASE_KEY: &str = "rollcage_base";
/// Likewise how the base was kept while the adapter was trained, if it was shrunk.
const QUANTIZE_KEY: &str = "rollcage_quantize";

/// The model that an adapter was trained on.
#[derive(Clone, Debug, Default)]
pub struct Base {
    pub name: String,
    /// From [`crate::ModelFiles::base_fingerprint`].
    pub fingerprint: Option<String>,
    /// From [`crate::Tokenizer::foreign_template`].
    pub chat_template: Option<String>,
}

impl Adapter {
    /// Each file is replaced atomically, so a reader never sees half an adapter.
    pub fn save(&self, folder: &Path, base: &Base) -> Result<(), Error> {
        let settings = &self.shape.settings;
        let whole = settings.alpha.fract() == 0.0;
        let (base_name, revision) = split_revision(&base.name);
        let (modules, parameters) = self.shape.peft_targets();
        let mut config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_name,
            "revision": revision,
            "r": settings.rank,
            "lora_alpha": if whole { json!(settings.alpha as u64) } else { json!(settings.alpha) },
            "target_modules": modules,
            "lora_dropout": 0.0,
            "bias": "none",
            "use_rslora": settings.use_rslora,
            "fan_in_fan_out": false,
            "inference_mode": true,
        });
        if !parameters.is_empty() {
            config["target_parameters"] = json!(parameters);
        }
        let config = format!("{config:#}\n").into_bytes();
        let mut tensors = self.serialize("format", "pt");
        if let Some(fingerprint) = &base.fingerprint {
            add_metadata(&mut tensors, BASE_KEY, fingerprint);
        }
        if self.shape.is_nf4 {
            add_metadata(&mut tensors, QUANTIZE_KEY, "nf4");
        }
        if let Some(source) = &base.chat_template {
            replace_file(&folder.join(TRAINED_TEMPLATE), source)?;
        }
        for (name, bytes) in [(CONFIG, config), (TENSORS, tensors)] {
            replace_file(&folder.join(name), bytes)?;
        }
        Ok(())
    }

    /// The model that the adapter in `folder` says it was trained on.
    pub fn base_model_name(folder: &Path) -> Result<Option<String>, Error> {
        Ok(PeftConfig::read(folder)?.base_model_name())
    }

    /// That model's fingerprint, which only Rollcage's adapters carry.
    pub fn base_fingerprint(folder: &Path) -> Result<Option<String>, Error> {
        Ok(metadata(folder)?.remove(BASE_KEY))
    }

    /// How that model was kept, if it was shrunk.
    pub fn base_quantization(folder: &Path) -> Result<Option<Quantize>, Error> {
        // A folder that is no adapter is best explained by its config.
        PeftConfig::read(folder)?;
        let quantize = metadata(folder)?.get(QUANTIZE_KEY).map(|name| name.parse()).transpose();
        quantize.map_err(|problem: String| Error::file(&folder.join(TENSORS), problem))
    }

    /// Refuses the adapter in `folder` if it is known to be for another model than this one.
    pub fn check_base(folder: &Path, fingerprint: &str) -> Result<(), Error> {
        if Self::base_fingerprint(folder)?.is_none_or(|own| own == fingerprint) {
            return Ok(());
        }
        let name = Self::base_model_name(folder)?.unwrap_or_default();
        let problem = format!(
            "this adapter was trained on other base weights, those of {name}; use that model, or pass --allow-other-base"
        );
        Err(Error::file(folder, problem))
    }

    /// Identifies what the adapter in `folder` has learned. `None` if there is none, or if it changes nothing.
    pub fn learned_in(folder: &Path) -> Option<String> {
        learned(&fs::read(folder.join(TENSORS)).ok()?)
    }

    /// What [`Self::learned_in`] would say of it.
    pub fn learned(&self) -> Option<String> {
        learned(&self.serialize("format", "pt"))
    }

    /// Reads a folder that PEFT or [`Self::save`] wrote.
    pub fn load(folder: &Path, model: &Architecture) -> Result<Self, Error> {
        let config = PeftConfig::read(folder)?;
        let refusal = |why| Error::file(&folder.join(CONFIG), why);
        let settings = config.settings().map_err(refusal)?;
        let tensors = folder.join(TENSORS);
        let bytes = fs::read(&tensors).map_err(|error| Error::file(&tensors, error))?;
        let adapter = Self::deserialize(&bytes, model, &settings)
            .map_err(|why| Error::file(&tensors, why))?;
        for site in adapter.shape.sites.iter().filter(|site| site.stored.module.is_some()) {
            if let Some(field) = config.leaves_out(site.stored.layer, &site.stored.name) {
                return Err(refusal(format!(
                    "`{field}` leaves out {}, for which the adapter has weights; use the config that was saved with them",
                    site.stored.name
                )));
            }
        }
        Ok(adapter)
    }
}

fn metadata(folder: &Path) -> Result<HashMap<String, String>, Error> {
    let path = folder.join(TENSORS);
    let (_, header) = read_header(&path).map_err(|why| Error::file(&path, why))?;
    Ok(header.metadata().clone().unwrap_or_default())
}

/// The library would write two keys in no fixed order, and equal adapters should be equal files.
fn add_metadata(file: &mut Vec<u8>, key: &str, value: &str) {
    let length = u64::from_le_bytes(file.as_chunks().0[0]) as usize;
    let mut header: Value =
        serde_json::from_slice(&file[8..8 + length]).expect("it was just written");
    header["__metadata__"][key] = value.into();
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    file.splice(..8 + length, (header.len() as u64).to_le_bytes().into_iter().chain(header));
}

fn learned(bytes: &[u8]) -> Option<String> {
    let mut tensors = SafeTensors::deserialize(bytes).ok()?.tensors();
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    let (mut hasher, mut changes_the_model) = (blake3::Hasher::new(), false);
    for (name, tensor) in tensors {
        let values = widen(&name, tensor.dtype(), tensor.data()).ok()?;
        changes_the_model |= name.contains("lora_B") && values.iter().any(|&value| value != 0.0);
        hasher.update(bytemuck::cast_slice(&values));
    }
    changes_the_model.then(|| hasher.finalize().to_hex().to_string())
}
