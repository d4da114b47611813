//! A chat template that takes the place of the model's own.

use std::fs;
use std::path::Path;

use crate::Error;
use crate::files::read_text;

/// Where an adapter's folder keeps the template that it was trained with, if that is not its base's.
pub const TRAINED_TEMPLATE: &str = "rollcage_template.jinja";
const PLAIN: &str = "plain";

/// The messages' texts, with a blank line before each but the first and the assistant's. A reply
/// goes straight on from its prompt, and a finished conversation has the end token.
const PLAIN_SOURCE: &str = "\
{%- for message in messages -%}\
{%- if not loop.first and message.role != 'assistant' -%}{{- '\\n\\n' -}}{%- endif -%}\
{{- message.content -}}\
{%- endfor -%}\
{%- if not add_generation_prompt -%}{{- eos_token -}}{%- endif -%}";

#[derive(Clone, Debug, PartialEq)]
pub enum ChatTemplate {
    Plain,
    Jinja(String),
}

impl ChatTemplate {
    /// `setting` is `plain`, or a file.
    pub fn named(setting: &str) -> Result<Self, Error> {
        match setting {
            PLAIN => Ok(Self::Plain),
            file if Path::new(file).is_file() => read_text(file.as_ref()).map(Self::Jinja),
            _ => Err(Error::Template(format!(
                "there is no file `{setting:.200}`; give a Jinja file, or \"{PLAIN}\""
            ))),
        }
    }

    /// Makes `source` the only template of the tokenizer in `folder`.
    pub fn install(source: &str, folder: &Path) -> Result<(), Error> {
        let named = folder.join(crate::tokenizer_files::NAMED_TEMPLATES);
        if named.exists() {
            fs::remove_dir_all(&named).map_err(|error| Error::file(&named, error))?;
        }
        let path = folder.join(crate::tokenizer_files::DEFAULT_TEMPLATE);
        fs::write(&path, source).map_err(|error| Error::file(&path, error))
    }

    /// `has_opening_token` says whether the model's texts start with its begin-of-text token.
    pub(crate) fn source(&self, has_opening_token: bool) -> String {
        match self {
            Self::Jinja(source) => source.clone(),
            Self::Plain if has_opening_token => format!("{{{{- bos_token -}}}}{PLAIN_SOURCE}"),
            Self::Plain => PLAIN_SOURCE.into(),
        }
    }
}
