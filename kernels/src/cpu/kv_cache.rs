//! One layer's paged keys and values.

use super::attention::Memory;
use super::buffer::View;
use crate::{Extent, Heads, PAGE_TOKENS};

/// One head's part of a page.
struct Block {
    /// `[head_dim][slot]`
    keys: Vec<f32>,
    /// `[slot][head_dim]`
    values: Vec<f32>,
}

/// Grows up to the highest page that has been used, so an idle budget takes no memory.
pub struct KvCache {
    /// `[page][head]`
    blocks: Vec<Block>,
    pages: usize,
    pub(super) heads: Heads,
}

impl KvCache {
    pub(super) fn new(heads: Heads, pages: usize) -> Self {
        Self { blocks: Vec::new(), pages, heads }
    }

    pub(super) fn append(&mut self, keys: &[f32], values: &[f32], slots: &[usize]) {
        let Heads { key_value, dim, .. } = self.heads;
        let used = slots.iter().max().map_or(0, |slot| slot / PAGE_TOKENS + 1);
        assert!(used <= self.pages, "a slot is outside the cache");
        while self.blocks.len() < used * key_value {
            let [keys, values] = [(); 2].map(|()| vec![0.0; dim * PAGE_TOKENS]);
            self.blocks.push(Block { keys, values });
        }
        for (index, (key, value)) in
            keys.chunks_exact(dim).zip(values.chunks_exact(dim)).enumerate()
        {
            let (block, within) = self.locate(index % key_value, slots[index / key_value]);
            let block = &mut self.blocks[block];
            for (row, &element) in block.keys.chunks_exact_mut(PAGE_TOKENS).zip(key) {
                row[within] = element;
            }
            block.values[within * dim..][..dim].copy_from_slice(value);
        }
    }

    /// A slot's block, and its place in it.
    fn locate(&self, head: usize, slot: usize) -> (usize, usize) {
        (slot / PAGE_TOKENS * self.heads.key_value + head, slot % PAGE_TOKENS)
    }
}

impl Memory for KvCache {
    fn keys_transposed(&self, head: usize, Extent { slot, len }: Extent) -> View<'_> {
        let (block, within) = self.locate(head, slot);
        View::new(&self.blocks[block].keys, PAGE_TOKENS).cols(within..within + len)
    }

    fn values(&self, head: usize, Extent { slot, len }: Extent) -> View<'_> {
        let (block, within) = self.locate(head, slot);
        View::new(&self.blocks[block].values, self.heads.dim).rows(within..within + len)
    }
}
