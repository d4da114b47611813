//! Evaluating one held-out row, and its line in the sample log.

use std::collections::BTreeMap;

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use rollcage_proto::v1::{Completion, GenerateResponse, Report};
use serde_json::{Value, json};
use tonic::Status;

use super::items::{Item, Mode};
use super::metrics::{Asked, Observation, Rotations};
use super::prompt::{Question, place_of, rating_messages};
use super::ties::{Key, Rated, rating};
use super::{Judged, Judging, is_refusal, shown};
use crate::data::Purpose;
use crate::error::RolloutError;
use crate::messages::{finish_reason, message, messages_json};
use crate::policy::Policy;
use crate::reply::may_think_unasked;
use rollcage_proto::thinking::split_thinking;

const RATINGS_AT_ONCE: usize = 8;
/// The finish reason of a request that failed every attempt, which counts as an empty reply.
const FAILED: &str = "error";

struct Evaluated {
    report: Report,
    observation: Observation,
    correct: bool,
    compliant: bool,
    /// The columns of the sample that depend on its mode.
    details: Value,
}

/// `None` for a request that failed every attempt.
fn unless_failed<T>(answer: Result<T, Status>) -> Result<Option<T>, RolloutError> {
    match answer {
        Ok(answer) => Ok(Some(answer)),
        Err(status) if is_refusal(&status) => Err(status.into()),
        Err(status) => {
            tracing::warn!("a held-out request failed every attempt: {}", status.message());
            Ok(None)
        }
    }
}

impl Judging {
    pub(super) async fn evaluate_item(
        &self,
        item: &Item,
        policy: &Policy,
    ) -> Result<Report, RolloutError> {
        let (mode, evaluated) = match item.mode {
            Mode::Choice => ("choice", self.choose(item, policy).await?),
            Mode::Ties { key, right } => ("ties", self.rate(item, key, right, policy).await?),
            Mode::Unusable => return Ok(Report { is_uncounted: true, ..Default::default() }),
        };
        let Evaluated { report, observation, correct, compliant, details } = evaluated;
        let mut row = json!({
            "evaluation_mode": mode,
            "dataset_item_id": item.id,
            "dataset_subset": item.subset,
            "question": item.prompt,
            "score": u8::from(correct),
            "correct": correct,
            "format_compliant": compliant,
            "thinking_mode": self.options.own.thinking_mode,
        });
        details
            .as_object()
            .into_iter()
            .flatten()
            .for_each(|(name, value)| row[name] = value.clone());
        // A failure counts in the metrics' denominators, but it is no reward.
        let reward = (observation.failed_requests == 0).then_some(if correct { 1.0 } else { -1.0 });
        Ok(Report {
            scores: Vec::from_iter(reward),
            observation_json: json!(observation).to_string(),
            samples_json: vec![row.to_string()],
            ..report
        })
    }

    async fn choose(&self, item: &Item, policy: &Policy) -> Result<Evaluated, RolloutError> {
        let question = self.held_out_question(item);
        let judged = unless_failed(self.ask(&question, Purpose::Evaluation, policy).await)?;
        let failed = judged.is_none();
        let Judged { group, report, mut observation, replies, .. } = judged.unwrap_or_else(|| {
            let empty =
                GenerateResponse { completions: vec![Completion::default()], ..Default::default() };
            self.judge(&question, &self.options.sampling(Purpose::Evaluation), empty)
        });
        observation.failed_requests = failed.into();
        let (text, verdict) = replies.into_iter().next().unwrap_or_default();
        let mut messages = question.messages(&self.options);
        messages.push(message("assistant", &text));
        let mut details = json!({
            "messages": messages_json(&messages),
            "answer_choices": BTreeMap::from_iter(question.answers.iter().cloned()),
            "num_choices": question.answers.len(),
            "ground_truth": question.correct,
            "predicted_judgment": shown(verdict),
            "finish_reason": group.trajectories.first().filter(|_| !failed).map_or(FAILED, finish_reason),
        });
        if self.options.own.eval_all_rotations && !failed {
            observation.rotations = unless_failed(self.rotate(&question, verdict, policy).await)?;
            observation.failed_requests += u32::from(observation.rotations.is_none());
            let letter = |pick: &Option<usize>| shown(pick.map(|place| question.answers[place].0));
            let picks = observation.rotations.iter().flat_map(|rotations| &rotations.picks);
            details["rotation_judgments"] = picks.map(letter).collect();
        }
        if self.options.own.thinking_mode {
            let parts = split_thinking(&text);
            details["thinking_content"] = json!(parts.map(|(thinking, _)| thinking.trim()));
            details["response_after_think"] =
                json!(parts.map_or(&text[..], |(_, rest)| rest.trim()));
        }
        let (correct, compliant) = (verdict == Some(question.correct), verdict.is_some());
        Ok(Evaluated { report, observation, correct, compliant, details })
    }

    /// Asks `question` in its other rotations. `first` is the verdict on it as it stands.
    async fn rotate(
        &self,
        question: &Question,
        first: Option<char>,
        policy: &Policy,
    ) -> Result<Rotations, Status> {
        let count = question.answers.len();
        let others = try_join_all((1..count).map(|places| async move {
            let judged = self
                .ask(&question.rotated(places), Purpose::Evaluation, &policy.fork(places))
                .await?;
            let verdict = judged.replies.first().and_then(|(_, verdict)| *verdict);
            Ok::<_, Status>(verdict.map(|letter| (place_of(letter) + places) % count))
        }));
        let picks = [vec![first.map(place_of)], others.await?].concat();
        Ok(Rotations { right: place_of(question.correct), picks })
    }

    async fn rate(
        &self,
        item: &Item,
        key: Key,
        right: usize,
        policy: &Policy,
    ) -> Result<Evaluated, RolloutError> {
        let sampling = &self.options.replies.sampling(Purpose::Evaluation);
        let requests = stream::iter(0..item.answers.len()).map(|index| async move {
            let messages = rating_messages(&self.options, &item.prompt, &item.answers[index]);
            unless_failed(self.request((messages, ""), sampling, 1, &policy.fork(index)).await)
        });
        let responses: Vec<_> = requests.buffered(RATINGS_AT_ONCE).try_collect().await?;

        let (mut report, mut ratings, mut data) = (Report::default(), Vec::new(), Vec::new());
        for (index, response) in responses.iter().enumerate() {
            let mut text = String::new();
            let mut judged = "";
            let mut reason = FAILED;
            if let Some(response @ GenerateResponse { prompt, completions, .. }) = response
                && let [Completion { trajectory: Some(trajectory), text: sampled, .. }] =
                    &completions[..]
            {
                text.clone_from(sampled);
                reason = finish_reason(trajectory);
                judged = self.card.past_forced_thinking(may_think_unasked(response), sampled);
                report.completions += 1;
                report.truncated += u32::from(trajectory.is_truncated());
                report.prompt_tokens += prompt.len() as u64;
                report.completion_tokens += trajectory.tokens.len() as u64;
            }
            ratings.push(rating(judged, self.options.own.thinking_mode));
            data.push(json!({
                "response": item.answers[index],
                "is_correct": index < right,
                "rating": ratings[index],
                "model_judgment": text,
                "finish_reason": reason,
            }));
        }
        let details = json!({
            "ratings": ratings,
            "num_correct": right,
            "num_incorrect": ratings.len() - right,
            "total_responses": ratings.len(),
            "response_data": data,
        });
        let rated = Rated { key, wrong: ratings.split_off(right), right: ratings };
        let (correct, compliant) = (rated.is_correct(), rated.is_compliant());
        let failed_requests = responses.len() as u32 - report.completions;
        let observation =
            Observation { failed_requests, ..self.observation(item, Asked::Ties(rated)) };
        Ok(Evaluated { report, observation, correct, compliant, details })
    }
}
