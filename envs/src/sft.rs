//! Conversations for supervised training. The loss is on the assistant's tokens alone.

use std::sync::Arc;

use rollcage_proto::statistics::{Estimate, by_prompt};
use rollcage_proto::v1::{Profile, Report, Sampling, Scored, ScoredDataGroup, TicketResult};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::LoadError;
use crate::context::Context;
use crate::data::{BUILT_IN, BuiltIn, Conversation, DataOptions, HeldOut, Items, Purpose, Row};
use crate::environment::{Blueprint, Environment};
use crate::error::RolloutError;
use crate::messages::messages_json;
use crate::metrics::{Metrics, Seen, named};
use crate::options::{OptionsError, Reader, section};
use crate::policy::Policy;

section! {
    struct Own {
        /// Longer conversations are skipped and counted; the model's context wins if it is shorter
        max_token_length: u32 = 16384,
        /// Replaces the whole system message
        custom_system_prompt: Option<String> = None,
    }
}

#[derive(Clone, Debug)]
struct Options {
    own: Own,
    data: DataOptions,
}

pub(crate) fn read(reader: &mut Reader) -> Result<Arc<dyn Blueprint>, OptionsError> {
    let columns = ["messages", "prompt", "completion"];
    let data = DataOptions::read_with(reader, Some(&columns), |defaults| defaults.epochs = 1)?;
    Ok(Arc::new(Options { own: reader.read()?, data }))
}

/// What a held-out conversation's replies cost the policy, in nats.
#[derive(Serialize, Deserialize)]
struct Observation {
    loss: f64,
    tokens: f64,
}

impl Blueprint for Options {
    fn load(
        &self,
        context: Context,
        held_out: &HeldOut,
    ) -> Result<Box<dyn Environment>, LoadError> {
        let options = self.clone();
        let read = move |row| options.item(&row);
        let items = Items::load(&self.data, context, held_out, &[(BUILT_IN, &built_in)], read)?;
        Ok(Box::new(Examples { max_tokens: self.own.max_token_length, context, items }))
    }

    fn data(&self) -> Option<&DataOptions> {
        Some(&self.data)
    }

    fn objective(&self) -> Option<&'static str> {
        Some("sft")
    }

    fn metrics(&self, purpose: Purpose, results: &[TicketResult]) -> Metrics {
        let seen = Seen::<Observation>::new(results);
        let of_row = |result: &TicketResult| {
            let report = result.report()?;
            let row: Observation = serde_json::from_str(&report.observation_json).ok()?;
            Some((report.prompt_key, row.loss, row.tokens))
        };
        let loss = Estimate::of_ratio(by_prompt(results.iter().filter_map(of_row)).into_iter());
        match purpose {
            Purpose::Training => named("train", [("skipped_items", seen.skipped)]),
            Purpose::Evaluation => named(
                "eval",
                [
                    ("loss", loss.value),
                    ("se/loss", loss.error.unwrap_or(f64::NAN)),
                    ("skipped_items", seen.skipped),
                ],
            ),
        }
    }

    /// The loss is a mean over tokens.
    fn item_scores(&self, _: &TicketResult) -> Metrics {
        Metrics::new()
    }
}

impl Options {
    fn item(&self, row: &Row) -> Result<Conversation, LoadError> {
        let example = self.data.conversation(row)?.example()?;
        Ok(example.with_system(self.own.custom_system_prompt.as_deref(), None))
    }
}

/// Replies in one fixed style, which a few steps teach.
fn built_in() -> BuiltIn {
    let BuiltIn { mut rows, held_out } = crate::tasks::questions();
    for row in &mut rows {
        row["completion"] = format!(
            "You asked: \"{}\" I will look it up.",
            row["prompt"].as_str().unwrap_or_default()
        )
        .into();
    }
    BuiltIn { rows, held_out }
}

/// For any type whose groups are single examples. `items` counts the training and the held-out ones.
pub(crate) fn profile(context: Context, items: [usize; 2]) -> Profile {
    Profile {
        group_size: u32::from(items[0] > 0),
        max_group_bytes: context.max_group_bytes(&Sampling::default(), 1),
        training_items: items[0] as u64,
        evaluation_items: items[1] as u64,
        ..Default::default()
    }
}

/// A transcribed conversation as a result, unless it is too long.
pub(crate) fn example(group: ScoredDataGroup, max_tokens: u32) -> Result<Scored, RolloutError> {
    let (prompt, rest) =
        (group.prompt.len(), group.trajectories.iter().map(|t| t.tokens.len()).sum::<usize>());
    if prompt + rest > max_tokens as usize {
        let why = format!(
            "a conversation has {} tokens; raise max_token_length from {max_tokens}",
            prompt + rest
        );
        return Err(RolloutError::Skipped(why));
    }
    let report = Report {
        completions: 1,
        prompt_tokens: prompt as u64,
        completion_tokens: rest as u64,
        ..Default::default()
    };
    Ok(Scored { group: Some(group), report: Some(report) })
}

struct Examples {
    max_tokens: u32,
    context: Context,
    items: Items<Conversation>,
}

impl Examples {
    async fn transcribe(
        &self,
        purpose: Purpose,
        number: u64,
        policy: &Policy,
    ) -> Result<Scored, RolloutError> {
        let item = self.items.get(purpose, number).ok_or_else(RolloutError::missing_item)?;
        let chat = policy.chat(&item, None);
        example(policy.transcribe(chat, Vec::new()).await?, self.max_tokens)
    }
}

#[tonic::async_trait]
impl Environment for Examples {
    fn profile(&self) -> Profile {
        profile(self.context, self.items.counts())
    }

    fn notes(&self) -> &[String] {
        &self.items.notes
    }

    fn preview(&self, purpose: Purpose, number: u64) -> Option<Value> {
        Some(self.items.get(purpose, number)?.preview())
    }

    fn held_out_prompt(&self, number: u64) -> Option<String> {
        let messages = self.items.get(Purpose::Evaluation, number)?.messages;
        Some(messages_json(messages.split_last()?.1).to_string())
    }

    async fn train(&self, number: u64, policy: Policy) -> Result<Scored, RolloutError> {
        self.transcribe(Purpose::Training, number, &policy).await
    }

    /// Its score is the mean log-probability of the assistant's tokens.
    async fn evaluate(&self, item: u64, policy: Policy) -> Result<Report, RolloutError> {
        let Scored { group, report } = self.transcribe(Purpose::Evaluation, item, &policy).await?;
        let (group, mut seen) = (group.unwrap_or_default(), Observation { loss: 0.0, tokens: 0.0 });
        for (trajectory, logprobs) in group.trajectories.iter().zip(policy.score(&group).await?) {
            for (_, logprob) in
                logprobs.into_iter().enumerate().filter(|(at, _)| trajectory.is_trained(*at))
            {
                (seen.loss, seen.tokens) = (seen.loss - f64::from(logprob), seen.tokens + 1.0);
            }
        }
        let scores = vec![(-seen.loss / seen.tokens) as f32];
        let example = self.items.get(Purpose::Evaluation, item).unwrap_or_default();
        let sample = json!({
            "question": example.last_from("user"),
            "example": example.last_from("assistant"),
            "score": scores[0],
        });
        Ok(Report {
            scores,
            samples_json: vec![sample.to_string()],
            observation_json: json!(seen).to_string(),
            ..report.unwrap_or_default()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::EnvironmentOptions;
    use crate::testing::{file_of, load};

    #[test]
    fn every_common_shape_of_row_gives_the_same_conversation() {
        let turns = json!([{"role": "user", "content": "Hi\n\nyou"}, {"role": "assistant", "content": "Hello"}]);
        let file = file_of(json!([
            {"Messages": [turns[0], turns[1], {"role": "user", "content": "unanswered"}]},
            {"conversations": [{"from": "human", "value": "Hi\n\nyou"}, {"from": "gpt", "value": "Hello"}]},
            {"prompt": "Hi\n\nyou", "completion": "Hello"},
            {"prompt": [turns[0]], "completion": [turns[1]]},
            {"instruction": "Hi", "input": "you", "output": "Hello"},
        ]));
        let (options, examples) = load("sft", json!({"train_dataset": file.path()}));
        assert!(options.objective() == Some("sft") && examples.profile().max_groups == 5);
        (0..5).for_each(|number| {
            assert_eq!(examples.preview(Purpose::Training, number).unwrap()["messages"], turns)
        });
    }

    #[test]
    fn a_row_with_nothing_to_learn_is_refused_with_its_place() {
        let file = file_of(json!([{"messages": [{"role": "user", "content": "c"}]}]));
        let error = EnvironmentOptions::parse("sft", &json!({"train_dataset": file.path()}))
            .unwrap()
            .preview(1)
            .unwrap_err();
        assert!(error.0.contains("item 1: the conversation needs"), "{error}");
    }
}
