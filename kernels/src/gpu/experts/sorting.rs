//! Puts each expert's pairs together, and cuts them into tiles.
//!
//! The result has the pairs, sorted by expert; then where each expert's start and end among those;
//! and then the expert of each tile. An expert whose pairs start at `start` has the tiles from
//! `start / TILE_PAIRS + expert` on, so no expert needs to know another's count. Its last tile may
//! be empty.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use crate::gpu::buffer::{Dense, UNITS, cube, grid};
use crate::gpu::directive::await_inputs;
use crate::gpu::reduce::{cube_sum, sum_before};

pub(super) const TILE_PAIRS: usize = 64;

pub(super) fn tiles(pairs: usize, experts: usize) -> usize {
    pairs / TILE_PAIRS + experts
}

/// Some of the sorted pairs, all of one expert.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Group {
    pub(super) expert: usize,
    pub(super) first: usize,
    pub(super) len: usize,
}

#[cube]
pub(super) fn of_expert(sorted: &Array<u32>, pairs: usize, expert: usize) -> Group {
    let first = sorted[pairs + 2 * expert] as usize;
    Group { expert, first, len: sorted[pairs + 2 * expert + 1] as usize - first }
}

#[cube]
pub(super) fn of_tile(
    sorted: &Array<u32>,
    pairs: usize,
    tile: usize,
    #[comptime] experts: usize,
) -> Group {
    let all = of_expert(sorted, pairs, sorted[pairs + 2 * experts + tile] as usize);
    let skipped = ((tile - all.first / TILE_PAIRS - all.expert) * TILE_PAIRS).min(all.len);
    Group {
        expert: all.expert,
        first: all.first + skipped,
        len: (all.len - skipped).min(TILE_PAIRS),
    }
}

/// A cube for each expert. The counts are floats, which hold any number of pairs that fits a pass.
#[cube(launch)]
fn sort_kernel(
    choices: &Array<u32>,
    sorted: &mut Array<u32>,
    pairs: usize,
    #[comptime] experts: usize,
) {
    let expert = CUBE_POS;
    let share = pairs.div_ceil(UNITS);
    let first = (UNIT_POS as usize * share).min(pairs);
    let end = (first + share).min(pairs);
    await_inputs();
    let mut earlier = 0f32;
    let mut own = 0f32;
    for pair in first..end {
        earlier += select((choices[pair] as usize) < expert, 1f32, 0f32);
        own += select(choices[pair] as usize == expert, 1f32, 0f32);
    }
    let start = u32::cast_from(cube_sum(earlier)) as usize;
    let stop = start + u32::cast_from(cube_sum(own)) as usize;
    let mut at = start + u32::cast_from(sum_before(own)) as usize;
    for pair in first..end {
        if choices[pair] as usize == expert {
            sorted[at] = pair as u32;
            at += 1;
        }
    }
    if UNIT_POS == 0 {
        sorted[pairs + 2 * expert] = start as u32;
        sorted[pairs + 2 * expert + 1] = stop as u32;
    }
    let first_tile = start / TILE_PAIRS + expert + UNIT_POS as usize;
    for tile in range_stepped(first_tile, stop / TILE_PAIRS + expert + 1, UNITS) {
        sorted[pairs + 2 * experts + tile] = expert as u32;
    }
}

pub(super) fn sort<R: CubeRuntime>(choices: &Dense<R>, experts: usize) -> Dense<R> {
    let pairs = choices.len();
    let sorted = choices.beside([1, pairs + 2 * experts + tiles(pairs, experts)], DType::U32);
    sort_kernel::launch(
        sorted.client(),
        grid(experts),
        cube(UNITS),
        choices.arg(),
        sorted.arg(),
        pairs,
        experts,
    );
    sorted
}
