//! Text that is given out while its tokens are still coming.

use std::ops::Range;
use std::sync::Arc;

use rollcage_model::Error;
use rollcage_proto::openai::unsure_from;

use crate::ending::{Ending, Stop};

pub(super) struct GrowingText {
    ending: Arc<Ending>,
    tokens: Vec<u32>,
    /// The tokens that became text last. They are decoded again, since the next can depend on them.
    decoded: Range<usize>,
    /// It may be the start of a stop string.
    held: String,
}

impl GrowingText {
    pub(super) fn new(ending: Arc<Ending>) -> Self {
        Self { ending, tokens: Vec::new(), decoded: 0..0, held: String::new() }
    }

    /// The text that is now certain. At the end that is all that is left, with any stop.
    pub(super) fn push(
        &mut self,
        token: u32,
        is_last: bool,
    ) -> Result<(String, Option<Stop>), Error> {
        self.tokens.push(token);
        let stop = if is_last { self.ending.stop(&self.tokens) } else { None };
        if self.ending.hides_last_token(stop.as_ref()) {
            self.tokens.pop();
        }
        let before = self.ending.decode(&self.tokens[self.decoded.clone()])?;
        let after = self.ending.decode(&self.tokens[self.decoded.start..])?;
        let new = after.get(before.len()..).unwrap_or_default();
        if is_last || !(new.is_empty() || new.ends_with(char::REPLACEMENT_CHARACTER)) {
            self.held += new;
            self.decoded = self.decoded.end..self.tokens.len();
        }
        if let Some(stop) = &stop {
            stop.trim(&mut self.held);
        }
        let stop_strings = if is_last { &[] } else { self.ending.shown_strings() };
        let certain = unsure_from(&self.held, stop_strings);
        Ok((self.held.drain(..certain).collect(), stop))
    }
}
