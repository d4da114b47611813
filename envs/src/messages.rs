//! Chat messages, as logs and judges are shown them.

use rollcage_proto::conversation;
use rollcage_proto::v1::{ChatMessage, Trajectory};
use serde_json::Value;

pub(crate) fn message(role: &str, content: impl Into<String>) -> ChatMessage {
    ChatMessage { role: role.into(), content: content.into(), ..Default::default() }
}

pub(crate) fn messages_json(messages: &[ChatMessage]) -> Value {
    messages.iter().map(conversation::to_json).collect()
}

/// What a judge reads of a message: its content, and the tools that it calls.
pub(crate) fn spoken(message: &ChatMessage) -> String {
    let calls = conversation::extra(message).shift_remove("tool_calls").unwrap_or_default();
    let calls = calls.as_array().into_iter().flatten();
    let calls = calls.map(|call| format!("[calls {}]", call["function"]));
    let content = Some(message.content.clone()).filter(|content| !content.is_empty());
    Vec::from_iter(content.into_iter().chain(calls)).join("\n")
}

/// The same of a conversation, with each speaker's role.
pub(crate) fn transcript(messages: &[ChatMessage]) -> String {
    let turns = messages.iter().map(|message| format!("{}: {}", message.role, spoken(message)));
    Vec::from_iter(turns).join("\n\n")
}

pub(crate) fn finish_reason(trajectory: &Trajectory) -> &'static str {
    if trajectory.is_truncated() { "length" } else { "stop" }
}
