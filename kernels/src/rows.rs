//! The rows of one pass through a model, as the host describes them.

use std::sync::Arc;

use crate::{Carry, Heads, Layout, Routing};

#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub tokens: &'a [u32],
    pub layout: &'a Arc<Layout>,
    /// The rows that go on to the head. They may repeat.
    pub outputs: &'a [usize],
    /// Of the layers that see all keys.
    pub heads: Heads,
    /// In a windowed layer, a query sees this many of the latest keys, its own included.
    pub window: Option<usize>,
    pub window_heads: Heads,
    /// If the caches of windowed layers have pages of their own: the one that stands for each of
    /// the layout's. Only those that a row sees need to be right.
    pub window_pages: Option<&'a [usize]>,
    /// If the model has experts.
    pub routing: Option<Routing>,
    /// In a packed batch, the experts that the rows have to take. Empty leaves it to the routers.
    pub routes: &'a [u16],
    /// If the model has recurrent layers: how many tokens their convolution takes.
    pub convolution: Option<usize>,
    /// In a paged batch of such a model, one for each run.
    pub carries: &'a [Carry],
}

impl<'a> Rows<'a> {
    /// For a model whose layers all attend to every key.
    pub fn new(
        tokens: &'a [u32],
        layout: &'a Arc<Layout>,
        outputs: &'a [usize],
        heads: Heads,
    ) -> Self {
        Self {
            tokens,
            layout,
            outputs,
            heads,
            window: None,
            window_heads: heads,
            window_pages: None,
            routing: None,
            routes: &[],
            convolution: None,
            carries: &[],
        }
    }

    /// The layout of the windowed layers, if there are any.
    pub(crate) fn windowed(&self) -> Option<Layout> {
        let mut layout = self.layout.windowed(self.window?);
        if let Some(pages) = self.window_pages {
            layout.move_to(pages);
        }
        Some(layout)
    }

    /// Whether the outputs are just the rows, in their order.
    pub(crate) fn are_all_outputs(&self) -> bool {
        self.outputs.iter().copied().eq(0..self.tokens.len())
    }
}
