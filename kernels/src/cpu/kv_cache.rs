//! One layer's paged keys and values.

use super::attention::Memory;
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
            let [keys, values] = [[dim, PAGE_TOKENS], [PAGE_TOKENS, dim]]
                .map(|shape| Sheet::zeros(shape, is_bf16()));
            self.blocks.push(Block { keys, values });
        }
        for (index, (key, value)) in
            keys.chunks_exact(dim).zip(values.chunks_exact(dim)).enumerate()
        {
            let (block, within) = self.locate(index % key_value, slots[index / key_value]);
            let block = &mut self.blocks[block];
            for at in 0..dim {
                block.keys.set(at, within, key[at]);
                block.values.set(within, at, value[at]);
            }
        }
    }

    /// A slot's block, and its place in it.
    fn locate(&self, head: usize, slot: usize) -> (usize, usize) {
        (slot / PAGE_TOKENS * self.heads.key_value + head, slot % PAGE_TOKENS)
    }

    fn page(&self, head: usize, slot: usize) -> &Block {
        let (block, within) = self.locate(head, slot);
        assert_eq!(within, 0, "an extent starts where its page does");
        &self.blocks[block]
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
