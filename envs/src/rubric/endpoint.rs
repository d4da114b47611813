//! A client of an OpenAI-compatible `/chat/completions`.

use std::time::{Duration, SystemTime};

use serde_json::Value;
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

use super::judge::{Failure, Said};
use crate::LoadError;

const MAX_ANSWER_BYTES: u64 = 8 << 20;

#[derive(Clone)]
pub(super) struct Endpoint {
    agent: Agent,
    url: String,
    key: Option<String>,
}

/// It is either seconds or a date.
fn retry_after(header: &str) -> Option<Duration> {
    let seconds = header.trim().parse().ok().and_then(|s| Duration::try_from_secs_f64(s).ok());
    let date = || httpdate::parse_http_date(header.trim()).ok();
    seconds.or_else(|| Some(date()?.duration_since(SystemTime::now()).unwrap_or_default()))
}

impl Endpoint {
    pub(super) fn new(
        base: &str,
        key_variable: Option<&str>,
        timeout: Duration,
    ) -> Result<Self, LoadError> {
        let key = key_variable.map(|name| {
            let key = std::env::var(name).ok().filter(|key| !key.trim().is_empty());
            key.ok_or_else(|| LoadError("the variable that judge_key_variable names is not set; export it on every host".into()))
        });
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_global(Some(timeout));
        let base = base.trim_end_matches('/').trim_end_matches("/chat/completions");
        Ok(Self {
            agent: config.build().into(),
            url: format!("{base}/chat/completions"),
            key: key.transpose()?,
        })
    }

    /// Blocks.
    pub(super) fn complete(&self, body: &Value) -> Result<Said, Failure> {
        let mut request = self.agent.post(&self.url).content_type("application/json");
        if let Some(key) = &self.key {
            request = request.header("Authorization", format!("Bearer {}", key.trim()));
        }
        let unreachable = |error| {
            Failure::unanswered(format!("the judge at {} did not answer ({error})", self.url))
        };
        let mut response = request.send(body.to_string()).map_err(unreachable)?;
        let text = response
            .body_mut()
            .with_config()
            .limit(MAX_ANSWER_BYTES)
            .read_to_string()
            .map_err(unreachable)?;
        let answer: Value = serde_json::from_str(&text).unwrap_or_default();
        let (status, choice) = (response.status(), &answer["choices"][0]);
        if status.is_success() && choice["message"].is_object() {
            let text = choice["message"]["content"].as_str().unwrap_or_default();
            return Ok(Said { text: text.into(), is_cut: choice["finish_reason"] == "length" });
        }

        let mut detail = answer["error"]["message"].as_str().unwrap_or(&text).replace('\n', " ");
        self.key.iter().for_each(|key| detail = detail.replace(key.trim(), "(the key)"));
        let fix = match status.as_u16() {
            401 | 403 => "; check judge_key_variable",
            200..=399 | 404 => "; check judge_url, which usually ends in /v1, and judge_model",
            _ => "",
        };
        let header = response.headers().get("retry-after").and_then(|value| value.to_str().ok());
        Err(Failure {
            why: format!("the judge at {} answered {status} ({detail:.200}){fix}", self.url),
            may_pass: status.is_server_error() || matches!(status.as_u16(), 408 | 409 | 429),
            may_be_away: status.is_server_error() || status == 429,
            wait: header.and_then(retry_after),
        })
    }
}
