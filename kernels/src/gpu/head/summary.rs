//! The first pass over the logits. It bans the tokens that a row does not allow, and sums up each
//! *stretch* of the row, so that all multiprocessors share the work of even a single row.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::questions::{FIELDS, INVERSE_TEMPERATURE, SET, SET_LEN};
use crate::gpu::buffer::{Dense, UNITS, cube};
use crate::gpu::directive::await_inputs;
use crate::gpu::reduce::{cube_max, cube_sum};
use crate::gpu::tile::filled;

/// The logit of a token that is not allowed. It is finite, so that `0 * BANNED` is 0.
pub(super) const BANNED: f32 = -1e30;
/// A unit's columns of a stretch.
pub(super) const OWN_COLUMNS: usize = 16;
pub(super) const STRETCH: usize = OWN_COLUMNS * UNITS;
/// Floats for each stretch: its peak, and with `d` a logit less that peak, the sums of `exp(d)` and
/// of `d * exp(d)`.
pub(super) const FIGURES: usize = 3;

/// One row of a chunk.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Row {
    /// Where its logits start, where its fields do, and where its summaries do.
    pub(super) start: usize,
    pub(super) fields: usize,
    pub(super) summaries: usize,
    pub(super) vocab: usize,
    inverse_temperature: f32,
}

/// `first` is the question that the chunk's first row answers.
#[cube]
pub(super) fn row_at(words: &Array<u32>, first: usize, row: usize, vocab: usize) -> Row {
    let fields = (first + row) * FIELDS;
    Row {
        start: row * vocab,
        fields,
        summaries: row * vocab.div_ceil(STRETCH) * FIGURES,
        vocab,
        inverse_temperature: f32::reinterpret(words[fields + INVERSE_TEMPERATURE]),
    }
}

/// Divided by the temperature. A column past the row's end is banned.
#[cube]
pub(super) fn logit(logits: &Array<f32>, row: Row, column: usize) -> f32 {
    let raw = logits[row.start + column.min(row.vocab - 1)];
    let is_banned = column >= row.vocab || raw == f32::new(BANNED);
    select(is_banned, f32::new(BANNED), raw * row.inverse_temperature)
}

/// The first of the sorted words `start..end` that is at least `column`.
#[cube]
fn search(words: &Array<u32>, start: usize, end: usize, column: usize) -> usize {
    let mut low = start;
    let mut high = end;
    while low < high {
        let middle = (low + high) / 2;
        if (words[middle] as usize) < column {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    low
}

/// A cube for each stretch and each row. A unit reads only what it has written itself.
#[cube(launch)]
fn summary_kernel(
    logits: &mut Array<f32>,
    words: &Array<u32>,
    summaries: &mut Array<f32>,
    first: usize,
    vocab: usize,
) {
    let row = row_at(words, first, CUBE_POS_Y as usize, vocab);
    let first_column = CUBE_POS_X as usize * STRETCH;
    let set = words[row.fields + SET] as usize;
    let set_end = set + words[row.fields + SET_LEN] as usize;
    let within = search(words, set, set_end, first_column);
    let within_end = search(words, within, set_end, first_column + STRETCH);
    await_inputs();
    if set < set_end {
        let end = (first_column + STRETCH).min(vocab);
        for column in range_stepped(first_column + UNIT_POS as usize, end, UNITS) {
            let at = search(words, within, within_end, column);
            if at == within_end || words[at.min(set_end - 1)] as usize != column {
                logits[row.start + column] = f32::new(BANNED);
            }
        }
    }

    let mut values = filled(OWN_COLUMNS, 0f32);
    let mut best = f32::new(BANNED);
    #[unroll]
    for own in 0..OWN_COLUMNS {
        values[own] = logit(logits, row, first_column + own * UNITS + UNIT_POS as usize);
        best = best.max(values[own]);
    }
    let peak = cube_max(best);
    let mut mass = 0f32;
    let mut moment = 0f32;
    #[unroll]
    for own in 0..OWN_COLUMNS {
        let weight = (values[own] - peak).exp();
        mass += weight;
        moment += weight * (values[own] - peak);
    }
    let masses = cube_sum(mass);
    let moments = cube_sum(moment);
    if UNIT_POS == 0 {
        let at = row.summaries + CUBE_POS_X as usize * FIGURES;
        summaries[at] = peak;
        summaries[at + 1] = masses;
        summaries[at + 2] = moments;
    }
}

pub(super) fn summarise<R: CubeRuntime>(
    logits: &Dense<R>,
    words: &Dense<R>,
    first: usize,
) -> Dense<R> {
    let stretches = logits.cols.div_ceil(STRETCH);
    let summaries = logits.beside([logits.rows, stretches * FIGURES], DType::F32);
    summary_kernel::launch(
        logits.client(),
        CubeCount::Static(stretches as u32, logits.rows as u32, 1),
        cube(UNITS),
        logits.arg(),
        words.arg(),
        summaries.arg(),
        first,
        logits.cols,
    );
    summaries
}

/// The figures of a whole row. If any logit is not finite, `mass` is NaN.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Whole {
    pub(super) peak: f32,
    pub(super) mass: f32,
    pub(super) log_mass: f32,
    pub(super) entropy: f32,
}

/// Every unit of the cube has to call it.
#[cube]
pub(super) fn whole_row(summaries: &Array<f32>, row: Row) -> Whole {
    let stretches = row.vocab.div_ceil(STRETCH);
    let mut best = f32::new(BANNED);
    for stretch in range_stepped(UNIT_POS as usize, stretches, UNITS) {
        best = best.max(summaries[row.summaries + stretch * FIGURES]);
    }
    let peak = cube_max(best);
    let mut own_mass = 0f32;
    let mut own_moment = 0f32;
    for stretch in range_stepped(UNIT_POS as usize, stretches, UNITS) {
        let at = row.summaries + stretch * FIGURES;
        let below = summaries[at] - peak;
        let weight = below.exp();
        own_mass += weight * summaries[at + 1];
        own_moment += weight * summaries[at + 2] + weight * summaries[at + 1] * below;
    }
    let mass = cube_sum(own_mass);
    let log_mass = mass.ln();
    Whole { peak, mass, log_mass, entropy: log_mass - cube_sum(own_moment) / mass }
}

#[cube]
pub(super) fn logprob(logits: &Array<f32>, row: Row, whole: Whole, column: usize) -> f32 {
    logit(logits, row, column) - whole.peak - whole.log_mass
}
