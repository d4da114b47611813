//! The policy as a judge: it reads a question and lettered answers, and is rewarded for naming
//! the one that is known to be best.

mod builtin;
mod evaluation;
mod items;
mod metrics;
mod near_miss;
mod options;
mod pacing;
mod pair;
mod prompt;
#[cfg(test)]
mod tests;
mod ties;
mod verdict;

use std::sync::Arc;
use std::time::Duration;

use rollcage_proto::judge::{Card, letters, verdict};
use rollcage_proto::thinking::split_thinking;
use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{
    Chat, ChatMessage, FinishReason, GenerateResponse, Profile, Report, Sampling, Scored,
    ScoredDataGroup, TicketResult,
};
use rollcage_proto::{derive_seed, thinking};
use serde_json::{Value, json};
use tonic::{Code, Status};

use self::items::{Item, ItemSet, Mode};
use self::metrics::{Asked, Observation, Reply};
use self::options::Options;
use self::pacing::Pacer;
use self::prompt::{Question, rating_messages};
use self::verdict::reward;
use crate::context::Context;
use crate::data::{BUILT_IN, DataOptions, HeldOut, Order, Purpose, Row, permutation};
use crate::environment::{Blueprint, Environment, Scorer};
use crate::error::RolloutError;
use crate::messages::{conversations, message, messages_json};
use crate::metrics::Metrics;
use crate::options::{OptionsError, Reader};
use crate::policy::Policy;
use crate::reply::may_think_unasked;
use crate::sampling::SamplingOptions;
use crate::{LoadError, sft, words};

pub(crate) fn read(reader: &mut Reader) -> Result<Arc<dyn Blueprint>, OptionsError> {
    Ok(Arc::new(Options::read(reader)?))
}

impl Blueprint for Options {
    fn load(
        &self,
        context: Context,
        held_out: &HeldOut,
    ) -> Result<Box<dyn Environment>, LoadError> {
        Ok(Box::new(Judging::load(self.clone(), context, held_out)?))
    }

    fn data(&self) -> Option<&DataOptions> {
        Some(&self.data)
    }

    fn metrics(&self, purpose: Purpose, results: &[TicketResult]) -> Metrics {
        match purpose {
            Purpose::Training if self.own.supervised => Metrics::new(),
            Purpose::Training => metrics::training_metrics(self, results),
            Purpose::Evaluation => metrics::evaluation_metrics(self, results),
        }
    }

    fn item_scores(&self, result: &TicketResult) -> Metrics {
        metrics::item_scores(self, result)
    }

    fn replies(&self) -> Option<&SamplingOptions> {
        Some(&self.replies)
    }

    fn objective(&self) -> Option<&'static str> {
        self.own.supervised.then_some("sft")
    }

    fn generation_parameters(&self) -> Value {
        let mut parameters = self.replies.evaluation_parameters();
        parameters["thinking_mode"] = self.own.thinking_mode.into();
        parameters
    }

    fn judge_card(&self) -> Option<Card> {
        Some(prompt::card(self))
    }

    fn scorer(&self) -> Result<Box<dyn Scorer>, LoadError> {
        Ok(Box::new(self.clone()))
    }
}

/// An item is the correct letter as `answer`, and `thinking` if the mode is not the options'.
#[tonic::async_trait]
impl Scorer for Options {
    async fn score(&self, item: &Row, completion: &str) -> Result<Value, LoadError> {
        let (choices, answer) = (self.own.num_choices, item.text(&["answer"])?.unwrap_or_default());
        let answer = letters(choices).find(|x| answer.trim().eq_ignore_ascii_case(&x.to_string()));
        let answer = answer.ok_or_else(|| {
            item.error(format!("the item's `answer` must be one of the first {choices} letters"))
        })?;
        let thinking = item.get("thinking")?.map_or(Some(self.own.thinking_mode), Value::as_bool);
        let thinking = thinking.ok_or_else(|| item.error("`thinking` must be true or false"))?;
        let verdict = verdict(&self.whole_reply(completion), choices, thinking);
        Ok(json!({"reward": reward(verdict, answer)}))
    }
}

struct Judging {
    options: Options,
    card: Card,
    context: Context,
    seed: u64,
    training: ItemSet,
    held_out: ItemSet,
    notes: Vec<String>,
    order: Order,
    pacer: Pacer,
}

/// A question's completions, scored.
struct Judged {
    group: ScoredDataGroup,
    report: Report,
    observation: Observation,
    prompt_text: String,
    /// Each reply as it was parsed, and its verdict.
    replies: Vec<(String, Option<char>)>,
}

fn shown(verdict: Option<char>) -> String {
    verdict.map_or("format_error".into(), String::from)
}

/// Whether the request itself is at fault, so that no attempt at it can work.
fn is_refusal(status: &Status) -> bool {
    matches!(status.code(), Code::OutOfRange | Code::InvalidArgument)
}

impl Judging {
    fn load(options: Options, context: Context, held_out: &HeldOut) -> Result<Self, LoadError> {
        let seed = options.data.seed(context);
        let rows = options.data.load(
            context,
            held_out,
            &[
                (BUILT_IN, &builtin::rows),
                (near_miss::NAME, &near_miss::rows),
                (words::NAME, &words::rows),
            ],
        )?;
        let training = ItemSet::new(rows.training, Purpose::Training, &options)?;
        let mut held_out = ItemSet::new(rows.held_out, Purpose::Evaluation, &options)?;
        options.data.limit_held_out(&mut held_out.items, seed);
        Ok(Self {
            notes: [&rows.notes[..], &training.notes, &held_out.notes].concat(),
            order: options.data.order(training.items.len(), context),
            pacer: Pacer::new(options.pacing.clone()),
            card: prompt::card(&options),
            options,
            context,
            seed,
            training,
            held_out,
        })
    }

    fn training_question(&self, number: u64) -> Option<Question> {
        let (epoch, index) = self.order.at(number)?;
        let item = self.training.items.get(index)?;
        // Each run of as many items as there are letters has every letter right once. Otherwise the
        // gradient of a small batch mostly chases whichever letter happened to be frequent in it.
        let choices = item.answers.len() as u64;
        let places =
            permutation(choices as usize, derive_seed("places", &[self.seed, number / choices]));
        let place = places[(number % choices) as usize];
        let seed = derive_seed("answers", &[self.seed, epoch, item.row]);
        Some(Question::new(item, place, seed))
    }

    fn held_out_question(&self, item: &Item) -> Question {
        let places =
            permutation(item.answers.len(), derive_seed("held-out places", &[self.seed, item.row]));
        Question::new(
            item.clone(),
            places[0],
            derive_seed("held-out answers", &[self.seed, item.row]),
        )
    }

    fn chat(&self, messages: Vec<ChatMessage>, reply_prefix: &str, policy: &Policy) -> Chat {
        let template_kwargs_json =
            policy.template_kwargs([("enable_thinking", self.card.thinking_mode.into())]);
        Chat { messages, template_kwargs_json, reply_prefix: reply_prefix.into() }
    }

    /// Every attempt has the same seed, so a retry changes no reply.
    async fn request(
        &self,
        (messages, reply_prefix): (Vec<ChatMessage>, &str),
        sampling: &Sampling,
        count: u32,
        policy: &Policy,
    ) -> Result<GenerateResponse, Status> {
        let own = &self.options.own;
        let chat = self.chat(messages, reply_prefix, policy);
        for _ in 1..own.max_retries.get() {
            match policy.clone().generate(Kind::Chat(chat.clone()), sampling, count).await {
                Err(status) if !is_refusal(&status) => {
                    tokio::time::sleep(Duration::from_secs_f64(own.retry_delay)).await;
                }
                answer => return answer,
            }
        }
        policy.clone().generate(Kind::Chat(chat), sampling, count).await
    }

    fn observation(&self, item: &Item, asked: Asked) -> Observation {
        let (subset, dataset_rows) = (item.subset.clone(), self.held_out.rows);
        Observation { subset, asked, dataset_rows, failed_requests: 0, rotations: None }
    }

    fn judge(
        &self,
        question: &Question,
        sampling: &Sampling,
        mut response: GenerateResponse,
    ) -> Judged {
        let own = &self.options.own;
        let total_limit = sampling.max_total_tokens.min(self.context.context_length) as usize;
        let limit = (self.context.reply_limit(sampling) as usize)
            .min(total_limit.saturating_sub(response.prompt.len()));

        let _scoring = tracing::info_span!("score");
        let (mut replies, mut observed) = (Vec::new(), Vec::new());
        let thinks_unasked = may_think_unasked(&response);
        for completion in &mut response.completions {
            let mut text = std::mem::take(&mut completion.text);
            if own.verdict_only && completion.trajectory.is_some() {
                text += "]]";
            }
            let trajectory = completion.trajectory.get_or_insert_default();
            if own.verdict_only {
                // The one token is the whole reply, so nothing was cut off.
                trajectory.set_finish_reason(FinishReason::Stop);
            }
            let verdict = self.card.verdict(thinks_unasked, &text, question.answers.len());
            observed.push(Reply {
                verdict,
                tokens: trajectory.tokens.len(),
                characters: text.chars().count(),
                near_limit: !own.verdict_only && trajectory.tokens.len() * 100 > limit * 95,
                thought: split_thinking(&text)
                    .is_some_and(|(thinking, _)| !thinking.trim().is_empty()),
            });
            replies.push((text, verdict));
        }
        let asked = Asked::Choice { correct: question.correct, replies: observed };
        let scores =
            Vec::from_iter(replies.iter().map(|(_, v)| Some(reward(*v, question.correct))));
        let mut prompt_text = std::mem::take(&mut response.prompt_text);
        if !own.verdict_only {
            // Each reply starts with it.
            prompt_text.truncate(prompt_text.len() - thinking::left_open(&prompt_text).len());
        }
        let (group, report) = self.context.scored(response, sampling, &scores);
        Judged {
            group,
            report,
            observation: self.observation(&question.item, asked),
            prompt_text,
            replies,
        }
    }

    /// The question with its right verdict, as the policy would have to write it.
    async fn example(&self, question: &Question, policy: &Policy) -> Result<Scored, RolloutError> {
        let (options, letter) = (&self.options, question.correct);
        let (reply_prefix, verdict) = (options.reply_prefix().to_owned(), format!("[[{letter}]]"));
        let reply = match options.own.verdict_only {
            true => letter.to_string(),
            false => verdict.strip_prefix(&reply_prefix).unwrap_or(&verdict).to_owned(),
        };
        let messages = [question.messages(options), vec![message("assistant", reply)]].concat();
        let template_kwargs_json = policy.template_kwargs([("enable_thinking", false.into())]);
        let allowed = options.sampling(Purpose::Training).allowed_texts;
        let group = policy
            .transcribe(Chat { messages, template_kwargs_json, reply_prefix }, allowed)
            .await?;
        sft::example(group, options.replies.max_token_length)
    }

    async fn ask(
        &self,
        question: &Question,
        purpose: Purpose,
        policy: &Policy,
    ) -> Result<Judged, Status> {
        let (options, sampling) = (&self.options, self.options.sampling(purpose));
        let count = if purpose == Purpose::Training { options.replies.group_size } else { 1 };
        let prompt = (question.messages(options), options.reply_prefix());
        Ok(self.judge(question, &sampling, self.request(prompt, &sampling, count, policy).await?))
    }
}

#[tonic::async_trait]
impl Environment for Judging {
    fn profile(&self) -> Profile {
        let items = [self.training.items.len(), self.held_out.items.len()];
        match self.options.own.supervised {
            true => sft::profile(self.context, items),
            false => self.options.replies.profile(
                self.context,
                &self.options.sampling(Purpose::Training),
                items,
            ),
        }
    }

    fn notes(&self) -> &[String] {
        &self.notes
    }

    fn preview(&self, purpose: Purpose, number: u64) -> Option<Value> {
        let question = match (purpose, &self.held_out.items.get(number as usize)) {
            (Purpose::Training, _) => self.training_question(number)?,
            (_, Some(item @ Item { mode: Mode::Choice, .. })) => self.held_out_question(item),
            (_, Some(Item { mode: Mode::Ties { .. }, id, prompt, answers, .. })) => {
                let messages = rating_messages(&self.options, prompt, &answers[0]);
                return Some(json!({"messages": messages_json(&messages), "item": {"id": id}}));
            }
            _ => return None,
        };
        Some(json!({
            "messages": messages_json(&question.messages(&self.options)),
            "reply_prefix": self.options.reply_prefix(),
            "item": {"id": question.item.id, "answer": question.correct},
        }))
    }

    fn held_out_item(&self, number: u64) -> Option<Value> {
        let item = self.held_out.items.get(number as usize)?;
        Some(json!([item.prompt, item.answers]))
    }

    fn held_out_prompt(&self, number: u64) -> Option<String> {
        Some(self.held_out.items.get(number as usize)?.prompt)
    }

    async fn train(&self, number: u64, policy: Policy) -> Result<Scored, RolloutError> {
        let question = self.training_question(number).ok_or_else(RolloutError::missing_item)?;
        if self.options.own.supervised {
            return self.example(&question, &policy).await;
        }
        let _room = self.pacer.start_group(policy.worker_count()).await;
        let Judged { group, mut report, observation, prompt_text, replies } =
            self.ask(&question, Purpose::Training, &policy).await?;
        report.observation_json = json!(observation).to_string();
        if policy.wants_conversations {
            let prompt = self.chat(question.messages(&self.options), "", &policy);
            let replies = replies.iter().map(|(text, _)| vec![message("assistant", text)]);
            report.conversations = Some(conversations(&prompt, replies));
        }
        for (text, verdict) in replies.into_iter().take(self.options.replies.logged_replies()) {
            let row = json!({
                "full_text": format!("{prompt_text}{text}"),
                "completion": text,
                "score": reward(verdict, question.correct),
                "ground_truth": question.correct,
                "predicted_judgment": shown(verdict),
                "question_info": question.item.prompt,
                "mode": if self.options.own.thinking_mode { "thinking" } else { "direct" },
                "dataset_item_id": question.item.id,
            });
            report.samples_json.push(row.to_string());
        }
        Ok(Scored { group: Some(group), report: Some(report) })
    }

    async fn evaluate(&self, item: u64, policy: Policy) -> Result<Report, RolloutError> {
        let item = self.held_out.items.get(item as usize).ok_or_else(RolloutError::missing_item)?;
        let _room = self.pacer.start_evaluation().await;
        self.evaluate_item(&item, &policy).await
    }
}
