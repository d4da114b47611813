//! Getting a verdict out of a judge model, wherever it runs.

use std::num::{NonZeroU16, NonZeroU32};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rollcage_proto::FrozenModel;
use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{Chat, ChatMessage, Completion, Sampling};
use rollcage_transport::client::is_transient;
use serde_json::json;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::endpoint::Endpoint;
use crate::LoadError;
use crate::messages::{message, messages_json};
use crate::options::{OptionsError, Reader, TIMEOUT_RULE, is_timeout, section};
use crate::policy::Policy;
use crate::reply::after_thinking;

/// A greedy judge that gave no verdict would give none again.
const RETRY_TEMPERATURE: f32 = 0.7;
const LONGEST_PROBE_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_WAIT: Duration = Duration::from_secs(300);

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
        judge_max_tokens: NonZeroU32 = const { NonZeroU32::new(1024).unwrap() },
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

/// A judge's reply.
pub(super) struct Said {
    pub(super) text: String,
    pub(super) is_cut: bool,
}

pub(super) struct Failure {
    pub(super) why: String,
    /// Whether another attempt may work.
    pub(super) may_pass: bool,
    /// Whether any other request might have failed alike.
    pub(super) may_be_away: bool,
    /// How long the judge asked to be left alone.
    pub(super) wait: Option<Duration>,
}

impl Failure {
    pub(super) fn passing(why: String) -> Self {
        Self { why, may_pass: true, may_be_away: false, wait: None }
    }

    pub(super) fn unanswered(why: String) -> Self {
        Self { may_be_away: true, ..Self::passing(why) }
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

    pub(crate) fn load(&self) -> Result<Judge, LoadError> {
        let timeout = Duration::from_secs_f64(self.timeout_seconds);
        let key = self.judge_key_variable.as_deref();
        let model = self.judge_model.as_deref().unwrap_or_default();
        Ok(Judge {
            endpoint: self
                .judge_url
                .as_deref()
                .map(|url| Endpoint::new(url, model, key, timeout).map(Arc::new))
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
        let read = |Said { text, is_cut }| match is_cut {
            true => Err("the judge's reply was cut off; raise judge_max_tokens"),
            false => final_mark(&text, marks).ok_or("the judge's reply did not end with a verdict"),
        };
        self.ask(messages, marks, policy, read).await
    }

    /// Its greedy reply, whatever that is.
    pub(crate) async fn reply(
        &self,
        messages: &[ChatMessage],
        policy: Option<&Policy>,
    ) -> Result<String, String> {
        self.ask(messages, &[], policy, |said| Ok(said.text)).await
    }

    async fn ask<T>(
        &self,
        messages: &[ChatMessage],
        marks: &[&str],
        policy: Option<&Policy>,
        read: impl Fn(Said) -> Result<T, &'static str>,
    ) -> Result<T, String> {
        // Held through the waits too, so that a judge that asks for a pause gets one.
        let _turn = self.turns.acquire().await;
        let first_delay = Duration::from_secs_f64(self.options.retry_delay);
        let (mut delay, mut temperature, mut attempts) = (first_delay, 0.0, 0);
        loop {
            attempts += 1;
            let reply = self.attempt(messages, marks, policy, attempts, temperature).await;
            let failure = match reply.map(&read) {
                Ok(Ok(answer)) => return Ok(answer),
                Ok(Err(why)) => {
                    temperature = RETRY_TEMPERATURE;
                    Failure { wait: Some(Duration::ZERO), ..Failure::passing(why.into()) }
                }
                Err(failure) => failure,
            };
            if failure.may_pass && attempts < self.options.max_retries.get() {
                sleep(failure.wait.unwrap_or(delay).min(LONGEST_WAIT)).await;
                delay = delay.saturating_mul(2);
            } else if failure.may_be_away && self.was_away(marks, policy).await {
                (delay, attempts) = (first_delay, 0);
            } else {
                return Err(failure.why);
            }
        }
    }

    /// In training, waits until the judge answers a short question. False if it did so at once, since
    /// the failure was then the request's own.
    async fn was_away(&self, marks: &[&str], policy: Option<&Policy>) -> bool {
        if !policy.is_some_and(Policy::is_in_training) {
            return false;
        }
        let (question, mut pauses) = ([message("user", "Answer with the word yes.")], 0);
        while let Err(Failure { why, may_be_away: true, wait, .. }) =
            self.attempt(&question, marks, policy, 0, 0.0).await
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

    async fn attempt(
        &self,
        messages: &[ChatMessage],
        marks: &[&str],
        policy: Option<&Policy>,
        number: u32,
        temperature: f32,
    ) -> Result<Said, Failure> {
        if let Some(endpoint) = &self.endpoint {
            return self.ask_endpoint(endpoint.clone(), messages, temperature).await;
        }
        let of_run = |policy: &Policy| {
            self.frozen_model().map_or_else(|| policy.untrained(), |model| policy.frozen(&model))
        };
        let worker = self.worker.clone().or_else(|| policy.map(of_run)).ok_or_else(|| Failure {
            may_pass: false,
            ..Failure::passing(
                "there is no judge outside a run; set judge_url or judge_worker".into(),
            )
        })?;
        self.ask_worker(worker.fork(number as usize), messages, marks, temperature).await
    }

    async fn ask_endpoint(
        &self,
        endpoint: Arc<Endpoint>,
        messages: &[ChatMessage],
        temperature: f32,
    ) -> Result<Said, Failure> {
        let messages = messages_json(messages);
        let max_tokens = self.options.judge_max_tokens.get();
        let complete = move || endpoint.complete(&messages, temperature, max_tokens);
        let answer = tokio::task::spawn_blocking(complete).await;
        answer.map_err(|error| Failure::passing(error.to_string()))?
    }

    async fn ask_worker(
        &self,
        mut worker: Policy,
        messages: &[ChatMessage],
        marks: &[&str],
        temperature: f32,
    ) -> Result<Said, Failure> {
        let mut chat = Chat { messages: messages.into(), ..Default::default() };
        let mut sampling = Sampling {
            temperature,
            max_new_tokens: self.options.judge_max_tokens.get(),
            ..Default::default()
        };
        let verdict_only = self.options.judge_verdict_only;
        if verdict_only {
            chat.template_kwargs_json = json!({"enable_thinking": false}).to_string();
            (chat.reply_prefix, sampling.max_new_tokens) = ("[[".into(), 1);
            sampling.allowed_texts = marks.iter().map(|&mark| mark.into()).collect();
        }
        let answer = timeout(self.timeout, worker.generate(Kind::Chat(chat), &sampling, 1)).await;
        let late = |_| {
            Failure::unanswered(format!(
                "the judge gave no answer in {:?}; check its worker, or raise timeout_seconds",
                self.timeout
            ))
        };
        let mut response = answer.map_err(late)?.map_err(|status| Failure {
            may_pass: is_transient(&status),
            may_be_away: is_transient(&status),
            ..Failure::passing(format!("the judge's worker refused: {}", status.message()))
        })?;
        let Completion { trajectory, text, .. } = response.completions.pop().unwrap_or_default();
        Ok(match verdict_only {
            true => Said { text: format!("{text}]]"), is_cut: false },
            false => Said { text, is_cut: trajectory.unwrap_or_default().is_truncated() },
        })
    }
}
