//! RMSNorm and the residual sum. A cube has a row, which it keeps in registers.

pub(super) mod projections;
mod row;

use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use self::row::{Deal, read_row, read_weights, write_norm_gradient, write_normed, write_own};
use super::Gpu;
use super::buffer::{Dense, UNITS, cube, grid, spread};
use super::directive::await_inputs;
use super::values::{Terms, summed, wide};
use crate::Norm;

#[cube(launch)]
fn norm_kernel<T: Float, E: Float, N: Size>(
    x: &Array<Vector<T, N>>,
    weight: &Array<Vector<f32, N>>,
    out: &mut Array<Vector<E, N>>,
    rows: usize,
    epsilon: f32,
    #[comptime] terms: usize,
    #[comptime] d: Deal,
    #[define(T, E)] _dtypes: [StorageType; 2],
) {
    if CUBE_POS >= rows {
        terminate!();
    }
    let weights = read_weights(weight, d);
    await_inputs();
    write_normed(out, &read_row(x, CUBE_POS, rows, terms, d), &weights, epsilon, d);
}

pub(super) fn forward<R: CubeRuntime>(x: &Terms<R>, norm: &Norm<Gpu<R>>) -> Dense<R> {
    let [len] = norm.weight.dims();
    let cols = x.values.cols;
    let x = Terms { values: x.values.in_rows_of(len), count: x.count };
    let out = x.output(len);
    let d = Deal::new(&x.values, out.cols);
    norm_kernel::launch(
        out.client(),
        grid(out.rows),
        cube(d.units),
        d.width,
        x.values.arg(),
        Dense::new(norm.weight.clone()).arg(),
        out.arg(),
        out.rows,
        norm.epsilon,
        x.count,
        d,
        [x.values.storage(), out.storage()],
    );
    out.in_rows_of(cols)
}

#[cube(launch)]
fn add_kernel<T: Float, E: Float, N: Size>(
    residual: &Array<Vector<E, N>>,
    branch: &Array<Vector<T, N>>,
    sum: &mut Array<Vector<E, N>>,
    len: usize,
    #[comptime] terms: usize,
    #[define(T, E)] _dtypes: [StorageType; 2],
) {
    await_inputs();
    if ABSOLUTE_POS < len {
        let added = summed(branch, ABSOLUTE_POS, len, terms);
        sum[ABSOLUTE_POS] = Vector::cast_from(wide(residual[ABSOLUTE_POS]) + added);
    }
}

pub(super) fn add<R: CubeRuntime>(residual: &Dense<R>, branch: &Terms<R>) -> Dense<R> {
    let sum = residual.twin();
    let width = branch.values.width(sum.cols);
    let len = sum.len() / width;
    add_kernel::launch(
        sum.client(),
        spread(len),
        cube(UNITS),
        width,
        residual.arg(),
        branch.values.arg(),
        sum.arg(),
        len,
        branch.count,
        [branch.values.storage(), sum.storage()],
    );
    sum
}

#[cube(launch)]
fn add_and_norm_kernel<T: Float, E: Float, N: Size>(
    residual: &Array<Vector<E, N>>,
    branch: &Array<Vector<T, N>>,
    weight: &Array<Vector<f32, N>>,
    sum: &mut Array<Vector<E, N>>,
    normed: &mut Array<Vector<E, N>>,
    rows: usize,
    epsilon: f32,
    #[comptime] terms: usize,
    #[comptime] d: Deal,
    #[define(T, E)] _dtypes: [StorageType; 2],
) {
    if CUBE_POS >= rows {
        terminate!();
    }
    let weights = read_weights(weight, d);
    await_inputs();
    let mut x = read_row(residual, CUBE_POS, rows, 1usize, d);
    let added = read_row(branch, CUBE_POS, rows, terms, d);
    #[unroll]
    for turn in 0..comptime!(d.turns()) {
        // The norm is of the sum as it is stored, which is what a backward pass will see.
        x[turn] = wide(Vector::<E, N>::cast_from(x[turn] + added[turn]));
        write_own(sum, x[turn], turn, d);
    }
    write_normed(normed, &x, &weights, epsilon, d);
}

/// The sum, and its norm.
pub(super) fn after_adding<R: CubeRuntime>(
    residual: &Dense<R>,
    branch: &Terms<R>,
    norm: &Norm<Gpu<R>>,
) -> [Dense<R>; 2] {
    let sum = residual.twin();
    let normed = residual.twin();
    let d = Deal::new(&branch.values, sum.cols);
    add_and_norm_kernel::launch(
        sum.client(),
        grid(sum.rows),
        cube(d.units),
        d.width,
        residual.arg(),
        branch.values.arg(),
        Dense::new(norm.weight.clone()).arg(),
        sum.arg(),
        normed.arg(),
        sum.rows,
        norm.epsilon,
        branch.count,
        d,
        [branch.values.storage(), sum.storage()],
    );
    [sum, normed]
}

#[cube(launch)]
fn norm_backward_kernel<E: Float, N: Size>(
    grad: &Array<Vector<E, N>>,
    input: &Array<Vector<E, N>>,
    weight: &Array<Vector<f32, N>>,
    out: &mut Array<Vector<E, N>>,
    rows: usize,
    epsilon: f32,
    #[comptime] d: Deal,
    #[define(E)] _dtype: StorageType,
) {
    if CUBE_POS >= rows {
        terminate!();
    }
    write_norm_gradient(out, grad, input, weight, epsilon, d);
}

pub(super) fn backward<R: CubeRuntime>(
    grad: &Dense<R>,
    x: &Dense<R>,
    norm: &Norm<Gpu<R>>,
) -> Dense<R> {
    let out = x.twin();
    let x = &x.in_rows_of(norm.weight.dims()[0]);
    let d = Deal::new(x, x.cols);
    norm_backward_kernel::launch(
        x.client(),
        grid(x.rows),
        cube(d.units),
        d.width,
        grad.arg(),
        x.arg(),
        Dense::new(norm.weight.clone()).arg(),
        out.arg(),
        x.rows,
        norm.epsilon,
        d,
        x.storage(),
    );
    out
}
