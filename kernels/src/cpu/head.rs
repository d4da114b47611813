//! The output head: logits in chunks, their scores and their derivatives.

use rayon::prelude::*;

use super::buffer::{View, fill_rows};
use super::linear::Weight;
use super::rowwise::{add_multiple, soft_cap};
use super::simd::{EXP_FLOOR, dot, vectorize};
use super::softmax::{log_softmax, scaled_probabilities};
use super::{gemm, gradients};
use crate::{Derivatives, Target};

/// Rows whose logits exist at once.
pub const LOGIT_ROWS: usize = 96;
/// Up to this many allowed tokens, fetching their rows of the head beats a full product.
const FEW_TOKENS: usize = 64;

/// One row's logits: of `tokens`, or of the whole vocabulary with banned tokens at -∞.
pub(super) struct Logits<'a> {
    pub(super) values: &'a mut [f32],
    tokens: Option<&'a [u32]>,
}

impl Logits<'_> {
    pub(super) fn token(&self, index: usize) -> u32 {
        self.tokens.map_or(index as u32, |tokens| tokens[index])
    }

    pub(super) fn index(&self, token: u32) -> usize {
        self.tokens.map_or(token as usize, |tokens| {
            tokens.binary_search(&token).expect("a target lies in its allowed set")
        })
    }
}

/// The logits of rows that are handled together.
pub(super) struct Chunk<'a> {
    pub(super) rows: Vec<usize>,
    values: Vec<f32>,
    /// For a row with few allowed tokens: those, and their rows of the head.
    few: Option<(&'a [u32], Vec<f32>)>,
}

impl Chunk<'_> {
    fn width(&self) -> usize {
        self.values.len() / self.rows.len()
    }

    /// Calls `visit` with each row's number and logits, in parallel.
    pub(super) fn map<T: Send>(&mut self, visit: impl Fn(usize, Logits) -> T + Sync) -> Vec<T> {
        let (width, tokens) = (self.width(), self.few.as_ref().map(|few| few.0));
        let rows = self.values.par_chunks_exact_mut(width).zip(&self.rows);
        rows.map(|(values, &row)| visit(row, Logits { values, tokens })).collect()
    }

    /// Maps derivatives by the logits to derivatives by the hidden rows.
    fn pull_back(&self, by_logits: &[f32], head: &Weight) -> Vec<f32> {
        let by_logits = View::new(by_logits, self.width());
        match &self.few {
            Some((_, weights)) => gemm::multiply(by_logits, View::new(weights, head.inputs())),
            None => head.pull_back(by_logits),
        }
    }
}

/// Computes the logits of every row of `hidden`, one chunk at a time.
pub(super) fn chunks<'a>(
    hidden: &'a [f32],
    head: &'a Weight,
    allowed: &'a [Option<&'a [u32]>],
) -> impl Iterator<Item = Chunk<'a>> {
    let size = head.inputs();
    let row_of = move |row: usize| &hidden[row * size..][..size];
    let few = |row: usize| allowed[row].filter(|tokens| tokens.len() <= FEW_TOKENS);
    let (narrow, wide): (Vec<_>, Vec<_>) = (0..allowed.len()).partition(|&row| few(row).is_some());
    let same_set = narrow.chunk_by(|&a, &b| allowed[a] == allowed[b]);
    let batches: Vec<Vec<usize>> = same_set.chain(wide.chunks(LOGIT_ROWS)).map(Vec::from).collect();

    batches.into_iter().map(move |rows| {
        if let Some(tokens) = few(rows[0]) {
            let [weights] =
                fill_rows([tokens.len(), size], |i, [out]| head.copy_row(tokens[i], out));
            let pairs =
                rows.iter().flat_map(|&row| weights.chunks_exact(size).map(move |w| (row, w)));
            let mut values: Vec<f32> =
                pairs.map(|(row, w)| vectorize!(|simd| dot(simd, row_of(row), w))).collect();
            if let Some(cap) = head.cap {
                soft_cap(&mut values, cap);
            }
            return Chunk { rows, values, few: Some((tokens, weights)) };
        }
        let inputs: Vec<f32> = rows.iter().flat_map(|&row| row_of(row)).copied().collect();
        let values = head.apply(View::new(&inputs, size), &[]).0;
        let mut chunk = Chunk { rows, values, few: None };
        chunk.map(|row, logits| {
            if let Some(cap) = head.cap {
                soft_cap(logits.values, cap);
            }
            allowed[row].map(|tokens| ban_others(logits.values, tokens))
        });
        chunk
    })
}

fn ban_others(logits: &mut [f32], allowed: &[u32]) {
    let mut start = 0;
    for &token in allowed {
        logits[start..token as usize].fill(f32::NEG_INFINITY);
        start = token as usize + 1;
    }
    logits[start..].fill(f32::NEG_INFINITY);
}

/// A chunk whose logits have become log-probabilities.
struct Scored<'a> {
    chunk: Chunk<'a>,
    /// The cap, and the logits as they were.
    capped: Option<(f32, Vec<f32>)>,
    /// For each row: its target's place among the logits, and its log-probability and entropy.
    rows: Vec<(usize, [f32; 2])>,
}

impl<'a> Scored<'a> {
    fn new(mut chunk: Chunk<'a>, head: &Weight, targets: &[Target]) -> Self {
        let capped = head.cap.map(|cap| (cap, chunk.values.clone()));
        let rows = chunk.map(|row, logits| {
            let entropy = log_softmax(logits.values, targets[row].temperature);
            let index = logits.index(targets[row].token);
            (index, [logits.values[index], entropy])
        });
        Self { chunk, capped, rows }
    }

    /// The derivatives of one column of the scores by the logits.
    fn slopes(&self, column: usize, targets: &[Target]) -> Vec<f32> {
        let width = self.chunk.width();
        let [by_logits] = fill_rows([self.rows.len(), width], |i, [out]| {
            let logprobs = &self.chunk.values[i * width..][..width];
            let (index, [_, entropy]) = self.rows[i];
            let inverse_temperature = 1.0 / targets[self.chunk.rows[i]].temperature;
            scaled_probabilities(out, logprobs, -inverse_temperature);
            if column == 0 {
                out[index] += inverse_temperature;
            } else {
                let surprises = logprobs.iter().map(|logprob| logprob.max(EXP_FLOOR) + entropy);
                out.iter_mut().zip(surprises).for_each(|(out, surprise)| *out *= surprise);
            }
            if let Some((cap, logits)) = &self.capped {
                for (out, logit) in out.iter_mut().zip(&logits[i * width..]) {
                    // A banned token's logit is -∞.
                    *out *= 1.0 - (logit / cap).max(-1.0).powi(2);
                }
            }
        });
        by_logits
    }
}

fn allowed(targets: &[Target]) -> Vec<Option<&[u32]>> {
    targets.iter().map(|target| target.allowed.as_deref()).collect()
}

/// See [`crate::Scores`].
pub(super) fn score(
    hidden: &[f32],
    head: &Weight,
    targets: &[Target],
    wanted: Derivatives,
) -> (Vec<f32>, Vec<Vec<f32>>) {
    let size = head.inputs();
    let mut values = vec![0.0; 2 * targets.len()];
    let mut derivatives = vec![vec![0.0; hidden.len()]; wanted as usize];
    for chunk in chunks(hidden, head, &allowed(targets)) {
        let scored = Scored::new(chunk, head, targets);
        let chunk = &scored.chunk;
        for (&row, (_, pair)) in chunk.rows.iter().zip(&scored.rows) {
            values[2 * row..][..2].copy_from_slice(pair);
        }
        for (column, derivative) in derivatives.iter_mut().enumerate() {
            let by_hidden = chunk.pull_back(&scored.slopes(column, targets), head);
            for (&row, values) in chunk.rows.iter().zip(by_hidden.chunks_exact(size)) {
                derivative[row * size..][..size].copy_from_slice(values);
            }
        }
    }
    (values, derivatives)
}

/// See [`crate::Kernels::head_gradient`].
pub(super) fn add_gradient(
    sum: &mut [f32],
    grad: &[f32],
    hidden: &[f32],
    head: &Weight,
    targets: &[Target],
    wanted: Derivatives,
) {
    let size = head.inputs();
    for chunk in chunks(hidden, head, &allowed(targets)) {
        let scored = Scored::new(chunk, head, targets);
        let chunk = &scored.chunk;
        for column in 0..wanted as usize {
            let [weighted] = fill_rows([chunk.rows.len(), size], |i, [out]| {
                let row = chunk.rows[i];
                add_multiple(out, grad[2 * row + column], &hidden[row * size..]);
            });
            let weighted = View::new(&weighted, size);
            let slopes = scored.slopes(column, targets);
            let slopes = View::new(&slopes, chunk.width());
            match &chunk.few {
                Some((tokens, _)) => {
                    let own = gemm::multiply(slopes.transposed(), weighted);
                    gradients::add_rows(sum, tokens, 1.0, View::new(&own, size));
                }
                None => gradients::add_product(sum, slopes, weighted),
            }
        }
    }
}
