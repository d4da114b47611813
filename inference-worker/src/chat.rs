//! Conversations as the model's chat template writes them.
//!
//! Whatever the caller wrote is first [made plain](Tokenizer::as_plain_text), so that only the
//! template can open or end a turn.

use rollcage_model::{Message, Tokenizer};
use rollcage_proto::conversation;
use rollcage_proto::v1::{Chat, ChatMessage};
use serde_json::{Map, Value, json};
use tonic::Status;

use crate::request::{Reader, invalid, require};

/// Stands for the reply, so that what a template writes after it can be found.
const REPLY: &str = "\u{e000}reply\u{e000}";

fn object(json: &str, field: &str) -> Result<Map<String, Value>, Status> {
    match json {
        "" => Ok(Map::new()),
        json => serde_json::from_str(json).map_err(|error| invalid(format!("`{field}`: {error}"))),
    }
}

/// With the assistant's turn opened, and without the reply's prefix.
pub(crate) fn render(reader: &Reader, chat: &Chat) -> Result<String, Status> {
    render_with(reader, chat, false)
}

/// With no turn opened after the last message.
pub(crate) fn render_finished(reader: &Reader, chat: &Chat) -> Result<String, Status> {
    render_with(reader, chat, true)
}

fn render_with(reader: &Reader, chat: &Chat, is_over: bool) -> Result<String, Status> {
    let mut chat = reader.format.history(chat);
    reader.format.place_tools(&mut chat);
    let message = |ChatMessage { role, content, extra_json, .. }: &ChatMessage| {
        let extra = object(extra_json, "extra_json")?;
        Ok(Message { role: role.clone(), content: content.clone(), extra })
    };
    let messages = chat.messages.iter().map(message).collect::<Result<Vec<_>, Status>>()?;
    let mut kwargs = object(&chat.template_kwargs_json, "template_kwargs_json")?;
    if is_over {
        kwargs.insert("add_generation_prompt".into(), false.into());
    }
    reader.tokenizer.render_as_plain_text(messages, kwargs).map_err(invalid)
}

/// `chat`, with a stand-in for its message number `reply`.
fn marked(chat: &Chat, reply: usize) -> Chat {
    let mut marked = chat.clone();
    for message in &mut marked.messages {
        message.content = message.content.replace(REPLY, "");
    }
    marked.messages[reply] =
        ChatMessage { role: "assistant".into(), content: REPLY.into(), ..Default::default() };
    marked
}

/// What the template writes before the text of the last message of `chat`, and after it.
pub(crate) fn around_last_reply(reader: &Reader, chat: &Chat) -> Result<[String; 2], Status> {
    let text = render_finished(reader, &marked(chat, chat.messages.len() - 1))?;
    let parts = text.rsplit_once(REPLY);
    let (before, after) =
        parts.ok_or_else(|| invalid("this model's chat template leaves replies out"))?;
    Ok([before.into(), after.into()])
}

/// What the template writes after message number `reply`, from the token that ends it.
fn after_reply(reader: &Reader, chat: &Chat, reply: usize) -> Result<String, Status> {
    let left_out = || invalid("this model's chat template leaves earlier replies out");
    let chat = reader.format.history(chat);
    let mut marked = marked(&chat, reply);
    let calls = conversation::extra(&chat.messages[reply]).shift_remove("tool_calls");
    let Some(Value::Array(mut calls)) = calls.filter(|_| !reader.format.is_usual()) else {
        return Ok(render(reader, &marked)?.split_once(REPLY).ok_or_else(left_out)?.1.into());
    };

    // These templates write a tool's result only after its call, so the arguments are the stand-in.
    for call in &mut calls {
        if let Some(Value::Object(function)) = call.get_mut("function") {
            function.insert("arguments".into(), json!({"reply": REPLY}));
        }
    }
    marked.messages[reply].content.clear();
    marked.messages[reply].extra_json = json!({"tool_calls": calls}).to_string();
    let text = render(reader, &marked)?;
    let (_, rest) = text.rsplit_once(REPLY).ok_or_else(left_out)?;
    let tokenizer = &reader.tokenizer;
    let stops = tokenizer.stop_tokens().iter().flat_map(|&id| tokenizer.decode_verbatim(&[id]));
    let end = stops.filter(|stop| !stop.is_empty()).filter_map(|stop| rest.find(&stop)).min();
    let end =
        end.ok_or_else(|| invalid("this model's chat template ends a call with no stop token"));
    Ok(rest[end?..].into())
}

/// The text between a sampled reply, which ends `ids`, and the next one. The last `added` messages
/// come after that reply. Templates may rewrite earlier turns, so the text cannot be had by cutting
/// the old rendering off the new.
pub(crate) fn suffix(
    reader: &Reader,
    chat: &Chat,
    ids: &[u32],
    added: usize,
) -> Result<String, Status> {
    let reply = chat.messages.len().checked_sub(added + 1);
    let reply = reply.filter(|&reply| chat.messages[reply].role == "assistant");
    let reply = reply.ok_or_else(|| invalid("`added` must count the messages after a reply"))?;
    let suffix = after_reply(reader, chat, reply)?;
    let mut systems = chat.messages[reply..].iter().filter(|message| message.role == "system");
    require(
        systems.all(|system| Tokenizer::unmarked(&suffix).contains(system.content.trim())),
        "this model's chat template has no place for a system message after a reply; put it first",
    )?;

    let tokenizer = &reader.tokenizer;
    let Some(&stop) = ids.last().filter(|&&last| tokenizer.is_stop(last)) else {
        return Ok(suffix);
    };
    // The reply has ended itself, so the template's own end is left out.
    let stop = tokenizer.decode_verbatim(&[stop]).map_err(invalid)?;
    let ends = [Some(stop.as_str()), reader.format.end_of_message()];
    let mut ends = ends.into_iter().flatten().filter(|end| !end.is_empty());
    Ok(ends.find_map(|end| suffix.trim_start().strip_prefix(end)).unwrap_or(&suffix).into())
}
