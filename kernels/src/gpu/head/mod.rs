//! The output head. Its logits exist a chunk of rows at a time, and are read twice at most.
//!
//! - `questions` tells the device what is asked of each row.
//! - `summary` reads the logits once, and leaves a few figures for each stretch of a row.
//! - `score` goes on to scores and their derivatives; `sampling` to draws, with `cut` for top-k and
//!   top-p.

mod cut;
pub(super) mod questions;
pub(super) mod sampling;
pub(super) mod score;
mod summary;

use std::ops::Range;

use burn::tensor::DType;
use cubecl::prelude::*;

use self::questions::Questions;
use super::GpuRuntime;
use super::buffer::{Dense, UNITS, cube, spread};
use super::directive::await_inputs;
use super::few_rows::FewRows;
use super::product::write_product;
use super::values::logistic;
use super::weight::Weight;
use crate::gpu_logit_rows;

/// The logits of consecutive rows.
pub(super) struct Chunk<'a, R: GpuRuntime> {
    questions: &'a Questions<R>,
    rows: Range<usize>,
    /// Not yet divided by the temperature.
    logits: Dense<R>,
    summaries: Dense<R>,
}

/// The most rows in a chunk.
pub(super) fn chunk_rows<R: GpuRuntime>(head: &Weight<R>) -> usize {
    let vocab = head.matrix.rows;
    let largest_buffer = head.matrix.client().properties().memory.max_page_size as usize;
    let rows_in_a_buffer = (largest_buffer / (vocab * size_of::<f32>())).max(1);
    gpu_logit_rows(vocab).min(1 << rows_in_a_buffer.ilog2())
}

#[cube(launch)]
fn cap_kernel(logits: &mut Array<f32>, len: usize, cap: f32) {
    await_inputs();
    if ABSOLUTE_POS < len {
        let tanh = 2f32 * logistic(2f32 * logits[ABSOLUTE_POS] / cap) - 1f32;
        logits[ABSOLUTE_POS] = cap * tanh;
    }
}

/// One chunk after another, in a buffer with `room` for so many rows. Each spoils the last.
fn chunks<'a, R: GpuRuntime>(
    hidden: &'a Dense<R>,
    questions: &'a Questions<R>,
    room: usize,
) -> impl Iterator<Item = Chunk<'a, R>> {
    let head = &questions.head;
    let buffer = hidden.beside([room, head.matrix.rows], DType::F32);
    (0..hidden.rows).step_by(room).map(move |first| {
        let rows = first..hidden.rows.min(first + room);
        let inputs = hidden.some_rows(rows.clone());
        let logits = buffer.some_rows(0..rows.len());
        match FewRows::new(&inputs, head, None) {
            Some(product) => product.write(&logits),
            None => write_product(&logits, inputs.plain(), head.matrix.transposed()),
        }
        if let Some(cap) = head.cap {
            let len = logits.len();
            cap_kernel::launch(logits.client(), spread(len), cube(UNITS), logits.arg(), len, cap);
        }
        let summaries = summary::summarise(&logits, &questions.words, first);
        Chunk { questions, rows, logits, summaries }
    })
}
