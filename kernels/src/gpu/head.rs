//! The output head: log-probabilities a chunk of rows at a time, their scores and derivatives.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use burn::tensor::{DType, Tensor};
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::buffer::{Dense, UNITS, cube, grid, spread};
use super::linear::gather;
use super::product::product;
use super::reduce::{cube_max, cube_sum};
use super::{Gpu, memory};
use crate::{Derivatives, Matrix, Scores, Target, gpu_logit_rows};

/// The logit of a token that is not allowed. It is finite, so that `0 * BANNED` is 0.
const BANNED: f32 = -1e30;
/// Words for each row: where its allowed set starts, its length, a token, and 1 / temperature.
const FIELDS: usize = 4;
pub(super) const NO_TOKEN: u32 = u32::MAX;

/// The distribution of one row, and the token whose log-probability is wanted.
pub(super) struct Row<'a> {
    pub(super) allowed: Option<&'a Arc<[u32]>>,
    pub(super) temperature: f32,
    pub(super) token: Option<u32>,
}

/// The log-probabilities of consecutive rows.
pub(super) struct Chunk<R: CubeRuntime> {
    pub(super) rows: Range<usize>,
    pub(super) logprobs: Dense<R>,
    /// `[rows, 2]`: the log-probability of each row's token, and its entropy.
    scores: Dense<R>,
    fields: Dense<R>,
    /// The rows of the head that the columns stand for.
    weights: Dense<R>,
    /// The token of each column, unless they are the whole vocabulary.
    tokens: Option<Vec<u32>>,
}

impl<R: CubeRuntime> Chunk<R> {
    pub(super) fn token(&self, column: u32) -> u32 {
        self.tokens
            .as_ref()
            .map_or(column, |tokens| tokens[(column as usize).min(tokens.len() - 1)])
    }

    pub(super) fn column(&self, token: u32) -> u32 {
        column(self.tokens.as_deref(), token)
    }
}

fn column(tokens: Option<&[u32]>, token: u32) -> u32 {
    tokens.map_or(token, |tokens| tokens.partition_point(|&other| other < token) as u32)
}

#[cube]
fn contains(words: &Array<u32>, start: usize, len: usize, token: u32) -> bool {
    let mut low = start;
    let mut high = start + len - 1;
    while low < high {
        let middle = (low + high) / 2;
        if words[middle] < token {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    words[low] == token
}

/// Turns logits into log-probabilities, a cube for each row. A unit reads only what it wrote.
#[cube(launch)]
fn normalise_kernel(
    logits: &mut Array<f32>,
    fields: &Array<u32>,
    scores: &mut Array<f32>,
    vocab: usize,
) {
    let (start, at) = (CUBE_POS * vocab, CUBE_POS * FIELDS);
    let (set, set_len) = (fields[at] as usize, fields[at + 1] as usize);
    let inverse_temperature = f32::reinterpret(fields[at + 3]);
    let mut best = f32::new(BANNED);
    for i in range_stepped(UNIT_POS as usize, vocab, UNITS) {
        let mut logit = logits[start + i] * inverse_temperature;
        if set_len > 0 {
            logit = select(contains(fields, set, set_len, i as u32), logit, f32::new(BANNED));
        }
        logits[start + i] = logit;
        best = best.max(logit);
    }
    let peak = cube_max(best);
    let mut mass = 0f32;
    let mut moment = 0f32;
    for i in range_stepped(UNIT_POS as usize, vocab, UNITS) {
        let below = logits[start + i] - peak;
        let weight = below.exp();
        mass += weight;
        moment += weight * below;
    }
    let total = cube_sum(mass);
    let entropy = total.ln() - cube_sum(moment) / total;
    for i in range_stepped(UNIT_POS as usize, vocab, UNITS) {
        let logprob = logits[start + i] - peak - total.ln();
        logits[start + i] = logprob;
        if i as u32 == fields[at + 2] {
            scores[2 * CUBE_POS] = logprob;
            scores[2 * CUBE_POS + 1] = entropy;
        }
    }
}

/// All that the rows allow, if that is a small part of the vocabulary.
fn few_tokens(rows: &[Row], vocab: usize) -> Option<Vec<u32>> {
    let (mut tokens, mut last) = (BTreeSet::new(), None);
    for row in rows {
        let set = row.allowed?;
        if last.replace(set) != Some(set) {
            tokens.extend(set.iter());
        }
        if tokens.len() > vocab / 4 {
            return None;
        }
    }
    Some(Vec::from_iter(tokens))
}

fn fields(rows: &[Row], tokens: Option<&[u32]>) -> Vec<u32> {
    let (mut words, mut starts) = (vec![0; rows.len() * FIELDS], HashMap::new());
    for (index, row) in rows.iter().enumerate() {
        let set = row.allowed.map_or(&[][..], |set| set);
        let start = *starts.entry(set).or_insert_with(|| {
            words.extend(set.iter().map(|&token| column(tokens, token)));
            (words.len() - set.len()) as u32
        });
        let token = row.token.map_or(NO_TOKEN, |token| column(tokens, token));
        let own = [start, set.len() as u32, token, row.temperature.recip().to_bits()];
        words[index * FIELDS..][..FIELDS].copy_from_slice(&own);
    }
    words
}

pub(super) fn chunks<'a, R: CubeRuntime>(
    hidden: Matrix<Gpu<R>>,
    head: &'a Dense<R>,
    rows: &'a [Row],
) -> impl Iterator<Item = Chunk<R>> + 'a {
    let largest_buffer = head.client().properties().memory.max_page_size as usize;
    let rows_in_a_buffer = (largest_buffer / (head.rows * size_of::<f32>())).max(1);
    let size = gpu_logit_rows(head.rows).min(1 << rows_in_a_buffer.ilog2());
    rows.chunks(size).enumerate().map(move |(index, rows)| {
        if index > 0 {
            // This chunk may have another size than the last, whose buffers would then lie idle.
            memory::release::<R>(head.device());
        }
        let inputs = Dense::new(hidden.clone().narrow(0, index * size, rows.len()));
        let tokens = few_tokens(rows, head.rows);
        let weights = tokens.clone().map_or(head.clone(), |mut ids| {
            // Few sizes, so that few products are compiled. No set has the added columns.
            ids.resize(ids.len().next_power_of_two().max(16), 0);
            gather(head, &ids)
        });
        let logprobs = product(inputs.plain(), weights.transposed(), DType::F32);
        let fields = head.words(&fields(rows, tokens.as_deref()));
        let scores = head.beside([rows.len(), 2], DType::F32);
        normalise_kernel::launch(
            head.client(),
            grid(rows.len()),
            cube(UNITS),
            logprobs.arg(),
            fields.arg(),
            scores.arg(),
            logprobs.cols,
        );
        let rows = index * size..index * size + rows.len();
        Chunk { rows, logprobs, scores, fields, weights, tokens }
    })
}

/// The derivative of each row's log-probability, or of its entropy, by its logits.
#[cube(launch)]
fn slope_kernel<E: Float>(
    logprobs: &Array<f32>,
    fields: &Array<u32>,
    scores: &Array<f32>,
    out: &mut Array<E>,
    len: usize,
    vocab: usize,
    #[comptime] of_entropy: bool,
    #[define(E)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < len {
        let (row, logprob) = (ABSOLUTE_POS / vocab, logprobs[ABSOLUTE_POS]);
        let slope = if of_entropy {
            -logprob.exp() * (logprob + scores[2 * row + 1])
        } else {
            let is_token = (ABSOLUTE_POS % vocab) as u32 == fields[row * FIELDS + 2];
            select(is_token, 1f32, 0f32) - logprob.exp()
        };
        out[ABSOLUTE_POS] = E::cast_from(slope * f32::reinterpret(fields[row * FIELDS + 3]));
    }
}

fn derivative<R: CubeRuntime>(chunk: &Chunk<R>, of_entropy: bool) -> Matrix<Gpu<R>> {
    let Chunk { logprobs, weights, .. } = chunk;
    let slopes = logprobs.beside([logprobs.rows, logprobs.cols], weights.dtype());
    slope_kernel::launch(
        slopes.client(),
        spread(slopes.len()),
        cube(UNITS),
        logprobs.arg(),
        chunk.fields.arg(),
        chunk.scores.arg(),
        slopes.arg(),
        slopes.len(),
        slopes.cols,
        of_entropy,
        slopes.storage(),
    );
    product(slopes.plain(), weights.plain(), DType::F32).matrix()
}

pub(super) fn score<R: CubeRuntime>(
    hidden: Matrix<Gpu<R>>,
    head: &Dense<R>,
    targets: &[Target],
    wanted: Derivatives,
) -> Scores<Gpu<R>> {
    let rows = Vec::from_iter(targets.iter().map(|target| Row {
        allowed: target.allowed.as_ref(),
        temperature: target.temperature,
        token: Some(target.token),
    }));
    let (mut values, mut derivatives) = (Vec::new(), vec![Vec::new(); wanted as usize]);
    // In training, the logits take turns with the layers' passing tensors.
    let make_room = || {
        if wanted != Derivatives::None {
            memory::release::<R>(head.device());
        }
    };
    make_room();
    for chunk in chunks(hidden, head, &rows) {
        for (column, parts) in derivatives.iter_mut().enumerate() {
            parts.push(derivative(&chunk, column == 1));
        }
        // While the logits are alive, a pass has the most in use.
        memory::peaks::<R>(head.device());
        values.push(chunk.scores.matrix());
    }
    let join = |parts| Tensor::cat(parts, 0);
    let derivatives = derivatives.into_iter().map(join).collect();
    let values = join(values);
    make_room();
    Scores { values, derivatives }
}
