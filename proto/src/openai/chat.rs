//! The conversation in a request to `/chat/completions`.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use tonic::Status;

use super::calls::{self, CallFinder};
use crate::conversation::{self, Tools};
use crate::v1::Chat;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ChatRequest {
    messages: Vec<Value>,
    tools: Vec<Value>,
    tool_choice: Value,
    chat_template_kwargs: Map<String, Value>,
    continue_final_message: bool,
    add_generation_prompt: Option<bool>,
    documents: Option<Vec<Value>>,
    reasoning_effort: Option<String>,
    parallel_tool_calls: Option<bool>,
}

/// Whether a reply calls tools.
pub enum Calling<'a> {
    Never,
    IfItLikes,
    /// With the tool's name, if that is given too.
    Always(Option<&'a str>),
}

fn require(holds: bool, problem: &str) -> Result<(), Status> {
    if holds { Ok(()) } else { Err(Status::invalid_argument(problem)) }
}

impl ChatRequest {
    /// What the chat template is given beside the messages.
    fn template_variables(
        &self,
        mut variables: Map<String, Value>,
    ) -> Result<Map<String, Value>, Status> {
        variables.extend(self.chat_template_kwargs.clone());
        if !self.tools.is_empty() {
            variables.insert("tools".into(), json!(self.tools));
        }
        if let Some(documents) = &self.documents {
            variables.insert("documents".into(), json!(documents));
        }
        if let Some(effort) = &self.reasoning_effort {
            variables.insert("reasoning_effort".into(), json!(effort));
            variables.entry("enable_thinking").or_insert(json!(effort != "none"));
        }
        if self.continue_final_message {
            require(
                self.add_generation_prompt != Some(true),
                "`continue_final_message` and `add_generation_prompt` cannot both be true",
            )?;
            // The last message becomes the start of a turn that the template opens.
            variables.insert("add_generation_prompt".into(), true.into());
        } else if let Some(opens_turn) = self.add_generation_prompt {
            variables.insert("add_generation_prompt".into(), opens_turn.into());
        }
        Ok(variables)
    }

    /// The request's own template variables are laid over `variables`.
    pub fn chat(&self, variables: Map<String, Value>) -> Result<Chat, Status> {
        let template_kwargs_json = Value::Object(self.template_variables(variables)?).to_string();
        let messages = conversation::read(&self.messages, &Tools::default())
            .map_err(|problem| Status::invalid_argument(format!("`messages`, {problem}")))?;
        let mut chat = Chat { messages, template_kwargs_json, reply_prefix: String::new() };
        if self.continue_final_message {
            let last = chat.messages.pop().unwrap_or_default();
            require(
                last.role == "assistant",
                "`continue_final_message` needs the last message to be the assistant's",
            )?;
            chat.reply_prefix = last.content;
        }
        require(!chat.messages.is_empty(), "`messages` is empty")?;
        Ok(chat)
    }

    pub fn calling(&self) -> Result<Calling<'_>, Status> {
        let name = self.tool_choice["function"]["name"].as_str();
        let has_tools = !self.tools.is_empty();
        let is_offered = |name| self.tools.iter().any(|tool| tool["function"]["name"] == name);
        let choice =
            if self.tool_choice.is_null() { Some("auto") } else { self.tool_choice.as_str() };
        match (choice, name) {
            (Some("auto"), _) if has_tools => Ok(Calling::IfItLikes),
            (Some("none" | "auto"), _) => Ok(Calling::Never),
            (Some("required"), _) if has_tools => Ok(Calling::Always(None)),
            (_, Some(name)) if is_offered(name) => Ok(Calling::Always(Some(name))),
            _ => Err(Status::invalid_argument(
                "`tool_choice` must be none or auto, or, if there are `tools`, required or one of them",
            )),
        }
    }

    /// The most calls that a reply may be reported to make.
    pub fn max_calls(&self) -> usize {
        if self.parallel_tool_calls == Some(false) { 1 } else { usize::MAX }
    }
}

impl Calling<'_> {
    /// Starts the reply in `chat` as a call, in the manner that its rendered `prompt` asks for.
    pub fn force(name: Option<&str>, chat: &mut Chat, prompt: &str) -> CallFinder {
        let opening = calls::opening(name, prompt);
        chat.reply_prefix += &opening;
        CallFinder::after(&opening)
    }
}
