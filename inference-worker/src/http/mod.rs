//! The routes that OpenAI, vLLM, SGLang and TRL clients use.

mod adapters;
mod chat;
mod completions;
mod generate;
mod generation;
mod json;
mod models;
mod openai;
mod options;
mod text;
mod tools;
mod unsupported;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tonic::{Code, Status};

use self::json::JsonText;
use crate::InferenceWorker;
use crate::limits::MAX_REQUEST_BYTES;
use crate::request::invalid;

/// A value of two bytes can take hundreds once it is parsed.
const MAX_BODY_VALUES: usize = 1 << 21;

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
    replaced_names: models::ReplacedNames,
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
        .layer(DefaultBodyLimit::max(MAX_REQUEST_BYTES))
        .with_state(Arc::new(Api {
            worker,
            settings,
            adapters: Mutex::default(),
            replaced_names: Default::default(),
        }))
}

fn reply(body: impl Into<JsonText>) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body.into().0).into_response()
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
                format!("the body is over {} MiB, or was cut short", MAX_REQUEST_BYTES >> 20);
            (rejection.status(), Failure(invalid(problem))).into_response()
        })?;
        // No more values than these can follow, wherever the strings are.
        if body.iter().filter(|byte| b",[{".contains(byte)).count() > MAX_BODY_VALUES {
            let problem = format!("the body has over {MAX_BODY_VALUES} values; split the request");
            return Err((StatusCode::PAYLOAD_TOO_LARGE, Failure(invalid(problem))).into_response());
        }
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
