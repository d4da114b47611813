//! Text to token ids and back, with the model's own tokenizer, chat template and stop tokens.

use std::borrow::Cow;

use serde_json::{Map, Value};

use crate::control_tokens::{ControlTokens, SEAM, encode_with_seams};
use crate::template::{DEFAULT, Template};
use crate::tokenizer_files::TokenizerFiles;
use crate::{ChatTemplate, Error, Message, ModelFiles};

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    template: Template,
    origin: Origin,
    stop_tokens: Vec<u32>,
    control_tokens: ControlTokens,
    /// What is only text outside the content of the system's and the assistant's messages, if
    /// that is more than `control_tokens`.
    guarded_tokens: Option<ControlTokens>,
    format_sources: FormatSources,
}

/// The parts of a model's files that can show how it writes its thinking and its tool calls.
#[derive(Default)]
pub struct FormatSources {
    /// The `response_template` or `response_schema`, as JSON.
    pub declaration: String,
    /// The sources of the chat templates in use.
    pub template: String,
    /// The names of the added tokens.
    pub tokens: String,
}

/// Where the chat template comes from, with its source if that is not among the model's files.
enum Origin {
    Model,
    /// The model has none, so it is the plain one.
    Fallback(String),
    Chosen(String),
}

/// Whether the tokenizer starts every text with its begin-of-text token.
fn has_opening_token(files: &TokenizerFiles) -> Result<bool, Error> {
    let opening = files.token_names.get("bos_token").and_then(Value::as_str);
    let probe = files.tokenizer.encode_fast("a", true).map_err(failure)?;
    let id = opening.and_then(|token| files.tokenizer.token_to_id(token));
    Ok(id.is_some_and(|id| probe.get_ids().first() == Some(&id)))
}

impl Tokenizer {
    pub fn load(model: &ModelFiles) -> Result<Self, Error> {
        Self::with_template(model, None)
    }

    /// `chosen` takes the place of the model's own chat template.
    pub fn with_template(model: &ModelFiles, chosen: Option<&ChatTemplate>) -> Result<Self, Error> {
        let files = TokenizerFiles::read(&model.folder)?;
        let opens = has_opening_token(&files)?;
        let fallback = files.templates.is_empty().then(|| ChatTemplate::Plain.source(opens));
        let origin = match (chosen.map(|chosen| chosen.source(opens)), fallback) {
            (Some(chosen), fallback) if Some(&chosen) != fallback.as_ref() => {
                Origin::Chosen(chosen)
            }
            (_, Some(fallback)) => Origin::Fallback(fallback),
            (_, None) => Origin::Model,
        };
        let sources = match &origin {
            Origin::Model => files.templates,
            Origin::Fallback(source) | Origin::Chosen(source) => {
                [(DEFAULT.into(), source.clone())].into()
            }
        };
        let mut format_sources =
            FormatSources { template: sources.values().cloned().collect(), ..Default::default() };
        // Under another template, the model is not asked in the way that its files describe.
        if matches!(origin, Origin::Model) {
            let added = files.tokenizer.get_added_tokens_decoder().into_values();
            format_sources.tokens = added.map(|token| token.content + "\n").collect();
            format_sources.declaration = files.reply_declaration;
        }
        let template = Template::new(sources, files.token_names)?;
        Ok(Self {
            control_tokens: ControlTokens::new(&files.tokenizer, &frame(&template))
                .map_err(failure)?,
            inner: files.tokenizer,
            template,
            origin,
            stop_tokens: files.stop_tokens,
            guarded_tokens: None,
            format_sources,
        })
    }

    pub fn format_sources(&self) -> &FormatSources {
        &self.format_sources
    }

    /// From now on, `tags` and all other tags are only text in what users and tools write.
    pub fn guard_tags(&mut self, tags: &[&str]) -> Result<(), Error> {
        let guarded = ControlTokens::with_tags(&self.inner, &frame(&self.template), tags);
        self.guarded_tokens = Some(guarded.map_err(failure)?);
        Ok(())
    }

    /// Says whether the token `name`, if there is one, ends a reply.
    pub fn set_stop(&mut self, name: &str, ends_reply: bool) {
        let Some(id) = self.inner.token_to_id(name) else { return };
        if !ends_reply {
            self.stop_tokens.retain(|&stop| stop != id);
        } else if !self.is_stop(id) {
            self.stop_tokens.push(id);
        }
    }

    /// The conversation as text, with the assistant's turn opened.
    pub fn render(
        &self,
        messages: &[Message],
        kwargs: &Map<String, Value>,
    ) -> Result<String, Error> {
        self.template.render(messages, kwargs)
    }

    /// The same, but only the template can open or end a turn: all else is [plain](Self::as_plain_text).
    pub fn render_as_plain_text(
        &self,
        mut messages: Vec<Message>,
        mut kwargs: Map<String, Value>,
    ) -> Result<String, Error> {
        let guarded = self.guarded_tokens.as_ref().unwrap_or(&self.control_tokens);
        let make_plain = |value: &mut Value| {
            *value = guarded.with_seams_throughout(value.take());
        };
        for message in &mut messages {
            message.role = self.as_plain_text(&message.role).into_owned();
            let may_hold_tags = matches!(message.role.as_str(), "system" | "assistant");
            let tokens = if may_hold_tags { &self.control_tokens } else { guarded };
            message.content = tokens.with_seams(&message.content).into_owned();
            message.extra.values_mut().for_each(make_plain);
        }
        kwargs.values_mut().for_each(make_plain);
        let text = self.render(&messages, &kwargs)?;
        if self.has_lost_tools(messages, kwargs, &text) {
            return Err(Error::LostTools);
        }
        Ok(text)
    }

    /// A template that knows nothing of tools passes over them without a word.
    fn has_lost_tools(
        &self,
        mut messages: Vec<Message>,
        mut kwargs: Map<String, Value>,
        text: &str,
    ) -> bool {
        let calls = messages.iter_mut().filter_map(|message| message.extra.remove("tool_calls"));
        let lists = Vec::from_iter(calls.chain(kwargs.remove("tools")));
        let mut names = lists.iter().filter_map(|list| list[0]["function"]["name"].as_str());
        // A template may write a name in its own way, so it must also write the same without them.
        names.any(|name| !text.contains(name))
            && self.render(&messages, &kwargs).is_ok_and(|without| without == text)
    }

    /// Marks `text`, so that [`encode`](Self::encode) takes the names of control tokens in it for
    /// ordinary characters. Tags for thinking and tools stay tokens.
    pub fn as_plain_text<'a>(&self, text: &'a str) -> Cow<'a, str> {
        self.control_tokens.with_seams(text)
    }

    /// For showing what was marked as plain text.
    pub fn unmarked(text: &str) -> String {
        text.replace(SEAM, "")
    }

    /// The ids of `text` alone. A rendered conversation already holds its special tokens.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        if text.contains(SEAM) {
            return encode_with_seams(&self.inner, text).map_err(failure);
        }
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

    /// The same, but any of `tags` stays even if it is a special token.
    pub fn decode_keeping(&self, ids: &[u32], tags: &[&str]) -> Result<String, Error> {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let is_left_out = |id: &u32| {
            added.get(id).is_some_and(|token| token.special && !tags.contains(&&token.content[..]))
        };
        self.decode_verbatim(&Vec::from_iter(ids.iter().copied().filter(|id| !is_left_out(id))))
    }

    /// Special tokens included.
    pub fn decode_verbatim(&self, ids: &[u32]) -> Result<String, Error> {
        self.inner.decode(ids, false).map_err(failure)
    }

    /// Each token's id, added and special tokens included.
    pub fn vocabulary(&self) -> impl Iterator<Item = (String, u32)> {
        self.inner.get_vocab(true).into_iter()
    }

    /// False if it writes conversations as plain text only for want of a template.
    pub fn has_template(&self) -> bool {
        !matches!(self.origin, Origin::Fallback(_))
    }

    /// The template's source, if the model's files do not hold it.
    pub fn foreign_template(&self) -> Option<&str> {
        match &self.origin {
            Origin::Model => None,
            Origin::Fallback(source) | Origin::Chosen(source) => Some(source),
        }
    }

    /// Empty if the model's files alone lead to this template.
    pub fn chosen_template_digest(&self) -> String {
        match &self.origin {
            Origin::Chosen(source) => {
                blake3::hash(source.replace("\r\n", "\n").as_bytes()).to_string()
            }
            _ => String::new(),
        }
    }

    /// The end tokens that any of the model's files declares, and any that were [set](Self::set_stop).
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }

    pub fn is_stop(&self, id: u32) -> bool {
        self.stop_tokens.contains(&id)
    }
}

/// What a template writes around the turns of a short conversation.
fn frame(template: &Template) -> String {
    let said = |role: &str| Message { role: role.into(), content: ".".into(), extra: Map::new() };
    let turns = ["system", "user", "assistant", "user"].map(said);
    let render = |turns| template.render(turns, &Map::new());
    // Some templates refuse a system message.
    render(&turns).or_else(|_| render(&turns[1..])).unwrap_or_default()
}

fn failure(error: tokenizers::Error) -> Error {
    Error::Tokenizer(error.to_string())
}
