//! Telling a model's format from its files.

use super::{Calls, Format, Thinking, harmony};
use crate::thinking::OPEN;

/// What the files say. The earlier field wins.
#[derive(Default)]
pub struct Clues<'a> {
    /// The tokenizer's `response_template` or `response_schema`, as JSON.
    pub declaration: &'a str,
    /// The sources of the chat templates.
    pub template: &'a str,
    /// The names of the added tokens, in one text.
    pub tokens: &'a str,
}

/// A mark that tells each kind from those after it.
const THINKING: [(&str, Thinking); 4] = [
    (harmony::CHANNEL, Thinking::Harmony),
    ("<|channel>", Thinking::Gemma),
    ("[THINK]", Thinking::Mistral),
    (OPEN, Thinking::Tags),
];
const CALLS: [(&str, Calls); 7] = [
    ("<|tool_call>", Calls::Gemma),
    ("<parameter=", Calls::Xml),
    ("<tool_call>", Calls::Json),
    ("[ARGS]", Calls::MistralNamed),
    ("[TOOL_CALLS]", Calls::MistralList),
    ("<function_calls>", Calls::Python),
    ("<|tool_call|>", Calls::List),
];

fn first_marked<T: Copy>(texts: &[&str], marks: &[(&str, T)]) -> Option<T> {
    let in_text = |text: &&str| marks.iter().find(|(mark, _)| text.contains(mark));
    texts.iter().find_map(in_text).map(|&(_, kind)| kind)
}

impl Format {
    pub fn of(clues: &Clues) -> Self {
        // Its marks may be in regular expressions.
        let declaration = clues.declaration.replace('\\', "");
        let template = clues.template;
        let template_writes_calls = template.contains("tool_calls");
        // A vocabulary is often shared with models that are trained otherwise.
        let tokens = if template_writes_calls { "" } else { clues.tokens };

        let thinking = first_marked(&[&declaration, template], &THINKING).unwrap_or_default();
        let calls = match thinking {
            Thinking::Harmony => Calls::Harmony,
            _ => first_marked(&[&declaration, template, tokens], &CALLS).unwrap_or_default(),
        };
        let template_wants_tools_in_system = template.contains("message['tools']");
        Self { thinking, calls, template_writes_calls, template_wants_tools_in_system }
    }
}
