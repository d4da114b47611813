//! Lists a row's likeliest columns, cuts them by top-k and top-p, and draws among the survivors.
//!
//! Columns are ordered by *rarity*, which is a log-probability as a whole number, and then by
//! column. Bisection finds the last that is listed, so the row is never sorted. To keep that short
//! it runs twice: first over the best of each of many subsets of the row, which bounds the answer,
//! and then over the few columns within that bound.

use cubecl::prelude::*;

use super::questions::{HAS_TOP_K, LIMIT, LISTED, TOP_P, UNIFORM};
use super::sampling::{ANSWER_WORDS, answer_len};
use super::summary::{BANNED, OWN_COLUMNS, Row, STRETCH, Whole, logprob, row_at, whole_row};
use crate::gpu::buffer::UNITS;
use crate::gpu::directive::await_inputs;
use crate::gpu::reduce::{cube_max, cube_sum, sum_before};

const SIGN: u32 = 0x8000_0000;
/// The candidates that a unit can remember. One with more goes through all its columns.
const REMEMBERED: usize = 32;

#[cube]
fn rarity(logits: &Array<f32>, row: Row, whole: Whole, column: usize) -> u32 {
    u32::reinterpret(logprob(logits, row, whole, column).min(0f32)) & comptime!(!SIGN)
}

#[cube]
fn logprob_of(rarity: u32) -> f32 {
    f32::reinterpret(rarity | SIGN)
}

#[cube]
fn one_if(condition: bool) -> f32 {
    select(condition, 1f32, 0f32)
}

#[cube]
fn comes_before(rarity: u32, column: u32, other_rarity: u32, other_column: u32) -> bool {
    rarity < other_rarity || (rarity == other_rarity && column < other_column)
}

/// A rarity that at least `count` columns do not exceed.
#[cube]
fn bound(logits: &Array<f32>, row: Row, whole: Whole, count: f32) -> u32 {
    let mut bests = Array::<u32>::new(OWN_COLUMNS);
    #[unroll]
    for own in 0..OWN_COLUMNS {
        bests[own] = SIGN;
    }
    for first in range_stepped(UNIT_POS as usize, row.vocab, STRETCH) {
        #[unroll]
        for own in 0..OWN_COLUMNS {
            bests[own] = bests[own].min(rarity(logits, row, whole, first + own * UNITS));
        }
    }
    let mut found = 0u32;
    for bit in 0..31u32 {
        let trial = found | (0x4000_0000u32 >> bit);
        let mut likelier = 0f32;
        #[unroll]
        for own in 0..OWN_COLUMNS {
            likelier += one_if(bests[own] < trial);
        }
        found = select(cube_sum(likelier) < count, trial, found);
    }
    // Where few columns are allowed, too few subsets may have one. No banned column is ever listed.
    min(found, comptime!((-BANNED / 2.0).to_bits()))
}

/// Those of a unit's columns that may be listed.
#[derive(CubeType)]
struct Candidates {
    remembered: Array<u32>,
    are_remembered: bool,
    count: usize,
}

#[cube]
fn candidates(logits: &Array<f32>, row: Row, whole: Whole, bound: u32) -> Candidates {
    let mut remembered = Array::<u32>::new(REMEMBERED);
    let mut count = 0usize;
    for first in range_stepped(UNIT_POS as usize, row.vocab, STRETCH) {
        let mut rarities = Array::<u32>::new(OWN_COLUMNS);
        #[unroll]
        for own in 0..OWN_COLUMNS {
            rarities[own] = rarity(logits, row, whole, first + own * UNITS);
        }
        #[unroll]
        for own in 0..OWN_COLUMNS {
            if rarities[own] <= bound {
                remembered[min(count, REMEMBERED - 1)] = (first + own * UNITS) as u32;
                count += 1;
            }
        }
    }
    let are_remembered = count <= REMEMBERED;
    let all = row.vocab.div_ceil(UNITS);
    Candidates { remembered, are_remembered, count: select(are_remembered, count, all) }
}

#[cube]
fn candidate(own: &Candidates, index: usize) -> u32 {
    let remembered = own.remembered[index.min(REMEMBERED - 1)];
    select(own.are_remembered, remembered, (index * UNITS) as u32 + UNIT_POS)
}

/// How many of this unit's candidates come before a rarity and a column.
#[cube]
fn count_before(
    logits: &Array<f32>,
    row: Row,
    whole: Whole,
    own: &Candidates,
    end_rarity: u32,
    end_column: u32,
) -> f32 {
    let mut count = 0f32;
    for index in 0..own.count {
        let column = candidate(own, index);
        let rarity = rarity(logits, row, whole, column as usize);
        count += one_if(comes_before(rarity, column, end_rarity, end_column));
    }
    count
}

/// Writes the row's `count` likeliest columns and their rarities, in no order.
#[cube]
fn select_likeliest(
    columns: &mut SharedMemory<u32>,
    rarities: &mut SharedMemory<u32>,
    logits: &Array<f32>,
    row: Row,
    whole: Whole,
    count: f32,
) {
    let own = candidates(logits, row, whole, bound(logits, row, whole, count));
    let mut end_rarity = 0u32;
    for bit in 0..31u32 {
        let trial = end_rarity | (0x4000_0000u32 >> bit);
        let before = cube_sum(count_before(logits, row, whole, &own, trial, 0u32));
        end_rarity = select(before < count, trial, end_rarity);
    }
    let mut end_column = SIGN.runtime();
    if cube_sum(count_before(logits, row, whole, &own, end_rarity, end_column)) > count {
        // The last place is tied.
        end_column = 0u32;
        for bit in 0..24u32 {
            let trial = end_column | (0x80_0000u32 >> bit);
            let before = cube_sum(count_before(logits, row, whole, &own, end_rarity, trial));
            end_column = select(before <= count, trial, end_column);
        }
    }
    let selected = count_before(logits, row, whole, &own, end_rarity, end_column);
    let mut place = usize::cast_from(sum_before(selected));
    for index in 0..own.count {
        let column = candidate(&own, index);
        let rarity = rarity(logits, row, whole, column as usize);
        if comes_before(rarity, column, end_rarity, end_column) {
            columns[place] = column;
            rarities[place] = rarity;
            place += 1;
        }
    }
    sync_cube();
}

/// Puts the first `count` in order: each goes to the place that says how many come before it.
#[cube]
fn sort(
    columns: &mut SharedMemory<u32>,
    rarities: &mut SharedMemory<u32>,
    count: usize,
    #[comptime] turns: usize,
) {
    let mut own_columns = Array::<u32>::new(turns);
    let mut own_rarities = Array::<u32>::new(turns);
    let mut places = Array::<usize>::new(turns);
    #[unroll]
    for turn in 0..turns {
        let index = (turn * UNITS + UNIT_POS as usize).min(count - 1);
        own_columns[turn] = columns[index];
        own_rarities[turn] = rarities[index];
        places[turn] = 0usize;
    }
    for other in 0..count {
        let rarity = rarities[other];
        let column = columns[other];
        #[unroll]
        for turn in 0..turns {
            let is_before = comes_before(rarity, column, own_rarities[turn], own_columns[turn]);
            places[turn] += usize::cast_from(is_before);
        }
    }
    sync_cube();
    #[unroll]
    for turn in 0..turns {
        if (turn * UNITS + UNIT_POS as usize) < count {
            columns[places[turn]] = own_columns[turn];
            rarities[places[turn]] = own_rarities[turn];
        }
    }
    sync_cube();
}

/// The probability of each of this unit's `turns` consecutive places, or 0 from `end` on.
#[cube]
fn own_shares(rarities: &SharedMemory<u32>, end: usize, #[comptime] turns: usize) -> Array<f32> {
    let mut shares = Array::<f32>::new(turns);
    #[unroll]
    for turn in 0..turns {
        let place = UNIT_POS as usize * turns + turn;
        shares[turn] = select(place < end, logprob_of(rarities[place.min(end - 1)]).exp(), 0f32);
    }
    shares
}

#[cube]
fn sum_of(values: &Array<f32>, #[comptime] len: usize) -> f32 {
    let mut sum = 0f32;
    #[unroll]
    for i in 0..len {
        sum += values[i];
    }
    sum
}

/// How many of the sorted list survive the row's cut.
#[cube]
fn survivors(
    rarities: &SharedMemory<u32>,
    words: &Array<u32>,
    row: Row,
    #[comptime] turns: usize,
) -> usize {
    let limit = words[row.fields + LIMIT] as usize;
    let shares = own_shares(rarities, limit, turns);
    let own = sum_of(&shares, turns);
    let total = select(words[row.fields + HAS_TOP_K] == 1, cube_sum(own), 1f32);
    let wanted = f32::reinterpret(words[row.fields + TOP_P]) * total;
    let mut before = sum_before(own);
    let mut kept = 0f32;
    #[unroll]
    for turn in 0..turns {
        kept += one_if((UNIT_POS as usize * turns + turn) < limit && before < wanted);
        before += shares[turn];
    }
    usize::cast_from(cube_sum(kept)).max(1usize)
}

/// The column that is drawn when the survivors are taken in the order of their columns, as the CPU
/// takes them. `within` is the random number times their mass.
#[cube]
fn drawn_survivor(
    columns: &SharedMemory<u32>,
    rarities: &SharedMemory<u32>,
    kept: usize,
    within: f32,
    #[comptime] turns: usize,
) -> usize {
    let shares = own_shares(rarities, kept, turns);
    let mut own_columns = Array::<u32>::new(turns);
    let mut before = Array::<f32>::new(turns);
    #[unroll]
    for turn in 0..turns {
        own_columns[turn] = columns[(UNIT_POS as usize * turns + turn).min(kept - 1)];
        before[turn] = 0f32;
    }
    for other in 0..kept {
        let share = logprob_of(rarities[other]).exp();
        #[unroll]
        for turn in 0..turns {
            before[turn] += select(columns[other] < own_columns[turn], share, 0f32);
        }
    }
    let mut last = 0u32;
    #[unroll]
    for turn in 0..turns {
        let is_reached = shares[turn] > 0f32 && before[turn] <= within;
        last = select(is_reached, max(last, own_columns[turn]), last);
    }
    usize::cast_from(cube_max(f32::cast_from(last)))
}

/// A cube for each row. Its answer has `room` for so many of the likeliest columns.
#[cube(launch)]
pub(super) fn cut_kernel(
    logits: &Array<f32>,
    summaries: &Array<f32>,
    words: &Array<u32>,
    answers: &mut Array<u32>,
    first: usize,
    vocab: usize,
    #[comptime] room: usize,
) {
    let row = row_at(words, first, CUBE_POS, vocab);
    let listed = words[row.fields + LISTED] as usize;
    await_inputs();
    let whole = whole_row(summaries, row);
    // Where a logit is not finite, the draw has said so already.
    if listed == 0 || whole.mass.is_nan() {
        terminate!();
    }
    let turns = comptime!(room.div_ceil(UNITS));
    let mut columns = SharedMemory::<u32>::new(room);
    let mut rarities = SharedMemory::<u32>::new(room);
    select_likeliest(&mut columns, &mut rarities, logits, row, whole, f32::cast_from(listed));
    sort(&mut columns, &mut rarities, listed, turns);
    let at = (first + CUBE_POS) * comptime!(answer_len(room));
    for place in range_stepped(UNIT_POS as usize, listed, UNITS) {
        answers[at + ANSWER_WORDS + 2 * place] = columns[place];
        answers[at + ANSWER_WORDS + 2 * place + 1] = rarities[place] | SIGN;
    }

    if words[row.fields + LIMIT] > 0 {
        let kept = survivors(&rarities, words, row, turns);
        let mass = cube_sum(sum_of(&own_shares(&rarities, kept, turns), turns));
        let within = f32::reinterpret(words[row.fields + UNIFORM]) * mass;
        let column = drawn_survivor(&columns, &rarities, kept, within, turns);
        if UNIT_POS == 0 {
            let uncut = logprob(logits, row, whole, column);
            // A lone survivor is certain, however the logarithm of its mass rounds.
            let cut = select(kept == 1, 0f32, (uncut - mass.ln()).min(0f32));
            answers[at] = column as u32;
            answers[at + 1] = u32::reinterpret(cut);
            answers[at + 2] = u32::reinterpret(uncut);
            answers[at + 3] = kept as u32;
        }
    }
}
