//! The grouped product: each expert that was chosen takes all its pairs at once.

use rayon::prelude::*;

use super::buffer::{Cursor, Output, View};
use super::dense::{Dense, matrix};
use super::linear::{LowRank, Weight, update_grads};
use super::routing::Choices;
use super::{Cpu, gradients};
use crate::{Matrix, Update};

/// The rows of `x` that these pairs read.
fn gather(x: &Dense, pairs: &[usize], choices: &Choices) -> Vec<f32> {
    let pairs_per_row = choices.len() / x.shape()[0];
    let rows = x.rows();
    let mut gathered = Vec::with_capacity(pairs.len() * x.cols);
    for pair in pairs {
        gathered.extend_from_slice(rows(pair / pairs_per_row));
    }
    gathered
}

/// # Safety
/// `out` must have a row for each pair, and no other thread may touch those of `pairs`.
unsafe fn scatter(values: &[f32], pairs: &[usize], out: Cursor) {
    for (&pair, row) in pairs.iter().zip(values.chunks_exact(out.stride)) {
        // SAFETY: the caller's promise.
        unsafe { out.at(pair, 0).write(row) }
    }
}

/// Calls `work` with each expert that has pairs, and with those, in parallel.
fn for_each_chosen(choices: &Choices, work: impl Fn(usize, &[usize]) + Sync) {
    let experts = choices.pairs.par_iter().enumerate().with_max_len(1);
    experts.filter(|(_, pairs)| !pairs.is_empty()).for_each(|(expert, pairs)| work(expert, pairs));
}

/// One expert's update, if the site is adapted.
fn own<'a, 'b>(updates: &'a [LowRank<'b>], expert: usize) -> &'a [LowRank<'b>] {
    updates.get(expert..=expert).unwrap_or_default()
}

pub(super) fn forward(
    x: &Dense,
    weights: &[Weight],
    choices: &Choices,
    update: Option<&Update<Cpu>>,
) -> (Matrix<Cpu>, Option<Matrix<Cpu>>) {
    let updates = update.map_or(Vec::new(), |update| update.adapter.updates(update.site));
    let rank = updates.first().map_or(0, LowRank::rank);
    let outputs = weights[0].outputs();
    let mut output = Output::new([choices.len(), outputs]);
    let mut reduced = Output::new([choices.len(), rank]);
    let cursors = [output.cursor(), reduced.cursor()];
    for_each_chosen(choices, |expert, pairs| {
        let inputs = gather(x, pairs, choices);
        let (values, low) =
            weights[expert].apply(View::new(&inputs, x.cols), own(&updates, expert));
        // SAFETY: each pair has one expert.
        unsafe {
            scatter(&values, pairs, cursors[0]);
            if rank > 0 {
                scatter(&low, pairs, cursors[1]);
            }
        }
    });
    // SAFETY: every pair has an expert.
    let [output, reduced] = [output, reduced].map(|filled| unsafe { filled.finish() });
    (matrix(output, outputs), (rank > 0).then(|| matrix(reduced, rank)))
}

/// `sum` has each expert's matrix in turn.
pub(super) fn add_gradient(sum: &mut [f32], grad: &Dense, x: &Dense, choices: &Choices) {
    let experts = sum.par_chunks_mut(grad.cols * x.cols).zip(&choices.pairs).with_max_len(1);
    experts.filter(|(_, pairs)| !pairs.is_empty()).for_each(|(sum, pairs)| {
        let [own_grad, own_x] = [grad, x].map(|all| gather(all, pairs, choices));
        gradients::add_product(sum, View::new(&own_grad, grad.cols), View::new(&own_x, x.cols));
    });
}

/// An update comes with the forward pass's input and its reduced input.
pub(super) fn backward(
    grad: &Dense,
    weights: &[Weight],
    choices: &Choices,
    saved: Option<(&Update<Cpu>, [Dense; 2])>,
) -> Matrix<Cpu> {
    let updates = saved.as_ref().map_or(Vec::new(), |(it, _)| it.adapter.updates(it.site));
    let inputs = weights[0].inputs();
    let mut output = Output::new([choices.len(), inputs]);
    let out = output.cursor();
    for_each_chosen(choices, |expert, pairs| {
        let own_grad = gather(grad, pairs, choices);
        let own_grad = View::new(&own_grad, grad.cols);
        let (values, low) = weights[expert].apply_transposed(own_grad, own(&updates, expert));
        // SAFETY: each pair has one expert.
        unsafe { scatter(&values, pairs, out) }
        if let Some((update, [x, reduced])) = &saved {
            let rank = reduced.cols;
            let [x, reduced] = [x, reduced].map(|all| gather(all, pairs, choices));
            let x = View::new(&x, inputs);
            let grads = update_grads(x, View::new(&reduced, rank), own_grad, View::new(&low, rank));
            update.adapter.keep_part(update.site, expert, grads);
        }
    });
    // SAFETY: every pair has an expert.
    matrix(unsafe { output.finish() }, inputs)
}
