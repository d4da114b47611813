//! Softmax over one row. The order of each sum depends on the row's length alone.

use pulp::Simd;

use super::simd::{EXP_FLOOR, exp, load, max, store, vectorize};

/// `sink` is one more score, whose share is given to none of the row. It is -∞ if there is none.
pub(super) fn softmax(row: &mut [f32], sink: f32) {
    #[inline(always)]
    fn run<S: Simd>(simd: S, row: &mut [f32], sink: f32) {
        let peak = max(simd, row).max(sink);
        let top = simd.splat_f32s(peak);
        let mut sum = simd.splat_f32s(0.0);
        for at in (0..row.len()).step_by(S::F32_LANES) {
            let weight = exp(simd, simd.sub_f32s(load(simd, row, at, f32::NEG_INFINITY), top));
            sum = simd.add_f32s(sum, weight);
            store(simd, row, at, weight);
        }
        let scale = 1.0 / (simd.reduce_sum_f32s(sum) + (sink - peak).exp());
        for value in row {
            *value *= scale;
        }
    }
    vectorize!(|simd| run(simd, row, sink))
}

/// Turns logits into log-probabilities, and returns the entropy. A logit of -∞ is a banned token.
pub(super) fn log_softmax(row: &mut [f32], temperature: f32) -> f32 {
    #[inline(always)]
    fn run<S: Simd>(simd: S, row: &mut [f32], temperature: f32) -> f32 {
        /// Sums are flushed to f64 this often, because a vocabulary is long.
        const FLUSH: usize = 1024;
        let top = simd.splat_f32s(max(simd, row));
        let temperature = simd.splat_f32s(temperature);
        let (mut total, mut weighted) = (0.0, 0.0);
        for part in row.chunks_mut(FLUSH) {
            let (mut sum, mut moment) = (simd.splat_f32s(0.0), simd.splat_f32s(0.0));
            for at in (0..part.len()).step_by(S::F32_LANES) {
                let logit = load(simd, part, at, f32::NEG_INFINITY);
                let shifted = simd.div_f32s(simd.sub_f32s(logit, top), temperature);
                let weight = exp(simd, shifted);
                let finite = simd.max_f32s(shifted, simd.splat_f32s(EXP_FLOOR));
                sum = simd.add_f32s(sum, weight);
                moment = simd.mul_add_e_f32s(weight, finite, moment);
                store(simd, part, at, shifted);
            }
            total += f64::from(simd.reduce_sum_f32s(sum));
            weighted += f64::from(simd.reduce_sum_f32s(moment));
        }
        let log_total = f64::ln(total);
        for value in row {
            *value -= log_total as f32;
        }
        (log_total - weighted / total) as f32
    }
    vectorize!(|simd| run(simd, row, temperature))
}

/// `out = scale * exp(logprobs)`
pub(super) fn scaled_probabilities(out: &mut [f32], logprobs: &[f32], scale: f32) {
    #[inline(always)]
    fn run<S: Simd>(simd: S, out: &mut [f32], logprobs: &[f32], scale: f32) {
        for at in (0..out.len()).step_by(S::F32_LANES) {
            let probability = exp(simd, load(simd, logprobs, at, 0.0));
            store(simd, out, at, simd.mul_f32s(probability, simd.splat_f32s(scale)));
        }
    }
    vectorize!(|simd| run(simd, out, logprobs, scale))
}
