//! Drawing tokens on the device. Only the draws come back and, for a row with a top-k or top-p cut
//! or a ranking, the few likeliest tokens that its caller is to be told about.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::Gpu;
use super::buffer::{Dense, UNITS, cube, grid};
use super::head::{self, Chunk, NO_TOKEN, Row};
use super::reduce::cube_sum;
use crate::cpu::{cut_and_draw, ranking};
use crate::{Draw, Drawn, Matrix};

/// In place of a random number.
const GREEDY: f32 = -1.0;

/// A cube for each row, and a stretch of it for each unit. `orders` has a row's random number and
/// its forced column; `out` gets the column and its log-probability.
#[cube(launch)]
fn draw_kernel(logprobs: &Array<f32>, orders: &Array<u32>, out: &mut Array<u32>, vocab: usize) {
    let (start, unit, stretch) = (CUBE_POS * vocab, UNIT_POS as usize, vocab.div_ceil(UNITS));
    let mut masses = SharedMemory::<f32>::new(UNITS);
    let mut bests = SharedMemory::<u32>::new(UNITS);
    let mut mass = 0f32;
    let mut best = (unit * stretch).min(vocab - 1);
    for i in unit * stretch..((unit + 1) * stretch).min(vocab) {
        mass += logprobs[start + i].exp();
        best = select(logprobs[start + i] > logprobs[start + best], i, best);
    }
    masses[unit] = mass;
    bests[unit] = best as u32;
    sync_cube();
    if unit == 0 {
        let (uniform, forced) = (f32::reinterpret(orders[2 * CUBE_POS]), orders[2 * CUBE_POS + 1]);
        let mut total = 0f32;
        for other in 0..UNITS {
            let rival = bests[other] as usize;
            best = select(logprobs[start + rival] > logprobs[start + best], rival, best);
            total += masses[other];
        }
        if forced != NO_TOKEN {
            best = forced as usize;
        } else if uniform >= 0f32 {
            // Only what has a probability is ever taken, however the sums round.
            let mut left = uniform * total;
            let mut within = 0f32;
            let mut first = 0usize;
            for other in 0..UNITS {
                if left >= 0f32 && masses[other] > 0f32 {
                    first = other * stretch;
                    within = left;
                    left -= masses[other];
                }
            }
            for i in first..(first + stretch).min(vocab) {
                let probability = logprobs[start + i].exp();
                if within >= 0f32 && probability > 0f32 {
                    best = i;
                    within -= probability;
                }
            }
        }
        out[2 * CUBE_POS] = best as u32;
        out[2 * CUBE_POS + 1] = u32::reinterpret(logprobs[start + best]);
    }
}

/// Orders log-probabilities as whole numbers, the likeliest lowest.
#[cube]
fn rarity(logprob: f32) -> u32 {
    u32::reinterpret(logprob) & 0x7fff_ffffu32
}

/// Writes each row's `counts` likeliest columns with their log-probabilities. Bisection finds the
/// last one's rarity, so nothing is sorted; ties go to the lower column.
#[cube(launch)]
fn likeliest_kernel(
    logprobs: &Array<f32>,
    counts: &Array<u32>,
    out: &mut Array<u32>,
    vocab: usize,
    room: usize,
) {
    let (start, unit, count) = (CUBE_POS * vocab, UNIT_POS as usize, counts[CUBE_POS]);
    if count == 0 {
        terminate!();
    }
    let mut limit = 0u32;
    for bit in 0..31u32 {
        let trial = limit | (0x4000_0000u32 >> bit);
        let mut likelier = 0f32;
        for i in range_stepped(unit, vocab, UNITS) {
            likelier += select(rarity(logprobs[start + i]) < trial, 1f32, 0f32);
        }
        limit = select(cube_sum(likelier) < f32::cast_from(count), trial, limit);
    }

    let stretch = vocab.div_ceil(UNITS);
    let end = ((unit + 1) * stretch).min(vocab);
    let mut found = SharedMemory::<u32>::new(2 * UNITS);
    let mut sure = 0u32;
    let mut tied = 0u32;
    for i in unit * stretch..end {
        sure += u32::cast_from(rarity(logprobs[start + i]) < limit);
        tied += u32::cast_from(rarity(logprobs[start + i]) == limit);
    }
    found[2 * unit] = sure;
    found[2 * unit + 1] = tied;
    sync_cube();
    let mut next_sure = 0u32;
    let mut next_tied = 0u32;
    for other in 0..UNITS {
        next_tied += found[2 * other];
        if other < unit {
            next_sure += found[2 * other];
            next_tied += found[2 * other + 1];
        }
    }
    for i in unit * stretch..end {
        let logprob = logprobs[start + i];
        let mut place = count;
        if rarity(logprob) < limit {
            place = next_sure;
            next_sure += 1;
        } else if rarity(logprob) == limit {
            place = next_tied;
            next_tied += 1;
        }
        if place < count {
            let at = 2 * (CUBE_POS * room + place as usize);
            out[at] = i as u32;
            out[at + 1] = u32::reinterpret(logprob);
        }
    }
}

/// Each row's likeliest tokens, in order of id, and their log-probabilities.
fn likeliest<R: CubeRuntime>(chunk: &Chunk<R>, counts: &[u32]) -> Vec<(Vec<u32>, Vec<f32>)> {
    let (logprobs, room) = (&chunk.logprobs, counts.iter().copied().max().unwrap_or(0) as usize);
    if room == 0 {
        return vec![Default::default(); counts.len()];
    }
    let out = logprobs.beside([counts.len(), 2 * room], DType::U32);
    likeliest_kernel::launch(
        out.client(),
        grid(counts.len()),
        cube(UNITS),
        logprobs.arg(),
        out.words(counts).arg(),
        out.arg(),
        logprobs.cols,
        room,
    );
    let row = |(words, &count): (&[u32], &u32)| {
        let mut pairs = words.as_chunks::<2>().0[..count as usize].to_vec();
        pairs.sort_unstable();
        pairs.iter().map(|&[column, bits]| (chunk.token(column), f32::from_bits(bits))).unzip()
    };
    out.read_words().chunks(2 * room).zip(counts).map(row).collect()
}

fn draw_chunk<R: CubeRuntime>(chunk: &Chunk<R>, draws: &[Draw]) -> Vec<Drawn> {
    let logprobs = &chunk.logprobs;
    let orders = Vec::from_iter(draws.iter().flat_map(|draw| {
        let uniform = if draw.temperature == 0.0 { GREEDY } else { draw.uniform as f32 };
        [uniform.to_bits(), draw.forced.map_or(NO_TOKEN, |token| chunk.column(token))]
    }));
    let out = logprobs.beside([draws.len(), 2], DType::U32);
    draw_kernel::launch(
        out.client(),
        grid(draws.len()),
        cube(UNITS),
        logprobs.arg(),
        out.words(&orders).arg(),
        out.arg(),
        logprobs.cols,
    );
    let cut_of = |draw: &Draw| draw.cut.filter(|_| draw.forced.is_none() && draw.temperature > 0.0);
    let counts = Vec::from_iter(draws.iter().map(|draw| {
        let wanted = cut_of(draw).map_or(0, |cut| cut.limit()).max(draw.ranks.unwrap_or(0));
        wanted.min(draw.allowed.as_ref().map_or(logprobs.cols, |set| set.len())) as u32
    }));
    let (candidates, words) = (likeliest(chunk, &counts), out.read_words());

    let rows = draws.iter().zip(candidates).zip(words.as_chunks().0);
    let finish = rows.map(|((draw, (tokens, likely)), &[column, bits])| {
        let mut uncut = f32::from_bits(bits);
        if !uncut.is_finite() {
            return Drawn { logprob: f32::NAN, ..Default::default() };
        }
        let mut drawn = Drawn { token: chunk.token(column), logprob: uncut, ..Default::default() };
        if let Some(cut) = cut_of(draw) {
            let (index, logprob, kept) = cut_and_draw(&likely, cut, draw.uniform);
            let kept = Some(kept.iter().map(|&index| tokens[index]).collect());
            (drawn, uncut) =
                (Drawn { token: tokens[index], logprob, kept, ranking: None }, likely[index]);
        }
        let ranking = draw.ranks.map(|ranks| ranking(&likely, ranks, uncut, |index| tokens[index]));
        Drawn { ranking, ..drawn }
    });
    finish.collect()
}

pub(super) fn sample<R: CubeRuntime>(
    hidden: Matrix<Gpu<R>>,
    head: &Dense<R>,
    draws: &[Draw],
) -> Vec<Drawn> {
    let rows = Vec::from_iter(draws.iter().map(|draw| Row {
        allowed: draw.allowed.as_ref(),
        temperature: if draw.temperature == 0.0 { 1.0 } else { draw.temperature },
        token: None,
    }));
    let chunks = head::chunks(hidden, head, &rows);
    chunks.flat_map(|chunk| draw_chunk(&chunk, &draws[chunk.rows.clone()])).collect()
}
