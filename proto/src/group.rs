//! What makes a group fit to train on.

use std::ops::Deref;

use crate::v1::{FinishReason, ScoredDataGroup, Trajectory, Turn};

/// The most times that an episode may branch.
const MAX_FORKS: usize = 1024;

/// A certain token's log-probability is 0, and rounding may leave it a little above.
const MAX_LOGPROB: f32 = 1e-3;

/// What the model can take.
#[derive(Clone, Copy, Debug)]
pub struct GroupLimits {
    pub vocab_size: u32,
    pub context_length: u32,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{field}` {problem}")]
pub struct InvalidGroup {
    field: String,
    problem: String,
}

/// A group whose lengths agree, whose numbers are finite and whose tokens lie in their own sets.
#[derive(Clone, Debug)]
pub struct ValidGroup(ScoredDataGroup);

impl Deref for ValidGroup {
    type Target = ScoredDataGroup;

    fn deref(&self) -> &ScoredDataGroup {
        &self.0
    }
}

fn require(holds: bool, field: &str, problem: &str) -> Result<(), InvalidGroup> {
    if holds { Ok(()) } else { Err(InvalidGroup { field: field.into(), problem: problem.into() }) }
}

fn check_turns(turns: &[Turn], tokens: usize) -> Result<(), InvalidGroup> {
    let begins_at_zero = turns.first().is_none_or(|first| first.start == 0);
    let are_in_order = turns.is_sorted_by_key(|turn| turn.start);
    let are_inside = turns.last().is_none_or(|last| last.start as usize <= tokens);
    let problem = "must start at 0, and go on in order within `tokens`";
    require(begins_at_zero && are_in_order && are_inside, "turns", problem)?;
    let look_back = turns.iter().all(|turn| turn.branches_at.is_none_or(|at| at <= turn.start));
    require(look_back, "turns", "must not branch at a token that comes after their `start`")?;
    let ends = turns.iter().skip(1).map(|next| next.start).chain([tokens as u32]);
    let are_filled =
        turns.iter().zip(ends).all(|(turn, end)| turn.fork().is_none() || turn.start < end);
    require(are_filled, "turns", "must have a token in each turn that branches")?;
    let forks = turns.iter().filter_map(Turn::fork).count();
    require(forks <= MAX_FORKS, "turns", &format!("may branch at most {MAX_FORKS} times"))
}

impl GroupLimits {
    fn check_ids(self, ids: &[u32], field: &str) -> Result<(), InvalidGroup> {
        match ids.iter().max() {
            Some(&id) if id >= self.vocab_size => require(
                false,
                field,
                &format!("holds id {id}, but the vocabulary has {}", self.vocab_size),
            ),
            _ => Ok(()),
        }
    }

    fn check_set(self, ids: &[u32], field: &str) -> Result<(), InvalidGroup> {
        require(ids.is_sorted_by(|a, b| a < b), field, "must be in rising order")?;
        self.check_ids(ids, field)
    }

    fn check_trajectory(
        self,
        group: &ScoredDataGroup,
        trajectory: &Trajectory,
    ) -> Result<(), InvalidGroup> {
        let Trajectory { tokens, logprobs, mask, kept, score, advantages, .. } = trajectory;
        self.check_ids(tokens, "tokens")?;
        check_turns(&trajectory.turns, tokens.len())?;
        // A whole tree goes through one pass, and the trainer plans for none longer than the context.
        let fits = group.prompt.len() + tokens.len() <= self.context_length as usize;
        require(fits, "tokens", "and the prompt exceed the model's context")?;
        for branch in trajectory.branches() {
            let has_context = !group.prompt.is_empty() || !branch.before.is_empty();
            require(
                has_context || !trajectory.is_trained(branch.own.start),
                "mask",
                "must leave out the first token, since the prompt is empty",
            )?;
        }
        for (field, values) in [("logprobs", logprobs), ("advantages", advantages)] {
            require(values.iter().all(|value| value.is_finite()), field, "must be finite")?;
        }
        for (field, len) in [
            ("logprobs", logprobs.len()),
            ("mask", mask.len()),
            ("kept", kept.len()),
            ("advantages", advantages.len()),
        ] {
            require(
                len == 0 || len == tokens.len(),
                field,
                "must be empty or have one entry for each token",
            )?;
        }
        let are_possible =
            (0..logprobs.len()).all(|at| logprobs[at] <= MAX_LOGPROB || !trajectory.is_trained(at));
        require(are_possible, "logprobs", "must not be above 0 where `mask` is true")?;
        require(score.is_none_or(f32::is_finite), "score", "must be finite, or absent")?;
        require(trajectory.score_remainder.is_finite(), "score_remainder", "must be finite")?;
        kept.iter().try_for_each(|set| self.check_set(&set.ids, "kept"))?;
        let inside = (0..tokens.len()).filter(|&at| trajectory.is_trained(at)).all(|at| {
            let set = trajectory.kept_at(at).unwrap_or(&group.allowed);
            set.is_empty() || set.binary_search(&tokens[at]).is_ok()
        });
        require(inside, "tokens", "holds a token outside the set that it was drawn from")
    }
}

impl ValidGroup {
    pub fn new(group: ScoredDataGroup, limits: GroupLimits) -> Result<Self, InvalidGroup> {
        limits.check_ids(&group.prompt, "prompt")?;
        limits.check_set(&group.allowed, "allowed")?;
        let temperature = group.temperature;
        require(temperature.is_normal() && temperature > 0.0, "temperature", "must be above 0")?;
        require(!group.trajectories.is_empty(), "trajectories", "is empty")?;
        for (index, trajectory) in group.trajectories.iter().enumerate() {
            limits.check_trajectory(&group, trajectory).map_err(
                |InvalidGroup { field, problem }| InvalidGroup {
                    field: format!("trajectories[{index}].{field}"),
                    problem,
                },
            )?;
        }
        Ok(Self(group))
    }

    /// No two scores differ and no token has an advantage, so there is nothing to prefer.
    pub fn is_flat(&self) -> bool {
        if self.trajectories.iter().any(|trajectory| !trajectory.advantages.is_empty()) {
            return false;
        }
        are_equal(self.trajectories.iter().filter_map(Trajectory::reward))
    }

    /// The steps of the weights that sampled its turns. `unstated` stands in where one does not say.
    pub fn weights_steps(&self, unstated: Option<u64>) -> impl Iterator<Item = u64> {
        self.trajectories.iter().flat_map(move |episode| {
            let of_turns = episode.turns.iter().map(move |turn| turn.weights_step.or(unstated));
            of_turns.chain(episode.turns.is_empty().then_some(unstated)).flatten()
        })
    }

    pub fn into_inner(self) -> ScoredDataGroup {
        self.0
    }
}

/// Whether rewards differ by no more than rounding, as 0.1 + 0.2 does from 0.3.
pub(crate) fn are_equal(mut rewards: impl Iterator<Item = f64>) -> bool {
    const ROUNDING: f64 = 16.0 * f64::EPSILON;
    let Some(first) = rewards.next() else { return true };
    rewards.all(|reward| (reward - first).abs() <= ROUNDING * first.abs())
}

impl Trajectory {
    /// The score in full precision.
    pub fn reward(&self) -> Option<f64> {
        self.score.map(|score| f64::from(score) + self.score_remainder)
    }

    pub fn set_reward(&mut self, reward: Option<f64>) {
        self.score = reward.map(|reward| reward as f32);
        self.score_remainder = reward.map_or(0.0, |reward| reward - f64::from(reward as f32));
    }

    /// Whether the policy wrote the token at `position`.
    pub fn is_trained(&self, position: usize) -> bool {
        self.mask.get(position).copied().unwrap_or(true)
    }

    /// What survived the cut at `position`, if there was one.
    pub fn kept_at(&self, position: usize) -> Option<&[u32]> {
        self.kept.get(position).map(|set| &set.ids[..]).filter(|ids| !ids.is_empty())
    }

    pub fn is_truncated(&self) -> bool {
        self.finish_reason() == FinishReason::Length
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::v1::TokenSet;

    const LIMITS: GroupLimits = GroupLimits { vocab_size: 10, context_length: 5 };

    fn group(scores: &[Option<f32>]) -> ScoredDataGroup {
        let trajectory = |&score| Trajectory {
            tokens: vec![3, 4],
            logprobs: vec![-1.0; 2],
            score,
            ..Default::default()
        };
        let trajectories = scores.iter().map(trajectory).collect();
        ScoredDataGroup { prompt: vec![1, 2], trajectories, temperature: 1.0, ..Default::default() }
    }

    fn turn(start: u32, branches_at: Option<u32>) -> Turn {
        Turn { start, branches_at, weights_step: None }
    }

    #[test]
    fn each_fault_is_refused_with_its_field() {
        type Damage = fn(&mut ScoredDataGroup);
        let faults: [(&str, Damage); 20] = [
            ("trajectories[0].mask", |g| g.prompt.clear()),
            ("prompt", |g| g.prompt[0] = 10),
            ("temperature", |g| g.temperature = 0.0),
            ("allowed", |g| g.allowed = vec![4, 3]),
            ("trajectories", |g| g.trajectories.clear()),
            ("trajectories[0].tokens", |g| g.allowed = vec![3]),
            ("trajectories[0].tokens", |g| g.prompt = vec![1; 4]),
            ("trajectories[1].tokens", |g| {
                g.trajectories[1].kept = vec![TokenSet { ids: vec![3] }; 2]
            }),
            ("trajectories[1].logprobs", |g| g.trajectories[1].logprobs.truncate(1)),
            ("trajectories[1].logprobs", |g| g.trajectories[1].logprobs[0] = f32::NAN),
            ("trajectories[1].logprobs", |g| g.trajectories[1].logprobs[0] = 0.5),
            ("trajectories[1].advantages", |g| g.trajectories[1].advantages = vec![0.0]),
            ("trajectories[1].advantages", |g| g.trajectories[1].advantages = vec![f32::NAN; 2]),
            ("trajectories[1].mask", |g| g.trajectories[1].mask = vec![true]),
            ("trajectories[1].turns", |g| g.trajectories[1].turns = vec![turn(1, None)]),
            ("trajectories[1].turns", |g| g.trajectories[1].turns = vec![turn(0, Some(1))]),
            ("trajectories[1].turns", |g| {
                g.trajectories[1].turns = vec![turn(0, None), turn(3, None)]
            }),
            ("trajectories[0].mask", |g| {
                g.prompt.clear();
                g.trajectories[0].mask = vec![false, true];
                g.trajectories[0].turns = vec![turn(0, None), turn(1, Some(0))];
            }),
            ("trajectories[1].turns", |g| {
                g.trajectories[1].turns = vec![turn(0, None), turn(1, Some(0)), turn(1, Some(1))]
            }),
            ("trajectories[1].score", |g| g.trajectories[1].score = Some(f32::INFINITY)),
        ];
        for (field, damage) in faults {
            let mut group = group(&[Some(0.0), Some(1.0)]);
            damage(&mut group);
            assert_eq!(ValidGroup::new(group, LIMITS).unwrap_err().field, field);
        }
    }

    #[test]
    fn flatness_is_judged_on_the_scores_that_exist() {
        let is_flat = |scores| ValidGroup::new(group(scores), LIMITS).unwrap().is_flat();
        assert!(is_flat(&[Some(0.1), Some(0.1), Some(0.1)]));
        assert!(is_flat(&[Some(1.0), None]));
        assert!(!is_flat(&[Some(1.0), None, Some(0.0)]));
    }

    #[test]
    fn rewards_that_a_float_cannot_tell_apart_still_differ() {
        assert!(are_equal([0.1 + 0.2, 0.3].into_iter()));
        let rewards = [1e8, 1e8 + 1.0];
        let mut group = group(&[None, None]);
        for (trajectory, reward) in group.trajectories.iter_mut().zip(rewards) {
            trajectory.set_reward(Some(reward));
        }
        let report = crate::v1::Report::of_scores(&group.trajectories);
        assert_eq!(Vec::from_iter(report.rewards()), rewards);
        assert!(!report.is_flat());
        assert!(!ValidGroup::new(group, LIMITS).unwrap().is_flat());
    }
}
