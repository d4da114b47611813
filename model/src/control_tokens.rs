//! Control tokens open and end turns. Their names in a message are only text.
//!
//! A seam is put into each such name before the chat template runs, so that the tokenizer does not
//! know it. The seams are taken out once the tokenizer has found the template's own tokens.

use std::borrow::Cow;
use std::collections::BTreeSet;

use aho_corasick::AhoCorasick;
use serde_json::Value;
use tokenizers::{AddedToken, Model, OffsetType, PreTokenizer};

/// Unicode keeps this character for a program's own use.
pub(crate) const SEAM: char = '\u{fdd0}';

/// A token whose name has one of these is a tag for thinking or tools. Data may hold those.
const TAG_WORDS: [&str; 6] = ["think", "thought", "reason", "tool", "function", "python_tag"];

pub(crate) struct ControlTokens(AhoCorasick);

fn is_framing(token: &AddedToken, frame: &str) -> bool {
    token.special || (token.content.contains(['<', '[']) && frame.contains(&token.content))
}

fn is_tag(token: &AddedToken) -> bool {
    let name = token.content.to_lowercase();
    TAG_WORDS.iter().any(|word| name.contains(word))
}

impl ControlTokens {
    /// The special tokens, and any other added token in `frame`, which is a rendered conversation.
    /// DeepSeek's marks for turns, for one, are not declared special.
    pub(crate) fn new(tokenizer: &tokenizers::Tokenizer, frame: &str) -> tokenizers::Result<Self> {
        let added = tokenizer.get_added_tokens_decoder().into_values();
        let control = added.filter(|token| is_framing(token, frame) && !is_tag(token));
        Ok(Self(AhoCorasick::new(control.map(|token| token.content))?))
    }

    /// The same, with the tags for thinking and tools, and any added token that is one of `tags`.
    pub(crate) fn with_tags(
        tokenizer: &tokenizers::Tokenizer,
        frame: &str,
        tags: &[&str],
    ) -> tokenizers::Result<Self> {
        let added = tokenizer.get_added_tokens_decoder().into_values();
        let all = added.filter(|token| {
            is_framing(token, frame) || is_tag(token) || tags.contains(&token.content.as_str())
        });
        Ok(Self(AhoCorasick::new(all.map(|token| token.content))?))
    }

    pub(crate) fn with_seams<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let starts = BTreeSet::from_iter(self.0.find_overlapping_iter(text).map(|at| at.start()));
        if starts.is_empty() {
            return text.into();
        }
        let mut seamed = String::new();
        for (at, character) in text.char_indices() {
            seamed.push(character);
            if starts.contains(&at) {
                seamed.push(SEAM);
            }
        }
        seamed.into()
    }

    /// The same for every string and key in `value`.
    pub(crate) fn with_seams_throughout(&self, value: Value) -> Value {
        match value {
            Value::String(text) => self.with_seams(&text).into(),
            Value::Array(list) => list.into_iter().map(|v| self.with_seams_throughout(v)).collect(),
            Value::Object(object) => object
                .into_iter()
                .map(|(key, value)| {
                    (self.with_seams(&key).into_owned(), self.with_seams_throughout(value))
                })
                .collect(),
            other => other,
        }
    }
}

/// The tokenizer's own steps, with the seams taken out after the first.
pub(crate) fn encode_with_seams(
    tokenizer: &tokenizers::Tokenizer,
    text: &str,
) -> tokenizers::Result<Vec<u32>> {
    let added = tokenizer.get_added_vocabulary();
    let mut pieces = added.extract_and_normalize(tokenizer.get_normalizer(), text);
    pieces.normalize(|piece| {
        piece.filter(|character| character != SEAM);
        Ok(())
    })?;
    if let Some(splitter) = tokenizer.get_pre_tokenizer() {
        splitter.pre_tokenize(&mut pieces)?;
    }
    pieces.tokenize(|piece| tokenizer.get_model().tokenize(piece.get()))?;
    Ok(pieces.into_encoding(None, 0, OffsetType::None)?.get_ids().to_vec())
}
