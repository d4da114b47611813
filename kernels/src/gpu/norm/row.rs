//! A stretch of one row, held in the registers of a cube.

use std::ops::Range;

use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use crate::gpu::buffer::{Dense, UNITS};
use crate::gpu::reduce::cube_sum;
use crate::gpu::tile::WARP;
use crate::gpu::values::{summed, total};

/// How a stretch of a row is dealt among the units of a cube.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Deal {
    /// Elements in a vector.
    pub(super) width: usize,
    pub(super) units: usize,
    /// These three count vectors.
    start: usize,
    len: usize,
    row_len: usize,
}

impl Deal {
    /// A whole row, in vectors that divide `run` elements.
    pub(super) fn new<R: CubeRuntime>(x: &Dense<R>, run: usize) -> Self {
        let width = x.width(run);
        let len = x.cols / width;
        Self { width, units: len.next_multiple_of(WARP).min(UNITS), start: 0, len, row_len: len }
    }

    pub(super) fn only(self, columns: Range<usize>) -> Self {
        Self { start: columns.start / self.width, len: columns.len() / self.width, ..self }
    }

    /// In a matrix whose rows are just this stretch.
    fn alone(self) -> Self {
        Self { start: 0, row_len: self.len, ..self }
    }

    pub(super) fn turns(self) -> usize {
        self.len.div_ceil(self.units)
    }

    fn elements(self) -> f32 {
        (self.len * self.width) as f32
    }
}

/// Which of the stretch's vectors this unit has in a turn. It may be past the end.
#[cube]
fn own(#[comptime] turn: usize, #[comptime] d: Deal) -> usize {
    comptime!(turn * d.units) + UNIT_POS_X as usize
}

/// This unit's vectors of a row of a sum of `count` terms, with zeros past the stretch's end.
#[cube]
pub(super) fn read_row<T: Float, N: Size>(
    terms: &Array<Vector<T, N>>,
    row: usize,
    rows: usize,
    #[comptime] count: usize,
    #[comptime] d: Deal,
) -> Array<Vector<f32, N>> {
    let mut values = Array::<Vector<f32, N>>::new(comptime!(d.turns()));
    #[unroll]
    for turn in 0..comptime!(d.turns()) {
        let at = row * d.row_len + d.start + own(turn, d).min(comptime!(d.len - 1));
        let value = summed(terms, at, rows * d.row_len, count);
        values[turn] = select(own(turn, d) < d.len, value, Vector::new(0f32));
    }
    values
}

/// This unit's weights of the stretch's norm.
#[cube]
pub(super) fn read_weights<N: Size>(
    weight: &Array<Vector<f32, N>>,
    #[comptime] d: Deal,
) -> Array<Vector<f32, N>> {
    read_row(weight, 0usize, 1usize, 1usize, comptime!(d.alone()))
}

#[cube]
pub(super) fn write_own<E: Float, N: Size>(
    out: &mut Array<Vector<E, N>>,
    value: Vector<f32, N>,
    #[comptime] turn: usize,
    #[comptime] d: Deal,
) {
    if own(turn, d) < d.len {
        out[CUBE_POS * d.row_len + d.start + own(turn, d)] = Vector::cast_from(value);
    }
}

#[cube]
fn inverse_rms<N: Size>(x: &Array<Vector<f32, N>>, epsilon: f32, #[comptime] d: Deal) -> f32 {
    let mut squares = 0f32;
    #[unroll]
    for turn in 0..comptime!(d.turns()) {
        squares += total(x[turn] * x[turn]);
    }
    1f32 / (cube_sum(squares) / comptime!(d.elements()) + epsilon).sqrt()
}

#[cube]
pub(super) fn write_normed<E: Float, N: Size>(
    out: &mut Array<Vector<E, N>>,
    x: &Array<Vector<f32, N>>,
    weights: &Array<Vector<f32, N>>,
    epsilon: f32,
    #[comptime] d: Deal,
) {
    let inverse = Vector::new(inverse_rms(x, epsilon, d));
    #[unroll]
    for turn in 0..comptime!(d.turns()) {
        write_own(out, weights[turn] * x[turn] * inverse, turn, d);
    }
}

/// The gradient of a norm's `input`, from that of its output.
#[cube]
pub(super) fn write_norm_gradient<E: Float, N: Size>(
    out: &mut Array<Vector<E, N>>,
    grad: &Array<Vector<E, N>>,
    input: &Array<Vector<E, N>>,
    weight: &Array<Vector<f32, N>>,
    epsilon: f32,
    #[comptime] d: Deal,
) {
    let weights = read_weights(weight, d);
    let x = read_row(input, CUBE_POS, 0usize, 1usize, d);
    let mut slopes = read_row(grad, CUBE_POS, 0usize, 1usize, d);
    let mut overlap = 0f32;
    #[unroll]
    for turn in 0..comptime!(d.turns()) {
        slopes[turn] *= weights[turn];
        overlap += total(slopes[turn] * x[turn]);
    }
    let inverse = inverse_rms(&x, epsilon, d);
    let along_x = Vector::new(cube_sum(overlap) * inverse * inverse / comptime!(d.elements()));
    #[unroll]
    for turn in 0..comptime!(d.turns()) {
        write_own(out, (slopes[turn] - x[turn] * along_x) * Vector::new(inverse), turn, d);
    }
}
