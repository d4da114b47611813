//! An adapter on a GPU: one buffer, laid out so that each site is a single low-rank update.
//!
//! A site has `down`, `[parts * rank, inputs]`, with each part's `a` transposed; and `up`,
//! `[parts * rank, outputs]`, with each part's `scale * b` under its own outputs. All else is zero,
//! the rank's padding too. The gradient is laid out in the same way.

use std::sync::{Arc, OnceLock};

use burn::tensor::{DType, Tensor};
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::batch::Words;
use super::buffer::{Dense, UNITS, cube};
use super::{Gpu, Mode};
use crate::{AdapterLayout, Site};

/// Each matrix starts at a multiple of this many elements, as a buffer of its own would.
const ALIGNMENT: usize = 256;
/// Words for each `a` and `b`: its start, length and columns in the flat vector; its start and the
/// strides of its rows and columns in the buffer; and its scale.
const FACTOR_WORDS: usize = 7;
const CUBES_PER_FACTOR: u32 = 16;

#[derive(Clone)]
pub struct Adapter<R: CubeRuntime>(Arc<Laid<R>>);

struct Laid<R: CubeRuntime> {
    layout: Arc<AdapterLayout>,
    /// Of each site's `down` and `up`.
    starts: Vec<[usize; 2]>,
    factors: Dense<R>,
    values: Dense<R>,
    gradient: OnceLock<Dense<R>>,
}

/// One site's matrices, or their gradients.
pub(super) struct Factors<R: CubeRuntime> {
    pub(super) down: Dense<R>,
    pub(super) up: Dense<R>,
}

/// Copies each factor from the flat vector to the buffer, or if `is_back` the other way.
#[cube(launch)]
fn lay_out_kernel<E: Float>(
    from: &Array<f32>,
    factors: &Array<u32>,
    to: &mut Array<E>,
    #[comptime] is_back: bool,
    #[define(E)] _dtype: StorageType,
) {
    let at = CUBE_POS_X as usize * FACTOR_WORDS;
    let cols = factors[at + 2];
    let scale = f32::reinterpret(factors[at + 6]);
    let first = CUBE_POS_Y * CUBE_DIM + UNIT_POS;
    for i in range_stepped(first, factors[at + 1], CUBE_COUNT_Y * CUBE_DIM) {
        let flat = (factors[at] + i) as usize;
        let within = i / cols * factors[at + 4] + i % cols * factors[at + 5];
        let laid = (factors[at + 3] + within) as usize;
        if is_back {
            to[flat] = E::cast_from(from[laid] * scale);
        } else {
            to[laid] = E::cast_from(from[flat] * scale);
        }
    }
}

impl<R: CubeRuntime> Adapter<R> {
    pub(super) fn new(layout: &Arc<AdapterLayout>, flat: &Dense<R>) -> Self {
        let rank = layout.padded_rank();
        let mut words = Words::default();
        let mut starts = Vec::new();
        let mut end = 0;
        for Site { inputs, outputs, parts } in &layout.sites {
            let down = end;
            let up = down + (parts.len() * rank * inputs).next_multiple_of(ALIGNMENT);
            end = up + (parts.len() * rank * outputs).next_multiple_of(ALIGNMENT);
            starts.push([down, up]);
            for (index, part) in parts.iter().enumerate() {
                let a = down + index * rank * inputs;
                words.append([part.a.start, part.a.len(), layout.rank, a, 1, *inputs]);
                words.0.push(1f32.to_bits());
                let b = up + index * rank * outputs + part.outputs.start;
                words.append([part.b.start, part.b.len(), part.outputs.len(), b, *outputs, 1]);
                words.0.push(layout.scale.to_bits());
            }
        }
        let dtype = Mode::of::<R>().precision.dtype();
        let adapter = Self(Arc::new(Laid {
            layout: layout.clone(),
            starts,
            factors: Dense::words(flat.device(), &words.0),
            values: Dense::new(Tensor::<Gpu<R>, 1>::zeros([end], (flat.device(), dtype))),
            gradient: OnceLock::new(),
        }));
        adapter.replace(flat);
        adapter
    }

    fn copy(&self, from: &Dense<R>, to: &Dense<R>, is_back: bool) {
        let factors = &self.0.factors;
        lay_out_kernel::launch(
            to.client(),
            CubeCount::Static((factors.len() / FACTOR_WORDS) as u32, CUBES_PER_FACTOR, 1),
            cube(UNITS),
            from.arg(),
            factors.arg(),
            to.arg(),
            is_back,
            to.storage(),
        );
    }

    /// In place.
    pub(super) fn replace(&self, flat: &Dense<R>) {
        self.copy(flat, &self.0.values, false);
    }

    pub(super) fn layout(&self) -> &AdapterLayout {
        &self.0.layout
    }

    fn within(&self, buffer: &Dense<R>, site: usize) -> Factors<R> {
        let Site { inputs, outputs, parts } = &self.0.layout.sites[site];
        let rows = parts.len() * self.0.layout.padded_rank();
        let [down, up] = self.0.starts[site];
        Factors { down: buffer.part(down, [rows, *inputs]), up: buffer.part(up, [rows, *outputs]) }
    }

    /// `None` if the site is not adapted.
    pub(super) fn factors(&self, site: usize) -> Option<Factors<R>> {
        let is_adapted = !self.0.layout.sites[site].parts.is_empty();
        is_adapted.then(|| self.within(&self.0.values, site))
    }

    fn gradient(&self) -> &Dense<R> {
        let values = &self.0.values;
        self.0.gradient.get_or_init(|| values.beside([1, values.cols], DType::F32))
    }

    /// Where a backward pass writes an adapted site's gradients.
    pub(super) fn gradients(&self, site: usize) -> Factors<R> {
        self.within(self.gradient(), site)
    }

    pub(super) fn flat_gradient(&self) -> Dense<R> {
        let flat = self.0.values.beside([1, self.0.layout.parameters()], DType::F32);
        self.copy(self.gradient(), &flat, true);
        flat
    }
}
