//! The pages of the KV cache. A full page of a prompt is known by the weights and all the tokens up
//! to its end, so that any later prompt with the same start reads it and does not compute it.

use std::collections::{BTreeMap, HashMap};

use rollcage_kernels::PAGE_TOKENS;

/// At most this part of the cache is kept for prompts that may come.
const IDLE_SHARE: usize = 8;

pub(crate) type Key = blake3::Hash;

/// The key of each full page of `prompt`.
pub(crate) fn keys(weights_digest: &str, prompt: &[u32]) -> Vec<Key> {
    let mut hasher = blake3::Hasher::new_derive_key(weights_digest);
    let key = |page: &[u32]| {
        hasher.update(&Vec::from_iter(page.iter().flat_map(|token| token.to_le_bytes()))).finalize()
    };
    prompt.chunks_exact(PAGE_TOKENS).map(key).collect()
}

#[derive(Clone, Default)]
struct Page {
    readers: usize,
    key: Option<Key>,
    idle_since: u64,
}

pub(crate) struct Pages {
    all: Vec<Page>,
    /// The most recently used come last, so that an unneeded part of the cache is never touched.
    free: Vec<usize>,
    /// Pages with a key and no reader, by when they lost their last.
    idle: BTreeMap<u64, usize>,
    by_key: HashMap<Key, usize>,
    clock: u64,
}

impl Pages {
    pub(crate) fn new(count: usize) -> Self {
        let (all, free) = (vec![Page::default(); count], (0..count).rev().collect());
        Self { all, free, idle: BTreeMap::new(), by_key: HashMap::new(), clock: 0 }
    }

    pub(crate) fn available(&self) -> usize {
        self.free.len() + self.idle.len()
    }

    /// A page to write.
    pub(crate) fn take(&mut self) -> Option<usize> {
        let page = self.free.pop().or_else(|| self.forget_oldest())?;
        self.all[page].readers = 1;
        Some(page)
    }

    /// A page that is written already.
    pub(crate) fn share(&mut self, key: &Key) -> Option<usize> {
        let page = *self.by_key.get(key)?;
        if self.all[page].readers == 0 {
            self.idle.remove(&self.all[page].idle_since);
        }
        self.all[page].readers += 1;
        Some(page)
    }

    /// Lets others share a page that is full.
    pub(crate) fn publish(&mut self, page: usize, key: Key) {
        if *self.by_key.entry(key).or_insert(page) == page {
            self.all[page].key = Some(key);
        }
    }

    pub(crate) fn release(&mut self, page: usize) {
        let Page { readers, key, idle_since } = &mut self.all[page];
        *readers -= 1;
        match (readers, key) {
            (0, None) => self.free.push(page),
            (0, Some(_)) => {
                self.clock += 1;
                *idle_since = self.clock;
                self.idle.insert(self.clock, page);
            }
            _ => {}
        }
        if self.idle.len() > self.all.len() / IDLE_SHARE {
            let oldest = self.forget_oldest();
            self.free.extend(oldest);
        }
    }

    fn forget_oldest(&mut self) -> Option<usize> {
        let (_, page) = self.idle.pop_first()?;
        self.by_key.remove(&self.all[page].key.take()?)
    }
}
