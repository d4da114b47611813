//! What a row has to show besides its prompt: a system message, earlier turns, material and tools.

use std::borrow::Cow;

use rollcage_proto::conversation::Tools;
use rollcage_proto::v1::ChatMessage;
use serde_json::{Map, Value, json};

use super::{Conversation, ConversationReader, Said, as_context, starts_with};
use crate::LoadError;
use crate::messages::message;

/// The columns that are shown with a row's prompt.
pub(crate) const SHOWN_COLUMNS: [&str; 6] =
    ["system", "history", "context", "input", "tools", "chat_template_kwargs"];

impl ConversationReader<'_> {
    /// Adds what [`SHOWN_COLUMNS`] hold.
    pub(crate) fn with_other_columns(
        &self,
        messages: Vec<ChatMessage>,
    ) -> Result<Conversation, LoadError> {
        let mut whole = Conversation { messages, variables: self.variables()? };
        let mut systems = Vec::from_iter(whole.take_system());
        let mut earlier = Conversation::default();
        for column in ["history", "context", "input"] {
            match self.addition(column)? {
                // Some data sets have the earlier turns in both places.
                Some(Said::Messages(turns)) if starts_with(&whole.messages, &turns) => {}
                Some(Said::Messages(turns)) => earlier.messages.extend(as_context(turns)),
                Some(Said::Text(material)) => add_material(&mut whole.messages, &material),
                None => {}
            }
        }
        systems.splice(..0, earlier.take_system());
        if self.is_shown("system") {
            systems.splice(..0, self.row.text(&["system", "system_prompt"])?);
        }
        systems.dedup_by(|a, b| a.trim() == b.trim());
        whole.messages.splice(..0, earlier.messages);
        if !systems.is_empty() {
            systems.retain(|system| !system.is_empty());
            whole.messages.insert(0, message("system", systems.join("\n\n")));
        }
        let bytes = whole.messages.iter().map(|m| m.content.len() + m.extra_json.len());
        self.row
            .check_text_bytes(bytes.sum::<usize>() + json!(whole.variables).to_string().len())?;
        Ok(whole)
    }

    /// Earlier turns, or material that the prompt refers to.
    fn addition(&self, column: &str) -> Result<Option<Said>, LoadError> {
        // Alone, `input` is as likely to be a program's as Alpaca's.
        let is_alpaca = self.row.get("instruction")?.or(self.row.get("output")?).is_some();
        if !self.is_shown(column) || (column == "input" && !is_alpaca) {
            return Ok(None);
        }
        if let Some(messages) = self.messages(column)? {
            return Ok(Some(Said::Messages(messages)));
        }
        let is_history = column == "history";
        let Some(value) = self.value(column, |value| is_history && value.is_array())? else {
            return Ok(None);
        };
        if is_history && let Ok(pairs) = serde_json::from_value::<Vec<[String; 2]>>(json!(value)) {
            let turns = |[asked, answer]: [String; 2]| {
                [message("user", asked), message("assistant", answer)]
            };
            return Ok(Some(Said::Messages(pairs.into_iter().flat_map(turns).collect())));
        }
        let text = match self.row.get(column)?.and_then(Value::as_str) {
            Some(cell) if column == "input" => cell.to_owned(),
            _ => material(&value),
        };
        Ok((!text.trim().is_empty()).then_some(Said::Text(text)))
    }

    fn variables(&self) -> Result<Map<String, Value>, LoadError> {
        const COLUMN: &str = "chat_template_kwargs";
        let written = self.value(COLUMN, Value::is_object)?.filter(|_| self.is_shown(COLUMN));
        let mut variables = match written.map(Cow::into_owned) {
            Some(Value::Object(variables)) => variables,
            None => Map::new(),
            Some(blank) if blank == "" => Map::new(),
            Some(_) => return Err(self.unfit(COLUMN, format!("`{COLUMN}` must be an object"))),
        };
        variables.retain(|_, value| !value.is_null());
        if !self.tools.0.is_empty() {
            variables.insert("tools".into(), json!(self.tools.0));
        }
        Ok(variables)
    }

    pub(super) fn offered_tools(&self) -> Result<Tools, LoadError> {
        if !self.is_shown("tools") {
            return Ok(Tools::default());
        }
        let tools = self.tools_in("tools")?;
        if !tools.0.is_empty() {
            return Ok(tools);
        }
        // OpenAI's older files list the bare functions. A column of that name may be anything else.
        let Tools(functions) = self.tools_in("functions").unwrap_or_default();
        let declared = functions.into_iter().filter(|function| function["name"].is_string());
        Ok(Tools(
            declared.map(|function| json!({"type": "function", "function": function})).collect(),
        ))
    }

    fn tools_in(&self, column: &str) -> Result<Tools, LoadError> {
        // A cell's JSON is left as text, so that its nulls are not taken for padding.
        let as_written = self.row.get(column)?.cloned().unwrap_or_default();
        let parsed = self.row.structured(column)?.map(Cow::into_owned).unwrap_or_default();
        let tools = Tools::read(as_written).or_else(|_| Tools::read(parsed));
        tools.map_err(|problem| self.unfit(column, problem))
    }

    fn is_shown(&self, column: &str) -> bool {
        self.hidden.iter().all(|hidden| hidden != column)
    }

    fn unfit(&self, column: &str, problem: String) -> LoadError {
        self.row.error(format!(
            "{problem}; if it is not for the model, set hidden_columns = [\"{column}\"]"
        ))
    }
}

/// It follows the user's first message, unless the prompt was built to hold it already.
fn add_material(messages: &mut [ChatMessage], material: &str) {
    /// Anything shorter may be in the prompt by chance.
    const TELLING_BYTES: usize = 32;
    let holds_it = |message: &ChatMessage| {
        let (content, material) = (message.content.trim(), material.trim());
        let is_inside = material.len() >= TELLING_BYTES && content.contains(material);
        message.role != "assistant" && (is_inside || content == material)
    };
    if !messages.iter().any(holds_it)
        && let Some(asked) = messages.iter_mut().find(|message| message.role == "user")
    {
        asked.content += &format!("\n\n{material}");
    }
}

/// A list of passages has a blank line between them. Other data is shown as JSON.
fn material(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(passages) if passages.iter().all(Value::is_string) => {
            Vec::from_iter(passages.iter().filter_map(Value::as_str)).join("\n\n")
        }
        data => data.to_string(),
    }
}
