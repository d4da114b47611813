//! RMSNorm, RoPE and SwiGLU on one row, each in a single trip through memory.

use pulp::Simd;

use super::simd::{dot, exp, load, store, vectorize};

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

/// `direction` is 1, or -1 to rotate back.
pub(super) fn rope(out: &mut [f32], x: &[f32], cos: &[f32], sin: &[f32], direction: f32) {
    let half = cos.len();
    let sin = &sin[..half];
    vectorize!(|_simd| {
        for (out, x) in out.chunks_exact_mut(2 * half).zip(x.chunks_exact(2 * half)) {
            let ((out_low, out_high), (low, high)) = (out.split_at_mut(half), x.split_at(half));
            for i in 0..half {
                out_low[i] = low[i] * cos[i] - high[i] * (sin[i] * direction);
                out_high[i] = high[i] * cos[i] + low[i] * (sin[i] * direction);
            }
        }
    })
}

#[inline(always)]
fn sigmoid<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let one = simd.splat_f32s(1.0);
    let negated = simd.min_f32s(simd.neg_f32s(x), simd.splat_f32s(60.0));
    simd.div_f32s(one, simd.add_f32s(one, exp(simd, negated)))
}

pub(super) fn swiglu(out: &mut [f32], gate: &[f32], up: &[f32]) {
    #[inline(always)]
    fn run<S: Simd>(simd: S, out: &mut [f32], gate: &[f32], up: &[f32]) {
        for at in (0..out.len()).step_by(S::F32_LANES) {
            let gate = load(simd, gate, at, 0.0);
            let silu = simd.mul_f32s(gate, sigmoid(simd, gate));
            store(simd, out, at, simd.mul_f32s(silu, load(simd, up, at, 0.0)));
        }
    }
    vectorize!(|simd| run(simd, out, gate, up))
}

pub(super) fn swiglu_backward(out: [&mut [f32]; 2], grad: &[f32], gate: &[f32], up: &[f32]) {
    #[inline(always)]
    fn run<S: Simd>(
        simd: S,
        [d_gate, d_up]: [&mut [f32]; 2],
        grad: &[f32],
        gate: &[f32],
        up: &[f32],
    ) {
        for at in (0..grad.len()).step_by(S::F32_LANES) {
            let (grad, gate) = (load(simd, grad, at, 0.0), load(simd, gate, at, 0.0));
            let sigmoid = sigmoid(simd, gate);
            let silu = simd.mul_f32s(gate, sigmoid);
            let rest = simd.sub_f32s(simd.splat_f32s(1.0), sigmoid);
            let slope = simd.mul_add_e_f32s(silu, rest, sigmoid);
            let through_up = simd.mul_f32s(grad, load(simd, up, at, 0.0));
            store(simd, d_gate, at, simd.mul_f32s(through_up, slope));
            store(simd, d_up, at, simd.mul_f32s(grad, silu));
        }
    }
    vectorize!(|simd| run(simd, out, grad, gate, up))
}
