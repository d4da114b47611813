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
use crate::objective::{Example, Objective, Sft, Token, weigh_tokens};
use crate::ranks::Followers;
use crate::{Error, ObjectiveKind, Phase};

/// What came of a batch.
#[derive(Default)]
pub(crate) struct Trained {
    pub(crate) updates: u64,
    /// Updates that were skipped because something was not finite.
    pub(crate) not_finite: u64,
    pub(crate) metrics: Metrics,
    /// PPO's `beta` for the next batch, if it adapts.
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

/// `0..len` in up to `parts` nearly equal parts.
fn split(len: usize, parts: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
    let parts = parts.min(len);
    (0..parts).map(move |part| part * len / parts..(part + 1) * len / parts)
}

impl Updater<'_> {
    /// `None` if it was stopped, with nothing changed. `beta` is the last batch's.
    pub(crate) fn train(
        mut self,
        groups: &[ValidGroup],
        beta: Option<f64>,
    ) -> Result<Option<Trained>, Error> {
        let (phase, mut trained, mut all) = (self.phase, Trained::default(), Measured::default());
        let substeps = phase.train.substeps.get() as usize;
        if phase.objective() == ObjectiveKind::Ppo {
            let mut examples = self.aimed(groups, beta, &mut trained)?;
            for range in (0..phase.ppo.epochs.get())
                .flat_map(|_| split(examples.len(), substeps))
                .collect::<Vec<_>>()
            {
                weigh_tokens(&mut examples[range.clone()], phase.ppo.entropy_coef);
                let Some(measured) = self.update(&phase.ppo, &examples[range], &mut trained)?
                else {
                    return Ok(None);
                };
                all.absorb(measured);
            }
            trained.metrics.insert("train/value_loss".into(), all.mean(|_, term| term.value_loss));
        } else {
            let objective: &dyn Objective =
                if phase.objective() == ObjectiveKind::Sft { &Sft } else { &phase.grpo };
            for range in split(groups.len(), substeps) {
                let examples = objective.examples(&groups[range]);
                let Some(measured) = self.update(objective, &examples, &mut trained)? else {
                    return Ok(None);
                };
                all.absorb(measured);
            }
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

    /// PPO's examples, with what the weights before any update make of them.
    fn aimed<'g>(
        &mut self,
        groups: &'g [ValidGroup],
        beta: Option<f64>,
        trained: &mut Trained,
    ) -> Result<Vec<Example<'g>>, Error> {
        let ppo = &self.phase.ppo;
        let (mut examples, beta) =
            (ppo.examples(groups), beta.filter(|_| ppo.kl_target.is_some()).unwrap_or(ppo.beta));
        let seen = survey(self.learner, self.followers, &examples, &self.phase.train, beta > 0.0)?;
        ppo.aim(&mut examples, &seen, beta);

        let sum = |value: fn(&Token) -> f64| seen.iter().flatten().map(value).sum::<f64>();
        trained.metrics.insert("train/value".into(), sum(|token| token.value) / sum(|_| 1.0));
        if beta > 0.0 {
            let kl = sum(|token| token.logprob - token.reference) / examples.len() as f64;
            trained.metrics.extend([("train/reply_kl".into(), kl), ("train/beta".into(), beta)]);
            trained.beta = ppo.adapted(beta, kl, examples.len());
        }
        Ok(examples)
    }

    fn update(
        &mut self,
        objective: &dyn Objective,
        examples: &[Example],
        trained: &mut Trained,
    ) -> Result<Option<Measured>, Error> {
        let Phase { train, optimizer, ppo, .. } = self.phase;
        let epochs =
            if self.phase.objective() == ObjectiveKind::Ppo { ppo.epochs.get() } else { 1 };
        let total = self.steps.saturating_mul(u64::from(train.substeps.get()) * u64::from(epochs));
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
