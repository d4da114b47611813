//! PPO with a value head and GAE, and the `[ppo]` section of a recipe.

use std::num::NonZeroU32;

use rollcage_kernels::Derivatives;
use rollcage_proto::ValidGroup;
use rollcage_telemetry::Metrics;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::share::Spread;
use super::{
    Example, Objective, Prepared, Share, Survey, Term, Token, Totals, all_examples, bounded,
    clipped_loss, split, total, weigh_tokens,
};
use crate::Error;
use crate::rules::{first_broken, is_non_negative};

/// The most that a token from older weights counts for.
const MAX_CORRECTION: f64 = 2.0;
/// The most that the KL's miss of its target counts for, as a share.
const MAX_KL_MISS: f64 = 0.2;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct PpoSettings {
    /// Passes over each batch.
    epochs: NonZeroU32,
    /// GAE's discount.
    gamma: f64,
    /// GAE's trace decay.
    lambda: f64,
    /// Give the batch's advantages a mean of 0 and a variance of 1.
    whiten: bool,
    /// The ratio is clipped below at `1 - eps_low`.
    eps_low: f64,
    /// The ratio is clipped above at `1 + eps_high`.
    eps_high: f64,
    /// The value loss is half the larger squared error, of the value and of the value held this
    /// near its old one.
    value_clip: f64,
    /// The weight of the value loss.
    value_coef: f64,
    /// The value head's rate, as a multiple of the adapter's.
    pub(crate) value_rate_multiple: f64,
    /// A bonus on the mean entropy of the trained tokens.
    pub(crate) entropy_coef: f64,
    /// Each token pays this much for its log-probability above the reference's.
    pub(crate) beta: f64,
    /// Adapt `beta` towards this divergence for a whole reply.
    kl_target: Option<f64>,
    /// `beta` changes by at most a fifth over this many replies.
    kl_horizon: NonZeroU32,
}

impl Default for PpoSettings {
    fn default() -> Self {
        Self {
            epochs: NonZeroU32::MIN,
            gamma: 1.0,
            lambda: 1.0,
            whiten: true,
            eps_low: 0.2,
            eps_high: 0.2,
            value_clip: 0.5,
            value_coef: 1.0,
            value_rate_multiple: 10.0,
            entropy_coef: 0.0,
            beta: 0.0,
            kl_target: None,
            kl_horizon: const { NonZeroU32::new(10_000).unwrap() },
        }
    }
}

/// A token's constants, from the weights before the batch's first update.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Aim {
    old: Token,
    pub(crate) advantage: f64,
    pub(crate) target: f64,
}

impl PpoSettings {
    pub fn validate(&self) -> Result<(), String> {
        let is_share = |value| (0.0..=1.0).contains(&value);
        let has_target = |target: f64| target.is_finite() && target > 0.0 && self.beta > 0.0;
        first_broken(
            "ppo",
            &[
                ("gamma", is_share(self.gamma), "be from 0 to 1"),
                ("lambda", is_share(self.lambda), "be from 0 to 1"),
                ("eps_low", is_share(self.eps_low), "be from 0 to 1"),
                ("eps_high", is_non_negative(self.eps_high), "be 0 or more"),
                ("value_clip", self.value_clip > 0.0, "be above 0, or inf for no clipping"),
                ("value_coef", is_non_negative(self.value_coef), "be 0 or more"),
                ("value_rate_multiple", is_non_negative(self.value_rate_multiple), "be 0 or more"),
                ("entropy_coef", self.entropy_coef.is_finite(), "be a finite number"),
                ("beta", is_non_negative(self.beta), "be 0 or more"),
                (
                    "kl_target",
                    self.kl_target.is_none_or(has_target),
                    "be above 0, as ppo.beta must then be",
                ),
            ],
        )
    }

    /// GAE, back from the end of each branch, where the episode's reward is paid. A token that
    /// several follow takes the mean of what they come to.
    fn aims_of(&self, example: &Example, tokens: &[Token], beta: f64) -> Vec<Aim> {
        let Example { trajectory, positions, .. } = example;
        let parents = example.parents();
        // For each token, the sum of what its successors come to, and their number.
        let mut futures = vec![(0.0, 0.0); tokens.len()];
        let mut aims = Vec::with_capacity(tokens.len());
        for (index, &old) in tokens.iter().enumerate().rev() {
            let given = trajectory.advantages.get(positions[index]).copied().map(f64::from);
            let whole = given.filter(|_| trajectory.advantages_are_whole);
            let added = given.filter(|_| whole.is_none()).unwrap_or_default();
            let future = match futures[index] {
                (_, 0.0) => trajectory.reward().unwrap_or_default(),
                (sum, successors) => self.gamma * sum / successors,
            };
            let advantage = added - beta * (old.logprob - old.reference) + future - old.value;
            if let Some(parent) = parents[index] {
                let (sum, successors) = &mut futures[parent];
                *sum += old.value + self.lambda * advantage;
                *successors += 1.0;
            }
            let target = advantage + old.value;
            aims.push(Aim { old, advantage: whole.unwrap_or(advantage), target });
        }
        aims.reverse();
        aims
    }

    /// Gives each token its advantage and its value's target. `seen` has each example's tokens.
    pub(crate) fn aim(
        &self,
        examples: &mut [Example],
        seen: &[Vec<Token>],
        beta: f64,
        totals: &mut dyn Totals,
    ) -> Result<(), Error> {
        for (example, tokens) in examples.iter_mut().zip(seen) {
            example.aims = self.aims_of(example, tokens, beta);
        }
        let all = Vec::from_iter(examples.iter().flat_map(|e| &e.aims).map(|aim| aim.advantage));
        let Spread { count, mean, variance } = Spread::of(&all, totals)?;
        if self.whiten && count > 1.0 {
            for aim in examples.iter_mut().flat_map(|example| &mut example.aims) {
                aim.advantage = (aim.advantage - mean) / (variance + 1e-8).sqrt();
            }
        }
        Ok(())
    }

    /// `beta` after a batch of `replies` whose mean divergence was `kl`.
    fn adapted(&self, beta: f64, kl: f64, replies: usize) -> Option<f64> {
        let miss = (kl / self.kl_target? - 1.0).clamp(-MAX_KL_MISS, MAX_KL_MISS);
        let pace = (replies as f64 / f64::from(self.kl_horizon.get())).min(1.0);
        Some(beta * (1.0 + miss * pace)).filter(|beta| beta.is_finite())
    }

    /// The loss and its derivative by the value.
    fn value_loss(&self, value: f64, Aim { old, target, .. }: Aim) -> (f64, f64) {
        let held = value.max(old.value - self.value_clip).min(old.value + self.value_clip);
        let (error, held_error) = (value - target, held - target);
        match error.abs() >= held_error.abs() || error.is_nan() {
            true => (0.5 * error * error, error),
            false => (0.5 * held_error * held_error, 0.0),
        }
    }
}

fn scored(groups: &[ValidGroup]) -> impl Iterator<Item = Example<'_>> {
    all_examples(groups).filter(|example| example.trajectory.score.is_some())
}

/// The number that each of the share's examples has among the whole batch's, and how many those are.
fn number_examples(share: &Share, totals: &mut dyn Totals) -> Result<(Vec<usize>, usize), Error> {
    let mut counts = vec![0.0; share.batch_groups];
    for (group, &place) in share.groups.chunks(1).zip(&share.places) {
        counts[place] = scored(group).count() as f64;
    }
    totals.add_up(&mut counts)?;
    let mut numbers = Vec::new();
    let mut next = 0;
    for (place, count) in counts.into_iter().enumerate() {
        let start = next;
        next += count as usize;
        if share.places.binary_search(&place).is_ok() {
            numbers.extend(start..next);
        }
    }
    Ok((numbers, next))
}

impl PpoSettings {
    pub(crate) fn has_penalty(&self) -> bool {
        self.beta > 0.0 || self.kl_target.is_some()
    }
}

impl Objective for PpoSettings {
    /// Every token's aim comes from the weights before the first update.
    fn prepare<'a>(
        &self,
        share: &'a Share,
        parts: usize,
        adapted_beta: Option<f64>,
        batch: &mut dyn Survey,
    ) -> Result<Prepared<'a>, Error> {
        let beta = self.kl_target.and(adapted_beta).unwrap_or(self.beta);
        let mut examples = self.examples(&share.groups, batch)?;
        let seen = batch.survey(&examples, beta > 0.0)?;
        self.aim(&mut examples, &seen, beta, batch)?;

        let sum = |value: fn(&Token) -> f64| seen.iter().flatten().map(value).sum::<f64>();
        let own = [sum(|token| token.value), sum(|_| 1.0), sum(|it| it.logprob - it.reference)];
        let [values, tokens, divergence] = total(batch, own)?;
        let (numbers, replies) = number_examples(share, batch)?;
        let metrics = Metrics::from([("train/value".into(), values / tokens)]);
        let mut prepared = Prepared { metrics, ..Default::default() };
        if beta > 0.0 {
            let kl = divergence / replies as f64;
            prepared.metrics.insert("train/reply_kl".into(), kl);
            prepared.metrics.insert("train/beta".into(), beta);
            prepared.beta = self.adapted(beta, kl, replies);
        }
        for range in split(replies, parts) {
            let own = numbers.iter().filter(|number| range.contains(number)).count();
            let mut part = Vec::from_iter(examples.drain(..own));
            weigh_tokens(&mut part, self.entropy_coef, batch)?;
            prepared.parts.push(part);
        }
        Ok(prepared)
    }

    fn epochs(&self) -> u32 {
        self.epochs.get()
    }

    fn needs_value_head(&self) -> bool {
        true
    }

    fn examples<'a>(
        &self,
        groups: &'a [ValidGroup],
        _: &mut dyn Totals,
    ) -> Result<Vec<Example<'a>>, Error> {
        Ok(scored(groups).collect())
    }

    fn derivatives(&self) -> Derivatives {
        if self.entropy_coef == 0.0 { Derivatives::Logprob } else { Derivatives::LogprobAndEntropy }
    }

    /// The penalty is in the rewards.
    fn needs_reference(&self) -> bool {
        false
    }

    fn terms(&self, example: &Example, tokens: &[Token]) -> Vec<Term> {
        let term = |(token, &aim): (&Token, &Aim)| {
            let ratio = bounded(token.logprob - aim.old.logprob).exp();
            let (policy, slope, clipped) =
                clipped_loss(aim.advantage, ratio, [self.eps_low, self.eps_high], f64::INFINITY);
            let correction = bounded(aim.old.logprob - aim.old.sampler).exp().min(MAX_CORRECTION);
            let (value_loss, value_slope) = self.value_loss(token.value, aim);
            Term {
                loss: example.weight * (correction * policy + self.value_coef * value_loss)
                    - example.entropy_weight * token.entropy,
                by_logprob: example.weight * correction * slope,
                by_entropy: -example.entropy_weight,
                by_value: example.weight * self.value_coef * value_slope,
                value_loss,
                clipped,
                margin: None,
            }
        };
        tokens.iter().zip(&example.aims).map(term).collect()
    }
}

#[cfg(test)]
mod tests {
    use rollcage_proto::GroupLimits;
    use rollcage_proto::v1::{ScoredDataGroup, Trajectory, Turn};

    use super::*;
    use crate::objective::Alone;

    fn group_of(trajectory: Trajectory) -> ValidGroup {
        let group = ScoredDataGroup {
            prompt: vec![1],
            trajectories: vec![trajectory],
            temperature: 1.0,
            ..Default::default()
        };
        ValidGroup::new(group, GroupLimits { vocab_size: 2, context_length: 9 }).unwrap()
    }

    #[test]
    fn advantages_walk_back_over_the_trained_tokens_alone() {
        let trajectory = Trajectory {
            tokens: vec![1; 5],
            mask: vec![true, false, true, true, false],
            score: Some(1.0),
            ..Default::default()
        };
        let groups = [group_of(trajectory)];
        let ppo = PpoSettings { lambda: 0.5, whiten: false, ..Default::default() };
        let mut examples = ppo.examples(&groups, &mut Alone).unwrap();
        ppo.aim(
            &mut examples,
            &[[0.5, 0.2, 0.4].map(|value| Token { value, ..Default::default() }).into()],
            0.0,
            &mut Alone,
        )
        .unwrap();
        let aims = examples[0]
            .aims
            .iter()
            .map(|aim| [aim.advantage, aim.target].map(|x| (x * 1e6).round() / 1e6));
        assert_eq!(Vec::from_iter(aims), [[-0.05, 0.45], [0.5, 0.7], [0.6, 1.0]]);
    }

    #[test]
    fn each_branch_ends_in_the_reward_and_a_fork_takes_their_mean() {
        // The last two tokens each follow the first.
        let turns = [(0, None), (2, Some(1))];
        let turns =
            turns.map(|(start, branches_at)| Turn { start, branches_at, weights_step: None });
        let trajectory = Trajectory {
            tokens: vec![1; 3],
            turns: turns.into(),
            score: Some(1.0),
            ..Default::default()
        };
        let groups = [group_of(trajectory)];
        let ppo = PpoSettings { lambda: 0.5, ..Default::default() };
        let tokens = [0.5, 0.25, 0.75].map(|value| Token { value, ..Default::default() });
        let aims = ppo.aims_of(&scored(&groups).next().unwrap(), &tokens, 0.0);
        assert_eq!(Vec::from_iter(aims.iter().map(|aim| aim.advantage)), [0.25, 0.75, 0.25]);
    }

    #[test]
    fn beta_moves_towards_the_target_by_a_bounded_share() {
        let ppo = PpoSettings { kl_target: Some(6.0), ..Default::default() };
        assert_eq!(
            [60.0, 6.0, 0.0].map(|kl| ppo.adapted(1.0, kl, 5000)),
            [1.1, 1.0, 0.9].map(Some)
        );
        assert_eq!(PpoSettings::default().adapted(1.0, 60.0, 5000), None);
    }
}
