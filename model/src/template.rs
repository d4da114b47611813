//! Chat templates, rendered as transformers renders them.

use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, ErrorKind};
use serde::{Deserialize, Serialize};
use serde_json::ser::{Formatter, PrettyFormatter};
use serde_json::{Map, Value, json};

use crate::Error;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    pub role: String,
    pub content: String,
    /// More keys for the template, such as `tool_calls`.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

const NAME: &str = "chat_template";

pub(crate) struct Template {
    environment: Environment<'static>,
    /// The special tokens, which templates refer to by name.
    variables: Map<String, Value>,
}

impl Template {
    pub(crate) fn new(source: &str, variables: Map<String, Value>) -> Result<Self, Error> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.map_err(failure)?);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment
            .add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        environment.add_function("strftime_now", |format: String| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(invalid)
        });
        environment.add_filter("tojson", to_json);

        // Jinja reads every line ending as \n. `generation` tags only mark the assistant's text.
        let mut source = source.replace("\r\n", "\n");
        for (tag, plain) in [("generation", "if true"), ("endgeneration", "endif")] {
            for open in ["{% ", "{%- "] {
                source = source.replace(&format!("{open}{tag} "), &format!("{open}{plain} "));
            }
        }
        environment.add_template_owned(NAME, source).map_err(failure)?;
        Ok(Self { environment, variables })
    }

    pub(crate) fn render(
        &self,
        messages: &[Message],
        kwargs: &Map<String, Value>,
    ) -> Result<String, Error> {
        let mut context = self.variables.clone();
        context.insert("tools".into(), Value::Null);
        context.insert("add_generation_prompt".into(), true.into());
        context.extend(kwargs.clone());
        context.insert("messages".into(), json!(messages));
        self.environment.get_template(NAME).and_then(|t| t.render(Serde(&context))).map_err(failure)
    }
}

fn failure(error: minijinja::Error) -> Error {
    Error::Template(error.to_string())
}

fn invalid(message: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// Python's `json.dumps`: minijinja's own filter escapes HTML, which would change the tokens.
fn to_json(value: minijinja::Value, options: Kwargs) -> Result<String, minijinja::Error> {
    fn write(value: &minijinja::Value, formatter: impl Formatter) -> serde_json::Result<Vec<u8>> {
        let mut serializer = serde_json::Serializer::with_formatter(Vec::new(), formatter);
        value.serialize(&mut serializer).map(|()| serializer.into_inner())
    }
    let bytes = match options.get::<Option<usize>>("indent")? {
        Some(width) => write(&value, PrettyFormatter::with_indent(&b" ".repeat(width.min(64)))),
        None => write(&value, Spaced),
    };
    String::from_utf8(bytes.map_err(invalid)?).map_err(invalid)
}

/// One line, with a space after each comma and colon.
struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: io::Write + ?Sized>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        out.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: io::Write + ?Sized>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(b": ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str, content: &str, kwargs: Value) -> Result<String, Error> {
        let messages =
            [Message { role: "user".into(), content: content.into(), extra: Map::new() }];
        Template::new(source, Map::new())?.render(&messages, kwargs.as_object().unwrap())
    }

    #[test]
    fn python_idioms_and_kwargs_work() {
        let source = "{% for m in messages[::-1] %}\r\n  {% generation %}{{ m.content.split('|')[-1].strip() }}\
                      {% endgeneration %}\n{% endfor %}{{ extra | tojson }}";
        let text = render(source, "a| b ", json!({"extra": {"z": ["<é>", 1], "a": null}}));
        assert_eq!(text.unwrap(), r#"b{"z": ["<é>", 1], "a": null}"#);
    }

    #[test]
    fn a_users_text_is_never_a_template() {
        let text = "{{ 1 + 1 }} <b> {% endfor %}";
        assert_eq!(render("{{ messages[0].content }}", text, json!({})).unwrap(), text);
    }

    #[test]
    fn a_templates_own_complaint_is_passed_on() {
        let error = render("{{ raise_exception('no system role') }}", "", json!({})).unwrap_err();
        assert!(error.to_string().contains("no system role"));
    }
}
