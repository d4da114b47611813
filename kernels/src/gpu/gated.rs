//! The gate of a feed-forward layer. Each pass crosses memory once, and computes in f32.

use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::buffer::{Dense, UNITS, cube, spread};
use super::directive::await_inputs;
use super::values::{Terms, summed, wide};
use crate::Nonlinearity;
use crate::parts::{GELU_CUBIC, GELU_LINEAR};

#[cube]
fn sigmoid<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    let one = Vector::new(1f32);
    one / (one + (Vector::new(0f32) - x).min(Vector::new(80f32)).exp())
}

/// With `cubes` of 1 this is the curve of a [`Nonlinearity`] over `x`, and with 3 its slope.
#[cube]
fn steepness<N: Size>(
    x: Vector<f32, N>,
    cubes: f32,
    #[comptime] nonlinearity: Nonlinearity,
) -> Vector<f32, N> {
    let mut steepness = Vector::new(f32::new(comptime!(constant_steepness(nonlinearity))));
    if comptime!(nonlinearity == Nonlinearity::GeluTanh) {
        steepness += Vector::new(cubes * f32::new(GELU_CUBIC)) * x * x;
    }
    steepness
}

fn constant_steepness(nonlinearity: Nonlinearity) -> f32 {
    match nonlinearity {
        Nonlinearity::Silu | Nonlinearity::Sigmoid => 1.0,
        Nonlinearity::GeluTanh => GELU_LINEAR,
        Nonlinearity::Clamped(clamp) => clamp.steepness(),
    }
}

/// 0 if there is none.
fn limit(nonlinearity: Nonlinearity) -> f32 {
    if let Nonlinearity::Clamped(clamp) = nonlinearity { clamp.limit() } else { 0.0 }
}

/// One of the two factors of the result, and its slope.
#[derive(CubeType)]
struct Factor<N: Size> {
    value: Vector<f32, N>,
    slope: Vector<f32, N>,
}

#[cube]
fn opened<N: Size>(x: Vector<f32, N>, #[comptime] nonlinearity: Nonlinearity) -> Factor<N> {
    let one = Vector::new(1f32);
    let mut gate = x;
    if comptime!(limit(nonlinearity) > 0.0) {
        gate = x.min(Vector::new(f32::new(comptime!(limit(nonlinearity)))));
    }
    let share = sigmoid(gate * steepness(gate, 1f32, nonlinearity));
    let mut value = share;
    let mut slope = share * (one - share);
    if comptime!(nonlinearity != Nonlinearity::Sigmoid) {
        value = gate * share;
        slope = share + gate * slope * steepness(gate, 3f32, nonlinearity);
    }
    if comptime!(limit(nonlinearity) > 0.0) {
        slope *= Vector::<f32, N>::cast_from(gate.equal(x));
    }
    Factor::<N> { value, slope }
}

/// What the gate multiplies.
#[cube]
fn passed<N: Size>(up: Vector<f32, N>, #[comptime] nonlinearity: Nonlinearity) -> Factor<N> {
    let mut value = up;
    let mut slope = Vector::new(1f32);
    if comptime!(limit(nonlinearity) > 0.0) {
        let most = Vector::new(f32::new(comptime!(limit(nonlinearity))));
        let within = up.min(most).max(Vector::new(0f32) - most);
        value = within + Vector::new(1f32);
        slope = Vector::<f32, N>::cast_from(within.equal(up));
    }
    Factor::<N> { value, slope }
}

/// Where this unit's gate is, in rows of `half` gates and then as many other values.
#[cube]
fn own_gate(#[comptime] half: usize) -> usize {
    ABSOLUTE_POS / half * half + ABSOLUTE_POS
}

#[cube(launch)]
fn gated_kernel<T: Float, E: Float, N: Size>(
    gate_up: &Array<Vector<T, N>>,
    out: &mut Array<Vector<E, N>>,
    len: usize,
    #[comptime] half: usize,
    #[comptime] nonlinearity: Nonlinearity,
    #[comptime] terms: usize,
    #[define(T, E)] _dtypes: [StorageType; 2],
) {
    await_inputs();
    if ABSOLUTE_POS < len {
        let gate = summed(gate_up, own_gate(half), 2 * len, terms);
        let up = summed(gate_up, own_gate(half) + half, 2 * len, terms);
        let product = opened(gate, nonlinearity).value * passed(up, nonlinearity).value;
        out[ABSOLUTE_POS] = Vector::cast_from(product);
    }
}

pub(super) fn forward<R: CubeRuntime>(gate_up: &Terms<R>, nonlinearity: Nonlinearity) -> Dense<R> {
    let out = gate_up.output(gate_up.values.cols / 2);
    let width = gate_up.values.width(out.cols);
    let len = out.len() / width;
    gated_kernel::launch(
        out.client(),
        spread(len),
        cube(UNITS),
        width,
        gate_up.values.arg(),
        out.arg(),
        len,
        out.cols / width,
        nonlinearity,
        gate_up.count,
        [gate_up.values.storage(), out.storage()],
    );
    out
}

#[cube(launch)]
fn gated_backward_kernel<E: Float, N: Size>(
    grad: &Array<Vector<E, N>>,
    gate_up: &Array<Vector<E, N>>,
    out: &mut Array<Vector<E, N>>,
    len: usize,
    #[comptime] half: usize,
    #[comptime] nonlinearity: Nonlinearity,
    #[define(E)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < len {
        let at = own_gate(half);
        let gate = opened(wide(gate_up[at]), nonlinearity);
        let up = passed(wide(gate_up[at + half]), nonlinearity);
        let slope = wide(grad[ABSOLUTE_POS]);
        out[at] = Vector::cast_from(slope * up.value * gate.slope);
        out[at + half] = Vector::cast_from(slope * gate.value * up.slope);
    }
}

pub(super) fn backward<R: CubeRuntime>(
    grad: &Dense<R>,
    gate_up: &Dense<R>,
    nonlinearity: Nonlinearity,
) -> Dense<R> {
    let out = gate_up.twin();
    let width = grad.width(grad.cols);
    let len = grad.len() / width;
    gated_backward_kernel::launch(
        out.client(),
        spread(len),
        cube(UNITS),
        width,
        grad.arg(),
        gate_up.arg(),
        out.arg(),
        len,
        grad.cols / width,
        nonlinearity,
        grad.storage(),
    );
    out
}
