//! Conversations as the model's chat template writes them.

use rollcage_model::{Message, Tokenizer};
use rollcage_proto::v1::{Chat, ChatMessage, NextTurn};
use serde_json::{Map, Value};
use tonic::Status;

use crate::request::{invalid, require};

/// Stands for the reply, so that what a template writes after it can be found.
const REPLY: &str = "\u{e000}reply\u{e000}";

fn object(json: &str, field: &str) -> Result<Map<String, Value>, Status> {
    match json {
        "" => Ok(Map::new()),
        json => serde_json::from_str(json).map_err(|error| invalid(format!("`{field}`: {error}"))),
    }
}

/// With the assistant's turn opened, and without the reply's prefix.
pub(crate) fn render(tokenizer: &Tokenizer, chat: &Chat) -> Result<String, Status> {
    render_with(tokenizer, chat, false)
}

fn render_with(tokenizer: &Tokenizer, chat: &Chat, is_over: bool) -> Result<String, Status> {
    let message = |ChatMessage { role, content, extra_json }: &ChatMessage| {
        let extra = object(extra_json, "extra_json")?;
        Ok(Message { role: role.clone(), content: content.clone(), extra })
    };
    let messages = chat.messages.iter().map(message).collect::<Result<Vec<_>, Status>>()?;
    let mut kwargs = object(&chat.template_kwargs_json, "template_kwargs_json")?;
    kwargs.extend(is_over.then(|| ("add_generation_prompt".into(), false.into())));
    tokenizer.render(&messages, &kwargs).map_err(invalid)
}

/// What a policy would write for the last message of `chat`, with the end of its turn.
pub(crate) fn last_reply(tokenizer: &Tokenizer, chat: &Chat) -> Result<String, Status> {
    let mut before = chat.clone();
    let content = before.messages.pop().unwrap_or_default().content;
    let whole = render_with(tokenizer, chat, true)?;
    match whole.strip_prefix(&render(tokenizer, &before)?) {
        Some(reply) if chat.reply_prefix.is_empty() => Ok(reply.into()),
        // The template writes a finished turn otherwise than it opens one.
        _ => {
            before.messages.push(ChatMessage {
                role: "assistant".into(),
                content: REPLY.into(),
                ..Default::default()
            });
            let marked = render_with(tokenizer, &before, true)?;
            Ok(content + marked.rsplit_once(REPLY).unwrap_or_default().1)
        }
    }
}

/// The text between a sampled reply and the next one. Templates may rewrite earlier turns, so it
/// cannot be had by cutting the old rendering off the new.
pub(crate) fn suffix(
    tokenizer: &Tokenizer,
    chat: &Chat,
    turn: &NextTurn,
) -> Result<String, Status> {
    let mut marked = chat.clone();
    let reply = chat.messages.len().checked_sub(turn.added as usize + 1);
    let reply = reply.filter(|&reply| chat.messages[reply].role == "assistant");
    let reply = reply.ok_or_else(|| invalid("`added` must count the messages after a reply"))?;
    for message in &mut marked.messages {
        message.content = message.content.replace(REPLY, "");
    }
    marked.messages[reply] =
        ChatMessage { role: "assistant".into(), content: REPLY.into(), extra_json: String::new() };
    let text = render(tokenizer, &marked)?;
    require(text.contains(REPLY), "this model's chat template leaves earlier replies out")?;
    let suffix = text.split_once(REPLY).unwrap_or_default().1;

    let stop = turn.ids.last().filter(|&&last| tokenizer.is_stop(last));
    let stop =
        tokenizer.decode_verbatim(stop.map_or(&[], std::slice::from_ref)).map_err(invalid)?;
    Ok(suffix
        .trim_start()
        .strip_prefix(&stop)
        .filter(|_| !stop.is_empty())
        .unwrap_or(suffix)
        .into())
}
