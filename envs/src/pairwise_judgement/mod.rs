//! The policy as a judge: it reads a question and lettered answers, and is rewarded for naming
//! the one that is known to be best.

mod builtin;
mod items;
mod metrics;
mod options;
mod prompt;
#[cfg(test)]
mod tests;
mod verdict;

use std::sync::{Mutex, PoisonError};

pub(crate) use metrics::{evaluation_metrics, training_metrics};
pub(crate) use options::Options;
use rollcage_proto::derive_seed;
use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{
    Chat, FinishReason, GenerateResponse, Profile, Report, Sampling, Scored, ScoredDataGroup,
};
use serde_json::json;

use self::items::{ItemSet, Purpose};
use self::metrics::{Observation, Reply};
use self::prompt::{Question, permutation};
use self::verdict::{OPEN_THINK, reward, split_thinking, verdict};
use crate::LoadError;
use crate::environment::{Context, Environment, RolloutError};
use crate::policy::Policy;

pub(crate) struct Judging {
    options: Options,
    context: Context,
    seed: u64,
    training: ItemSet,
    held_out: ItemSet,
    notes: Vec<String>,
    /// The latest epoch and its order of items.
    order: Mutex<Option<(u64, Vec<usize>)>>,
}

/// A question's completions, scored.
struct Judged {
    group: ScoredDataGroup,
    report: Report,
    prompt_text: String,
    /// Each reply as it was parsed, and its verdict.
    replies: Vec<(String, Option<char>)>,
}

fn shown(verdict: Option<char>) -> String {
    verdict.map_or("format_error".into(), String::from)
}

impl Judging {
    pub(crate) fn load(options: Options, context: Context) -> Result<Self, LoadError> {
        let load = |source: &Option<String>, purpose, choices, subsets| {
            source.as_ref().map_or(Ok(ItemSet::default()), |source| {
                ItemSet::load(source, purpose, choices, subsets)
            })
        };
        let training = load(&options.train_dataset, Purpose::Training, options.num_choices, None)?;
        let subsets = options.eval_categories.as_deref();
        let held_out =
            load(&options.eval_dataset, Purpose::Evaluation, options.eval_num_choices(), subsets)?;
        let notes = [&training.note, &held_out.note]
            .into_iter()
            .filter(|note| !note.is_empty())
            .cloned()
            .collect();
        Ok(Self {
            seed: options.seed.unwrap_or(context.seed),
            options,
            context,
            training,
            held_out,
            notes,
            order: Mutex::default(),
        })
    }

    /// Each epoch visits every item once, in an order of its own.
    fn training_question(&self, number: u64) -> Option<Question<'_>> {
        let items = &self.training.items;
        let epoch = number.checked_div(items.len() as u64)?;
        let mut latest = self.order.lock().unwrap_or_else(PoisonError::into_inner);
        latest.take_if(|(known, _)| *known != epoch);
        let (_, order) = latest.get_or_insert_with(|| {
            (epoch, permutation(items.len(), derive_seed("items", &[self.seed, epoch])))
        });
        let item = &items[order[(number % items.len() as u64) as usize]];
        // Each run of as many items as there are letters has every letter right once. Otherwise the
        // gradient of a small batch mostly chases whichever letter happened to be frequent in it.
        let choices = item.answers.len() as u64;
        let places =
            permutation(choices as usize, derive_seed("places", &[self.seed, number / choices]));
        let place = places[(number % choices) as usize];
        Some(Question::new(item, place, derive_seed("answers", &[self.seed, epoch, item.row])))
    }

    fn held_out_question(&self, index: u64) -> Option<Question<'_>> {
        let item = self.held_out.items.get(index as usize)?;
        let place =
            permutation(item.answers.len(), derive_seed("held-out places", &[self.seed, item.row]))
                [0];
        Some(Question::new(item, place, derive_seed("held-out answers", &[self.seed, item.row])))
    }

    async fn ask(
        &self,
        question: &Question<'_>,
        sampling: Sampling,
        count: u32,
        mut policy: Policy,
    ) -> Result<Judged, RolloutError> {
        let chat = Chat {
            messages: question.messages(&self.options),
            template_kwargs_json: policy
                .template_kwargs([("enable_thinking", self.options.thinking_mode.into())]),
            reply_prefix: self.options.reply_prefix().into(),
        };
        Ok(self.judge(
            question,
            &sampling,
            policy.generate(Kind::Chat(chat), &sampling, count).await?,
        ))
    }

    fn judge(
        &self,
        question: &Question,
        sampling: &Sampling,
        mut response: GenerateResponse,
    ) -> Judged {
        let Options { thinking_mode, verdict_only, .. } = self.options;
        let opened = thinking_mode && response.prompt_text.trim_end().ends_with(OPEN_THINK);
        let (start, end) =
            (if opened { OPEN_THINK } else { "" }, if verdict_only { "]]" } else { "" });
        let total_limit = sampling.max_total_tokens.min(self.context.context_length) as usize;
        let limit = (self.context.reply_limit(sampling) as usize)
            .min(total_limit.saturating_sub(response.prompt.len()));

        let (mut replies, mut observed) = (Vec::new(), Vec::new());
        for completion in &mut response.completions {
            let trajectory = completion.trajectory.get_or_insert_default();
            if verdict_only {
                // The one token is the whole reply, so nothing was cut off.
                trajectory.set_finish_reason(FinishReason::Stop);
            }
            let text = format!("{start}{}{}{end}", self.options.reply_prefix(), completion.text);
            let verdict = verdict(&text, question.answers.len(), thinking_mode);
            observed.push(Reply {
                verdict,
                tokens: trajectory.tokens.len(),
                characters: text.chars().count(),
                near_limit: !verdict_only && trajectory.tokens.len() * 100 > limit * 95,
                thought: split_thinking(&text)
                    .is_some_and(|(thinking, _)| !thinking.trim().is_empty()),
            });
            replies.push((text, verdict));
        }
        let observation = Observation {
            subset: question.item.subset.clone(),
            correct: question.correct,
            replies: observed,
            dataset_rows: self.held_out.rows,
            unusable_rows: self.held_out.skipped,
        };
        let scores =
            replies.iter().map(|(_, verdict)| reward(*verdict, question.correct)).collect();
        let mut prompt_text = std::mem::take(&mut response.prompt_text);
        prompt_text.truncate(prompt_text.rfind(start).unwrap_or(prompt_text.len()));
        let (group, report) = self.context.scored(response, sampling, scores);
        Judged {
            group,
            report: Report { observation_json: json!(observation).to_string(), ..report },
            prompt_text,
            replies,
        }
    }
}

fn missing_item() -> RolloutError {
    RolloutError::Failed("this host has no such item; give every host the same data".into())
}

#[tonic::async_trait]
impl Environment for Judging {
    fn profile(&self) -> Profile {
        let group_size = if self.training.items.is_empty() { 0 } else { self.options.group_size };
        Profile {
            group_size,
            weight: self.options.inference_weight,
            max_group_bytes: self
                .context
                .max_group_bytes(&self.options.train_sampling(), group_size),
            drop_flat_groups: self.options.ensure_scores_are_not_same,
            evaluation_items: self.held_out.items.len() as u64,
            min_batch_allocation: 0.0,
        }
    }

    fn notes(&self) -> &[String] {
        &self.notes
    }

    async fn train(&self, number: u64, policy: Policy) -> Result<Scored, RolloutError> {
        let (options, question) =
            (&self.options, self.training_question(number).ok_or_else(missing_item)?);
        let Judged { group, mut report, prompt_text, replies } =
            self.ask(&question, options.train_sampling(), options.group_size, policy).await?;
        let logged =
            usize::try_from(options.num_rollouts_per_group_for_logging).unwrap_or(usize::MAX);
        for (text, verdict) in replies.into_iter().take(logged) {
            let row = json!({
                "full_text": format!("{prompt_text}{text}"),
                "score": reward(verdict, question.correct),
                "ground_truth": question.correct,
                "predicted_judgment": shown(verdict),
                "question_info": question.item.prompt,
                "mode": if options.thinking_mode { "thinking" } else { "direct" },
                "dataset_item_id": question.item.id,
            });
            report.samples_json.push(row.to_string());
        }
        Ok(Scored { group: Some(group), report: Some(report) })
    }

    async fn evaluate(&self, item: u64, policy: Policy) -> Result<Report, RolloutError> {
        let (options, question) =
            (&self.options, self.held_out_question(item).ok_or_else(missing_item)?);
        let Judged { group, mut report, replies, .. } =
            self.ask(&question, options.eval_sampling(), 1, policy).await?;
        for ((text, verdict), trajectory) in replies.into_iter().zip(group.trajectories) {
            let asked = question
                .messages(options)
                .into_iter()
                .map(|m| json!({"role": m.role, "content": m.content}));
            let correct = verdict == Some(question.correct);
            let row = json!({
                "evaluation_mode": "choice",
                "dataset_item_id": question.item.id,
                "dataset_subset": question.item.subset,
                "question": question.item.prompt,
                "messages": Vec::from_iter(asked.chain([json!({"role": "assistant", "content": text})])),
                "answer_choices": std::collections::BTreeMap::from_iter(question.answers.iter().copied()),
                "num_choices": question.answers.len(),
                "ground_truth": question.correct,
                "predicted_judgment": shown(verdict),
                "score": u8::from(correct),
                "correct": correct,
                "format_compliant": verdict.is_some(),
                "finish_reason": if trajectory.is_truncated() { "length" } else { "stop" },
                "thinking_mode": options.thinking_mode,
            });
            report.samples_json.push(row.to_string());
        }
        Ok(report)
    }
}
