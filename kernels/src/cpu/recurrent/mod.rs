//! A recurrent layer. Each key head, with the value heads that share it, is a task of its own.
//!
//! - `head` does what comes before the recurrence: the convolution, the lengths and the gates.
//! - `chunks` is the recurrence in training, and `carried` in sampling.

mod block;
mod carried;
mod chunks;
mod head;

use std::ops::Range;

use rayon::prelude::*;

use self::block::Block;
pub(super) use self::carried::States;
use self::head::KeyHead;
use super::Cpu;
use super::dense::{Dense, map_rows};
use crate::{Layout, Matrix, Recurrence, RecurrentHeads, RecurrentSlopes};

pub(super) struct Inputs {
    heads: RecurrentHeads,
    qkv: Dense,
    gates: Dense,
    taps: Dense,
    decay: Dense,
}

/// Puts each part's columns where `places` says, by the part's index.
fn assemble<const N: usize>(
    parts: &[Block],
    cols: usize,
    places: impl Fn(usize) -> [Range<usize>; N] + Sync,
) -> Matrix<Cpu> {
    map_rows([parts[0].rows(), cols], |row, out| {
        for (index, part) in parts.iter().enumerate() {
            let mut values = part.row(row);
            for place in places(index) {
                let own = values.split_off(..place.len()).expect("the places add up to the part");
                out[place].copy_from_slice(own);
            }
        }
    })
}

impl Inputs {
    pub(super) fn new(qkv: Matrix<Cpu>, gates: Matrix<Cpu>, layer: &Recurrence<Cpu>) -> Self {
        Self {
            heads: layer.heads,
            qkv: Dense::new(qkv),
            gates: Dense::new(gates),
            taps: Dense::new(layer.taps.clone()),
            decay: Dense::new(layer.decay.clone()),
        }
    }

    fn each_head<T: Send>(&self, work: impl Fn(KeyHead) -> T + Sync) -> Vec<T> {
        let indices = (0..self.heads.key).into_par_iter().with_max_len(1);
        indices.map(|index| work(KeyHead::new(self, index))).collect()
    }

    /// From the outputs of each value head.
    fn output(&self, parts: Vec<Vec<Block>>) -> Matrix<Cpu> {
        let dim = self.heads.value_dim;
        let parts = Vec::from_iter(parts.into_iter().flatten());
        let place = |head: usize| head * dim..(head + 1) * dim;
        assemble(&parts, self.heads.values(), |head| [place(head)])
    }

    pub(super) fn forward(&self, layout: &Layout) -> Matrix<Cpu> {
        let chunks = layout.chunks();
        let rows = 0..layout.positions().len();
        self.output(self.each_head(|head| {
            let convolved =
                head.convolve(&head.raw(rows.clone()), rows.clone(), previous_in(layout));
            let (ready, _) = head.activate(convolved);
            let tokens = head.members().map(|member| head.tokens(&ready, member, rows.clone()));
            tokens.map(|tokens| chunks::forward(&tokens, &chunks)).collect()
        }))
    }

    pub(super) fn backward(
        &self,
        grad: &Dense,
        layout: &Layout,
        wants_taps: bool,
    ) -> RecurrentSlopes<Cpu> {
        let heads = self.heads;
        let chunks = layout.chunks();
        let rows = 0..layout.positions().len();
        let parts = self.each_head(|head| {
            let raw = head.raw(rows.clone());
            let convolved = head.convolve(&raw, rows.clone(), previous_in(layout));
            let (ready, factors) = head.activate(convolved.clone());
            let mut by_ready = Block::zeros(ready.rows(), ready.cols);
            let mut by_gates = Vec::new();
            for member in head.members() {
                let tokens = head.tokens(&ready, member, rows.clone());
                let own = member * heads.value_dim..(member + 1) * heads.value_dim;
                let slopes = chunks::backward(grad.view().cols(own), &tokens, &chunks);
                for (part, columns) in slopes.qkv.iter().zip(head.columns_of(member)) {
                    by_ready.add_at(columns.start, part);
                }
                by_gates.push(head.gates_backward(member, &slopes));
            }
            head.activate_backward(&mut by_ready, &ready, &factors, &convolved);
            let by_taps = wants_taps.then(|| head.taps_backward(&by_ready, &raw, layout));
            (head.convolve_backward(&by_ready, layout), by_gates, by_taps)
        });
        let (by_qkv, by_gates, by_taps): (Vec<_>, Vec<_>, Vec<_>) = parts.into_iter().collect();
        let by_gates = Vec::from_iter(by_gates.into_iter().flatten());
        let by_taps: Option<Vec<_>> = by_taps.into_iter().collect();
        let gate_places = |head| [head, heads.value + head].map(|column| column..column + 1);
        let of_channels = |parts: Vec<Block>| {
            assemble(&parts, heads.channels(), |index| head::channels(heads, index))
        };
        RecurrentSlopes {
            qkv: of_channels(by_qkv),
            gates: assemble(&by_gates, 2 * heads.value, gate_places),
            taps: by_taps.map(of_channels),
        }
    }
}

/// Gives the row before a row of a packed batch.
fn previous_in(layout: &Layout) -> impl Fn(usize) -> Option<usize> {
    |row| layout.previous[row]
}
