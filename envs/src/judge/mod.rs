//! Getting a verdict out of a judge model, wherever it runs.
//!
//! `comparison` asks it which of some answers is the best.

mod comparison;

use std::num::{NonZeroU16, NonZeroU32};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rollcage_proto::FrozenModel;
use rollcage_proto::thinking::after_thinking;
use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{Chat, ChatMessage, Completion, Sampling};
use rollcage_transport::client::is_transient;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tonic::Status;

pub(crate) use self::comparison::Manner;
use crate::LoadError;
use crate::endpoint::{Endpoint, Failure, Naming, Request, Said};
use crate::messages::{message, messages_json};
use crate::options::{OptionsError, Reader, TIMEOUT_RULE, is_timeout, section};
use crate::policy::Policy;

/// A greedy judge that gave no verdict would give none again.
const RETRY_TEMPERATURE: f32 = 0.7;
const LONGEST_PROBE_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_WAIT: Duration = Duration::from_secs(300);
const NAMING: Naming =
    Naming { whom: "the judge", url: "judge_url", model: "judge_model", key: "judge_key_variable" };
const CUT_OFF: &str = "the judge's reply was cut off; raise judge_max_tokens";

section! {
    pub(crate) struct JudgeOptions {
        /// An OpenAI-compatible endpoint, such as http://localhost:8080/v1
        judge_url: Option<String> = None,
        /// The model to ask it for. Without judge_url, a frozen model beside the policy
        judge_model: Option<String> = None,
        /// The environment variable that holds its API key
        judge_key_variable: Option<String> = None,
        /// An inference worker's gRPC address. With no judge named, the run's untrained model judges
        judge_worker: Option<String> = None,
        /// Prefill `[[` and take the likeliest verdict, which a small judge needs. Not with judge_url
        pub(crate) judge_verdict_only: bool = false,
        /// The longest that the judge's reply may be
        pub(crate) judge_max_tokens: NonZeroU32 = const { NonZeroU32::new(1024).unwrap() },
        /// Requests in flight on a host
        judge_concurrency: NonZeroU16 = const { NonZeroU16::new(16).unwrap() },
        /// For one request
        timeout_seconds: f64 = 120.0,
        /// Attempts at a verdict, in all. In training, a judge that answers nothing at all is waited for
        max_retries: NonZeroU32 = const { NonZeroU32::new(3).unwrap() },
        /// Seconds before the second attempt. They double after that, and Retry-After wins
        retry_delay: f64 = 1.0,
    }
}

impl JudgeOptions {
    pub(crate) fn read(reader: &mut Reader) -> Result<Self, OptionsError> {
        let options: Self = reader.read()?;
        let (url, worker) = (options.judge_url.as_deref(), options.judge_worker.as_deref());
        let is_http = |url: &str| url.starts_with("http://") || url.starts_with("https://");
        // Building a client needs a runtime, which the reading of options does not have.
        let is_grpc =
            |url: &str| url.parse::<tonic::transport::Uri>().is_ok() && !url.contains('@');
        for (option, holds, rule) in [
            ("judge_url", url.is_none_or(is_http), "start with http:// or https://"),
            (
                "judge_model",
                url.is_none() || options.judge_model.is_some(),
                "be set with judge_url",
            ),
            (
                "judge_key_variable",
                url.is_some() || options.judge_key_variable.is_none(),
                "be set only with judge_url",
            ),
            (
                "judge_worker",
                options.judge_model.is_none() || worker.is_none(),
                "be left out when judge_url or judge_model is set",
            ),
            ("judge_worker", worker.is_none_or(is_grpc), "be like http://127.0.0.1:50052"),
            (
                "judge_verdict_only",
                url.is_none() || !options.judge_verdict_only,
                "be false when judge_url is set",
            ),
            ("timeout_seconds", is_timeout(options.timeout_seconds), TIMEOUT_RULE),
            ("retry_delay", (0.0..=3600.0).contains(&options.retry_delay), "be from 0 to 3600"),
        ] {
            reader.require(option, holds, rule);
        }
        Ok(options)
    }

    /// Whether the judge is reached at an address of its own, and is not among the run's workers.
    pub(crate) fn has_address(&self) -> bool {
        self.judge_url.is_some() || self.judge_worker.is_some()
    }

    pub(crate) fn has_model(&self) -> bool {
        self.judge_model.is_some()
    }

    /// With a frozen `model` as the judge.
    pub(crate) fn with_model(self, model: &str) -> Self {
        Self { judge_model: Some(model.into()), ..self }
    }

    pub(crate) fn load(&self) -> Result<Judge, LoadError> {
        let timeout = Duration::from_secs_f64(self.timeout_seconds);
        let key = self.judge_key_variable.as_deref();
        let model = self.judge_model.as_deref().unwrap_or_default();
        Ok(Judge {
            endpoint: self
                .judge_url
                .as_deref()
                .map(|url| Endpoint::new(NAMING, url, model, key, timeout).map(Arc::new))
                .transpose()?,
            worker: self.judge_worker.as_deref().map(Policy::of_worker),
            turns: Semaphore::new(self.judge_concurrency.get().into()),
            is_away: AtomicBool::new(false),
            timeout,
            options: self.clone(),
        })
    }
}

pub(crate) struct Judge {
    options: JudgeOptions,
    endpoint: Option<Arc<Endpoint>>,
    worker: Option<Policy>,
    turns: Semaphore,
    is_away: AtomicBool,
    timeout: Duration,
}

/// One attempt at an answer.
#[derive(Clone, Copy)]
struct Try {
    number: u32,
    temperature: f32,
}

/// The judge answered, but with nothing of use.
type Unreadable = &'static str;

/// The judge's last mark, if nothing but punctuation follows it. An earlier one may be a quotation,
/// and one in thinking that never ends is a draft.
pub(crate) fn final_mark(reply: &str, marks: &[&str]) -> Option<usize> {
    let (before, after) = after_thinking(reply).rsplit_once("]]")?;
    let mark = before.rsplit_once("[[")?.1;
    marks.iter().position(|known| *known == mark).filter(|_| !after.contains(char::is_alphanumeric))
}

impl Judge {
    pub(crate) fn frozen_model(&self) -> Option<FrozenModel> {
        let name = self.options.judge_model.clone().filter(|_| self.endpoint.is_none());
        name.map(|name| FrozenModel { name, adapter: None })
    }

    /// Which of `marks` the judge ends with. `policy` is the run's, if there is a run.
    pub(crate) async fn verdict(
        &self,
        messages: &[ChatMessage],
        marks: &[&str],
        policy: Option<&Policy>,
    ) -> Result<usize, String> {
        let read = |Said { text, is_cut, .. }| match is_cut {
            true => Err(CUT_OFF),
            false => final_mark(&text, marks).ok_or("the judge's reply did not end with a verdict"),
        };
        self.insist(policy, |this| async move {
            self.chat(messages, marks, policy, this).await.map(read)
        })
        .await
    }

    /// Its greedy reply, whatever that is.
    pub(crate) async fn reply(
        &self,
        messages: &[ChatMessage],
        policy: Option<&Policy>,
    ) -> Result<String, String> {
        self.insist(policy, |this| async move {
            Ok(Ok(self.chat(messages, &[], policy, this).await?.text))
        })
        .await
    }

    async fn insist<T, F>(
        &self,
        policy: Option<&Policy>,
        attempt: impl Fn(Try) -> F,
    ) -> Result<T, String>
    where
        F: Future<Output = Result<Result<T, Unreadable>, Failure>>,
    {
        let _waiting = policy.and_then(Policy::waiting_for_judge);
        // Held through the waits too, so that a judge that asks for a pause gets one.
        let _turn = self.turns.acquire().await;
        let first_delay = Duration::from_secs_f64(self.options.retry_delay);
        let mut delay = first_delay;
        let mut this = Try { number: 0, temperature: 0.0 };
        loop {
            this.number += 1;
            let failure = match attempt(this).await {
                Ok(Ok(answer)) => return Ok(answer),
                Ok(Err(why)) => {
                    this.temperature = RETRY_TEMPERATURE;
                    Failure { wait: Some(Duration::ZERO), ..Failure::passing(why.into()) }
                }
                Err(failure) => {
                    policy.iter().for_each(|policy| policy.complain(&failure.why));
                    failure
                }
            };
            if failure.may_pass && this.number < self.options.max_retries.get() {
                sleep(failure.wait.unwrap_or(delay).min(LONGEST_WAIT)).await;
                delay = delay.saturating_mul(2);
            } else if failure.may_be_away && self.was_away(policy).await {
                delay = first_delay;
                this.number = 0;
            } else {
                return Err(failure.why);
            }
        }
    }

    /// In training, waits until the judge answers a short question. False if it did so at once, since
    /// the failure was then the request's own.
    async fn was_away(&self, policy: Option<&Policy>) -> bool {
        if !policy.is_some_and(Policy::is_in_training) {
            return false;
        }
        let question = [message("user", "Answer with the word yes.")];
        let mut pauses = 0;
        while let Err(Failure { why, may_be_away: true, wait, .. }) =
            self.chat(&question, &[], policy, Try { number: 0, temperature: 0.0 }).await
        {
            if !self.is_away.swap(true, Ordering::Relaxed) {
                tracing::warn!("{why}; waiting for it");
            }
            pauses += 1;
            let pause = LONGEST_PROBE_PAUSE.min(Duration::from_millis(250) * pauses);
            sleep(wait.unwrap_or_default().clamp(pause, LONGEST_WAIT)).await;
        }
        self.is_away.store(false, Ordering::Relaxed);
        pauses > 0
    }

    /// The way to a judge that is not an endpoint.
    fn worker(&self, policy: Option<&Policy>, this: Try) -> Result<Policy, Failure> {
        let of_run = |policy: &Policy| {
            self.frozen_model().map_or_else(|| policy.untrained(), |model| policy.frozen(&model))
        };
        let worker = self.worker.clone().or_else(|| policy.map(of_run));
        let absent = || {
            Failure::lasting(
                "there is no judge outside a run; set judge_url or judge_worker".into(),
            )
        };
        Ok(worker.ok_or_else(absent)?.fork(this.number as usize))
    }

    async fn await_worker<T>(
        &self,
        call: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Failure> {
        let late = |_| {
            Failure::unanswered(format!(
                "the judge gave no answer in {:?}; check its worker, or raise timeout_seconds",
                self.timeout
            ))
        };
        timeout(self.timeout, call).await.map_err(late)?.map_err(|status| Failure {
            may_pass: is_transient(&status),
            may_be_away: is_transient(&status),
            ..Failure::passing(format!("the judge's worker refused: {}", status.message()))
        })
    }

    async fn chat(
        &self,
        messages: &[ChatMessage],
        marks: &[&str],
        policy: Option<&Policy>,
        this: Try,
    ) -> Result<Said, Failure> {
        let temperature = this.temperature;
        let max_tokens = self.options.judge_max_tokens.get();
        if let Some(endpoint) = &self.endpoint {
            let messages = messages_json(messages);
            return endpoint
                .complete(Request { messages, temperature, max_tokens, ..Default::default() })
                .await;
        }
        let mut chat = Chat { messages: messages.into(), ..Default::default() };
        let mut sampling =
            Sampling { temperature, max_new_tokens: max_tokens, ..Default::default() };
        let verdict_only = self.options.judge_verdict_only;
        if verdict_only {
            chat.template_kwargs_json = json!({"enable_thinking": false}).to_string();
            chat.reply_prefix = "[[".into();
            sampling.max_new_tokens = 1;
            sampling.allowed_texts = marks.iter().map(|&mark| mark.into()).collect();
        }
        let mut worker = self.worker(policy, this)?;
        let mut response =
            self.await_worker(worker.generate(Kind::Chat(chat), &sampling, 1)).await?;
        let Completion { trajectory, mut text, .. } =
            response.completions.pop().unwrap_or_default();
        if verdict_only {
            text += "]]";
        }
        let is_cut = !verdict_only && trajectory.unwrap_or_default().is_truncated();
        Ok(Said { text, is_cut, answer: Value::Null })
    }
}
