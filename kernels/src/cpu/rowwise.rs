//! RMSNorm, RoPE and gates on one row, each in a single trip through memory.

use pulp::Simd;

use super::simd::{dot, exp, lanes, load, store, vectorize};
use crate::Nonlinearity;
use crate::parts::{GELU_CUBIC, GELU_LINEAR};

#[inline(always)]
fn inverse_rms<S: Simd>(simd: S, x: &[f32], epsilon: f32) -> f32 {
    1.0 / (dot(simd, x, x) / x.len() as f32 + epsilon).sqrt()
}

pub(super) fn rms_norm(out: &mut [f32], x: &[f32], weight: &[f32], epsilon: f32) {
    let len = weight.len();
    vectorize!(|simd| {
        for (out, x) in out.chunks_exact_mut(len).zip(x.chunks_exact(len)) {
            let scale = inverse_rms(simd, x, epsilon);
            for i in 0..len {
                out[i] = x[i] * scale * weight[i];
            }
        }
    })
}

pub(super) fn rms_norm_backward(
    out: &mut [f32],
    grad: &[f32],
    x: &[f32],
    weight: &[f32],
    epsilon: f32,
) {
    let len = weight.len();
    vectorize!(|simd| {
        let inputs = grad.chunks_exact(len).zip(x.chunks_exact(len));
        for (out, (grad, x)) in out.chunks_exact_mut(len).zip(inputs) {
            for i in 0..len {
                out[i] = grad[i] * weight[i];
            }
            let scale = inverse_rms(simd, x, epsilon);
            let along_x = dot(simd, out, x) * scale * scale / len as f32;
            for i in 0..len {
                out[i] = (out[i] - x[i] * along_x) * scale;
            }
        }
    })
}

/// In place. `direction` is 1, or -1 to rotate back.
pub(super) fn rope(x: &mut [f32], cos: &[f32], sin: &[f32], direction: f32) {
    let half = cos.len();
    let sin = &sin[..half];
    vectorize!(|_simd| {
        for head in x.chunks_exact_mut(2 * half) {
            let (lows, highs) = head.split_at_mut(half);
            for i in 0..half {
                let low = lows[i];
                let high = highs[i];
                lows[i] = low * cos[i] - high * (sin[i] * direction);
                highs[i] = high * cos[i] + low * (sin[i] * direction);
            }
        }
    })
}

pub(super) fn add(out: &mut [f32], left: &[f32], right: &[f32]) {
    vectorize!(|_simd| {
        for ((out, left), right) in out.iter_mut().zip(left).zip(right) {
            *out = left + right;
        }
    })
}

#[inline(always)]
fn sigmoid<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let one = simd.splat_f32s(1.0);
    let negated = simd.min_f32s(simd.neg_f32s(x), simd.splat_f32s(60.0));
    simd.div_f32s(one, simd.add_f32s(one, exp(simd, negated)))
}

/// The curve of a [`Nonlinearity`] at `x`, and its slope there.
#[inline(always)]
fn curve<S: Simd>(simd: S, x: S::f32s, nonlinearity: Nonlinearity) -> [S::f32s; 2] {
    match nonlinearity {
        Nonlinearity::Silu => [x, simd.splat_f32s(1.0)],
        Nonlinearity::GeluTanh => {
            let square = simd.mul_f32s(x, x);
            let linear = simd.splat_f32s(GELU_LINEAR);
            let factor = simd.mul_add_e_f32s(square, simd.splat_f32s(GELU_CUBIC), linear);
            let slope = simd.mul_add_e_f32s(square, simd.splat_f32s(3.0 * GELU_CUBIC), linear);
            [simd.mul_f32s(x, factor), slope]
        }
    }
}

/// `gate_up` has twice the length of `out`.
pub(super) fn gated(out: &mut [f32], gate_up: &[f32], nonlinearity: Nonlinearity) {
    let (gate, up) = gate_up.split_at(out.len());
    vectorize!(|simd| {
        for at in (0..out.len()).step_by(lanes(simd)) {
            let gate = load(simd, gate, at, 0.0);
            let [curve, _] = curve(simd, gate, nonlinearity);
            let opened = simd.mul_f32s(gate, sigmoid(simd, curve));
            store(simd, out, at, simd.mul_f32s(opened, load(simd, up, at, 0.0)));
        }
    })
}

/// `out` and `gate_up` have twice the length of `grad`.
pub(super) fn gated_backward(
    out: &mut [f32],
    grad: &[f32],
    gate_up: &[f32],
    nonlinearity: Nonlinearity,
) {
    let (gate, up) = gate_up.split_at(grad.len());
    let (by_gate, by_up) = out.split_at_mut(grad.len());
    vectorize!(|simd| {
        for at in (0..grad.len()).step_by(lanes(simd)) {
            let grad = load(simd, grad, at, 0.0);
            let gate = load(simd, gate, at, 0.0);
            let [curve, curve_slope] = curve(simd, gate, nonlinearity);
            let sigmoid = sigmoid(simd, curve);
            let opened = simd.mul_f32s(gate, sigmoid);
            let rest = simd.sub_f32s(simd.splat_f32s(1.0), sigmoid);
            let slope = simd.mul_add_e_f32s(opened, simd.mul_f32s(rest, curve_slope), sigmoid);
            let through_up = simd.mul_f32s(grad, load(simd, up, at, 0.0));
            store(simd, by_gate, at, simd.mul_f32s(through_up, slope));
            store(simd, by_up, at, simd.mul_f32s(grad, opened));
        }
    })
}
