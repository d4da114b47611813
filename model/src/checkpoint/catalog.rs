//! What the stored tensors stand for.

use std::collections::BTreeMap;

use safetensors::Dtype;

use super::Place;
use super::decoding::MXFP4_BLOCK;
use crate::{Architecture, Error};

/// How wrappers name their language model's tensors, and how those are named without one.
const PREFIXES: [(&str, &str); 3] = [
    ("model.language_model.", "model."),
    ("language_model.model.", "model."),
    ("language_model.lm_head.", "lm_head."),
];
/// The names in Granite's published files, and those that transformers has now.
const SUFFIXES: [(&str, &str); 3] = [
    (".input_linear.weight", ".experts.gate_up_proj"),
    (".output_linear.weight", ".experts.down_proj"),
    (".router.layer.weight", ".router.weight"),
];
/// Of the scales of activations. Only weights are read as FP8, so these have no use.
const UNUSED_SCALES: [&str; 4] = ["activation_scale", "input_scale", ".k_scale", ".v_scale"];

#[derive(Clone)]
pub(crate) enum Encoding {
    Plain,
    /// Floats, with each expert's matrix transposed.
    Transposed,
    /// `block` is the rows and columns that share a scale, if the config says.
    Fp8 {
        scales: Place,
        block: Option<[usize; 2]>,
    },
    Mxfp4 {
        scales: Place,
    },
}

#[derive(Clone)]
pub(crate) struct Entry {
    /// What a file of floats calls it.
    pub(crate) stored_name: String,
    /// That of experts is `[experts, outputs, inputs]`.
    pub(crate) shape: Vec<usize>,
    pub(crate) place: Place,
    pub(crate) encoding: Encoding,
    /// Whether a file of floats has each expert's matrix transposed.
    pub(crate) is_transposed: bool,
    /// It is no part of the language model, but of one that sees, hears, or drafts tokens for it.
    pub(crate) is_outside: bool,
}

/// The name of a wrapped language model's tensor without the wrapper. `None` for any other.
pub(crate) fn plain_name(name: &str) -> Option<String> {
    let renamed = |(from, to): (&str, &str)| Some(format!("{to}{}", name.strip_prefix(from)?));
    PREFIXES.into_iter().find_map(renamed)
}

fn modern_name(name: String) -> String {
    let renamed = |(from, to): (&str, &str)| Some(format!("{}{to}", name.strip_suffix(from)?));
    SUFFIXES.into_iter().find_map(renamed).unwrap_or(name)
}

impl Entry {
    /// Whether it is read as floats, and not, say, a table of indices.
    pub(crate) fn is_of_floats(&self) -> bool {
        !matches!(self.encoding, Encoding::Plain)
            || matches!(self.place.info.dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16)
    }

    /// Takes the tensor's scales out of `others`, if it has any.
    fn new(
        name: String,
        place: Place,
        others: &mut BTreeMap<String, Place>,
        model: &Architecture,
    ) -> Result<Self, Error> {
        let mut shape = place.info.shape.clone();
        let mut stored_name = name;
        let mut encoding = Encoding::Plain;
        let no_scales = |name: &str| Error::file(&place.path, format!("`{name}` has no scales"));
        if place.info.dtype == Dtype::F8_E4M3 {
            let mut take = |suffix| others.remove(&format!("{stored_name}{suffix}"));
            let scales = take("_scale_inv").or_else(|| take("_scale"));
            let scales = scales.ok_or_else(|| no_scales(&stored_name))?;
            encoding = Encoding::Fp8 { scales, block: model.fp8_block };
        } else if let Some(stem) = stored_name.strip_suffix("_blocks")
            && let (Dtype::U8, &[experts, outputs, blocks, bytes]) = (place.info.dtype, &shape[..])
            && 2 * bytes == MXFP4_BLOCK
        {
            let scales = others.remove(&format!("{stem}_scales"));
            let scales =
                scales.filter(|it| it.info.dtype == Dtype::U8 && it.info.shape == shape[..3]);
            encoding = Encoding::Mxfp4 { scales: scales.ok_or_else(|| no_scales(&stored_name))? };
            shape = vec![experts, outputs, blocks * MXFP4_BLOCK];
            stored_name = stem.into();
        }

        let mut experts = model.layers.iter().flat_map(|layer| layer.feed.experts);
        let is_transposed = shape.len() == 3 && experts.any(|experts| experts.is_interleaved);
        if is_transposed && matches!(encoding, Encoding::Plain) {
            encoding = Encoding::Transposed;
            shape.swap(1, 2);
        }
        Ok(Self { stored_name, shape, place, encoding, is_transposed, is_outside: false })
    }
}

/// By the names that a plain language model has.
pub(super) fn entries(
    mut places: BTreeMap<String, Place>,
    model: &Architecture,
) -> Result<BTreeMap<String, Entry>, Error> {
    places.retain(|name, _| !UNUSED_SCALES.iter().any(|suffix| name.ends_with(suffix)));
    let is_wrapped = places.keys().any(|name| plain_name(name).is_some());
    let mut entries = BTreeMap::new();
    // A tensor's name sorts before those of its scales.
    while let Some((name, place)) = places.pop_first() {
        let mut entry = Entry::new(name, place, &mut places, model)?;
        let name = &entry.stored_name;
        let plain = plain_name(name);
        let is_beside = is_wrapped && plain.is_none() && !name.starts_with("lm_head.");
        entry.is_outside = is_beside || name.starts_with("mtp.");
        entries.insert(modern_name(plain.unwrap_or_else(|| name.clone())), entry);
    }
    Ok(entries)
}
