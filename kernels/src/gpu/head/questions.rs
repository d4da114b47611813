//! What is asked of each row of the head, as words: a few fields for each row, and then the sets of
//! tokens that the rows allow.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use burn_cubecl::CubeRuntime;

use crate::gpu::batch::Words;
use crate::gpu::buffer::Dense;
use crate::gpu::gather::gather;
use crate::gpu::weight::Weight;
use crate::{Draw, Target};

/// Where the row's sorted set of allowed columns starts, and its length, which is 0 if all are.
pub(super) const SET: usize = 0;
pub(super) const SET_LEN: usize = 1;
/// The column to score or to force, or [`NO_COLUMN`].
pub(super) const COLUMN: usize = 2;
pub(super) const INVERSE_TEMPERATURE: usize = 3;
/// The random number. It is negative for a greedy draw.
pub(super) const UNIFORM: usize = 4;
/// How many of the likeliest columns to list.
pub(super) const LISTED: usize = 5;
/// The most that survive the cut, or 0 if there is none.
pub(super) const LIMIT: usize = 6;
pub(super) const TOP_P: usize = 7;
/// 1 if top-p is a share of what top-k leaves, and 0 if of the whole.
pub(super) const HAS_TOP_K: usize = 8;
pub(in crate::gpu) const FIELDS: usize = 9;

pub(super) const NO_COLUMN: u32 = u32::MAX;
/// This is as good as greedy, and leaves every logit far above that of a banned token.
const LEAST_TEMPERATURE: f32 = 1e-15;
/// A top-p that cuts nothing, however the sums round.
const KEEP_ALL: f32 = 2.0;

/// One row's fields, before tokens are turned into columns.
pub(in crate::gpu) struct Question<'a> {
    allowed: Option<&'a Arc<[u32]>>,
    token: Option<u32>,
    fields: [u32; FIELDS],
}

impl<'a> Question<'a> {
    fn new(allowed: Option<&'a Arc<[u32]>>, token: Option<u32>, temperature: f32) -> Self {
        let mut fields = [0; FIELDS];
        fields[INVERSE_TEMPERATURE] = temperature.max(LEAST_TEMPERATURE).recip().to_bits();
        Self { allowed, token, fields }
    }

    pub(super) fn of_target(target: &'a Target) -> Self {
        Self::new(target.allowed.as_ref(), Some(target.token), target.temperature)
    }

    pub(in crate::gpu) fn of_draw(draw: &'a Draw, vocab: usize) -> Self {
        let is_greedy = draw.temperature == 0.0;
        let temperature = if is_greedy { 1.0 } else { draw.temperature };
        let mut question = Self::new(draw.allowed.as_ref(), draw.forced, temperature);
        let fields = &mut question.fields;
        fields[UNIFORM] = if is_greedy { -1.0 } else { draw.uniform as f32 }.to_bits();
        let choices = draw.allowed.as_ref().map_or(vocab, |set| set.len());
        if let Some(cut) = draw.cut.filter(|_| draw.forced.is_none() && !is_greedy) {
            fields[LIMIT] = cut.limit().min(choices) as u32;
            fields[TOP_P] = cut.top_p.unwrap_or(KEEP_ALL).to_bits();
            fields[HAS_TOP_K] = cut.top_k.is_some().into();
        }
        fields[LISTED] = fields[LIMIT].max(draw.ranks.unwrap_or(0).min(choices) as u32);
        question
    }

    pub(super) fn listed(&self) -> usize {
        self.fields[LISTED] as usize
    }
}

/// Fills in the fields, which have their room at the start of `words`, and appends the sets.
/// `tokens` are those of the head's columns, if they are not the whole vocabulary.
pub(in crate::gpu) fn write(words: &mut Words, questions: &[Question], tokens: Option<&[u32]>) {
    let column = |token: u32| match tokens {
        Some(tokens) => tokens.partition_point(|&other| other < token),
        None => token as usize,
    };
    // Neighbours often share a set, which is then not even hashed.
    let mut starts = HashMap::new();
    let mut row = 0;
    for neighbours in questions.chunk_by(|a, b| a.allowed == b.allowed) {
        let set = neighbours[0].allowed.map_or(&[][..], |set| set);
        let append = || words.append(set.iter().map(|&token| column(token)));
        let start = *starts.entry(set).or_insert_with(append);
        for question in neighbours {
            let fields = &mut words.0[row * FIELDS..][..FIELDS];
            fields.copy_from_slice(&question.fields);
            fields[SET] = start as u32;
            fields[SET_LEN] = set.len() as u32;
            fields[COLUMN] = question.token.map_or(NO_COLUMN, |token| column(token) as u32);
            row += 1;
        }
    }
}

/// All that the rows allow, if that is a small part of the vocabulary.
fn few_tokens(questions: &[Question], vocab: usize) -> Option<Vec<u32>> {
    let mut tokens = BTreeSet::new();
    for neighbours in questions.chunk_by(|a, b| a.allowed == b.allowed) {
        tokens.extend(neighbours[0].allowed?.iter());
        if tokens.len() > vocab / 4 {
            return None;
        }
    }
    Some(Vec::from_iter(tokens))
}

/// Questions on the device.
pub(in crate::gpu) struct Questions<R: CubeRuntime> {
    pub(in crate::gpu) words: Dense<R>,
    /// The rows of the head that the columns stand for.
    pub(in crate::gpu) head: Weight<R>,
}

impl<R: CubeRuntime> Questions<R> {
    /// Also returns the token of each column, unless they are the whole vocabulary.
    pub(super) fn upload(questions: &[Question], head: &Weight<R>) -> (Self, Option<Vec<u32>>) {
        let tokens = few_tokens(questions, head.matrix.rows);
        let mut words = Words::default();
        words.reserve(questions.len() * FIELDS);
        write(&mut words, questions, tokens.as_deref());
        // Few sizes, so that few products are compiled. No set has the added columns.
        let chosen = tokens.as_ref().map(|tokens| {
            let count = tokens.len().next_power_of_two().max(64);
            (words.append_padded(tokens.iter().map(|&token| token as usize), count, 0), count)
        });
        let words = Dense::words(head.matrix.device(), &words.0);
        let matrix = match chosen {
            Some((ids, count)) => gather(&head.matrix, &words, ids, count, 1.0),
            None => head.matrix.clone(),
        };
        (Self { words, head: Weight { matrix, ..head.clone() } }, tokens)
    }
}
