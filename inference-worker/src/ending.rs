//! Where a reply ends, and what of it is shown as text.

use std::sync::Arc;

use rollcage_model::{Error, Tokenizer};
use rollcage_proto::format::Format;
use rollcage_proto::v1::Sampling;

/// What only the HTTP routes ask for. The default shows all that was written before the stop.
#[derive(Clone, Default)]
pub(crate) struct TextOptions {
    pub(crate) skips_special_tokens: bool,
    /// Whether the tags of thinking and of tool calls stay even so.
    pub(crate) keeps_tags: bool,
    /// Whether the text includes the string or the token that ended it.
    pub(crate) keeps_stop: bool,
    /// Tokens that end the reply, beside the model's own.
    pub(crate) stop_ids: Vec<u32>,
}

/// Why a reply stopped.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Stop {
    /// One of the model's own.
    EndToken(u32),
    /// One of the request's `stop_ids`.
    Token(u32),
    /// `surplus` counts the bytes at the end of the decoded text that are not to be shown.
    Text { string: String, surplus: usize },
}

impl Stop {
    /// Cuts a text that ends with this stop's last token.
    pub(crate) fn trim(&self, text: &mut String) {
        if let Self::Text { surplus, .. } = self {
            text.truncate(text.floor_char_boundary(text.len().saturating_sub(*surplus)));
        }
    }
}

pub(crate) struct Ending {
    tokenizer: Arc<Tokenizer>,
    tags: Vec<&'static str>,
    options: TextOptions,
    ignores_end_tokens: bool,
    keeps_stop_string: bool,
    strings: Vec<String>,
    /// Each of `strings` without the special tokens that the text skips.
    shown_strings: Vec<String>,
}

impl Ending {
    pub(crate) fn new(
        tokenizer: Arc<Tokenizer>,
        format: Format,
        sampling: &Sampling,
        options: TextOptions,
    ) -> Result<Self, Error> {
        let tags = format.tags();
        let mut shown_strings = sampling.stop_strings.clone();
        if options.skips_special_tokens {
            for string in &mut shown_strings {
                for id in tokenizer.encode(string)? {
                    let name = tokenizer.decode_verbatim(&[id])?;
                    let is_kept = options.keeps_tags && tags.contains(&name.as_str());
                    if !is_kept && tokenizer.decode(&[id])?.is_empty() {
                        *string = string.replace(&name, "");
                    }
                }
            }
        }
        Ok(Self {
            tokenizer,
            tags,
            keeps_stop_string: options.keeps_stop || sampling.keeps_stop_string,
            options,
            ignores_end_tokens: sampling.ignore_stop_tokens,
            strings: sampling.stop_strings.clone(),
            shown_strings,
        })
    }

    pub(crate) fn shown_strings(&self) -> &[String] {
        &self.shown_strings
    }

    pub(crate) fn decode(&self, tokens: &[u32]) -> Result<String, Error> {
        if !self.options.skips_special_tokens {
            self.tokenizer.decode_verbatim(tokens)
        } else if self.options.keeps_tags {
            self.decode_plainly(tokens)
        } else {
            self.tokenizer.decode(tokens)
        }
    }

    /// Without special tokens, but for the tags of thinking and of tool calls.
    pub(crate) fn decode_plainly(&self, tokens: &[u32]) -> Result<String, Error> {
        self.tokenizer.decode_keeping(tokens, &self.tags)
    }

    /// Whether the last token of a reply is left out of its text.
    pub(crate) fn hides_last_token(&self, stop: Option<&Stop>) -> bool {
        !self.options.keeps_stop && matches!(stop, Some(Stop::EndToken(_) | Stop::Token(_)))
    }

    /// The stop that the last of `tokens` completes. The tokens before it completed none.
    pub(crate) fn stop(&self, tokens: &[u32]) -> Option<Stop> {
        let &last = tokens.last()?;
        if !self.ignores_end_tokens && self.tokenizer.is_stop(last) {
            return Some(Stop::EndToken(last));
        }
        if self.options.stop_ids.contains(&last) {
            return Some(Stop::Token(last));
        }
        self.stop_string(tokens)
    }

    /// Decodes only enough of the end to hold the longest string.
    fn stop_string(&self, tokens: &[u32]) -> Option<Stop> {
        /// For tokens that decode to nothing, and for characters that the window cuts.
        const SLACK: usize = 16;
        let longest = self.strings.iter().map(String::len).max()?;
        let window = &tokens[tokens.len().saturating_sub(longest + SLACK)..];
        let tail = self.decode(window).ok()?;
        // A string that names a skipped token can be found only where that token is spelled out.
        let mut verbatim_tail = String::new();
        if self.strings != self.shown_strings {
            verbatim_tail = self.tokenizer.decode_verbatim(window).ok()?;
        }
        let found = self.strings.iter().zip(&self.shown_strings).filter_map(|(string, shown)| {
            let searched = if string == shown { &tail } else { &verbatim_tail };
            let (_, after) = searched.split_once(string)?;
            Some((string, shown, after.len()))
        });
        // The string that is complete first wins, and then the one that is listed first.
        let (string, shown, bytes_after) = found.rev().max_by_key(|&(.., after)| after)?;
        let surplus = bytes_after + if self.keeps_stop_string { 0 } else { shown.len() };
        Some(Stop::Text { string: string.clone(), surplus })
    }
}
