//! GRPO and its variants, with each derivative written out.

use rollcage_kernels::Derivatives;
use rollcage_proto::v1::Trajectory;
use rollcage_proto::{Branch, ValidGroup};

use super::advantage::advantages;
use super::settings::{Advantage, Aggregation, Anchor, Correction, Loss};
use super::{
    Example, GrpoSettings, Objective, Term, Token, Totals, bounded, clipped_loss, k3, total,
};
use crate::Error;

impl GrpoSettings {
    fn reward(&self, group: &ValidGroup, trajectory: &Trajectory) -> Option<f64> {
        let buffer = f64::from(self.overlong_buffer);
        let longest = trajectory.branches().iter().map(Branch::depth).max().unwrap_or(0);
        let excess = longest as f64 - (f64::from(group.max_new_tokens) - buffer);
        let overlong = buffer > 0.0 && group.max_new_tokens > 0 && excess > 0.0;
        let penalty = if overlong { self.overlong_factor() * excess / buffer } else { 0.0 };
        trajectory.reward().map(|reward| reward - penalty)
    }

    /// The policy loss at `ratio`, its derivative by the ratio's logarithm, and whether it is clipped.
    fn policy(&self, advantage: f64, ratio: f64, logprob: f64) -> (f64, f64, bool) {
        match self.loss {
            Loss::Cispo => {
                let slope = -advantage * ratio.min(self.cap());
                (slope * logprob, slope, ratio > self.cap())
            }
            Loss::ImportanceSampling => (-advantage * ratio, -advantage * ratio, false),
            Loss::Clip | Loss::Gspo => clipped_loss(advantage, ratio, self.epsilons(), self.cap()),
        }
    }

    fn correction_weight(&self, token_gap: f64, sequence_gap: f64) -> f64 {
        let (gap, masks) = match self.correction() {
            Correction::None => return 1.0,
            Correction::TokenTruncate => (token_gap, false),
            Correction::TokenMask => (token_gap, true),
            Correction::SequenceTruncate => (sequence_gap, false),
            Correction::SequenceMask => (sequence_gap, true),
        };
        let (weight, [low, high]) = (bounded(gap).exp(), self.correction_range());
        if masks && !(low..=high).contains(&weight) { 0.0 } else { weight.clamp(low, high) }
    }

    /// The KL penalty and its derivative. Times the ratio, the gradient is that of KL(policy‖reference).
    fn kl(&self, token: &Token, log_ratio: f64) -> (f64, f64) {
        let d = token.reference - token.logprob;
        let (value, slope) = (k3(d), -d.exp_m1());
        let slope = if d == bounded(d) { slope } else { 0.0 };
        if !self.kl_times_ratio() {
            return (value, slope);
        }
        let ratio = bounded(log_ratio).exp();
        (ratio * value, ratio * (slope + if log_ratio == bounded(log_ratio) { value } else { 0.0 }))
    }
}

impl Objective for GrpoSettings {
    fn examples<'a>(
        &self,
        groups: &'a [ValidGroup],
        totals: &mut dyn Totals,
    ) -> Result<Vec<Example<'a>>, Error> {
        let rewards_of =
            |group: &ValidGroup| group.trajectories.iter().map(|t| self.reward(group, t)).collect();
        let rewards = Vec::from_iter(groups.iter().map(rewards_of));
        let scaled = advantages(self.advantage, &rewards, totals)?;
        let centred = advantages(Advantage::Mean, &rewards, totals)?;
        let mut examples = Vec::new();
        for (group, (scaled, centred)) in groups.iter().zip(scaled.into_iter().zip(centred)) {
            let is_added = |t: &Trajectory| !t.advantages.is_empty() && !t.advantages_are_whole;
            let is_taught = group.trajectories.iter().any(is_added);
            for (trajectory, advantage) in
                group.trajectories.iter().zip(if is_taught { centred } else { scaled })
            {
                let advantage = if trajectory.advantages_are_whole { 0.0 } else { advantage };
                let mut example = Example { advantage, ..Example::new(group, trajectory) };
                if self.mask_truncated && trajectory.is_truncated() {
                    example.positions.clear();
                }
                examples.push(example);
            }
        }
        let tokens: usize = examples.iter().map(|example| example.positions.len()).sum();
        let [sequences, tokens] = total(totals, [examples.len() as f64, tokens as f64])?;
        let regularised = self.beta != 0.0 || self.entropy_coef != 0.0;
        examples.retain(|example| {
            let has_advantage =
                example.advantage != 0.0 || !example.trajectory.advantages.is_empty();
            !example.positions.is_empty() && (regularised || has_advantage)
        });
        for example in &mut examples {
            let own = example.positions.len() as f64;
            let divisor = match self.aggregation() {
                Aggregation::Token => tokens,
                Aggregation::Sequence => sequences * own,
                Aggregation::Constant => sequences * own.max(example.group.max_new_tokens.into()),
            };
            example.weight = 1.0 / divisor;
            example.entropy_weight = self.entropy_coef / tokens;
        }
        Ok(examples)
    }

    fn derivatives(&self) -> Derivatives {
        if self.entropy_coef == 0.0 { Derivatives::Logprob } else { Derivatives::LogprobAndEntropy }
    }

    fn needs_reference(&self) -> bool {
        self.beta != 0.0
    }

    fn terms(&self, example: &Example, tokens: &[Token]) -> Vec<Term> {
        let count = tokens.len() as f64;
        let gap = |token: &Token| token.logprob - token.sampler;
        // With one update a batch, the trainer's anchor is the log-probability itself.
        let anchored = |gap: f64| if self.anchor() == Anchor::Sampler { gap } else { 0.0 };
        let sequence_gap: f64 = tokens.iter().map(gap).sum();
        let correction = |token: &Token| self.correction_weight(gap(token), sequence_gap);
        let mean_correction = tokens.iter().map(correction).sum::<f64>() / count;

        let term = |(token, &at): (&Token, &usize)| {
            let taught = example.trajectory.advantages.get(at).copied().unwrap_or_default();
            // In GSPO a token moves every token's loss, through their one ratio.
            let (log_ratio, reach) = match self.loss {
                Loss::Gspo => (anchored(sequence_gap / count), mean_correction),
                _ => (anchored(gap(token)), correction(token)),
            };
            let (policy, slope, clipped) = self.policy(
                example.advantage + f64::from(taught),
                bounded(log_ratio).exp(),
                token.logprob,
            );
            let (kl, kl_slope) = self.kl(token, anchored(gap(token)));
            Term {
                loss: example.weight * (correction(token) * policy + self.beta * kl)
                    - example.entropy_weight * token.entropy,
                by_logprob: example.weight * (reach * slope + self.beta * kl_slope),
                by_entropy: -example.entropy_weight,
                clipped,
                ..Default::default()
            }
        };
        tokens.iter().zip(&example.positions).map(term).collect()
    }
}

#[cfg(test)]
mod tests {
    use rollcage_proto::GroupLimits;
    use rollcage_proto::v1::{ScoredDataGroup, Turn};
    use serde_json::json;

    use super::*;
    use crate::objective::Alone;

    fn group(lengths_and_scores: &[(usize, f32)]) -> [ValidGroup; 1] {
        let trajectory = |&(len, score): &(usize, f32)| Trajectory {
            tokens: vec![1; len],
            logprobs: vec![-1.0; len],
            score: Some(score),
            ..Default::default()
        };
        let trajectories = lengths_and_scores.iter().map(trajectory).collect();
        let group = ScoredDataGroup {
            prompt: vec![1],
            trajectories,
            temperature: 1.0,
            max_new_tokens: 10,
            allowed: vec![],
        };
        [ValidGroup::new(group, GroupLimits { vocab_size: 2, context_length: 99 }).unwrap()]
    }

    fn settings(json: serde_json::Value) -> GrpoSettings {
        serde_json::from_value(json).unwrap()
    }

    #[test]
    fn a_small_difference_between_large_rewards_is_an_advantage() {
        let mut large = group(&[(1, 1e8), (1, 1e8)])[0].clone().into_inner();
        large.trajectories[1].set_reward(Some(1e8 + 1.0));
        let limits = GroupLimits { vocab_size: 2, context_length: 99 };
        let advantages = |groups: &[ValidGroup]| {
            Vec::from_iter(
                settings(json!({}))
                    .examples(groups, &mut Alone)
                    .unwrap()
                    .into_iter()
                    .map(|e| e.advantage),
            )
        };
        assert_eq!(
            advantages(&[ValidGroup::new(large, limits).unwrap()]),
            advantages(&group(&[(1, 0.0), (1, 1.0)]))
        );
    }

    #[test]
    fn an_enormous_ratio_stays_finite_under_every_loss() {
        let groups = group(&[(1, 0.0), (1, 1.0)]);
        for loss in ["clip", "gspo", "cispo", "importance_sampling"] {
            let grpo = settings(json!({"loss": loss, "anchor": "sampler", "beta": 0.1}));
            for example in grpo.examples(&groups, &mut Alone).unwrap() {
                let token = Token {
                    logprob: -1.0,
                    entropy: 1.0,
                    sampler: -101.0,
                    reference: -900.0,
                    value: 0.0,
                };
                let term = grpo.terms(&example, &[token])[0];
                assert!((term.loss as f32).is_finite() && (term.by_logprob as f32).is_finite());
            }
        }
    }

    #[test]
    fn a_teachers_advantages_are_added_to_centred_rewards_as_they_are() {
        let mut taught = group(&[(2, 0.0), (2, 4.0)])[0].clone().into_inner();
        taught
            .trajectories
            .iter_mut()
            .for_each(|trajectory| trajectory.advantages = vec![-0.5, 1.0]);
        let groups =
            [ValidGroup::new(taught, GroupLimits { vocab_size: 2, context_length: 99 }).unwrap()];
        let grpo = settings(json!({"loss": "importance_sampling"}));
        let token = Token { logprob: 4f64.ln(), reference: 4f64.ln(), ..Default::default() };
        let terms = grpo
            .examples(&groups, &mut Alone)
            .unwrap()
            .into_iter()
            .flat_map(|example| grpo.terms(&example, &[token; 2]));
        // The ratio of 4 is not clipped, and four tokens share the loss.
        assert_eq!(
            Vec::from_iter(terms.map(|term| term.by_logprob as f32)),
            [2.5, 1.0, -1.5, -3.0]
        );
    }

    #[test]
    fn the_overlong_penalty_grows_through_its_buffer() {
        let grpo =
            settings(json!({"advantage": "mean", "overlong_buffer": 4, "overlong_factor": 2.0}));
        let [group] = group(&[(6, 1.0), (7, 1.0), (10, 1.0)]);
        let rewards: Vec<_> =
            group.trajectories.iter().flat_map(|t| grpo.reward(&group, t)).collect();
        assert_eq!(rewards, [1.0, 0.5, -1.0]);

        let fork = Turn { start: 5, branches_at: Some(2), weights_step: None };
        let tree =
            Trajectory { turns: vec![Turn::default(), fork], ..group.trajectories[2].clone() };
        assert_eq!(grpo.reward(&group, &tree), Some(0.5), "its longer branch has 7 tokens");
    }

    #[test]
    fn trajectories_with_no_advantage_are_skipped_but_stay_in_the_divisor() {
        let groups = group(&[(2, 0.0), (5, 1.0), (3, 2.0)]);
        let weights: Vec<_> = GrpoSettings::default()
            .examples(&groups, &mut Alone)
            .unwrap()
            .iter()
            .map(|e| e.weight)
            .collect();
        assert_eq!(weights, [0.1, 0.1]);
    }
}
