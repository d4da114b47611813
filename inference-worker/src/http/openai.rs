//! The form of answer that `/v1/completions` and `/v1/chat/completions` share, with vLLM's extras.

use std::convert::Infallible;

use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures::{Stream, StreamExt, stream};
use rollcage_proto::openai::{self, usage};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::block_in_place;
use tonic::Status;

use super::generation::{Generation, Piece};
use super::json::JsonText;
use super::{Api, Reply, reply};
use crate::ending::Stop;

#[derive(Clone, Copy, Default, Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
}

/// How the caller wants the answer written.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub(super) struct Form {
    pub(super) stream: bool,
    stream_options: StreamOptions,
    pub(super) return_token_ids: bool,
    return_tokens_as_token_ids: bool,
}

impl Form {
    pub(super) const FIELDS: [&str; 3] =
        ["stream", "return_token_ids", "return_tokens_as_token_ids"];

    /// A token as log-probabilities name it.
    pub(super) fn name(self, id: u32, api: &Api) -> String {
        if self.return_tokens_as_token_ids { format!("token_id:{id}") } else { api.spell(id) }
    }

    /// What a choice has on both routes.
    pub(super) fn choice(self, piece: &Piece) -> Value {
        let stop_reason = match &piece.stop {
            Some(Stop::Token(id)) => json!(id),
            Some(Stop::Text { string, .. }) => json!(string),
            Some(Stop::EndToken(_)) | None => Value::Null,
        };
        let mut choice = json!({
            "index": piece.choice,
            "finish_reason": piece.finish_reason,
            "stop_reason": stop_reason,
        });
        if self.return_token_ids {
            choice["token_ids"] = piece.ids().into();
        }
        choice
    }

    /// The whole answer, or a chunk for each piece. `choice` writes either. Only the first chunk has
    /// the envelope's `prompt_token_ids`.
    pub(super) async fn answer(
        self,
        mut generation: Generation,
        mut envelope: Value,
        mut choice: impl FnMut(Piece) -> JsonText + Send + 'static,
    ) -> Reply {
        let prompt_tokens = generation.prompts.iter().map(Vec::len).sum();
        if !self.stream {
            let choices = generation.whole().await?;
            let sampled = choices.iter().map(|choice| choice.tokens.len()).sum();
            envelope["usage"] = usage(prompt_tokens, sampled);
            let choices = block_in_place(|| JsonText::list(choices.into_iter().map(choice)));
            return Ok(reply(JsonText::from(envelope).with("choices", choices)));
        }
        let ends_with_usage = self.stream_options.include_usage == Some(true);
        let always_has_usage =
            ends_with_usage && self.stream_options.continuous_usage_stats == Some(true);
        let mut sampled = vec![0; generation.choices];
        let end = stream::iter(ends_with_usage.then_some(None));
        Ok(events(generation.pieces.map(Some).chain(end).map(move |piece| {
            let mut chunk = envelope.clone();
            if let Some(fields) = envelope.as_object_mut() {
                fields.shift_remove("prompt_token_ids");
            }
            let piece = piece.transpose()?;
            if let Some(piece) = &piece {
                sampled[piece.choice] += piece.tokens.len();
                if always_has_usage {
                    chunk["usage"] = usage(prompt_tokens, sampled[piece.choice]);
                }
            } else {
                chunk["usage"] = usage(prompt_tokens, sampled.iter().sum());
            }
            Ok(JsonText::from(chunk).with("choices", JsonText::list(piece.map(&mut choice))))
        })))
    }
}

pub(super) fn envelope(prefix: &str, object: &str, model: Option<String>, api: &Api) -> Value {
    openai::envelope(prefix, object, &model.unwrap_or_else(|| api.model_names().remove(0)))
}

/// Server-sent events. A failure is the last of them before the end.
fn events(chunks: impl Stream<Item = Result<JsonText, Status>> + Send + 'static) -> Response {
    let data = chunks.map(|chunk| chunk.unwrap_or_else(|status| openai::error(&status).1.into()).0);
    let data = data.chain(stream::iter(["[DONE]".to_owned()]));
    Sse::new(data.map(|data| Ok::<_, Infallible>(Event::default().data(data)))).into_response()
}
