//! One layer's paged keys and values.

use super::attention::Memory;
use super::buffer::View;
use super::gemm::Operand;
use super::is_bf16;
use super::sheet::Sheet;
use crate::{Extent, Heads, PAGE_TOKENS};

/// One head's part of a page.
struct Block {
    /// `[head_dim][slot]`
    keys: Sheet,
    /// `[slot][head_dim]`
    values: Sheet,
}

/// A page takes memory only once it is written, so an idle budget takes none.
pub struct KvCache {
    /// `[page][head]`
    pages: Vec<Vec<Block>>,
    capacity: usize,
    heads: Heads,
}

impl KvCache {
    pub(super) fn new(heads: Heads, pages: usize) -> Self {
        Self { pages: Vec::new(), capacity: pages, heads }
    }

    pub(super) fn append(&mut self, keys: View, values: View, slots: &[usize]) {
        let Heads { key_value, dim, .. } = self.heads;
        let used = slots.iter().max().map_or(0, |slot| slot / PAGE_TOKENS + 1);
        assert!(used <= self.capacity, "a slot is outside the cache");
        self.pages.resize_with(used.max(self.pages.len()), Vec::new);
        for (row, slot) in slots.iter().enumerate() {
            let parts = keys.row(row).chunks_exact(dim).zip(values.row(row).chunks_exact(dim));
            let page = &mut self.pages[slot / PAGE_TOKENS];
            page.resize_with(key_value, || Block {
                keys: Sheet::zeros([dim, PAGE_TOKENS], is_bf16()),
                values: Sheet::zeros([PAGE_TOKENS, dim], is_bf16()),
            });
            for (block, (key, value)) in page.iter_mut().zip(parts) {
                block.keys.set_column(slot % PAGE_TOKENS, key);
                block.values.set_row(slot % PAGE_TOKENS, value);
            }
        }
    }

    pub(super) fn discard(&mut self, pages: &[usize]) {
        for &page in pages {
            self.pages.get_mut(page).map(std::mem::take);
        }
    }

    fn page(&self, head: usize, slot: usize) -> &Block {
        assert_eq!(slot % PAGE_TOKENS, 0, "an extent starts where its page does");
        &self.pages[slot / PAGE_TOKENS][head]
    }
}

impl Memory for KvCache {
    fn keys_transposed(&self, head: usize, Extent { slot, len }: Extent) -> impl Operand {
        self.page(head, slot).keys.corner([self.heads.dim, len])
    }

    fn values(&self, head: usize, Extent { slot, len }: Extent) -> impl Operand {
        self.page(head, slot).values.corner([len, self.heads.dim])
    }
}
