//! A call in XML-like tags. Its values are bare text, so only the tool's schema tells `5` from `"5"`.

use serde_json::{Map, Value};

use super::{Call, literal};

const PARAMETER: &str = "<parameter=";
const END_OF_PARAMETER: &str = "</parameter>";
const END_OF_FUNCTION: &str = "</function>";

/// The call that `text` starts with, and the text after it.
pub(super) fn call<'a>(text: &'a str, tools: &[Value]) -> Option<(Call, &'a str)> {
    let (name, mut rest) = text.trim_start().strip_prefix("<function=")?.split_once('>')?;
    if name.is_empty() || name.contains(['\n', '<']) {
        return None;
    }
    let mut functions = tools.iter().map(|tool| tool.get("function").unwrap_or(tool));
    let declared = functions.find(|function| function["name"] == name).unwrap_or(&Value::Null);
    let mut arguments = Map::new();
    while let Some(parameter) = rest.trim_start().strip_prefix(PARAMETER) {
        let (key, after) = parameter.split_once('>')?;
        let (value, after) = value(after)?;
        arguments.insert(key.into(), typed(value, &declared["parameters"]["properties"][key]));
        rest = after;
    }
    let rest = rest.trim_start().strip_prefix(END_OF_FUNCTION)?;
    Some((Call::new(name, arguments.into()), rest))
}

/// A value may hold its own closing tag. The one that counts has more of the call after it.
fn value(text: &str) -> Option<(&str, &str)> {
    let mut ends = text.match_indices(END_OF_PARAMETER).map(|(at, tag)| (at, at + tag.len()));
    let (end, next) = ends.find(|&(_, next)| {
        let after = text[next..].trim_start();
        after.starts_with(PARAMETER) || after.starts_with(END_OF_FUNCTION)
    })?;
    let value = &text[..end];
    let value = value.strip_prefix('\n').unwrap_or(value);
    Some((value.strip_suffix('\n').unwrap_or(value), &text[next..]))
}

/// Text stays text unless it spells a value that `schema` allows.
fn typed(text: &str, schema: &Value) -> Value {
    let is_listed = schema["enum"].as_array().is_some_and(|all| all.iter().any(|one| one == text));
    let value = literal::whole(text).filter(|value| !value.is_string() && allows(schema, value));
    value.filter(|_| !is_listed).unwrap_or_else(|| text.into())
}

fn allows(schema: &Value, value: &Value) -> bool {
    if let Some(options) = schema["anyOf"].as_array().or(schema["oneOf"].as_array()) {
        return options.iter().any(|option| allows(option, value));
    }
    let is_of = |kind: &Value| match kind.as_str().unwrap_or_default() {
        "string" | "str" => false,
        "integer" | "number" => value.is_number(),
        "boolean" => value.is_boolean(),
        "array" => value.is_array(),
        "object" => value.is_object(),
        "null" => value.is_null(),
        _ => true,
    };
    match &schema["type"] {
        Value::Array(kinds) => kinds.iter().any(is_of),
        kind => is_of(kind),
    }
}
