//! The routes that OpenAI, vLLM, SGLang and TRL clients use.

mod adapters;
mod chat;
mod completions;
mod generate;
mod generation;
mod models;
mod options;
mod text;
mod tools;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, Request, State};
use axum::http::{StatusCode, header};
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use futures::{Stream, StreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tonic::{Code, Status};

use crate::InferenceWorker;
use crate::request::invalid;

const MAX_BODY_BYTES: usize = 32 << 20;

#[derive(Default)]
pub struct HttpSettings {
    pub model_name: String,
    /// The folder of the adapter that the worker starts with.
    pub adapter: Option<PathBuf>,
    /// The LoRA routes refuse an adapter that was trained on a base with another fingerprint.
    pub base_fingerprint: Option<String>,
    /// The folder under which the LoRA routes may read adapters. With `None` they refuse.
    pub adapter_root: Option<PathBuf>,
}

struct Api {
    worker: Arc<InferenceWorker>,
    settings: HttpSettings,
    adapters: Mutex<adapters::Loaded>,
}

type Shared = State<Arc<Api>>;
type Reply = Result<Response, Failure>;

pub(crate) fn router(worker: Arc<InferenceWorker>, settings: HttpSettings) -> Router {
    Router::new()
        .route("/v1/models", get(models::list))
        .route("/v1/completions", post(completions::complete))
        .route("/v1/chat/completions", post(chat::complete))
        .route("/generate", post(generate::generate))
        .route("/generate/", post(generate::trl))
        .route("/v1/generate/", post(generate::trl))
        .route("/health_generate", get(generate::health))
        .route("/v1/load_lora_adapter", post(adapters::load))
        .route("/lora/load", post(adapters::load))
        .route("/lora/unload", post(adapters::unload))
        .route("/lora/status", get(adapters::status))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(Arc::new(Api { worker, settings, adapters: Mutex::default() }))
}

fn reply(value: Value) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], value.to_string()).into_response()
}

/// Server-sent events. A failure is the last of them before the end.
fn events(chunks: impl Stream<Item = Result<Value, Status>> + Send + 'static) -> Response {
    let data =
        chunks.map(|chunk| chunk.unwrap_or_else(|status| Failure(status).parts().1).to_string());
    let data = data.chain(stream::iter(["[DONE]".to_owned()]));
    Sse::new(data.map(|data| Ok::<_, std::convert::Infallible>(Event::default().data(data))))
        .into_response()
}

/// What every OpenAI reply and chunk has. The caller adds `choices`.
fn envelope(prefix: &str, object: &str, model: Option<String>, api: &Api) -> Value {
    json!({
        "id": format!("{prefix}-{:032x}", rand::random::<u128>()),
        "object": object,
        "created": SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        "model": model.unwrap_or_else(|| api.model_names().remove(0)),
        "choices": [],
    })
}

fn usage(prompt_tokens: usize, completion_tokens: usize) -> Value {
    let total_tokens = prompt_tokens + completion_tokens;
    json!({"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total_tokens})
}

/// Shown as OpenAI shows errors.
struct Failure(Status);

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self(status)
    }
}

impl Failure {
    fn parts(&self) -> (StatusCode, Value) {
        let code = match self.0.code() {
            Code::InvalidArgument | Code::OutOfRange | Code::FailedPrecondition => {
                StatusCode::BAD_REQUEST
            }
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::AlreadyExists => StatusCode::CONFLICT,
            Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
            Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        let kind = if code.is_client_error() { "invalid_request_error" } else { "server_error" };
        (
            code,
            json!({"error": {"message": self.0.message(), "type": kind, "param": null, "code": code.as_u16()}}),
        )
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let (code, body) = self.parts();
        (code, reply(body)).into_response()
    }
}

/// A body that is a JSON object. Each route reads from it the parts that it knows.
struct Fields(Value);

impl Fields {
    fn read<T: DeserializeOwned>(&self) -> Result<T, Status> {
        serde_path_to_error::deserialize(&self.0).map_err(|error| match error.path().to_string() {
            path if path == "." => invalid(error.inner()),
            path => invalid(format!("`{path}`: {}", error.inner())),
        })
    }
}

impl<S: Send + Sync> FromRequest<S> for Fields {
    type Rejection = Response;

    async fn from_request(request: Request, state: &S) -> Result<Self, Response> {
        let body = Bytes::from_request(request, state).await.map_err(|rejection| {
            let problem =
                format!("the body is over {} MiB, or was cut short", MAX_BODY_BYTES >> 20);
            (rejection.status(), Failure(invalid(problem))).into_response()
        })?;
        let refuse = |error| {
            Failure(invalid(format!("the body is not a JSON object: {error}"))).into_response()
        };
        let mut fields: serde_json::Map<String, Value> =
            serde_json::from_slice(&body).map_err(refuse)?;
        // Clients send null for what they leave to the server.
        fields.retain(|_, value| !value.is_null());
        Ok(Self(fields.into()))
    }
}
