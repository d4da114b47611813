//! Attention, one tile of queries and one key-value head at a time.
//!
//! A tile's scores are laid out by position, whatever slots the keys are in. A token therefore
//! gets the same bits from a packed batch, a prefill of any chunk size, or a decode step.

use std::ops::Range;

use rayon::prelude::*;

use super::buffer::{Cursor, Output, View};
use super::gemm::{Operand, multiply_into};
use super::simd::{dot, vectorize};
use super::softmax::softmax;
use crate::layout::{Span, TILE_TOKENS, Tile};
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

/// All that a layer's attention depends on, besides its queries, keys and values.
#[derive(Clone, Copy)]
pub(super) struct Pattern<'a> {
    pub(super) layout: &'a Layout,
    pub(super) heads: Heads,
    pub(super) scale: f32,
    /// One for each query head.
    pub(super) sinks: Option<&'a [f32]>,
}

/// One tile seen by one key-value head. Its matrices have a *line* for each of the tile's tokens
/// and each query head that shares this head.
struct Block<'a> {
    tile: &'a Tile,
    head: usize,
    heads: Heads,
    pattern: Pattern<'a>,
    positions: &'a [usize],
    /// The longest context in the tile.
    width: usize,
}

impl<'a> Block<'a> {
    fn new(pattern: Pattern<'a>, tile: &'a Tile, head: usize) -> Self {
        let positions = &pattern.layout.positions()[tile.rows.clone()];
        let width = positions.iter().max().map_or(0, |last| last + 1);
        Self { tile, head, heads: pattern.heads, pattern, positions, width }
    }

    fn group(&self) -> usize {
        self.heads.group()
    }

    fn lines(&self, span: &Span) -> Range<usize> {
        let first = self.tile.rows.start;
        (span.rows.start - first) * self.group()..(span.rows.end - first) * self.group()
    }

    /// The positions that a line attends to.
    fn context(&self, line: usize) -> Range<usize> {
        let end = self.positions[line / self.group()] + 1;
        self.pattern.layout.window.map_or(0, |window| end.saturating_sub(window))..end
    }

    fn sink(&self, line: usize) -> f32 {
        let query_head = self.head * self.group() + line % self.group();
        self.pattern.sinks.map_or(f32::NEG_INFINITY, |sinks| sinks[query_head])
    }

    /// This block's lines of a `[tokens, query heads × head_dim]` matrix, times `scale`.
    fn gather(&self, all: View, scale: f32) -> Vec<f32> {
        let len = self.group() * self.heads.dim;
        let mut lines = Vec::with_capacity(self.positions.len() * len);
        for row in self.tile.rows.clone() {
            lines.extend(all.row(row)[self.head * len..][..len].iter().map(|value| value * scale));
        }
        lines
    }

    /// # Safety
    /// Each row of `all` must start with a token's query heads, and no other thread may touch this
    /// block.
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
            let context = self.context(line);
            scores[..context.start].fill(0.0);
            scores[context.end..].fill(0.0);
            softmax(&mut scores[context], self.sink(line));
        }
        scores
    }
}

fn query_shape(heads: Heads, layout: &Layout) -> [usize; 2] {
    assert_eq!(heads.query % heads.key_value, 0);
    [layout.positions().len(), heads.query * heads.dim]
}

pub(super) fn forward(queries: View, memory: &impl Memory, pattern: Pattern) -> Vec<f32> {
    let Pattern { layout, heads, scale, .. } = pattern;
    let mut output = Output::new(query_shape(heads, layout));
    let out = output.cursor();
    let tiles = layout.tiles.len();
    (0..tiles * heads.key_value).into_par_iter().with_max_len(1).for_each(|task| {
        let block = Block::new(pattern, &layout.tiles[task % tiles], task / tiles);
        let weights = block.probabilities(&block.gather(queries, scale), memory);
        let mixed = block.mix(&weights, |slots| memory.values(block.head, slots));
        // SAFETY: each block belongs to one task.
        unsafe { block.scatter(&mixed, out) }
    });
    // SAFETY: the tiles cover every row, and the heads every column.
    unsafe { output.finish() }
}

/// The gradients of queries, keys and values, in one row. Probabilities are recomputed, never stored.
pub(super) fn backward(grad: View, queries: View, batch: &Batch, pattern: Pattern) -> Vec<f32> {
    /// A head's tiles are dealt to this many tasks, each with sums of its own. The number is fixed
    /// so that the order of addition does not depend on the threads.
    const HANDS: usize = 4;
    let Pattern { layout, heads, scale, .. } = pattern;
    let tokens = layout.positions().len();
    let dim = heads.dim;
    let mut output = Output::new([tokens, heads.all() * dim]);
    let out = output.cursor();
    let tasks = (0..heads.key_value * HANDS).into_par_iter().with_max_len(1);
    let partial_sums: Vec<[Vec<f32>; 2]> = tasks
        .map(|task| {
            let head = task / HANDS;
            let (mut d_keys, mut d_values) = (vec![0.0; tokens * dim], vec![0.0; tokens * dim]);
            for tile in layout.tiles.iter().skip(task % HANDS).step_by(HANDS) {
                let block = Block::new(pattern, tile, head);
                let queries = block.gather(queries, scale);
                let grad = block.gather(grad, 1.0);
                let weights = block.probabilities(&queries, batch);
                let mut d_scores =
                    block.by_position(&grad, |slots| batch.values.sideways(head, slots));
                softmax_backward(&mut d_scores, &weights, block.width);
                block.spread(&weights, &grad, &mut d_values);
                block.spread(&d_scores, &queries, &mut d_keys);
                let mut lines = block.mix(&d_scores, |slots| batch.keys.upright(head, slots));
                lines.iter_mut().for_each(|value| *value *= scale);
                // SAFETY: each block belongs to one task.
                unsafe { block.scatter(&lines, out) }
            }
            [d_keys, d_values]
        })
        .collect();
    let [_, keys, values] = heads.columns();
    (0..tokens).into_par_iter().with_min_len(TILE_TOKENS).for_each(|row| {
        // SAFETY: the queries' columns are done, and these of this row belong to this call alone.
        let mut outputs =
            [&keys, &values].map(|own| unsafe { out.at(row, own.start).zeroed(own.len()) });
        for (task, parts) in partial_sums.iter().enumerate() {
            for (output, part) in outputs.iter_mut().zip(parts) {
                let sums = &mut output[task / HANDS * dim..][..dim];
                sums.iter_mut().zip(&part[row * dim..]).for_each(|(sum, value)| *sum += value);
            }
        }
    });
    // SAFETY: the tiles cover every row of the queries, and the last loop all the rest.
    unsafe { output.finish() }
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
