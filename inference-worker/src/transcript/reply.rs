//! A finished reply, as a policy would have had to write it after the template's prompt.
//!
//! A template often writes a finished turn otherwise than it opens one: it may open a think block
//! only in the prompt, or drop the thinking from a turn that is over.

use rollcage_proto::conversation;
use rollcage_proto::format::{Calls, Format, Thinking};
use rollcage_proto::thinking::{self, CLOSE, OPEN};
use rollcage_proto::v1::{Chat, ChatMessage};
use serde_json::Value;
use tonic::Status;

use crate::chat;
use crate::request::{Reader, invalid, require};

pub(super) struct Written {
    /// The text before the reply, which carries no loss.
    pub(super) lead: String,
    /// With the end of its turn.
    pub(super) reply: String,
}

impl Written {
    /// The last message of `chat`. `lead` ends with the opening of its turn, and `prefix` follows that.
    pub(super) fn new(
        reader: &Reader,
        chat: &Chat,
        lead: String,
        prefix: &str,
    ) -> Result<Self, Status> {
        let message = chat.messages.last().ok_or_else(|| invalid("`chat` is empty"))?;
        let plain = |text: &str| reader.tokenizer.as_plain_text(text).into_owned();
        if !prefix.is_empty() {
            let [_, end] = chat::around_last_reply(reader, chat)?;
            let lead = format!("{lead}{}", reader.reply_prefix(&lead, prefix));
            return Ok(Self { lead, reply: plain(&message.content) + &end });
        }
        if reader.format.thinking != Thinking::Tags {
            return Self::with_own_thinking(reader, chat, lead);
        }
        let turn = finished_turn(reader, chat)?;
        let in_content = Thought::in_text(&plain(&message.content)).map(|(thought, _)| thought);
        let apart = conversation::reasoning(message).map(|text| Thought::of(&plain(&text)));
        Ok(Self::with_thinking(lead, &turn, in_content, apart))
    }

    /// For a model whose thinking is not in think tags. Its template writes only the answer.
    fn with_own_thinking(reader: &Reader, chat: &Chat, mut lead: String) -> Result<Self, Status> {
        let format = reader.format;
        let mut chat = chat.clone();
        let mut reasoning = String::new();
        for reply in chat.messages.iter_mut().filter(|message| message.role == "assistant") {
            reasoning = format.take_reasoning(reply);
        }
        // Harmony's template drops what came with earlier calls once there is an answer.
        let mut chat = format.history(&chat);
        for earlier in chat.messages.iter_mut().rev().skip(1) {
            if !called_tools(earlier).is_empty() {
                earlier.content.clear();
            }
        }
        let turn = finished_turn(reader, &chat)?;
        if !reasoning.trim().is_empty() {
            // The example thinks, so it is shown as a turn in which thinking is allowed.
            lead.truncate(lead.len() - format.closed_early(&lead).len());
        }
        let thought = format.thought(&lead, &reader.tokenizer.as_plain_text(&reasoning));
        Ok(Self { lead, reply: thought + &turn })
    }

    /// Gives the turn exactly one think block, if the template or the message asks for one. `turn` is
    /// what the template wrote; the message's own thinking is `in_content`, or stands `apart`.
    fn with_thinking(
        mut lead: String,
        turn: &str,
        in_content: Option<Thought>,
        apart: Option<Thought>,
    ) -> Self {
        let (in_turn, answer) = match Thought::in_text(turn) {
            Some((thought, answer)) => (Some(thought), answer),
            None => (None, turn),
        };
        let opened = thinking::left_open(&lead).to_owned();
        let closed = Format::default().closed_early(&lead).to_owned();
        if opened.is_empty() && closed.is_empty() {
            let reply = match in_content.filter(|thought| in_turn.is_none() && !thought.is_blank())
            {
                Some(dropped) => format!("{OPEN}{}{}", dropped.0, answer.trim_start()),
                None => turn.into(),
            };
            return Self { lead, reply };
        }

        let mut thoughts = [&in_turn, &in_content, &apart].into_iter().flatten();
        let thought = thoughts.find(|thought| !thought.is_blank());
        let reply = if !opened.is_empty() {
            let blank = Thought::of("");
            let Thought(thought) = thought.or(in_turn.as_ref()).unwrap_or(&blank);
            let space = &opened[OPEN.len()..];
            format!("{}{}", thought.strip_prefix(space).unwrap_or(thought), answer.trim_start())
        } else if let Some(Thought(thought)) = thought {
            // The example thinks, so it is shown as a turn in which thinking is allowed.
            lead.truncate(lead.len() - closed.len());
            lead += OPEN;
            format!("{thought}{}", answer.trim_start())
        } else {
            answer.into()
        };
        Self { lead, reply }
    }
}

/// What the template writes for the last message, after the head of its turn.
fn finished_turn(reader: &Reader, chat: &Chat) -> Result<String, Status> {
    let format = reader.format;
    let mut before = format.history(chat);
    let message = before.messages.pop().unwrap_or_default();
    let called = called_tools(&message);
    require(
        called.len() <= 1 || format.calls != Calls::Harmony,
        "this model makes one call in a reply; give each of the `tool_calls` a reply of its own",
    )?;
    let prompt = chat::render(reader, &before)?;
    let whole = chat::render_finished(reader, chat)?;
    let turn = match whole.strip_prefix(without_thinking(format, &prompt)) {
        Some(turn) => turn.to_owned(),
        // The template also writes the earlier turns, or the head of this one, in another way.
        None => {
            let [head, end] = chat::around_last_reply(reader, chat)?;
            let head = without_thinking(format, &head);
            // A space that is written before an answer may not be written before a call.
            let unspaced = whole.strip_prefix(head.trim_end()).filter(|_| !called.is_empty());
            match whole.strip_prefix(head).or(unspaced) {
                Some(turn) => turn.to_owned(),
                None => format!("{}{end}", reader.tokenizer.as_plain_text(&message.content)),
            }
        }
    };
    require(
        called.iter().all(|name| turn.contains(name)),
        "this model's chat template leaves a reply's `tool_calls` out, so they cannot be learned; \
         use a model that calls tools, or write the calls in `content`",
    )?;
    Ok(turn)
}

fn called_tools(message: &ChatMessage) -> Vec<String> {
    let calls = conversation::extra(message).shift_remove("tool_calls").unwrap_or_default();
    let name = |call: &Value| call["function"]["name"].as_str().map(str::to_owned);
    calls.as_array().into_iter().flatten().filter_map(name).collect()
}

fn without_thinking(format: Format, prompt: &str) -> &str {
    let tags = format.left_open(prompt).len() + format.closed_early(prompt).len();
    &prompt[..prompt.len() - tags]
}

/// A think block without its opening tag, and with the white space after its closing tag.
struct Thought(String);

impl Thought {
    fn of(reasoning: &str) -> Self {
        Self(format!("\n{}\n{CLOSE}\n\n", reasoning.trim()))
    }

    /// With the answer that follows it. Blank blocks and surplus tags before it are left out.
    fn in_text(text: &str) -> Option<(Self, &str)> {
        let (inside, rest) = text.rsplit_once(CLOSE)?;
        let inside = inside.rsplit(OPEN).next().unwrap_or(inside);
        let answer = rest.trim_start();
        let space = &rest[..rest.len() - answer.len()];
        Some((Self(format!("{inside}{CLOSE}{space}")), answer))
    }

    fn is_blank(&self) -> bool {
        self.0.trim() == CLOSE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The lead and the reply, with a bar between them.
    fn written(lead: &str, turn: &str, content: &str, reasoning: Option<&str>) -> String {
        let in_content = Thought::in_text(content).map(|(thought, _)| thought);
        let Written { lead, reply } =
            Written::with_thinking(lead.into(), turn, in_content, reasoning.map(Thought::of));
        format!("{lead}|{reply}")
    }

    const THINKS: &str = "<think>\nhm\n</think>\n\n4";

    #[test]
    fn a_block_that_the_template_opens_is_neither_doubled_nor_left_open() {
        let doubled = format!("<think>\n{THINKS}");
        for (turn, content, reasoning) in [
            ("4", THINKS, None),
            ("\n\n4", THINKS, None),
            ("4", "4", Some("hm")),
            (THINKS, THINKS, None),
            (&doubled, THINKS, None),
        ] {
            assert_eq!(
                written("A:<think>\n", turn, content, reasoning),
                "A:<think>\n|hm\n</think>\n\n4"
            );
        }
        assert_eq!(written("A:<think>\n", "4", "4", None), "A:<think>\n|\n</think>\n\n4");
        assert_eq!(written("A:<think>", "<think></think>4", "4", None), "A:<think>|</think>4");
    }

    #[test]
    fn a_block_that_the_template_closes_is_reopened_only_for_a_reply_that_thinks() {
        let lead = "A:<think>\n\n</think>\n\n";
        assert_eq!(written(lead, "<think>\n\n</think>\n\n4", "4", None), format!("{lead}|4"));
        assert_eq!(written(lead, THINKS, THINKS, None), "A:<think>|\nhm\n</think>\n\n4");
    }

    #[test]
    fn thinking_that_a_finished_turn_drops_is_still_learned() {
        assert_eq!(written("A:", "4", THINKS, None), format!("A:|{THINKS}"));
        assert_eq!(written("A:", THINKS, THINKS, None), format!("A:|{THINKS}"));
    }
}
