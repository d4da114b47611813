//! The pages of the KV cache. A written page is known by the weights and all the tokens before it,
//! so that any later prompt with the same start reads it, or the first part of it, and does not
//! compute it. It makes no difference whether a prompt or a reply wrote it.

use std::collections::{BTreeMap, HashMap, VecDeque};

use rollcage_model::Kept;

use crate::capacity::Capacity;
use crate::states::States;
use crate::windows::Windows;

/// At most this part of the cache is kept for prompts that may come.
const IDLE_SHARE: usize = 8;

/// Idle pages are kept for this many versions of the weights: those that were asked for last.
const KEPT_VERSIONS: usize = 2;

/// The digest of a [`Prefix`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    weights: blake3::Hash,
    tokens: blake3::Hash,
}

/// All that the keys and values of the next token depend on, besides that token.
#[derive(Clone)]
pub(crate) struct Prefix {
    weights: blake3::Hash,
    tokens: blake3::Hasher,
    len: usize,
}

impl Prefix {
    pub(crate) fn empty(weights_digest: &str) -> Self {
        let weights = blake3::hash(weights_digest.as_bytes());
        Self { weights, tokens: blake3::Hasher::new(), len: 0 }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn extend(&mut self, tokens: &[u32]) {
        self.tokens.update(&Vec::from_iter(tokens.iter().flat_map(|token| token.to_le_bytes())));
        self.len += tokens.len();
    }

    pub(crate) fn key(&self) -> Key {
        Key { weights: self.weights, tokens: self.tokens.finalize() }
    }
}

/// The first `len` slots of a page.
#[derive(Clone, Copy)]
pub(crate) struct Piece {
    pub(crate) page: usize,
    pub(crate) len: usize,
}

#[derive(Clone, Default)]
struct Page {
    readers: usize,
    /// What comes before its tokens. `None` unless it is published.
    key: Option<Key>,
    tokens: Vec<u32>,
    idle_since: u64,
}

/// What a sequence has to get before it can go on.
#[derive(Clone, Copy)]
pub(crate) struct Need {
    pub(crate) pages: usize,
    pub(crate) window_pages: usize,
    pub(crate) states: usize,
}

pub(crate) struct Pages {
    /// If windowed layers have pages of their own.
    pub(crate) windows: Option<Windows>,
    /// If the model has recurrent layers.
    pub(crate) states: Option<States>,
    all: Vec<Page>,
    /// The most recently used come last, so that an unneeded part of the cache is never touched.
    free: Vec<usize>,
    /// Pages with a key and no reader, by when they lost their last.
    idle: BTreeMap<u64, usize>,
    by_key: HashMap<Key, Vec<usize>>,
    clock: u64,
    /// Newest first.
    versions: VecDeque<blake3::Hash>,
}

impl Pages {
    pub(crate) fn new(Capacity { pages: count, window, states, .. }: Capacity) -> Self {
        Self {
            windows: window.map(|window| Windows::new(count, window)),
            states: states.map(States::new),
            all: vec![Page::default(); count],
            free: (0..count).rev().collect(),
            idle: BTreeMap::new(),
            by_key: HashMap::new(),
            clock: 0,
            versions: VecDeque::new(),
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.all.len()
    }

    /// Notes that a request asks for these weights.
    pub(crate) fn expect(&mut self, weights_digest: &str) {
        let weights = Prefix::empty(weights_digest).weights;
        self.versions.retain(|&other| other != weights);
        self.versions.push_front(weights);
        if self.versions.len() > KEPT_VERSIONS {
            self.versions.pop_back();
            self.forget_old_versions();
        }
    }

    /// Those of such a layer that hold nothing of use.
    pub(crate) fn free(&self, kept: Kept) -> &[usize] {
        match (kept, &self.windows) {
            (Kept::Window, Some(windows)) => &windows.free,
            _ => &self.free,
        }
    }

    pub(crate) fn can_meet(&self, need: Need) -> bool {
        let has_window_pages = |windows: &Windows| windows.available() >= need.window_pages;
        let has_states = |states: &States| states.available() >= need.states;
        self.available() >= need.pages
            && self.windows.as_ref().is_none_or(has_window_pages)
            && self.states.as_ref().is_none_or(has_states)
    }

    /// Whether the windowed layers too still hold what a written page does.
    pub(crate) fn is_whole(&self, page: usize) -> bool {
        self.windows.as_ref().is_none_or(|windows| windows.has(page))
    }

    pub(crate) fn available(&self) -> usize {
        self.free.len() + self.idle.len()
    }

    /// A page to write.
    pub(crate) fn take(&mut self) -> Option<usize> {
        if self.free.is_empty() {
            self.forget_oldest();
        }
        let page = self.free.pop()?;
        self.all[page].readers = 1;
        Some(page)
    }

    /// The longest start of `tokens` that a published page holds after `prefix`.
    pub(crate) fn find(&self, prefix: &Prefix, tokens: &[u32]) -> Option<Piece> {
        let matching = |&page: &usize| {
            let pairs = self.all[page].tokens.iter().zip(tokens);
            Piece { page, len: pairs.take_while(|(held, wanted)| held == wanted).count() }
        };
        let pieces = self.by_key.get(&prefix.key())?.iter().map(matching);
        pieces
            .max_by_key(|piece| (piece.len, self.is_whole(piece.page)))
            .filter(|piece| piece.len > 0)
    }

    /// The tokens in a published page.
    pub(crate) fn len_of(&self, page: usize) -> usize {
        self.all[page].tokens.len()
    }

    /// Adds a reader to a published page.
    pub(crate) fn share(&mut self, page: usize) {
        if self.all[page].readers == 0 {
            self.idle.remove(&self.all[page].idle_since);
        }
        self.all[page].readers += 1;
    }

    /// Lets others share a page that will not be written again, unless another holds all it does.
    pub(crate) fn publish(&mut self, page: usize, prefix: &Prefix, tokens: &[u32]) {
        let is_as_good = |known: Piece| known.len == tokens.len() && self.is_whole(known.page);
        if self.find(prefix, tokens).is_some_and(is_as_good) {
            return;
        }
        let key = prefix.key();
        self.by_key.entry(key).or_default().push(page);
        self.all[page].key = Some(key);
        self.all[page].tokens = tokens.to_vec();
    }

    pub(crate) fn release(&mut self, page: usize) {
        let Page { readers, key, idle_since, .. } = &mut self.all[page];
        *readers -= 1;
        match (readers, key) {
            (0, None) => self.make_free(page),
            (0, Some(_)) => {
                self.clock += 1;
                *idle_since = self.clock;
                self.idle.insert(self.clock, page);
            }
            _ => {}
        }
        if self.idle.len() > self.all.len() / IDLE_SHARE {
            self.forget_oldest();
        }
    }

    fn make_free(&mut self, page: usize) {
        self.free.push(page);
        if let Some(windows) = &mut self.windows {
            windows.detach(page);
        }
    }

    fn forget_old_versions(&mut self) {
        let is_old = |key: Key| !self.versions.contains(&key.weights);
        let idle = self.idle.values().copied();
        let old = Vec::from_iter(idle.filter(|&page| self.all[page].key.is_some_and(is_old)));
        if let Some(states) = &mut self.states {
            states.forget_idle(is_old);
        }
        for page in old {
            self.forget(page);
        }
    }

    fn forget_oldest(&mut self) {
        if let Some(&page) = self.idle.values().next() {
            self.forget(page);
        }
    }

    /// Frees an idle page.
    fn forget(&mut self, page: usize) {
        self.idle.remove(&self.all[page].idle_since);
        let key = self.all[page].key.take().expect("an idle page is published");
        let siblings = self.by_key.entry(key).or_default();
        siblings.retain(|&other| other != page);
        if siblings.is_empty() {
            self.by_key.remove(&key);
        }
        self.make_free(page);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_touches_no_more_pages_than_a_short_one() {
        let mut pages = Pages::new(Capacity { pages: 1000, ..Default::default() });
        let start = |version: usize| Prefix::empty(&version.to_string());
        for version in 0..50 {
            pages.expect(&version.to_string());
            let page = pages.take().unwrap();
            assert!(page < KEPT_VERSIONS, "page {page} at version {version}");
            pages.publish(page, &start(version), &[7]);
            pages.release(page);
        }
        let kept = (0..50).filter(|&version| pages.find(&start(version), &[7]).is_some());
        assert_eq!(Vec::from_iter(kept), [48, 49]);
    }
}
