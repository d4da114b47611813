//! The choice of each row's experts, their shares, and the sum of their results.

use std::sync::PoisonError;

use super::batch::Batch;
use super::dense::{Dense, map_rows};
use super::{Cpu, rowwise};
use crate::{Matrix, Router, UNROUTED};

pub struct Choices {
    /// The expert of each pair.
    experts: Vec<u16>,
    chosen: usize,
    /// The pairs of each expert, in order.
    pub(super) pairs: Vec<Vec<usize>>,
}

/// The experts with the largest logits, the largest first. Of equal ones the earlier wins.
fn best(logits: &[f32], count: usize) -> Vec<u16> {
    let mut best: Vec<u16> = Vec::with_capacity(count + 1);
    for (expert, logit) in logits.iter().enumerate() {
        let place = best.partition_point(|&other| logits[usize::from(other)] >= *logit);
        if place < count {
            best.insert(place, expert as u16);
            best.truncate(count);
        }
    }
    best
}

impl Choices {
    pub(super) fn new(logits: &Dense, router: Router, batch: &Batch) -> Self {
        let routing = batch.routing.expect("the model has experts");
        let outputs = batch.outputs.as_ref().filter(|_| router.is_of_outputs);
        let mut taken = batch.routes_taken.lock().unwrap_or_else(PoisonError::into_inner);
        let mut experts = Vec::new();
        for (row, logits) in logits.values().chunks_exact(logits.cols).enumerate() {
            let row = outputs.map_or(row, |outputs| outputs[row] as usize);
            let start = row * routing.per_row() + router.layer * routing.chosen;
            let place = start..start + routing.chosen;
            let own = match batch.given_routes.get(place.clone()) {
                Some(given) if given[0] != UNROUTED => given.to_vec(),
                _ => best(logits, routing.chosen),
            };
            taken[place].copy_from_slice(&own);
            experts.extend(own);
        }
        let mut pairs = vec![Vec::new(); routing.experts];
        for (pair, &expert) in experts.iter().enumerate() {
            pairs[usize::from(expert)].push(pair);
        }
        Self { experts, chosen: routing.chosen, pairs }
    }

    /// The number of pairs.
    pub(super) fn len(&self) -> usize {
        self.experts.len()
    }

    fn of_row(&self, row: usize) -> impl Iterator<Item = usize> + Clone {
        self.experts[row * self.chosen..][..self.chosen].iter().map(|&expert| expert.into())
    }

    /// For each expert, with zeros for those that have no part in the softmax.
    fn probabilities(&self, row: usize, logits: &[f32], router: Router) -> Vec<f32> {
        let members = match router.renormalizes {
            true => Vec::from_iter(self.of_row(row)),
            false => Vec::from_iter(0..logits.len()),
        };
        let peak = members.iter().map(|&expert| logits[expert]).fold(f32::MIN, f32::max);
        let mut weights = vec![0.0; logits.len()];
        for expert in members {
            weights[expert] = (logits[expert] - peak).exp();
        }
        let total: f32 = weights.iter().sum();
        weights.iter().map(|weight| weight / total).collect()
    }

    pub(super) fn shares(&self, logits: &Dense, router: Router) -> Matrix<Cpu> {
        map_rows([logits.shape()[0], self.chosen], |row, out| {
            let probabilities = self.probabilities(row, logits.view().row(row), router);
            for (share, expert) in out.iter_mut().zip(self.of_row(row)) {
                *share = probabilities[expert];
            }
        })
    }

    pub(super) fn shares_backward(
        &self,
        grad: &Dense,
        logits: &Dense,
        router: Router,
    ) -> Matrix<Cpu> {
        map_rows(logits.shape(), |row, out| {
            let probabilities = self.probabilities(row, logits.view().row(row), router);
            for (slope, expert) in grad.view().row(row).iter().zip(self.of_row(row)) {
                out[expert] = slope * probabilities[expert];
            }
            let mean: f32 = out.iter().sum();
            rowwise::add_multiple(out, -mean, &probabilities);
        })
    }
}

pub(super) fn mix(pairs: &Dense, shares: &Dense) -> Matrix<Cpu> {
    let [rows, chosen] = shares.shape();
    let of_pair = pairs.rows();
    map_rows([rows, pairs.cols], |row, out| {
        for (pair, &share) in (row * chosen..).zip(shares.view().row(row)) {
            rowwise::add_multiple(out, share, of_pair(pair));
        }
    })
}

pub(super) fn mix_backward(grad: &Dense, pairs: &Dense, shares: &Dense) -> [Matrix<Cpu>; 2] {
    let chosen = shares.cols;
    let of_row = grad.rows();
    let of_pair = pairs.rows();
    let by_pairs = map_rows(pairs.shape(), |pair, out| {
        rowwise::add_multiple(out, shares.values()[pair], of_row(pair / chosen));
    });
    let by_shares = map_rows([pairs.shape()[0], 1], |pair, out| {
        out[0] = rowwise::inner(of_row(pair / chosen), of_pair(pair));
    });
    [by_pairs, by_shares.reshape(shares.shape())]
}
