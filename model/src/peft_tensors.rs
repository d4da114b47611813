//! An adapter's tensors, as PEFT names them and lays them out.
//!
//! PEFT has each matrix transposed. It stacks those of experts: `A` has one expert's rows after
//! another's, and in `B` the experts' columns alternate.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors, View};

use crate::adapter::Site;
use crate::architecture::{Linear, Stored, distinct};
use crate::checkpoint::{plain_name, widen};
use crate::transpose::transpose;
use crate::{Adapter, AdapterShape, Architecture, LoraSettings};

const PREFIX: &str = "base_model.model.";
/// The parts of a wrapper that see or hear.
const TOWERS: [&str; 6] = [
    "visual",
    "vision_tower",
    "audio_tower",
    "embed_vision",
    "embed_audio",
    "multi_modal_projector",
];

/// The name of a module of a language model, once that is wrapped in another.
pub(crate) fn wrapped_name(name: &str) -> String {
    name.replacen("model.", "model.language_model.", 1)
}

/// The module whose name a site's tensors bear. PEFT wraps a layer's experts once for each matrix
/// that is adapted, so the first of two is one level further in.
fn module_name(stored: &Stored, has_both_matrices: bool) -> String {
    let experts = || stored.name.rsplit_once('.').map_or("", |(experts, _)| experts);
    match stored.linear {
        Linear::ExpertsGateUp if has_both_matrices => format!("{}.base_layer", experts()),
        Linear::ExpertsGateUp | Linear::ExpertsDown => experts().into(),
        _ => stored.name.clone(),
    }
}

fn tensor_names(module: &str) -> [String; 2] {
    ["A", "B"].map(|side| format!("{module}.lora_{side}.weight"))
}

/// One of a site's two matrices.
#[derive(Clone, Copy)]
struct Side<'a> {
    site: &'a Site,
    is_b: bool,
}

impl<'a> Side<'a> {
    fn both(site: &'a Site) -> [Self; 2] {
        [false, true].map(|is_b| Self { site, is_b })
    }

    fn range(self) -> std::ops::Range<usize> {
        self.site.factors[usize::from(self.is_b)].range.clone()
    }

    fn rank(self) -> usize {
        self.site.factors[0].shape[1]
    }

    /// PEFT's.
    fn shape(self) -> [usize; 2] {
        let Stored { shape: [outputs, inputs], copies, .. } = self.site.stored;
        if self.is_b { [outputs, copies * self.rank()] } else { [copies * self.rank(), inputs] }
    }

    /// Transposes each of the matrices of `len` values, with `cols` columns, that follow each other.
    fn turned(values: &[f32], len: usize, cols: usize) -> Vec<f32> {
        let mut turned = vec![0.0; values.len()];
        for (from, to) in values.chunks_exact(len).zip(turned.chunks_exact_mut(len)) {
            transpose(from, cols, to);
        }
        turned
    }

    fn for_peft(self, own: &[f32]) -> Vec<f32> {
        let Stored { shape: [outputs, inputs], copies, .. } = self.site.stored;
        let rank = self.rank();
        if !self.is_b {
            return Self::turned(own, inputs * rank, rank);
        }
        let by_output = Self::turned(own, own.len(), outputs);
        if copies == 1 { by_output } else { Self::turned(&by_output, copies * rank, rank) }
    }

    fn of_peft(self, theirs: &[f32]) -> Vec<f32> {
        let Stored { shape: [_, inputs], copies, .. } = self.site.stored;
        let rank = self.rank();
        if !self.is_b {
            return Self::turned(theirs, inputs * rank, inputs);
        }
        Self::turned(&Self::turned(theirs, copies * rank, copies), theirs.len(), copies * rank)
    }
}

/// A matrix as PEFT has it. It is turned only as it is written, while it fits the processor's cache.
struct Written<'a> {
    side: Side<'a>,
    values: &'a [f32],
    shape: [usize; 2],
}

impl View for Written<'_> {
    fn dtype(&self) -> Dtype {
        Dtype::F32
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        bytemuck::cast_slice(&self.side.for_peft(self.values)).to_vec().into()
    }

    fn data_len(&self) -> usize {
        size_of_val(self.values)
    }
}

impl AdapterShape {
    fn full_name(&self, name: &str) -> String {
        if self.is_wrapped { wrapped_name(name) } else { name.into() }
    }

    /// Of a site's tensors, for a plain language model.
    fn module_name(&self, site: &Site) -> String {
        let is_partner = |other: &Site| {
            other.stored.layer == site.stored.layer && other.stored.linear == Linear::ExpertsDown
        };
        let is_first = site.stored.linear == Linear::ExpertsGateUp;
        module_name(&site.stored, is_first && self.sites.iter().any(is_partner))
    }

    /// PEFT's `target_modules` and `target_parameters`. Short names would also match a vision tower,
    /// and PEFT would take some of them to mean the experts.
    pub(crate) fn peft_targets(&self) -> (Vec<String>, Vec<String>) {
        let stored = self.sites.iter().map(|site| &site.stored);
        let (experts, others): (Vec<_>, Vec<_>) = stored.partition(|it| it.linear.is_of_experts());
        let modules = match self.is_wrapped || self.has_experts {
            true => others.iter().map(|stored| self.full_name(&stored.name)).collect(),
            false => self.settings.target_modules.iter().flatten().map(|it| it.name()).collect(),
        };
        let short =
            |stored: &Stored| Some(stored.name[stored.name.rfind("experts.")?..].to_owned());
        (modules, distinct(experts.into_iter().filter_map(short)))
    }
}

/// By their names in a plain language model. Those of a vision tower have no effect on text.
fn language_tensors<'a>(
    file: &SafeTensors<'a>,
    model: &Architecture,
) -> BTreeMap<String, (String, TensorView<'a>)> {
    let mut tensors = BTreeMap::new();
    for (stored_name, tensor) in file.tensors() {
        let name = stored_name.strip_prefix(PREFIX).unwrap_or(&stored_name);
        let plain = plain_name(name).unwrap_or(name.into());
        let is_of_tower = name.split('.').take(2).any(|part| TOWERS.contains(&part));
        if !(model.is_wrapped && is_of_tower) {
            tensors.insert(plain, (stored_name, tensor));
        }
    }
    tensors
}

impl Adapter {
    pub(crate) fn serialize(&self, key: &str, value: &str) -> Vec<u8> {
        let mut tensors = Vec::new();
        for site in &self.shape.sites {
            let module = format!("{PREFIX}{}", self.shape.full_name(&self.shape.module_name(site)));
            for (name, side) in tensor_names(&module).into_iter().zip(Side::both(site)) {
                let values = &self.values[side.range()];
                tensors.push((name, Written { side, values, shape: side.shape() }));
            }
        }
        let metadata = HashMap::from([(key.to_owned(), value.to_owned())]);
        safetensors::serialize(tensors, Some(metadata)).expect("the tensors are well formed")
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
        let mut unused = language_tensors(&file, model);
        let shape = AdapterShape::with_sites(model, settings, |stored| {
            let [alone, with_partner] =
                [false, true].map(|it| tensor_names(&module_name(stored, it)));
            if stored.linear != Linear::ExpertsDown
                && with_partner.iter().any(|it| unused.contains_key(it))
            {
                return true;
            }
            // One matrix of the experts has the same name, whichever it is.
            let shapes = alone.map(|name| unused.get(&name).map(|(_, tensor)| tensor.shape()));
            matches!(shapes, [Some(&[_, inputs]), Some(&[outputs, _])] if [outputs, inputs] == stored.shape)
        });
        let mut values = vec![0.0; shape.parameters()];
        for site in &shape.sites {
            for (name, side) in tensor_names(&shape.module_name(site)).iter().zip(Side::both(site))
            {
                let missing = || format!("tensor `{PREFIX}{}` is missing", shape.full_name(name));
                let (name, tensor) = unused.remove(name).ok_or_else(missing)?;
                if tensor.shape() != side.shape() {
                    let [found, expected] = [tensor.shape(), &side.shape()].map(<[usize]>::to_vec);
                    return Err(format!("`{name}` has shape {found:?}, not {expected:?}"));
                }
                let stored = widen(&name, tensor.dtype(), tensor.data())?;
                if !stored.iter().fold(true, |finite, value| finite & value.is_finite()) {
                    return Err(format!("`{name}` holds values that are not finite"));
                }
                values[side.range()].copy_from_slice(&side.of_peft(&stored));
            }
        }
        match unused.into_values().next() {
            Some((name, _)) => Err(format!(
                "tensor `{name}` matches no linear layer of the model that can be adapted; train the adapter without that module, or merge it in PEFT and give the result as the model"
            )),
            None if values.is_empty() => Err("it holds no tensors".into()),
            None => Ok(Self { shape, values }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::original;

    #[test]
    #[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
    fn of_a_wrapped_model_s_adapter_only_the_towers_go_unused() {
        let files = original("gemma4");
        let bytes = std::fs::read(files.folder.join("adapter/adapter_model.safetensors")).unwrap();
        let settings = LoraSettings { rank: 4.try_into().unwrap(), ..Default::default() };
        let load_with = |module: &str| {
            let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
            tensors.push((format!("{PREFIX}{module}.lora_A.weight"), tensors[0].1.clone()));
            let bytes = safetensors::serialize(tensors, None).unwrap();
            Adapter::deserialize(&bytes, &files.architecture, &settings).err()
        };
        assert_eq!(load_with("model.vision_tower.encoder.layers.0.mlp.up_proj.linear"), None);
        let refusal = load_with("model.language_model.per_layer_model_projection").unwrap();
        assert!(refusal.contains("per_layer_model_projection.lora_A.weight` matches no"));
    }
}
