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

/// Adds the gradient of the norm's weights to `sums`, which has their length.
pub(super) fn add_norm_gradient(sums: &mut [f32], grad: &[f32], x: &[f32], epsilon: f32) {
    let len = sums.len();
    vectorize!(|simd| {
        for (grad, x) in grad.chunks_exact(len).zip(x.chunks_exact(len)) {
            let scale = inverse_rms(simd, x, epsilon);
            for i in 0..len {
                sums[i] += grad[i] * x[i] * scale;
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

/// `out += factor * x`
pub(super) fn add_multiple(out: &mut [f32], factor: f32, x: &[f32]) {
    vectorize!(|_simd| {
        for (out, x) in out.iter_mut().zip(x) {
            *out += factor * x;
        }
    })
}

/// `out += left * right`
pub(super) fn add_products(out: &mut [f32], left: &[f32], right: &[f32]) {
    vectorize!(|_simd| {
        for ((out, left), right) in out.iter_mut().zip(left).zip(right) {
            *out += left * right;
        }
    })
}

pub(super) fn inner(left: &[f32], right: &[f32]) -> f32 {
    vectorize!(|simd| dot(simd, left, right))
}

#[inline(always)]
fn sigmoid<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let one = simd.splat_f32s(1.0);
    let negated = simd.min_f32s(simd.neg_f32s(x), simd.splat_f32s(60.0));
    simd.div_f32s(one, simd.add_f32s(one, exp(simd, negated)))
}

/// Each logit becomes `cap * tanh(logit / cap)`.
pub(super) fn soft_cap(logits: &mut [f32], cap: f32) {
    vectorize!(|simd| {
        for at in (0..logits.len()).step_by(lanes(simd)) {
            let doubled = simd.mul_f32s(load(simd, logits, at, 0.0), simd.splat_f32s(2.0 / cap));
            let centred = simd.sub_f32s(sigmoid(simd, doubled), simd.splat_f32s(0.5));
            store(simd, logits, at, simd.mul_f32s(centred, simd.splat_f32s(2.0 * cap)));
        }
    })
}

/// A [`Nonlinearity`] at `x`, and its slope there.
#[inline(always)]
fn opened<S: Simd>(simd: S, x: S::f32s, nonlinearity: Nonlinearity) -> [S::f32s; 2] {
    let one = simd.splat_f32s(1.0);
    let (gate, curve, curve_slope) = match nonlinearity {
        Nonlinearity::Silu | Nonlinearity::Sigmoid => (x, x, one),
        Nonlinearity::GeluTanh => {
            let square = simd.mul_f32s(x, x);
            let linear = simd.splat_f32s(GELU_LINEAR);
            let factor = simd.mul_add_e_f32s(square, simd.splat_f32s(GELU_CUBIC), linear);
            let slope = simd.mul_add_e_f32s(square, simd.splat_f32s(3.0 * GELU_CUBIC), linear);
            (x, simd.mul_f32s(x, factor), slope)
        }
        Nonlinearity::Clamped(clamp) => {
            let gate = simd.min_f32s(simd.splat_f32s(clamp.limit()), x);
            let steepness = simd.splat_f32s(clamp.steepness());
            (gate, simd.mul_f32s(gate, steepness), steepness)
        }
    };
    let sigmoid = sigmoid(simd, curve);
    let rest = simd.sub_f32s(one, sigmoid);
    if nonlinearity == Nonlinearity::Sigmoid {
        return [sigmoid, simd.mul_f32s(sigmoid, rest)];
    }
    let opened = simd.mul_f32s(gate, sigmoid);
    let slope = simd.mul_add_e_f32s(opened, simd.mul_f32s(rest, curve_slope), sigmoid);
    [opened, simd.select_f32s(simd.less_than_f32s(gate, x), simd.splat_f32s(0.0), slope)]
}

/// What a gate multiplies, and the slope of that.
#[inline(always)]
fn passed<S: Simd>(simd: S, up: S::f32s, nonlinearity: Nonlinearity) -> [S::f32s; 2] {
    let one = simd.splat_f32s(1.0);
    let Nonlinearity::Clamped(clamp) = nonlinearity else { return [up, one] };
    let limit = simd.splat_f32s(clamp.limit());
    let within = simd.max_f32s(simd.neg_f32s(limit), simd.min_f32s(limit, up));
    let slope = simd.select_f32s(simd.equal_f32s(within, up), one, simd.splat_f32s(0.0));
    [simd.add_f32s(within, one), slope]
}

pub(super) fn silu(values: &mut [f32]) {
    vectorize!(|simd| {
        for at in (0..values.len()).step_by(lanes(simd)) {
            let [value, _] = opened(simd, load(simd, values, at, 0.0), Nonlinearity::Silu);
            store(simd, values, at, value);
        }
    })
}

/// In place, for the inputs `x`.
pub(super) fn silu_backward(grad: &mut [f32], x: &[f32]) {
    vectorize!(|simd| {
        for at in (0..grad.len()).step_by(lanes(simd)) {
            let [_, slope] = opened(simd, load(simd, x, at, 0.0), Nonlinearity::Silu);
            let product = simd.mul_f32s(load(simd, grad, at, 0.0), slope);
            store(simd, grad, at, product);
        }
    })
}

/// `gate_up` has twice the length of `out`.
pub(super) fn gated(out: &mut [f32], gate_up: &[f32], nonlinearity: Nonlinearity) {
    let (gate, up) = gate_up.split_at(out.len());
    vectorize!(|simd| {
        for at in (0..out.len()).step_by(lanes(simd)) {
            let [opened, _] = opened(simd, load(simd, gate, at, 0.0), nonlinearity);
            let [passed, _] = passed(simd, load(simd, up, at, 0.0), nonlinearity);
            store(simd, out, at, simd.mul_f32s(opened, passed));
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
            let [opened, gate_slope] = opened(simd, load(simd, gate, at, 0.0), nonlinearity);
            let [passed, up_slope] = passed(simd, load(simd, up, at, 0.0), nonlinearity);
            store(simd, by_gate, at, simd.mul_f32s(simd.mul_f32s(grad, passed), gate_slope));
            store(simd, by_up, at, simd.mul_f32s(simd.mul_f32s(grad, opened), up_slope));
        }
    })
}
