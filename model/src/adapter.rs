//! LoRA adapters. An adapter is a [`Table`] with two matrices for each adapted module.

use std::ops::Range;
use std::sync::Arc;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rollcage_kernels::{AdapterLayout, Part};

use crate::architecture::Linear;
use crate::{Architecture, LoraSettings, Module, Table};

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
    /// By layer, then module.
    pub(crate) sites: Vec<Site>,
}

/// Not PEFT's `lora_A` and `lora_B`, of which these are the transposes.
pub(crate) fn factor_names(layer: usize, module: Module) -> [String; 2] {
    ["down", "up"].map(|side| format!("model.layers.{layer}.{}.lora_{side}", module.path()))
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
        let all =
            (0..model.layers.len()).flat_map(|layer| Module::ALL.map(|module| (layer, module)));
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
        Self { settings: LoraSettings { target_modules, ..settings.clone() }, sites }
    }

    pub fn settings(&self) -> &LoraSettings {
        &self.settings
    }

    /// The length of the flat vector.
    pub fn parameters(&self) -> usize {
        self.sites.last().map_or(0, |site| site.factors[1].range.end)
    }

    pub fn table(&self) -> Table {
        let mut table = Table::default();
        for Site { layer, module, factors } in &self.sites {
            for (name, factor) in factor_names(*layer, *module).into_iter().zip(factors) {
                table.push(name, factor.shape.into());
            }
        }
        table
    }

    /// As the kernels want it.
    pub fn layout(&self, model: &Architecture) -> Arc<AdapterLayout> {
        let mut adapted = self.sites.iter().peekable();
        let all =
            (0..model.layers.len()).flat_map(|layer| Linear::ALL.map(|linear| (layer, linear)));
        let sites = all.map(|(layer, linear)| {
            let mut parts = Vec::new();
            let mut end = 0;
            for &module in linear.modules() {
                let start = end;
                end += module.shape(model)[0];
                let site = adapted.next_if(|site| site.layer == layer && site.module == module);
                if let Some(Site { factors: [a, b], .. }) = site {
                    parts.push(Part {
                        outputs: start..end,
                        a: a.range.clone(),
                        b: b.range.clone(),
                    });
                }
            }
            let [outputs, inputs] = linear.shape(model);
            rollcage_kernels::Site { inputs, outputs, parts }
        });
        let rank = self.settings.rank.get();
        Arc::new(AdapterLayout { rank, scale: self.settings.scale(), sites: sites.collect() })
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
