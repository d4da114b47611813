//! A row as a conversation, for every environment. `rollcage_proto::conversation` reads the messages
//! themselves; this finds them among the columns.

mod example;
mod other_columns;
mod preference;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use rollcage_proto::conversation::{self, Tools, is_list_of_messages};
use rollcage_proto::v1::ChatMessage;
use serde_json::{Map, Value, json};

pub(super) use self::other_columns::SHOWN_COLUMNS;
pub(crate) use self::preference::shared_turns;
use super::Row;
use crate::LoadError;
use crate::messages::{message, messages_json};

/// What data sets call a prompt. Alpaca's `text` holds the answer too, so it comes late.
const PROMPTS: [&str; 9] = [
    "prompt",
    "messages",
    "question",
    "problem",
    "conversations",
    "conversation",
    "instruction",
    "question_content",
    "text",
];
const WHOLE_CONVERSATIONS: [&str; 3] = ["messages", "conversations", "conversation"];

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Conversation {
    pub(crate) messages: Vec<ChatMessage>,
    /// For the chat template. `tools` is one of them.
    pub(crate) variables: Map<String, Value>,
}

impl Conversation {
    /// `custom` replaces the system message, and if it is empty there is none. `usual` is for a
    /// conversation that has no system message.
    pub(crate) fn with_system(mut self, custom: Option<&str>, usual: Option<String>) -> Self {
        let own = self.take_system();
        let system = match custom {
            Some("") => None,
            Some(custom) => Some(custom.to_owned()),
            None => own.or(usual),
        };
        if let Some(system) = system {
            self.messages.insert(0, message("system", system));
        }
        self
    }

    pub(crate) fn take_system(&mut self) -> Option<String> {
        let has_system = self.messages.first().is_some_and(|first| first.role == "system");
        has_system.then(|| self.messages.remove(0).content)
    }

    /// The text of the last message that has this role.
    pub(crate) fn last_from(&self, role: &str) -> Option<&str> {
        self.messages
            .iter()
            .rfind(|message| message.role == role)
            .map(|message| &message.content[..])
    }

    pub(crate) fn offer(&mut self, tool: Value) {
        match self.variables.get_mut("tools") {
            Some(Value::Array(tools)) => tools.push(tool),
            _ => drop(self.variables.insert("tools".into(), json!([tool]))),
        }
    }

    pub(crate) fn preview(&self) -> Value {
        let mut shown = json!({"messages": messages_json(&self.messages)});
        let mut variables = self.variables.clone();
        if let Some(tools) = variables.shift_remove("tools") {
            shown["tools"] = tools;
        }
        if !variables.is_empty() {
            shown["chat_template_kwargs"] = variables.into();
        }
        shown
    }
}

/// What a column holds.
pub(crate) enum Said {
    Text(String),
    Messages(Vec<ChatMessage>),
}

impl Said {
    /// Text is one message from `role`.
    pub(crate) fn into_messages(self, role: &str) -> Vec<ChatMessage> {
        match self {
            Self::Text(text) => vec![message(role, text)],
            Self::Messages(messages) => messages,
        }
    }
}

pub(crate) struct ConversationReader<'a> {
    row: &'a Row,
    /// Those of [`SHOWN_COLUMNS`] that the user keeps from the policy.
    hidden: &'a [String],
    tools: Tools,
}

impl<'a> ConversationReader<'a> {
    pub(super) fn new(row: &'a Row, hidden: &'a [String]) -> Result<Self, LoadError> {
        let mut reader = Self { row, hidden, tools: Tools::default() };
        reader.tools = reader.offered_tools()?;
        Ok(reader)
    }

    /// The row's prompt, before other columns are added. `None` if it has no column for one.
    pub(crate) fn stated_prompt(&self) -> Result<Option<Said>, LoadError> {
        let mut messages = match self.first_of(&PROMPTS)? {
            Some(Said::Messages(messages)) => messages,
            Some(Said::Text(text)) => match self.conversation_around(&text) {
                Some(messages) => messages,
                None => return Ok(Some(Said::Text(text))),
            },
            None => {
                let is_blank = PROMPTS.iter().any(|name| matches!(self.row.get(name), Ok(Some(_))));
                return Ok(is_blank.then_some(Said::Messages(Vec::new())));
            }
        };
        if self.messages("prompt")?.is_none() {
            drop_answer(&mut messages);
        }
        Ok(Some(Said::Messages(messages)))
    }

    /// Some data sets repeat one turn of a longer conversation as `prompt`.
    fn conversation_around(&self, prompt: &str) -> Option<Vec<ChatMessage>> {
        let whole = self.whole_conversation().ok()??;
        let asking = Vec::from_iter(whole.iter().filter(|message| message.role != "assistant"));
        let holds_it = asking.iter().any(|message| message.content.trim() == prompt.trim());
        (holds_it && asking.len() > 1).then_some(whole)
    }

    fn whole_conversation(&self) -> Result<Option<Vec<ChatMessage>>, LoadError> {
        WHOLE_CONVERSATIONS.iter().find_map(|column| self.messages(column).transpose()).transpose()
    }

    /// What the policy is to answer. `pose` rewrites a prompt that is plain text.
    pub(crate) fn prompt(
        &self,
        pose: impl FnOnce(String) -> Result<String, LoadError>,
    ) -> Result<Conversation, LoadError> {
        let mut messages = match self.stated_prompt()? {
            Some(Said::Text(text)) => vec![message("user", pose(text)?)],
            Some(Said::Messages(messages)) => messages,
            None => return Err(self.row.missing("prompt")),
        };
        drop_answer(&mut messages);
        if messages.iter().all(|message| message.content.trim().is_empty()) {
            return Err(self.row.error("the prompt is blank; fill it in or remove the row"));
        }
        self.with_other_columns(messages)
    }

    /// `None` unless the column is a list of messages.
    pub(crate) fn messages(&self, column: &str) -> Result<Option<Vec<ChatMessage>>, LoadError> {
        let Some(value) = self.value(column, is_list_of_messages)? else { return Ok(None) };
        let Some(list) = value.as_array().filter(|_| is_list_of_messages(&value)) else {
            return Ok(None);
        };
        // The row holds such a number as a string, and the call would be trained with its quotes.
        let has_calls = list.iter().any(|turn| !turn["tool_calls"].is_null());
        if has_calls && self.row.has_long_number(column)? {
            return Err(self.row.error(conversation::LONG_NUMBER));
        }
        let messages = conversation::read(list, &self.tools);
        messages.map(Some).map_err(|problem| self.row.error(format!("`{column}`, {problem}")))
    }

    /// The first of `columns` that is not blank.
    fn first_of(&self, columns: &[&str]) -> Result<Option<Said>, LoadError> {
        for column in columns {
            if let Some(messages) = self.messages(column)? {
                return Ok(Some(Said::Messages(messages)));
            }
            if self.row.get(column)? == Some(&json!([])) {
                continue;
            }
            let text = self.row.text(&[column]).map_err(|_| {
                self.row.error(format!(
                    "`{column}` must be a string, or a list of messages with `role` and `content`"
                ))
            })?;
            if let Some(text) = text {
                return Ok(Some(Said::Text(text)));
            }
        }
        Ok(None)
    }

    /// A string that holds JSON is read as that, if it `is_expected` there.
    fn value(
        &self,
        column: &str,
        is_expected: impl Fn(&Value) -> bool,
    ) -> Result<Option<Cow<'a, Value>>, LoadError> {
        Ok(self.row.structured(column)?.map(|value| {
            let parsed = value.as_str().and_then(|text| serde_json::from_str(text).ok());
            parsed.filter(is_expected).map_or(value, Cow::Owned)
        }))
    }
}

/// A model answer at the end of a prompt would give the task away.
fn drop_answer(messages: &mut Vec<ChatMessage>) {
    while messages.pop_if(|last| last.role == "assistant").is_some() {}
}

fn as_context(mut messages: Vec<ChatMessage>) -> Vec<ChatMessage> {
    for message in &mut messages {
        message.is_context = message.role == "assistant";
    }
    messages
}

/// System messages aside, and whatever carries loss.
fn starts_with(messages: &[ChatMessage], turns: &[ChatMessage]) -> bool {
    fn spoken(messages: &[ChatMessage]) -> Vec<(&str, &str)> {
        let turns = messages.iter().filter(|message| message.role != "system");
        turns.map(|message| (&message.role[..], message.content.trim())).collect()
    }
    spoken(messages).starts_with(&spoken(turns))
}
