//! The pages of the KV cache. A full page of a prompt is known by the weights and all the tokens up
//! to its end, so that any later prompt with the same start reads it and does not compute it.

use std::collections::{BTreeMap, HashMap, VecDeque};

use rollcage_kernels::PAGE_TOKENS;

/// At most this part of the cache is kept for prompts that may come.
const IDLE_SHARE: usize = 8;

/// Idle pages are kept for this many versions of the weights: those that were asked for last.
const KEPT_VERSIONS: usize = 2;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    weights: blake3::Hash,
    tokens: blake3::Hash,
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
    /// Newest first.
    versions: VecDeque<blake3::Hash>,
}

impl Pages {
    pub(crate) fn new(count: usize) -> Self {
        let (all, free) = (vec![Page::default(); count], (0..count).rev().collect());
        let (idle, by_key, versions) = Default::default();
        Self { all, free, idle, by_key, clock: 0, versions }
    }

    /// The key of each full page of a new job's prompt.
    pub(crate) fn keys(&mut self, weights_digest: &str, prompt: &[u32]) -> Vec<Key> {
        let weights = blake3::hash(weights_digest.as_bytes());
        self.versions.retain(|&other| other != weights);
        self.versions.push_front(weights);
        if self.versions.len() > KEPT_VERSIONS {
            self.versions.pop_back();
            self.forget_old_versions();
        }
        let mut hasher = blake3::Hasher::new();
        let key = |page: &[u32]| {
            hasher.update(&Vec::from_iter(page.iter().flat_map(|token| token.to_le_bytes())));
            Key { weights, tokens: hasher.finalize() }
        };
        prompt.chunks_exact(PAGE_TOKENS).map(key).collect()
    }

    /// Those that hold nothing of use.
    pub(crate) fn free(&self) -> &[usize] {
        &self.free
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

    fn forget_old_versions(&mut self) {
        let Self { all, free, idle, by_key, versions, .. } = self;
        idle.retain(|_, &mut page| {
            let old = all[page].key.take_if(|key| !versions.contains(&key.weights));
            free.extend(old.and_then(|key| by_key.remove(&key)));
            old.is_none()
        });
    }

    fn forget_oldest(&mut self) -> Option<usize> {
        let (_, page) = self.idle.pop_first()?;
        self.by_key.remove(&self.all[page].key.take()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_touches_no_more_pages_than_a_short_one() {
        let (mut pages, prompt) = (Pages::new(1000), [7; PAGE_TOKENS]);
        let mut seen = Vec::new();
        for version in 0..50 {
            let key = pages.keys(&version.to_string(), &prompt)[0];
            let page = pages.take().unwrap();
            assert!(page < KEPT_VERSIONS, "page {page} at version {version}");
            pages.publish(page, key);
            pages.release(page);
            seen.push(key);
        }
        let kept = Vec::from_iter((0..50).filter(|&version| pages.share(&seen[version]).is_some()));
        assert_eq!(kept, [48, 49]);
    }
}
