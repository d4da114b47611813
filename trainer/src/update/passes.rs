//! Examples on their way through the model, a micro-batch at a time.

use tokio_util::sync::CancellationToken;

use super::measured::Measured;
use crate::TrainSettings;
use crate::learner::{Learner, Outputs};
use crate::objective::{Example, Objective, Token};
use crate::packing::{MicroBatch, pack};
use crate::settings::Recompute;

/// Each of a micro-batch's examples, by index, with its tokens.
fn tokens_of(
    batch: &MicroBatch,
    examples: &[Example],
    outputs: &[Outputs],
    reference: Option<&[Outputs]>,
) -> Vec<(usize, Vec<Token>)> {
    let mut rows = outputs.iter().zip(reference.unwrap_or(outputs));
    let of_example = |&index: &usize| {
        let Example { positions, trajectory, .. } = &examples[index];
        let token = |(&position, (&[logprob, entropy, value], reference)): (
            &usize,
            (&Outputs, &Outputs),
        )| Token {
            logprob: logprob.into(),
            entropy: entropy.into(),
            value: value.into(),
            // With none from the sampler the ratio is 1, as under the trainer anchor.
            sampler: trajectory.logprobs.get(position).copied().unwrap_or(logprob).into(),
            reference: reference[0].into(),
        };
        (index, positions.iter().zip(&mut rows).map(token).collect())
    };
    batch.examples.iter().map(of_example).collect()
}

/// Each example's tokens under the current weights, with no gradient.
pub(super) fn survey(
    learner: &dyn Learner,
    examples: &[Example],
    settings: &TrainSettings,
    has_reference: bool,
) -> Vec<Vec<Token>> {
    let mut seen = vec![Vec::new(); examples.len()];
    for batch in pack(examples, settings.micro_batch_tokens.get() as usize) {
        let reference = has_reference.then(|| learner.reference_outputs(&batch));
        for (index, tokens) in
            tokens_of(&batch, examples, &learner.outputs(&batch), reference.as_deref())
        {
            seen[index] = tokens;
        }
    }
    seen
}

/// Leaves the gradient of `examples` pending in `learner`. `None` if `stop` came first.
pub(super) fn accumulate(
    learner: &mut dyn Learner,
    objective: &dyn Objective,
    examples: &[Example],
    settings: &TrainSettings,
    stop: &CancellationToken,
) -> Option<Measured> {
    let (budget, has_reference) =
        (settings.micro_batch_tokens.get() as usize, objective.needs_reference());
    let mut measured = Measured {
        examples: vec![Vec::new(); examples.len()],
        has_reference,
        is_comparable: examples
            .iter()
            .map(|example| !example.trajectory.logprobs.is_empty())
            .collect(),
        ..Default::default()
    };
    for batch in pack(examples, budget) {
        if stop.is_cancelled() {
            learner.take_gradient();
            return None;
        }
        let reference = has_reference.then(|| learner.reference_outputs(&batch));
        let recompute = match settings.recompute {
            Recompute::Auto => batch.tokens.len() > budget,
            Recompute::Always => true,
            Recompute::Never => false,
        };
        learner.accumulate(&batch, objective.derivatives(), recompute, &mut |outputs| {
            let mut slopes = Vec::with_capacity(outputs.len());
            for (index, tokens) in tokens_of(&batch, examples, outputs, reference.as_deref()) {
                let terms = objective.terms(&examples[index], &tokens);
                slopes.extend(terms.iter().map(|term| {
                    [term.by_logprob, term.by_entropy, term.by_value].map(|slope| slope as f32)
                }));
                measured.examples[index] = tokens.into_iter().zip(terms).collect();
            }
            slopes
        });
        measured.packed_tokens += batch.tokens.len();
        measured.micro_batches += 1;
    }
    Some(measured)
}

/// Applies the pending gradient and returns its norm, unless there is none or anything is not finite.
pub(super) fn apply(learner: &mut dyn Learner, measured: &Measured, rate: f64) -> Option<f64> {
    if measured.loss().is_finite() {
        return learner.update(rate);
    }
    learner.take_gradient();
    None
}
