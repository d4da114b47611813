//! Deals the pages that a batch attends to among the cubes of the paged kernel.
//!
//! A *task* is some consecutive pages of one of the layout's tiles, so a group's prompt is read once
//! for its members. It leaves a *partial* result for each row that sees any of them. When tiles are
//! few, each is cut into several tasks, and a row's partial results are merged.

use std::cmp::Reverse;

use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::tiling::{Pass, Tiling};
use crate::gpu::batch::Words;
use crate::layout::{Span, TILE_TOKENS};
use crate::{Heads, Layout};

/// As many cubes as a large GPU holds at once.
const BUSY_CUBES: usize = 640;
/// Fewer pieces of pages than this do not repay a cube.
const LEAST_PIECES: usize = 2;
/// Words of a task: where its pieces start and end, its tile's first row, and for each row of the
/// tile the number of its partial result.
pub(super) const TASK_WORDS: usize = 3 + TILE_TOKENS;
/// Words of a piece of a page: the first row that sees it and the end of those, its first slot, its
/// length, and its position.
pub(super) const PIECE_WORDS: usize = 5;
/// In place of a slot or a partial result, for a row that has none.
pub(in crate::gpu) const NONE: u32 = u32::MAX;

/// Where a batch's words for paged attention are.
#[derive(Clone, Copy, Debug)]
pub(in crate::gpu) struct Pages {
    /// Each row's slot.
    pub(super) slots: usize,
    /// Where each row's partial results start, and then where the last row's end.
    pub(super) bounds: usize,
    pub(super) tasks: usize,
    pub(super) task_count: usize,
    pub(super) partial_count: usize,
}

impl Tiling {
    /// Cubes for each task: one for each key head, or more if it has many query heads.
    pub(super) fn head_sets(self) -> usize {
        self.heads.key_value * self.heads.group().div_ceil(self.tiles.warps)
    }
}

/// A span in pieces of at most `step` keys.
fn pieces_of(span: &Span, step: usize) -> impl Iterator<Item = [usize; PIECE_WORDS]> {
    (0..span.extent.len).step_by(step).map(move |skipped| {
        let slot = span.extent.slot + skipped;
        let len = step.min(span.extent.len - skipped);
        [span.rows.start, span.rows.end, slot, len, span.position + skipped]
    })
}

/// A layout's pages, with room among the words for all but their pieces.
pub(in crate::gpu) struct Deal<'a> {
    layout: &'a Layout,
    /// The pieces of each tile.
    tiles: Vec<Vec<[usize; PIECE_WORDS]>>,
    /// The pieces in a task.
    length: usize,
    rows: usize,
    is_padded: bool,
    pages: Pages,
}

impl<'a> Deal<'a> {
    /// If there is a number of `padded` rows, the room depends on nothing else of the layout.
    pub(in crate::gpu) fn reserve<R: CubeRuntime>(
        words: &mut Words,
        layout: &'a Layout,
        padded: Option<usize>,
        heads: Heads,
        client: &ComputeClient<R>,
    ) -> Self {
        let t = Tiling::new(Pass::Paged, heads, client);
        let rows = padded.unwrap_or(layout.slots.len());
        let tiles = Vec::from_iter(layout.tiles.iter().map(|tile| {
            Vec::from_iter(tile.spans.iter().flat_map(|span| pieces_of(span, t.step)))
        }));
        let wanted = BUSY_CUBES.div_ceil(t.head_sets());
        let length = tiles.iter().map(Vec::len).sum::<usize>().div_ceil(wanted).max(LEAST_PIECES);
        let needed = tiles.iter().map(|pieces| pieces.len().div_ceil(length)).sum();
        // Each tile has a row, and adds at most one task to those that are wanted.
        let task_count = if padded.is_some() { wanted + rows } else { needed };

        let pages = Pages {
            slots: words.append_padded(layout.slots.iter().copied(), rows, NONE),
            bounds: words.reserve(rows + 1),
            tasks: words.reserve(task_count * TASK_WORDS),
            task_count,
            partial_count: wanted * TILE_TOKENS + rows,
        };
        Self { layout, tiles, length, rows, is_padded: padded.is_some(), pages }
    }

    pub(in crate::gpu) fn write(self, words: &mut Words) -> Pages {
        let Self { layout, tiles, length, rows, is_padded, pages } = self;
        let Pages { bounds, tasks, .. } = pages;
        let mut next_task = tasks;
        let mut partials = 0;
        for (tile, pieces) in layout.tiles.iter().zip(&tiles) {
            let first_task = next_task;
            // For each task, a bit for each row of the tile that sees one of its pieces.
            let mut seers = Vec::new();
            for own in pieces.chunks(length) {
                let start = words.append(own.as_flattened().iter().copied());
                words.set(next_task, [start, words.len(), tile.rows.start]);
                words.set(next_task + 3, [NONE as usize; TILE_TOKENS]);
                next_task += TASK_WORDS;
                let bit = |row: usize| 1u32 << (row - tile.rows.start);
                seers
                    .push(own.iter().fold(0, |bits, piece| bits | (bit(piece[1]) - bit(piece[0]))));
            }
            for (index, row) in tile.rows.clone().enumerate() {
                words.set(bounds + row, [partials]);
                for (task, _) in
                    seers.iter().enumerate().filter(|&(_, bits)| bits >> index & 1 == 1)
                {
                    words.set(first_task + task * TASK_WORDS + 3 + index, [partials]);
                    partials += 1;
                }
            }
        }
        // The longest start first, so that only short ones are left when the device is full.
        let all_tasks = words.0[tasks..next_task].as_chunks_mut::<TASK_WORDS>().0;
        all_tasks.sort_by_key(|task| Reverse(task[1] - task[0]));
        let real = layout.slots.len();
        words.set(bounds + real, std::iter::repeat_n(partials, rows + 1 - real));
        if is_padded { pages } else { Pages { partial_count: partials, ..pages } }
    }
}
