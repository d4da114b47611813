//! A client of an OpenAI-compatible `/chat/completions`.

mod address;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use rollcage_text::printable;
use serde_json::{Map, Value, json};
use ureq::http::{HeaderMap, Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder};
use url::Url;

use crate::LoadError;

const MAX_ANSWER_BYTES: u64 = 32 << 20;
/// The most that Azure gives.
const TOP_LOGPROBS: u32 = 5;

/// What messages call the model, and the settings that lead to it.
#[derive(Clone, Copy)]
pub(crate) struct Naming {
    pub(crate) whom: &'static str,
    pub(crate) url: &'static str,
    pub(crate) model: &'static str,
    pub(crate) key: &'static str,
}

#[derive(Clone, Default)]
pub(crate) struct Request {
    pub(crate) messages: Value,
    pub(crate) temperature: f32,
    /// 0 leaves it to the server.
    pub(crate) max_tokens: u32,
    /// Asked for, but done without if the server refuses.
    pub(crate) wants_logprobs: bool,
    pub(crate) other_fields: Map<String, Value>,
}

/// A model's reply.
pub(crate) struct Said {
    pub(crate) text: String,
    pub(crate) is_cut: bool,
    /// The server's whole answer.
    pub(crate) answer: Value,
}

pub(crate) struct Failure {
    pub(crate) why: String,
    /// Whether another attempt may work.
    pub(crate) may_pass: bool,
    /// Whether any other request might have failed alike.
    pub(crate) may_be_away: bool,
    /// How long the server asked to be left alone.
    pub(crate) wait: Option<Duration>,
}

impl Failure {
    pub(crate) fn lasting(why: String) -> Self {
        Self { why, may_pass: false, may_be_away: false, wait: None }
    }

    pub(crate) fn passing(why: String) -> Self {
        Self { may_pass: true, ..Self::lasting(why) }
    }

    pub(crate) fn unanswered(why: String) -> Self {
        Self { may_be_away: true, ..Self::passing(why) }
    }
}

pub(crate) struct Endpoint {
    naming: Naming,
    agent: Agent,
    url: Url,
    model: String,
    key: Option<String>,
    /// Reasoning models refuse `max_tokens`, `temperature` and `logprobs`. A model's name does not tell, so
    /// each is learnt from the first refusal.
    refuses_max_tokens: AtomicBool,
    refuses_temperature: AtomicBool,
    refuses_logprobs: AtomicBool,
}

/// `Retry-After` is either seconds or a date. OpenAI and Azure also give milliseconds.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let header = |name: &str| Some(headers.get(name)?.to_str().ok()?.trim());
    let seconds = |name| Duration::try_from_secs_f64(header(name)?.parse().ok()?).ok();
    let until_date = || {
        let date = httpdate::parse_http_date(header("retry-after")?).ok()?;
        Some(date.duration_since(SystemTime::now()).unwrap_or_default())
    };
    let exact = seconds("retry-after-ms").map(|wait| wait / 1000);
    exact.or_else(|| seconds("retry-after")).or_else(until_date)
}

/// Content may be a list of parts, among which the thinking is one.
fn text_of(content: &Value) -> String {
    match content {
        Value::String(text) => text.clone(),
        Value::Array(parts) => parts.iter().map(text_of).collect(),
        part if part["type"] == "text" || part["type"] == "output_text" => text_of(&part["text"]),
        _ => String::new(),
    }
}

/// Gateways that have already sent 200 put the error in the body, or in the choice.
fn error_in(answer: &Value) -> Option<&Value> {
    let places = [&answer["error"], &answer["choices"][0]["error"], &answer[0]["error"]];
    places.into_iter().find(|error| match error {
        Value::Object(fields) => !fields.is_empty(),
        Value::String(message) => !message.is_empty(),
        _ => false,
    })
}

/// The status that an error in a body stands for.
fn status_of(error: &Value) -> Option<StatusCode> {
    ["code", "status", "type"].into_iter().find_map(|field| match &error[field] {
        Value::String(name) if name.contains("rate_limit") => Some(StatusCode::TOO_MANY_REQUESTS),
        Value::String(name) if name == "server_error" => Some(StatusCode::INTERNAL_SERVER_ERROR),
        Value::String(digits) => digits.parse().ok(),
        number => number.to_string().parse().ok(),
    })
}

fn read_body(response: Response<Body>) -> Result<Response<String>, ureq::Error> {
    let (head, mut body) = response.into_parts();
    let text = body.with_config().limit(MAX_ANSWER_BYTES).read_to_string()?;
    Ok(Response::from_parts(head, text))
}

/// The parameters that a request does without.
struct Refused {
    temperature: bool,
    max_tokens: bool,
    logprobs: bool,
}

impl Refused {
    /// Whether `error` names one more.
    fn learn(&mut self, error: &str) -> bool {
        // Otherwise it may be the value that is too large.
        let is_unknown = error.contains("support") || error.contains("max_completion_tokens");
        if !self.max_tokens && error.contains("max_tokens") && is_unknown {
            self.max_tokens = true;
            return true;
        }
        if !self.temperature && error.contains("temperature") {
            self.temperature = true;
            return true;
        }
        if !self.logprobs && error.to_lowercase().contains("logprob") {
            self.logprobs = true;
            return true;
        }
        false
    }
}

impl Endpoint {
    pub(crate) fn new(
        naming: Naming,
        base: &str,
        model: &str,
        key_variable: Option<&str>,
        timeout: Duration,
    ) -> Result<Self, LoadError> {
        let key = key_variable.map(|name| {
            let key = std::env::var(name).ok().filter(|key| !key.trim().is_empty());
            key.ok_or_else(|| {
                LoadError(format!(
                    "the variable that {} names is not set; export it on every host",
                    naming.key
                ))
            })
        });
        let base = Url::parse(base)
            .map_err(|error| LoadError(format!("{} is not an address: {error}", naming.url)))?;
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .proxy(rollcage_hub::proxy_for(&base))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_global(Some(timeout));
        Ok(Self {
            naming,
            agent: config.build().into(),
            url: address::completions(base, model),
            model: model.into(),
            key: key.transpose()?.map(|key| key.trim().into()),
            refuses_max_tokens: false.into(),
            refuses_temperature: false.into(),
            refuses_logprobs: false.into(),
        })
    }

    pub(crate) async fn complete(self: &Arc<Self>, request: Request) -> Result<Said, Failure> {
        self.off_thread(move |endpoint| endpoint.negotiate(&request)).await
    }

    /// What `/models` says of the model. Null if the server has no such list.
    pub(crate) async fn listing(self: &Arc<Self>) -> Result<Value, Failure> {
        self.off_thread(|endpoint| {
            let mut url = endpoint.url.clone();
            url.set_path(&endpoint.url.path().replace("/chat/completions", "/models"));
            let answer = endpoint.authorised(endpoint.agent.get(url.as_str())).call();
            let response =
                answer.and_then(read_body).map_err(|error| endpoint.unanswered(&error))?;
            let answer: Value = serde_json::from_str(response.body()).unwrap_or_default();
            if matches!(response.status().as_u16(), 429 | 502..=504) {
                return Err(endpoint.failure(&response, &answer));
            }
            let mut models = answer["data"].as_array().into_iter().flatten();
            Ok(models.find(|model| model["id"] == endpoint.model).cloned().unwrap_or_default())
        })
        .await
    }

    async fn off_thread<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let endpoint = self.clone();
        let answer = tokio::task::spawn_blocking(move || work(&endpoint)).await;
        answer.map_err(|error| Failure::passing(error.to_string()))?
    }

    fn body(&self, request: &Request, refused: &Refused) -> Value {
        let mut body = Value::Object(request.other_fields.clone());
        body["model"] = self.model.clone().into();
        body["messages"] = request.messages.clone();
        if !refused.temperature {
            body["temperature"] = request.temperature.into();
        }
        if request.max_tokens > 0 {
            let field = if refused.max_tokens { "max_completion_tokens" } else { "max_tokens" };
            body[field] = request.max_tokens.into();
        }
        if request.wants_logprobs && !refused.logprobs {
            body["logprobs"] = true.into();
            body["top_logprobs"] = json!(TOP_LOGPROBS);
        }
        body
    }

    /// Blocks. Asks again without each parameter that is refused.
    fn negotiate(&self, request: &Request) -> Result<Said, Failure> {
        let mut refused = Refused {
            temperature: self.refuses_temperature.load(Ordering::Relaxed),
            max_tokens: self.refuses_max_tokens.load(Ordering::Relaxed),
            logprobs: self.refuses_logprobs.load(Ordering::Relaxed),
        };
        loop {
            let post = self
                .authorised(self.agent.post(self.url.as_str()))
                .content_type("application/json");
            let response = post.send(self.body(request, &refused).to_string()).and_then(read_body);
            let response = response.map_err(|error| self.unanswered(&error))?;
            let answer: Value = serde_json::from_str(response.body()).unwrap_or_default();
            let choice = &answer["choices"][0];
            let error = error_in(&answer);
            let has_reply = choice["message"].is_object() && choice["finish_reason"] != "error";
            if response.status().is_success() && has_reply && error.is_none() {
                self.remember(&refused);
                let text = text_of(&choice["message"]["content"]);
                return Ok(Said { text, is_cut: choice["finish_reason"] == "length", answer });
            }
            let failure = self.failure(&response, &answer);
            let complaint = error.map_or_else(|| response.body().clone(), Value::to_string);
            let is_refusal = error.is_some() || response.status().is_client_error();
            if !is_refusal || failure.may_be_away || !refused.learn(&complaint) {
                return Err(failure);
            }
        }
    }

    fn unanswered(&self, error: &ureq::Error) -> Failure {
        Failure::unanswered(format!(
            "{} at {} did not answer ({error})",
            self.naming.whom, self.url
        ))
    }

    fn authorised<B>(&self, mut request: RequestBuilder<B>) -> RequestBuilder<B> {
        if let Some(key) = &self.key {
            request = request.header("Authorization", format!("Bearer {key}"));
            // A token from Microsoft Entra is a JWT, and goes only as a bearer's.
            if address::is_azure(&self.url) && !key.starts_with("eyJ") {
                request = request.header("api-key", key);
            }
        }
        request
    }

    /// Only a request that succeeded without a parameter shows that it was the cause.
    fn remember(&self, refused: &Refused) {
        self.refuses_max_tokens.fetch_or(refused.max_tokens, Ordering::Relaxed);
        self.refuses_logprobs.fetch_or(refused.logprobs, Ordering::Relaxed);
        if refused.temperature && !self.refuses_temperature.swap(true, Ordering::Relaxed) {
            tracing::warn!("{} refuses a temperature, so its replies may vary", self.model);
        }
    }

    fn failure(&self, response: &Response<String>, answer: &Value) -> Failure {
        let error = error_in(answer);
        let message = error.and_then(|error| error["message"].as_str().or(error.as_str()));
        let mut detail = printable(&message.unwrap_or(response.body()).replace('\n', " "));
        if let Some(key) = &self.key {
            detail = detail.replace(key, "(the key)");
        }
        let mut status = response.status();
        if status.is_success() {
            status = error.and_then(status_of).unwrap_or(status);
        }
        let broke_off = error.is_some() || answer["choices"][0]["finish_reason"] == "error";
        let is_unexplained = status.is_success() && broke_off;
        let Naming { whom, url, model, key } = self.naming;
        let fix = match status.as_u16() {
            _ if is_unexplained => String::new(),
            401 | 403 => format!("; check {key}"),
            200..=399 | 404 => format!("; check {url}, which usually ends in /v1, and {model}"),
            _ => String::new(),
        };
        let may_be_away = status.is_server_error() || status == 429;
        Failure {
            why: format!("{whom} at {} answered {status} ({detail:.200}){fix}", self.url),
            may_pass: may_be_away || is_unexplained || matches!(status.as_u16(), 408 | 409),
            may_be_away,
            wait: retry_after(response.headers()),
        }
    }
}
