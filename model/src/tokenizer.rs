//! Text to token ids and back, with the model's own tokenizer, chat template and stop tokens.

use std::path::Path;

use serde_json::{Map, Value};

use crate::files::{self, CONFIG, read_optional_json};
use crate::template::Template;
use crate::{Error, Message, ModelFiles};

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    template: Option<Template>,
    stop_tokens: Vec<u32>,
}

impl Tokenizer {
    pub fn load(model: &ModelFiles) -> Result<Self, Error> {
        let folder = &model.folder;
        let path = folder.join("tokenizer.json");
        let mut inner: tokenizers::Tokenizer =
            files::read_text(&path)?.parse().map_err(|error| Error::file(&path, error))?;
        // Some files ask for truncation, which would cut prompts silently.
        inner.with_padding(None).with_truncation(None).map_err(failure)?;

        let settings = read_optional_json::<Map<_, _>>(&folder.join("tokenizer_config.json"))?
            .unwrap_or_default();
        let special_tokens: Map<String, Value> = settings
            .iter()
            .filter(|(key, _)| key.ends_with("_token"))
            .filter_map(|(key, token)| {
                Some((key.clone(), token.as_str().or(token["content"].as_str())?.into()))
            })
            .collect();

        let end = special_tokens.get("eos_token").and_then(Value::as_str);
        let mut stop_tokens = Vec::from_iter(end.and_then(|token| inner.token_to_id(token)));
        for file in [CONFIG, "generation_config.json"] {
            let config = read_optional_json::<Value>(&folder.join(file))?.unwrap_or_default();
            let declared = &config["eos_token_id"];
            let ids = declared.as_array().map_or(std::slice::from_ref(declared), Vec::as_slice);
            stop_tokens.extend(ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
        }

        let source = template_source(folder, &settings)?;
        let template = source.map(|source| Template::new(&source, special_tokens)).transpose()?;
        Ok(Self { inner, template, stop_tokens })
    }

    /// The conversation as text, with the assistant's turn opened.
    pub fn render(
        &self,
        messages: &[Message],
        kwargs: &Map<String, Value>,
    ) -> Result<String, Error> {
        let missing =
            || Error::Template("this model has none; use an instruction-tuned model".into());
        self.template.as_ref().ok_or_else(missing)?.render(messages, kwargs)
    }

    /// The ids of `text` alone. A rendered conversation already holds its special tokens.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        Ok(self.inner.encode_fast(text, false).map_err(failure)?.get_ids().to_vec())
    }

    /// The ids of a prompt that no template has seen, with one begin-of-text token if the model
    /// wants one.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>, Error> {
        let bare = self.encode(text)?;
        let marked = self.inner.encode_fast(text, true).map_err(failure)?.get_ids().to_vec();
        Ok(if marked.first() == bare.first() { bare } else { marked })
    }

    /// The id of `text`, if it is a single token.
    pub fn single_token(&self, text: &str) -> Option<u32> {
        // The vocabulary comes first: encoding would give SentencePiece's word-initial form.
        self.inner.token_to_id(text).or_else(|| match self.encode(text).ok()?[..] {
            [id] => Some(id),
            _ => None,
        })
    }

    /// Leaves out special tokens, and ids that the tokenizer lacks.
    pub fn decode(&self, ids: &[u32]) -> Result<String, Error> {
        self.inner.decode(ids, true).map_err(failure)
    }

    /// Special tokens included.
    pub fn decode_verbatim(&self, ids: &[u32]) -> Result<String, Error> {
        self.inner.decode(ids, false).map_err(failure)
    }

    /// Each token's id, added and special tokens included.
    pub fn vocabulary(&self) -> impl Iterator<Item = (String, u32)> {
        self.inner.get_vocab(true).into_iter()
    }

    pub fn has_template(&self) -> bool {
        self.template.is_some()
    }

    /// Whether any of the model's files declares `id` an end token.
    pub fn is_stop(&self, id: u32) -> bool {
        self.stop_tokens.contains(&id)
    }
}

fn failure(error: tokenizers::Error) -> Error {
    Error::Tokenizer(error.to_string())
}

fn template_source(folder: &Path, settings: &Map<String, Value>) -> Result<Option<String>, Error> {
    let own_file = folder.join("chat_template.jinja");
    if own_file.exists() {
        return files::read_text(&own_file).map(Some);
    }
    let source = match settings.get("chat_template") {
        Some(Value::Array(named)) => {
            named.iter().find(|t| t["name"] == "default").map(|t| &t["template"])
        }
        single => single,
    };
    Ok(source.and_then(Value::as_str).map(str::to_owned))
}
