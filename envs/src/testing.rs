//! What the tests of several environments share.

use std::sync::{Arc, Mutex};

use futures::TryStreamExt;
use rollcage_proto::judge::{Card, certain};
use rollcage_proto::v1::inference_server::{Inference, InferenceServer};
use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::ticket_result::Outcome;
use rollcage_proto::v1::*;
use rollcage_transport::server::Listeners;
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tonic::{Request, Response, Status};

use crate::EnvironmentOptions;
use crate::context::Context;
use crate::environment::Environment;
use crate::error::RolloutError;
use crate::messages::message;
use crate::policy::Policy;

pub(crate) const CONTEXT: Context = Context::new(1, 4096);

pub(crate) fn file_of(rows: Value) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, rows.to_string()).unwrap();
    file
}

/// What `envctl score` prints for each item and completion.
pub(crate) async fn try_scores(
    kind: &str,
    options: Value,
    cases: &[(&Value, &str)],
) -> Result<Vec<Value>, String> {
    let file = file_of(
        cases.iter().map(|(item, text)| json!({"item": item, "completion": text})).collect(),
    );
    let options = EnvironmentOptions::parse(kind, &options).map_err(|error| error.to_string())?;
    options
        .score(file.path())
        .map_err(|error| error.0)?
        .try_collect()
        .await
        .map_err(|error| error.0)
}

pub(crate) async fn scores(kind: &str, options: Value, cases: &[(&Value, &str)]) -> Vec<Value> {
    try_scores(kind, options, cases).await.unwrap()
}

pub(crate) fn load(kind: &str, options: Value) -> (EnvironmentOptions, Arc<dyn Environment>) {
    let options = EnvironmentOptions::parse(kind, &options).unwrap();
    let environment = options.load(CONTEXT, &Default::default()).unwrap();
    (options, environment)
}

/// As the rollout server would store it.
pub(crate) fn result(scored: Result<Scored, RolloutError>) -> TicketResult {
    let (outcome, reason, scored) = match scored {
        Ok(scored) => (Outcome::Filled, String::new(), Some(scored)),
        Err(RolloutError::Skipped(why)) => (Outcome::Skipped, why, None),
        Err(RolloutError::Failed(why)) => (Outcome::Failed, why, None),
    };
    TicketResult { outcome: outcome.into(), reason, scored, ..Default::default() }
}

pub(crate) async fn evaluate_all(
    environment: &dyn Environment,
    policy: &Policy,
) -> Vec<TicketResult> {
    let items = (0..environment.profile().evaluation_items).map(async |item| {
        let report = environment.evaluate(item, policy.clone()).await;
        result(report.map(|report| Scored { group: None, report: Some(report) }))
    });
    futures::future::join_all(items).await
}

/// Given a conversation and the number of a completion.
type Script = dyn Fn(&Chat, u32) -> Result<String, Status> + Send + Sync;

/// A gRPC worker whose replies are scripted, and whose tokens are bytes.
pub(crate) struct ScriptedWorker {
    script: Box<Script>,
    pub(crate) url: String,
    pub(crate) requests: Mutex<Vec<GenerateRequest>>,
}

impl ScriptedWorker {
    pub(crate) async fn start(
        script: impl Fn(&Chat, u32) -> Result<String, Status> + Send + Sync + 'static,
    ) -> Arc<Self> {
        let listeners = Listeners::any().await.unwrap();
        let worker = Arc::new(Self {
            script: Box::new(script),
            url: listeners.grpc_url(),
            requests: Mutex::default(),
        });
        tokio::spawn(listeners.serve(
            InferenceServer::from_arc(worker.clone()),
            rollcage_proto::DESCRIPTORS,
            Default::default(),
            tokio::sync::watch::channel(true).1,
        ));
        worker
    }

    pub(crate) fn policy(&self) -> Policy {
        Policy::of_worker(&self.url)
    }
}

pub(crate) fn last_message(chat: &Chat) -> &str {
    &chat.messages.last().unwrap().content
}

#[tonic::async_trait]
impl Inference for ScriptedWorker {
    async fn generate(
        &self,
        request: Request<GenerateRequest>,
    ) -> Result<Response<GenerateResponse>, Status> {
        let request = request.into_inner();
        self.requests.lock().unwrap().push(request.clone());
        let (mut prompt, chat, added) = match request.prompt.unwrap().kind.unwrap() {
            Kind::Chat(chat) => (Vec::new(), chat.clone(), chat.messages.len()),
            Kind::NextTurn(NextTurn { ids, chat, added }) => (ids, chat.unwrap(), added as usize),
            Kind::Tokens(Tokens { ids }) => {
                let text = String::from_utf8(ids.iter().map(|&id| id as u8).collect()).unwrap();
                (ids, Chat { messages: vec![message("user", text)], ..Default::default() }, 0)
            }
            other => panic!("{other:?}"),
        };
        let added = &chat.messages[chat.messages.len() - added..];
        let prompt_text = rendered(added);
        prompt.extend(prompt_text.bytes().map(u32::from));
        let sampling = request.sampling.unwrap();
        if (1..=prompt.len()).contains(&(sampling.max_total_tokens as usize)) {
            return Err(Status::out_of_range(format!("the prompt has {} tokens", prompt.len())));
        }
        let complete = |member| {
            let text = (self.script)(&chat, member)?;
            let tokens = Vec::from_iter(text.bytes().map(u32::from));
            let kept = tokens
                .iter()
                .filter(|_| sampling.top_k.is_some())
                .map(|&id| TokenSet { ids: vec![id] });
            let (logprobs, kept, finish_reason) =
                (vec![-0.5; tokens.len()], kept.collect(), FinishReason::Stop.into());
            let trajectory =
                Trajectory { tokens, logprobs, kept, finish_reason, ..Default::default() };
            Ok(Completion {
                trajectory: Some(trajectory),
                plain_text: text.clone(),
                text,
                has_stop_token: false,
            })
        };
        let completions = (0..request.completions).map(complete).collect::<Result<_, Status>>()?;
        Ok(Response::new(GenerateResponse {
            prompt,
            prompt_text,
            completions,
            ..Default::default()
        }))
    }

    async fn render(&self, request: Request<Prompt>) -> Result<Response<Rendered>, Status> {
        let text = match request.into_inner().kind.unwrap() {
            Kind::Chat(chat) => {
                format!("{}<assistant>{}", rendered(&chat.messages), chat.reply_prefix)
            }
            Kind::Text(text) => text,
            other => panic!("{other:?}"),
        };
        Ok(Response::new(Rendered { ids: bytes(&text), text }))
    }

    async fn compare(
        &self,
        request: Request<CompareRequest>,
    ) -> Result<Response<Comparison>, Status> {
        let CompareRequest { judge_json, question, answers, .. } = request.into_inner();
        let card = Card::parse(&judge_json).unwrap();
        let reply = (self.script)(&card.chat(&question, &answers), 0)?;
        let letter = card.verdict(false, &reply, answers.len());
        let probabilities = letter.map(|letter| certain(letter, answers.len())).unwrap_or_default();
        Ok(Response::new(Comparison { probabilities, is_cut: false }))
    }

    async fn decode(&self, request: Request<Tokens>) -> Result<Response<Text>, Status> {
        let bytes = Vec::from_iter(request.get_ref().ids.iter().map(|&id| id as u8));
        Ok(Response::new(Text { text: String::from_utf8_lossy(&bytes).into() }))
    }

    async fn encode(&self, request: Request<Text>) -> Result<Response<Tokens>, Status> {
        Ok(Response::new(Tokens { ids: bytes(&request.get_ref().text) }))
    }

    async fn transcribe(
        &self,
        request: Request<TranscribeRequest>,
    ) -> Result<Response<Transcript>, Status> {
        let mut messages = request.into_inner().chat.unwrap().messages;
        let trajectory =
            Trajectory { tokens: bytes(&messages.pop().unwrap().content), ..Default::default() };
        let prompt = messages.iter().flat_map(|message| bytes(&message.content)).collect();
        Ok(Response::new(Transcript { prompt, trajectory: Some(trajectory), allowed: Vec::new() }))
    }

    async fn describe(&self, _: Request<DescribeRequest>) -> Result<Response<Description>, Status> {
        Ok(Response::new(Description {
            context_length: 4096,
            has_chat_template: true,
            ..Default::default()
        }))
    }

    async fn recall(&self, _: Request<RecallRequest>) -> Result<Response<Recalled>, Status> {
        Err(Status::unimplemented("it has no HTTP routes"))
    }

    /// A token's log-probability is its id over -100.
    async fn score(
        &self,
        request: Request<ScoreRequest>,
    ) -> Result<Response<ScoreResponse>, Status> {
        let of = |tokens: &Tokens| Logprobs {
            values: tokens.ids.iter().map(|&id| id as f32 / -100.0).collect(),
        };
        let continuations = request.get_ref().continuations.iter().map(of).collect();
        Ok(Response::new(ScoreResponse { continuations, ..Default::default() }))
    }
}

fn rendered(messages: &[ChatMessage]) -> String {
    messages.iter().map(|message| format!("<{}>{}", message.role, message.content)).collect()
}

fn bytes(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}
