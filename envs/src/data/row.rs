//! One row of a data set, which knows where it came from.

use std::borrow::Cow;
use std::fmt::Display;
use std::sync::Arc;

use rollcage_proto::v1::ChatMessage;
use serde_json::{Map, Value};

use crate::LoadError;
use crate::environment::message;

#[derive(Debug)]
pub(super) struct Origin {
    label: String,
    /// Every cell is a string, so lists and tables are written as JSON.
    all_text: bool,
}

impl Origin {
    pub(super) fn new(label: &str, all_text: bool) -> Arc<Self> {
        Arc::new(Self { label: label.into(), all_text })
    }

    pub(super) fn error(&self, (unit, number): Place, problem: impl Display) -> LoadError {
        LoadError(format!("{}, {unit} {number}: {problem}", self.label))
    }
}

/// "line" or "item", and its number from 1.
pub(super) type Place = (&'static str, usize);

#[derive(Clone, Debug)]
pub(crate) struct Row {
    /// Its place among all the rows of the data set, from 0.
    pub(crate) number: u64,
    fields: Map<String, Value>,
    origin: Arc<Origin>,
    place: Place,
}

/// The value of `name` in any letter case, even if null. An exact match wins over the others.
fn entry<'a>(object: &'a Map<String, Value>, name: &str) -> Result<Option<&'a Value>, String> {
    let mut similar = object.iter().filter(|(key, _)| key.trim().eq_ignore_ascii_case(name));
    match (object.get(name), similar.next(), similar.next()) {
        (Some(exact), ..) => Ok(Some(exact)),
        (None, Some((a, _)), Some((b, _))) => {
            Err(format!("both `{a}` and `{b}` could be `{name}`; rename one"))
        }
        (None, only, _) => Ok(only.map(|(_, value)| value)),
    }
}

/// Letter case does not matter, and null counts as absent.
pub(crate) fn field<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    entry(object.as_object()?, name).ok()?.filter(|value| !value.is_null())
}

/// `None` unless `value` is a list of chat messages. Roles come back in lower case.
pub(crate) fn conversation(value: &Value) -> Option<Vec<ChatMessage>> {
    let turns = value.as_array().filter(|list| !list.is_empty())?.iter().map(|turn| {
        let text = |name| field(turn, name)?.as_str();
        Some(message(&text("role")?.to_lowercase(), text("content")?))
    });
    turns.collect()
}

/// One message, as OpenAI or ShareGPT writes it.
pub(crate) fn turn(value: &Value) -> Option<ChatMessage> {
    let role =
        field(value, "role").or_else(|| field(value, "from"))?.as_str()?.trim().to_lowercase();
    let role = match &role[..] {
        "human" => "user",
        "gpt" => "assistant",
        role => role,
    };
    let extra = ["tool_calls", "tool_call_id", "name", "reasoning_content"];
    let extra = Map::from_iter(
        extra.into_iter().filter_map(|key| Some((key.to_owned(), field(value, key)?.clone()))),
    );
    let content = match field(value, "content").or_else(|| field(value, "value")) {
        None if extra.contains_key("tool_calls") => "",
        content => content?.as_str()?,
    };
    let extra_json =
        if extra.is_empty() { String::new() } else { Value::Object(extra).to_string() };
    Some(ChatMessage { extra_json, ..message(role, content) })
}

impl Row {
    pub(super) fn new(value: Value, origin: &Arc<Origin>, place: Place) -> Result<Self, LoadError> {
        match value {
            Value::Object(fields) => Ok(Self { number: 0, fields, origin: origin.clone(), place }),
            _ => Err(origin.error(place, "a row must be a JSON object")),
        }
    }

    /// A row from no file. Messages call it `label`.
    pub(crate) fn alone(label: &str, value: Value) -> Result<Self, LoadError> {
        Self::new(value, &Origin::new(label, false), ("item", 1))
    }

    /// The object in `column`, as a row from the same place.
    pub(crate) fn inner(&self, column: &str) -> Result<Self, LoadError> {
        match self.structured(column)?.map(Cow::into_owned) {
            Some(object @ Value::Object(_)) => Self::new(object, &self.origin, self.place),
            _ => Err(self.error(format!("`{column}` must be an object"))),
        }
    }

    pub(crate) fn error(&self, problem: impl Display) -> LoadError {
        self.origin.error(self.place, problem)
    }

    /// Names the columns that there are, and how to use one of them as `column`.
    pub(crate) fn missing(&self, column: &str) -> LoadError {
        self.error(format!(
            "there is no `{column}`; add it, or set columns.{column} to one of: {}",
            self.column_names()
        ))
    }

    pub(super) fn column_names(&self) -> String {
        Vec::from_iter(self.fields.keys().take(30).map(String::as_str)).join(", ")
    }

    /// Letter case does not matter, and null counts as absent.
    pub(crate) fn get(&self, column: &str) -> Result<Option<&Value>, LoadError> {
        let found = entry(&self.fields, column).map_err(|problem| self.error(problem))?;
        Ok(found.filter(|value| !value.is_null()))
    }

    /// For a column that may hold a list or a table, which CSV can only write as JSON.
    pub(crate) fn structured(&self, column: &str) -> Result<Option<Cow<'_, Value>>, LoadError> {
        Ok(self.get(column)?.map(|value| {
            let text = value.as_str().filter(|_| self.origin.all_text);
            match text.and_then(|text| serde_json::from_str(text).ok()) {
                Some(parsed @ (Value::Array(_) | Value::Object(_))) => Cow::Owned(parsed),
                _ => Cow::Borrowed(value),
            }
        }))
    }

    /// The first of `columns` that holds a number or a string that is not blank.
    pub(crate) fn text(&self, columns: &[&str]) -> Result<Option<String>, LoadError> {
        for column in columns {
            match self.get(column)? {
                Some(Value::String(text)) if text.trim().is_empty() => {}
                Some(Value::String(text)) => return Ok(Some(text.clone())),
                Some(Value::Number(number)) => return Ok(Some(number.to_string())),
                Some(_) => {
                    return Err(self.error(format!("`{column}` must be a string or a number")));
                }
                None => {}
            }
        }
        Ok(None)
    }

    pub(crate) fn id(&self) -> Result<String, LoadError> {
        let id = self.text(&["id", "prompt_id", "task_id"])?;
        Ok(id.map_or_else(|| self.number.to_string(), |id| id.trim().to_owned()))
    }

    pub(crate) fn subset(&self) -> Result<String, LoadError> {
        Ok(self.text(&["subset"])?.as_deref().unwrap_or("unknown").trim().to_owned())
    }

    /// A column, or with dots a part of one.
    pub(super) fn at_path(&self, path: &str) -> Result<Option<&Value>, LoadError> {
        let column = |name| entry(&self.fields, name).map_err(|problem| self.error(problem));
        match (column(path)?, path.split_once('.')) {
            (None, Some((outer, inner))) => {
                Ok(column(outer)?.and_then(|outer| inner.split('.').try_fold(outer, field)))
            }
            (found, _) => Ok(found),
        }
    }

    pub(crate) fn set(&mut self, column: &str, value: Value) {
        self.fields.insert(column.into(), value);
    }

    /// The row for other programs, with its columns' names in lower case where that is not ambiguous.
    pub(crate) fn to_item(&self) -> Value {
        let plain = |name: &String| name.trim().to_ascii_lowercase();
        let named = self.fields.iter().map(|(name, value)| {
            let alone = self.fields.keys().filter(|other| plain(other) == plain(name)).count() == 1;
            (if alone { plain(name) } else { name.clone() }, value.clone())
        });
        Value::Object(named.collect())
    }
}
