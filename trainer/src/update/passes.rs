//! A rank's examples on their way through the model, a micro-batch at a time.

use tokio_util::sync::CancellationToken;

use super::measured::Measured;
use crate::learner::{Learner, Outputs};
use crate::objective::{Example, Objective, Survey, Token, Totals, total};
use crate::packing::{MicroBatch, pack};
use crate::ranks::Peers;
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

impl Totals for Peers {
    fn add_up(&mut self, numbers: &mut [f64]) -> Result<(), Error> {
        self.combine(numbers, |sum, more| sum + more)
    }
}

pub(super) struct Passes<'a> {
    pub(super) learner: &'a mut dyn Learner,
    pub(super) peers: &'a mut Peers,
    pub(super) settings: &'a TrainSettings,
}

impl Totals for Passes<'_> {
    fn add_up(&mut self, numbers: &mut [f64]) -> Result<(), Error> {
        self.peers.add_up(numbers)
    }
}

impl Survey for Passes<'_> {
    fn survey(
        &mut self,
        examples: &[Example],
        has_reference: bool,
    ) -> Result<Vec<Vec<Token>>, Error> {
        let mut seen = vec![Vec::new(); examples.len()];
        for batch in self.micro_batches(examples)? {
            self.peers.check()?;
            let reference = self.reference_outputs(&batch, has_reference)?;
            let outputs = self.learner.outputs(&batch, self.peers)?;
            for (index, tokens) in tokens_of(&batch, examples, &outputs, reference.as_deref()) {
                seen[index] = tokens;
            }
        }
        Ok(seen)
    }
}

impl Passes<'_> {
    fn reference_outputs(
        &mut self,
        batch: &MicroBatch,
        is_wanted: bool,
    ) -> Result<Option<Vec<Outputs>>, Error> {
        is_wanted.then(|| self.learner.reference_outputs(batch, self.peers)).transpose()
    }

    /// Sharded ranks need each other within a pass, so they begin one together or not at all.
    fn is_stopped(&mut self, stop: &CancellationToken) -> Result<bool, Error> {
        let mut stopped = [u8::from(stop.is_cancelled()).into()];
        if self.learner.is_sharded() {
            self.peers.combine(&mut stopped, f64::max)?;
        }
        Ok(stopped[0] > 0.0)
    }

    /// As many on every rank: one that has too little work fills up with empty ones.
    fn micro_batches(&mut self, examples: &[Example]) -> Result<Vec<MicroBatch>, Error> {
        let mut batches = pack(examples, self.settings, self.learner.routing());
        let is_of_pairs = |batch: &&MicroBatch| examples[batch.examples[0]].pair.is_some();
        let pairs = batches.iter().filter(is_of_pairs).map(|batch| batch.tokens.len());
        let longest = examples.iter().map(Example::len).chain(pairs).max().unwrap_or_default();
        let mut most = [batches.len() as f64, longest as f64];
        self.peers.combine(&mut most, f64::max)?;
        let [count, tokens] = most.map(|number| number as usize);
        // An episode is never cut, so one that the memory plan has no room for stops the run.
        let room = self.settings.longest_pass();
        if tokens > room {
            return Err(Error::TooLong { tokens, room });
        }
        batches.resize_with(count, MicroBatch::empty);
        Ok(batches)
    }

    /// Leaves the gradient of all the ranks' examples pending. `None` if a rank's `stop` came first.
    pub(super) fn accumulate(
        &mut self,
        objective: &dyn Objective,
        examples: &[Example],
        stop: &CancellationToken,
    ) -> Result<Option<Measured>, Error> {
        let batches = self.micro_batches(examples)?;
        let mut measured = Measured::new(examples, &batches);
        let mut is_stopped = false;
        for batch in &batches {
            self.peers.check()?;
            is_stopped = self.is_stopped(stop)?;
            if is_stopped {
                break;
            }
            self.pass(objective, examples, batch, &mut measured)?;
        }

        let own_loss = measured.tokens().map(|(_, term)| term.loss).sum();
        let [loss, stopped_ranks] = total(self.peers, [own_loss, u8::from(is_stopped).into()])?;
        if stopped_ranks > 0.0 {
            self.learner.forget_gradient();
            return Ok(None);
        }
        if !batches.is_empty() {
            self.learner.sum_gradients(self.peers)?;
            measured.losses.push(loss);
        }
        Ok(Some(measured))
    }

    fn pass(
        &mut self,
        objective: &dyn Objective,
        examples: &[Example],
        batch: &MicroBatch,
        measured: &mut Measured,
    ) -> Result<(), Error> {
        let reference = self.reference_outputs(batch, objective.needs_reference())?;
        let recompute = self.settings.recomputes(batch.rows());
        let mut slopes = |outputs: &[Outputs]| {
            let mut slopes = Vec::with_capacity(outputs.len());
            let seen = tokens_of(batch, examples, outputs, reference.as_deref());
            let together = seen.iter().map(|(index, tokens)| (&examples[*index], &tokens[..]));
            let all_terms = objective.joint_terms(&Vec::from_iter(together));
            for ((index, tokens), terms) in seen.into_iter().zip(all_terms) {
                slopes.extend(terms.iter().map(|term| {
                    [term.by_logprob, term.by_entropy, term.by_value].map(|slope| slope as f32)
                }));
                measured.examples[index] = tokens.into_iter().zip(terms).collect();
            }
            // The token of an empty micro-batch has no part in the loss.
            slopes.resize(outputs.len(), Outputs::default());
            slopes
        };
        self.learner.accumulate(batch, objective.derivatives(), recompute, &mut slopes, self.peers)
    }
}
