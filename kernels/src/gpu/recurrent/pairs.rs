//! What each pair of a chunk's tokens has to do with each other. No state is needed for that, so
//! all chunks are done at once.
//!
//! Each row has *figures* for each value head: its rows of `T`, `P` and `D`, and its `γ`, `e` and `β`.

use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::Packed;
use super::chunks::chunk_at;
use crate::RecurrentHeads;
use crate::gpu::buffer::{Dense, UNITS, cube};
use crate::gpu::values::logistic;
use crate::recurrence::CHUNK_TOKENS;

pub(super) const INVERSE: usize = 0;
pub(super) const ATTENTION: usize = CHUNK_TOKENS;
pub(super) const BETWEEN: usize = 2 * CHUNK_TOKENS;
pub(super) const FROM_START: usize = 3 * CHUNK_TOKENS;
pub(super) const TO_END: usize = FROM_START + 1;
pub(super) const STRENGTH: usize = FROM_START + 2;
const FIGURES: usize = FROM_START + 3;

/// The rows of a square in shared memory are this far apart, so that a column spans all banks.
pub(super) const STRIDE: usize = CHUNK_TOKENS + 1;
pub(super) const SQUARE: usize = CHUNK_TOKENS * STRIDE;

/// Where one value head's numbers start in a row of the batch.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Places {
    /// These three are among the channels.
    pub(super) query: usize,
    pub(super) key: usize,
    pub(super) value: usize,
    /// In a matrix of value heads alone.
    pub(super) output: usize,
    pub(super) figures: usize,
    /// Of its `b`. Its `a` is a row of value heads further on.
    pub(super) gate: usize,
}

#[cube]
pub(super) fn places(row: usize, head: usize, #[comptime] h: RecurrentHeads) -> Places {
    let start = row * comptime!(h.channels());
    let query = start + head / comptime!(h.group()) * h.key_dim;
    Places {
        query,
        key: query + comptime!(h.keys()),
        value: start + comptime!(2 * h.keys()) + head * h.value_dim,
        output: (row * h.value + head) * h.value_dim,
        figures: (row * h.value + head) * FIGURES,
        gate: 2 * row * h.value + head,
    }
}

#[cube]
pub(super) fn log_decay(
    a: f32,
    decay: &Array<f32>,
    head: usize,
    #[comptime] h: RecurrentHeads,
) -> f32 {
    let biased = a + decay[h.value + head];
    let softplus = biased.max(0f32) + (1f32 + (-biased.abs()).exp()).ln();
    -decay[head] * softplus
}

/// The decay over the tokens `start..end`. A difference of running sums would lose small ones.
#[cube]
fn decay_over(log_decays: &SharedMemory<f32>, start: usize, end: usize) -> f32 {
    let mut sum = 0f32;
    for token in start..end {
        sum += log_decays[token];
    }
    sum.exp()
}

/// A cube for each chunk and each value head.
#[cube(launch)]
fn pairs_kernel<E: Float>(
    ready: &Array<f32>,
    gates: &Array<E>,
    decay: &Array<f32>,
    words: &Array<u32>,
    figures: &mut Array<f32>,
    chunks: usize,
    #[comptime] h: RecurrentHeads,
    #[define(E)] _dtype: StorageType,
) {
    let chunk = chunk_at(words, chunks, CUBE_POS_X as usize);
    let head = CUBE_POS_Y as usize;
    let unit = UNIT_POS as usize;
    let mut log_decays = SharedMemory::<f32>::new(CHUNK_TOKENS);
    let mut lower = SharedMemory::<f32>::new(SQUARE);
    let mut inverse = SharedMemory::<f32>::new(SQUARE);
    if unit < chunk.len {
        let a = f32::cast_from(gates[places(chunk.start + unit, head, h).gate + h.value]);
        log_decays[unit] = log_decay(a, decay, head, h);
    }
    sync_cube();

    // Neighbouring units share `j`, so that a key is one read for them all.
    for item in range_stepped(unit, chunk.len * CHUNK_TOKENS, UNITS) {
        let i = item % CHUNK_TOKENS;
        let j = item / CHUNK_TOKENS;
        if j <= i && i < chunk.len {
            let own = places(chunk.start + i, head, h);
            let earlier = places(chunk.start + j, head, h);
            let mut with_key = 0f32;
            let mut with_query = 0f32;
            for d in 0..h.key_dim {
                with_key += ready[own.key + d] * ready[earlier.key + d];
                with_query += ready[own.query + d] * ready[earlier.key + d];
            }
            let between = decay_over(&log_decays, j + 1, i + 1);
            let strength = logistic(f32::cast_from(gates[own.gate]));
            lower[i * STRIDE + j] = strength * between * with_key;
            figures[own.figures + ATTENTION + j] = between * with_query;
            figures[own.figures + BETWEEN + j] = between;
        }
    }
    sync_cube();

    // Each unit has a token, and that token's column of the inverse.
    if unit < chunk.len {
        let own = places(chunk.start + unit, head, h);
        figures[own.figures + FROM_START] = decay_over(&log_decays, 0usize, unit + 1);
        figures[own.figures + TO_END] = decay_over(&log_decays, unit + 1, chunk.len);
        figures[own.figures + STRENGTH] = logistic(f32::cast_from(gates[own.gate]));
        for i in unit..chunk.len {
            let mut value = select(i == unit, 1f32, 0f32);
            for middle in unit..i {
                value -= lower[i * STRIDE + middle] * inverse[middle * STRIDE + unit];
            }
            inverse[i * STRIDE + unit] = value;
            figures[places(chunk.start + i, head, h).figures + INVERSE + unit] = value;
        }
    }
}

impl<R: CubeRuntime> Packed<R> {
    /// What is above the diagonals is left unwritten.
    pub(super) fn figures(&self, ready: &Dense<R>) -> Dense<R> {
        let figures = self.floats(self.heads.value * FIGURES);
        pairs_kernel::launch(
            figures.client(),
            CubeCount::Static(self.chunks.count as u32, self.heads.value as u32, 1),
            cube(UNITS),
            ready.arg(),
            self.gates.arg(),
            self.decay.arg(),
            self.words.arg(),
            figures.arg(),
            self.chunks.first,
            self.heads,
            self.gates.storage(),
        );
        figures
    }
}
