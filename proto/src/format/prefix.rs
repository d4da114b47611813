//! The start of a reply, put into a model's own format.

use serde_json::json;

use super::harmony::NEXT_MESSAGE;
use super::{Calls, Format, Thinking};
use crate::thinking::{CLOSE, OPEN};

const BEFORE_NAME: &str = "<tool_call>\n{\"name\": ";
const AFTER_NAME: &str = ", \"arguments\": {";

/// The start of a reply that can only go on as a call, of `name` if there is one.
pub(crate) fn usual_call_opening(name: Option<&str>) -> String {
    match name {
        Some(name) => format!("{BEFORE_NAME}{}{AFTER_NAME}", json!(name)),
        None => format!("{BEFORE_NAME}\""),
    }
}

impl Calls {
    /// The same start in this format.
    fn opening(self, name: Option<&str>) -> String {
        let in_json = "\", \"arguments\": {";
        let (before, after) = match self {
            Self::Json => return usual_call_opening(name),
            Self::List => ("<|tool_call|>[{\"name\": \"", in_json),
            Self::MistralList => ("[TOOL_CALLS][{\"name\": \"", in_json),
            Self::MistralNamed => ("[TOOL_CALLS]", "[ARGS]{"),
            Self::Python => ("<function_calls>", "("),
            Self::Xml => ("<tool_call>\n<function=", ">\n"),
            Self::Gemma => ("<|tool_call>call:", "{"),
            Self::Harmony => {
                ("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>{")
            }
        };
        name.map_or_else(|| before.into(), |name| format!("{before}{name}{after}"))
    }

    /// If `prefix` ends with the usual opening of a call: the text before it, and this format's own.
    fn split_opening(self, prefix: &str) -> Option<(&str, String)> {
        let (text, rest) = prefix.rsplit_once(BEFORE_NAME)?;
        if rest == "\"" {
            return Some((text, self.opening(None)));
        }
        let name: String = serde_json::from_str(rest.strip_suffix(AFTER_NAME)?).ok()?;
        Some((text, self.opening(Some(&name))))
    }
}

impl Format {
    /// What is added to `prompt` so that the reply starts with `prefix`, which is in the usual format.
    pub fn prefix(self, prompt: &str, prefix: &str) -> String {
        if self.is_usual() || prefix.is_empty() {
            return prefix.into();
        }
        let (text, call) = self.calls.split_opening(prefix).unwrap_or((prefix, String::new()));
        let opened = text.trim_start().strip_prefix(OPEN);
        let text = opened.unwrap_or(text);
        let is_thinking = opened.is_some() || !self.left_open(prompt).is_empty();
        let (thought, answer) = match text.split_once(CLOSE) {
            Some((thought, answer)) => (thought, answer.trim_start()),
            None if !is_thinking => ("", text),
            None if call.is_empty() => return self.begun_thought(prompt, text),
            None => (text, ""),
        };
        let answer = match self.thinking {
            Thinking::Harmony if call.is_empty() => format!("<|channel|>final<|message|>{answer}"),
            Thinking::Harmony if !answer.is_empty() => {
                format!("<|channel|>commentary<|message|>{answer}{NEXT_MESSAGE}")
            }
            _ => answer.into(),
        };
        self.thought(prompt, thought) + &answer + &call
    }

    /// All of the reply that is in the prompt, if `prefix` is added to it.
    pub fn reply_start(self, prompt: &str, prefix: &str) -> String {
        self.left_open(prompt).to_owned() + &self.prefix(prompt, prefix)
    }

    /// What is added to `prompt` so that the reply has thought `reasoning`, and can only go on to answer.
    pub fn thought(self, prompt: &str, reasoning: &str) -> String {
        let reasoning = reasoning.trim_end();
        if reasoning.is_empty() && self.left_open(prompt).is_empty() {
            return String::new();
        }
        let close = match self.thinking {
            Thinking::Tags => "\n</think>\n\n",
            Thinking::Gemma if !reasoning.is_empty() => "\n<channel|>",
            Thinking::Gemma | Thinking::Mistral => self.thinking.tags()[1],
            Thinking::Harmony => NEXT_MESSAGE,
        };
        self.begun_thought(prompt, reasoning) + close
    }

    fn begun_thought(self, prompt: &str, text: &str) -> String {
        match self.thinking {
            _ if !self.left_open(prompt).is_empty() => text.trim_start().into(),
            Thinking::Tags => format!("{OPEN}{text}"),
            own => format!("{}{}", own.opening(), text.trim_start()),
        }
    }
}
