//! Splits a reply, as it grows, into its reasoning, its content and its calls.

use std::sync::Arc;

use serde_json::Value;

use super::harmony::Messages;
use super::{Call, Format, GEMMA_THOUGHT, Thinking, calls, next_marker};
use crate::thinking::{CLOSE, OPEN};

/// A reply, or the next part of one.
#[derive(Debug, Default, PartialEq)]
pub struct Reply {
    pub reasoning: String,
    pub content: String,
    /// They all come in the last part.
    pub calls: Vec<Call>,
}

#[derive(Clone)]
pub struct Parser {
    kind: Kind,
    calls: Vec<Call>,
}

#[derive(Clone)]
enum Kind {
    Tagged(Tagged),
    Harmony(Messages),
}

impl Parser {
    /// Calls are looked for only if there are `tools`. Unless it `splits_thinking`, think tags and
    /// what they hold stay in the content.
    pub fn new(format: Format, tools: &[Value], splits_thinking: bool) -> Self {
        let kind = match format.thinking {
            Thinking::Harmony => Kind::Harmony(Messages::new(!tools.is_empty())),
            _ => Kind::Tagged(Tagged {
                format,
                tools: tools.into(),
                splits_thinking,
                ..Default::default()
            }),
        };
        Self { kind, calls: Vec::new() }
    }

    /// Goes on from the `start` of the reply, which is in the prompt. Only a call in it is reported.
    pub fn after(mut self, start: &str) -> Self {
        self.push(start, false);
        match &mut self.kind {
            Kind::Harmony(messages) => messages.forget_text(),
            Kind::Tagged(tagged) if tagged.is_holding_calls() => {}
            Kind::Tagged(tagged) => tagged.held.clear(),
        }
        self
    }

    /// What is now certain.
    pub fn push(&mut self, text: &str, is_last: bool) -> Reply {
        let mut reply = match &mut self.kind {
            Kind::Tagged(tagged) => tagged.push(text, is_last),
            Kind::Harmony(messages) => messages.push(text, is_last),
        };
        self.calls.append(&mut reply.calls);
        if is_last {
            reply.calls = std::mem::take(&mut self.calls);
        }
        reply
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Part {
    #[default]
    Answer,
    Thought,
    /// All from an opener of calls on.
    Calls,
    /// An answer that may be all calls, with no opener.
    BareCalls,
}

/// Any format in which tags set the thinking and the calls off from the answer.
#[derive(Clone, Default)]
struct Tagged {
    format: Format,
    tools: Arc<[Value]>,
    splits_thinking: bool,
    part: Part,
    held: String,
    has_spoken: bool,
    /// White space after a think tag is layout.
    is_after_tag: bool,
}

impl Tagged {
    fn is_holding_calls(&self) -> bool {
        matches!(self.part, Part::Calls | Part::BareCalls)
    }

    fn push(&mut self, text: &str, is_last: bool) -> Reply {
        self.held += text;
        let mut reply = Reply::default();
        while !self.is_holding_calls() && self.advance(&mut reply, is_last) {}
        if is_last && self.is_holding_calls() {
            let bare = if self.part == Part::BareCalls { calls::bare(&self.held) } else { None };
            let (content, calls) = match bare {
                Some(calls) => (String::new(), calls),
                None => self.format.calls.split(&self.held, &self.tools),
            };
            reply.content += &content;
            reply.calls = calls;
        }
        reply
    }

    /// Gives out the text up to the next marker. Whether another part begins there.
    fn advance(&mut self, reply: &mut Reply, is_last: bool) -> bool {
        if self.is_after_tag {
            self.held = self.held.trim_start().into();
            self.is_after_tag = self.held.is_empty();
        }
        let bare_starts = self.format.calls.bare_starts();
        let may_be_bare = !self.has_spoken && !self.tools.is_empty() && !bare_starts.is_empty();
        if self.part == Part::Answer && may_be_bare {
            if self.held.trim_start().starts_with(bare_starts) {
                self.part = Part::BareCalls;
                return true;
            }
            if self.held.trim_start().is_empty() && !is_last {
                return false;
            }
        }

        let (length, marker) = next_marker(&self.held, &self.markers(), is_last);
        let text = String::from_iter(self.held.drain(..length));
        if self.part == Part::Thought {
            reply.reasoning += &text;
        } else {
            self.has_spoken |= !text.trim().is_empty();
            reply.content += &text;
        }
        let Some(marker) = marker else { return false };
        if self.format.calls.openers().contains(&marker) {
            self.part = Part::Calls;
            return true;
        }
        self.held.drain(..marker.len());
        // Plain tags may be spoken of in an answer.
        if marker == OPEN && self.has_spoken {
            reply.content += marker;
            return true;
        }
        let closes = marker.ends_with(self.format.thinking.tags()[1]);
        self.part = if closes { Part::Answer } else { Part::Thought };
        self.is_after_tag = self.format.thinking == Thinking::Tags;
        true
    }

    /// What can end the current part. Of two that start alike, the longer comes first.
    fn markers(&self) -> Vec<&'static str> {
        let [open, close] = self.format.thinking.tags();
        let mut markers = match (self.part, self.format.thinking) {
            _ if !self.splits_thinking => vec![],
            (Part::Thought, Thinking::Tags) => vec!["\n</think>", CLOSE],
            (Part::Thought, Thinking::Gemma) => vec!["\n<channel|>", close],
            (Part::Thought, _) => vec![close],
            (_, Thinking::Tags) => vec![open],
            (_, Thinking::Gemma) => vec![GEMMA_THOUGHT, open, close],
            _ => vec![open, close],
        };
        if self.part == Part::Answer && !self.tools.is_empty() {
            markers.extend(self.format.calls.openers());
        }
        markers
    }
}
