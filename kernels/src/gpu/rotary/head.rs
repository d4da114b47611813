//! One head of one token, held by a few neighbouring units: its norm, and its rotation.

use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use crate::gpu::Gpu;
use crate::gpu::buffer::Dense;
use crate::gpu::values::{summed, total};
use crate::{Heads, Rotary};

/// What a kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    pub(super) heads: Heads,
    pub(super) has_norms: bool,
    pub(super) normalizes_values: bool,
    /// Elements in a vector.
    pub(super) width: usize,
    /// Units for each head. They are in one plane.
    pub(super) lanes: usize,
}

impl Shape {
    pub(super) fn new<R: CubeRuntime>(qkv: &Dense<R>, rotary: &Rotary<Gpu<R>>) -> Self {
        let Rotary { heads, normalizes_values, .. } = *rotary;
        let width = qkv.width(heads.dim / 2);
        let plane = qkv.client().properties().hardware.plane_size_min as usize;
        let lanes = (heads.dim / 2 / width).next_power_of_two().min(plane.clamp(4, 32));
        Self { heads, has_norms: rotary.norms.is_some(), normalizes_values, width, lanes }
    }

    /// If there are norms, this many of a token's heads have one.
    pub(super) fn normed_heads(self) -> usize {
        self.heads.all() - if self.normalizes_values { 0 } else { self.heads.key_value }
    }

    /// Vectors in half a head.
    pub(super) fn half(self) -> usize {
        self.heads.dim / 2 / self.width
    }

    /// A unit's vectors in each half.
    pub(super) fn turns(self) -> usize {
        self.half().div_ceil(self.lanes)
    }
}

/// This unit's head, counted over all tokens. Units past the last repeat it, and write nothing.
#[cube]
pub(super) fn own_head(tokens: usize, #[comptime] s: Shape) -> usize {
    (ABSOLUTE_POS / s.lanes).min(tokens * comptime!(s.heads.all()) - 1)
}

/// Which vector of each half this unit has in a turn. It may be past the half's end.
#[cube]
fn own(#[comptime] turn: usize, #[comptime] s: Shape) -> usize {
    comptime!(turn * s.lanes) + ABSOLUTE_POS % s.lanes
}

/// This unit's vectors of the half that starts at `start` of a sum of `count` terms, each of `len`
/// vectors. Past the half's end they are zero.
#[cube]
pub(super) fn read_half<T: Float, N: Size>(
    terms: &Array<Vector<T, N>>,
    start: usize,
    len: usize,
    #[comptime] count: usize,
    #[comptime] s: Shape,
) -> Array<Vector<f32, N>> {
    let half = comptime!(s.half());
    let mut values = Array::<Vector<f32, N>>::new(comptime!(s.turns()));
    #[unroll]
    for turn in 0..comptime!(s.turns()) {
        let value = summed(terms, start + own(turn, s).min(half - 1), len, count);
        values[turn] = select(own(turn, s) < half, value, Vector::new(0f32));
    }
    values
}

/// A unit's part of the two halves of a head, or of the cosines and sines for one.
#[derive(CubeType)]
pub(super) struct Halves<N: Size> {
    pub(super) low: Array<Vector<f32, N>>,
    pub(super) high: Array<Vector<f32, N>>,
}

/// The head `index` of a sum of `count` terms, each of `heads` heads in all.
#[cube]
pub(super) fn read_head<T: Float, N: Size>(
    terms: &Array<Vector<T, N>>,
    index: usize,
    heads: usize,
    #[comptime] count: usize,
    #[comptime] s: Shape,
) -> Halves<N> {
    let half = comptime!(s.half());
    Halves::<N> {
        low: read_half(terms, 2 * index * half, 2 * heads * half, count, s),
        high: read_half(terms, (2 * index + 1) * half, 2 * heads * half, count, s),
    }
}

#[cube]
pub(super) fn write_head<E: Float, N: Size>(
    out: &mut Array<Vector<E, N>>,
    index: usize,
    x: &Halves<N>,
    #[comptime] s: Shape,
) {
    let half = comptime!(s.half());
    #[unroll]
    for turn in 0..comptime!(s.turns()) {
        if own(turn, s) < half {
            out[2 * index * half + own(turn, s)] = Vector::cast_from(x.low[turn]);
            out[(2 * index + 1) * half + own(turn, s)] = Vector::cast_from(x.high[turn]);
        }
    }
}

/// The mean over the head of the products of two. Every unit of the plane has to call it.
#[cube]
pub(super) fn mean_product<N: Size>(a: &Halves<N>, b: &Halves<N>, #[comptime] s: Shape) -> f32 {
    let mut sum = 0f32;
    #[unroll]
    for turn in 0..comptime!(s.turns()) {
        sum += total(a.low[turn] * b.low[turn] + a.high[turn] * b.high[turn]);
    }
    #[unroll]
    for bit in 0..comptime!(s.lanes.ilog2()) {
        sum += plane_shuffle_xor(sum, comptime!(1u32 << bit));
    }
    sum / comptime!(s.heads.dim as f32)
}

/// Multiplies each value by its weight and by `scale`.
#[cube]
pub(super) fn weigh<N: Size>(
    x: &mut Halves<N>,
    weights: &Halves<N>,
    scale: f32,
    #[comptime] s: Shape,
) {
    #[unroll]
    for turn in 0..comptime!(s.turns()) {
        x.low[turn] *= weights.low[turn] * Vector::new(scale);
        x.high[turn] *= weights.high[turn] * Vector::new(scale);
    }
}

/// `direction` is 1 going forward, and -1 for the gradient.
#[cube]
pub(super) fn turn_by<N: Size>(
    x: &mut Halves<N>,
    angles: &Halves<N>,
    direction: f32,
    #[comptime] s: Shape,
) {
    #[unroll]
    for turn in 0..comptime!(s.turns()) {
        let cos = angles.low[turn];
        let sin = angles.high[turn] * Vector::new(direction);
        let low = x.low[turn];
        let high = x.high[turn];
        x.low[turn] = low * cos - high * sin;
        x.high[turn] = high * cos + low * sin;
    }
}
