//! Objectives: functions from log-probabilities, entropies and values to their gradients.
//!
//! An objective sees whole groups, but only those of its rank's [`Share`]. It learns what it needs of
//! the rest of the batch, such as its divisors, as [`Totals`] before any gradient is taken.

mod advantage;
mod dpo;
mod grpo;
mod ppo;
mod settings;
mod sft;
mod share;

use rollcage_kernels::Derivatives;
use rollcage_proto::ValidGroup;
use rollcage_proto::v1::Trajectory;
use rollcage_telemetry::Metrics;

pub use dpo::DpoSettings;
pub use ppo::PpoSettings;
pub use settings::GrpoSettings;
pub(crate) use sft::Sft;
pub(crate) use share::{Alone, Share, Totals, split, total};

use crate::Error;

/// An episode with all that depends on the rest of its batch already worked out. Micro-batches
/// therefore only add gradients, and any split gives the same sum.
pub(crate) struct Example<'a> {
    pub(crate) group: &'a ValidGroup,
    pub(crate) trajectory: &'a Trajectory,
    /// The positions that carry loss, in order; never empty.
    pub(crate) positions: Vec<usize>,
    pub(crate) advantage: f64,
    /// Of each token's loss.
    pub(crate) weight: f64,
    /// Of each token's entropy, which is subtracted.
    pub(crate) entropy_weight: f64,
    /// For each position, under PPO.
    pub(crate) aims: Vec<ppo::Aim>,
    /// Under DPO. The two examples of a pair share their loss, and so a micro-batch.
    pub(crate) pair: Option<usize>,
}

impl<'a> Example<'a> {
    /// With no advantage or weight yet. Its positions may be empty.
    fn new(group: &'a ValidGroup, trajectory: &'a Trajectory) -> Self {
        let positions =
            (0..trajectory.tokens.len()).filter(|&at| trajectory.is_trained(at)).collect();
        Self {
            group,
            trajectory,
            positions,
            advantage: 0.0,
            weight: 0.0,
            entropy_weight: 0.0,
            aims: Vec::new(),
            pair: None,
        }
    }

    /// For each of its trained tokens, the index of the last one on the way to it.
    fn parents(&self) -> Vec<Option<usize>> {
        let index_of = |position: usize| self.positions.partition_point(|&it| it < position);
        let mut parents = Vec::with_capacity(self.positions.len());
        for branch in self.trajectory.branches() {
            let earlier =
                branch.before.iter().map(|range| index_of(range.start)..index_of(range.end));
            let mut last = earlier.flatten().last();
            for index in index_of(branch.own.start)..index_of(branch.own.end) {
                parents.push(last.replace(index));
            }
        }
        parents
    }

    /// The most tokens that go through the model for it, its prompt's included.
    pub(crate) fn len(&self) -> usize {
        self.group.prompt.len() + self.positions.last().copied().unwrap_or_default()
    }
}

/// Every episode with a token to train on.
pub(crate) fn all_examples(groups: &[ValidGroup]) -> impl Iterator<Item = Example<'_>> {
    let examples = groups
        .iter()
        .flat_map(|group| group.trajectories.iter().map(move |t| Example::new(group, t)));
    examples.filter(|example| !example.positions.is_empty())
}

/// Makes all tokens weigh the same, and 1 together.
pub(crate) fn weigh_tokens(
    examples: &mut [Example],
    entropy_coef: f64,
    totals: &mut dyn Totals,
) -> Result<(), Error> {
    let own: usize = examples.iter().map(|example| example.positions.len()).sum();
    let [tokens] = total(totals, [own as f64])?;
    for example in examples {
        example.weight = 1.0 / tokens;
        example.entropy_weight = entropy_coef / tokens;
    }
    Ok(())
}

/// PPO's loss at `ratio`, its derivative by the ratio's logarithm, and whether it is clipped.
fn clipped_loss(
    advantage: f64,
    ratio: f64,
    [eps_low, eps_high]: [f64; 2],
    cap: f64,
) -> (f64, f64, bool) {
    let (low, high) = if advantage > 0.0 { (0.0, 1.0 + eps_high) } else { (1.0 - eps_low, cap) };
    let (loss, clipped) = (-advantage * ratio.clamp(low, high), ratio < low || ratio > high);
    (loss, if clipped { 0.0 } else { loss }, clipped && advantage != 0.0)
}

/// What is known about one trained token.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Token {
    pub(crate) logprob: f64,
    pub(crate) entropy: f64,
    /// 0 without a value head.
    pub(crate) value: f64,
    pub(crate) sampler: f64,
    /// Equals `logprob` unless the objective needs a reference.
    pub(crate) reference: f64,
}

/// One token's part in the loss.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Term {
    pub(crate) loss: f64,
    pub(crate) by_logprob: f64,
    pub(crate) by_entropy: f64,
    pub(crate) by_value: f64,
    /// The value head's part of `loss`, before its coefficient.
    pub(crate) value_loss: f64,
    pub(crate) clipped: bool,
    /// On one token of each of DPO's pairs.
    pub(crate) margin: Option<f64>,
}

/// Lets an objective see all of a group's outputs before it sets any of their terms.
pub(crate) trait Survey: Totals {
    /// Each example's tokens under the current weights, with no gradient. All ranks call it together.
    fn survey(
        &mut self,
        examples: &[Example],
        has_reference: bool,
    ) -> Result<Vec<Vec<Token>>, Error>;
}

/// A share of a batch, ready to be trained on.
#[derive(Default)]
pub(crate) struct Prepared<'a> {
    /// The examples of each update.
    pub(crate) parts: Vec<Vec<Example<'a>>>,
    pub(crate) metrics: Metrics,
    /// The weight of the KL penalty for the next batch, if it adapts.
    pub(crate) beta: Option<f64>,
}

pub(crate) trait Objective: Sync {
    /// Divides a batch among up to `parts` updates. `beta` is what the last batch left.
    fn prepare<'a>(
        &self,
        share: &'a Share,
        parts: usize,
        _beta: Option<f64>,
        batch: &mut dyn Survey,
    ) -> Result<Prepared<'a>, Error> {
        let parts = split(share.batch_groups, parts);
        let parts = parts.map(|places| self.examples(share.within(places), batch));
        Ok(Prepared { parts: parts.collect::<Result<_, _>>()?, ..Default::default() })
    }

    /// How often it goes through a batch's parts.
    fn epochs(&self) -> u32 {
        1
    }

    fn needs_value_head(&self) -> bool {
        false
    }

    /// The episodes that can move the weights.
    fn examples<'a>(
        &self,
        groups: &'a [ValidGroup],
        totals: &mut dyn Totals,
    ) -> Result<Vec<Example<'a>>, Error>;
    fn derivatives(&self) -> Derivatives;
    fn needs_reference(&self) -> bool;
    /// One term for each of the example's tokens.
    fn terms(&self, example: &Example, tokens: &[Token]) -> Vec<Term>;

    /// The same for all the examples of a micro-batch.
    fn joint_terms(&self, seen: &[(&Example, &[Token])]) -> Vec<Vec<Term>> {
        seen.iter().map(|(example, tokens)| self.terms(example, tokens)).collect()
    }
}

/// `exp(d) - d - 1`, which estimates a KL divergence from a log-ratio and is never negative.
pub(crate) fn k3(log_ratio: f64) -> f64 {
    let d = bounded(log_ratio);
    d.exp_m1() - d
}

/// Keeps exponentials from overflowing.
fn bounded(log_ratio: f64) -> f64 {
    log_ratio.clamp(-20.0, 20.0)
}
