//! The OpenAI-compatible endpoint that agents call. It listens on loopback, and a key opens one
//! episode for as long as that lasts.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use rollcage_proto::openai;
use rollcage_transport::server::PrivatePort;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tonic::{Code, Status};

use super::episode::{Episode, POLICY, UNRECORDED, UNTRAINED};
use crate::activity::lock;

const MAX_BODY_BYTES: usize = 32 << 20;

/// By their keys.
#[derive(Clone, Default)]
struct Episodes(Arc<Mutex<HashMap<String, Arc<Episode>>>>);

impl Episodes {
    fn opened_by(&self, headers: &HeaderMap) -> Option<Arc<Episode>> {
        let key = ["authorization", "api-key"]
            .iter()
            .find_map(|name| headers.get(*name)?.to_str().ok())?;
        lock(&self.0).get(key.rsplit(' ').next()?).cloned()
    }
}

pub(super) struct Endpoint {
    pub(super) base_url: String,
    episodes: Episodes,
    _serving: JoinSet<io::Result<()>>,
}

/// It stops working when it is dropped.
pub(super) struct Key {
    pub(super) text: String,
    episodes: Episodes,
}

impl Drop for Key {
    fn drop(&mut self) {
        lock(&self.episodes.0).remove(&self.text);
    }
}

impl Endpoint {
    pub(super) async fn start() -> io::Result<Self> {
        let port = PrivatePort::bind().await?;
        let base_url = format!("http://{}/v1", port.address);
        let episodes = Episodes::default();
        let routes = Router::new()
            .route("/v1/chat/completions", post(complete))
            .route("/v1/completions", post(complete))
            .route("/v1/models", get(models))
            .fallback(unknown_route)
            .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
            .with_state(episodes.clone());
        let known = episodes.clone();
        let mut serving = JoinSet::new();
        serving.spawn(port.serve(
            routes,
            move |headers| known.opened_by(headers).is_some(),
            no_episode,
        ));
        Ok(Self { base_url, episodes, _serving: serving })
    }

    pub(super) fn open(&self, episode: Arc<Episode>) -> Key {
        let text = format!("episode-{:032x}", rand::random::<u128>());
        lock(&self.episodes.0).insert(text.clone(), episode);
        Key { text, episodes: self.episodes.clone() }
    }
}

fn reply(body: &Value) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}

fn refusal(status: &Status) -> Response {
    let (code, mut body) = openai::error(status);
    if status.code() == Code::OutOfRange {
        body["error"]["code"] = "context_length_exceeded".into();
    }
    (StatusCode::from_u16(code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), reply(&body))
        .into_response()
}

fn no_episode() -> Response {
    refusal(&Status::unauthenticated(
        "this key opens no episode; make the client inside the agent's function, with llm.api_key, and use it only there",
    ))
}

async fn unknown_route(uri: Uri) -> Response {
    refusal(&Status::not_found(format!(
        "there is no {:.100} here; use /v1/chat/completions or /v1/completions",
        uri.path()
    )))
}

async fn models() -> Response {
    let data = [POLICY, UNRECORDED, UNTRAINED]
        .map(|id| json!({"id": id, "object": "model", "created": 0, "owned_by": "rollcage"}));
    reply(&json!({"object": "list", "data": data}))
}

async fn complete(
    State(episodes): State<Episodes>,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let Some(episode) = episodes.opened_by(&headers) else { return no_episode() };
    let answering = async {
        if openai::has_too_many_values(&body) {
            return Err(Status::invalid_argument(
                "the request has too many values; send a shorter history",
            ));
        }
        let fields = openai::fields(&body)?;
        let answer = match uri.path() {
            "/v1/completions" => episode.complete_text(&fields).await?,
            _ => episode.complete_chat(&fields).await?,
        };
        Ok(match fields["stream"] == true {
            true => stream(answer, fields["stream_options"]["include_usage"] == true),
            false => reply(&answer),
        })
    };
    answering.await.unwrap_or_else(|status| refusal(&status))
}

/// A whole answer as server-sent events. Nothing is sent before all is sampled, so that an agent
/// that stops reading cannot have acted on tokens that are not recorded.
fn stream(mut answer: Value, includes_usage: bool) -> Response {
    let choices = answer["choices"].take();
    let usage = answer["usage"].take();
    if answer["object"] == "chat.completion" {
        answer["object"] = "chat.completion.chunk".into();
    }
    let mut events = String::new();
    let mut send = |choices: Value, usage: &Value| {
        answer["choices"] = choices;
        answer["usage"] = usage.clone();
        events += &format!("data: {answer}\n\n");
    };
    for choice in choices.as_array().into_iter().flatten() {
        let mut first = json!({"index": choice["index"], "logprobs": null, "finish_reason": null});
        let mut last = json!({"index": choice["index"], "logprobs": null, "finish_reason": choice["finish_reason"]});
        if let Some(mut delta) = choice.get("message").cloned() {
            let calls = delta.get_mut("tool_calls").and_then(Value::as_array_mut);
            for (index, call) in calls.into_iter().flatten().enumerate() {
                call["index"] = index.into();
            }
            first["delta"] = delta;
            last["delta"] = json!({});
        } else {
            first["text"] = choice["text"].clone();
            last["text"] = "".into();
        }
        send(json!([first]), &Value::Null);
        send(json!([last]), &Value::Null);
    }
    if includes_usage {
        send(json!([]), &usage);
    }
    ([(header::CONTENT_TYPE, "text/event-stream")], events + "data: [DONE]\n\n").into_response()
}
