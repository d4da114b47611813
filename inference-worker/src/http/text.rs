//! Text that is given out while its tokens are still coming.

use rollcage_model::{Error, Tokenizer};

/// Where an end of `text` starts that more text could turn into one of `markers`.
pub(super) fn unsure_from(text: &str, markers: &[impl AsRef<str>]) -> usize {
    let longest = markers.iter().map(|marker| marker.as_ref().len()).max().unwrap_or(0);
    let could_start = |&at: &usize| {
        text.get(at..)
            .is_some_and(|end| markers.iter().any(|marker| marker.as_ref().starts_with(end)))
    };
    (text.len().saturating_sub(longest)..text.len()).find(could_start).unwrap_or(text.len())
}

#[derive(Default)]
pub(super) struct GrowingText {
    /// A token's text can depend on those before it, so some that were decoded already stay.
    tokens: Vec<u32>,
    decoded: usize,
    /// It may be the start of a stop string.
    held: String,
}

impl GrowingText {
    /// The text that is now certain. At the end that is all of it, up to any stop string.
    pub(super) fn push(
        &mut self,
        token: Option<u32>,
        is_last: bool,
        stops: &[String],
        tokenizer: &Tokenizer,
    ) -> Result<String, Error> {
        self.tokens.extend(token);
        let (before, after) =
            (tokenizer.decode(&self.tokens[..self.decoded])?, tokenizer.decode(&self.tokens)?);
        let new = after.get(before.len()..).unwrap_or_default();
        if is_last || !(new.is_empty() || new.ends_with(char::REPLACEMENT_CHARACTER)) {
            self.held += new;
            self.tokens.drain(..self.decoded);
            self.decoded = self.tokens.len();
        }
        let certain = match stops.iter().filter_map(|stop| self.held.find(stop)).min() {
            Some(stop) => stop,
            None if is_last => self.held.len(),
            None => unsure_from(&self.held, stops),
        };
        Ok(self.held.drain(..certain).collect())
    }
}
