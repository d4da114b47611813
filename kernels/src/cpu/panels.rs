//! A constant right-hand matrix, laid out in the order in which a product reads it.

use std::ops::Range;

use rayon::prelude::*;

use super::bf16;
use super::buffer::{Cursor, Output, View, share};
use super::gemm::{self, Destination, Floats, Halves, Upcoming};

/// Rows of a panel that stay in the first-level cache while tiles pass over them.
const BLOCK_DEPTH: usize = 384;
/// Rows of the left-hand matrix that stay in the second-level cache while panels pass over them.
const BLOCK_ROWS: usize = 192;
const TASKS_PER_THREAD: usize = 12;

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

impl Panels {
    pub(super) fn new(
        [inputs, cols]: [usize; 2],
        format: Format,
        value: impl Fn(usize, usize) -> f32 + Sync,
    ) -> Self {
        let width = gemm::panel_width();
        let depth = if format == Format::Pairs { inputs.div_ceil(2) } else { inputs };
        let mut panels = Self { lines: Vec::new(), inputs, depth, cols, width, format };
        let row_words = panels.row_words();
        let words = panels.count() * depth * row_words;
        let mut lines = vec![CacheLine([0; 16]); words.div_ceil(16)];
        // SAFETY: cache lines are plain words without padding, and hold at least `words` of them.
        let all =
            unsafe { std::slice::from_raw_parts_mut(lines.as_mut_ptr().cast::<u32>(), words) };
        let value = |k, col| if k < inputs && col < cols { value(k, col) } else { 0.0 };
        let half = |k, col| bf16::bits(value(k, col));
        for block in panels.blocks() {
            let stored = &mut all[panels.offset(&block, 0)..panels.offset(&block, panels.count())];
            stored.par_chunks_mut(block.len() * row_words).enumerate().for_each(|(panel, out)| {
                for (k, row) in block.clone().zip(out.chunks_exact_mut(row_words)) {
                    for (col, word) in (panel * width..).zip(row) {
                        *word = match format {
                            Format::Floats => value(k, col).to_bits(),
                            Format::Halves => half(k, col) >> 16 | half(k, col + row_words),
                            Format::Pairs => half(2 * k, col) >> 16 | half(2 * k + 1, col),
                        };
                    }
                }
            });
        }
        panels.lines = lines;
        panels
    }

    pub(super) fn shape(&self) -> [usize; 2] {
        [self.inputs, self.cols]
    }

    pub(super) fn transposed(&self) -> Self {
        Self::new([self.cols, self.inputs], self.format, |k, col| self.get(col, k))
    }

    #[inline]
    pub(super) fn get(&self, input: usize, col: usize) -> f32 {
        let k = input >> usize::from(self.format == Format::Pairs);
        let block = self.block_at(k - k % BLOCK_DEPTH);
        let (panel, lane) = (col >> self.width.trailing_zeros(), col & (self.width - 1));
        let row_words = self.row_words();
        let index =
            self.offset(&block, panel) + (k - block.start) * row_words + (lane & (row_words - 1));
        let word = self.lines[index / 16].0[index % 16];
        let is_low = match self.format {
            Format::Floats => return f32::from_bits(word),
            Format::Halves => lane < row_words,
            Format::Pairs => input.is_multiple_of(2),
        };
        f32::from_bits(if is_low { word << 16 } else { word & 0xffff_0000 })
    }

    /// `bias + x · self + update.0 · update.1`, on all threads.
    pub(super) fn multiply(
        &self,
        x: View,
        bias: Option<&[f32]>,
        update: Option<(View, View)>,
    ) -> Vec<f32> {
        let [rows, inputs] = x.shape();
        assert!(inputs == self.inputs && inputs > 0);
        let paired = (self.format == Format::Pairs).then(|| bf16::paired(x));
        let x = paired.as_deref().map_or(x, |words| View::new(words, self.depth));
        let threads = rayon::current_num_threads();
        let row_parts = rows.div_ceil(BLOCK_ROWS);
        // Many tasks, so that threads of unequal speed finish together, but none too small to pay.
        let wanted = (TASKS_PER_THREAD * threads).div_ceil(row_parts.max(1)).max(self.count() / 64);
        let col_parts = wanted.min(self.count().div_ceil(3));
        let mut output = Output::new([rows, self.cols]);
        let out = output.cursor();
        (0..row_parts * col_parts).into_par_iter().with_max_len(1).for_each(|task| {
            let part = share(rows, row_parts, task / col_parts);
            let panels = share(self.count(), col_parts, task % col_parts);
            let cols = panels.start * self.width..self.cols.min(panels.end * self.width);
            let out = out.at(part.start, 0);
            // SAFETY: the tasks' blocks are disjoint and in bounds, and each is written before
            // anything is added to it.
            unsafe {
                if let Some(bias) = bias {
                    for row in 0..part.len() {
                        out.at(row, cols.start).write(&bias[cols.clone()]);
                    }
                }
                let update = update.map(|(a, b)| (a.rows(part.clone()), b));
                self.multiply_block(out, x.rows(part), update, panels, bias.is_some());
            }
        });
        // SAFETY: the blocks cover the output.
        unsafe { output.finish() }
    }

    /// # Safety
    /// As [`gemm::multiply_at`], for the columns of `panels`.
    unsafe fn multiply_block(
        &self,
        out: Cursor,
        x: View,
        update: Option<(View, View)>,
        panels: Range<usize>,
        accumulate: bool,
    ) {
        let words = self.lines.as_ptr().cast::<u32>();
        for block in self.blocks() {
            let a = x.cols(block.clone());
            let update = update.filter(|_| block.end == self.depth);
            for panel in panels.clone() {
                let col = panel * self.width;
                if let Some((_, b)) = update {
                    gemm::prefetch_all(b.cols(col..self.cols.min(col + self.width)));
                }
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
                    // Now, while these outputs are still in the cache.
                    if let Some((a, b)) = update {
                        gemm::multiply_at(to.out, a, b.cols(col..col + to.cols), true);
                    }
                }
            }
        }
    }

    fn count(&self) -> usize {
        (self.cols + self.width - 1) >> self.width.trailing_zeros()
    }

    fn row_words(&self) -> usize {
        self.width >> usize::from(self.format == Format::Halves)
    }

    fn block_at(&self, start: usize) -> Range<usize> {
        start..self.depth.min(start + BLOCK_DEPTH)
    }

    fn blocks(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.depth).step_by(BLOCK_DEPTH).map(|start| self.block_at(start))
    }

    /// In words.
    fn offset(&self, block: &Range<usize>, panel: usize) -> usize {
        (block.start * self.count() + panel * block.len()) * self.row_words()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Small whole numbers, so that every sum is exact. Pairs use the instruction if there is one.
    #[test]
    fn every_format_gives_the_exact_product() {
        let value = |k: usize, col: usize| ((k * 7 + col * 3) % 11) as f32 - 5.0;
        for format in [Format::Floats, Format::Halves, Format::Pairs] {
            for [rows, inputs, cols] in [[1, 1, 1], [9, 33, 70], [20, 2 * BLOCK_DEPTH + 3, 17]] {
                let x =
                    Vec::from_iter((0..rows * inputs).map(|i| value(i / inputs + 1, i % inputs)));
                let expected = (0..rows * cols).map(|i| {
                    (0..inputs).map(|k| x[i / cols * inputs + k] * value(k, i % cols)).sum::<f32>()
                });
                let panels =
                    Panels::new([cols, inputs], format, |col, k| value(k, col)).transposed();
                let product = panels.multiply(View::new(&x, inputs), None, None);
                assert_eq!(product, Vec::from_iter(expected), "{format:?}, {inputs} inputs");
            }
        }
    }
}
