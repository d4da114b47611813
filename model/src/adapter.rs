//! LoRA adapters. An adapter is a [`Table`] with two matrices for each adapted module.

use std::ops::Range;
use std::sync::Arc;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rollcage_kernels::{AdapterLayout, Part};

use crate::architecture::{Linear, Stored, distinct};
use crate::{Architecture, LoraSettings, Table};

/// One of the two matrices of an adapted module, and its place in the flat vector.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Factor {
    /// As the kernels want it, which is the transpose of PEFT's. Experts' follow each other, and it
    /// has the rows of them all.
    pub(crate) shape: [usize; 2],
    pub(crate) range: Range<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Site {
    pub(crate) stored: Stored,
    pub(crate) factors: [Factor; 2],
}

impl Site {
    /// Where both matrices of one expert, or of a module's only copy, are in the flat vector.
    pub(crate) fn ranges_of(&self, copy: usize) -> [Range<usize>; 2] {
        self.factors.each_ref().map(|Factor { range, .. }| {
            let len = range.len() / self.stored.copies;
            range.start + copy * len..range.start + (copy + 1) * len
        })
    }
}

/// Which modules an adapter changes, and how its flat vector divides among them.
#[derive(Clone, Debug, PartialEq)]
pub struct AdapterShape {
    pub(crate) settings: LoraSettings,
    /// By layer, then module.
    pub(crate) sites: Vec<Site>,
    /// These three are the model's.
    pub(crate) is_wrapped: bool,
    pub(crate) has_experts: bool,
    pub(crate) is_nf4: bool,
}

/// Not PEFT's `lora_A` and `lora_B`, of which these are the transposes.
pub(crate) fn factor_names(stored: &Stored) -> [String; 2] {
    ["down", "up"].map(|side| format!("{}.lora_{side}", stored.name))
}

impl AdapterShape {
    pub fn new(model: &Architecture, settings: &LoraSettings) -> Self {
        Self::with_sites(model, settings, |stored| settings.adapts(stored))
    }

    pub(crate) fn with_sites(
        model: &Architecture,
        settings: &LoraSettings,
        is_adapted: impl Fn(&Stored) -> bool,
    ) -> Self {
        let rank = settings.rank.get();
        let mut end = 0;
        let all = model.matrices().filter(|stored| stored.linear != Linear::Router);
        let sites = Vec::from_iter(all.filter(is_adapted).map(|stored| {
            let Stored { shape: [outputs, inputs], copies, .. } = stored;
            let factors = [[copies * inputs, rank], [copies * rank, outputs]].map(|shape| {
                let start = end;
                end += shape[0] * shape[1];
                Factor { shape, range: start..end }
            });
            Site { stored, factors }
        }));
        let mut modules = distinct(sites.iter().filter_map(|site| site.stored.module));
        modules.sort_by_key(|&module| module as usize);
        let settings = LoraSettings {
            target_modules: Some(modules),
            experts: sites.iter().any(|site| site.stored.linear.is_of_experts()),
            ..settings.clone()
        };
        Self {
            settings,
            sites,
            is_wrapped: model.is_wrapped,
            has_experts: model.routing.is_some(),
            is_nf4: model.is_nf4,
        }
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
        for Site { stored, factors } in &self.sites {
            for (name, factor) in factor_names(stored).into_iter().zip(factors) {
                table.push(name, factor.shape.into());
            }
        }
        table
    }

    /// As the kernels want it.
    pub fn layout(&self, model: &Architecture) -> Arc<AdapterLayout> {
        let absent = rollcage_kernels::Site { inputs: 0, outputs: 0, parts: Vec::new() };
        let mut sites = vec![absent; model.layers.len() * Linear::ALL.len()];
        let mut adapted = self.sites.iter().peekable();
        for stored in model.matrices() {
            let product = &mut sites[stored.linear.site(stored.layer)];
            let outputs = product.outputs..product.outputs + stored.shape[0];
            product.inputs = stored.shape[1];
            product.outputs = outputs.end;
            if let Some(site) = adapted.next_if(|site| site.stored.name == stored.name) {
                let ranges = (0..stored.copies).map(|copy| site.ranges_of(copy));
                product.parts.extend(ranges.map(|[a, b]| Part { outputs: outputs.clone(), a, b }));
            }
        }
        let rank = self.settings.rank.get();
        Arc::new(AdapterLayout { rank, scale: self.settings.scale(), sites })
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
        for Site { stored, factors: [a, _] } in &shape.sites {
            let bound = 1.0 / (stored.shape[1] as f32).sqrt();
            values[a.range.clone()].fill_with(|| random.random_range(-bound..bound));
        }
        Self { shape, values }
    }
}
