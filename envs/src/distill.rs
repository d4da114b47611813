//! Prompts alone. Every reply scores 0, so all that is learned comes from the `teacher`.

use std::sync::Arc;

use rollcage_proto::conversation::{self, Tools};
use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{ChatMessage, Profile, Report, Scored, TicketResult};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::LoadError;
use crate::context::Context;
use crate::data::{BUILT_IN, Conversation, DataOptions, HeldOut, Items, Purpose};
use crate::environment::{Blueprint, Environment};
use crate::error::RolloutError;
use crate::messages::{message, messages_json};
use crate::metrics::{Metrics, Seen, mean, named};
use crate::options::{OptionsError, Reader, section};
use crate::policy::Policy;
use crate::sampling::SamplingOptions;

/// Room for the chat template and the messages before the prompt, in a teacher's context.
const FRAME_TOKENS: u32 = 128;

section! {
    struct Own {
        /// A row whose messages have more tokens is skipped and counted; 0 is no limit
        max_prompt_tokens: u32 = 0,
        /// Messages before each prompt, each with `role` and `content`
        convo_prefix: Vec<Value> = Vec::new(),
    }
}

#[derive(Clone, Debug)]
struct Options {
    max_prompt_tokens: u32,
    prefix: Vec<ChatMessage>,
    data: DataOptions,
    replies: SamplingOptions,
}

pub(crate) fn read(reader: &mut Reader) -> Result<Arc<dyn Blueprint>, OptionsError> {
    reader.refuse("prompt_field", "set columns.prompt");
    reader.refuse(
        "groups_per_batch",
        "set train.batch_size for the whole run, and share it out by weight",
    );
    let data = DataOptions::read_with(reader, Some(&["prompt", "messages"]), |defaults| {
        (defaults.epochs, defaults.shuffle) = (1, false)
    })?;
    let replies = SamplingOptions::read_with(reader, |defaults| {
        (defaults.group_size, defaults.ensure_scores_are_not_same) = (4, false);
        (defaults.rollout_temperature, defaults.eval_temperature) = (1.0, 1.0);
    })?;
    let Own { max_prompt_tokens, convo_prefix } = reader.read()?;
    let prefix = conversation::read(&convo_prefix, &Tools::default())
        .map_err(|problem| OptionsError::Invalid(format!("convo_prefix, {problem}")))?;
    Ok(Arc::new(Options { max_prompt_tokens, prefix, data, replies }))
}

#[derive(Serialize, Deserialize)]
struct Observation {
    lengths: Vec<f64>,
}

impl Options {
    /// The prefix stands between the row's system message and its turns. A system message of its own wins.
    fn opening(&self, prompt: &Conversation) -> Conversation {
        let mut opening = prompt.clone();
        let system = opening.take_system();
        opening.messages.splice(..0, self.prefix.iter().cloned());
        opening.with_system(self.replies.custom_system_prompt.as_deref(), system)
    }
}

impl Blueprint for Options {
    fn load(
        &self,
        context: Context,
        held_out: &HeldOut,
    ) -> Result<Box<dyn Environment>, LoadError> {
        let data = self.data.clone();
        let read = move |row| data.conversation(&row)?.prompt(Ok);
        let built_in = crate::tasks::questions;
        let items = Items::load(&self.data, context, held_out, &[(BUILT_IN, &built_in)], read)?;
        Ok(Box::new(Prompts { options: self.clone(), context, items }))
    }

    fn data(&self) -> Option<&DataOptions> {
        Some(&self.data)
    }

    fn replies(&self) -> Option<&SamplingOptions> {
        Some(&self.replies)
    }

    fn longest_sequence(&self) -> u32 {
        let SamplingOptions { train_max_tokens, eval_max_tokens, max_token_length, .. } =
            self.replies;
        let parts = [self.max_prompt_tokens, train_max_tokens.max(eval_max_tokens)];
        let system = self.replies.custom_system_prompt.iter();
        let prefix = system.chain(self.prefix.iter().map(|message| &message.content));
        let prefix = prefix.map(|text| text.len() as u32).sum::<u32>();
        match [train_max_tokens, eval_max_tokens, self.max_prompt_tokens].contains(&0) {
            true => max_token_length,
            false => parts
                .into_iter()
                .fold(FRAME_TOKENS + prefix, u32::saturating_add)
                .min(max_token_length),
        }
    }

    fn metrics(&self, purpose: Purpose, results: &[TicketResult]) -> Metrics {
        let seen = Seen::<Observation>::new(results);
        let own = [
            (
                "completion_lengths",
                mean(seen.observations.iter().flat_map(|seen| seen.lengths.iter().copied())),
            ),
            ("skipped_items", seen.skipped),
        ];
        named(if purpose == Purpose::Training { "train" } else { "eval" }, own)
    }
}

struct Prompts {
    options: Options,
    context: Context,
    items: Items<Conversation>,
}

impl Prompts {
    async fn check_length(
        &self,
        prompt: &Conversation,
        policy: &Policy,
    ) -> Result<(), RolloutError> {
        let limit = self.options.max_prompt_tokens as usize;
        let text = String::from_iter(prompt.messages.iter().map(|message| &message.content[..]));
        if limit > 0 && policy.head(&text, limit).await?.0 != text {
            let why = format!("a prompt has over {limit} tokens; raise max_prompt_tokens");
            return Err(RolloutError::Skipped(why));
        }
        Ok(())
    }

    async fn roll_out(
        &self,
        purpose: Purpose,
        number: u64,
        mut policy: Policy,
    ) -> Result<Scored, RolloutError> {
        let replies = &self.options.replies;
        let mut sampling = replies.sampling(purpose);
        // The teacher is known to have room for this many.
        sampling.max_total_tokens = self.options.longest_sequence();
        let prompt = self.items.get(purpose, number).ok_or_else(RolloutError::missing_item)?;
        self.check_length(&prompt, &policy).await?;
        let chat = policy.chat(&self.options.opening(&prompt), replies.reply_prefix.as_deref());
        let messages = chat.messages.clone();
        let (members, logged) = if purpose == Purpose::Training {
            (replies.group_size, replies.logged_replies())
        } else {
            (1, 1)
        };
        let response = policy.generate(Kind::Chat(chat), &sampling, members).await?;
        let sample = |text: &str| json!({"messages": messages_json(&[&messages[..], &[message("assistant", text)]].concat())});
        let samples_json = response
            .completions
            .iter()
            .take(logged)
            .map(|reply| sample(&reply.text).to_string())
            .collect();
        let (group, report) =
            self.context.scored(response, &sampling, &vec![Some(0.0); members as usize]);
        let lengths =
            group.trajectories.iter().map(|trajectory| trajectory.tokens.len() as f64).collect();
        let observation_json = json!(Observation { lengths }).to_string();
        Ok(Scored {
            group: Some(group),
            report: Some(Report { observation_json, samples_json, ..report }),
        })
    }
}

#[tonic::async_trait]
impl Environment for Prompts {
    fn profile(&self) -> Profile {
        let replies = &self.options.replies;
        replies.profile(self.context, &replies.sampling(Purpose::Training), self.items.counts())
    }

    fn notes(&self) -> &[String] {
        &self.items.notes
    }

    fn preview(&self, purpose: Purpose, number: u64) -> Option<Value> {
        let prompt = self.items.get(purpose, number)?;
        Some(self.options.opening(&prompt).preview())
    }

    async fn train(&self, number: u64, policy: Policy) -> Result<Scored, RolloutError> {
        self.roll_out(Purpose::Training, number, policy).await
    }

    async fn evaluate(&self, item: u64, policy: Policy) -> Result<Report, RolloutError> {
        Ok(self.evaluate_with_ids(item, policy).await?.report.unwrap_or_default())
    }

    async fn evaluate_with_ids(&self, item: u64, policy: Policy) -> Result<Scored, RolloutError> {
        self.roll_out(Purpose::Evaluation, item, policy).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{ScriptedWorker, file_of, last_message, load};

    #[tokio::test]
    async fn a_prompt_is_shown_whole_or_skipped_and_the_teacher_rates_the_sampled_ids() {
        let said = |role, content| json!({"role": role, "content": content});
        let turns = [said("user", "a"), said("assistant", "b"), said("user", "end")];
        let file = file_of(json!([{"prompt": "0123456789"}, {"system": "s", "messages": turns}]));
        let prefix = [said("user", "A long preamble"), said("assistant", "Noted")];
        let options = json!({"train_dataset": file.path(), "teacher": "t", "max_prompt_tokens": 6, "convo_prefix": prefix});
        let (_, prompts) = load("distill", options);
        assert_eq!((prompts.profile().max_groups, prompts.profile().drop_flat_groups), (2, false));
        let shown = [&[said("system", "s")], &prefix[..], &turns].concat();
        assert_eq!(prompts.preview(Purpose::Training, 1).unwrap()["messages"], json!(shown));

        let worker = ScriptedWorker::start(|chat, _| Ok(last_message(chat).into())).await;
        let policy = worker.policy().with_pools(&worker.url, &[("t", &worker.url)]);
        let too_long = prompts.train(0, policy.clone()).await;
        assert!(
            matches!(too_long, Err(RolloutError::Skipped(why)) if why.contains("over 6 tokens"))
        );
        let group = prompts.train(1, policy).await.unwrap().group.unwrap();
        let expected = Vec::from_iter("end".bytes().map(|id| 0.5 + f32::from(id) / -100.0));
        assert_eq!(
            Vec::from_iter(group.trajectories.into_iter().map(|t| t.advantages)),
            vec![expected; 4]
        );
    }
}
