//! The environment for any task that is a prompt and a [`Reward`].
//!
//! - `episode` carries a reply through its tool calls.
//! - `reward` scores it, and `metrics` sums up a round.

mod builtin;
mod episode;
pub(crate) mod metrics;
mod reward;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub(crate) use builtin::questions;
pub(crate) use episode::Tool;
use futures::future::try_join_all;
pub(crate) use reward::{Attempt, Grade, ReadReward, Reward, RewardOptions};
use rollcage_proto::FrozenModel;
use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{
    Chat, Completion, Errand, Profile, Report, Sampling, Scored, TicketResult, Trajectory,
};
use serde_json::{Value, json};

use self::episode::Episode;
use self::metrics::{Observation, Reply};
pub(crate) use self::reward::ALL_ABSTAIN;
use self::reward::{Rewards, Sampled, Sum, SumOptions};
use crate::context::Context;
use crate::data::{BUILT_IN, BuiltIns, Conversation, DataOptions, HeldOut, Items, Purpose, Row};
use crate::environment::{Blueprint, Environment, Scorer};
use crate::error::RolloutError;
use crate::messages::{conversations, finish_reason, messages_json};
use crate::metrics::Metrics;
use crate::options::{OptionsError, Reader};
use crate::policy::Policy;
use crate::sampling::SamplingOptions;
use crate::{LoadError, words};

#[derive(Clone, Debug)]
struct Options {
    rewards: SumOptions,
    data: DataOptions,
    replies: SamplingOptions,
}

pub(crate) fn read(
    kind: &str,
    read: ReadReward,
    extras: &Rewards,
    reader: &mut Reader,
) -> Result<Arc<dyn Blueprint>, OptionsError> {
    let rewards = SumOptions::read(kind, read, extras, reader)?;
    let columns = rewards.columns().map(|own| [&["prompt", "id", "subset"], &own[..]].concat());
    let data = match rewards.own().library() {
        Some(library) => library.read_data_options(reader)?,
        None => DataOptions::read(reader, columns.as_deref())?,
    };
    let replies =
        SamplingOptions::read_with(reader, |defaults| rewards.own().change_defaults(defaults))?;
    Ok(Arc::new(Options { data, replies, rewards }))
}

impl Blueprint for Options {
    fn load(
        &self,
        context: Context,
        held_out: &HeldOut,
    ) -> Result<Box<dyn Environment>, LoadError> {
        let (own, sum) = (self.rewards.own(), Arc::new(self.rewards.load()?));
        let read = {
            let options = self.clone();
            let sum = sum.clone();
            move |row| options.item(row, &sum)
        };
        let items = match own.library() {
            Some(library) => library.load(&self.data, context, held_out, read)?,
            None => {
                let built_in: BuiltIns =
                    &[(BUILT_IN, &|| own.built_in()), (words::NAME, &words::rows)];
                Items::load(&self.data, context, held_out, built_in, read)?
            }
        };
        Ok(Box::new(Tasks { replies: self.replies.clone(), context, sum, items }))
    }

    fn data(&self) -> Option<&DataOptions> {
        Some(&self.data)
    }

    fn metrics(&self, purpose: Purpose, results: &[TicketResult]) -> Metrics {
        metrics::metrics(purpose, results)
    }

    fn item_scores(&self, result: &TicketResult) -> Metrics {
        metrics::item_scores(result)
    }

    fn replies(&self) -> Option<&SamplingOptions> {
        Some(&self.replies)
    }

    fn scorer(&self) -> Result<Box<dyn Scorer>, LoadError> {
        let prefix = self.replies.reply_prefix.clone().unwrap_or_default();
        Ok(Box::new(Offline { data: self.data.clone(), sum: self.rewards.load()?, prefix }))
    }
}

impl Options {
    fn item(&self, row: Row, sum: &Sum) -> Result<Item, LoadError> {
        let reward = sum.own();
        let prompt = self.data.conversation(&row)?.prompt(|text| reward.pose(&row, text))?;
        let custom = self.replies.custom_system_prompt.as_deref();
        let mut prompt = prompt.with_system(custom, reward.instructions());
        if let Some(tool) = reward.tool().and_then(Tool::declaration) {
            prompt.offer(tool);
        }
        sum.check(&row)?;
        Ok(Item { id: row.id()?, subset: row.subset()?, prompt, row })
    }
}

struct Offline {
    data: DataOptions,
    sum: Sum,
    prefix: String,
}

#[tonic::async_trait]
impl Scorer for Offline {
    async fn score(&self, item: &Row, completion: &str) -> Result<Value, LoadError> {
        self.sum.check(item)?;
        let reader = self.data.conversation(item)?;
        // A reward such as `math` can do without a prompt.
        let mut messages = Vec::new();
        if reader.stated_prompt()?.is_some() {
            messages = reader.prompt(|text| self.sum.own().pose(item, text))?.messages;
        }
        let reply = format!("{}{completion}", self.prefix);
        let attempt = Attempt::of_text(item, &messages, &reply);
        Ok(match self.sum.grade(&[attempt]).await.remove(0) {
            Ok(grade) => json!(grade),
            Err(why) => json!({"reward": null, "error": why}),
        })
    }
}

pub(crate) struct Item {
    pub(crate) row: Row,
    id: String,
    subset: String,
    pub(crate) prompt: Conversation,
}

pub(crate) struct Tasks {
    pub(crate) replies: SamplingOptions,
    context: Context,
    sum: Arc<Sum>,
    pub(crate) items: Items<Item>,
}

impl Tasks {
    async fn roll_out(
        &self,
        purpose: Purpose,
        number: u64,
        policy: Policy,
    ) -> Result<Scored, RolloutError> {
        let mut policy = policy.at_one_worker();
        let item = &self.items.get(purpose, number).ok_or_else(RolloutError::missing_item)?;
        let (sampling, is_training) =
            (self.replies.sampling(purpose), purpose == Purpose::Training);
        let opening = policy.chat(&item.prompt, self.replies.reply_prefix.as_deref());
        let count = if is_training { self.replies.group_size } else { 1 };
        let mut response = policy.generate(Kind::Chat(opening.clone()), &sampling, count).await?;

        let whole =
            self.context.reply_limit(&sampling).saturating_add(response.prompt.len() as u32);
        let later =
            Sampling { max_total_tokens: whole.min(sampling.max_total_tokens), ..sampling.clone() };
        let firsts = std::mem::take(&mut response.completions).into_iter();
        let mut episodes = Vec::from_iter(firsts.map(|first| Episode::new(&opening, first)));
        if let Some(tool) = self.sum.own().tool() {
            let going_on = episodes.iter_mut().enumerate().map(|(member, episode)| {
                episode.go_on(tool, &response.prompt, &later, policy.fork(member))
            });
            try_join_all(going_on).await?;
        }
        let grades = self.grade(item, &episodes, purpose, &opening, &policy).await;
        let finished = Vec::from_iter(episodes.into_iter().zip(grades));

        let faults = Vec::from_iter(finished.iter().filter_map(|(_, grade)| grade.as_ref().err()));
        match faults.first() {
            _ if faults.iter().filter(|why| **why == ALL_ABSTAIN).count() == finished.len() => {
                return Err(RolloutError::Skipped(ALL_ABSTAIN.into()));
            }
            Some(why) if faults.len() == finished.len() => {
                return Err(RolloutError::Failed((*why).clone()));
            }
            Some(why) => tracing::warn!(
                "{} of {count} replies to item {} have no score: {why}",
                faults.len(),
                item.id
            ),
            None => {}
        }
        let fault = faults.first().map(|why| why.to_string()).unwrap_or_default();
        let logged = if is_training { self.replies.logged_replies() } else { 1 };
        let samples_json = finished
            .iter()
            .take(logged)
            .map(|(episode, grade)| sample(item, episode, grade))
            .collect();
        let conversations = policy.wants_conversations.then(|| {
            let replies = finished
                .iter()
                .map(|(episode, _)| episode.messages().split_off(opening.messages.len()));
            conversations(&opening, replies)
        });
        let (mut scores, mut replies) = (Vec::new(), Vec::new());
        for (Episode { trajectory, .. }, grade) in finished {
            let tokens =
                (0..trajectory.tokens.len()).filter(|&at| trajectory.is_trained(at)).count();
            scores.push(grade.as_ref().ok().map(|grade| grade.reward));
            replies.push(Reply { tokens: tokens as u32, grade: grade.ok() });
            response
                .completions
                .push(Completion { trajectory: Some(trajectory), ..Default::default() });
        }
        let (group, report) = self.context.scored(response, &sampling, &scores);
        let observation_json =
            json!(Observation { subset: item.subset.clone(), replies }).to_string();
        Ok(Scored {
            group: Some(group),
            report: Some(Report { observation_json, samples_json, fault, conversations, ..report }),
        })
    }

    /// The reward sees all the episodes together, but for those whose tool has failed.
    async fn grade(
        &self,
        item: &Item,
        episodes: &[Episode],
        purpose: Purpose,
        opening: &Chat,
        policy: &Policy,
    ) -> Vec<Result<Grade, String>> {
        let sampling = &self.replies.sampling(purpose);
        let sound = episodes.iter().enumerate().filter(|(_, episode)| episode.fault.is_none());
        let attempts = Vec::from_iter(sound.map(|(member, episode)| Attempt {
            row: &item.row,
            messages: &episode.chat.messages,
            reply: &episode.reply,
            policy: Some(policy.fork(member)),
            sampled: Some(Sampled {
                purpose,
                opening,
                sampling,
                trajectory: &episode.trajectory,
                plain_reply: &episode.plain_reply,
            }),
        }));
        let mut grades = self.sum.grade(&attempts).await.into_iter();
        let has_tool = self.sum.own().tool().is_some();
        let of_episode = |episode: &Episode| {
            if let Some(why) = &episode.fault {
                return Err(why.clone());
            }
            let grade = grades.next().expect("each attempt has a grade")?;
            Ok(if has_tool { grade.with("tool_calls", episode.tool_calls) } else { grade })
        };
        episodes.iter().map(of_episode).collect()
    }
}

fn sample(item: &Item, episode: &Episode, grade: &Result<Grade, String>) -> String {
    let mut row = json!({
        "dataset_item_id": item.id,
        "dataset_subset": item.subset,
        "messages": messages_json(&episode.messages()),
        "finish_reason": finish_reason(&episode.trajectory),
        "score": grade.as_ref().ok().map(|grade| grade.reward),
    });
    match grade {
        Ok(grade) => row["metrics"] = json!(grade.metrics),
        Err(why) => row["error"] = json!(why),
    }
    if let Some(grade) = grade.as_ref().ok().filter(|grade| !grade.extra.is_empty()) {
        row["extra"] = json!(grade.extra);
    }
    row.to_string()
}

#[tonic::async_trait]
impl Environment for Tasks {
    fn profile(&self) -> Profile {
        let items = self.items.counts();
        self.replies.profile(self.context, &self.replies.sampling(Purpose::Training), items)
    }

    fn notes(&self) -> &[String] {
        &self.items.notes
    }

    fn preview(&self, purpose: Purpose, number: u64) -> Option<Value> {
        let item = self.items.get(purpose, number)?;
        let mut shown = item.prompt.preview();
        shown["reply_prefix"] = self.replies.reply_prefix.as_deref().unwrap_or_default().into();
        shown["item"] = item.row.to_item();
        Some(shown)
    }

    async fn train(&self, number: u64, policy: Policy) -> Result<Scored, RolloutError> {
        self.roll_out(Purpose::Training, number, policy).await
    }

    async fn evaluate(&self, item: u64, policy: Policy) -> Result<Report, RolloutError> {
        Ok(self.roll_out(Purpose::Evaluation, item, policy).await?.report.unwrap_or_default())
    }

    async fn evaluate_with_ids(&self, item: u64, policy: Policy) -> Result<Scored, RolloutError> {
        self.roll_out(Purpose::Evaluation, item, policy).await
    }

    fn frozen_models(&self) -> Vec<FrozenModel> {
        self.sum.frozen_models()
    }

    async fn start(&self) -> Result<(), LoadError> {
        self.sum.start().await
    }

    async fn try_reward(&self, reply: &str, ids: &[u32]) -> Result<Option<f64>, String> {
        let purpose = Purpose::Training;
        let Some(item) =
            self.items.get(purpose, 0).or_else(|| self.items.get(Purpose::Evaluation, 0))
        else {
            return Ok(None);
        };
        let opening = &Policy::default().chat(&item.prompt, None);
        let sampling = &self.replies.sampling(purpose);
        let trajectory = &Trajectory { tokens: ids.into(), ..Default::default() };
        // A reward that compares replies needs a group.
        let attempts = Vec::from_iter((0..self.replies.group_size.min(2)).map(|_| Attempt {
            sampled: Some(Sampled { purpose, opening, sampling, trajectory, plain_reply: reply }),
            ..Attempt::of_text(&item.row, &opening.messages, reply)
        }));
        match self.sum.grade(&attempts).await.remove(0) {
            Err(why) if why == ALL_ABSTAIN => Ok(None),
            grade => Ok(Some(grade?.reward)),
        }
    }

    async fn errand(
        &self,
        errand: &Errand,
        number: u64,
        policy: Policy,
    ) -> Result<Value, RolloutError> {
        self.sum.own().errand(errand, number, self, policy).await
    }
}
