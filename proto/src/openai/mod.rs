//! OpenAI's chat protocol, for a worker's routes and for the endpoint that agents call.

mod chat;
mod unsupported;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tonic::{Code, Status};

pub use self::chat::ChatRequest;
pub use self::unsupported::refuse_all_but;

/// A value of two bytes can take hundreds once it is parsed.
pub const MAX_BODY_VALUES: usize = 1 << 21;

/// `stop`, in either of its forms.
#[derive(serde::Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
pub enum Stop {
    One(String),
    Many(Vec<String>),
}

impl Stop {
    pub fn strings(&self) -> impl Iterator<Item = String> {
        let all = match self {
            Self::One(stop) => std::slice::from_ref(stop),
            Self::Many(stops) => stops,
        };
        all.iter().filter(|stop| !stop.is_empty()).cloned()
    }
}

/// Where an end of `text` starts that more text could turn into one of `markers`.
pub fn unsure_from(text: &str, markers: &[impl AsRef<str>]) -> usize {
    let longest = markers.iter().map(|marker| marker.as_ref().len()).max().unwrap_or(0);
    let could_start = |&at: &usize| {
        text.get(at..)
            .is_some_and(|end| markers.iter().any(|marker| marker.as_ref().starts_with(end)))
    };
    (text.len().saturating_sub(longest)..text.len()).find(could_start).unwrap_or(text.len())
}

/// No more values than these can follow, wherever the strings are.
pub fn has_too_many_values(body: &[u8]) -> bool {
    body.iter().filter(|byte| b",[{".contains(byte)).count() > MAX_BODY_VALUES
}

/// A request's fields, without those that are null: clients send that for what they leave to the server.
pub fn fields(body: &[u8]) -> Result<Value, Status> {
    let mut fields: serde_json::Map<String, Value> =
        serde_json::from_slice(body).map_err(|error| {
            Status::invalid_argument(format!("the body is not a JSON object: {error}"))
        })?;
    fields.retain(|_, value| !value.is_null());
    Ok(fields.into())
}

/// The part of a request that `T` knows. An error names its field.
pub fn read<T: DeserializeOwned>(fields: &Value) -> Result<T, Status> {
    serde_path_to_error::deserialize(fields).map_err(|error| {
        Status::invalid_argument(match error.path().to_string() {
            path if path == "." => error.inner().to_string(),
            path => format!("`{path}`: {}", error.inner()),
        })
    })
}

/// The HTTP status and the body with which OpenAI would report it.
pub fn error(status: &Status) -> (u16, Value) {
    let code = match status.code() {
        Code::InvalidArgument | Code::OutOfRange | Code::FailedPrecondition => 400,
        Code::Unauthenticated => 401,
        Code::PermissionDenied => 403,
        Code::NotFound => 404,
        Code::AlreadyExists => 409,
        Code::ResourceExhausted => 429,
        Code::Unavailable => 503,
        _ => 500,
    };
    let kind = if code < 500 { "invalid_request_error" } else { "server_error" };
    (
        code,
        json!({"error": {"message": status.message(), "type": kind, "param": null, "code": code}}),
    )
}

/// What every answer and chunk has, beside its choices.
pub fn envelope(prefix: &str, object: &str, model: &str) -> Value {
    json!({
        "id": format!("{prefix}-{:032x}", rand::random::<u128>()),
        "object": object,
        "created": std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        "model": model,
    })
}

pub fn usage(prompt_tokens: usize, completion_tokens: usize) -> Value {
    let total_tokens = prompt_tokens + completion_tokens;
    json!({"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total_tokens})
}
