//! The tool calls in a finished answer. What is no valid call stays content.

use serde_json::{Deserializer, Value, json};

use super::literal::{GEMMA_QUOTE, Literals};
use super::{Calls, harmony, next_marker, xml};

const OPEN: &str = "<tool_call>";
const CLOSE: &str = "</tool_call>";

pub const CALL_TAGS: [&str; 2] = [OPEN, CLOSE];

/// Mistral's templates refuse an id of any other length.
pub(super) const MISTRAL_ID_LENGTH: usize = 9;

#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub name: String,
    /// An object, or else text as the model wrote it.
    pub arguments: Value,
    /// If the model wrote one.
    pub id: Option<String>,
}

/// Some calls, and the text after them.
type Found<'a> = Option<(Vec<Call>, &'a str)>;

impl Call {
    pub(super) fn new(name: &str, arguments: Value) -> Self {
        Self { name: name.into(), arguments, id: None }
    }

    /// As the usual format writes it.
    pub fn tagged(&self) -> String {
        let mut call = json!({"name": self.name, "arguments": self.arguments});
        if let Some(id) = &self.id {
            call["id"] = json!(id);
        }
        format!("{OPEN}\n{call}\n{CLOSE}")
    }

    /// As OpenAI reports it, with an id that the model's template will take back.
    pub(crate) fn reported(&self, kind: Calls) -> Value {
        let random = format!("{:024x}", rand::random::<u128>() >> 32);
        let id = match &self.id {
            _ if !kind.is_mistral() => format!("call_{random}"),
            Some(own) if own.len() == MISTRAL_ID_LENGTH => own.clone(),
            _ => random[..MISTRAL_ID_LENGTH].to_owned(),
        };
        let arguments = match &self.arguments {
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        json!({"id": id, "type": "function", "function": {"name": self.name, "arguments": arguments}})
    }
}

impl Calls {
    pub(super) fn is_mistral(self) -> bool {
        matches!(self, Self::MistralList | Self::MistralNamed)
    }

    /// Its tokens, beside the usual tags.
    pub(super) fn tags(self) -> &'static [&'static str] {
        match self {
            Self::Json | Self::Xml => &[],
            Self::List => &["<|tool_call|>", "<|/tool_call|>"],
            Self::MistralList | Self::MistralNamed => &["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
            Self::Python => &["<function_calls>", "</function_calls>"],
            Self::Gemma => &["<|tool_call>", "<tool_call|>", GEMMA_QUOTE],
            Self::Harmony => &harmony::TOKENS,
        }
    }

    pub(super) fn openers(self) -> &'static [&'static str] {
        match self {
            Self::Json | Self::Xml => &[OPEN],
            // Granite 3.1 is asked for the first, and may write the second.
            Self::List => &["<|tool_call|>", OPEN],
            Self::MistralList | Self::MistralNamed => &["[TOOL_CALLS]"],
            Self::Python => &["<function_calls>"],
            Self::Gemma => &["<|tool_call>"],
            Self::Harmony => &[],
        }
    }

    fn closers(self) -> &'static [&'static str] {
        match self {
            Self::Json | Self::Xml => &[CLOSE],
            Self::List => &["<|/tool_call|>", CLOSE],
            Self::Python => &["</function_calls>"],
            Self::Gemma => &["<tool_call|>"],
            Self::MistralList | Self::MistralNamed | Self::Harmony => &[],
        }
    }

    /// What an answer may start with that is all calls, and has no opener.
    pub(super) fn bare_starts(self) -> &'static [char] {
        match self {
            Self::Json => &['{'],
            Self::List => &['{', '['],
            _ => &[],
        }
    }

    /// The content and the calls. `tools` gives the types of arguments that are written as text.
    pub(super) fn split(self, answer: &str, tools: &[Value]) -> (String, Vec<Call>) {
        let mut content = String::new();
        let mut calls = Vec::new();
        let mut rest = answer;
        while let (at, Some(opener)) = next_marker(rest, self.openers(), true) {
            content += &rest[..at];
            rest = &rest[at + opener.len()..];
            let Some((found, after)) = self.after_opener(rest, tools) else {
                content += opener;
                continue;
            };
            calls.extend(found);
            let mut closers = self.closers().iter();
            let closed = closers.find_map(|closer| after.trim_start().strip_prefix(closer));
            rest = closed.map_or(after, str::trim_start);
        }
        (content + rest, calls)
    }

    fn after_opener<'a>(self, text: &'a str, tools: &[Value]) -> Found<'a> {
        match self {
            Self::Json | Self::List => json_calls(text),
            Self::MistralList | Self::MistralNamed => json_calls(text).or_else(|| named_call(text)),
            Self::Python => python_calls(text),
            Self::Xml => {
                let call = xml::call(text, tools);
                call.map(|(call, rest)| (vec![call], rest)).or_else(|| json_calls(text))
            }
            Self::Gemma => gemma_call(text),
            Self::Harmony => None,
        }
    }
}

/// The calls of an answer that is JSON and nothing else.
pub(super) fn bare(answer: &str) -> Option<Vec<Call>> {
    let (calls, rest) = json_calls(answer)?;
    (!calls.is_empty() && rest.trim().is_empty()).then_some(calls)
}

fn leading_json(text: &str) -> Option<(Value, &str)> {
    let mut values = Deserializer::from_str(text).into_iter::<Value>();
    let value = values.next()?.ok()?;
    Some((value, &text[values.byte_offset()..]))
}

/// A tool's name, and the text after it.
fn leading_name(text: &str) -> Option<(&str, &str)> {
    let text = text.trim_start();
    let is_past = |c: char| !c.is_alphanumeric() && !"_-.:/".contains(c);
    let length = text.find(is_past).filter(|&length| length > 0)?;
    Some(text.split_at(length))
}

/// One object, or a list of them.
fn json_calls(text: &str) -> Found<'_> {
    let (written, rest) = leading_json(text)?;
    let written = match written {
        Value::Array(several) => several,
        one => vec![one],
    };
    let call = |call: &Value| {
        Some(Call {
            name: call["name"].as_str()?.into(),
            arguments: call.get("arguments").or(call.get("parameters"))?.clone(),
            id: call["id"].as_str().map(str::to_owned),
        })
    };
    Some((written.iter().map(call).collect::<Option<_>>()?, rest))
}

fn named_call(text: &str) -> Found<'_> {
    let (name, mut rest) = leading_name(text)?;
    let mut id = None;
    if let Some(after) = rest.strip_prefix("[CALL_ID]") {
        let (own, after) = leading_name(after)?;
        id = Some(own.to_owned());
        rest = after;
    }
    let (arguments, rest) = leading_json(rest.strip_prefix("[ARGS]").unwrap_or(rest))?;
    arguments.is_object().then(|| (vec![Call { name: name.into(), arguments, id }], rest))
}

fn gemma_call(text: &str) -> Found<'_> {
    let (name, rest) = leading_name(text.trim_start().strip_prefix("call:")?)?;
    let mut literals = Literals::new(rest.strip_prefix('{')?);
    let arguments = literals.entries(":", "}")?;
    Some((vec![Call::new(name, arguments)], literals.rest))
}

/// All up to the closing tag.
fn python_calls(mut text: &str) -> Found<'_> {
    let mut calls = Vec::new();
    loop {
        text = text.trim_start_matches(|c: char| c.is_whitespace() || "[],".contains(c));
        if text.is_empty() || text.starts_with("</function_calls>") {
            return (!calls.is_empty()).then_some((calls, text));
        }
        let (name, rest) = leading_name(text)?;
        let mut literals = Literals::new(rest.strip_prefix('(')?);
        calls.push(Call::new(name, literals.entries("=", ")")?));
        text = literals.rest;
    }
}
