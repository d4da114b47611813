//! Chat messages as the text that a judge reads.

use super::extra;
use crate::v1::ChatMessage;

/// What a judge reads of a message: its content, and the tools that it calls.
pub fn spoken(message: &ChatMessage) -> String {
    let calls = extra(message).shift_remove("tool_calls").unwrap_or_default();
    let calls = calls.as_array().into_iter().flatten();
    let calls = calls.map(|call| format!("[calls {}]", call["function"]));
    let content = Some(message.content.clone()).filter(|content| !content.is_empty());
    Vec::from_iter(content.into_iter().chain(calls)).join("\n")
}

/// The same of a conversation, with each speaker's role.
pub fn transcript(messages: &[ChatMessage]) -> String {
    let turns = messages.iter().map(|message| format!("{}: {}", message.role, spoken(message)));
    Vec::from_iter(turns).join("\n\n")
}

/// The same, but one message from `usual_role` needs no label.
pub fn as_text(turns: &[ChatMessage], usual_role: &str) -> String {
    match turns {
        [only] if only.role == usual_role => spoken(only),
        _ => transcript(turns),
    }
}
