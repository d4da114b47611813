//! LoRA adapters. All of an adapter's values sit in one flat vector, so that clipping, the
//! optimizer and checkpoints each deal with a single tensor.

use std::ops::Range;

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rollcage_kernels::{Lora, Matrix};
use serde::{Deserialize, Serialize};

use crate::{Architecture, LoraSettings};

/// The linear layers of a transformer block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub enum Module {
    #[serde(rename = "q_proj")]
    Query,
    #[serde(rename = "k_proj")]
    Key,
    #[serde(rename = "v_proj")]
    Value,
    #[serde(rename = "o_proj")]
    Output,
    #[serde(rename = "gate_proj")]
    Gate,
    #[serde(rename = "up_proj")]
    Up,
    #[serde(rename = "down_proj")]
    Down,
}

impl Module {
    pub(crate) const ALL: [Self; 7] =
        [Self::Query, Self::Key, Self::Value, Self::Output, Self::Gate, Self::Up, Self::Down];

    /// Its name within a layer of a checkpoint.
    pub(crate) fn path(self) -> &'static str {
        match self {
            Self::Query => "self_attn.q_proj",
            Self::Key => "self_attn.k_proj",
            Self::Value => "self_attn.v_proj",
            Self::Output => "self_attn.o_proj",
            Self::Gate => "mlp.gate_proj",
            Self::Up => "mlp.up_proj",
            Self::Down => "mlp.down_proj",
        }
    }

    /// `[outputs, inputs]`
    pub(crate) fn shape(self, model: &Architecture) -> [usize; 2] {
        let (hidden, heads) = (model.hidden_size, model.heads);
        match self {
            Self::Query => [heads.query * heads.dim, hidden],
            Self::Key | Self::Value => [heads.key_value * heads.dim, hidden],
            Self::Output => [hidden, heads.query * heads.dim],
            Self::Gate | Self::Up => [model.intermediate_size, hidden],
            Self::Down => [hidden, model.intermediate_size],
        }
    }
}

/// One of the two matrices of an adapted module, and its place in the flat vector.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Factor {
    /// As the kernels want it, which is the transpose of PEFT's.
    pub(crate) shape: [usize; 2],
    pub(crate) range: Range<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Site {
    pub(crate) layer: usize,
    pub(crate) module: Module,
    pub(crate) factors: [Factor; 2],
}

/// Which modules an adapter changes, and how its flat vector divides among them.
#[derive(Clone, Debug, PartialEq)]
pub struct AdapterShape {
    pub(crate) settings: LoraSettings,
    layers: usize,
    /// By layer, then module.
    pub(crate) sites: Vec<Site>,
}

impl AdapterShape {
    pub fn new(model: &Architecture, settings: &LoraSettings) -> Self {
        Self::with_sites(model, settings, |_, module| settings.target_modules.contains(&module))
    }

    pub(crate) fn with_sites(
        model: &Architecture,
        settings: &LoraSettings,
        adapted: impl Fn(usize, Module) -> bool,
    ) -> Self {
        let (rank, mut end) = (settings.rank.get(), 0);
        let all = (0..model.layers).flat_map(|layer| Module::ALL.map(|module| (layer, module)));
        let sites = all.filter(|&(layer, module)| adapted(layer, module)).map(|(layer, module)| {
            let [outputs, inputs] = module.shape(model);
            let factors = [[inputs, rank], [rank, outputs]].map(|shape| {
                let start = end;
                end += shape[0] * shape[1];
                Factor { shape, range: start..end }
            });
            Site { layer, module, factors }
        });
        let sites: Vec<Site> = sites.collect();
        let used = |module: &Module| sites.iter().any(|site| site.module == *module);
        let target_modules = Module::ALL.into_iter().filter(used).collect();
        Self {
            settings: LoraSettings { target_modules, ..settings.clone() },
            layers: model.layers,
            sites,
        }
    }

    pub fn settings(&self) -> &LoraSettings {
        &self.settings
    }

    /// The length of the flat vector.
    pub fn parameters(&self) -> usize {
        self.sites.last().map_or(0, |site| site.factors[1].range.end)
    }

    /// Views of `flat`, one entry a layer.
    pub fn unflatten<B: Backend>(&self, flat: &Tensor<B, 1>) -> Vec<LayerLora<B>> {
        let scale = self.settings.scale();
        let mut layers = vec![LayerLora::default(); self.layers];
        for site in &self.sites {
            let [a, b] =
                site.factors.clone().map(|f| flat.clone().slice([f.range]).reshape(f.shape));
            layers[site.layer].0[site.module as usize] = Some(Lora { a, b, scale });
        }
        layers
    }
}

/// The updates of one layer. The default is the base model's: none.
#[derive(Clone, Debug, Default)]
pub struct LayerLora<B: Backend>([Option<Lora<B>>; Module::ALL.len()]);

impl<B: Backend> LayerLora<B> {
    pub(crate) fn get(&self, module: Module) -> Option<&Lora<B>> {
        self.0[module as usize].as_ref()
    }

    /// In the order of the flat vector.
    pub fn matrices(&self) -> impl Iterator<Item = &Matrix<B>> {
        self.0.iter().flatten().flat_map(|lora| [&lora.a, &lora.b])
    }

    pub fn map<C: Backend>(&self, convert: impl Fn(Matrix<B>) -> Matrix<C>) -> LayerLora<C> {
        LayerLora(self.0.clone().map(|lora| {
            lora.map(|Lora { a, b, scale }| Lora { a: convert(a), b: convert(b), scale })
        }))
    }
}

/// An adapter in main memory.
#[derive(Clone, Debug, PartialEq)]
pub struct Adapter {
    pub shape: AdapterShape,
    pub values: Vec<f32>,
}

impl Adapter {
    /// PEFT's start: `A` uniform in `±1/sqrt(inputs)` and `B` zero, so the model is unchanged.
    pub fn untrained(shape: AdapterShape, seed: u64) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut values = vec![0.0; shape.parameters()];
        for Site { factors: [a, _], .. } in &shape.sites {
            let bound = 1.0 / (a.shape[0] as f32).sqrt();
            values[a.range.clone()].fill_with(|| random.random_range(-bound..bound));
        }
        Self { shape, values }
    }
}
