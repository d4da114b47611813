//! Attention, one tile of queries and one key-value head at a time.
//!
//! A tile's scores are laid out by position, whatever slots the keys are in. A token therefore
//! gets the same bits from a packed batch, a prefill of any chunk size, or a decode step.

use std::ops::Range;

use rayon::prelude::*;

use super::buffer::{Cursor, Output, View, fill_rows};
use super::gemm::{Operand, multiply_into};
use super::simd::{dot, vectorize};
use super::softmax::softmax;
use crate::layout::{Span, Tile};
use crate::{Extent, Heads, Layout, PAGE_TOKENS};

/// Where keys and values are kept.
pub(super) trait Memory: Sync {
    /// `[head_dim, extent.len]`
    fn keys_transposed(&self, head: usize, extent: Extent) -> impl Operand;
    /// `[extent.len, head_dim]`
    fn values(&self, head: usize, extent: Extent) -> impl Operand;
}

/// The keys or the values of a packed batch, in both orientations.
struct Packed<'a> {
    rows: View<'a>,
    transposed: Vec<f32>,
    stride: usize,
    dim: usize,
}

impl<'a> Packed<'a> {
    fn new(rows: View<'a>, heads: Heads) -> Self {
        // An odd number of cache lines, so that a column's rows fall in different cache sets.
        let stride = (rows.shape()[0].div_ceil(16) | 1) * 16;
        Self { rows, transposed: rows.turned(stride), stride, dim: heads.dim }
    }

    fn upright(&self, head: usize, Extent { slot, len }: Extent) -> View<'_> {
        self.rows.rows(slot..slot + len).cols(head * self.dim..(head + 1) * self.dim)
    }

    fn sideways(&self, head: usize, Extent { slot, len }: Extent) -> View<'_> {
        let all = View::new(&self.transposed, self.stride);
        all.rows(head * self.dim..(head + 1) * self.dim).cols(slot..slot + len)
    }
}

pub(super) struct Batch<'a> {
    keys: Packed<'a>,
    values: Packed<'a>,
}

impl<'a> Batch<'a> {
    pub(super) fn new(keys: View<'a>, values: View<'a>, heads: Heads) -> Self {
        let (keys, values) =
            rayon::join(|| Packed::new(keys, heads), || Packed::new(values, heads));
        Self { keys, values }
    }
}

impl Memory for Batch<'_> {
    fn keys_transposed(&self, head: usize, extent: Extent) -> impl Operand {
        self.keys.sideways(head, extent)
    }

    fn values(&self, head: usize, extent: Extent) -> impl Operand {
        self.values.upright(head, extent)
    }
}

/// One tile seen by one key-value head. Its matrices have a *line* for each of the tile's tokens
/// and each query head that shares this head.
struct Block<'a> {
    tile: &'a Tile,
    head: usize,
    heads: Heads,
    positions: &'a [usize],
    /// The longest context in the tile.
    width: usize,
}

impl<'a> Block<'a> {
    fn new(layout: &'a Layout, tile: &'a Tile, head: usize, heads: Heads) -> Self {
        let positions = &layout.positions()[tile.rows.clone()];
        let width = positions.iter().max().map_or(0, |last| last + 1);
        Self { tile, head, heads, positions, width }
    }

    fn group(&self) -> usize {
        self.heads.query / self.heads.key_value
    }

    fn scale(&self) -> f32 {
        1.0 / (self.heads.dim as f32).sqrt()
    }

    fn lines(&self, span: &Span) -> Range<usize> {
        let first = self.tile.rows.start;
        (span.rows.start - first) * self.group()..(span.rows.end - first) * self.group()
    }

    /// The number of positions that a line attends to.
    fn context(&self, line: usize) -> usize {
        self.positions[line / self.group()] + 1
    }

    /// This block's lines of a `[tokens, query heads × head_dim]` matrix, times `scale`.
    fn gather(&self, all: &[f32], scale: f32) -> Vec<f32> {
        let len = self.group() * self.heads.dim;
        let mut lines = Vec::with_capacity(self.positions.len() * len);
        for row in self.tile.rows.clone() {
            let start = (row * self.heads.key_value + self.head) * len;
            lines.extend(all[start..start + len].iter().map(|value| value * scale));
        }
        lines
    }

    /// # Safety
    /// `all` must be a `[tokens, query heads × head_dim]` matrix in which no other thread touches
    /// this block.
    unsafe fn scatter(&self, lines: &[f32], all: Cursor) {
        let len = self.group() * self.heads.dim;
        for (row, values) in self.tile.rows.clone().zip(lines.chunks_exact(len)) {
            // SAFETY: the caller's promise.
            unsafe { all.at(row, self.head * len).write(values) }
        }
    }

    /// The tile's spans. A page that a single token reads is too little work to hide the wait for
    /// memory, so it is fetched while the span before it is in use.
    fn spans<M: Operand>(&self, slots: &impl Fn(Extent) -> M) -> impl Iterator<Item = &Span> {
        self.tile.spans.iter().enumerate().map(move |(index, span)| {
            let next = self.tile.spans.get(index + 1);
            if let Some(next) =
                next.filter(|next| next.rows.len() == 1 && next.extent.len <= PAGE_TOKENS)
            {
                slots(next.extent).prefetch();
            }
            span
        })
    }

    /// `[lines, width]`: each line's product with the columns that `slots` gives, by position.
    fn by_position<M: Operand>(&self, lines: &[f32], slots: impl Fn(Extent) -> M) -> Vec<f32> {
        let lines = View::new(lines, self.heads.dim);
        let mut out = vec![0.0; lines.shape()[0] * self.width];
        for span in self.spans(&slots) {
            let range = self.lines(span);
            let at = &mut out[range.start * self.width + span.position..];
            slots(span.extent).multiply_into(at, self.width, lines.rows(range), false);
        }
        out
    }

    fn weights_of<'w>(&self, weights: &'w [f32], span: &Span) -> View<'w> {
        let positions = span.position..span.position + span.extent.len;
        View::new(weights, self.width).rows(self.lines(span)).cols(positions)
    }

    /// `[lines, head_dim]`: the rows that `slots` gives, summed under each line's weights.
    fn mix<M: Operand>(&self, weights: &[f32], slots: impl Fn(Extent) -> M) -> Vec<f32> {
        let dim = self.heads.dim;
        let mut out = vec![0.0; weights.len() / self.width * dim];
        for span in self.spans(&slots) {
            let at = &mut out[self.lines(span).start * dim..];
            slots(span.extent).multiply_into(at, dim, self.weights_of(weights, span), true);
        }
        out
    }

    /// Adds `weightsᵀ · lines` to `[slots, head_dim]`.
    fn spread(&self, weights: &[f32], lines: &[f32], out: &mut [f32]) {
        let dim = self.heads.dim;
        for span in &self.tile.spans {
            let lines = View::new(lines, dim).rows(self.lines(span));
            let weights = self.weights_of(weights, span).transposed();
            multiply_into(&mut out[span.extent.slot * dim..], dim, weights, lines, true);
        }
    }

    fn probabilities(&self, queries: &[f32], memory: &impl Memory) -> Vec<f32> {
        let mut scores =
            self.by_position(queries, |slots| memory.keys_transposed(self.head, slots));
        for (line, scores) in scores.chunks_exact_mut(self.width).enumerate() {
            let (visible, future) = scores.split_at_mut(self.context(line));
            softmax(visible);
            future.fill(0.0);
        }
        scores
    }
}

fn query_shape(heads: Heads, layout: &Layout) -> [usize; 2] {
    assert_eq!(heads.query % heads.key_value, 0);
    [layout.positions().len(), heads.query * heads.dim]
}

pub(super) fn forward(
    queries: &[f32],
    memory: &impl Memory,
    heads: Heads,
    layout: &Layout,
) -> Vec<f32> {
    let mut output = Output::new(query_shape(heads, layout));
    let out = output.cursor();
    let tiles = layout.tiles.len();
    (0..tiles * heads.key_value).into_par_iter().with_max_len(1).for_each(|task| {
        let block = Block::new(layout, &layout.tiles[task % tiles], task / tiles, heads);
        let weights = block.probabilities(&block.gather(queries, block.scale()), memory);
        let mixed = block.mix(&weights, |slots| memory.values(block.head, slots));
        // SAFETY: each block belongs to one task.
        unsafe { block.scatter(&mixed, out) }
    });
    // SAFETY: the tiles cover every row, and the heads every column.
    unsafe { output.finish() }
}

/// The gradients of queries, keys and values. Probabilities are recomputed, never stored.
pub(super) fn backward(
    grad: &[f32],
    queries: &[f32],
    batch: &Batch,
    heads: Heads,
    layout: &Layout,
) -> [Vec<f32>; 3] {
    /// A head's tiles are dealt to this many tasks, each with sums of its own. The number is fixed
    /// so that the order of addition does not depend on the threads.
    const HANDS: usize = 4;
    let (tokens, dim) = (layout.positions().len(), heads.dim);
    let mut d_queries = Output::new(query_shape(heads, layout));
    let out = d_queries.cursor();
    let tasks = (0..heads.key_value * HANDS).into_par_iter().with_max_len(1);
    let partial_sums: Vec<[Vec<f32>; 2]> = tasks
        .map(|task| {
            let head = task / HANDS;
            let (mut d_keys, mut d_values) = (vec![0.0; tokens * dim], vec![0.0; tokens * dim]);
            for tile in layout.tiles.iter().skip(task % HANDS).step_by(HANDS) {
                let block = Block::new(layout, tile, head, heads);
                let (queries, grad) =
                    (block.gather(queries, block.scale()), block.gather(grad, 1.0));
                let weights = block.probabilities(&queries, batch);
                let mut d_scores =
                    block.by_position(&grad, |slots| batch.values.sideways(head, slots));
                softmax_backward(&mut d_scores, &weights, block.width);
                block.spread(&weights, &grad, &mut d_values);
                block.spread(&d_scores, &queries, &mut d_keys);
                let mut lines = block.mix(&d_scores, |slots| batch.keys.upright(head, slots));
                let scale = block.scale();
                lines.iter_mut().for_each(|value| *value *= scale);
                // SAFETY: each block belongs to one task.
                unsafe { block.scatter(&lines, out) }
            }
            [d_keys, d_values]
        })
        .collect();
    let [d_keys, d_values] = fill_rows([tokens, heads.key_value * dim], |row, mut outputs| {
        for (task, parts) in partial_sums.iter().enumerate() {
            for (output, part) in outputs.iter_mut().zip(parts) {
                let sums = &mut output[task / HANDS * dim..][..dim];
                sums.iter_mut().zip(&part[row * dim..]).for_each(|(sum, value)| *sum += value);
            }
        }
    });
    // SAFETY: the tiles cover every row, and the heads every column.
    [unsafe { d_queries.finish() }, d_keys, d_values]
}

fn softmax_backward(grad: &mut [f32], weights: &[f32], width: usize) {
    vectorize!(|simd| {
        for (grad, weights) in grad.chunks_exact_mut(width).zip(weights.chunks_exact(width)) {
            let mean = dot(simd, grad, weights);
            for i in 0..width {
                grad[i] = weights[i] * (grad[i] - mean);
            }
        }
    })
}
