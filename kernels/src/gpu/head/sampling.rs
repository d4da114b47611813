//! Drawing tokens on the device. Only the draws come back and, for a row with a top-k or top-p cut
//! or a ranking, the few likeliest tokens that its caller is to be told about.

use burn::tensor::DType;
use cubecl::prelude::*;

use super::cut::cut_kernel;
use super::questions::{COLUMN, NO_COLUMN, Question, Questions, UNIFORM};
use super::summary::{
    FIGURES, OWN_COLUMNS, Row, STRETCH, Whole, logit, logprob, row_at, whole_row,
};
use super::{chunk_rows, chunks};
use crate::gpu::GpuRuntime;
use crate::gpu::buffer::{Dense, UNITS, cube, grid};
use crate::gpu::directive::await_inputs;
use crate::gpu::reduce::{cube_max, sum_before};
use crate::gpu::tile::filled;
use crate::gpu::weight::Weight;
use crate::{Draw, Drawn, Ranking};

/// Words of a row's answer: the column, its log-probability, the same before any cut, and how many
/// survive the cut. The likeliest columns follow, best first, each with its uncut log-probability.
pub(super) const ANSWER_WORDS: usize = 4;

/// The first column with the highest logit.
#[cube]
fn best_column(logits: &Array<f32>, summaries: &Array<f32>, row: Row, whole: Whole) -> usize {
    let stretches = row.vocab.div_ceil(STRETCH);
    let mut stretch = stretches - 1;
    for other in 0..stretches {
        if summaries[row.summaries + other * FIGURES] == whole.peak {
            stretch = stretch.min(other);
        }
    }
    let mut best = row.vocab - 1;
    #[unroll]
    for own in 0..OWN_COLUMNS {
        let column = stretch * STRETCH + own * UNITS + UNIT_POS as usize;
        best = select(logit(logits, row, column) >= whole.peak, best.min(column), best);
    }
    usize::cast_from(-cube_max(-f32::cast_from(best)))
}

/// The first column at which the cumulative probability passes `uniform`. Only what has a
/// probability is ever taken, however the sums round.
#[cube]
fn drawn_column(
    logits: &Array<f32>,
    summaries: &Array<f32>,
    row: Row,
    whole: Whole,
    uniform: f32,
) -> usize {
    let mut left = uniform * whole.mass;
    let mut within = 0f32;
    let mut stretch = 0usize;
    for other in 0..row.vocab.div_ceil(STRETCH) {
        let at = row.summaries + other * FIGURES;
        let mass = (summaries[at] - whole.peak).exp() * summaries[at + 1];
        if left >= 0f32 && mass > 0f32 {
            stretch = other;
            within = left;
            left -= mass;
        }
    }

    let first = stretch * STRETCH + UNIT_POS as usize * OWN_COLUMNS;
    let mut weights = filled(OWN_COLUMNS, 0f32);
    let mut own_mass = 0f32;
    #[unroll]
    for own in 0..OWN_COLUMNS {
        weights[own] = (logit(logits, row, first + own) - whole.peak).exp();
        own_mass += weights[own];
    }
    let mut before = sum_before(own_mass);
    let mut last = 0usize;
    #[unroll]
    for own in 0..OWN_COLUMNS {
        last = select(before <= within && weights[own] > 0f32, first + own, last);
        before += weights[own];
    }
    usize::cast_from(cube_max(f32::cast_from(last)))
}

/// A cube for each row. It draws from the whole distribution, which a cut then overrules.
#[cube(launch)]
fn draw_kernel(
    logits: &Array<f32>,
    summaries: &Array<f32>,
    words: &Array<u32>,
    answers: &mut Array<u32>,
    first: usize,
    vocab: usize,
    answer_len: usize,
) {
    let row = row_at(words, first, CUBE_POS, vocab);
    let forced = words[row.fields + COLUMN];
    let uniform = f32::reinterpret(words[row.fields + UNIFORM]);
    await_inputs();
    let whole = whole_row(summaries, row);
    let mut column = forced as usize;
    if forced == NO_COLUMN {
        if uniform < 0f32 {
            column = best_column(logits, summaries, row, whole);
        } else {
            column = drawn_column(logits, summaries, row, whole, uniform);
        }
    }
    if UNIT_POS == 0 {
        let at = (first + CUBE_POS) * answer_len;
        let bits = u32::reinterpret(logprob(logits, row, whole, column));
        answers[at] = column as u32;
        answers[at + 1] = bits;
        answers[at + 2] = bits;
        answers[at + 3] = 0u32;
    }
}

/// The room in each answer for the likeliest columns. It has few values, so few kernels are compiled.
pub(in crate::gpu) fn list_room(questions: &[Question]) -> usize {
    match questions.iter().map(Question::listed).max().unwrap_or(0) {
        0 => 0,
        1..=64 => 64,
        most => most.next_multiple_of(1024),
    }
}

pub(in crate::gpu) fn answer_len(list_room: usize) -> usize {
    ANSWER_WORDS + 2 * list_room
}

/// An answer for each row of `hidden`, by way of a buffer for the logits of `logit_rows` rows.
pub(in crate::gpu) fn answer<R: GpuRuntime>(
    hidden: &Dense<R>,
    questions: &Questions<R>,
    list_room: usize,
    logit_rows: usize,
) -> Dense<R> {
    let answers = hidden.beside([hidden.rows, answer_len(list_room)], DType::U32);
    for chunk in chunks(hidden, questions, logit_rows) {
        draw_kernel::launch(
            answers.client(),
            grid(chunk.rows.len()),
            cube(UNITS),
            chunk.logits.arg(),
            chunk.summaries.arg(),
            questions.words.arg(),
            answers.arg(),
            chunk.rows.start,
            chunk.logits.cols,
            answers.cols,
        );
        if list_room > 0 {
            cut_kernel::launch(
                answers.client(),
                grid(chunk.rows.len()),
                cube(UNITS),
                chunk.logits.arg(),
                chunk.summaries.arg(),
                questions.words.arg(),
                answers.arg(),
                chunk.rows.start,
                chunk.logits.cols,
                list_room,
            );
        }
    }
    answers
}

/// `token` gives the token of a column.
pub(in crate::gpu) fn read_answer(
    answer: &[u32],
    draw: &Draw,
    question: &Question,
    token: impl Fn(u32) -> u32,
) -> Drawn {
    let [logprob, uncut] = [answer[1], answer[2]].map(f32::from_bits);
    if !uncut.is_finite() {
        return Drawn { logprob: f32::NAN, ..Default::default() };
    }
    let likeliest = &answer[ANSWER_WORDS..].as_chunks::<2>().0[..question.listed()];
    let kept = (answer[3] > 0).then(|| {
        let survivors = &likeliest[..answer[3] as usize];
        let mut kept = Vec::from_iter(survivors.iter().map(|&[column, _]| token(column)));
        kept.sort_unstable();
        kept
    });
    let ranking = draw.ranks.map(|ranks| {
        let best = likeliest.iter().take(ranks);
        let best = best.map(|&[column, bits]| (token(column), f32::from_bits(bits)));
        Ranking { logprob: uncut, best: best.collect() }
    });
    Drawn { token: token(answer[0]), logprob, kept, ranking }
}

pub(in crate::gpu) fn sample<R: GpuRuntime>(
    hidden: &Dense<R>,
    head: &Weight<R>,
    draws: &[Draw],
) -> Vec<Drawn> {
    let asked = Vec::from_iter(draws.iter().map(|draw| Question::of_draw(draw, head.matrix.rows)));
    let (questions, tokens) = Questions::upload(&asked, head);
    let answers = answer(hidden, &questions, list_room(&asked), chunk_rows(head).min(hidden.rows));
    let token = |column| tokens.as_ref().map_or(column, |tokens| tokens[column as usize]);
    let words = answers.read_words();
    let rows = words.chunks(answers.cols).zip(draws).zip(&asked);
    rows.map(|((answer, draw), question)| read_answer(answer, draw, question, token)).collect()
}
