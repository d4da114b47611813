//! Harmony, in which a reply is several messages. The header of each names a channel, and for a
//! call, a recipient. The prompt has already begun the first header.

use super::{Call, Reply, next_marker};

const START: &str = "<|start|>";
pub(super) const CHANNEL: &str = "<|channel|>";
const CONSTRAIN: &str = "<|constrain|>";
const MESSAGE: &str = "<|message|>";
pub(super) const END: &str = "<|end|>";
pub(super) const CALL: &str = "<|call|>";
pub(super) const RETURN: &str = "<|return|>";

pub(super) const TOKENS: [&str; 7] = [START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN];
/// Ends a message, and begins the header of the next.
pub(super) const NEXT_MESSAGE: &str = "<|end|><|start|>assistant";

#[derive(Clone, Default, PartialEq)]
enum Part {
    #[default]
    Header,
    Thought,
    Answer,
    CallOf(String),
}

#[derive(Clone, Default)]
pub(super) struct Messages {
    finds_calls: bool,
    part: Part,
    held: String,
    has_thought: bool,
    has_answered: bool,
}

impl Messages {
    /// Without `finds_calls`, what is sent to a tool counts as thinking.
    pub(super) fn new(finds_calls: bool) -> Self {
        Self { finds_calls, ..Default::default() }
    }

    pub(super) fn is_thinking(&self) -> bool {
        self.part == Part::Thought
    }

    /// Drops the text that is held in case it starts a token.
    pub(super) fn forget_text(&mut self) {
        if matches!(self.part, Part::Thought | Part::Answer) {
            self.held.clear();
        }
    }

    pub(super) fn push(&mut self, text: &str, is_last: bool) -> Reply {
        self.held += text;
        let mut reply = Reply::default();
        while match self.part {
            Part::Header => self.header(&mut reply),
            _ => self.body(&mut reply, is_last),
        } {}
        // A reply with no header at all is taken at its word.
        let is_bare = self.part == Part::Header && !self.has_thought && !self.has_answered;
        if is_last && is_bare && !self.held.contains("<|") && !self.held.contains("to=") {
            reply.content += &self.held;
        }
        reply
    }

    /// Whether the header is complete.
    fn header(&mut self, reply: &mut Reply) -> bool {
        let Some((header, body)) = self.held.split_once(MESSAGE) else { return false };
        let channel = header.split_once(CHANNEL).map(|(_, after)| words(after).next());
        let recipient = words(header).find_map(|word| word.strip_prefix("to="));
        self.part = match (recipient, channel) {
            (Some(name), _) if self.finds_calls => {
                Part::CallOf(name.strip_prefix("functions.").unwrap_or(name).into())
            }
            (None, None | Some(Some("final" | "commentary"))) => Part::Answer,
            _ => Part::Thought,
        };
        self.held = body.into();
        match self.part {
            Part::Thought if self.has_thought => reply.reasoning.push('\n'),
            Part::Answer if self.has_answered => reply.content.push('\n'),
            _ => {}
        }
        self.has_thought |= self.part == Part::Thought;
        self.has_answered |= self.part == Part::Answer;
        true
    }

    /// Whether the message is complete.
    fn body(&mut self, reply: &mut Reply, is_last: bool) -> bool {
        let (length, end) = next_marker(&self.held, &[END, CALL, RETURN, START, CHANNEL], is_last);
        let text = &self.held[..length];
        match &self.part {
            Part::CallOf(_) if end.is_none() && !is_last => return false,
            Part::CallOf(name) => {
                let arguments = serde_json::from_str(text).unwrap_or_else(|_| text.into());
                reply.calls.push(Call::new(name, arguments));
            }
            Part::Thought => reply.reasoning += text,
            Part::Answer | Part::Header => reply.content += text,
        }
        // The token that ended it stays, as the start of the next header.
        self.held.drain(..length);
        if end.is_some() {
            self.part = Part::Header;
        }
        end.is_some()
    }
}

fn words(header: &str) -> impl Iterator<Item = &str> {
    header.split([' ', '\n', '<', '>']).filter(|word| !word.is_empty())
}
