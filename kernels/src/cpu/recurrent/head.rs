//! What comes before the recurrence, for one key head. Its blocks have only its own channels: its
//! queries, its keys, and the values of its group.

use std::ops::Range;

use super::Inputs;
use super::block::Block;
use super::chunks::Slopes;
use crate::cpu::buffer::View;
use crate::cpu::rowwise;
use crate::recurrence::LENGTH_EPSILON;
use crate::{Layout, RecurrentHeads};

/// What the recurrence of one value head reads.
pub(super) struct Tokens<'a> {
    pub(super) queries: View<'a>,
    pub(super) keys: View<'a>,
    pub(super) values: View<'a>,
    pub(super) log_decays: Vec<f32>,
    pub(super) strengths: Vec<f32>,
}

/// A smaller decay is as good as 0, and would bring slow subnormals into the products.
pub(super) fn decay(log: f32) -> f32 {
    if log < -40.0 { 0.0 } else { log.exp() }
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

/// Where a key head's channels are among the layer's.
pub(super) fn channels(heads: RecurrentHeads, index: usize) -> [Range<usize>; 3] {
    let own = |start: usize, len: usize| start + index * len..start + (index + 1) * len;
    [
        own(0, heads.key_dim),
        own(heads.keys(), heads.key_dim),
        own(2 * heads.keys(), heads.group() * heads.value_dim),
    ]
}

pub(super) struct KeyHead<'a> {
    inputs: &'a Inputs,
    pub(super) index: usize,
    taps: Block,
}

/// A key head's channels of some rows.
fn own_channels(all: View, heads: RecurrentHeads, index: usize) -> Block {
    let mut block = Block::empty(heads.channels() / heads.key);
    block.values.reserve(all.shape()[0] * block.cols);
    for row in 0..all.shape()[0] {
        for columns in channels(heads, index) {
            block.values.extend_from_slice(&all.row(row)[columns]);
        }
    }
    block
}

impl<'a> KeyHead<'a> {
    pub(super) fn new(inputs: &'a Inputs, index: usize) -> Self {
        Self { inputs, index, taps: own_channels(inputs.taps.view(), inputs.heads, index) }
    }

    /// Its value heads.
    pub(super) fn members(&self) -> Range<usize> {
        let group = self.inputs.heads.group();
        self.index * group..(self.index + 1) * group
    }

    /// Where a value head's queries, keys and values are in a block.
    pub(super) fn columns_of(&self, member: usize) -> [Range<usize>; 3] {
        let RecurrentHeads { key_dim, value_dim, .. } = self.inputs.heads;
        let values = 2 * key_dim + (member - self.members().start) * value_dim;
        [0..key_dim, key_dim..2 * key_dim, values..values + value_dim]
    }

    pub(super) fn raw(&self, rows: Range<usize>) -> Block {
        own_channels(self.inputs.qkv.view().rows(rows), self.inputs.heads, self.index)
    }

    /// For some `rows` of `raw`.
    pub(super) fn convolve(
        &self,
        raw: &Block,
        rows: Range<usize>,
        previous: impl Fn(usize) -> Option<usize>,
    ) -> Block {
        let mut convolved = Block::zeros(rows.len(), raw.cols);
        for (index, row) in rows.enumerate() {
            let lineage = std::iter::successors(Some(row), |&row| previous(row));
            for (tap, source) in (0..self.taps.rows()).zip(lineage) {
                rowwise::add_products(
                    convolved.row_mut(index),
                    self.taps.row(tap),
                    raw.row(source),
                );
            }
        }
        convolved
    }

    pub(super) fn convolve_backward(&self, grad: &Block, layout: &Layout) -> Block {
        let mut by_raw = Block::zeros(grad.rows(), grad.cols);
        for row in 0..grad.rows() {
            for (tap, source) in (0..self.taps.rows()).zip(layout.lineage(row)) {
                rowwise::add_products(by_raw.row_mut(source), self.taps.row(tap), grad.row(row));
            }
        }
        by_raw
    }

    /// The gradient of its taps, from that of the convolution.
    pub(super) fn taps_backward(&self, grad: &Block, raw: &Block, layout: &Layout) -> Block {
        let mut by_taps = Block::zeros(self.taps.rows(), grad.cols);
        for row in 0..grad.rows() {
            for (tap, source) in (0..self.taps.rows()).zip(layout.lineage(row)) {
                rowwise::add_products(by_taps.row_mut(tap), raw.row(source), grad.row(row));
            }
        }
        by_taps
    }

    /// The columns of the query and of the key, each with the length that it is scaled to.
    fn lengths(&self) -> [(Range<usize>, f32); 2] {
        let [queries, keys, _] = self.columns_of(self.members().start);
        [(queries, self.inputs.heads.query_length()), (keys, 1.0)]
    }

    /// SiLU and the lengths. Also returns what each row's query and key were multiplied by.
    pub(super) fn activate(&self, mut block: Block) -> (Block, Vec<[f32; 2]>) {
        rowwise::silu(&mut block.values);
        let scale_row = |row: &mut [f32]| {
            self.lengths().map(|(columns, length)| {
                let own = &mut row[columns];
                let factor = length / (rowwise::inner(own, own) + LENGTH_EPSILON).sqrt();
                own.iter_mut().for_each(|value| *value *= factor);
                factor
            })
        };
        let factors = block.values.chunks_exact_mut(block.cols).map(scale_row).collect();
        (block, factors)
    }

    /// In place. `ready` and `factors` are what [`Self::activate`] made of `convolved`.
    pub(super) fn activate_backward(
        &self,
        grad: &mut Block,
        ready: &Block,
        factors: &[[f32; 2]],
        convolved: &Block,
    ) {
        for (row, factors) in factors.iter().enumerate() {
            for ((columns, length), factor) in self.lengths().into_iter().zip(factors) {
                let scaled = &ready.row(row)[columns.clone()];
                let slopes = &mut grad.row_mut(row)[columns];
                let along = rowwise::inner(slopes, scaled) / (length * length);
                for (slope, value) in slopes.iter_mut().zip(scaled) {
                    *slope = (*slope - along * value) * factor;
                }
            }
        }
        rowwise::silu_backward(&mut grad.values, &convolved.values);
    }

    /// A value head's `b` in a row of the batch, its `a` with the bias, and its rate.
    fn gate(&self, member: usize, row: usize) -> [f32; 3] {
        let Inputs { heads, gates, decay, .. } = self.inputs;
        let gates = gates.view().row(row);
        let bias = decay.values()[heads.value + member];
        [gates[member], gates[heads.value + member] + bias, decay.values()[member]]
    }

    /// `ready` has been activated, and is for these `rows` of the batch.
    pub(super) fn tokens<'b>(
        &self,
        ready: &'b Block,
        member: usize,
        rows: Range<usize>,
    ) -> Tokens<'b> {
        let [queries, keys, values] = self.columns_of(member).map(|own| ready.view().cols(own));
        let gates = rows.map(|row| self.gate(member, row));
        let (strengths, log_decays) =
            gates.map(|[b, a, rate]| (sigmoid(b), -rate * softplus(a))).unzip();
        Tokens { queries, keys, values, log_decays, strengths }
    }

    /// The gradients of each row's `b` and `a`.
    pub(super) fn gates_backward(&self, member: usize, slopes: &Slopes) -> Block {
        let mut by_gates = Block::empty(2);
        for (row, by_log_decay) in slopes.log_decays.iter().enumerate() {
            let [b, a, rate] = self.gate(member, row);
            by_gates.values.push(slopes.log_strengths[row] * sigmoid(-b));
            by_gates.values.push(-by_log_decay * rate * sigmoid(a));
        }
        by_gates
    }
}
