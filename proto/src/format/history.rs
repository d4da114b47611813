//! A conversation, put as a model's chat template needs it.
//!
//! An earlier reply may hold its thinking and its calls under their own keys, or in its content in
//! the usual format. Few templates understand both.

use std::collections::VecDeque;

use serde_json::{Map, Value, json};

use super::calls::MISTRAL_ID_LENGTH;
use super::{Call, Calls, Format, Thinking, offered_tools};
use crate::conversation::{self, REASONING_KEYS};
use crate::thinking::{CLOSE, OPEN, after_thinking};
use crate::v1::{Chat, ChatMessage};

/// A message, with its other keys parsed.
struct Parts {
    content: String,
    extra: Map<String, Value>,
}

impl Format {
    /// `chat` with as many messages, each as the template takes it. Doing it twice changes nothing.
    pub fn history(self, chat: &Chat) -> Chat {
        let mut chat = chat.clone();
        if self.is_usual() {
            return chat;
        }
        let has_tools = !offered_tools(&chat).is_empty();
        let mut unanswered = VecDeque::new();
        for (number, message) in chat.messages.iter_mut().enumerate() {
            if message.role == "assistant" {
                let reasoning = self.take_reasoning(message);
                edit(message, |parts| {
                    if has_tools {
                        self.lift_calls(parts);
                    }
                    unanswered = self.name_calls(parts, number);
                    self.spell_calls(parts);
                    self.place_reasoning(parts, reasoning);
                });
            } else if message.role == "tool" {
                edit(message, |parts| self.name_result(parts, unanswered.pop_front()));
            }
        }
        chat
    }

    /// Moves the tools into the system message, for a template that looks for them there.
    pub fn place_tools(self, chat: &mut Chat) {
        if !self.template_wants_tools_in_system {
            return;
        }
        let tools = offered_tools(chat);
        if tools.is_empty() {
            return;
        }
        if chat.messages.first().is_none_or(|first| first.role != "system") {
            chat.messages.insert(0, ChatMessage { role: "system".into(), ..Default::default() });
        }
        let functions = tools.iter().map(|tool| tool.get("function").unwrap_or(tool).clone());
        let functions = Value::from_iter(functions).to_string();
        edit(&mut chat.messages[0], |parts| {
            parts.extra.insert("tools".into(), functions.into());
        });
    }

    /// Takes a reply's thinking out of it, unless the model's own tags are the usual ones.
    pub fn take_reasoning(self, message: &mut ChatMessage) -> String {
        if self.thinking == Thinking::Tags {
            return String::new();
        }
        let mut reasoning = conversation::reasoning(message).unwrap_or_default();
        edit(message, |parts| {
            parts.extra.retain(|key, _| !REASONING_KEYS.contains(&key.as_str()));
            if let Some(text) = parts.content.trim_start().strip_prefix(OPEN) {
                let (thought, answer) = text.split_once(CLOSE).unwrap_or((text, ""));
                reasoning += thought.trim();
                parts.content = answer.trim_start().to_owned();
            }
        });
        reasoning
    }

    fn place_reasoning(self, parts: &mut Parts, mut reasoning: String) {
        if reasoning.is_empty() {
            return;
        }
        if self.thinking == Thinking::Mistral {
            let [open, close] = self.thinking.tags();
            parts.content = format!("{open}{reasoning}{close}{}", parts.content);
            return;
        }
        // Harmony's template writes the content of a call as thinking, and refuses to have both.
        let has_both = parts.extra.contains_key("tool_calls") && !parts.content.is_empty();
        if self.thinking == Thinking::Harmony && has_both {
            reasoning = format!("{reasoning}\n{}", std::mem::take(&mut parts.content));
        }
        parts.extra.insert(REASONING_KEYS[0].into(), reasoning.into());
    }

    /// Moves calls in the usual format out of the content.
    fn lift_calls(self, parts: &mut Parts) {
        let can_be_written = self.template_writes_calls || self.calls == Calls::List;
        if !can_be_written || parts.extra.contains_key("tool_calls") {
            return;
        }
        let answer = after_thinking(&parts.content);
        let thought = &parts.content[..parts.content.len() - answer.len()];
        let (content, calls) = Calls::Json.split(answer, &[]);
        if calls.is_empty() {
            return;
        }
        parts.content = format!("{thought}{}", content.trim_end());
        let keyed = |Call { name, arguments, id }: Call| {
            let function = json!({"name": name, "arguments": arguments});
            json!({"id": id, "type": "function", "function": function})
        };
        parts.extra.insert("tool_calls".into(), calls.into_iter().map(keyed).collect());
    }

    /// Writes the calls into the content, for a template that passes over `tool_calls`.
    fn spell_calls(self, parts: &mut Parts) {
        if self.template_writes_calls || self.calls != Calls::List {
            return;
        }
        let Some(Value::Array(calls)) = parts.extra.shift_remove("tool_calls") else { return };
        let calls = Vec::from_iter(calls.iter().map(|call| spaced(&call["function"])));
        // Phi-4-mini closes the list with a token, and Granite has none.
        let close = if self.template_wants_tools_in_system { "<|/tool_call|>" } else { "" };
        parts.content += &format!("<|tool_call|>[{}]{close}", calls.join(", "));
    }

    /// Gives each call of message `number` an id, by which templates pair it with its result.
    fn name_calls(self, parts: &mut Parts, number: usize) -> VecDeque<String> {
        let calls = parts.extra.get_mut("tool_calls").and_then(Value::as_array_mut);
        let calls = calls.into_iter().flatten().filter_map(Value::as_object_mut);
        let named = calls.enumerate().map(|(index, call)| {
            let own = call.get("id").and_then(Value::as_str);
            let id = self.id(own.unwrap_or(&format!("call_{number}_{index}")));
            call.insert("id".into(), json!(id));
            id
        });
        named.collect()
    }

    /// A result that names no call answers the `next` in order.
    fn name_result(self, parts: &mut Parts, next: Option<String>) {
        let own = parts.extra.get("tool_call_id").and_then(Value::as_str);
        if let Some(id) = own.map(|own| self.id(own)).or(next) {
            parts.extra.insert("tool_call_id".into(), id.into());
        }
    }

    fn id(self, given: &str) -> String {
        if !self.calls.is_mistral() || given.len() == MISTRAL_ID_LENGTH {
            return given.into();
        }
        blake3::hash(given.as_bytes()).to_hex()[..MISTRAL_ID_LENGTH].into()
    }
}

fn edit(message: &mut ChatMessage, change: impl FnOnce(&mut Parts)) {
    let extra = conversation::extra(message);
    let mut parts = Parts { content: std::mem::take(&mut message.content), extra: extra.clone() };
    change(&mut parts);
    message.content = parts.content;
    // Keys that could not be read stay, so that the renderer can report them.
    if parts.extra != extra {
        message.extra_json = Value::Object(parts.extra).to_string();
    }
}

/// JSON with a space after each comma and colon, as models are trained on it.
fn spaced(value: &Value) -> String {
    match value {
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(spaced)).join(", ")),
        Value::Object(entries) => {
            let entry = |(key, value)| format!("{}: {}", json!(key), spaced(value));
            format!("{{{}}}", Vec::from_iter(entries.iter().map(entry)).join(", "))
        }
        other => other.to_string(),
    }
}
