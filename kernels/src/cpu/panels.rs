//! A constant right-hand matrix, laid out in the order in which a product reads it.

use std::ops::Range;

use pulp::Simd;
use rayon::prelude::*;

use super::bf16;
use super::buffer::{Cursor, View};
use super::gemm::{self, Destination, Floats, Halves, Upcoming};
use super::simd::vectorize;
use super::transpose::transpose;

/// A tile's sums stay in registers for this many steps. A multiple of twice any panel's width.
const BLOCK_DEPTH: usize = 768;
pub(super) const WIDEST_PANEL: usize = 32;
const HIGH: u32 = 0xffff_0000;

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct CacheLine([u32; 16]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    Floats,
    /// bf16, with two columns in a word. The arithmetic is that of `Floats`, on half the memory.
    Halves,
    /// bf16, with two rows in a word, for dot-product instructions. The other side is rounded too.
    Pairs,
}

/// An `[inputs, cols]` matrix stored as `[block of depth][panel][k][column of the panel]`.
pub(super) struct Panels {
    lines: Vec<CacheLine>,
    inputs: usize,
    /// Rows of words.
    depth: usize,
    cols: usize,
    width: usize,
    format: Format,
}

/// A column in each row. As many rows are in use as two vectors have lanes.
pub(super) type Square<S> = [[<S as Simd>::f32s; 2]; WIDEST_PANEL];

/// An `[inputs, cols]` matrix that a product takes a panel of columns at a time.
pub(super) trait Packed: Send + Sync {
    fn shape(&self) -> [usize; 2];

    fn copy_column(&self, col: usize, out: &mut [f32]);

    fn transposed(&self) -> Panels;

    /// What the words of a left-hand matrix are, if they are not its floats.
    fn words_of(&self, _x: View) -> Option<Vec<f32>> {
        None
    }

    /// `x · self` for the columns of `panels`, on this thread. `x` is as [`Self::words_of`] has it.
    ///
    /// # Safety
    /// As [`gemm::multiply_at`], for those columns.
    unsafe fn multiply_at(&self, out: Cursor, x: View, panels: Range<usize>, accumulate: bool);
}

/// A matrix to pack.
pub(super) trait Source: Sync {
    /// Reads the square that starts at `[row, col]`, with zeros past the matrix's edges.
    fn read<S: Simd>(&self, simd: S, corner: [usize; 2], square: &mut Square<S>);
}

/// Each row of `values` is a column.
pub(super) struct Transposed<'a> {
    pub(super) values: View<'a>,
    pub(super) format: Format,
}

impl Source for Transposed<'_> {
    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, [row, col]: [usize; 2], square: &mut Square<S>) {
        square.fill([simd.splat_f32s(0.0); 2]);
        for (col, out) in (col..self.values.shape()[0]).zip(&mut square[..2 * S::F32_LANES]) {
            let out: &mut [u32] = bytemuck::cast_slice_mut(out);
            for (out, &value) in out.iter_mut().zip(&self.values.row(col)[row..]) {
                *out =
                    if self.format == Format::Floats { value.to_bits() } else { bf16::bits(value) };
            }
        }
    }
}

/// As its own transpose.
impl Source for Panels {
    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, [col, input]: [usize; 2], square: &mut Square<S>) {
        let side = 2 * S::F32_LANES;
        let inputs = side.min(self.inputs - input);
        let rows = if self.format == Format::Pairs { inputs.div_ceil(2) } else { inputs };
        let words = &self.words_from(input, col / side)[..rows * self.row_words()];
        let ahead = 2 * self.block_of(input).len() * self.row_words();
        for line in words.chunks(16) {
            gemm::prefetch(line.as_ptr().wrapping_add(ahead).cast());
        }
        square[inputs..side].fill([simd.splat_f32s(0.0); 2]);
        let vectors: &[S::u32s] = bytemuck::cast_slice(words);
        match self.format {
            Format::Floats => square[..rows].copy_from_slice(bytemuck::cast_slice(vectors)),
            Format::Halves => {
                for (out, &words) in square.iter_mut().zip(vectors) {
                    *out = gemm::widen(simd, words);
                }
            }
            Format::Pairs => {
                let pairs = square.as_chunks_mut().0.iter_mut();
                for (out, &[left, right]) in pairs.zip(vectors.as_chunks().0) {
                    let (left, right) = (gemm::widen(simd, left), gemm::widen(simd, right));
                    *out = [[left[0], right[0]], [left[1], right[1]]];
                }
            }
        }
    }
}

/// The reverse of [`gemm::widen`], for two vectors.
#[inline(always)]
fn join<S: Simd>(simd: S, low: &mut [S::f32s; 2], high: [S::f32s; 2]) {
    for (low, high) in low.iter_mut().zip(high) {
        let moved = simd.wrapping_dyn_shr_u32s(simd.transmute_u32s_f32s(*low), simd.splat_u32s(16));
        *low = simd.or_f32s(simd.transmute_f32s_u32s(moved), high);
    }
}

impl Panels {
    pub(super) fn new(shape: [usize; 2], format: Format, source: &impl Source) -> Self {
        Self::filled(shape, format, |panels, out, start, panel| {
            vectorize!(|simd| panels.pack(simd, out, start, panel, source));
        })
    }

    /// Of a matrix that is row-major already.
    pub(super) fn upright(values: View) -> Self {
        Self::filled(values.shape(), Format::Floats, |panels, out, start, panel| {
            let own = panel * panels.width..panels.cols.min((panel + 1) * panels.width);
            for (row, out) in (start..).zip(out.chunks_exact_mut(panels.width)) {
                out[..own.len()].copy_from_slice(&values.row(row)[own.clone()]);
            }
        })
    }

    /// `fill` gets the zeroed words of one panel of a block, the block's start, and the panel.
    fn filled(
        [inputs, cols]: [usize; 2],
        format: Format,
        fill: impl Fn(&Self, &mut [f32], usize, usize) + Sync,
    ) -> Self {
        let width = gemm::panel_width();
        let depth = if format == Format::Pairs { inputs.div_ceil(2) } else { inputs };
        let mut panels = Self { lines: Vec::new(), inputs, depth, cols, width, format };
        let words = panels.count() * depth * panels.row_words();
        let mut lines = Vec::<CacheLine>::with_capacity(words.div_ceil(16));
        let start = Cursor { ptr: lines.as_mut_ptr().cast(), stride: 0 };
        let blocks = Vec::from_iter(panels.blocks());
        (0..blocks.len() * panels.count()).into_par_iter().for_each(|task| {
            let (block, panel) = (&blocks[task / panels.count()], task % panels.count());
            let len = block.len() * panels.row_words();
            // SAFETY: the parts are disjoint and in bounds.
            let out = unsafe { start.at(0, panels.offset(block, panel)).zeroed(len) };
            fill(&panels, out, block.start, panel);
        });
        // SAFETY: the parts cover `words`, and the rest of the last line is zeroed here.
        unsafe {
            start.at(0, words).zeroed(words.next_multiple_of(16) - words);
            lines.set_len(words.div_ceil(16));
        }
        panels.lines = lines;
        panels
    }

    /// Fills one panel of a block, a square at a time.
    #[inline(always)]
    fn pack<S: Simd>(
        &self,
        simd: S,
        out: &mut [f32],
        start: usize,
        panel: usize,
        source: &impl Source,
    ) {
        let (lanes, side) = (S::F32_LANES, 2 * S::F32_LANES);
        let first = if self.format == Format::Pairs { 2 * start } else { start };
        let square_words = if self.format == Format::Floats { side * side } else { side * lanes };
        let [mut square, mut turned]: [Square<S>; 2] = [[[simd.splat_f32s(0.0); 2]; _]; 2];
        for (first, out) in (first..).step_by(side).zip(out.chunks_mut(square_words)) {
            source.read(simd, [first, panel * side], &mut square);
            if self.format == Format::Halves {
                for col in 0..lanes {
                    let high = square[col + lanes];
                    join(simd, &mut square[col], high);
                }
            }
            let (values, row_words) = ((bytemuck::cast_slice(&square[..]), side), self.row_words());
            if self.format != Format::Pairs {
                let shape = [row_words, out.len() / row_words];
                transpose((out, row_words), values, shape);
                continue;
            }
            transpose((bytemuck::cast_slice_mut(&mut turned[..]), side), values, [side; 2]);
            for (out, [even, odd]) in out.chunks_exact_mut(side).zip(turned.as_chunks_mut().0) {
                join(simd, even, *odd);
                out.copy_from_slice(bytemuck::cast_slice(even));
            }
        }
    }

    /// The words from where a panel holds an input's values.
    #[inline(always)]
    fn words_from(&self, input: usize, panel: usize) -> &[u32] {
        let (k, block) = (input >> usize::from(self.format == Format::Pairs), self.block_of(input));
        // SAFETY: cache lines are plain words without padding.
        let words = unsafe {
            std::slice::from_raw_parts(self.lines.as_ptr().cast(), 16 * self.lines.len())
        };
        &words[self.offset(&block, panel) + (k - block.start) * self.row_words()..]
    }

    #[inline(always)]
    fn block_of(&self, input: usize) -> Range<usize> {
        let k = input >> usize::from(self.format == Format::Pairs);
        self.block_at(k - k % BLOCK_DEPTH)
    }

    #[inline]
    fn get(&self, input: usize, col: usize) -> f32 {
        let (panel, lane) = (col >> self.width.trailing_zeros(), col & (self.width - 1));
        let word = self.words_from(input, panel)[lane & (self.row_words() - 1)];
        let is_low = match self.format {
            Format::Floats => return f32::from_bits(word),
            Format::Halves => lane < self.row_words(),
            Format::Pairs => input.is_multiple_of(2),
        };
        f32::from_bits(if is_low { word << 16 } else { word & HIGH })
    }

    #[inline(always)]
    fn count(&self) -> usize {
        (self.cols + self.width - 1) >> self.width.trailing_zeros()
    }

    #[inline(always)]
    fn row_words(&self) -> usize {
        self.width >> usize::from(self.format == Format::Halves)
    }

    #[inline(always)]
    fn block_at(&self, start: usize) -> Range<usize> {
        start..self.depth.min(start + BLOCK_DEPTH)
    }

    fn blocks(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.depth).step_by(BLOCK_DEPTH).map(|start| self.block_at(start))
    }

    /// In words.
    #[inline(always)]
    fn offset(&self, block: &Range<usize>, panel: usize) -> usize {
        (block.start * self.count() + panel * block.len()) * self.row_words()
    }
}

impl Packed for Panels {
    fn shape(&self) -> [usize; 2] {
        [self.inputs, self.cols]
    }

    fn copy_column(&self, col: usize, out: &mut [f32]) {
        for (input, value) in out.iter_mut().enumerate() {
            *value = self.get(input, col);
        }
    }

    fn transposed(&self) -> Self {
        Self::new([self.cols, self.inputs], self.format, self)
    }

    fn words_of(&self, x: View) -> Option<Vec<f32>> {
        (self.format == Format::Pairs).then(|| bf16::paired(x))
    }

    unsafe fn multiply_at(&self, out: Cursor, x: View, panels: Range<usize>, accumulate: bool) {
        assert_eq!(x.shape()[1], self.depth);
        let words = self.lines.as_ptr().cast::<u32>();
        for block in self.blocks() {
            let a = x.cols(block.clone());
            for panel in panels.clone() {
                let col = panel * self.width;
                let to = Destination {
                    out: out.at(0, col),
                    cols: self.width.min(self.cols - col),
                    accumulate: accumulate || block.start > 0,
                };
                let following = if panel + 1 < panels.end {
                    self.offset(&block, panel + 1)
                } else if block.end < self.depth {
                    self.offset(&self.block_at(block.end), panels.start)
                } else {
                    // The next task is most likely this thread's too.
                    self.offset(&self.block_at(0), panels.end)
                };
                let next = Upcoming {
                    ptr: words.wrapping_add(following).cast(),
                    bytes_per_k: 4 * self.row_words(),
                };
                // SAFETY: the panel holds `block.len()` whole rows; the rest is the caller's promise.
                unsafe {
                    let ptr = words.add(self.offset(&block, panel));
                    let floats = Floats { ptr: ptr.cast(), stride: self.width };
                    match self.format {
                        Format::Floats => gemm::multiply_panel(a, floats, to, next),
                        Format::Halves => gemm::multiply_panel(a, Halves(ptr), to, next),
                        Format::Pairs => bf16::multiply_panel(a, floats, to, next),
                    }
                }
            }
        }
    }
}
