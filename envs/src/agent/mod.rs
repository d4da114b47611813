//! Any OpenAI client as an environment: the user's agent, a game of TextArena, or a taskset of verifiers.
//!
//! A `runner` starts the agent, which calls the `endpoint`. There its `episode` answers, through a
//! `recorder` that keeps every id in a `tree`. This file makes a group of the trees.

mod called;
mod endpoint;
mod episode;
mod options;
mod recorder;
mod runner;
mod tree;

use std::sync::Arc;

use futures::future::join_all;
use rollcage_proto::v1::{
    Chat, Completion, Conversations, GenerateResponse, Profile, Report, Sampling, Scored,
    TicketResult,
};
use rollcage_text::printable;
use serde_json::{Value, json};

use self::episode::Episode;
use self::options::{Options, Player};
pub(crate) use self::options::{read, read_textarena, read_verifiers};
use self::runner::{Briefing, Failure, Runner};
use self::tree::Tree;
use crate::LoadError;
use crate::activity::lock;
use crate::context::Context;
use crate::data::{BUILT_IN, Columns, DataOptions, HeldOut, Items, Purpose, Row};
use crate::environment::{Blueprint, Environment, Scorer};
use crate::error::RolloutError;
use crate::messages::{conversations, messages_json};
use crate::metrics::Metrics;
use crate::policy::Policy;
use crate::sampling::SamplingOptions;
use crate::tasks::metrics::{Observation, Reply};
use crate::tasks::{self, Grade};

/// The most that one episode's list of turns can take, encoded.
const TURNS_BYTES: u64 = 32 << 10;

impl Blueprint for Options {
    fn load(
        &self,
        context: Context,
        held_out: &HeldOut,
    ) -> Result<Box<dyn Environment>, LoadError> {
        let runner = Runner::new(self.player.launch()?, &self.running)?;
        let columns = Arc::<Columns>::default();
        let noted = columns.clone();
        let read = move |row: Row| {
            noted.note(&row);
            Ok(Item { id: row.id()?, subset: row.subset()?, row })
        };
        let items = match &self.player {
            Player::Library(library) => library.load(&self.data, context, held_out, read)?,
            Player::Own(..) => {
                Items::load(&self.data, context, held_out, &[(BUILT_IN, &tasks::questions)], read)?
            }
        };
        Ok(Box::new(Agents { options: self.clone(), context, items, columns, runner }))
    }

    fn data(&self) -> Option<&DataOptions> {
        Some(&self.data)
    }

    fn replies(&self) -> Option<&SamplingOptions> {
        Some(&self.replies)
    }

    fn metrics(&self, purpose: Purpose, results: &[TicketResult]) -> Metrics {
        tasks::metrics::metrics(purpose, results)
    }

    fn item_scores(&self, result: &TicketResult) -> Metrics {
        tasks::metrics::item_scores(result)
    }

    fn scorer(&self) -> Result<Box<dyn Scorer>, LoadError> {
        Err(LoadError("an agent earns its reward by playing; try it with `rollcage eval`".into()))
    }

    fn takes_teacher(&self) -> bool {
        false
    }
}

struct Item {
    row: Row,
    id: String,
    subset: String,
}

struct Agents {
    options: Options,
    context: Context,
    items: Items<Item>,
    columns: Arc<Columns>,
    runner: Runner,
}

/// An episode that is over.
struct Played {
    tree: Tree,
    conversation: Chat,
    grade: Option<Grade>,
    /// Why it failed, even if that has a reward.
    fault: Option<String>,
}

fn shared_start<'a, T: PartialEq>(mut all: impl Iterator<Item = &'a [T]>) -> &'a [T] {
    let first = all.next().unwrap_or_default();
    all.fold(first, |shared, other| {
        &shared[..shared.iter().zip(other).take_while(|(a, b)| a == b).count()]
    })
}

/// The prompt is what all the episodes' conversations open with, before any reply.
fn conversations_of(episodes: &[Played]) -> Conversations {
    let shared = shared_start(episodes.iter().map(|played| &played.conversation.messages[..]));
    let messages =
        Vec::from_iter(shared.iter().take_while(|message| message.role != "assistant").cloned());
    let replies =
        episodes.iter().map(|played| played.conversation.messages[messages.len()..].to_vec());
    let replies = Vec::from_iter(replies);
    let first = episodes.first().map(|played| played.conversation.clone()).unwrap_or_default();
    conversations(&Chat { messages, ..first }, replies)
}

fn sample(item: &Item, played: &Played) -> String {
    let mut row = json!({
        "dataset_item_id": item.id,
        "dataset_subset": item.subset,
        "messages": messages_json(&played.conversation.messages),
        "score": played.grade.as_ref().map(|grade| grade.reward),
    });
    if let Some(grade) = &played.grade {
        row["metrics"] = json!(grade.metrics);
    }
    if let Some(why) = &played.fault {
        row["error"] = json!(why);
    }
    row.to_string()
}

impl Agents {
    /// For one reply. Its `max_total_tokens` is the whole episode's.
    fn sampling(&self, purpose: Purpose) -> Sampling {
        let sampling = self.options.replies.sampling(purpose);
        Sampling {
            max_total_tokens: sampling.max_total_tokens.min(self.context.context_length),
            ..sampling
        }
    }

    async fn play(&self, briefing: &Briefing, sampling: &Sampling, policy: Policy) -> Played {
        let episode = Arc::new(Episode::new(policy.clone(), sampling, &self.options.replies));
        let outcome = self.runner.play(&episode, briefing).await;
        let outcome = lock(&episode.fault).take().map_or(outcome, |why| Err(Failure::Ours(why)));
        let (tree, conversation) = episode.trained.take_record();
        let (grade, fault) = match outcome {
            Ok(grade) if !(grade.reward as f32).is_finite() => {
                (None, Some(format!("the reward {:e} is too large to train on", grade.reward)))
            }
            Ok(grade) => (Some(grade), None),
            Err(Failure::Agent(why)) => {
                (self.options.running.failure_reward.map(Grade::new), Some(why))
            }
            Err(Failure::Ours(why)) => (None, Some(why)),
        };
        fault.iter().for_each(|why| policy.complain(why));
        let grade = grade.map(|mut grade| {
            grade.metrics =
                grade.metrics.into_iter().map(|(name, value)| (printable(&name), value)).collect();
            if self.options.running.failure_reward.is_some() {
                grade = grade.with("failure_rate", fault.is_some());
            }
            for (name, count) in [("turns", tree.turns()), ("branches", tree.branches())] {
                grade.metrics.entry(name.into()).or_insert(count as f64);
            }
            grade
        });
        Played { tree, conversation, grade, fault }
    }

    async fn roll_out(
        &self,
        purpose: Purpose,
        number: u64,
        policy: Policy,
    ) -> Result<Scored, RolloutError> {
        let item = self.items.get(purpose, number).ok_or_else(RolloutError::missing_item)?;
        let is_training = purpose == Purpose::Training;
        let briefing = Briefing {
            item: self.columns.json(&item.row),
            seed: policy.seed_for_others(),
            is_training,
        };
        let sampling = self.sampling(purpose);
        let count = if is_training { self.options.replies.group_size as usize } else { 1 };
        let policy = policy.at_one_worker();
        let mut episodes =
            join_all((0..count).map(|member| self.play(&briefing, &sampling, policy.fork(member))))
                .await;

        let faults = Vec::from_iter(episodes.iter().filter_map(|played| played.fault.clone()));
        let scored = episodes.iter().filter(|played| played.grade.is_some()).count();
        // One episode alone has nothing to be compared with, so the group is played again.
        if scored < count.min(2) {
            return Err(RolloutError::Failed(faults[0].clone()));
        }
        if let Some(why) = faults.first() {
            tracing::warn!(
                "{} of {count} episodes of item {} failed: {why}",
                faults.len(),
                item.id
            );
        }
        let logged = if is_training { self.options.replies.logged_replies() } else { 1 };
        let samples_json =
            episodes.iter().take(logged).map(|played| sample(&item, played)).collect();
        let reply = |played: &Played| Reply {
            tokens: played.tree.sampled_tokens() as u32,
            grade: played.grade.clone(),
        };
        let observation = Observation {
            subset: item.subset.clone(),
            replies: episodes.iter().map(reply).collect(),
        };

        episodes
            .retain(|played| played.grade.is_some() && !(is_training && played.tree.turns() == 0));
        if episodes.is_empty() {
            if faults.is_empty() && matches!(self.options.player, Player::Library(_)) {
                let why = "every episode ended before the policy's first turn, as when its opponent forfeits";
                return Err(RolloutError::Skipped(why.into()));
            }
            let why = "no episode called the model; give the client base_url=llm.base_url and api_key=llm.api_key";
            return Err(RolloutError::Failed(faults.first().map_or(why.into(), String::clone)));
        }
        let conversations = policy.wants_conversations.then(|| conversations_of(&episodes));
        let prompt = shared_start(episodes.iter().map(|played| played.tree.opening())).to_vec();
        let scores = Vec::from_iter(
            episodes.iter().map(|played| played.grade.as_ref().map(|grade| grade.reward)),
        );
        let completion = |played: Played| Completion {
            trajectory: Some(played.tree.into_trajectory(&prompt)),
            ..Default::default()
        };
        let completions = episodes.into_iter().map(completion).collect();
        let response = GenerateResponse { prompt, completions, ..Default::default() };
        let whole = Sampling { max_new_tokens: 0, ..sampling.clone() };
        let (group, report) = self.context.scored(response, &whole, &scores);
        let unscored = count - scored;
        let report = Report {
            completions: report.completions + unscored as u32,
            max_new_tokens: self.context.reply_limit(&sampling),
            observation_json: json!(observation).to_string(),
            fault: faults.into_iter().next().filter(|_| unscored > 0).unwrap_or_default(),
            samples_json,
            conversations,
            ..report
        };
        Ok(Scored { group: Some(group), report: Some(report) })
    }
}

#[tonic::async_trait]
impl Environment for Agents {
    fn profile(&self) -> Profile {
        let whole = Sampling { max_new_tokens: 0, ..self.sampling(Purpose::Training) };
        let profile = self.options.replies.profile(self.context, &whole, self.items.counts());
        Profile {
            max_group_bytes: profile.max_group_bytes + TURNS_BYTES * u64::from(profile.group_size),
            ..profile
        }
    }

    fn notes(&self) -> &[String] {
        &self.items.notes
    }

    /// Only the agent knows what it will show the policy.
    fn preview(&self, purpose: Purpose, number: u64) -> Option<Value> {
        let item: Value =
            serde_json::from_str(&self.columns.json(&self.items.get(purpose, number)?.row)).ok()?;
        Some(json!({"item": item}))
    }

    async fn start(&self) -> Result<(), LoadError> {
        self.runner.start().await.map(drop)
    }

    async fn train(&self, number: u64, policy: Policy) -> Result<Scored, RolloutError> {
        self.roll_out(Purpose::Training, number, policy).await
    }

    async fn evaluate(&self, item: u64, policy: Policy) -> Result<Report, RolloutError> {
        Ok(self.roll_out(Purpose::Evaluation, item, policy).await?.report.unwrap_or_default())
    }
}
