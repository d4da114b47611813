//! One layer's paged keys and values.

use super::attention::Memory;
use super::buffer::View;
use crate::{Extent, Heads, PAGE_TOKENS};

/// The operating system backs a page with memory only once it is used.
pub struct KvCache {
    /// `[page][head][head_dim][slot]`
    keys: Vec<f32>,
    /// `[page][head][slot][head_dim]`
    values: Vec<f32>,
    pub(super) heads: Heads,
}

impl KvCache {
    pub(super) fn new(heads: Heads, pages: usize) -> Self {
        let len = pages * heads.key_value * heads.dim * PAGE_TOKENS;
        Self { keys: vec![0.0; len], values: vec![0.0; len], heads }
    }

    pub(super) fn append(&mut self, keys: &[f32], values: &[f32], slots: &[usize]) {
        let Heads { key_value, dim, .. } = self.heads;
        for (index, (key, value)) in
            keys.chunks_exact(dim).zip(values.chunks_exact(dim)).enumerate()
        {
            let slot = slots[index / key_value];
            let (page, within) = (self.page(index % key_value, slot), slot % PAGE_TOKENS);
            for (row, &element) in self.keys[page.clone()].chunks_exact_mut(PAGE_TOKENS).zip(key) {
                row[within] = element;
            }
            self.values[page][within * dim..][..dim].copy_from_slice(value);
        }
    }

    fn page(&self, head: usize, slot: usize) -> std::ops::Range<usize> {
        let len = self.heads.dim * PAGE_TOKENS;
        let start = (slot / PAGE_TOKENS * self.heads.key_value + head) * len;
        start..start + len
    }
}

impl Memory for KvCache {
    fn keys_transposed(&self, head: usize, Extent { slot, len }: Extent) -> View<'_> {
        let within = slot % PAGE_TOKENS;
        View::new(&self.keys[self.page(head, slot)], PAGE_TOKENS).cols(within..within + len)
    }

    fn values(&self, head: usize, Extent { slot, len }: Extent) -> View<'_> {
        let within = slot % PAGE_TOKENS;
        View::new(&self.values[self.page(head, slot)], self.heads.dim).rows(within..within + len)
    }
}
