//! A constant right-hand matrix in NF4. A product widens a little of it at a time, in the cache.

use std::ops::Range;

use pulp::Simd;

use super::buffer::{Cursor, View};
use super::gemm::{self, Destination, Floats, Upcoming};
use super::panels::{Format, Packed, Panels, Source, Square, WIDEST_PANEL};
use super::simd::vectorize;
use crate::nf4::{self, BLOCK, LEVELS};

/// The inputs of a panel that are widened at once.
const WIDENED_DEPTH: usize = 8 * BLOCK;

/// The levels of a byte's two codes.
const PAIRS: [[f32; 2]; 256] = {
    let mut pairs = [[0.0; 2]; 256];
    let mut byte = 0;
    while byte < 256 {
        pairs[byte] = [LEVELS[byte % 16], LEVELS[byte / 16]];
        byte += 1;
    }
    pairs
};

pub(super) struct Codes {
    /// `[panel][input][column of the panel]`, with two columns in a byte.
    codes: Vec<u8>,
    /// `[panel][block of inputs][column of the panel]`, as the bits of bf16.
    scales: Vec<u16>,
    inputs: usize,
    cols: usize,
    width: usize,
}

impl Codes {
    /// Each row of `values` is a column.
    pub(super) fn new(values: &[f32], [inputs, cols]: [usize; 2]) -> Self {
        let width = gemm::panel_width();
        let len = inputs * cols.next_multiple_of(width);
        let mut codes = vec![0; len / 2];
        let mut scales = vec![0; len / BLOCK];
        for (index, block) in nf4::encode(values).iter().enumerate() {
            let col = index * BLOCK / inputs;
            let lane = col % width;
            let first = col / width * inputs + index * BLOCK % inputs;
            scales[first / BLOCK * width + lane] = (block.scale.to_bits() >> 16) as u16;
            let bytes = codes[(first * width + lane) / 2..].iter_mut().step_by(width / 2);
            for (byte, code) in bytes.zip(block.codes) {
                *byte |= code << (4 * (lane % 2));
            }
        }
        Self { codes, scales, inputs, cols, width }
    }

    /// Writes a row of the panel for each of `inputs`, which lie within one block.
    #[inline(always)]
    fn widen<S: Simd>(&self, _: S, panel: usize, inputs: Range<usize>, out: &mut [f32]) {
        let width = 2 * S::F32_LANES;
        let first = panel * self.inputs + inputs.start;
        let mut scales = [0.0; WIDEST_PANEL];
        for (scale, &bits) in scales.iter_mut().zip(&self.scales[first / BLOCK * width..][..width])
        {
            *scale = f32::from_bits(u32::from(bits) << 16);
        }
        let out = &mut out[..inputs.len() * width];
        for (pair, &byte) in out.as_chunks_mut().0.iter_mut().zip(&self.codes[first * width / 2..])
        {
            *pair = PAIRS[usize::from(byte)];
        }
        for row in out.chunks_exact_mut(width) {
            for lane in 0..width {
                row[lane] = nf4::narrowed(row[lane] * scales[lane]);
            }
        }
    }
}

/// As its own transpose.
impl Source for Codes {
    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, [col, input]: [usize; 2], square: &mut Square<S>) {
        let side = 2 * S::F32_LANES;
        self.widen(
            simd,
            col / side,
            input..input + side,
            bytemuck::cast_slice_mut(&mut square[..]),
        );
    }
}

impl Packed for Codes {
    fn shape(&self) -> [usize; 2] {
        [self.inputs, self.cols]
    }

    fn copy_column(&self, _: usize, _: &mut [f32]) {
        unreachable!("an embedding or a head is never in NF4")
    }

    fn transposed(&self) -> Panels {
        Panels::new([self.cols, self.inputs], Format::Halves, self)
    }

    unsafe fn multiply_at(&self, out: Cursor, x: View, panels: Range<usize>, accumulate: bool) {
        let mut widened = vec![0.0; WIDENED_DEPTH * self.width];
        for panel in panels {
            let col = panel * self.width;
            for start in (0..self.inputs).step_by(WIDENED_DEPTH) {
                let end = self.inputs.min(start + WIDENED_DEPTH);
                let blocks = widened.chunks_exact_mut(BLOCK * self.width);
                for (first, block) in (start..end).step_by(BLOCK).zip(blocks) {
                    vectorize!(|simd| self.widen(simd, panel, first..first + BLOCK, block));
                }
                let to = Destination {
                    out: out.at(0, col),
                    cols: self.width.min(self.cols - col),
                    accumulate: accumulate || start > 0,
                };
                let following = (panel * self.inputs + end) * self.width / 2;
                let next = Upcoming {
                    ptr: self.codes.as_ptr().wrapping_add(following),
                    bytes_per_k: self.width / 2,
                };
                let floats = Floats { ptr: widened.as_ptr(), stride: self.width };
                // SAFETY: that many whole rows were just widened; the rest is the caller's promise.
                unsafe { gemm::multiply_panel(x.cols(start..end), floats, to, next) }
            }
        }
    }
}
