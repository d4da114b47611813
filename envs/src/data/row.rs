//! One row of a data set, which knows where it came from.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::sync::{Arc, LazyLock};

use regex::Regex;
use rollcage_text::printable;
use serde_json::{Map, Value};

use super::limits::{MAX_TEXT_BYTES, TEXT_TOO_LONG};
use super::{literal, numbers};
use crate::LoadError;

/// A message may quote a cell of any length.
const MAX_MESSAGE_CHARS: usize = 1000;
/// In these, a string that spells out a list of messages means that list, in any format.
const CONVERSATIONS: [&str; 6] =
    ["prompt", "messages", "conversations", "conversation", "chosen", "rejected"];

#[derive(Debug)]
pub(super) struct Origin {
    label: String,
    /// Every cell is a string, so lists and tables are spelt out.
    pub(super) all_text: bool,
}

impl Origin {
    pub(super) fn new(label: &str, all_text: bool) -> Arc<Self> {
        Arc::new(Self { label: label.into(), all_text })
    }

    pub(super) fn error(&self, (unit, number): Place, problem: impl Display) -> LoadError {
        LoadError(shown(format!("{}, {unit} {number}: {problem}", self.label)))
    }

    pub(super) fn file_error(&self, problem: impl Display) -> LoadError {
        LoadError(shown(format!("{}: {problem}", self.label)))
    }
}

fn shown(message: String) -> String {
    match message.char_indices().nth(MAX_MESSAGE_CHARS) {
        Some((end, _)) => printable(&message[..end]) + " [...]",
        None => printable(&message),
    }
}

/// "line" or "item", and its number from 1.
pub(super) type Place = (&'static str, usize);

#[derive(Clone, Debug)]
pub(crate) struct Row {
    /// Its place among all the rows of the data set, from 0.
    pub(crate) number: u64,
    /// As the data's `compares_whole_rows`.
    pub(super) is_compared_whole: bool,
    /// A number that would be rounded is a string of its digits here.
    fields: Map<String, Value>,
    /// If there may be any such number, the same row with each one [marked](numbers).
    marked: Option<Box<Row>>,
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

/// Whether `text` starts as a list of messages does, in JSON or in Python.
fn starts_as_messages(text: &str) -> bool {
    static START: LazyLock<Regex> = LazyLock::new(|| {
        let pattern = r#"^\s*\[\s*\{\s*['"](role|content|from|value)['"]\s*:"#;
        Regex::new(pattern).expect("it is valid")
    });
    START.is_match(text)
}

fn is_blank(value: &Value) -> bool {
    value.is_null() || value.as_str().is_some_and(|text| text.trim().is_empty())
}

fn is_messages(value: &Value) -> bool {
    let has = |turn, name| field(turn, name).is_some();
    let parts = [("role", "content"), ("role", "tool_calls"), ("from", "value")];
    let is_turn = |turn| parts.iter().any(|(who, what)| has(turn, who) && has(turn, what));
    value.as_array().is_some_and(|turns| turns.iter().any(is_turn))
}

/// `datasets` writes a conversation to CSV as a list of strings, each a message in JSON.
fn messages_in_strings(list: &Value) -> Option<Value> {
    let turns = list.as_array()?.iter().map(|turn| spelt_out(turn.as_str()?).ok()?);
    turns.collect::<Option<Value>>().filter(is_messages)
}

/// The list or the table that `text` spells out, in JSON or in Python, with its numbers marked.
fn spelt_out(text: &str) -> Result<Option<Value>, &'static str> {
    let parse = |json: &str| Ok(serde_json::from_str(&numbers::mark(json)?).ok());
    match parse(text)? {
        Some(value) => Ok(Some(value)),
        None => literal::to_json(text).map_or(Ok(None), |json| parse(&json)),
    }
}

impl Row {
    fn new(fields: Map<String, Value>, origin: &Arc<Origin>, place: Place) -> Self {
        Self {
            number: 0,
            is_compared_whole: false,
            fields,
            marked: None,
            origin: origin.clone(),
            place,
        }
    }

    fn unmarked(self) -> Self {
        let mut fields = self.fields.clone();
        fields.values_mut().for_each(numbers::unmark);
        let row = Self::new(fields, &self.origin, self.place);
        Self { marked: Some(Box::new(self)), ..row }
    }

    fn marked(&self) -> &Self {
        self.marked.as_deref().unwrap_or(self)
    }

    /// From the JSON in which it is held. One that is nested too deeply to be parsed has no columns.
    pub(super) fn from_held(json: &str, origin: &Arc<Origin>, place: Place) -> Self {
        let row = Self::new(serde_json::from_str(json).unwrap_or_default(), origin, place);
        if numbers::has_marks(json) { row.unmarked() } else { row }
    }

    /// A row from no file. Messages call it `label`.
    pub(crate) fn alone(label: &str, value: Value) -> Result<Self, LoadError> {
        let origin = Origin::new(label, false);
        let place = ("item", 1);
        match value {
            Value::Object(fields) => Ok(Self::new(fields, &origin, place)),
            _ => Err(origin.error(place, "a row must be a JSON object")),
        }
    }

    /// The object in `column`, as a row from the same place.
    pub(crate) fn inner(&self, column: &str) -> Result<Self, LoadError> {
        match self.marked().parsed(column)?.map(Cow::into_owned) {
            Some(Value::Object(fields)) => {
                Ok(Self::new(fields, &self.origin, self.place).unmarked())
            }
            _ => Err(self.error(format!("`{column}` must be an object"))),
        }
    }

    /// Refuses a row that would give the tokenizer more `bytes` than it can be asked to take.
    pub(crate) fn check_text_bytes(&self, bytes: usize) -> Result<(), LoadError> {
        if bytes > MAX_TEXT_BYTES {
            return Err(self.error(TEXT_TOO_LONG));
        }
        Ok(())
    }

    pub(crate) fn error(&self, problem: impl Display) -> LoadError {
        self.origin.error(self.place, problem)
    }

    /// Names the columns that there are, and how to use one of them as `column`.
    pub(crate) fn missing(&self, column: &str) -> LoadError {
        if entry(&self.fields, column).is_ok_and(|value| value.is_some_and(is_blank)) {
            return self.error(format!("`{column}` is blank"));
        }
        self.error(format!(
            "there is no `{column}`; add it, or set columns.{column} to one of: {}",
            self.column_names()
        ))
    }

    pub(super) fn columns(&self) -> impl Iterator<Item = &str> {
        self.fields.keys().map(|name| name.trim())
    }

    /// The column's text, if the row is from a file that has nothing but text.
    pub(super) fn untyped_cell(&self, column: &str) -> Option<&str> {
        self.get(column).ok()??.as_str().filter(|_| self.origin.all_text)
    }

    pub(super) fn column_names(&self) -> String {
        let names = self.fields.iter().take(30).map(|(name, value)| {
            format!("{name}{}", if is_blank(value) { " (blank)" } else { "" })
        });
        shown(Vec::from_iter(names).join(", "))
    }

    /// Letter case does not matter, and null counts as absent.
    pub(crate) fn get(&self, column: &str) -> Result<Option<&Value>, LoadError> {
        let found = entry(&self.fields, column).map_err(|problem| self.error(problem))?;
        Ok(found.filter(|value| !value.is_null()))
    }

    /// For a column that may hold a list or a table, which CSV can only spell out.
    pub(crate) fn structured(&self, column: &str) -> Result<Option<Cow<'_, Value>>, LoadError> {
        let mut value = self.parsed(column)?;
        if let Some(Cow::Owned(parsed)) = &mut value {
            numbers::unmark(parsed);
        }
        Ok(value)
    }

    /// What [`Self::structured`] gives, as JSON in which no number is rounded.
    pub(crate) fn json(&self, column: &str) -> Result<Option<String>, LoadError> {
        Ok(self.marked().parsed(column)?.map(|value| numbers::exact_json(&value)))
    }

    /// Whether [`Self::structured`] gives a string where the column has a number.
    pub(super) fn has_long_number(&self, column: &str) -> Result<bool, LoadError> {
        let marked = self.marked().parsed(column)?;
        Ok(marked.is_some_and(|value| numbers::has_marks(&value.to_string())))
    }

    fn parsed(&self, column: &str) -> Result<Option<Cow<'_, Value>>, LoadError> {
        let Some(value) = self.get(column)? else { return Ok(None) };
        let text = value.as_str().unwrap_or_default().trim();
        let may_be_messages = CONVERSATIONS.contains(&column) && text.starts_with('[');
        if !(may_be_messages || (self.origin.all_text && text.starts_with(['[', '{']))) {
            return Ok(Some(Cow::Borrowed(value)));
        }
        let parsed = spelt_out(text).map_err(|problem| self.error(problem))?;
        match parsed.map(|parsed| messages_in_strings(&parsed).unwrap_or(parsed)) {
            Some(parsed) if self.origin.all_text || is_messages(&parsed) => {
                Ok(Some(Cow::Owned(parsed)))
            }
            None if may_be_messages && starts_as_messages(text) => Err(self.error(format!(
                "`{column}` starts as a list of messages, but is neither JSON nor a Python literal; \
                 it may have been cut short"
            ))),
            _ => Ok(Some(Cow::Borrowed(value))),
        }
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

    /// A column, or with dots a part of one. Its numbers are marked.
    pub(super) fn at_path(&self, path: &str) -> Result<Option<Value>, LoadError> {
        let row = self.marked();
        let column = entry(&row.fields, path).map_err(|problem| self.error(problem))?;
        match (column, path.split_once('.')) {
            (None, Some((outer, inner))) => {
                let outer = row.parsed(outer)?;
                Ok(outer.and_then(|outer| inner.split('.').try_fold(&*outer, field).cloned()))
            }
            (found, _) => Ok(found.cloned()),
        }
    }

    /// Gives each name the value at its path, if the row has one. An ambiguous path gives null.
    pub(super) fn alias(&mut self, aliases: &BTreeMap<String, String>) {
        let found = aliases.iter().filter_map(|(name, path)| {
            Some((name, self.at_path(path).unwrap_or(Some(Value::Null))?))
        });
        for (name, value) in Vec::from_iter(found) {
            self.set(name, value);
        }
    }

    pub(crate) fn set(&mut self, column: &str, mut value: Value) {
        if let Some(marked) = &mut self.marked {
            marked.fields.insert(column.into(), value.clone());
        }
        numbers::unmark(&mut value);
        self.fields.insert(column.into(), value);
    }

    /// The row for other programs, with its columns' names in lower case where that is not ambiguous.
    pub(crate) fn to_item(&self) -> Value {
        let plain = |name: &String| name.trim().to_ascii_lowercase();
        let mut counts = HashMap::new();
        for name in self.fields.keys() {
            *counts.entry(plain(name)).or_insert(0) += 1;
        }
        let named = self.fields.iter().map(|(name, value)| {
            (if counts[&plain(name)] == 1 { plain(name) } else { name.clone() }, value.clone())
        });
        Value::Object(named.collect())
    }

    /// What [`Self::to_item`] gives, as JSON in which no number is rounded.
    pub(crate) fn item_json(&self) -> String {
        numbers::exact_json(&self.marked().to_item())
    }
}
