//! One batch's updates: objective, packing and learner together.

mod measured;
mod passes;
#[cfg(test)]
mod tests;

use rollcage_proto::ValidGroup;
use rollcage_telemetry::Metrics;
use tokio_util::sync::CancellationToken;

use self::measured::{Measured, divergence};
use self::passes::{accumulate, apply, survey};
use crate::learner::Learner;
use crate::objective::{Example, Objective, Prepared, Sft};
use crate::ranks::Followers;
use crate::{Error, Phase};

/// What came of a batch.
#[derive(Default)]
pub(crate) struct Trained {
    pub(crate) updates: u64,
    /// Updates that were skipped because something was not finite.
    pub(crate) not_finite: u64,
    pub(crate) metrics: Metrics,
    /// The weight of the KL penalty for the next batch, if it adapts.
    pub(crate) beta: Option<f64>,
}

pub(crate) struct Updater<'a> {
    pub(crate) learner: &'a mut dyn Learner,
    pub(crate) followers: &'a mut Followers,
    pub(crate) phase: &'a Phase,
    /// The phase's length, for its schedule of rates.
    pub(crate) steps: u64,
    /// Heeded only until the first update, so that a batch is trained whole or not at all.
    pub(crate) stop: CancellationToken,
}

impl Updater<'_> {
    /// `None` if it was stopped, with nothing changed. `beta` is the last batch's.
    pub(crate) fn train(
        mut self,
        groups: &[ValidGroup],
        beta: Option<f64>,
    ) -> Result<Option<Trained>, Error> {
        let phase = self.phase;
        let objective = phase.objective();
        let substeps = phase.train.substeps.get() as usize;
        let mut look = |examples: &[Example], has_reference| {
            survey(self.learner, self.followers, examples, &phase.train, has_reference)
        };
        let Prepared { parts, metrics, beta } =
            objective.prepare(groups, substeps, beta, &mut look)?;

        let mut trained = Trained { metrics, beta, ..Default::default() };
        let mut all = Measured::default();
        for examples in (0..objective.epochs()).flat_map(|_| &parts) {
            let Some(measured) = self.update(objective, examples, &mut trained)? else {
                return Ok(None);
            };
            all.absorb(measured);
        }
        if objective.needs_value_head() {
            trained.metrics.insert("train/value_loss".into(), all.mean(|_, term| term.value_loss));
        }
        trained.metrics.extend(all.metrics());
        if let Some(peaks) = self.learner.memory_peaks() {
            trained.metrics.insert("memory/peak_bytes".into(), peaks.held as f64);
            trained.metrics.insert("memory/peak_in_use_bytes".into(), peaks.in_use as f64);
        }
        if phase.train.compute_post_kl {
            let mut sampled = Sft.examples(groups);
            sampled.retain(|example| !example.trajectory.logprobs.is_empty());
            let seen =
                survey(self.learner, self.followers, &sampled, &phase.train, false)?.concat();
            trained.metrics.extend(divergence(
                "kl_pre_post",
                seen.iter().map(|token| token.sampler - token.logprob),
            ));
        }
        Ok(Some(trained))
    }

    fn update(
        &mut self,
        objective: &dyn Objective,
        examples: &[Example],
        trained: &mut Trained,
    ) -> Result<Option<Measured>, Error> {
        let Phase { train, optimizer, .. } = self.phase;
        let in_a_step = u64::from(train.substeps.get()) * u64::from(objective.epochs());
        let total = self.steps.saturating_mul(in_a_step);
        let rate = optimizer.rate(self.learner.updates(), total);
        let Some(measured) =
            accumulate(self.learner, self.followers, objective, examples, train, &self.stop)?
        else {
            return Ok(None);
        };
        self.stop = CancellationToken::new();
        trained.metrics.insert("train/learning_rate".into(), rate);
        match apply(self.learner, &measured, rate) {
            Some(norm) => {
                trained.updates += 1;
                let largest = trained.metrics.entry("train/grad_norm".into()).or_default();
                *largest = largest.max(norm);
            }
            None => trained.not_finite += u64::from(!measured.is_empty()),
        }
        Ok(Some(measured))
    }
}
