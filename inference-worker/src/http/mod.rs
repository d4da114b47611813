//! The routes that OpenAI, vLLM, SGLang and TRL clients use, and `/judge`.

mod adapters;
mod chat;
mod completions;
mod generate;
mod generation;
mod json;
mod judge;
mod models;
mod openai;
mod options;
mod text;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use rollcage_proto::openai::{self as protocol, MAX_BODY_VALUES};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tonic::Status;

use self::json::JsonText;
use crate::InferenceWorker;
use crate::limits::MAX_REQUEST_BYTES;
use crate::request::invalid;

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
        .route("/judge", post(judge::judge))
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

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let (code, body) = protocol::error(&self.0);
        (StatusCode::from_u16(code).expect("it is a status"), reply(body)).into_response()
    }
}

/// A body that is a JSON object. Each route reads from it the parts that it knows.
struct Fields(Value);

impl Fields {
    fn read<T: DeserializeOwned>(&self) -> Result<T, Status> {
        protocol::read(&self.0)
    }

    fn refuse_all_but(&self, implemented: &[&str]) -> Result<(), Status> {
        protocol::refuse_all_but(&self.0, implemented)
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
        if protocol::has_too_many_values(&body) {
            let problem = format!("the body has over {MAX_BODY_VALUES} values; split the request");
            return Err((StatusCode::PAYLOAD_TOO_LARGE, Failure(invalid(problem))).into_response());
        }
        protocol::fields(&body).map(Self).map_err(|status| Failure(status).into_response())
    }
}
