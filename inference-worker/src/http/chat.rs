//! `/v1/chat/completions`.

use axum::extract::State;
use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{Chat, ChatMessage};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tonic::Status;

use super::completions::answer;
use super::generation::{Piece, Token};
use super::options::{Options, check_ranks};
use super::tools::{self, CallFinder};
use super::{Api, Fields, Reply, Shared, envelope};
use crate::request::{invalid, require};

#[derive(Deserialize)]
struct Message {
    role: String,
    #[serde(default)]
    content: Value,
    #[serde(flatten)]
    extra: Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Request {
    messages: Vec<Message>,
    tools: Vec<Value>,
    tool_choice: Value,
    logprobs: bool,
    top_logprobs: Option<usize>,
    chat_template_kwargs: Map<String, Value>,
    continue_final_message: bool,
}

impl TryFrom<Message> for ChatMessage {
    type Error = Status;

    fn try_from(Message { role, content, mut extra }: Message) -> Result<Self, Status> {
        let content = match &content {
            Value::Null => Some(String::new()),
            Value::Array(parts) => {
                let texts = parts.iter().map(|part| part["text"].as_str());
                texts.collect::<Option<Vec<_>>>().map(|texts| texts.join("\n"))
            }
            text => text.as_str().map(str::to_owned),
        };
        extra.retain(|_, value| !value.is_null());
        // Templates take arguments as an object, where OpenAI's clients send a string.
        let calls = extra.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
        for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
            if let Some(parsed) =
                arguments.as_str().and_then(|text| serde_json::from_str(text).ok())
            {
                *arguments = parsed;
            }
        }
        let content = content.ok_or_else(|| invalid("`messages`: content must be text"))?;
        Ok(Self { role, content, extra_json: Value::Object(extra).to_string() })
    }
}

/// The conversation, and what finds the calls in its replies if they may have any.
fn prepare(api: &Api, request: Request) -> Result<(Chat, Option<CallFinder>), Status> {
    let Request { messages, tools, tool_choice, chat_template_kwargs: mut kwargs, .. } = request;
    let messages = messages.into_iter().map(TryInto::try_into).collect::<Result<_, _>>()?;
    kwargs.extend((!tools.is_empty()).then(|| ("tools".into(), json!(tools))));
    let template_kwargs_json = Value::Object(kwargs).to_string();
    let mut chat = Chat { messages, template_kwargs_json, reply_prefix: String::new() };
    if request.continue_final_message {
        chat.reply_prefix = chat.messages.pop().unwrap_or_default().content;
    }
    require(!chat.messages.is_empty(), "`messages` is empty")?;

    let name = tool_choice["function"]["name"].as_str();
    let is_offered = |name| tools.iter().any(|tool| tool["function"]["name"] == name);
    let finder = match (tool_choice.as_str(), name) {
        (Some("none"), _) => None,
        (Some("auto"), _) => (!tools.is_empty()).then(CallFinder::default),
        _ if tool_choice.is_null() => (!tools.is_empty()).then(CallFinder::default),
        (Some("required"), _) | (_, Some(_)) if name.map_or(!tools.is_empty(), is_offered) => {
            let prompt = crate::chat::render(&api.worker.reader.tokenizer, &chat)?;
            let opening = tools::opening(name, tools::expects_tags(&prompt));
            chat.reply_prefix += &opening;
            Some(CallFinder::after(&opening))
        }
        _ => return Err(invalid("`tool_choice` must be none, auto, required, or one of `tools`")),
    };
    Ok((chat, finder))
}

pub(super) async fn complete(State(api): Shared, fields: Fields) -> Reply {
    let (request, mut options): (Request, _) = (fields.read()?, Options::read(&fields, &api)?);
    let (wants_logprobs, ranks) =
        (request.logprobs, check_ranks(request.top_logprobs, "top_logprobs")?);
    let (chat, finder) = prepare(&api, request)?;
    let generation = api.generate(options.request(Kind::Chat(chat)), ranks).await?;

    let streams = options.streams();
    let (object, field) =
        if streams { ("chat.completion.chunk", "delta") } else { ("chat.completion", "message") };
    let envelope = envelope("chatcmpl", object, options.model.take(), &api);
    let mut choices = vec![(finder, false); generation.choices];
    let choice = move |Piece { choice, tokens, text, mut finish_reason }| {
        let (finder, has_begun) = &mut choices[choice];
        let (content, mut calls) = match finder {
            Some(finder) => finder.push(&text, finish_reason.is_some()),
            None => (text, Vec::new()),
        };
        let mut message =
            json!({"content": (calls.is_empty() || !content.is_empty()).then_some(content)});
        if !std::mem::replace(has_begun, true) {
            message["role"] = "assistant".into();
        }
        if !calls.is_empty() {
            calls
                .iter_mut()
                .enumerate()
                .filter(|_| streams)
                .for_each(|(index, call)| call["index"] = index.into());
            message["tool_calls"] = calls.into();
            finish_reason =
                finish_reason.map(|reason| if reason == "stop" { "tool_calls" } else { reason });
        }
        let described =
            || json!({"content": Vec::from_iter(tokens.iter().map(|token| describe(&api, token)))});
        json!({"index": choice, field: message, "finish_reason": finish_reason, "logprobs": wants_logprobs.then(described)})
    };
    answer(generation, &options, envelope, choice).await
}

fn describe(api: &Api, Token { id, ranking }: &Token) -> Value {
    let entry = |&(id, logprob): &(u32, f32)| {
        let token = api.spell(id);
        json!({"token": token, "logprob": logprob, "bytes": token.as_bytes()})
    };
    let mut own = entry(&(*id, ranking.logprob));
    own["top_logprobs"] = ranking.best.iter().map(entry).collect();
    own
}
