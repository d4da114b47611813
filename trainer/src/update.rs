//! One batch's updates, as every rank makes them: objective, packing and learner together.

mod measured;
mod passes;
#[cfg(test)]
mod tests;

use rollcage_telemetry::Metrics;
use tokio_util::sync::CancellationToken;

use self::measured::{Measured, divergence};
use self::passes::Passes;
use crate::learner::Learner;
use crate::objective::{Example, Prepared, Share, Survey, all_examples};
use crate::ranks::Peers;
use crate::{Error, Phase};

/// What came of a batch, over all ranks.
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
    pub(crate) peers: &'a mut Peers,
    pub(crate) phase: &'a Phase,
    /// The phase's length, for its schedule of rates.
    pub(crate) steps: u64,
    /// Heeded only until the first update, so that a batch is trained whole or not at all.
    pub(crate) stop: CancellationToken,
}

impl Updater<'_> {
    /// `None` if any rank was stopped, with nothing changed. `beta` is the last batch's.
    pub(crate) fn train(
        mut self,
        share: &Share,
        beta: Option<f64>,
    ) -> Result<Option<Trained>, Error> {
        let phase = self.phase;
        let objective = phase.objective();
        self.learner.configure(&phase.optimizer, phase.ppo.value_rate_multiple);
        let substeps = phase.train.substeps.get() as usize;
        let Prepared { parts, metrics, beta } =
            objective.prepare(share, substeps, beta, &mut self.passes())?;

        let mut trained = Trained { metrics, beta, ..Default::default() };
        let mut all = Measured::default();
        for examples in (0..objective.epochs()).flat_map(|_| &parts) {
            let Some(measured) = self.update(examples, &mut trained)? else { return Ok(None) };
            all.absorb(measured);
        }
        trained.metrics.extend(all.metrics(objective, self.peers)?);
        if let Some(peaks) = self.learner.memory_peaks() {
            trained.metrics.insert("memory/peak_bytes".into(), peaks.held as f64);
            trained.metrics.insert("memory/peak_in_use_bytes".into(), peaks.in_use as f64);
        }
        if phase.train.compute_post_kl {
            let was_sampled = |example: &Example| !example.trajectory.logprobs.is_empty();
            let sampled = Vec::from_iter(all_examples(&share.groups).filter(was_sampled));
            let seen = self.passes().survey(&sampled, false)?.concat();
            let log_ratios = seen.iter().map(|token| token.sampler - token.logprob);
            trained.metrics.extend(divergence("kl_pre_post", log_ratios, self.peers)?);
        }
        Ok(Some(trained))
    }

    fn passes(&mut self) -> Passes<'_> {
        Passes { learner: self.learner, peers: self.peers, settings: &self.phase.train }
    }

    fn update(
        &mut self,
        examples: &[Example],
        trained: &mut Trained,
    ) -> Result<Option<Measured>, Error> {
        let Phase { train, optimizer, .. } = self.phase;
        let objective = self.phase.objective();
        let in_a_step = u64::from(train.substeps.get()) * u64::from(objective.epochs());
        let rate = optimizer.rate(self.learner.updates(), self.steps.saturating_mul(in_a_step));
        let stop = std::mem::take(&mut self.stop);
        let Some(measured) = self.passes().accumulate(objective, examples, &stop)? else {
            return Ok(None);
        };
        trained.metrics.insert("train/learning_rate".into(), rate);
        match apply(self.learner, self.peers, &measured, rate)? {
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

/// Applies the pending gradient and returns its norm, unless there is none or anything is not finite.
fn apply(
    learner: &mut dyn Learner,
    peers: &mut Peers,
    measured: &Measured,
    rate: f64,
) -> Result<Option<f64>, Error> {
    if measured.loss().is_finite() {
        return learner.update(rate, peers);
    }
    learner.forget_gradient();
    Ok(None)
}
