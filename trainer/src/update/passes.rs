//! Examples on their way through the model, a micro-batch at a time on each rank.

use tokio_util::sync::CancellationToken;

use super::measured::Measured;
use crate::learner::{Learner, Outputs};
use crate::objective::{Example, Objective, Token};
use crate::packing::{MicroBatch, deal, pack};
use crate::ranks::Followers;
use crate::{Error, TrainSettings};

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

/// A sequence is never cut, so one that the memory plan has no room for stops the run.
fn check_lengths(examples: &[Example], settings: &TrainSettings) -> Result<(), Error> {
    let length = |example: &Example| {
        example.group.prompt.len() + example.positions.last().copied().unwrap_or_default()
    };
    let tokens = examples.iter().map(length).max().unwrap_or_default();
    let room = settings.longest_pass();
    if tokens > room { Err(Error::TooLong { tokens, room }) } else { Ok(()) }
}

/// Each example's tokens under the current weights, with no gradient.
pub(super) fn survey(
    learner: &mut dyn Learner,
    followers: &mut Followers,
    examples: &[Example],
    settings: &TrainSettings,
    has_reference: bool,
) -> Result<Vec<Vec<Token>>, Error> {
    check_lengths(examples, settings)?;
    let shares = deal(examples, followers.ranks());
    let of_ranks = followers.on_every_rank(learner, |number, mut rank| {
        let mut seen = Vec::new();
        for batch in pack(examples, &shares[number], settings) {
            let reference = has_reference.then(|| rank.reference_outputs(&batch)).transpose()?;
            seen.extend(tokens_of(&batch, examples, &rank.outputs(&batch)?, reference.as_deref()));
        }
        Ok(seen)
    })?;
    let mut seen = vec![Vec::new(); examples.len()];
    of_ranks.into_iter().flatten().for_each(|(index, tokens)| seen[index] = tokens);
    Ok(seen)
}

/// Leaves the gradient of `examples` pending in `learner`. `None` if `stop` came first.
pub(super) fn accumulate(
    learner: &mut dyn Learner,
    followers: &mut Followers,
    objective: &dyn Objective,
    examples: &[Example],
    settings: &TrainSettings,
    stop: &CancellationToken,
) -> Result<Option<Measured>, Error> {
    check_lengths(examples, settings)?;
    let has_reference = objective.needs_reference();
    let shares = deal(examples, followers.ranks());
    let of_ranks = followers.on_every_rank(learner, |number, mut rank| {
        let (batches, mut seen) = (pack(examples, &shares[number], settings), Vec::new());
        for batch in &batches {
            if stop.is_cancelled() {
                return Ok(None);
            }
            let reference = has_reference.then(|| rank.reference_outputs(batch)).transpose()?;
            let recompute = settings.recomputes(batch.rows());
            rank.accumulate(batch, objective.derivatives(), recompute, &mut |outputs| {
                let mut slopes = Vec::with_capacity(outputs.len());
                for (index, tokens) in tokens_of(batch, examples, outputs, reference.as_deref()) {
                    let terms = objective.terms(&examples[index], &tokens);
                    slopes.extend(terms.iter().map(|term| {
                        [term.by_logprob, term.by_entropy, term.by_value].map(|slope| slope as f32)
                    }));
                    seen.push((index, Vec::from_iter(tokens.into_iter().zip(terms))));
                }
                slopes
            })?;
        }
        Ok(Some((seen, Vec::from_iter(batches.iter().map(|batch| batch.tokens.len())))))
    })?;
    if !examples.is_empty() {
        followers.sum_gradients(learner)?;
    }
    let Some(of_ranks) = of_ranks.into_iter().collect::<Option<Vec<_>>>() else {
        learner.take_gradient();
        return Ok(None);
    };

    let mut measured = Measured {
        examples: vec![Vec::new(); examples.len()],
        has_reference,
        is_comparable: examples
            .iter()
            .map(|example| !example.trajectory.logprobs.is_empty())
            .collect(),
        ..Default::default()
    };
    for (seen, sizes) in of_ranks {
        seen.into_iter().for_each(|(index, tokens)| measured.examples[index] = tokens);
        measured.packed_tokens.push(sizes.iter().sum());
        measured.micro_batches += sizes.len();
    }
    Ok(Some(measured))
}

/// Applies the pending gradient and returns its norm, unless there is none or anything is not finite.
pub(super) fn apply(learner: &mut dyn Learner, measured: &Measured, rate: f64) -> Option<f64> {
    if measured.loss().is_finite() {
        return learner.update(rate);
    }
    learner.take_gradient();
    None
}
