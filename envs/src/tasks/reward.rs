//! What a reward is, and weighted sums of them.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;

use futures::future::{join_all, try_join_all};
use rollcage_proto::FrozenModel;
use rollcage_proto::v1::{Chat, ChatMessage, Errand, Sampling, Trajectory};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tracing::Instrument;

use super::{Tasks, Tool};
use crate::LoadError;
use crate::bridge::Library;
use crate::data::{BuiltIn, Purpose, Row};
use crate::error::RolloutError;
use crate::metrics::Metrics;
use crate::options::{OptionsError, Reader, section};
use crate::policy::Policy;
use crate::sampling::SamplingOptions;

pub(crate) type ReadReward = fn(&mut Reader) -> Result<Arc<dyn RewardOptions>, OptionsError>;
/// The types that can be part of a sum, by name.
pub(crate) type Rewards = [(&'static str, ReadReward)];

/// A reward's checked options.
pub(crate) trait RewardOptions: Debug + Send + Sync {
    fn load(&self) -> Result<Box<dyn Reward>, LoadError>;
    /// The columns that it reads, besides the prompt. `None` is any.
    fn columns(&self) -> Option<&[&str]>;
    fn built_in(&self) -> BuiltIn {
        super::builtin::questions()
    }
    fn change_defaults(&self, _: &mut SamplingOptions) {}
    /// Where its items come from, if no data set is named.
    fn library(&self) -> Option<&Library> {
        None
    }
}

#[tonic::async_trait]
pub(crate) trait Reward: Send + Sync {
    /// Called for every row at the start, so that a bad one is skipped and counted.
    fn check(&self, _: &Row) -> Result<(), LoadError> {
        Ok(())
    }
    /// As [`Environment::start`](crate::environment::Environment::start).
    async fn start(&self) -> Result<(), LoadError> {
        Ok(())
    }
    /// The system message, for rows that have none.
    fn instructions(&self) -> Option<String> {
        None
    }
    /// The user's message, for a row whose prompt is plain text.
    fn pose(&self, _: &Row, prompt: String) -> Result<String, LoadError> {
        Ok(prompt)
    }
    fn tool(&self) -> Option<&dyn Tool> {
        None
    }
    /// The model that it needs beside the policy.
    fn frozen_model(&self) -> Option<FrozenModel> {
        None
    }
    async fn errand(
        &self,
        errand: &Errand,
        _number: u64,
        _: &Tasks,
        _: Policy,
    ) -> Result<Value, RolloutError> {
        Err(RolloutError::unknown_errand(errand))
    }
    /// An error leaves the reply unscored. It is for faults that are not the policy's.
    async fn grade(&self, attempt: &Attempt<'_>) -> Result<Grade, String>;
    /// A grade for each of a group's attempts, which all have one row. A reward that compares them
    /// does so here.
    async fn grade_group(&self, attempts: &[Attempt<'_>]) -> Vec<Result<Grade, String>> {
        join_all(attempts.iter().map(|attempt| self.grade(attempt))).await
    }
}

pub(crate) struct Attempt<'a> {
    pub(crate) row: &'a Row,
    /// The conversation before `reply`, tool calls and their results included.
    pub(crate) messages: &'a [ChatMessage],
    /// The policy's last message.
    pub(crate) reply: &'a str,
    /// Absent outside a run.
    pub(crate) policy: Option<Policy>,
    /// Absent for a reply that is only text.
    pub(crate) sampled: Option<Sampled<'a>>,
}

/// How a reply came about.
pub(crate) struct Sampled<'a> {
    pub(crate) purpose: Purpose,
    pub(crate) opening: &'a Chat,
    pub(crate) sampling: &'a Sampling,
    pub(crate) trajectory: &'a Trajectory,
    /// The reply without special tokens, but for the tags of thinking and of tool calls.
    pub(crate) plain_reply: &'a str,
}

impl<'a> Attempt<'a> {
    pub(crate) fn of_text(row: &'a Row, messages: &'a [ChatMessage], reply: &'a str) -> Self {
        Self { row, messages, reply, policy: None, sampled: None }
    }

    /// The reply's ids, if it has any.
    pub(crate) fn ids(&self) -> &[u32] {
        self.sampled.as_ref().map_or(&[], |sampled| &sampled.trajectory.tokens)
    }
}

/// Why a reply has no score, when nothing went wrong.
pub(crate) const ALL_ABSTAIN: &str = "every reward function returned None";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Grade {
    pub(crate) reward: f64,
    /// Each is averaged over the replies that have it, and logged.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) metrics: Metrics,
    /// More columns for the sample log.
    #[serde(skip)]
    pub(crate) extra: Map<String, Value>,
    /// The reward has nothing to say of this reply, and is left out of the sum.
    #[serde(skip)]
    pub(crate) abstains: bool,
}

impl Grade {
    pub(crate) fn new(reward: impl Into<f64>) -> Self {
        Self { reward: reward.into(), ..Self::default() }
    }

    pub(crate) fn with(mut self, metric: &str, value: impl Into<f64>) -> Self {
        self.metrics.insert(metric.into(), value.into());
        self
    }
}

section! {
    struct Extras {
        /// Rewards to add, by name. Each has a `type`, a `weight` and that type's own options
        extra_rewards: BTreeMap<String, Map<String, Value>> = BTreeMap::new(),
    }
}

section! {
    struct Term {
        /// What the reward is multiplied by
        weight: f64 = 1.0,
    }
}

#[derive(Clone, Debug)]
struct Part<T> {
    name: String,
    weight: f64,
    reward: T,
}

/// The environment's own reward, then the extra ones.
#[derive(Clone, Debug)]
pub(super) struct SumOptions(Vec<Part<Arc<dyn RewardOptions>>>);

/// With the table that it resolves to.
fn read_extra(
    name: &str,
    mut table: Map<String, Value>,
    extras: &Rewards,
) -> Result<(Part<Arc<dyn RewardOptions>>, Value), OptionsError> {
    let kind = table.shift_remove("type").unwrap_or_else(|| name.into());
    let Some((_, read)) = extras.iter().find(|(known, _)| kind == *known) else {
        let kinds = Vec::from_iter(extras.iter().map(|(kind, _)| *kind)).join(", ");
        return Err(OptionsError::Invalid(format!("type must be one of: {kinds}")));
    };
    let mut reader = Reader::new(&table.into())?;
    reader.resolve("type", kind);
    let Term { weight } = reader.read()?;
    let part = Part { name: name.into(), weight, reward: read(&mut reader)? };
    Ok((part, reader.finish()?.into()))
}

impl SumOptions {
    pub(super) fn read(
        kind: &str,
        read: ReadReward,
        extras: &Rewards,
        reader: &mut Reader,
    ) -> Result<Self, OptionsError> {
        let mut parts = vec![Part { name: kind.into(), weight: 1.0, reward: read(reader)? }];
        let mut resolved = Map::new();
        for (name, table) in reader.read::<Extras>()?.extra_rewards {
            let key = format!("extra_rewards.{name}");
            reader.require(&key, name != kind, "have another name than the environment's type");
            let (part, table) =
                read_extra(&name, table, extras).map_err(|error| error.under(&key))?;
            parts.push(part);
            resolved.insert(name, table);
        }
        reader.resolve("extra_rewards", resolved.into());
        Ok(Self(parts))
    }

    pub(super) fn own(&self) -> &dyn RewardOptions {
        &*self.0[0].reward
    }

    pub(super) fn columns(&self) -> Option<Vec<&str>> {
        let each: Option<Vec<_>> = self.0.iter().map(|part| part.reward.columns()).collect();
        Some(each?.concat())
    }

    pub(super) fn load(&self) -> Result<Sum, LoadError> {
        let load = |Part { name, weight, reward }: Part<Arc<dyn RewardOptions>>| {
            Ok(Part { name, weight, reward: reward.load()? })
        };
        self.0.iter().cloned().map(load).collect::<Result<_, _>>().map(Sum)
    }
}

pub(super) struct Sum(Vec<Part<Box<dyn Reward>>>);

impl Sum {
    pub(super) fn own(&self) -> &dyn Reward {
        &*self.0[0].reward
    }

    pub(super) fn frozen_models(&self) -> Vec<FrozenModel> {
        self.0.iter().filter_map(|part| part.reward.frozen_model()).collect()
    }

    pub(super) fn check(&self, row: &Row) -> Result<(), LoadError> {
        self.0.iter().try_for_each(|part| part.reward.check(row))
    }

    pub(super) async fn start(&self) -> Result<(), LoadError> {
        try_join_all(self.0.iter().map(|part| part.reward.start())).await.map(drop)
    }

    /// A grade for each of a group's attempts. If any part gives one no score, neither does the sum.
    pub(super) async fn grade(&self, attempts: &[Attempt<'_>]) -> Vec<Result<Grade, String>> {
        let of_parts = join_all(self.0.iter().map(|part| part.reward.grade_group(attempts)));
        let of_parts = of_parts.instrument(tracing::info_span!("score")).await;
        let of_attempt = |index: usize| {
            let grades = of_parts.iter().map(|grades| grades[index].clone());
            self.add_up(grades.collect::<Result<_, _>>()?)
        };
        (0..attempts.len()).map(of_attempt).collect()
    }

    /// `grades` has each part's grade of one attempt.
    fn add_up(&self, grades: Vec<Grade>) -> Result<Grade, String> {
        if grades.iter().all(|grade| grade.abstains) {
            return Err(ALL_ABSTAIN.into());
        }
        let mut sum = Grade { metrics: grades[0].metrics.clone(), ..Grade::default() };
        for (index, (Part { name, weight, .. }, grade)) in self.0.iter().zip(&grades).enumerate() {
            sum.reward += weight * grade.reward;
            sum.extra.extend(grade.extra.clone());
            if grades.len() > 1 && !grade.abstains {
                sum.metrics.insert(format!("rewards/{name}"), grade.reward);
            }
            for (metric, &value) in grade.metrics.iter().filter(|_| index > 0) {
                sum.metrics.insert(format!("rewards/{name}/{metric}"), value);
            }
        }
        match (sum.reward as f32).is_finite() {
            true => Ok(sum),
            false => Err(format!("the reward {:e} is too large to train on", sum.reward)),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Pays for each reply of the group that is shorter.
    struct Longer;

    #[tonic::async_trait]
    impl Reward for Longer {
        async fn grade(&self, _: &Attempt<'_>) -> Result<Grade, String> {
            Err("it needs the others".into())
        }

        async fn grade_group(&self, attempts: &[Attempt<'_>]) -> Vec<Result<Grade, String>> {
            let grade = |own: &Attempt| {
                let shorter = attempts.iter().filter(|other| other.reply.len() < own.reply.len());
                Ok(Grade::new(shorter.count() as f64))
            };
            attempts.iter().map(grade).collect()
        }
    }

    struct Number;

    #[tonic::async_trait]
    impl Reward for Number {
        async fn grade(&self, attempt: &Attempt<'_>) -> Result<Grade, String> {
            attempt.reply.parse::<f64>().map(Grade::new).map_err(|_| "no number".into())
        }
    }

    #[tokio::test]
    async fn a_reward_that_compares_replies_adds_to_one_that_takes_each_alone() {
        let sum = Sum(vec![
            Part { name: "longer".into(), weight: 1.0, reward: Box::new(Longer) },
            Part { name: "number".into(), weight: 0.5, reward: Box::new(Number) },
        ]);
        let row = &Row::alone("test", json!({})).unwrap();
        let attempts = ["100", "2", "no"].map(|reply| Attempt::of_text(row, &[], reply));
        let rewards = sum.grade(&attempts).await.into_iter().map(|grade| Ok(grade?.reward));
        assert_eq!(Vec::from_iter(rewards), [Ok(52.0), Ok(1.0), Err("no number".to_owned())]);
    }
}
