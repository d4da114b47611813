//! The conversation in a request to `/chat/completions`, and the message that answers it.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use tonic::Status;

use crate::conversation::{self, Tools};
use crate::format::{CALL_TAGS, Format, Parser, Reply, usual_call_opening};
use crate::thinking::{CLOSE, OPEN};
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
    separate_reasoning: bool,
}

/// Whether a reply calls tools.
enum Calling<'a> {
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

    fn calling(&self) -> Result<Calling<'_>, Status> {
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

    pub fn may_call(&self) -> Result<bool, Status> {
        Ok(!matches!(self.calling()?, Calling::Never))
    }

    /// The most calls that a reply may be reported to make.
    pub fn max_calls(&self) -> usize {
        if self.parallel_tool_calls == Some(false) { 1 } else { usize::MAX }
    }

    /// Whether the thinking is reported apart from the content.
    pub fn splits_thinking(&self, format: Format) -> bool {
        self.separate_reasoning || !format.is_usual()
    }

    /// Whether [`Self::open_reply`] looks at its prompt.
    pub fn needs_prompt(&self, format: Format) -> Result<bool, Status> {
        Ok(self.splits_thinking(format) || matches!(self.calling()?, Calling::Always(_)))
    }

    /// Starts the reply in `chat` as the request asks, and gives what reads the rest of it. `prompt`
    /// is `chat` as it is rendered, without the reply's prefix.
    pub fn open_reply(
        &self,
        chat: &mut Chat,
        format: Format,
        prompt: &str,
    ) -> Result<Parser, Status> {
        let tools = if self.may_call()? { &self.tools[..] } else { &[] };
        let parser = Parser::new(format, tools, self.splits_thinking(format));
        if self.continue_final_message && !format.is_usual() {
            chat.reply_prefix = self.with_last_reasoning(&chat.reply_prefix);
        }
        if let Calling::Always(name) = self.calling()? {
            let is_bare = format.is_usual() && !prompt.contains(CALL_TAGS[0]);
            let opening = if is_bare { bare_call_opening(name) } else { usual_call_opening(name) };
            chat.reply_prefix += &opening;
            if format.is_usual() {
                return Ok(parser.after(&opening));
            }
        }
        if !self.splits_thinking(format) {
            return Ok(parser);
        }
        Ok(parser.after(&format.reply_start(prompt, &chat.reply_prefix)))
    }

    /// The message that is continued, in the usual format. Its `content` comes after any thinking.
    fn with_last_reasoning(&self, content: &str) -> String {
        let last = &self.messages[self.messages.len().saturating_sub(1)..];
        let last = conversation::read(last, &Tools::default()).unwrap_or_default();
        let reasoning = last.first().and_then(conversation::reasoning).unwrap_or_default();
        match content {
            "" if reasoning.is_empty() => String::new(),
            "" => format!("{OPEN}{reasoning}"),
            _ if content.contains(OPEN) || content.contains(CLOSE) => content.into(),
            _ => format!("{OPEN}{reasoning}{CLOSE}{content}"),
        }
    }

    /// A reply, or a part of one, as OpenAI writes it. It has no `role`.
    pub fn message(&self, reply: &Reply, format: Format) -> Value {
        let has_content = reply.calls.is_empty() || !reply.content.is_empty();
        let mut message = json!({"content": has_content.then_some(&reply.content)});
        if !reply.reasoning.is_empty() {
            message["reasoning_content"] = json!(reply.reasoning);
        }
        if !reply.calls.is_empty() {
            let calls = reply.calls.iter().take(self.max_calls());
            message["tool_calls"] = calls.map(|call| call.reported(format.calls)).collect();
        }
        message
    }
}

/// The start of a call as Llama writes it.
fn bare_call_opening(name: Option<&str>) -> String {
    match name {
        Some(name) => format!("{{\"name\": {}, \"parameters\": {{", json!(name)),
        None => "{\"name\": \"".into(),
    }
}
