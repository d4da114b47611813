//! Decode steps that are recorded once and then replayed: one upload, one launch and one wait.
//!
//! A step is padded to one of a few numbers of rows. All else that changes from step to step is in
//! its words, which go to the buffer that the recorded kernels read.

use std::collections::HashMap;

use burn::tensor::DType;

use super::batch::{Batch, Sections, Words};
use super::buffer::{Dense, place_words};
use super::head::questions::{self, FIELDS, Question, Questions};
use super::head::{chunk_rows, sampling};
use super::runtime::Recording;
use super::weight::Weight;
use super::{Gpu, GpuRuntime, memory};
use crate::{Decoded, Draw, Matrix, REPLAYED_ROWS, Rows};

/// A recording has room for this many times the words of its first step, since contexts grow.
const GROWTH: usize = 4;
const LEAST_WORDS: usize = 1 << 16;
/// Its buffer is kept for good, so a step with more is not replayed.
const MOST_WORDS: usize = 1 << 21;

/// By their rows, and by the room for the likeliest tokens in each answer.
#[derive(Default)]
pub struct Replays(HashMap<[usize; 2], Replay>);

struct Replay {
    recording: Box<dyn Recording>,
    most_words: usize,
}

pub(super) type Forward<'a, R> = dyn FnMut(&Batch<R>) -> Matrix<Gpu<R>> + Send + 'a;

/// `None` if such a step is not replayed.
pub(super) fn decode<R: GpuRuntime>(
    replays: &mut Replays,
    rows: Rows,
    head: &Weight<R>,
    draws: &[Draw],
    forward: &mut Forward<R>,
) -> Option<Decoded> {
    let record = R::RECORD.filter(|_| rows.are_all_outputs() && !draws.is_empty())?;
    // All recordings ask for the same buffer for their logits, so that they share one.
    let logit_rows = chunk_rows(head).min(REPLAYED_ROWS[REPLAYED_ROWS.len() - 1]);
    let padded = REPLAYED_ROWS.into_iter().find(|&padded| padded >= draws.len())?;
    let device = head.matrix.device();

    let padding = Draw::default();
    let all = draws.iter().chain(std::iter::repeat(&padding)).take(padded);
    let asked = Vec::from_iter(all.map(|draw| Question::of_draw(draw, head.matrix.rows)));
    let list_room = sampling::list_room(&asked);
    let mut words = Words::default();
    words.reserve(padded * FIELDS);
    let sections = Sections::paged::<R>(&mut words, rows, Some(padded), device);
    questions::write(&mut words, &asked, None);
    if words.len() > MOST_WORDS {
        return None;
    }

    // Any routes come before the answers, so that one download has both.
    let routes_len = sections.recorded_routes();
    let mut step = |words: &Dense<R>, logit_rows| {
        let batch = Batch::of_words(words.clone(), sections);
        let hidden = Dense::new(forward(&batch));
        let questions = Questions { words: words.clone(), head: head.clone() };
        let answers = sampling::answer(&hidden, &questions, list_room, logit_rows);
        let Some(routes) = &batch.routes_taken else { return answers };
        let both = answers.beside([1, routes_len + answers.len()], DType::U32);
        place_words(routes, &both, 0);
        place_words(&answers, &both, routes_len);
        both
    };
    let answer_len = sampling::answer_len(list_room);
    let key = [padded, list_room];
    let answers = match replays.0.get(&key).filter(|replay| replay.most_words >= words.len()) {
        Some(replay) => replay.recording.replay(&words.0, routes_len + draws.len() * answer_len),
        None => {
            // The first step runs plainly, so that all compiling and tuning is over.
            memory::release::<R>(device);
            let answers = step(&Dense::words(device, &words.0), logit_rows.min(padded));
            let answers = answers.read_words();
            let most_words =
                (GROWTH * words.len()).next_power_of_two().clamp(LEAST_WORDS, MOST_WORDS);
            let recording = record(device, &mut || {
                let words = Dense::empty(device, [1, most_words], DType::U32);
                let answers = step(&words, logit_rows);
                [words.tensor.handle, answers.tensor.handle]
            });
            replays.0.insert(key, Replay { recording, most_words });
            answers
        }
    };
    let routes = &answers[..routes_len / padded * draws.len()];
    let rows = answers[routes_len..].chunks(answer_len).zip(draws).zip(&asked);
    let read = |((answer, draw), question)| sampling::read_answer(answer, draw, question, |id| id);
    Some(Decoded {
        drawn: rows.map(read).collect(),
        routes: routes.iter().map(|&expert| expert as u16).collect(),
    })
}
