//! How a model writes its thinking and its tool calls.
//!
//! The *usual* format has `<think>` tags, and JSON between `<tool_call>` tags. Environments, recipes
//! and data know no other. `prefix` and `history` turn it into a model's own, and `usual` turns a
//! reply back. `parser` splits a reply for OpenAI's clients. None of them touches what was sampled.

mod calls;
mod clues;
mod harmony;
mod history;
mod literal;
mod parser;
mod prefix;
#[cfg(test)]
mod tests;
mod usual;
mod xml;

use serde::{Deserialize, Serialize};

pub use self::calls::{CALL_TAGS, Call};
pub use self::clues::Clues;
pub use self::parser::{Parser, Reply};
pub(crate) use self::prefix::usual_call_opening;
pub use self::usual::offered_tools;
use crate::thinking::{self, CLOSE, OPEN};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Format {
    pub thinking: Thinking,
    pub calls: Calls,
    /// Whether the chat template writes a message's `tool_calls`.
    template_writes_calls: bool,
    /// Whether it looks for the tools in the system message.
    template_wants_tools_in_system: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Thinking {
    /// `<think>…</think>`
    #[default]
    Tags,
    /// `[THINK]…[/THINK]`
    Mistral,
    /// `<|channel>thought\n…<channel|>`
    Gemma,
    /// A message on the `analysis` channel.
    Harmony,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Calls {
    /// `<tool_call>{"name": …, "arguments": …}</tool_call>`, or the object as the whole reply.
    #[default]
    Json,
    /// `<|tool_call|>[{"name": …, "arguments": …}]`
    List,
    /// `[TOOL_CALLS][{"name": …, "arguments": …}]`
    MistralList,
    /// `[TOOL_CALLS]name[ARGS]{…}`
    MistralNamed,
    /// `<function_calls>name(key=value)</function_calls>`
    Python,
    /// `<tool_call><function=name><parameter=key>value</parameter></function></tool_call>`
    Xml,
    /// `<|tool_call>call:name{key:<|"|>value<|"|>}<tool_call|>`
    Gemma,
    /// A message that has a recipient.
    Harmony,
}

const GEMMA_THOUGHT: &str = "<|channel>thought\n";

impl Thinking {
    /// The opening and the closing token. Harmony has headers in their place.
    fn tags(self) -> [&'static str; 2] {
        match self {
            Self::Tags | Self::Harmony => [OPEN, CLOSE],
            Self::Mistral => ["[THINK]", "[/THINK]"],
            Self::Gemma => ["<|channel>", "<channel|>"],
        }
    }

    /// All that is written before the first word of a thought.
    fn opening(self) -> &'static str {
        match self {
            Self::Tags | Self::Mistral => self.tags()[0],
            Self::Gemma => GEMMA_THOUGHT,
            Self::Harmony => "<|channel|>analysis<|message|>",
        }
    }
}

impl Format {
    /// What a worker says of its model. One that says nothing has the usual format.
    pub fn from_json(json: &str) -> Self {
        serde_json::from_str(json).unwrap_or_default()
    }

    pub fn to_json(self) -> String {
        serde_json::json!(self).to_string()
    }

    pub fn is_usual(self) -> bool {
        self.thinking == Thinking::Tags && self.calls == Calls::Json
    }

    /// The tokens without which a reply cannot be parsed, though they may be special.
    pub fn tags(self) -> Vec<&'static str> {
        [&[OPEN, CLOSE], &CALL_TAGS, &self.thinking.tags(), self.calls.tags()].concat()
    }

    /// The tokens that end a reply, whatever the model's files declare.
    pub fn end_tokens(self) -> &'static [&'static str] {
        match self.calls {
            Calls::Harmony => &[harmony::RETURN, harmony::CALL],
            Calls::Gemma => &["<|tool_response>"],
            _ => &[],
        }
    }

    /// The token that ends one message of a reply, and not the reply.
    pub fn end_of_message(self) -> Option<&'static str> {
        (self.thinking == Thinking::Harmony).then_some(harmony::END)
    }

    /// The start of a thought, if `prompt` ends with one. Otherwise nothing.
    pub fn left_open(self, prompt: &str) -> &str {
        thinking::ending(prompt, self.thinking.opening().trim_end())
    }

    /// The same for an empty thought, with which a template forbids thinking.
    pub fn closed_early(self, prompt: &str) -> &str {
        let close = thinking::ending(prompt, self.thinking.tags()[1]);
        if close.is_empty() {
            return "";
        }
        let before = &prompt[..prompt.len() - close.len()];
        &prompt[before.len() - self.left_open(before).len()..]
    }

    /// Whether a reply to `prompt` may think although it was not asked to.
    pub fn may_think_unasked(self, prompt: &str) -> bool {
        !self.is_usual() || !self.left_open(prompt).is_empty()
    }
}

/// The length of the text before the first of `markers`, and that marker. Unless `text` is whole,
/// an end of it that could still grow into a marker is not counted.
fn next_marker(
    text: &str,
    markers: &[&'static str],
    is_whole: bool,
) -> (usize, Option<&'static str>) {
    for (at, _) in text.char_indices() {
        let rest = &text[at..];
        let may_grow = |marker: &&str| marker.len() > rest.len() && marker.starts_with(rest);
        if !is_whole && markers.iter().any(may_grow) {
            return (at, None);
        }
        if let Some(marker) = markers.iter().find(|marker| rest.starts_with(**marker)) {
            return (at, Some(marker));
        }
    }
    (text.len(), None)
}
