//! The pages of the windowed layers, of which there are fewer.
//!
//! Sequences know only the pages of the other layers. Each of those has a window page while some
//! sequence *claims* one, which it does for the pages in its window. An unclaimed window page stays
//! until it is needed elsewhere, so that a later prompt may still go on from there.

use std::collections::BTreeMap;
use std::sync::Arc;

use rollcage_kernels::PAGE_TOKENS;

use crate::capacity::WindowCapacity;

/// In place of a window page. It is past any cache, so that reading it cannot go unnoticed.
const NONE: usize = u32::MAX as usize / PAGE_TOKENS;

#[derive(Clone, Copy, Default)]
struct Claims {
    count: usize,
    idle_since: u64,
}

pub(crate) struct Windows {
    /// A token sees this many of the latest tokens, itself included.
    pub(crate) tokens: usize,
    /// The window page of each page. A step holds it too, but only until the next is planned.
    pub(crate) of_page: Arc<Vec<usize>>,
    claims: Vec<Claims>,
    /// Window pages. The most recently used come last.
    pub(crate) free: Vec<usize>,
    /// Pages with a window page and no claim, by when they lost their last.
    idle: BTreeMap<u64, usize>,
    clock: u64,
}

impl Windows {
    pub(crate) fn new(pages: usize, capacity: WindowCapacity) -> Self {
        Self {
            tokens: capacity.tokens,
            of_page: Arc::new(vec![NONE; pages]),
            claims: vec![Claims::default(); pages],
            free: (0..capacity.pages).rev().collect(),
            idle: BTreeMap::new(),
            clock: 0,
        }
    }

    /// The most shared pages that a prompt may have in its window. They may be partly used.
    pub(crate) fn most_shared(tokens: usize) -> usize {
        2 * tokens.div_ceil(PAGE_TOKENS) + 2
    }

    /// With these any job can finish alone: its prompt and one reply each hold a window, with all
    /// that a pass adds to it.
    pub(crate) fn least_pages(tokens: usize, batch_tokens: usize) -> usize {
        Self::most_shared(tokens) + 2 * ((tokens + batch_tokens).div_ceil(PAGE_TOKENS) + 1)
    }

    pub(crate) fn available(&self) -> usize {
        self.free.len() + self.idle.len()
    }

    pub(crate) fn has(&self, page: usize) -> bool {
        self.of_page[page] != NONE
    }

    /// A page that has no window page gets one, which must be [available](Self::available).
    pub(crate) fn claim(&mut self, page: usize) {
        if !self.has(page) {
            if self.free.is_empty() {
                let oldest = self.idle.values().next().expect("a window page is available");
                self.detach(*oldest);
            }
            Arc::make_mut(&mut self.of_page)[page] = self.free.pop().expect("one was just freed");
        } else if self.claims[page].count == 0 {
            self.idle.remove(&self.claims[page].idle_since);
        }
        self.claims[page].count += 1;
    }

    pub(crate) fn release(&mut self, page: usize) {
        let claims = &mut self.claims[page];
        claims.count -= 1;
        if claims.count == 0 {
            self.clock += 1;
            claims.idle_since = self.clock;
            self.idle.insert(self.clock, page);
        }
    }

    /// Frees the window page, if there is one, of a page that nobody claims.
    pub(crate) fn detach(&mut self, page: usize) {
        if self.has(page) {
            self.idle.remove(&self.claims[page].idle_since);
            self.free.push(std::mem::replace(&mut Arc::make_mut(&mut self.of_page)[page], NONE));
        }
    }
}
