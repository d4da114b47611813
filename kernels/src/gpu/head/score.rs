//! The log-probability and the entropy of each row, and their derivatives by the hidden state
//! and by the head.

use burn::tensor::DType;
use cubecl::prelude::*;

use super::questions::{COLUMN, INVERSE_TEMPERATURE, Question, Questions};
use super::summary::{OWN_COLUMNS, STRETCH, logit, logprob, row_at, whole_row};
use super::{Chunk, chunk_rows, chunks};
use crate::gpu::buffer::{Dense, UNITS, cube, grid, spread};
use crate::gpu::product::{add_product, product, write_product};
use crate::gpu::tile::filled;
use crate::gpu::weight::Weight;
use crate::gpu::{Gpu, GpuRuntime, gradients, memory};
use crate::{Derivatives, Scores, Target};

/// A cube for each row. `wholes` gets the peak, the log-mass and the entropy of each row of the chunk.
#[cube(launch)]
fn score_kernel(
    logits: &Array<f32>,
    summaries: &Array<f32>,
    words: &Array<u32>,
    scores: &mut Array<f32>,
    wholes: &mut Array<f32>,
    first: usize,
    vocab: usize,
) {
    let row = row_at(words, first, CUBE_POS, vocab);
    let whole = whole_row(summaries, row);
    if UNIT_POS == 0 {
        let column = words[row.fields + COLUMN] as usize;
        scores[2 * (first + CUBE_POS)] = logprob(logits, row, whole, column);
        scores[2 * (first + CUBE_POS) + 1] = whole.entropy;
        wholes[3 * CUBE_POS] = whole.peak;
        wholes[3 * CUBE_POS + 1] = whole.log_mass;
        wholes[3 * CUBE_POS + 2] = whole.entropy;
    }
}

/// The derivative of each row's log-probability, or of its entropy, by its logits. There is a cube
/// for each stretch and each row.
#[cube(launch)]
fn slope_kernel<E: Float>(
    logits: &Array<f32>,
    wholes: &Array<f32>,
    words: &Array<u32>,
    out: &mut Array<E>,
    first: usize,
    vocab: usize,
    cap: f32,
    #[comptime] is_capped: bool,
    #[comptime] of_entropy: bool,
    #[define(E)] _dtype: StorageType,
) {
    let index = CUBE_POS_Y as usize;
    let row = row_at(words, first, index, vocab);
    let first_column = CUBE_POS_X as usize * STRETCH + UNIT_POS as usize;
    let target = words[row.fields + COLUMN] as usize;
    let inverse_temperature = f32::reinterpret(words[row.fields + INVERSE_TEMPERATURE]);
    let entropy = wholes[3 * index + 2];
    let mut logprobs = filled(OWN_COLUMNS, 0f32);
    #[unroll]
    for own in 0..OWN_COLUMNS {
        let below = logit(logits, row, first_column + own * UNITS) - wholes[3 * index];
        logprobs[own] = below - wholes[3 * index + 1];
    }
    #[unroll]
    for own in 0..OWN_COLUMNS {
        let column = first_column + own * UNITS;
        let slope = if of_entropy {
            -logprobs[own].exp() * (logprobs[own] + entropy)
        } else {
            select(column == target, 1f32, 0f32) - logprobs[own].exp()
        };
        if column < vocab {
            let mut factor = inverse_temperature;
            if is_capped {
                // A banned token's logit is far below the cap.
                let tanh = (logits[row.start + column] / cap).max(f32::new(-1.0));
                factor *= 1f32 - tanh * tanh;
            }
            out[row.start + column] = E::cast_from(slope * factor);
        }
    }
}

impl<R: GpuRuntime> Chunk<'_, R> {
    /// Writes its rows of `scores`, and returns what the derivatives need.
    fn score(&self, scores: &Dense<R>) -> Dense<R> {
        let wholes = scores.beside([self.rows.len(), 3], DType::F32);
        score_kernel::launch(
            scores.client(),
            grid(self.rows.len()),
            cube(UNITS),
            self.logits.arg(),
            self.summaries.arg(),
            self.questions.words.arg(),
            scores.arg(),
            wholes.arg(),
            self.rows.start,
            self.logits.cols,
        );
        wholes
    }

    fn write_slopes(&self, slopes: &Dense<R>, wholes: &Dense<R>, of_entropy: bool) {
        slope_kernel::launch(
            slopes.client(),
            CubeCount::Static(slopes.cols.div_ceil(STRETCH) as u32, slopes.rows as u32, 1),
            cube(UNITS),
            self.logits.arg(),
            wholes.arg(),
            self.questions.words.arg(),
            slopes.arg(),
            self.rows.start,
            slopes.cols,
            self.questions.head.cap.unwrap_or_default(),
            self.questions.head.cap.is_some(),
            of_entropy,
            slopes.storage(),
        );
    }
}

fn score_chunks<R: GpuRuntime>(
    hidden: &Dense<R>,
    head: &Weight<R>,
    targets: &[Target],
    wanted: Derivatives,
) -> Scores<Gpu<R>> {
    let asked = Vec::from_iter(targets.iter().map(Question::of_target));
    let (questions, _) = Questions::upload(&asked, head);
    let weights = &questions.head.matrix;
    let room = chunk_rows(head).min(hidden.rows);
    let scores = hidden.beside([hidden.rows, 2], DType::F32);
    let empty = |_| hidden.beside([hidden.rows, hidden.cols], DType::F32);
    let derivatives = Vec::from_iter((0..wanted as usize).map(empty));
    for chunk in chunks(hidden, &questions, room) {
        let wholes = chunk.score(&scores);
        for (column, derivative) in derivatives.iter().enumerate() {
            // Of one size for all chunks, so that they all use one buffer.
            let slopes = hidden.beside([room, weights.rows], weights.dtype());
            let slopes = slopes.some_rows(0..chunk.rows.len());
            chunk.write_slopes(&slopes, &wholes, column == 1);
            let own = derivative.some_rows(chunk.rows.clone());
            write_product(&own, slopes.plain(), weights.plain());
            // While the logits and their slopes are alive, a pass has the most in use.
            memory::peaks::<R>(hidden.device());
        }
    }
    Scores {
        values: scores.matrix(),
        derivatives: derivatives.into_iter().map(Dense::matrix).collect(),
    }
}

/// Each of the `hidden` rows times its number in one column of `grad`.
#[cube(launch)]
fn weigh_kernel<E: Float>(
    hidden: &Array<E>,
    grad: &Array<f32>,
    out: &mut Array<E>,
    column: usize,
    len: usize,
    cols: usize,
    #[define(E)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < len {
        let weight = grad[2 * (ABSOLUTE_POS / cols) + column];
        out[ABSOLUTE_POS] = E::cast_from(f32::cast_from(hidden[ABSOLUTE_POS]) * weight);
    }
}

fn weighted<R: GpuRuntime>(hidden: &Dense<R>, grad: &Dense<R>, column: usize) -> Dense<R> {
    let out = hidden.twin();
    weigh_kernel::launch(
        out.client(),
        spread(out.len()),
        cube(UNITS),
        hidden.arg(),
        grad.arg(),
        out.arg(),
        column,
        out.len(),
        out.cols,
        out.storage(),
    );
    out
}

/// See [`crate::Kernels::head_gradient`].
pub(in crate::gpu) fn add_gradient<R: GpuRuntime>(
    sum: &Dense<R>,
    grad: &Dense<R>,
    hidden: &Dense<R>,
    head: &Weight<R>,
    targets: &[Target],
    wanted: Derivatives,
) {
    let asked = Vec::from_iter(targets.iter().map(Question::of_target));
    let (questions, few_tokens) = Questions::upload(&asked, head);
    let weights = &questions.head.matrix;
    let room = chunk_rows(head).min(hidden.rows);
    let scores = hidden.beside([hidden.rows, 2], DType::F32);
    let weighted =
        Vec::from_iter((0..wanted as usize).map(|column| weighted(hidden, grad, column)));
    for chunk in chunks(hidden, &questions, room) {
        let wholes = chunk.score(&scores);
        for (column, weighted) in weighted.iter().enumerate() {
            let slopes = hidden.beside([room, weights.rows], weights.dtype());
            let slopes = slopes.some_rows(0..chunk.rows.len());
            chunk.write_slopes(&slopes, &wholes, column == 1);
            let own = weighted.some_rows(chunk.rows.clone());
            match &few_tokens {
                Some(tokens) => {
                    let rows = product(slopes.transposed(), own.plain(), DType::F32);
                    gradients::add_rows(sum, tokens, 1.0, &rows);
                }
                None => add_product(sum, slopes.transposed(), own.plain()),
            }
            memory::peaks::<R>(hidden.device());
        }
    }
}

pub(in crate::gpu) fn score<R: GpuRuntime>(
    hidden: &Dense<R>,
    head: &Weight<R>,
    targets: &[Target],
    wanted: Derivatives,
) -> Scores<Gpu<R>> {
    // In training, the logits take turns with the layers' passing tensors.
    let make_room = || {
        if wanted != Derivatives::None {
            memory::release::<R>(hidden.device());
        }
    };
    make_room();
    let scores = score_chunks(hidden, head, targets, wanted);
    make_room();
    scores
}
