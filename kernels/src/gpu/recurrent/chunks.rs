//! The tree of a packed batch, as the words that the recurrent kernels read.

use cubecl::prelude::*;

use crate::Layout;
use crate::gpu::attention::pages::NONE;
use crate::gpu::batch::Words;

/// The fields of a [`Chunk`].
const CHUNK_WORDS: usize = 5;

/// Places among a batch's words.
#[derive(Clone, Copy, Debug)]
pub(in crate::gpu) struct Chunks {
    pub(super) first: usize,
    pub(super) count: usize,
    /// The chunks that others go on from. Each has a slot for its last state.
    pub(super) slots: usize,
    /// The row before each row, or [`NONE`].
    pub(super) previous: usize,
    /// For each row, a list of where the convolution reads it: `row * taps + tap`.
    pub(super) readers: usize,
}

#[derive(CubeType, Clone, Copy)]
pub(super) struct Chunk {
    pub(super) start: usize,
    pub(super) len: usize,
    /// The slots of the state that it starts with and of the one that it leaves, or [`NONE`].
    pub(super) from: u32,
    pub(super) to: u32,
    /// No later chunk starts with the same state.
    pub(super) is_last_child: bool,
}

#[cube]
pub(super) fn chunk_at(words: &Array<u32>, first: usize, index: usize) -> Chunk {
    let at = first + index * CHUNK_WORDS;
    Chunk {
        start: words[at] as usize,
        len: words[at + 1] as usize,
        from: words[at + 2],
        to: words[at + 3],
        is_last_child: words[at + 4] == 1,
    }
}

impl Chunks {
    /// `taps` is the width of the convolution.
    pub(in crate::gpu) fn write(words: &mut Words, layout: &Layout, taps: usize) -> Self {
        let none = NONE as usize;
        let chunks = layout.chunks();
        let mut last_children = vec![0; chunks.len()];
        let mut slot_of = vec![none; chunks.len()];
        let mut slots = 0;
        for (index, chunk) in chunks.iter().enumerate() {
            if let Some(parent) = chunk.parent {
                last_children[parent] = index;
            }
            if chunk.has_children {
                slot_of[index] = slots;
                slots += 1;
            }
        }
        let first = words.len();
        for (index, chunk) in chunks.iter().enumerate() {
            let from = chunk.parent.map_or(none, |parent| slot_of[parent]);
            let is_last = chunk.parent.is_some_and(|parent| last_children[parent] == index);
            words.append([
                chunk.rows.start,
                chunk.rows.len(),
                from,
                slot_of[index],
                is_last.into(),
            ]);
        }

        let rows = layout.previous.len();
        let mut readers = vec![Vec::new(); rows];
        for row in 0..rows {
            for (tap, source) in layout.lineage(row).take(taps).enumerate() {
                readers[source].push(row * taps + tap);
            }
        }
        Self {
            first,
            count: chunks.len(),
            slots,
            previous: words.append(layout.previous.iter().map(|row| row.unwrap_or(none))),
            readers: words.append_lists(&readers),
        }
    }
}
