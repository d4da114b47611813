//! RMSNorm, RoPE and SwiGLU. Each crosses memory once, and computes in f32.

use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::buffer::{Dense, UNITS, cube, grid, spread};
use super::reduce::cube_sum;

#[cube]
pub(super) fn wide<E: Float, N: Size>(value: Vector<E, N>) -> Vector<f32, N> {
    Vector::cast_from(value)
}

#[cube]
fn total<N: Size>(value: Vector<f32, N>) -> f32 {
    let mut sum = 0f32;
    #[unroll]
    for i in 0..N::value() {
        sum += value[i];
    }
    sum
}

/// A cube for each run of `len` vectors. Going forward, `grad` is not read.
#[cube(launch)]
fn rms_norm_kernel<E: Float, N: Size>(
    x: &Array<Vector<E, N>>,
    grad: &Array<Vector<E, N>>,
    weight: &Array<Vector<f32, N>>,
    out: &mut Array<Vector<E, N>>,
    runs: usize,
    len: usize,
    epsilon: f32,
    #[comptime] is_backward: bool,
    #[define(E)] _dtype: StorageType,
) {
    if CUBE_POS >= runs {
        terminate!();
    }
    let start = CUBE_POS * len;
    let mut squares = 0f32;
    let mut overlap = 0f32;
    for i in range_stepped(UNIT_POS as usize, len, CUBE_DIM as usize) {
        let value = wide(x[start + i]);
        squares += total(value * value);
        if is_backward {
            overlap += total(value * weight[i] * wide(grad[start + i]));
        }
    }
    let count = f32::cast_from(len * N::value());
    let inverse = 1f32 / (cube_sum(squares) / count + epsilon).sqrt();
    if is_backward {
        overlap = cube_sum(overlap) * inverse * inverse / count;
    }
    for i in range_stepped(UNIT_POS as usize, len, CUBE_DIM as usize) {
        let value = wide(x[start + i]);
        let result = if is_backward {
            weight[i] * wide(grad[start + i]) - value * Vector::new(overlap)
        } else {
            weight[i] * value
        };
        out[start + i] = Vector::cast_from(result * Vector::new(inverse));
    }
}

/// With `grad`, the gradient of the input.
pub(super) fn rms_norm<R: CubeRuntime>(
    x: &Dense<R>,
    grad: Option<&Dense<R>>,
    weight: &Dense<R>,
    epsilon: f32,
) -> Dense<R> {
    let (out, width, runs) = (x.twin(), weight.width(weight.cols), x.len() / weight.cols);
    let len = weight.cols / width;
    rms_norm_kernel::launch(
        x.client(),
        grid(runs),
        cube(if len <= 64 { 32 } else { 128 }),
        width,
        x.arg(),
        grad.unwrap_or(x).arg(),
        weight.arg(),
        out.arg(),
        runs,
        len,
        epsilon,
        grad.is_some(),
        x.storage(),
    );
    out
}

/// A unit for each of `pairs` pairs of vectors; a head has `half` of them, and a token `per_token`.
#[cube(launch)]
fn rope_kernel<E: Float, N: Size>(
    x: &Array<Vector<E, N>>,
    cos: &Array<Vector<f32, N>>,
    sin: &Array<Vector<f32, N>>,
    out: &mut Array<Vector<E, N>>,
    pairs: usize,
    per_token: usize,
    half: usize,
    direction: f32,
    #[define(E)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < pairs {
        let angle = ABSOLUTE_POS / per_token * half + ABSOLUTE_POS % half;
        let at = ABSOLUTE_POS / half * half * 2 + ABSOLUTE_POS % half;
        let (low, high) = (wide(x[at]), wide(x[at + half]));
        let turn = sin[angle] * Vector::new(direction);
        out[at] = Vector::cast_from(low * cos[angle] - high * turn);
        out[at + half] = Vector::cast_from(high * cos[angle] + low * turn);
    }
}

/// `direction` is 1 going forward, and -1 for the gradient.
pub(super) fn rope<R: CubeRuntime>(
    x: &Dense<R>,
    [cos, sin]: [Dense<R>; 2],
    direction: f32,
) -> Dense<R> {
    let (out, width) = (x.twin(), cos.width(cos.cols));
    let pairs = x.len() / 2 / width;
    rope_kernel::launch(
        x.client(),
        spread(pairs),
        cube(UNITS),
        width,
        x.arg(),
        cos.arg(),
        sin.arg(),
        out.arg(),
        pairs,
        pairs / x.rows,
        cos.cols / width,
        direction,
        x.storage(),
    );
    out
}

#[cube]
fn sigmoid<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    let one = Vector::new(1f32);
    one / (one + (Vector::new(0f32) - x).min(Vector::new(80f32)).exp())
}

#[cube(launch)]
fn swiglu_kernel<E: Float, N: Size>(
    gate: &Array<Vector<E, N>>,
    up: &Array<Vector<E, N>>,
    out: &mut Array<Vector<E, N>>,
    len: usize,
    #[define(E)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < len {
        let x = wide(gate[ABSOLUTE_POS]);
        out[ABSOLUTE_POS] = Vector::cast_from(x * sigmoid(x) * wide(up[ABSOLUTE_POS]));
    }
}

pub(super) fn swiglu<R: CubeRuntime>(gate: &Dense<R>, up: &Dense<R>) -> Dense<R> {
    let (out, width) = (gate.twin(), gate.width(gate.cols));
    let len = gate.len() / width;
    swiglu_kernel::launch(
        gate.client(),
        spread(len),
        cube(UNITS),
        width,
        gate.arg(),
        up.arg(),
        out.arg(),
        len,
        gate.storage(),
    );
    out
}

#[cube(launch)]
fn swiglu_backward_kernel<E: Float, N: Size>(
    grad: &Array<Vector<E, N>>,
    gate: &Array<Vector<E, N>>,
    up: &Array<Vector<E, N>>,
    by_gate: &mut Array<Vector<E, N>>,
    by_up: &mut Array<Vector<E, N>>,
    len: usize,
    #[define(E)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < len {
        let (x, one) = (wide(gate[ABSOLUTE_POS]), Vector::new(1f32));
        let share = sigmoid(x);
        let passed = wide(grad[ABSOLUTE_POS]) * share;
        by_up[ABSOLUTE_POS] = Vector::cast_from(passed * x);
        by_gate[ABSOLUTE_POS] =
            Vector::cast_from(passed * wide(up[ABSOLUTE_POS]) * (one + x * (one - share)));
    }
}

pub(super) fn swiglu_backward<R: CubeRuntime>([grad, gate, up]: [Dense<R>; 3]) -> [Dense<R>; 2] {
    let (by_gate, by_up, width) = (gate.twin(), gate.twin(), gate.width(gate.cols));
    let len = gate.len() / width;
    swiglu_backward_kernel::launch(
        gate.client(),
        spread(len),
        cube(UNITS),
        width,
        grad.arg(),
        gate.arg(),
        up.arg(),
        by_gate.arg(),
        by_up.arg(),
        len,
        gate.storage(),
    );
    [by_gate, by_up]
}
