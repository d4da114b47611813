//! Adapters as PEFT's folders.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::Path;

use rollcage_storage::replace_file;
use safetensors::{Dtype, SafeTensors, View};
use serde_json::{Value, json};

use crate::checkpoint::{read_header, widen};
use crate::peft_config::{CONFIG, PeftConfig};
use crate::{
    Adapter, AdapterShape, Architecture, Error, LoraSettings, Module, TRAINED_TEMPLATE,
    split_revision,
};

const TENSORS: &str = "adapter_model.safetensors";
/// In a folder's tensors, holds [`Base::fingerprint`].
const BASE_KEY: &str = "rollcage_base";

/// The model that an adapter was trained on.
#[derive(Clone, Debug, Default)]
pub struct Base {
    pub name: String,
    /// From [`crate::ModelFiles::base_fingerprint`].
    pub fingerprint: Option<String>,
    /// From [`crate::Tokenizer::foreign_template`].
    pub chat_template: Option<String>,
}

fn tensor_names(layer: usize, module: Module) -> [String; 2] {
    ["A", "B"].map(|side| {
        format!("base_model.model.model.layers.{layer}.{}.lora_{side}.weight", module.path())
    })
}

/// `from` is row-major with `cols` columns.
pub(crate) fn transpose(from: &[f32], cols: usize, to: &mut [f32]) {
    let rows = from.len() / cols;
    for (row, values) in from.chunks_exact(cols).enumerate() {
        for (out, &value) in to[row..].iter_mut().step_by(rows).zip(values) {
            *out = value;
        }
    }
}

/// A factor as PEFT has it. It is turned only as it is written, while it fits the processor's cache.
struct Transposed<'a> {
    values: &'a [f32],
    /// Once it is turned.
    shape: [usize; 2],
}

impl View for Transposed<'_> {
    fn dtype(&self) -> Dtype {
        Dtype::F32
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let mut turned = vec![0.0; self.values.len()];
        transpose(self.values, self.shape[0], &mut turned);
        bytemuck::cast_slice(&turned).to_vec().into()
    }

    fn data_len(&self) -> usize {
        size_of_val(self.values)
    }
}

impl Adapter {
    /// Each file is replaced atomically, so a reader never sees half an adapter.
    pub fn save(&self, folder: &Path, base: &Base) -> Result<(), Error> {
        let settings = &self.shape.settings;
        let whole = settings.alpha.fract() == 0.0;
        let (base_name, revision) = split_revision(&base.name);
        let config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_name,
            "revision": revision,
            "r": settings.rank,
            "lora_alpha": if whole { json!(settings.alpha as u64) } else { json!(settings.alpha) },
            "target_modules": settings.target_modules,
            "lora_dropout": 0.0,
            "bias": "none",
            "use_rslora": settings.use_rslora,
            "fan_in_fan_out": false,
            "inference_mode": true,
        });
        let config = format!("{config:#}\n").into_bytes();
        let mut tensors = self.serialize("format", "pt");
        if let Some(fingerprint) = &base.fingerprint {
            add_metadata(&mut tensors, BASE_KEY, fingerprint);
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
        let path = folder.join(TENSORS);
        let (_, header) = read_header(&path).map_err(|why| Error::file(&path, why))?;
        Ok(header.metadata().as_ref().and_then(|all| all.get(BASE_KEY)).cloned())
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
        for site in &adapter.shape.sites {
            if let Some(field) = config.leaves_out(site.layer, site.module) {
                return Err(refusal(format!(
                    "`{field}` leaves out {} of layer {}, for which the adapter has weights; use the config that was saved with them",
                    site.module.path(),
                    site.layer
                )));
            }
        }
        Ok(adapter)
    }

    pub(crate) fn serialize(&self, key: &str, value: &str) -> Vec<u8> {
        let names = self.shape.sites.iter().flat_map(|site| tensor_names(site.layer, site.module));
        let factors = self.shape.sites.iter().flat_map(|site| &site.factors);
        let views = factors.map(|factor| Transposed {
            values: &self.values[factor.range.clone()],
            shape: [factor.shape[1], factor.shape[0]],
        });
        let metadata = HashMap::from([(key.to_owned(), value.to_owned())]);
        safetensors::serialize(names.zip(views), Some(metadata))
            .expect("the tensors are well formed")
    }

    /// The adapted modules are taken from the tensors' names.
    pub(crate) fn deserialize(
        bytes: &[u8],
        model: &Architecture,
        settings: &LoraSettings,
    ) -> Result<Self, String> {
        settings.validate()?;
        let file = SafeTensors::deserialize(bytes)
            .map_err(|error| format!("the file is damaged: {error}"))?;
        let mut unused: BTreeSet<&str> = file.names().into_iter().collect();
        let shape = AdapterShape::with_sites(model, settings, |layer, module| {
            tensor_names(layer, module).iter().any(|name| unused.contains(name.as_str()))
        });
        let mut values = vec![0.0; shape.parameters()];
        for site in &shape.sites {
            for (name, factor) in tensor_names(site.layer, site.module).iter().zip(&site.factors) {
                let tensor =
                    file.tensor(name).map_err(|_| format!("tensor `{name}` is missing"))?;
                let expected = [factor.shape[1], factor.shape[0]];
                if tensor.shape() != expected {
                    return Err(format!(
                        "`{name}` has shape {:?}, not {expected:?}",
                        tensor.shape()
                    ));
                }
                let stored = widen(name, tensor.dtype(), tensor.data())?;
                if !stored.iter().fold(true, |finite, value| finite & value.is_finite()) {
                    return Err(format!("`{name}` holds values that are not finite"));
                }
                transpose(&stored, expected[1], &mut values[factor.range.clone()]);
                unused.remove(name.as_str());
            }
        }
        match unused.first() {
            Some(name) => Err(format!("tensor `{name}` matches no linear layer of the model")),
            None if values.is_empty() => Err("it holds no tensors".into()),
            None => Ok(Self { shape, values }),
        }
    }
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
