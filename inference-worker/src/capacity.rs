//! How the memory of the KV cache is divided among the kinds of layer.

use rollcage_kernels::{PAGE_TOKENS, Routing};
use rollcage_model::{Architecture, Kept};

use crate::states::LEAST_STATES;
use crate::windows::Windows;

/// A windowed layer gets one page for this many of another layer's. So the cache holds the most
/// when sequences are this many windows long, or longer.
const WINDOW_SHARE: usize = 4;

/// The room in one layer's cache, for each kind of layer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Capacity {
    pub(crate) pages: usize,
    /// `None` if windowed layers have just the pages that the others have.
    pub(crate) window: Option<WindowCapacity>,
    /// If the model has recurrent layers.
    pub(crate) states: Option<usize>,
    /// If it has experts, the host keeps each cached token's route.
    pub(crate) routing: Option<Routing>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WindowCapacity {
    pub(crate) tokens: usize,
    pub(crate) pages: usize,
}

/// The cache is at least this many times as large as its largest layer's.
pub fn least_cache_layers(model: &Architecture) -> usize {
    let widest = model.kv_numbers_in_layer(Kept::All).max(model.kv_numbers_in_layer(Kept::Window));
    ((model.kv_numbers(Kept::All) + model.kv_numbers(Kept::Window) / WINDOW_SHARE) / widest).max(1)
}

/// The size of a cache that holds this many `tokens`, where a number takes `number_bytes`.
pub fn cache_bytes(model: &Architecture, tokens: usize, number_bytes: usize) -> usize {
    let of_pages = tokens * model.kv_numbers_per_token() * number_bytes;
    match model.state_bytes() {
        0 => of_pages,
        state => of_pages + of_pages.max(LEAST_STATES * state),
    }
}

impl Capacity {
    /// For a cache of this many `bytes`, which passes of `batch_tokens` write. The states of
    /// recurrent layers get half.
    pub(crate) fn new(
        model: &Architecture,
        bytes: usize,
        number_bytes: usize,
        batch_tokens: usize,
    ) -> Self {
        let states = (bytes / 2).checked_div(model.state_bytes()).map(|it| it.max(LEAST_STATES));
        let left = bytes.saturating_sub(states.unwrap_or(0) * model.state_bytes());
        let numbers = left / (number_bytes * PAGE_TOKENS);
        let pages = numbers / model.kv_numbers_per_token();
        let alike = Self { pages, window: None, states, routing: model.routing };

        let shares = WINDOW_SHARE * model.kv_numbers(Kept::All) + model.kv_numbers(Kept::Window);
        let pages = numbers / shares;
        match model.window.filter(|_| states.is_none()) {
            Some(tokens) if pages >= Windows::least_pages(tokens, batch_tokens) => {
                let window = Some(WindowCapacity { tokens, pages });
                Self { pages: WINDOW_SHARE * pages, window, ..alike }
            }
            _ => alike,
        }
    }

    /// The pages, or the states, of a layer that keeps such.
    pub(crate) fn room(self, kept: Kept) -> usize {
        match (kept, self.window) {
            (Kept::Window, Some(window)) => window.pages,
            (Kept::State, _) => self.states.unwrap_or(0),
            _ => self.pages,
        }
    }
}
