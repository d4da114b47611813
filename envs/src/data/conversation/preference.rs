//! A row with a chosen and a rejected answer.

use rollcage_proto::conversation::spoken;
use rollcage_proto::v1::ChatMessage;
use serde_json::Value;

use super::{Conversation, ConversationReader, as_context};
use crate::LoadError;
use crate::messages::message;

fn is_same(one: &ChatMessage, other: &ChatMessage) -> bool {
    one.role == other.role && spoken(one).trim() == spoken(other).trim()
}

/// Those that both conversations begin with.
pub(crate) fn shared_turns<'a>(one: &'a [ChatMessage], other: &[ChatMessage]) -> &'a [ChatMessage] {
    let shared = one.iter().zip(other).take_while(|(one, other)| is_same(one, other)).count();
    &one[..shared]
}

/// Anthropic's pairs are text, with a label before each turn.
fn labelled_turns(transcript: &str) -> Option<Vec<ChatMessage>> {
    let mut turns = Vec::new();
    for exchange in
        format!("\n\n{}", transcript.trim_start()).strip_prefix("\n\nHuman:")?.split("\n\nHuman:")
    {
        let (asked, answered) = exchange.split_once("\n\nAssistant:")?;
        turns.extend([message("user", asked.trim()), message("assistant", answered.trim())]);
    }
    Some(turns)
}

impl ConversationReader<'_> {
    /// The whole conversation that ends with a column's answer, if that is a list of messages.
    pub(crate) fn ending_with(
        &self,
        column: &str,
        prompt: &[ChatMessage],
    ) -> Result<Option<Vec<ChatMessage>>, LoadError> {
        let Some(turns) = self.messages(column)? else { return Ok(None) };
        if turns.last().is_none_or(|last| last.role != "assistant") {
            return Err(self
                .row
                .error(format!("the last message in `{column}` must be the assistant's")));
        }
        // The column may repeat the prompt, or go on from it.
        let is_repeated = |message: &ChatMessage| turns.iter().any(|turn| is_same(turn, message));
        let repeats_prompt =
            prompt.iter().all(|message| message.role == "system" || is_repeated(message));
        let before = prompt.iter().filter(|message| !repeats_prompt || !is_repeated(message));
        Ok(Some(before.chain(&turns).cloned().collect()))
    }

    /// A column's answers, if they are text.
    pub(crate) fn listed(&self, column: &str) -> Result<Vec<String>, LoadError> {
        let Some(value) = self.row.structured(column)? else { return Ok(Vec::new()) };
        let several = value.as_array().and_then(|list| {
            list.iter().map(|answer| answer.as_str().map(str::to_owned)).collect()
        });
        // A cell of CSV may be an answer that happens to be JSON.
        let single =
            self.row.get(column)?.and_then(Value::as_str).map(|text| vec![text.to_owned()]);
        several.or(single).ok_or_else(|| {
            self.row.error(format!(
                "`{column}` must be a string, a list of strings or a list of messages"
            ))
        })
    }

    /// Of several answers it takes the first.
    fn side(&self, column: &str, prompt: &[ChatMessage]) -> Result<Vec<ChatMessage>, LoadError> {
        if let Some(turns) = self.ending_with(column, prompt)? {
            return Ok(turns);
        }
        let answer =
            self.listed(column)?.into_iter().next().ok_or_else(|| self.row.missing(column))?;
        if prompt.is_empty() {
            return labelled_turns(&answer).ok_or_else(|| self.row.missing("prompt"));
        }
        Ok([prompt, &[message("assistant", answer)]].concat())
    }

    /// The chosen conversation and the rejected one. What they share carries no loss.
    pub(crate) fn preference(&self) -> Result<[Conversation; 2], LoadError> {
        let prompt =
            self.stated_prompt()?.map(|said| said.into_messages("user")).unwrap_or_default();
        let chosen = self.side("chosen", &prompt)?;
        let rejected = self.side("rejected", &prompt)?;
        let shared = shared_turns(&chosen, &rejected);
        if shared.len() == chosen.len().min(rejected.len()) {
            return Err(self.row.error("`chosen` and `rejected` must differ"));
        }
        if shared.iter().all(|turn| turn.role != "user" || turn.content.trim().is_empty()) {
            return Err(self.row.error(
                "`chosen` and `rejected` must answer the same prompt, which cannot be blank",
            ));
        }
        let whole = |side: &[ChatMessage]| {
            self.with_other_columns([&as_context(shared.into()), &side[shared.len()..]].concat())
        };
        Ok([whole(&chosen)?, whole(&rejected)?])
    }
}
