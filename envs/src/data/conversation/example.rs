//! A row as a conversation to imitate, and which of its replies carry loss.

use rollcage_proto::thinking::after_thinking;
use rollcage_proto::v1::ChatMessage;
use rollcage_proto::{conversation, thinking};

use super::{Conversation, ConversationReader, as_context, starts_with};
use crate::LoadError;

const REPLIES: [&str; 4] = ["completion", "response", "answer", "output"];

impl ConversationReader<'_> {
    /// A conversation to imitate, up to the last reply that carries loss.
    pub(crate) fn example(&self) -> Result<Conversation, LoadError> {
        let mut messages = match self.whole_conversation()? {
            Some(whole) if !self.has_other_completion(&whole)? => whole,
            _ => self.prompt_and_reply()?,
        };
        let asked = messages.iter().position(|message| message.role == "user");
        let asked =
            asked.ok_or_else(|| self.row.error("the conversation has no user's message"))?;
        for (at, message) in messages.iter_mut().enumerate() {
            // Neither a greeting before anyone has asked, nor silence, is worth learning.
            if message.role == "assistant" && (at < asked || is_empty_reply(message)) {
                message.is_context = true;
            }
        }
        let is_trained = |message: &ChatMessage| message.role == "assistant" && !message.is_context;
        let last = messages.iter().rposition(is_trained).ok_or_else(|| {
            self.row.error(
                "the conversation needs a reply from the assistant that is not empty, and whose weight is not 0",
            )
        })?;
        messages.truncate(last + 1);
        self.with_other_columns(messages)
    }

    /// A `completion` wins over a conversation that ends otherwise, as it does in TRL.
    fn has_other_completion(&self, whole: &[ChatMessage]) -> Result<bool, LoadError> {
        let Some(completion) = self.first_of(&["completion"])? else { return Ok(false) };
        let ending = |turns: &[ChatMessage]| Some(turns.last()?.content.trim().to_owned());
        Ok(ending(&completion.into_messages("assistant")) != ending(whole))
    }

    fn prompt_and_reply(&self) -> Result<Vec<ChatMessage>, LoadError> {
        let reply = self.first_of(&REPLIES)?;
        let Some(prompt) = self.stated_prompt()? else {
            return Err(self.row.missing("messages"));
        };
        let Some(reply) = reply else {
            return Err(match (self.row.get("completion")?, self.row.get("text")?) {
                (Some(_), _) => self.row.error("the reply is empty"),
                (None, Some(_)) => self.row.error(
                    "a bare `text` does not say which part is the reply; give `messages`, or `prompt` and `completion`",
                ),
                (None, None) => self.row.missing("completion"),
            });
        };
        let mut messages = as_context(prompt.into_messages("user"));
        let mut reply = reply.into_messages("assistant");
        // A preference row's `chosen` repeats its prompt.
        if starts_with(&reply, &messages) {
            let is_system = |message: &ChatMessage| message.role == "system";
            if messages.first().is_some_and(is_system) {
                reply.retain(|message| !is_system(message));
            }
            let repeated = messages.iter().filter(|message| !is_system(message)).count();
            let start = reply.iter().take_while(|message| is_system(message)).count();
            reply.drain(start..start + repeated);
            messages.splice(..0, reply.drain(..start));
        }
        messages.extend(reply);
        Ok(messages)
    }
}

fn is_empty_reply(reply: &ChatMessage) -> bool {
    let text = reply.content.trim();
    let answer = if text.starts_with(thinking::OPEN) { after_thinking(text) } else { text };
    answer.trim().is_empty() && !conversation::extra(reply).contains_key("tool_calls")
}
