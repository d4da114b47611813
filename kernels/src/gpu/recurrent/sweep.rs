//! The states on their way through the chunks, and their gradients on the way back.
//!
//! A state's columns do not depend on each other, so a cube has a *slice* of one head's columns, and
//! takes that through all the chunks. In memory states are `[slot][head][column][key_dim]`. A unit
//! reads there only what it wrote itself.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::chunks::chunk_at;
use super::pairs::{ATTENTION, FROM_START, INVERSE, STRENGTH, TO_END, places};
use super::{Packed, Swept};
use crate::RecurrentHeads;
use crate::gpu::attention::pages::NONE;
use crate::gpu::buffer::{Dense, UNITS, cube};
use crate::recurrence::CHUNK_TOKENS;

const SLICE: usize = 16;
/// A slice of a chunk's rows.
const STRIP: usize = CHUNK_TOKENS * SLICE;

/// The floats of one head's state, which is whole slices.
fn head_floats(h: RecurrentHeads) -> usize {
    h.value_dim.next_multiple_of(SLICE) * h.key_dim
}

#[cube]
pub(super) fn state_start(slot: u32, head: usize, #[comptime] h: RecurrentHeads) -> usize {
    (slot as usize * h.value + head) * comptime!(head_floats(h))
}

/// Where this cube's slice of a slot starts.
#[cube]
fn slice_start(slot: u32, #[comptime] h: RecurrentHeads) -> usize {
    state_start(slot, CUBE_POS_Y as usize, h) + CUBE_POS_X as usize * comptime!(SLICE * h.key_dim)
}

/// Fills `slice`, whose columns are `key_dim + 1` apart. With no slot it is zero.
#[cube]
fn load_slice(
    slice: &mut SharedMemory<f32>,
    states: &Array<f32>,
    slot: u32,
    #[comptime] h: RecurrentHeads,
) {
    for item in range_stepped(UNIT_POS as usize, comptime!(SLICE * h.key_dim), UNITS) {
        let mut value = 0f32;
        if slot != NONE {
            value = states[slice_start(slot, h) + item];
        }
        slice[item + item / h.key_dim] = value;
    }
}

/// The product of one of a slice's columns with the query or the key at `start`.
#[cube]
fn recall(
    slice: &SharedMemory<f32>,
    column: usize,
    ready: &Array<f32>,
    start: usize,
    #[comptime] h: RecurrentHeads,
) -> f32 {
    let mut sum = 0f32;
    for d in 0..h.key_dim {
        sum += ready[start + d] * slice[column * comptime!(h.key_dim + 1) + d];
    }
    sum
}

/// Cubes count slices, and then value heads.
#[cube(launch)]
fn sweep_kernel<O: Float>(
    ready: &Array<f32>,
    figures: &Array<f32>,
    words: &Array<u32>,
    states: &mut Array<f32>,
    all_written: &mut Array<f32>,
    output: &mut Array<O>,
    chunks: usize,
    count: usize,
    #[comptime] h: RecurrentHeads,
    #[define(O)] _dtype: StorageType,
) {
    let head = CUBE_POS_Y as usize;
    let unit = UNIT_POS as usize;
    let column = unit % SLICE;
    let own_column = CUBE_POS_X as usize * SLICE + column;
    let mut state = SharedMemory::<f32>::new(comptime!(SLICE * (h.key_dim + 1)));
    let mut surprise = SharedMemory::<f32>::new(STRIP);
    let mut written = SharedMemory::<f32>::new(STRIP);
    for index in 0..count {
        let chunk = chunk_at(words, chunks, index);
        sync_cube();
        load_slice(&mut state, states, chunk.from, h);
        sync_cube();
        for item in range_stepped(unit, chunk.len * SLICE, UNITS) {
            let own = places(chunk.start + item / SLICE, head, h);
            let recalled = recall(&state, column, ready, own.key, h);
            let value = ready[own.value + own_column.min(comptime!(h.value_dim - 1))];
            let missed = value - figures[own.figures + FROM_START] * recalled;
            surprise[item] = figures[own.figures + STRENGTH] * missed;
        }
        sync_cube();
        for item in range_stepped(unit, chunk.len * SLICE, UNITS) {
            let own = places(chunk.start + item / SLICE, head, h);
            let mut sum = 0f32;
            for j in 0..item / SLICE + 1 {
                sum += figures[own.figures + INVERSE + j] * surprise[j * SLICE + column];
            }
            written[item] = sum;
        }
        sync_cube();
        for item in range_stepped(unit, chunk.len * SLICE, UNITS) {
            let own = places(chunk.start + item / SLICE, head, h);
            let asked = recall(&state, column, ready, own.query, h);
            let mut sum = figures[own.figures + FROM_START] * asked;
            for j in 0..item / SLICE + 1 {
                sum += figures[own.figures + ATTENTION + j] * written[j * SLICE + column];
            }
            if own_column < h.value_dim {
                output[own.output + own_column] = O::cast_from(sum);
                all_written[own.output + own_column] = written[item];
            }
        }
        if chunk.to != NONE {
            let last = places(chunk.start + chunk.len - 1, head, h);
            for item in range_stepped(unit, comptime!(SLICE * h.key_dim), UNITS) {
                let mut sum = figures[last.figures + FROM_START] * state[item + item / h.key_dim];
                for j in 0..chunk.len {
                    let own = places(chunk.start + j, head, h);
                    let writer = figures[own.figures + TO_END] * ready[own.key + item % h.key_dim];
                    sum += writer * written[j * SLICE + item / h.key_dim];
                }
                states[slice_start(chunk.to, h) + item] = sum;
            }
        }
    }
}

/// As [`sweep_kernel`], from the last chunk back. `by_states` gets the sum over each slot's children.
#[cube(launch)]
fn sweep_back_kernel<E: Float>(
    grad: &Array<E>,
    ready: &Array<f32>,
    figures: &Array<f32>,
    words: &Array<u32>,
    by_states: &mut Array<f32>,
    by_written: &mut Array<f32>,
    chunks: usize,
    count: usize,
    #[comptime] h: RecurrentHeads,
    #[define(E)] _dtype: StorageType,
) {
    let head = CUBE_POS_Y as usize;
    let unit = UNIT_POS as usize;
    let column = unit % SLICE;
    let own_column = CUBE_POS_X as usize * SLICE + column;
    let mut by_end = SharedMemory::<f32>::new(comptime!(SLICE * (h.key_dim + 1)));
    let mut by_output = SharedMemory::<f32>::new(STRIP);
    let mut direct = SharedMemory::<f32>::new(STRIP);
    let mut by_values = SharedMemory::<f32>::new(STRIP);
    for done in 0..count {
        let chunk = chunk_at(words, chunks, count - 1 - done);
        sync_cube();
        load_slice(&mut by_end, by_states, chunk.to, h);
        for item in range_stepped(unit, chunk.len * SLICE, UNITS) {
            let own = places(chunk.start + item / SLICE, head, h);
            let at = own.output + own_column.min(comptime!(h.value_dim - 1));
            by_output[item] = f32::cast_from(grad[at]);
        }
        sync_cube();
        for item in range_stepped(unit, chunk.len * SLICE, UNITS) {
            let j = item / SLICE;
            let own = places(chunk.start + j, head, h);
            let mut sum =
                figures[own.figures + TO_END] * recall(&by_end, column, ready, own.key, h);
            for i in j..chunk.len {
                let later = places(chunk.start + i, head, h);
                sum += figures[later.figures + ATTENTION + j] * by_output[i * SLICE + column];
            }
            direct[item] = sum;
        }
        sync_cube();
        for item in range_stepped(unit, chunk.len * SLICE, UNITS) {
            let j = item / SLICE;
            let own = places(chunk.start + j, head, h);
            let mut sum = 0f32;
            for i in j..chunk.len {
                let later = places(chunk.start + i, head, h);
                sum += figures[later.figures + INVERSE + j] * direct[i * SLICE + column];
            }
            by_values[item] = figures[own.figures + STRENGTH] * sum;
            if own_column < h.value_dim {
                by_written[own.output + own_column] = sum;
            }
        }
        sync_cube();
        if chunk.from != NONE {
            let last = places(chunk.start + chunk.len - 1, head, h);
            for item in range_stepped(unit, comptime!(SLICE * h.key_dim), UNITS) {
                let d = item % h.key_dim;
                let mut sum = figures[last.figures + FROM_START] * by_end[item + item / h.key_dim];
                for i in 0..chunk.len {
                    let own = places(chunk.start + i, head, h);
                    let at = i * SLICE + item / h.key_dim;
                    let asked = ready[own.query + d] * by_output[at];
                    let read = ready[own.key + d] * by_values[at];
                    sum += figures[own.figures + FROM_START] * (asked - read);
                }
                let at = slice_start(chunk.from, h) + item;
                if !chunk.is_last_child {
                    sum += by_states[at];
                }
                by_states[at] = sum;
            }
        }
    }
}

/// What the sweep back has found.
pub(super) struct Returned<R: CubeRuntime> {
    /// `dS'`, for each slot.
    pub(super) by_states: Dense<R>,
    /// `dU`
    pub(super) by_written: Dense<R>,
}

impl<R: CubeRuntime> Packed<R> {
    pub(super) fn empty_states(&self) -> Dense<R> {
        let shape = [self.chunks.slots.max(1) * self.heads.value, head_floats(self.heads)];
        self.qkv.beside(shape, DType::F32)
    }

    fn slices(&self) -> CubeCount {
        CubeCount::Static(self.heads.value_dim.div_ceil(SLICE) as u32, self.heads.value as u32, 1)
    }

    /// Fills in the states, what is written, and the output.
    pub(super) fn sweep(&self, swept: &Swept<R>) {
        sweep_kernel::launch(
            self.qkv.client(),
            self.slices(),
            cube(UNITS),
            swept.ready.arg(),
            swept.figures.arg(),
            self.words.arg(),
            swept.states.arg(),
            swept.written.arg(),
            swept.output.arg(),
            self.chunks.first,
            self.chunks.count,
            self.heads,
            swept.output.storage(),
        );
    }

    pub(super) fn sweep_back(&self, grad: &Dense<R>, swept: &Swept<R>) -> Returned<R> {
        let returned =
            Returned { by_states: swept.states.twin(), by_written: swept.written.twin() };
        sweep_back_kernel::launch(
            grad.client(),
            self.slices(),
            cube(UNITS),
            grad.arg(),
            swept.ready.arg(),
            swept.figures.arg(),
            self.words.arg(),
            returned.by_states.arg(),
            returned.by_written.arg(),
            self.chunks.first,
            self.chunks.count,
            self.heads,
            grad.storage(),
        );
        returned
    }
}
