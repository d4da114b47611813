//! A reply, put into the usual format for rewards and judges.

use serde_json::Value;

use super::harmony::Messages;
use super::{Call, Format, Thinking};
use crate::thinking::{CLOSE, OPEN, after_thinking};
use crate::v1::Chat;

/// The `tools` among the variables of its template.
pub fn offered_tools(chat: &Chat) -> Vec<Value> {
    let mut variables: serde_json::Map<String, Value> =
        serde_json::from_str(&chat.template_kwargs_json).unwrap_or_default();
    match variables.shift_remove("tools") {
        Some(Value::Array(tools)) => tools,
        _ => Vec::new(),
    }
}

impl Format {
    /// `reply` is whole, with the part of it that was in the prompt. Calls are looked for only if
    /// there are `tools`.
    pub fn to_usual(self, reply: &str, tools: &[Value]) -> String {
        if self.is_usual() {
            return reply.into();
        }
        let (thought, answer) = match self.thinking {
            Thinking::Harmony => return of_harmony(reply, tools),
            Thinking::Tags => {
                let answer = after_thinking(reply);
                (reply[..reply.len() - answer.len()].to_owned(), answer)
            }
            own => retagged(own, reply),
        };
        if tools.is_empty() {
            return thought + answer;
        }
        let (content, calls) = self.calls.split(answer, tools);
        thought + &content + &tagged(&calls)
    }
}

/// The think block, and the answer. As in the usual format, all up to the last closing tag is
/// thinking, and thinking that never ends leaves no answer.
fn retagged(thinking: Thinking, reply: &str) -> (String, &str) {
    let [open, close] = thinking.tags();
    let untagged = |text: &str| {
        let text = text.replace(thinking.opening(), "");
        text.replace(open, "").replace(close, "")
    };
    match reply.rsplit_once(close) {
        Some((thought, answer)) if !answer.contains(open) => {
            (block(&untagged(thought)) + CLOSE, answer)
        }
        None if !reply.contains(open) => (String::new(), reply),
        _ => (block(&untagged(reply)), ""),
    }
}

fn of_harmony(text: &str, tools: &[Value]) -> String {
    let mut messages = Messages::new(!tools.is_empty());
    let reply = messages.push(text, true);
    if messages.is_thinking() {
        return block(&reply.reasoning);
    }
    let has_thought = !reply.reasoning.is_empty();
    let thought = if has_thought { block(&reply.reasoning) + CLOSE } else { String::new() };
    thought + &reply.content + &tagged(&reply.calls)
}

/// An open think block. To these models its tags are mere words, so in a thought they are broken up.
fn block(thought: &str) -> String {
    OPEN.to_owned() + &thought.replace(OPEN, "< think>").replace(CLOSE, "< /think>")
}

fn tagged(calls: &[Call]) -> String {
    Vec::from_iter(calls.iter().map(Call::tagged)).join("\n")
}
