//! Tool calls in a reply: JSON between `<tool_call>` tags, as Qwen and SmolLM write them, or a bare
//! JSON object, as Llama does.

use serde_json::{Deserializer, Value, json};

const OPEN: &str = "<tool_call>";
const CLOSE: &str = "</tool_call>";

pub const CALL_TAGS: [&str; 2] = [OPEN, CLOSE];

/// Where an end of `text` starts that more text could turn into one of `markers`.
pub fn unsure_from(text: &str, markers: &[impl AsRef<str>]) -> usize {
    let longest = markers.iter().map(|marker| marker.as_ref().len()).max().unwrap_or(0);
    let could_start = |&at: &usize| {
        text.get(at..)
            .is_some_and(|end| markers.iter().any(|marker| marker.as_ref().starts_with(end)))
    };
    (text.len().saturating_sub(longest)..text.len()).find(could_start).unwrap_or(text.len())
}

/// The start of a reply that can only go on as a call, of `name` if there is one.
pub(super) fn opening(name: Option<&str>, prompt: &str) -> String {
    let uses_tags = prompt.contains(OPEN);
    let (tag, arguments) =
        if uses_tags { ("<tool_call>\n", "arguments") } else { ("", "parameters") };
    match name {
        Some(name) => format!("{tag}{{\"name\": {}, \"{arguments}\": {{", json!(name)),
        None => format!("{tag}{{\"name\": \""),
    }
}

/// The calls that `text` starts with, in OpenAI's form, and the text after them.
fn calls_in(text: &str) -> Option<(Vec<Value>, &str)> {
    let mut values = Deserializer::from_str(text).into_iter::<Value>();
    let written = match values.next()?.ok()? {
        Value::Array(several) => several,
        one => vec![one],
    };
    let call = |call: &Value| {
        let arguments = call.get("arguments").or(call.get("parameters"))?;
        let arguments = arguments.as_str().map_or_else(|| arguments.to_string(), str::to_owned);
        let id = format!("call_{:024x}", rand::random::<u128>() >> 32);
        Some(
            json!({"id": id, "type": "function", "function": {"name": call["name"].as_str()?, "arguments": arguments}}),
        )
    };
    Some((written.iter().map(call).collect::<Option<_>>()?, &text[values.byte_offset()..]))
}

/// Splits a reply, as it grows, into its content and its calls. What is no valid call stays content.
#[derive(Clone, Default)]
pub struct CallFinder {
    held: String,
    has_spoken: bool,
}

impl CallFinder {
    pub(super) fn after(opening: &str) -> Self {
        Self { held: opening.into(), has_spoken: false }
    }

    /// The content that is now certain and, at the end, the calls.
    pub fn push(&mut self, text: &str, is_last: bool) -> (String, Vec<Value>) {
        self.held += text;
        let may_be_bare =
            !self.has_spoken && self.held.trim_start().chars().next().is_none_or(|c| c == '{');
        if !is_last {
            let certain = match may_be_bare {
                true => 0,
                false => self.held.find(OPEN).unwrap_or_else(|| unsure_from(&self.held, &[OPEN])),
            };
            self.has_spoken |= certain > 0;
            return (self.held.drain(..certain).collect(), Vec::new());
        }
        if let Some((calls, _)) =
            calls_in(&self.held).filter(|(_, rest)| may_be_bare && rest.trim().is_empty())
        {
            return (String::new(), calls);
        }
        let (mut content, mut calls, mut rest) = (String::new(), Vec::new(), &self.held[..]);
        while let Some((before, after)) = rest.split_once(OPEN) {
            content += before;
            rest = after;
            match calls_in(after) {
                Some((found, after)) => {
                    calls.extend(found);
                    rest = after.trim_start().strip_prefix(CLOSE).map_or(after, str::trim_start);
                }
                None => content += OPEN,
            }
        }
        (content + rest, calls)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The content, and each call as `name(arguments)`. It is the same however the text is cut.
    fn split(text: &str) -> (String, Vec<String>) {
        let outcomes = [1, 3, text.len()].map(|size| {
            let (mut finder, mut content) = (CallFinder::default(), String::new());
            for part in Vec::from_iter(text.chars()).chunks(size) {
                content += &finder.push(&String::from_iter(part), false).0;
            }
            let (rest, calls) = finder.push("", true);
            let text = |call: &Value, key: &str| call["function"][key].as_str().unwrap().to_owned();
            let calls = calls
                .iter()
                .map(|call| format!("{}({})", text(call, "name"), text(call, "arguments")));
            (content + &rest, Vec::from_iter(calls))
        });
        assert!(outcomes.iter().all(|outcome| *outcome == outcomes[0]));
        outcomes[0].clone()
    }

    #[test]
    fn each_familys_calls_are_found() {
        let qwen = "Café: <tool_call>\n{\"name\": \"a\", \"arguments\": {\"x\": \"</tool_call>\"}}\n</tool_call>\n\
                    <tool_call>\n{\"name\": \"b\", \"arguments\": {}}";
        assert_eq!(
            split(qwen),
            ("Café: ".into(), vec![r#"a({"x":"</tool_call>"})"#.into(), "b({})".into()])
        );
        assert_eq!(
            split(r#"<tool_call>[{"name": "a", "arguments": {}}]</tool_call>"#).1,
            ["a({})"]
        );
        assert_eq!(
            split(r#" {"name": "a", "parameters": {"x": 1}}"#),
            (String::new(), vec![r#"a({"x":1})"#.into()])
        );
    }

    #[test]
    fn what_is_no_call_stays_text() {
        for text in [
            r#"{"name": "Ada"}"#,
            "a <tool b",
            "<tool_call>{\"name\": \"a\", \"argu",
            r#"So {"name": "a", "arguments": {}}"#,
        ] {
            assert_eq!(split(text), (text.into(), vec![]));
        }
    }
}
