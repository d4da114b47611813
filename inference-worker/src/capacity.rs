//! How the memory of the KV cache is divided among the kinds of layer.

use rollcage_kernels::PAGE_TOKENS;
use rollcage_model::{Architecture, Kept};

use crate::windows::Windows;

/// A windowed layer gets one page for this many of another layer's. So the cache holds the most
/// when sequences are this many windows long, or longer.
const WINDOW_SHARE: usize = 4;

/// The pages in one layer's cache, for each kind of layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Capacity {
    pub(crate) pages: usize,
    /// `None` if windowed layers have just the pages that the others have.
    pub(crate) window: Option<WindowCapacity>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WindowCapacity {
    pub(crate) tokens: usize,
    pub(crate) pages: usize,
}

/// The cache is at least this many times as large as its largest layer's.
pub fn least_cache_layers(model: &Architecture) -> usize {
    let windowed = model.layers_that_keep(Kept::Window);
    (model.layers_that_keep(Kept::All) + windowed / WINDOW_SHARE).max(1)
}

impl Capacity {
    /// For a cache of this many `numbers`, which passes of `batch_tokens` write.
    pub(crate) fn new(model: &Architecture, numbers: usize, batch_tokens: usize) -> Self {
        let layers = model.layers.len();
        let alike = numbers / (model.kv_numbers_per_token() * PAGE_TOKENS);
        let shares =
            WINDOW_SHARE * model.layers_that_keep(Kept::All) + model.layers_that_keep(Kept::Window);
        let pages = alike * layers / shares;
        match model.window {
            Some(tokens) if pages >= Windows::least_pages(tokens, batch_tokens) => {
                Self { pages: WINDOW_SHARE * pages, window: Some(WindowCapacity { tokens, pages }) }
            }
            _ => Self { pages: alike, window: None },
        }
    }

    pub(crate) fn pages_of(self, kept: Kept) -> usize {
        match (kept, self.window) {
            (Kept::Window, Some(window)) => window.pages,
            _ => self.pages,
        }
    }
}
