//! Tasks that are scored by their type's verifier and a judge. Between rounds the trainer sends it
//! to `curate` documents from its `sources`, and to `critique` the policy's own answers.

mod chunks;
mod critique;
mod curate;
mod judging;
mod sources;
#[cfg(all(test, target_os = "linux"))]
mod tests;
mod verifier;

use std::collections::BTreeMap;
use std::sync::Arc;

use rollcage_proto::FrozenModel;
use rollcage_proto::errand::{CRITIQUE, CURATE, Harvest, Pair};
use rollcage_proto::thinking::after_thinking;
use rollcage_proto::v1::{ChatMessage, Errand};
use serde_json::{Map, Value, json};

use self::judging::Critic;
use self::sources::Fetching;
use self::verifier::Verifiers;
use crate::LoadError;
use crate::data::{BuiltIn, Conversation, Row, normalised};
use crate::error::RolloutError;
use crate::judge::JudgeOptions;
use crate::messages::message;
use crate::options::{OptionsError, Reader, section};
use crate::policy::Policy;
use crate::sampling::SamplingOptions;
use crate::tasks::{Attempt, Grade, Reward, RewardOptions, Tasks};

section! {
    struct Own {
        /// What makes an answer good, and a document worth learning from
        rubric: Option<String> = None,
        /// The verifier's share of an answer's score, for a type that has one. The judge has the rest
        verifier_weight: f64 = 0.5,
        /// The least score of a chunk or an answer that is trained on
        accept_threshold: f64 = 0.7,
        /// Chunks that the judge rates in a round
        curate_per_round: usize = 64,
        /// The longest that a chunk may be
        chunk_tokens: usize = 512,
        /// Options of the `code` type, for tasks of type `python`
        python: Map<String, Value> = Map::new(),
    }
}

#[derive(Clone, Debug)]
struct Options {
    own: Own,
    fetching: Fetching,
    judge: JudgeOptions,
    python: Arc<dyn RewardOptions>,
}

pub(crate) fn read(reader: &mut Reader) -> Result<Arc<dyn RewardOptions>, OptionsError> {
    let (own, fetching, judge) =
        (reader.read::<Own>()?, Fetching::read(reader)?, JudgeOptions::read(reader)?);
    for (option, holds, rule) in [
        ("rubric", own.rubric.is_some(), "be set: it tells the judge what a good answer is"),
        ("verifier_weight", (0.0..=1.0).contains(&own.verifier_weight), "be from 0 to 1"),
        ("accept_threshold", (0.0..=1.0).contains(&own.accept_threshold), "be from 0 to 1"),
        ("curate_per_round", own.curate_per_round <= 512, "be at most 512"),
        ("chunk_tokens", (16..=32_768).contains(&own.chunk_tokens), "be from 16 to 32768"),
        (
            "judge_verdict_only",
            !judge.judge_verdict_only,
            "be false, since this judge has to write",
        ),
    ] {
        reader.require(option, holds, rule);
    }
    let mut inner = Reader::new(&own.python.clone().into())?;
    let python = crate::code::read(&mut inner).and_then(|python| inner.finish().map(|_| python));
    Ok(Arc::new(Options {
        python: python.map_err(|error| error.under("python"))?,
        own,
        fetching,
        judge,
    }))
}

impl RewardOptions for Options {
    fn load(&self) -> Result<Box<dyn Reward>, LoadError> {
        let critic = Critic {
            judge: self.judge.load()?,
            rubric: self.own.rubric.clone().unwrap_or_default(),
        };
        Ok(Box::new(Refine {
            verifiers: Verifiers::new(self.python.clone()),
            critic,
            options: self.clone(),
        }))
    }

    fn columns(&self) -> Option<&[&str]> {
        Some(&["type", "answer", "tests"])
    }

    /// The task is to open the answer with one word, which the model does only now and then.
    fn built_in(&self) -> BuiltIn {
        let BuiltIn { mut rows, held_out } = crate::tasks::questions();
        for row in &mut rows {
            let prompt =
                format!("{} Begin with \"Well\".", row["prompt"].as_str().unwrap_or_default());
            *row = json!({"prompt": prompt, "type": "regex", "answer": "^Well\\b"});
        }
        BuiltIn { rows, held_out }
    }

    fn change_defaults(&self, defaults: &mut SamplingOptions) {
        (defaults.group_size, defaults.rollout_temperature) = (8, 1.0);
        (defaults.train_max_tokens, defaults.eval_max_tokens) = (256, 256);
    }
}

struct Refine {
    options: Options,
    verifiers: Verifiers,
    critic: Critic,
}

fn asked(messages: &[ChatMessage]) -> &str {
    messages.iter().rfind(|message| message.role == "user").map_or("", |message| &message.content)
}

/// What an errand has gathered so far.
#[derive(Default)]
struct Basket {
    pairs: Vec<Pair>,
    counts: BTreeMap<String, u64>,
}

impl Basket {
    fn count(&mut self, name: &str, amount: usize) {
        *self.counts.entry(name.into()).or_default() += amount as u64;
    }

    fn judge_failed(&mut self, why: &str) {
        tracing::warn!("the judge failed: {why}");
        self.count("judge_failures", 1);
    }

    /// Gives the pair its ids, unless it holds a held-out prompt or is too long. `example` asks its question.
    async fn add(
        &mut self,
        pair: Pair,
        mut example: Conversation,
        tasks: &Tasks,
        policy: &Policy,
    ) -> Result<(), RolloutError> {
        let text = normalised(&format!("{}\n{}", pair.prompt, pair.response));
        if tasks
            .items
            .held_out
            .iter()
            .any(|item| text.contains(&normalised(asked(&item.prompt.messages))))
        {
            self.count("pairs_held_out", 1);
            return Ok(());
        }
        // A task's own earlier turns are context, and only the last reply is learned.
        example.messages.iter_mut().for_each(|message| message.is_context = true);
        example.messages.push(message("assistant", &pair.response));
        let chat = policy.chat(&example, None);
        let transcribed = policy.transcribe(chat, Vec::new()).await.map_err(RolloutError::from);
        match transcribed
            .and_then(|group| crate::sft::example(group, tasks.replies.max_token_length))
        {
            Ok(scored) => {
                let mut group = scored.group.unwrap_or_default();
                let response_ids = group.trajectories.pop().unwrap_or_default().tokens;
                self.pairs.push(Pair { prompt_ids: group.prompt, response_ids, ..pair });
            }
            Err(RolloutError::Skipped(_)) => self.count("pairs_too_long", 1),
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

#[tonic::async_trait]
impl Reward for Refine {
    fn check(&self, row: &Row) -> Result<(), LoadError> {
        self.verifiers.check(row)
    }

    fn frozen_model(&self) -> Option<FrozenModel> {
        self.critic.judge.frozen_model()
    }

    async fn grade(&self, attempt: &Attempt<'_>) -> Result<Grade, String> {
        let (verified, mut grade) = (self.verifiers.verify(attempt).await?, Grade::new(0.0));
        let weight = verified.map_or(0.0, |_| self.options.own.verifier_weight);
        if let Some(passed) = verified {
            grade = Grade::new(weight * f64::from(passed)).with("verifier", passed);
        }
        if weight < 1.0 {
            let rating = self
                .critic
                .rate(
                    asked(attempt.messages),
                    after_thinking(attempt.reply),
                    attempt.policy.as_ref(),
                )
                .await?;
            grade.reward += (1.0 - weight) * rating;
            grade = grade.with("judge", rating);
        }
        Ok(grade)
    }

    async fn errand(
        &self,
        errand: &Errand,
        number: u64,
        tasks: &Tasks,
        policy: Policy,
    ) -> Result<Value, RolloutError> {
        let mut basket = Basket::default();
        let seen = match &errand.name[..] {
            CURATE => self.curate(&errand.context_json, &mut basket, tasks, &policy).await?,
            CRITIQUE => {
                self.critique(number, &mut basket, tasks, policy).await.map(|()| Vec::new())?
            }
            _ => return Err(RolloutError::unknown_errand(errand)),
        };
        Ok(json!(Harvest { pairs: basket.pairs, counts: basket.counts, seen }))
    }
}
