//! The output head: logits in chunks, their scores and their derivatives.

use rayon::prelude::*;

use super::buffer::{View, fill_rows};
use super::gemm;
use super::linear::Weight;
use super::rowwise::soft_cap;
use super::simd::{EXP_FLOOR, dot, vectorize};
use super::softmax::{log_softmax, scaled_probabilities};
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

/// See [`crate::Scores`].
pub(super) fn score(
    hidden: &[f32],
    head: &Weight,
    targets: &[Target],
    wanted: Derivatives,
) -> (Vec<f32>, Vec<Vec<f32>>) {
    let size = head.inputs();
    let allowed: Vec<_> = targets.iter().map(|target| target.allowed.as_deref()).collect();
    let mut values = vec![0.0; 2 * targets.len()];
    let mut derivatives = vec![vec![0.0; hidden.len()]; wanted as usize];
    for mut chunk in chunks(hidden, head, &allowed) {
        let capped = head.cap.map(|cap| (cap, chunk.values.clone()));
        let scored = chunk.map(|row, logits| {
            let entropy = log_softmax(logits.values, targets[row].temperature);
            let index = logits.index(targets[row].token);
            (index, [logits.values[index], entropy])
        });
        for (&row, (_, pair)) in chunk.rows.iter().zip(&scored) {
            values[2 * row..][..2].copy_from_slice(pair);
        }
        for (column, derivative) in derivatives.iter_mut().enumerate() {
            let width = chunk.width();
            let [by_logits] = fill_rows([chunk.rows.len(), width], |i, [out]| {
                let (logprobs, (index, [_, entropy])) =
                    (&chunk.values[i * width..][..width], scored[i]);
                let inverse_temperature = 1.0 / targets[chunk.rows[i]].temperature;
                scaled_probabilities(out, logprobs, -inverse_temperature);
                if column == 0 {
                    out[index] += inverse_temperature;
                } else {
                    let surprises = logprobs.iter().map(|logprob| logprob.max(EXP_FLOOR) + entropy);
                    out.iter_mut().zip(surprises).for_each(|(out, surprise)| *out *= surprise);
                }
                if let Some((cap, logits)) = &capped {
                    for (out, logit) in out.iter_mut().zip(&logits[i * width..]) {
                        // A banned token's logit is -∞.
                        *out *= 1.0 - (logit / cap).max(-1.0).powi(2);
                    }
                }
            });
            let by_hidden = chunk.pull_back(&by_logits, head);
            for (&row, values) in chunk.rows.iter().zip(by_hidden.chunks_exact(size)) {
                derivative[row * size..][..size].copy_from_slice(values);
            }
        }
    }
    (values, derivatives)
}
