//! One batch's gradient: objective, packing and learner together.

use rollcage_proto::ValidGroup;
use rollcage_telemetry::Metrics;
use tokio_util::sync::CancellationToken;

use crate::TrainSettings;
use crate::learner::Learner;
use crate::objective::{Objective, Term, Token, k3};
use crate::packing::pack;
use crate::settings::Recompute;

/// What the forward passes of a step saw.
#[derive(Default)]
pub(crate) struct Measured {
    /// For each example, in the objective's order.
    examples: Vec<Vec<(Token, Term)>>,
    packed_tokens: usize,
    micro_batches: usize,
    has_reference: bool,
    /// For each example, whether its group came with the sampler's log-probabilities.
    has_sampler: Vec<bool>,
}

impl Measured {
    fn tokens(&self) -> impl Iterator<Item = &(Token, Term)> {
        self.examples.iter().flatten()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.examples.is_empty()
    }

    pub(crate) fn loss(&self) -> f64 {
        self.tokens().map(|(_, term)| term.loss).sum()
    }

    pub(crate) fn metrics(&self) -> Metrics {
        let count = self.tokens().count() as f64;
        let mean = |value: fn(&Token, &Term) -> f64| {
            self.tokens().map(|(token, term)| value(token, term)).sum::<f64>() / count
        };
        let compared = self.examples.iter().zip(&self.has_sampler).filter(|(_, has)| **has);
        let gaps =
            compared.flat_map(|(tokens, _)| tokens).map(|(token, _)| token.logprob - token.sampler);
        let mut metrics = vec![
            ("tokens/trained", count),
            ("tokens/packed", self.packed_tokens as f64),
            ("train/micro_batches", self.micro_batches as f64),
        ];
        if !self.is_empty() {
            metrics.extend([
                ("train/loss", self.loss()),
                ("train/entropy", mean(|token, _| token.entropy)),
                ("train/clipped_share", mean(|_, term| f64::from(u8::from(term.clipped)))),
                (
                    "train/sampler_gap",
                    gaps.clone().map(k3).sum::<f64>() / gaps.clone().count() as f64,
                ),
                ("train/sampler_gap_max", gaps.map(f64::abs).fold(f64::NAN, f64::max)),
            ]);
            metrics.extend(
                self.has_reference
                    .then(|| ("train/kl", mean(|token, _| k3(token.reference - token.logprob)))),
            );
        }
        metrics.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }
}

/// Leaves the gradient of `groups` pending in `learner`. `None` if `stop` came first.
pub(crate) fn accumulate(
    learner: &mut dyn Learner,
    objective: &dyn Objective,
    groups: &[ValidGroup],
    settings: &TrainSettings,
    stop: &CancellationToken,
) -> Option<Measured> {
    let (examples, budget) =
        (objective.examples(groups), settings.micro_batch_tokens.get() as usize);
    let has_reference = objective.needs_reference();
    let mut measured = Measured {
        examples: vec![Vec::new(); examples.len()],
        has_reference,
        has_sampler: examples
            .iter()
            .map(|example| !example.trajectory.logprobs.is_empty())
            .collect(),
        ..Default::default()
    };
    for batch in pack(&examples, budget) {
        if stop.is_cancelled() {
            learner.take_gradient();
            return None;
        }
        let reference = has_reference.then(|| learner.reference_scores(&batch));
        let recompute = match settings.recompute {
            Recompute::Auto => batch.tokens.len() > budget,
            Recompute::Always => true,
            Recompute::Never => false,
        };
        learner.accumulate(&batch, objective.derivatives(), recompute, &mut |scores| {
            let mut rows = scores.iter().zip(reference.as_deref().unwrap_or(scores));
            let mut slopes = Vec::with_capacity(scores.len());
            for &index in &batch.examples {
                let example = &examples[index];
                let token = |(&position, (&[logprob, entropy], &[reference, _])): (
                    &usize,
                    (&[f32; 2], &[f32; 2]),
                )| Token {
                    logprob: logprob.into(),
                    entropy: entropy.into(),
                    // With none from the sampler the ratio is 1, as under the trainer anchor.
                    sampler: example
                        .trajectory
                        .logprobs
                        .get(position)
                        .map_or(logprob, |&value| value)
                        .into(),
                    reference: reference.into(),
                };
                let tokens: Vec<Token> =
                    example.positions.iter().zip(&mut rows).map(token).collect();
                let terms = objective.terms(example, &tokens);
                slopes.extend(
                    terms.iter().map(|term| [term.by_logprob as f32, term.by_entropy as f32]),
                );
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
pub(crate) fn apply(learner: &mut dyn Learner, measured: &Measured, rate: f64) -> Option<f64> {
    if measured.loss().is_finite() {
        return learner.update(rate);
    }
    learner.take_gradient();
    None
}

#[cfg(test)]
mod tests;
