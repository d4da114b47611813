//! The one reader of chat messages, for data sets and for requests. It takes the shapes that OpenAI's
//! clients, ShareGPT and the `datasets` library write, and gives what chat templates expect.

#[cfg(test)]
mod tests;
mod text;
mod tools;

use serde_json::{Map, Value, json};
pub use text::{as_text, spoken, transcript};
pub use tools::{LONG_NUMBER, Tools};

use crate::v1::ChatMessage;

/// Each role that templates know, with its other names.
const ROLES: [(&str, &[&str]); 4] = [
    ("system", &["developer"]),
    ("user", &["human"]),
    ("assistant", &["gpt", "chatgpt", "model", "bot", FUNCTION_CALL]),
    ("tool", &["observation", "function", "function_response", "ipython", "environment"]),
];

/// ShareGPT's role for a turn whose text is a call, and OpenAI's older key for one.
const FUNCTION_CALL: &str = "function_call";

/// The keys under which a message may hold its thinking apart from its content.
pub(crate) const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// Whether `value` is meant as a list of messages, be they sound or not.
pub fn is_list_of_messages(value: &Value) -> bool {
    let is_message = |first: &Map<String, Value>| {
        first.keys().any(|key| ["role", "from"].contains(&&key.to_lowercase()[..]))
    };
    value[0].as_object().is_some_and(is_message)
}

/// An error names the message, counting from 1.
pub fn read(messages: &[Value], tools: &Tools) -> Result<Vec<ChatMessage>, String> {
    let numbered = messages.iter().zip(1..).map(|(written, number)| {
        message(written, tools).map_err(|problem| format!("message {number}: {problem}"))
    });
    numbered.collect()
}

/// The message as a chat template sees it, and as [`read`] takes it.
pub fn to_json(message: &ChatMessage) -> Value {
    let mut written = json!({"role": message.role, "content": message.content});
    for (key, value) in extra(message) {
        written[key] = value;
    }
    if message.is_context {
        written["weight"] = 0.into();
    }
    written
}

/// Its keys besides the role and the content.
pub fn extra(message: &ChatMessage) -> Map<String, Value> {
    serde_json::from_str(&message.extra_json).unwrap_or_default()
}

pub fn reasoning(message: &ChatMessage) -> Option<String> {
    let extra = extra(message);
    REASONING_KEYS.iter().find_map(|key| Some(extra.get(*key)?.as_str()?.to_owned()))
}

/// A message's keys, in lower case. Null counts as absent.
struct Keys(Map<String, Value>);

impl Keys {
    /// Removes all of `names`, and gives the first that was there.
    fn take(&mut self, names: &[&str]) -> Option<Value> {
        let found = Vec::from_iter(names.iter().filter_map(|name| self.0.shift_remove(*name)));
        found.into_iter().next()
    }
}

fn message(written: &Value, tools: &Tools) -> Result<ChatMessage, String> {
    let written = written.as_object().ok_or("it must be an object with `role` and `content`")?;
    let present = written.iter().filter(|(_, value)| !value.is_null());
    let mut keys = Keys(present.map(|(key, value)| (key.to_lowercase(), value.clone())).collect());

    let Some(Value::String(speaker)) = keys.take(&["role", "from"]) else {
        return Err("it has no `role`".into());
    };
    let speaker = speaker.trim().to_lowercase();
    let role = role(&speaker)?;
    let is_context = is_context(keys.take(&["weight", "train"]))?;
    let mut calls = keys.take(&["tool_calls", FUNCTION_CALL]);

    let has_content_key = written.keys().any(|key| key.eq_ignore_ascii_case("content"));
    let mut content = keys.take(&["content", "value"]);
    if content.is_none() && calls.is_none() && !has_content_key {
        return Err("it has no `content`".into());
    }
    if speaker == FUNCTION_CALL {
        calls = calls.or(content.take());
    }
    let Content { text, thinking } = Content::read(content, role)?;

    let mut extra = keys.0;
    let calls = calls.map(|calls| tools.read_calls(calls)).transpose()?.unwrap_or_default();
    if !calls.is_empty() {
        extra.insert("tool_calls".into(), calls.into());
    }
    if let Some(thinking) = thinking {
        extra.entry(REASONING_KEYS[0]).or_insert(thinking.into());
    }
    let extra_json = if extra.is_empty() { String::new() } else { json!(extra).to_string() };
    Ok(ChatMessage { role: role.into(), content: text, extra_json, is_context })
}

/// Most templates leave out a message whose role they do not know, so no other is let through.
fn role(speaker: &str) -> Result<&'static str, String> {
    let known = ROLES.iter().find(|(role, others)| *role == speaker || others.contains(&speaker));
    known.map(|(role, _)| *role).ok_or_else(|| {
        format!("there is no role `{speaker:.40}`; use system, user, assistant or tool")
    })
}

fn is_context(weight: Option<Value>) -> Result<bool, String> {
    match weight {
        None => Ok(false),
        Some(Value::Bool(is_trained)) => Ok(!is_trained),
        Some(weight) if weight == 0.0 => Ok(true),
        Some(weight) if weight == 1.0 => Ok(false),
        Some(_) => Err("its `weight` must be 0 or 1".into()),
    }
}

#[derive(Default)]
struct Content {
    text: String,
    thinking: Option<String>,
}

impl Content {
    fn read(content: Option<Value>, role: &str) -> Result<Self, String> {
        if let Some(kind) = content.as_ref().and_then(|content| media(content, role)) {
            return Err(format!(
                "its content must be text, and it has a part of type `{kind:.40}`"
            ));
        }
        let text = match content {
            None => String::new(),
            Some(Value::String(text)) => text,
            Some(Value::Array(parts)) if role != "tool" || parts.iter().all(is_text_part) => {
                return Self::of_parts(&parts);
            }
            Some(part @ Value::Object(_)) if role != "tool" => return Self::of_parts(&[part]),
            // A number, or the data that a tool returned.
            Some(data) => data.to_string(),
        };
        Ok(Self { text, thinking: None })
    }

    fn of_parts(parts: &[Value]) -> Result<Self, String> {
        let mut texts = Vec::new();
        let mut thoughts = Vec::new();
        for part in parts {
            let kind = part["type"].as_str().unwrap_or("text");
            // The text is under the name of its type, or else under `text`.
            let text = [part, &part[kind], &part["text"]].into_iter().find_map(Value::as_str);
            match (kind, text) {
                ("text" | "input_text" | "output_text" | "refusal", Some(text)) => texts.push(text),
                ("thinking" | "reasoning", Some(thought)) => thoughts.push(thought),
                _ => {
                    return Err(format!(
                        "its content must be text, and this part of type `{kind:.40}` has none to read"
                    ));
                }
            }
        }
        let thinking = (!thoughts.is_empty()).then(|| thoughts.join("\n"));
        Ok(Self { text: texts.join("\n"), thinking })
    }
}

/// The type of the first part that is an image, a sound, a video or a file.
fn media<'a>(content: &'a Value, role: &str) -> Option<&'a str> {
    const MEDIA: [&str; 4] = ["image", "audio", "video", "file"];
    let parts = content.as_array().map_or(std::slice::from_ref(content), Vec::as_slice);
    parts.iter().filter_map(Value::as_object).find_map(|part| {
        let first_key = part.keys().next().filter(|_| role != "tool");
        let kind = part.get("type").and_then(Value::as_str).or(first_key.map(String::as_str))?;
        let is_media = kind.split('_').any(|word| MEDIA.contains(&word));
        // The data that a tool returns may well speak of such things without holding them.
        let holds_it = [kind, "image_url", "data", "source"].map(|key| part.contains_key(key));
        (is_media && (role != "tool" || holds_it.contains(&true))).then_some(kind)
    })
}

fn is_text_part(part: &Value) -> bool {
    part["type"] == "text" && part["text"].is_string()
}
