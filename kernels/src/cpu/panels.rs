//! A constant right-hand matrix, laid out in the order in which a product reads it.

use std::ops::Range;

use rayon::prelude::*;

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

/// A `[depth, cols]` matrix stored as `[block of depth][panel][k][column of the panel]`.
pub(super) struct Panels {
    lines: Vec<CacheLine>,
    depth: usize,
    cols: usize,
    width: usize,
    /// Values that are exact in bf16 are stored so: same results, half the memory traffic.
    halved: bool,
}

impl Panels {
    /// `value(k, col)` must be exact in bf16 when `halved`.
    pub(super) fn new(
        [depth, cols]: [usize; 2],
        halved: bool,
        value: impl Fn(usize, usize) -> f32 + Sync,
    ) -> Self {
        let width = gemm::panel_width();
        let mut panels = Self { lines: Vec::new(), depth, cols, width, halved };
        let row_words = panels.row_words();
        let words = panels.count() * depth * row_words;
        let mut lines = vec![CacheLine([0; 16]); words.div_ceil(16)];
        // SAFETY: cache lines are plain words without padding, and hold at least `words` of them.
        let all =
            unsafe { std::slice::from_raw_parts_mut(lines.as_mut_ptr().cast::<u32>(), words) };
        let bits = |k, col| if col < cols { value(k, col).to_bits() } else { 0 };
        for block in panels.blocks() {
            let stored = &mut all[panels.offset(&block, 0)..panels.offset(&block, panels.count())];
            stored.par_chunks_mut(block.len() * row_words).enumerate().for_each(|(panel, out)| {
                for (k, row) in block.clone().zip(out.chunks_exact_mut(row_words)) {
                    for (col, word) in (panel * width..).zip(row) {
                        *word = match halved {
                            true => bits(k, col) >> 16 | bits(k, col + row_words),
                            false => bits(k, col),
                        };
                    }
                }
            });
        }
        panels.lines = lines;
        panels
    }

    pub(super) fn shape(&self) -> [usize; 2] {
        [self.depth, self.cols]
    }

    pub(super) fn transposed(&self) -> Self {
        Self::new([self.cols, self.depth], self.halved, |k, col| self.get(col, k))
    }

    #[inline]
    pub(super) fn get(&self, k: usize, col: usize) -> f32 {
        let block = self.block_at(k - k % BLOCK_DEPTH);
        let (panel, lane) = (col >> self.width.trailing_zeros(), col & (self.width - 1));
        let row_words = self.row_words();
        let index =
            self.offset(&block, panel) + (k - block.start) * row_words + (lane & (row_words - 1));
        let word = self.lines[index / 16].0[index % 16];
        f32::from_bits(match (self.halved, lane < row_words) {
            (false, _) => word,
            (true, true) => word << 16,
            (true, false) => word & 0xffff_0000,
        })
    }

    /// `bias + x · self + update.0 · update.1`, on all threads.
    pub(super) fn multiply(
        &self,
        x: View,
        bias: Option<&[f32]>,
        update: Option<(View, View)>,
    ) -> Vec<f32> {
        let [rows, depth] = x.shape();
        assert!(depth == self.depth && depth > 0);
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
                    if self.halved {
                        gemm::multiply_panel(a, Halves(ptr), to, next);
                    } else {
                        let floats = Floats { ptr: ptr.cast(), stride: self.width };
                        gemm::multiply_panel(a, floats, to, next);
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
        self.width >> usize::from(self.halved)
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
