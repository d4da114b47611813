//! A model behind an OpenAI-compatible address, standing in for a worker, so that any environment
//! can evaluate it or sample from it. It has no ids, so nothing can be trained on what it writes.

use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use rollcage_proto::format::Call;
use rollcage_proto::thinking::{CLOSE, OPEN, after_thinking};
use rollcage_proto::v1::inference_server::{Inference, InferenceServer};
use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::*;
use rollcage_proto::{MAX_MESSAGE_BYTES, conversation};
use rollcage_transport::server::{Listeners, ServeError};
use serde_json::{Map, Value, json};
use tokio::sync::{Semaphore, watch};
use tonic::{Request, Response, Status};

use crate::LoadError;
use crate::endpoint::{self, Endpoint, Naming, Said};
use crate::messages::message;

const NAMING: Naming =
    Naming { whom: "the model", url: "--url", model: "--model", key: "--key-variable" };
const TIMEOUT: Duration = Duration::from_secs(600);
const TRIES: u32 = 6;
const LONGEST_WAIT: Duration = Duration::from_secs(300);

pub struct HostedModel {
    endpoint: Arc<Endpoint>,
    name: String,
    turns: Semaphore,
}

/// As OpenAI takes it.
fn outgoing(message: &ChatMessage) -> Value {
    let mut written = json!({"role": message.role, "content": message.content});
    let mut extra = conversation::extra(message);
    match extra.shift_remove("tool_call_id") {
        Some(id) => written["tool_call_id"] = id,
        // It answers a call that was written as text.
        None if message.role == "tool" => written["role"] = "user".into(),
        None => {}
    }
    if let Some(Value::Array(mut calls)) = extra.shift_remove("tool_calls") {
        for arguments in calls.iter_mut().map(|call| &mut call["function"]["arguments"]) {
            if !arguments.is_string() {
                *arguments = arguments.to_string().into();
            }
        }
        written["tool_calls"] = calls.into();
    }
    written
}

/// Few hosted models can be given the start of a reply or a set of tokens, so they are asked in words.
fn instruction(prefix: &str, allowed: &[String]) -> Option<String> {
    let closing = if prefix.ends_with("[[") { "]]" } else { "" };
    let replies = Vec::from_iter(allowed.iter().map(|text| format!("{prefix}{text}{closing}")));
    match replies[..] {
        [] if prefix.is_empty() => None,
        [] => Some(format!("Begin your reply with: {prefix}")),
        _ => Some(format!(
            "Reply with exactly one of these, and nothing else: {}",
            replies.join(", ")
        )),
    }
}

/// The one of `allowed` that `reply` gives. Empty if it gives none, or several.
fn chosen(reply: &str, prefix: &str, allowed: &[String]) -> String {
    let reply = after_thinking(reply).trim();
    let is_given = |text: &&String| {
        reply == *text || (!prefix.is_empty() && reply.contains(&format!("{prefix}{text}")))
    };
    match Vec::from_iter(allowed.iter().filter(is_given))[..] {
        [only] => only.clone(),
        _ => String::new(),
    }
}

/// The reply as a local model would have written it, with its thinking and its calls in tags.
fn whole_text(said: &Said) -> String {
    let message = &said.answer["choices"][0]["message"];
    let thinking = ["reasoning_content", "reasoning"]
        .iter()
        .find_map(|key| message[key].as_str().filter(|it| !it.is_empty()));
    let mut text = thinking.map(|thinking| format!("{OPEN}{thinking}{CLOSE}")).unwrap_or_default()
        + &said.text;
    for call in message["tool_calls"].as_array().into_iter().flatten() {
        let written = &call["function"]["arguments"];
        let arguments = written
            .as_str()
            .and_then(|text| serde_json::from_str(text).ok())
            .unwrap_or(written.clone());
        let name = call["function"]["name"].as_str().unwrap_or_default().into();
        text += &Call { name, arguments, id: None }.tagged();
    }
    text
}

/// So many ids of no meaning as the answer's usage says, for the counts.
fn placeholders(said: &Said, field: &str, id: u32) -> Vec<u32> {
    let count = said.answer["usage"][field].as_u64().unwrap_or(1);
    vec![id; count.clamp(1, HostedModel::CONTEXT_LENGTH.into()) as usize]
}

fn completion(said: &Said, prefix: &str, sampling: &Sampling) -> Completion {
    let whole = whole_text(said);
    let mut text = match &sampling.allowed_texts[..] {
        [] if prefix.is_empty() => whole,
        [] => whole.trim_start().strip_prefix(prefix).unwrap_or(&whole).to_owned(),
        allowed => chosen(&whole, prefix, allowed),
    };
    let stop =
        sampling.stop_strings.iter().filter_map(|stop| Some((text.find(stop)?, stop.len()))).min();
    if let Some((at, length)) = stop {
        text.truncate(if sampling.keeps_stop_string { at + length } else { at });
    }
    let reason =
        if said.is_cut && stop.is_none() { FinishReason::Length } else { FinishReason::Stop };
    let tokens = placeholders(said, "completion_tokens", 1);
    let trajectory = Trajectory {
        logprobs: vec![0.0; tokens.len()],
        tokens,
        finish_reason: reason.into(),
        ..Default::default()
    };
    Completion {
        trajectory: Some(trajectory),
        plain_text: text.clone(),
        text,
        has_stop_token: false,
    }
}

impl HostedModel {
    /// Its own server says when a prompt is too long.
    pub const CONTEXT_LENGTH: u32 = 1 << 20;

    /// Puts one short question to it, so that a wrong address or key is found at once.
    pub async fn connect(
        url: &str,
        model: &str,
        key_variable: Option<&str>,
        concurrency: NonZeroU16,
    ) -> Result<Self, LoadError> {
        let endpoint = Arc::new(Endpoint::new(NAMING, url, model, key_variable, TIMEOUT)?);
        let hosted =
            Self { endpoint, name: model.into(), turns: Semaphore::new(concurrency.get().into()) };
        let messages = json!([{"role": "user", "content": "Answer with the word yes."}]);
        let probe = endpoint::Request { messages, max_tokens: 16, ..Default::default() };
        hosted.ask(&probe, 2).await.map_err(|status| LoadError(status.message().into()))?;
        Ok(hosted)
    }

    pub async fn serve(self, listeners: Listeners) -> Result<(), ServeError> {
        let service = InferenceServer::new(self).max_decoding_message_size(MAX_MESSAGE_BYTES);
        listeners
            .serve(service, rollcage_proto::DESCRIPTORS, Default::default(), watch::channel(true).1)
            .await
    }

    async fn ask(&self, request: &endpoint::Request, tries: u32) -> Result<Said, Status> {
        // Held through the waits too, so that a server that asks for a pause gets one.
        let _turn = self.turns.acquire().await;
        let mut tried = 0;
        loop {
            tried += 1;
            match self.endpoint.complete(request.clone()).await {
                Ok(said) => return Ok(said),
                Err(failure) if failure.may_pass && tried < tries => {
                    let wait = failure.wait.unwrap_or(Duration::from_millis(500 << tried));
                    tokio::time::sleep(wait.min(LONGEST_WAIT)).await;
                }
                Err(failure) => return Err(Status::failed_precondition(failure.why)),
            }
        }
    }
}

fn needs_weights<T>() -> Result<Response<T>, Status> {
    Err(Status::unimplemented(
        "a hosted model cannot do this; for a judge, set judge_url, and for ids, use a local model",
    ))
}

#[tonic::async_trait]
impl Inference for HostedModel {
    async fn generate(
        &self,
        request: Request<GenerateRequest>,
    ) -> Result<Response<GenerateResponse>, Status> {
        let GenerateRequest { prompt, sampling, completions, .. } = request.into_inner();
        let sampling = sampling.unwrap_or_default();
        let (earlier_ids, mut chat) = match prompt.and_then(|prompt| prompt.kind) {
            Some(Kind::Chat(chat)) => (None, chat),
            Some(Kind::NextTurn(NextTurn { ids, chat, .. })) => {
                (Some(ids), chat.unwrap_or_default())
            }
            Some(Kind::Text(text)) => {
                (None, Chat { messages: vec![message("user", text)], ..Default::default() })
            }
            _ => return needs_weights(),
        };
        if let (Some(instruction), Some(last)) =
            (instruction(&chat.reply_prefix, &sampling.allowed_texts), chat.messages.last_mut())
        {
            last.content += &format!("\n\n{instruction}");
        }
        let variables: Map<String, Value> =
            serde_json::from_str(&chat.template_kwargs_json).unwrap_or_default();
        let request = endpoint::Request {
            messages: chat.messages.iter().map(outgoing).collect(),
            temperature: sampling.temperature,
            // A choice takes it more than one token, and perhaps some thought.
            max_tokens: if sampling.allowed_texts.is_empty() { sampling.max_new_tokens } else { 0 },
            other_fields: variables.into_iter().filter(|(name, _)| name == "tools").collect(),
            ..Default::default()
        };
        let answers = try_join_all((0..completions).map(|_| self.ask(&request, TRIES))).await?;
        let own_ids =
            answers.first().map(|said| placeholders(said, "prompt_tokens", 0)).unwrap_or_default();
        Ok(Response::new(GenerateResponse {
            prompt: earlier_ids.unwrap_or(own_ids),
            completions: answers
                .iter()
                .map(|said| completion(said, &chat.reply_prefix, &sampling))
                .collect(),
            ..Default::default()
        }))
    }

    async fn describe(&self, _: Request<DescribeRequest>) -> Result<Response<Description>, Status> {
        Ok(Response::new(Description {
            model_name: self.name.clone(),
            context_length: Self::CONTEXT_LENGTH,
            has_chat_template: true,
            ..Default::default()
        }))
    }

    async fn render(&self, _: Request<Prompt>) -> Result<Response<Rendered>, Status> {
        Ok(Response::new(Rendered::default()))
    }

    async fn score(&self, _: Request<ScoreRequest>) -> Result<Response<ScoreResponse>, Status> {
        needs_weights()
    }

    async fn decode(&self, _: Request<Tokens>) -> Result<Response<Text>, Status> {
        needs_weights()
    }

    async fn encode(&self, _: Request<Text>) -> Result<Response<Tokens>, Status> {
        needs_weights()
    }

    async fn compare(&self, _: Request<CompareRequest>) -> Result<Response<Comparison>, Status> {
        needs_weights()
    }

    async fn transcribe(
        &self,
        _: Request<TranscribeRequest>,
    ) -> Result<Response<Transcript>, Status> {
        needs_weights()
    }

    async fn recall(&self, _: Request<RecallRequest>) -> Result<Response<Recalled>, Status> {
        needs_weights()
    }
}
