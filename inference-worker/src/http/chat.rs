//! `/v1/chat/completions`.

use axum::extract::State;
use rollcage_model::Tokenizer;
use rollcage_proto::format::{CALL_TAGS, Parser};
use rollcage_proto::openai::ChatRequest;
use rollcage_proto::v1::Chat;
use rollcage_proto::v1::prompt::Kind;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tonic::Status;

use super::generation::{Piece, Token};
use super::json::JsonText;
use super::openai::{Form, envelope};
use super::options::{Options, check_ranks};
use super::{Api, Fields, Reply, Shared};
use crate::limits;
use crate::request::require;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Logprobs {
    logprobs: bool,
    top_logprobs: Option<usize>,
}

/// The conversation, and what reads its replies.
fn prepare(api: &Api, request: &ChatRequest) -> Result<(Chat, Parser), Status> {
    let reader = &api.worker.reader;
    let mut chat = request.chat(Map::new())?;
    limits::check_chat(&chat, reader.architecture.context_length)?;
    let mut prompt = String::new();
    if request.needs_prompt(reader.format)? {
        prompt = crate::chat::render(reader, &chat)?;
    }
    let parser = request.open_reply(&mut chat, reader.format, &prompt)?;
    Ok((chat, parser))
}

/// Whether calls would lose their tags in a text without special tokens.
fn tags_are_special(tokenizer: &Tokenizer) -> bool {
    let id = tokenizer.single_token(CALL_TAGS[0]);
    id.is_some_and(|id| tokenizer.decode(&[id]).is_ok_and(|text| text.is_empty()))
}

pub(super) async fn complete(State(api): Shared, fields: Fields) -> Reply {
    fields.refuse_all_but(&[&Form::FIELDS[..], &["logprobs", "top_logprobs"]].concat())?;
    let request: ChatRequest = fields.read()?;
    let Logprobs { logprobs, top_logprobs } = fields.read()?;
    let form: Form = fields.read()?;
    let mut options = Options::read(&fields, &api)?;
    let alternatives = check_ranks(top_logprobs, "top_logprobs")?.unwrap_or(0);
    require(logprobs || alternatives == 0, "`top_logprobs` needs `logprobs` to be true")?;
    let ranks = logprobs.then_some(alternatives);
    let format = api.worker.reader.format;
    let (chat, parser) = prepare(&api, &request)?;
    options.keeps_tags = request.splits_thinking(format);
    if !options.keeps_tags && request.may_call()? && tags_are_special(&api.worker.reader.tokenizer)
    {
        options.skip_special_tokens = Some(false);
    }
    let generation = api.generate(vec![Kind::Chat(chat)], &options, ranks).await?;

    let (object, field) = if form.stream {
        ("chat.completion.chunk", "delta")
    } else {
        ("chat.completion", "message")
    };
    let mut envelope = envelope("chatcmpl", object, options.model.take(), &api);
    if form.return_token_ids {
        envelope["prompt_token_ids"] = json!(generation.prompts[0]);
    }
    let mut choices = vec![(parser, false); generation.choices];
    let choice = move |piece: Piece| {
        let mut choice = form.choice(&piece);
        let (parser, has_begun) = &mut choices[piece.choice];
        let reply = parser.push(&piece.text, piece.finish_reason.is_some());
        let mut message = request.message(&reply, format);
        if !std::mem::replace(has_begun, true) {
            message["role"] = "assistant".into();
        }
        if let Some(Value::Array(calls)) = message.get_mut("tool_calls") {
            if form.stream {
                for (index, call) in calls.iter_mut().enumerate() {
                    call["index"] = index.into();
                }
            }
            if piece.finish_reason == Some("stop") {
                choice["finish_reason"] = "tool_calls".into();
            }
        }
        choice[field] = message;
        let logprobs = if ranks.is_some() {
            let described = piece.tokens.iter().map(|token| describe(token, form, &api));
            JsonText::from(json!({})).with("content", JsonText::list(described))
        } else {
            Value::Null.into()
        };
        JsonText::from(choice).with("logprobs", logprobs)
    };
    form.answer(generation, envelope, choice).await
}

fn describe(Token { id, ranking }: &Token, form: Form, api: &Api) -> Value {
    let entry = |&(id, logprob): &(u32, f32)| json!({"token": form.name(id, api), "logprob": logprob, "bytes": api.spell(id).as_bytes()});
    let mut own = entry(&(*id, ranking.logprob));
    own["top_logprobs"] = ranking.best.iter().map(entry).collect();
    own
}
