//! A softmax over keys that come a tile at a time.

use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::tiling::Tiling;
use crate::Attention;
use crate::gpu::Gpu;
use crate::gpu::buffer::Dense;
use crate::gpu::tile::{Pair, blend, element, filled, row_sum, store};
use crate::gpu::values::quick_exp;

/// The score of a key that a query may not see. Its exponential is 0 even beside [`FLOOR`].
pub(super) const MASKED: f32 = -1e30;
/// Where a running maximum starts.
pub(super) const FLOOR: f32 = -1e20;

/// A kernel's argument for a layer's sinks. With none it is never read, and any `input` stands in.
pub(super) fn sinks<R: CubeRuntime>(layer: &Attention<Gpu<R>>, input: &Dense<R>) -> ArrayArg<R> {
    layer.sinks.clone().map_or_else(|| input.arg(), |sinks| Dense::new(sinks).arg())
}

/// For each of the unit's lines.
#[derive(CubeType)]
pub(super) struct Softmax {
    peaks: Array<f32>,
    /// Of this unit's columns alone, until [`Softmax::close`].
    masses: Array<f32>,
    sums: Array<f32>,
}

#[cube]
impl Softmax {
    pub(super) fn new(#[comptime] t: Tiling) -> Softmax {
        Softmax {
            peaks: filled(comptime!(t.lines()), f32::new(FLOOR)),
            masses: filled(comptime!(t.lines()), 0f32),
            sums: filled(comptime!(t.sums()), 0f32),
        }
    }

    /// Before any tile: a score with no value, which the four units of each line share.
    pub(super) fn start_with_sink(&mut self, sink: f32, #[comptime] t: Tiling) {
        #[unroll]
        for line in 0..comptime!(t.lines()) {
            self.peaks[line] = sink;
            self.masses[line] = 0.25f32;
        }
    }

    /// `scores` are not yet scaled. Their values begin at row `first_row` of `values`.
    pub(super) fn absorb<E: Float, N: Size>(
        &mut self,
        scores: &mut Array<f32>,
        values: &SharedMemory<Vector<E, N>>,
        first_row: usize,
        #[comptime] t: Tiling,
    ) {
        let scale = comptime!(t.scale());
        let mut peaks = Array::<f32>::new(comptime!(t.lines()));
        let mut has_risen = false;
        #[unroll]
        for line in 0..comptime!(t.lines()) {
            let mut best = f32::new(MASKED);
            #[unroll]
            for own in 0..comptime!(t.step / 4) {
                best = best.max(scores[comptime!(element(line, own, t.step))]);
            }
            best = best.max(plane_shuffle_xor(best, 1));
            best = best.max(plane_shuffle_xor(best, 2));
            peaks[line] = self.peaks[line].max(best * scale);
            has_risen = has_risen || peaks[line] > self.peaks[line];
        }
        // Far into a long sequence, a tile seldom has a new peak.
        if has_risen {
            #[unroll]
            for line in 0..comptime!(t.lines()) {
                let fade = quick_exp(self.peaks[line] - peaks[line]);
                self.peaks[line] = peaks[line];
                self.masses[line] *= fade;
                #[unroll]
                for own in 0..comptime!(t.tiles.padded() / 4) {
                    self.sums[comptime!(element(line, own, t.tiles.padded()))] *= fade;
                }
            }
        }
        #[unroll]
        for line in 0..comptime!(t.lines()) {
            #[unroll]
            for own in 0..comptime!(t.step / 4) {
                let i = comptime!(element(line, own, t.step));
                scores[i] = quick_exp(scores[i] * scale - self.peaks[line]);
                self.masses[line] += scores[i];
            }
        }
        blend(&mut self.sums, scores, t.blocks, values, first_row, t.step, t.tiles);
    }

    /// After the last tile, in every unit.
    pub(super) fn close(&mut self, #[comptime] t: Tiling) {
        #[unroll]
        for line in 0..comptime!(t.lines()) {
            self.masses[line] = row_sum(self.masses[line]).max(1e-30f32);
        }
    }

    /// Writes a line to the `index`th head of `out`, and its log-denominator to `norms[index]`.
    pub(super) fn write<O: Float>(
        &self,
        out: &mut Array<Pair<O>>,
        norms: &mut Array<f32>,
        index: usize,
        #[comptime] line: usize,
        #[comptime] t: Tiling,
    ) {
        let start = index * comptime!(t.heads.dim / 2);
        store(out, start, &self.sums, line, 1f32 / self.masses[line], t.tiles);
        if UNIT_POS_X.is_multiple_of(4) {
            norms[index] = self.peaks[line] + self.masses[line].ln();
        }
    }
}
