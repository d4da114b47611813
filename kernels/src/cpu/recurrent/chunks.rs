//! One value head's recurrence over a packed tree, by the formulas of [`crate::recurrence`].

use std::ops::Range;

use super::block::Block;
use super::head::{Tokens, decay};
use crate::cpu::buffer::View;
use crate::cpu::rowwise::{add_multiple, inner};
use crate::recurrence::Chunk;

/// The gradients of [`Tokens`].
pub(super) struct Slopes {
    pub(super) qkv: [Block; 3],
    pub(super) log_decays: Vec<f32>,
    /// By the logarithms of the strengths.
    pub(super) log_strengths: Vec<f32>,
}

/// A chunk that has been computed.
struct Solved {
    /// `γ`
    from_start: Vec<f32>,
    /// `D`
    between: Block,
    /// `T`
    inverse: Block,
    /// `P`
    attention: Block,
    /// `U`
    written: Block,
    output: Block,
    /// `S'`, if some chunk goes on from it.
    end_state: Option<Block>,
}

/// `(I + lower)⁻¹`, of which only what is below the diagonal is read.
fn invert(lower: &Block) -> Block {
    let len = lower.cols;
    let mut inverse = Block::zeros(len, len);
    for row in 0..len {
        let (earlier, rest) = inverse.values.split_at_mut(row * len);
        rest[row] = 1.0;
        for (earlier, factor) in earlier.chunks_exact(len).zip(lower.row(row)) {
            add_multiple(&mut rest[..len], -factor, earlier);
        }
    }
    inverse
}

impl Tokens<'_> {
    fn of(&self, rows: &Range<usize>) -> [View<'_>; 3] {
        [self.queries, self.keys, self.values].map(|all| all.rows(rows.clone()))
    }

    fn zero_state(&self) -> Block {
        Block::zeros(self.keys.shape()[1], self.values.shape()[1])
    }
}

impl Solved {
    fn new(tokens: &Tokens, chunk: &Chunk, state: &Block) -> Self {
        let len = chunk.rows.len();
        let [queries, keys, values] = tokens.of(&chunk.rows);
        let strengths = &tokens.strengths[chunk.rows.clone()];
        // Sums of strong decays are large, and their differences may be small.
        let mut sums = Vec::with_capacity(len);
        for &log_decay in &tokens.log_decays[chunk.rows.clone()] {
            sums.push(sums.last().unwrap_or(&0.0) + f64::from(log_decay));
        }
        let from_start = Vec::from_iter(sums.iter().map(|&sum| decay(sum as f32)));
        let mut between = Block::zeros(len, len);
        for (row, sum) in sums.iter().enumerate() {
            for (value, earlier) in between.row_mut(row).iter_mut().zip(&sums[..=row]) {
                *value = decay((sum - earlier) as f32);
            }
        }

        let turned_keys = Block::transpose_of(keys);
        let overlaps = Block::product(keys, turned_keys.view());
        let inverse = invert(&overlaps.weighted(|i, j| strengths[i] * between.row(i)[j]));
        let attention = Block::product(queries, turned_keys.view());
        let attention = attention.weighted(|i, j| between.row(i)[j]);

        let mut surprise = Block::scaled(values, |i| strengths[i]);
        let readers = Block::scaled(keys, |i| -strengths[i] * from_start[i]);
        surprise.add_product(readers.view(), state.view());
        let written = Block::product(inverse.view(), surprise.view());
        let askers = Block::scaled(queries, |i| from_start[i]);
        let mut output = Block::product(askers.view(), state.view());
        output.add_product(attention.view(), written.view());

        let end_state = chunk.has_children.then(|| {
            let mut end_state = Block::scaled(state.view(), |_| from_start[len - 1]);
            let writers = Block::scaled(keys, |j| between.row(len - 1)[j]);
            end_state.add_product(writers.view().transposed(), written.view());
            end_state
        });
        Self { from_start, between, inverse, attention, written, output, end_state }
    }
}

fn start_state<'a>(chunk: &Chunk, solved: &'a [Solved]) -> Option<&'a Block> {
    solved[chunk.parent?].end_state.as_ref()
}

fn solve(tokens: &Tokens, chunks: &[Chunk]) -> Vec<Solved> {
    let zeros = tokens.zero_state();
    let mut solved = Vec::with_capacity(chunks.len());
    for chunk in chunks {
        solved.push(Solved::new(tokens, chunk, start_state(chunk, &solved).unwrap_or(&zeros)));
    }
    solved
}

pub(super) fn forward(tokens: &Tokens, chunks: &[Chunk]) -> Block {
    let mut output = Block::empty(tokens.values.shape()[1]);
    for solved in solve(tokens, chunks) {
        output.values.extend(solved.output.values);
    }
    output
}

/// One chunk on the way back.
struct Returning<'a> {
    tokens: &'a Tokens<'a>,
    rows: &'a Range<usize>,
    solved: &'a Solved,
    /// `dO`
    grad: View<'a>,
    /// `S`, unless it is zero.
    state: Option<&'a Block>,
    /// `dS'`, likewise.
    by_end_state: Option<Block>,
}

impl Returning<'_> {
    /// `e`
    fn to_end(&self) -> &[f32] {
        self.solved.between.row(self.rows.len() - 1)
    }

    /// `dU`
    fn by_written(&self) -> Block {
        let mut direct = Block::product(self.solved.attention.view().transposed(), self.grad);
        if let Some(by_end_state) = &self.by_end_state {
            let [_, keys, _] = self.tokens.of(self.rows);
            let writers = Block::scaled(keys, |j| self.to_end()[j]);
            direct.add_product(writers.view(), by_end_state.view());
        }
        Block::product(self.solved.inverse.view().transposed(), direct.view())
    }

    /// `dQ` and `dK`
    fn by_queries_and_keys(&self, by_values: &Block) -> [Block; 2] {
        let Solved { from_start, between, written, .. } = self.solved;
        let [queries, keys, _] = self.tokens.of(self.rows);
        let turned = Block::transpose_of(written.view());
        let x = Block::product(self.grad, turned.view()).weighted(|i, j| between.row(i)[j]);
        let y = Block::product(by_values.view(), turned.view());
        let y = y.weighted(|i, j| if j < i { -between.row(i)[j] } else { 0.0 });

        let mut by_queries = Block::product(x.view(), keys);
        let mut by_keys = Block::product(x.view().transposed(), queries);
        by_keys.add_product(y.view(), keys);
        by_keys.add_product(y.view().transposed(), keys);
        if let Some(state) = self.state {
            let turned = Block::transpose_of(state.view());
            let asked = Block::scaled(self.grad, |i| from_start[i]);
            by_queries.add_product(asked.view(), turned.view());
            let read = Block::scaled(by_values.view(), |i| -from_start[i]);
            by_keys.add_product(read.view(), turned.view());
        }
        if let Some(by_end_state) = &self.by_end_state {
            let lasting = Block::scaled(written.view(), |j| self.to_end()[j]);
            by_keys.add_product(lasting.view(), Block::transpose_of(by_end_state.view()).view());
        }
        [by_queries, by_keys]
    }

    /// Adds `dS` to `sum`.
    fn add_by_state(&self, by_values: &Block, sum: &mut Block) {
        let from_start = &self.solved.from_start;
        let [queries, keys, _] = self.tokens.of(self.rows);
        if let Some(by_end_state) = &self.by_end_state {
            add_multiple(&mut sum.values, from_start[self.rows.len() - 1], &by_end_state.values);
        }
        let askers = Block::scaled(queries, |i| from_start[i]);
        sum.add_product(askers.view().transposed(), self.grad);
        let readers = Block::scaled(keys, |i| -from_start[i]);
        sum.add_product(readers.view().transposed(), by_values.view());
    }

    /// Fills in the chunk's rows of `slopes`, and returns `dV`.
    fn write(&self, slopes: &mut Slopes) -> Block {
        let Solved { written, output, end_state, .. } = self.solved;
        let first = self.rows.start;
        let by_written = self.by_written();
        let by_values = Block::scaled(by_written.view(), |i| self.tokens.strengths[first + i]);
        let [by_queries, by_keys] = self.by_queries_and_keys(&by_values);
        for (all, own) in slopes.qkv.iter_mut().zip([&by_queries, &by_keys, &by_values]) {
            all.set_rows(first, own);
        }
        let ends = self.by_end_state.as_ref().zip(end_state.as_ref());
        let mut later = ends.map_or(0.0, |(slope, state)| inner(&slope.values, &state.values));
        for i in (0..self.rows.len()).rev() {
            later += inner(self.grad.row(i), output.row(i));
            later -= inner(by_values.row(i), self.tokens.values.row(first + i));
            slopes.log_decays[first + i] = later;
            slopes.log_strengths[first + i] = inner(by_written.row(i), written.row(i));
        }
        by_values
    }
}

pub(super) fn backward(grad: View, tokens: &Tokens, chunks: &[Chunk]) -> Slopes {
    let rows = grad.shape()[0];
    let solved = solve(tokens, chunks);
    let inputs = [tokens.queries, tokens.keys, tokens.values];
    let mut slopes = Slopes {
        qkv: inputs.map(|input| Block::zeros(rows, input.shape()[1])),
        log_decays: vec![0.0; rows],
        log_strengths: vec![0.0; rows],
    };
    let mut by_end_states: Vec<Option<Block>> = vec![None; chunks.len()];
    for (index, chunk) in chunks.iter().enumerate().rev() {
        let returning = Returning {
            tokens,
            rows: &chunk.rows,
            solved: &solved[index],
            grad: grad.rows(chunk.rows.clone()),
            state: start_state(chunk, &solved),
            by_end_state: by_end_states[index].take(),
        };
        let by_values = returning.write(&mut slopes);
        if let Some(parent) = chunk.parent {
            let sum = by_end_states[parent].get_or_insert_with(|| tokens.zero_state());
            returning.add_by_state(&by_values, sum);
        }
    }
    slopes
}
