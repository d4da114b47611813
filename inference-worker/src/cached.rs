//! One sequence's place in the KV cache: first what it shares with others, then pages of its own.

use rollcage_kernels::{Extent, PAGE_TOKENS};

use crate::pages::{Pages, Piece, Prefix};

/// A match with fewer of a page's tokens than this, but not all, is chance and does not repay the page.
const LEAST_LAST_PIECE: usize = 8;
/// Shared pages may be partly used. A prompt holds at most twice the pages that it would fill
/// alone, and this many more.
const PARTIAL_PAGES: usize = 8;

#[derive(Default)]
pub(crate) struct Cached {
    shared: Vec<Piece>,
    /// The tokens in `shared`.
    shared_len: usize,
    own: Vec<usize>,
    /// The tokens that are computed, or will be in the planned step.
    pub(crate) len: usize,
    /// The number of own pages that have been published.
    published: usize,
    /// Of the first page that has not. It is large, so a sequence that waits has none.
    prefix: Option<Box<Prefix>>,
}

impl Cached {
    pub(crate) fn extents(&self) -> impl Iterator<Item = Extent> {
        let starts = (self.shared_len..self.len).step_by(PAGE_TOKENS);
        let own = starts
            .zip(&self.own)
            .map(|(start, &page)| Piece { page, len: PAGE_TOKENS.min(self.len - start) });
        let pieces = self.shared.iter().copied().chain(own);
        pieces.map(|Piece { page, len }| Extent { slot: page * PAGE_TOKENS, len })
    }

    /// The pages that it still needs, to hold this many tokens.
    pub(crate) fn missing_pages(&self, tokens: usize) -> usize {
        (tokens - self.shared_len).div_ceil(PAGE_TOKENS) - self.own.len()
    }

    pub(crate) fn take_pages(&mut self, pages: &mut Pages, count: usize) {
        self.own.extend((0..count).filter_map(|_| pages.take()));
    }

    /// Shares as much of `prompt` as the cache holds, unless it has begun to compute it. The last
    /// token is always computed, since its output is wanted. It ends with at most `spare_pages` more
    /// than it would fill alone.
    pub(crate) fn share(
        &mut self,
        pages: &mut Pages,
        weights_digest: &str,
        prompt: &[u32],
        spare_pages: usize,
    ) {
        if !self.own.is_empty() {
            return;
        }
        let alone = prompt.len().div_ceil(PAGE_TOKENS);
        let most_pages = alone + spare_pages.min(alone + PARTIAL_PAGES);
        let prefix = self.prefix.get_or_insert_with(|| Prefix::empty(weights_digest).into());

        let mut found: Vec<Piece> = Vec::new();
        let mut ahead = prefix.clone();
        let mut end = self.len;
        while let Some(piece) = pages.find(&ahead, &prompt[end..prompt.len() - 1]) {
            let rest = (prompt.len() - end - piece.len).div_ceil(PAGE_TOKENS);
            if self.shared.len() + found.len() + 1 + rest > most_pages {
                break;
            }
            ahead.extend(&prompt[end..end + piece.len]);
            end += piece.len;
            found.push(piece);
        }
        let is_chance = |last: &mut Piece| last.len < LEAST_LAST_PIECE.min(pages.len_of(last.page));
        if let Some(dropped) = found.pop_if(is_chance) {
            end -= dropped.len;
        }

        found.iter().for_each(|piece| pages.share(piece.page));
        prefix.extend(&prompt[self.len..end]);
        self.shared.extend(found);
        self.shared_len = end;
        self.len = end;
    }

    /// Lets others share the pages that hold all that they ever will of `tokens`.
    pub(crate) fn publish(&mut self, pages: &mut Pages, tokens: &[u32]) {
        let Some(prefix) = &mut self.prefix else { return };
        let start = self.shared_len + self.published * PAGE_TOKENS;
        for start in (start..tokens.len()).step_by(PAGE_TOKENS) {
            let end = tokens.len().min(start + PAGE_TOKENS);
            if end > self.len {
                break;
            }
            pages.publish(self.own[self.published], prefix, &tokens[start..end]);
            prefix.extend(&tokens[start..end]);
            self.published += 1;
        }
    }

    /// The same for a finished `reply` to a `prompt` that is cached and published.
    pub(crate) fn publish_after(&mut self, prompt: &Self, pages: &mut Pages, reply: &[u32]) {
        self.prefix = prompt.prefix.clone();
        self.publish(pages, &reply[..self.len]);
    }

    /// The end first, since it is of no use without the start.
    pub(crate) fn release(&mut self, pages: &mut Pages) {
        let Self { shared, own, .. } = std::mem::take(self);
        let held = shared.into_iter().map(|piece| piece.page).chain(own);
        held.rev().for_each(|page| pages.release(page));
    }
}
