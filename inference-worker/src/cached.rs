//! One sequence's place in the KV cache: first what it shares with others, then pages of its own.

mod carried;

use std::collections::VecDeque;

use rollcage_kernels::{Extent, PAGE_TOKENS};

use crate::pages::{Need, Pages, Piece, Prefix};
use crate::windows::Windows;

/// A match with fewer of a page's tokens than this, but not all, is chance and does not repay the page.
const LEAST_LAST_PIECE: usize = 8;
/// Shared pages may be partly used. A prompt holds at most twice the pages that it would fill
/// alone, and this many more.
const PARTIAL_PAGES: usize = 8;

/// A claim on the window page of one of a sequence's pages.
struct Claim {
    page: usize,
    /// The tokens of the sequence up to the end of that page.
    end: usize,
}

/// The claims that a sequence of these pieces needs for its next token, from the last back.
fn last_window(pieces: &[Piece], window: usize) -> impl Iterator<Item = Claim> {
    let len: usize = pieces.iter().map(|piece| piece.len).sum();
    let claims = pieces.iter().rev().scan(len, |end, piece| {
        let claim = Claim { page: piece.page, end: *end };
        *end -= piece.len;
        Some(claim)
    });
    claims.take_while(move |claim| claim.end + window > len + 1)
}

/// Whether the windowed layers still hold all that they need to go on after these pieces.
fn can_go_on(pieces: &[Piece], windows: &Windows) -> bool {
    let most = Windows::most_shared(windows.tokens);
    let mut claims = last_window(pieces, windows.tokens).enumerate();
    claims.all(|(index, claim)| index < most && windows.has(claim.page))
}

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
    /// In the order of their pages.
    claims: VecDeque<Claim>,
    /// The slot of its recurrent state after `len` tokens. A reply with none starts from its prompt's.
    state: Option<usize>,
    /// Up to here a prompt is like an earlier one, which left no state to go on from.
    parting: Option<usize>,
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

    /// Own pages that hold, or will hold, the first `tokens` tokens.
    fn own_pages(&self, tokens: usize) -> usize {
        (tokens - self.shared_len).div_ceil(PAGE_TOKENS)
    }

    /// What it lacks to compute its tokens up to `next_len` now, and to hold `tokens` in the end.
    pub(crate) fn need(&self, pages: &Pages, next_len: usize, tokens: usize) -> Need {
        Need {
            states: usize::from(next_len > self.len && self.lacks_private_state(pages)),
            pages: self.own_pages(tokens) - self.own.len(),
            window_pages: self.own_pages(next_len) - self.own_pages(self.len),
        }
    }

    /// Takes a [`Self::need`] that the cache can meet, and counts the tokens as computed.
    pub(crate) fn grow(&mut self, pages: &mut Pages, next_len: usize, tokens: usize) {
        let missing = self.need(pages, next_len, tokens).pages;
        self.own.extend((0..missing).filter_map(|_| pages.take()));
        if let Some(windows) = &mut pages.windows {
            for index in self.own_pages(self.len)..self.own_pages(next_len) {
                let page = self.own[index];
                windows.claim(page);
                self.claims
                    .push_back(Claim { page, end: self.shared_len + (index + 1) * PAGE_TOKENS });
            }
        }
        self.len = next_len;
    }

    /// Gives up the window pages that no later token sees. The step that is being planned must not
    /// have any of its tokens yet, since those still see them.
    pub(crate) fn slide_window(&mut self, pages: &mut Pages) {
        let Some(windows) = &mut pages.windows else { return };
        let behind =
            self.claims.partition_point(|claim| claim.end + windows.tokens <= self.len + 1);
        self.claims.drain(..behind).for_each(|claim| windows.release(claim.page));
    }

    fn release_claims(&mut self, pages: &mut Pages) {
        if let Some(windows) = &mut pages.windows {
            self.claims.drain(..).for_each(|claim| windows.release(claim.page));
        }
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
        let mut prefix = prefix.clone();
        if pages.states.is_some() {
            self.back_to_a_state(pages, &prefix, prompt, &mut found, most_pages);
        } else {
            found.pop_if(|last| last.len < LEAST_LAST_PIECE.min(pages.len_of(last.page)));
        }
        let before = self.shared.len();
        self.shared.extend(found);
        if let Some(windows) = &pages.windows {
            while self.shared.len() > before && !can_go_on(&self.shared, windows) {
                self.shared.pop();
            }
        }

        let end = self.shared.iter().map(|piece| piece.len).sum();
        self.shared[before..].iter().for_each(|piece| pages.share(piece.page));
        prefix.extend(&prompt[self.len..end]);
        self.prefix = Some(prefix);
        self.release_claims(pages);
        if let Some(windows) = &mut pages.windows {
            for claim in last_window(&self.shared, windows.tokens) {
                windows.claim(claim.page);
                self.claims.push_front(claim);
            }
        }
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
        if let (Some(states), Some(slot), Some(prefix)) =
            (&mut pages.states, self.state, &self.prefix)
        {
            states.name(slot, prefix);
        }
    }

    /// The end first, since it is of no use without the start.
    pub(crate) fn release(&mut self, pages: &mut Pages) {
        self.release_claims(pages);
        if let (Some(states), Some(slot)) = (&mut pages.states, self.state) {
            states.release(slot);
        }
        let Self { shared, own, .. } = std::mem::take(self);
        let held = shared.into_iter().map(|piece| piece.page).chain(own);
        held.rev().for_each(|page| pages.release(page));
    }
}
