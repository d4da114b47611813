//! The gradients of each chunk's queries, keys, values and gates, once both sweeps are done.

use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::chunks::chunk_at;
use super::pairs::{BETWEEN, FROM_START, SQUARE, STRENGTH, STRIDE, TO_END, places};
use super::sweep::{Returned, state_start};
use super::{Packed, Swept};
use crate::RecurrentHeads;
use crate::gpu::attention::pages::NONE;
use crate::gpu::buffer::{Dense, UNITS, cube};
use crate::gpu::reduce::cube_sum;
use crate::gpu::values::logistic;
use crate::recurrence::CHUNK_TOKENS;

/// What the sweeps have left.
#[derive(CubeType, CubeLaunch)]
struct Found {
    ready: Array<f32>,
    figures: Array<f32>,
    states: Array<f32>,
    written: Array<f32>,
    by_states: Array<f32>,
    by_written: Array<f32>,
}

/// A cube for each chunk and each value head.
#[cube(launch)]
fn gate_slopes_kernel<E: Float>(
    found: &Found,
    grad: &Array<E>,
    output: &Array<f32>,
    gates: &Array<E>,
    decay: &Array<f32>,
    words: &Array<u32>,
    by_gates: &mut Array<E>,
    chunks: usize,
    #[comptime] h: RecurrentHeads,
    #[define(E)] _dtype: StorageType,
) {
    let chunk = chunk_at(words, chunks, CUBE_POS_X as usize);
    let head = CUBE_POS_Y as usize;
    let unit = UNIT_POS as usize;
    let mut overlap = 0f32;
    if chunk.to != NONE {
        let start = state_start(chunk.to, head, h);
        for at in range_stepped(start + unit, start + comptime!(h.value_dim * h.key_dim), UNITS) {
            overlap += found.states[at] * found.by_states[at];
        }
    }
    let mut by_log_decay = cube_sum(overlap);

    let own = places(chunk.start + unit.min(chunk.len - 1), head, h);
    let mut by_sums = SharedMemory::<f32>::new(CHUNK_TOKENS);
    if unit < chunk.len {
        let strength = found.figures[own.figures + STRENGTH];
        let mut by_sum = 0f32;
        let mut by_log_strength = 0f32;
        for column in 0..h.value_dim {
            let at = own.output + column;
            by_sum += f32::cast_from(grad[at]) * output[at];
            by_sum -= strength * found.by_written[at] * found.ready[own.value + column];
            by_log_strength += found.by_written[at] * found.written[at];
        }
        by_sums[unit] = by_sum;
        by_gates[own.gate] = E::cast_from(by_log_strength * (1f32 - strength));
    }
    sync_cube();
    if unit < chunk.len {
        for later in unit..chunk.len {
            by_log_decay += by_sums[later];
        }
        let biased = f32::cast_from(gates[own.gate + h.value]) + decay[h.value + head];
        by_gates[own.gate + h.value] = E::cast_from(-by_log_decay * decay[head] * logistic(biased));
    }
}

/// The product of the row of `values` at `start` with the row of a state that begins at `first`.
#[cube]
fn with_state<T: Float>(
    values: &Array<T>,
    start: usize,
    states: &Array<f32>,
    first: usize,
    #[comptime] h: RecurrentHeads,
) -> f32 {
    let mut sum = 0f32;
    for column in 0..h.value_dim {
        sum += f32::cast_from(values[start + column]) * states[first + column * h.key_dim];
    }
    sum
}

/// A cube for each chunk and each key head. It adds up over the value heads that share that.
#[cube(launch)]
fn token_slopes_kernel<E: Float>(
    found: &Found,
    grad: &Array<E>,
    words: &Array<u32>,
    by_ready: &mut Array<f32>,
    chunks: usize,
    #[comptime] h: RecurrentHeads,
    #[define(E)] _dtype: StorageType,
) {
    let chunk = chunk_at(words, chunks, CUBE_POS_X as usize);
    let unit = UNIT_POS as usize;
    let group = comptime!(h.group());
    let mut x = SharedMemory::<f32>::new(SQUARE);
    let mut y = SharedMemory::<f32>::new(SQUARE);
    for member in 0..group {
        let head = CUBE_POS_Y as usize * group + member;
        sync_cube();
        for item in range_stepped(unit, chunk.len * CHUNK_TOKENS, UNITS) {
            let i = item / CHUNK_TOKENS;
            let j = item % CHUNK_TOKENS;
            let own = places(chunk.start + i, head, h);
            let mut of_output = 0f32;
            let mut of_written = 0f32;
            if j <= i {
                let earlier = places(chunk.start + j, head, h);
                for column in 0..h.value_dim {
                    let written = found.written[earlier.output + column];
                    of_output += f32::cast_from(grad[own.output + column]) * written;
                    of_written += found.by_written[own.output + column] * written;
                }
                let between = found.figures[own.figures + BETWEEN + j];
                of_output *= between;
                of_written *= -between * found.figures[own.figures + STRENGTH];
            }
            x[i * STRIDE + j] = of_output;
            y[i * STRIDE + j] = select(j < i, of_written, 0f32);
        }
        sync_cube();

        for item in range_stepped(unit, chunk.len * h.value_dim, UNITS) {
            let own = places(chunk.start + item / h.value_dim, head, h);
            let column = item % h.value_dim;
            let strength = found.figures[own.figures + STRENGTH];
            by_ready[own.value + column] = strength * found.by_written[own.output + column];
        }
        for item in range_stepped(unit, chunk.len * h.key_dim, UNITS) {
            let i = item / h.key_dim;
            let d = item % h.key_dim;
            let own = places(chunk.start + i, head, h);
            let mut by_query = 0f32;
            let mut by_key = 0f32;
            if member > 0 {
                by_query = by_ready[own.query + d];
                by_key = by_ready[own.key + d];
            }
            for j in 0..chunk.len {
                let other = places(chunk.start + j, head, h);
                let key = found.ready[other.key + d];
                by_query += x[i * STRIDE + j] * key;
                by_key += (y[i * STRIDE + j] + y[j * STRIDE + i]) * key;
                by_key += x[j * STRIDE + i] * found.ready[other.query + d];
            }
            if chunk.from != NONE {
                let first = state_start(chunk.from, head, h) + d;
                let from_start = found.figures[own.figures + FROM_START];
                let strength = found.figures[own.figures + STRENGTH];
                let read = with_state(&found.by_written, own.output, &found.states, first, h);
                by_query += from_start * with_state(grad, own.output, &found.states, first, h);
                by_key -= from_start * strength * read;
            }
            if chunk.to != NONE {
                let first = state_start(chunk.to, head, h) + d;
                let lasting = with_state(&found.written, own.output, &found.by_states, first, h);
                by_key += found.figures[own.figures + TO_END] * lasting;
            }
            by_ready[own.query + d] = by_query;
            by_ready[own.key + d] = by_key;
        }
    }
}

impl<R: CubeRuntime> Packed<R> {
    /// The gradients of [`Swept::ready`] and of the gates.
    pub(super) fn slopes(
        &self,
        grad: &Dense<R>,
        swept: &Swept<R>,
        returned: &Returned<R>,
    ) -> [Dense<R>; 2] {
        let found = || {
            FoundLaunch::new(
                swept.ready.arg(),
                swept.figures.arg(),
                swept.states.arg(),
                swept.written.arg(),
                returned.by_states.arg(),
                returned.by_written.arg(),
            )
        };
        let cubes = |heads: usize| CubeCount::Static(self.chunks.count as u32, heads as u32, 1);
        let by_gates = self.gates.twin();
        gate_slopes_kernel::launch(
            grad.client(),
            cubes(self.heads.value),
            cube(UNITS),
            found(),
            grad.arg(),
            swept.output.arg(),
            self.gates.arg(),
            self.decay.arg(),
            self.words.arg(),
            by_gates.arg(),
            self.chunks.first,
            self.heads,
            grad.storage(),
        );
        let by_ready = swept.ready.twin();
        token_slopes_kernel::launch(
            grad.client(),
            cubes(self.heads.key),
            cube(UNITS),
            found(),
            grad.arg(),
            self.words.arg(),
            by_ready.arg(),
            self.chunks.first,
            self.heads,
            grad.storage(),
        );
        [by_ready, by_gates]
    }
}
