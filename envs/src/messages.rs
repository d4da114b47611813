//! Chat messages, as logs and programs are shown them.

use rollcage_proto::conversation;
use rollcage_proto::v1::{Chat, ChatMessage, Conversations, Trajectory};
use serde_json::Value;

pub(crate) fn message(role: &str, content: impl Into<String>) -> ChatMessage {
    ChatMessage { role: role.into(), content: content.into(), ..Default::default() }
}

pub(crate) fn messages_json(messages: &[ChatMessage]) -> Value {
    messages.iter().map(conversation::to_json).collect()
}

/// `replies` has the messages that follow `prompt` in each trajectory.
pub(crate) fn conversations(
    prompt: &Chat,
    replies: impl IntoIterator<Item = Vec<ChatMessage>>,
) -> Conversations {
    Conversations {
        prompt_json: messages_json(&prompt.messages).to_string(),
        variables_json: prompt.template_kwargs_json.clone(),
        replies_json: replies.into_iter().map(|reply| messages_json(&reply).to_string()).collect(),
    }
}

pub(crate) fn finish_reason(trajectory: &Trajectory) -> &'static str {
    if trajectory.is_truncated() { "length" } else { "stop" }
}
