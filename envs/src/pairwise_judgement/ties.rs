//! RewardBench 2's Ties subset, where several answers can be right and each is rated alone.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::metrics::mean;
use rollcage_proto::judge::judged_part;

pub(super) const SUBSET: &str = "Ties";
/// It enters the arithmetic like any rating, as in the official scorer.
pub(super) const NO_RATING: i8 = -1;

/// The two rows with one number are a pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Key {
    /// Has one right answer.
    Reference(i64),
    /// Has several.
    Tied(i64),
}

impl Key {
    pub(super) fn parse(id: &str) -> Option<Self> {
        match id.split_once(':')? {
            ("ref", number) => number.parse().ok().map(Self::Reference),
            ("tied", number) => number.parse().ok().map(Self::Tied),
            _ => None,
        }
    }
}

/// The whole number from 1 to 10 that ends the reply.
pub(super) fn rating(reply: &str, thinking: bool) -> i8 {
    let judged = judged_part(reply, thinking).unwrap_or_default().trim_end();
    let last_word = judged.rsplit(|c: char| !c.is_alphanumeric() && c != '_').next();
    (1..=10).find(|rating: &i8| last_word == Some(&rating.to_string())).unwrap_or(NO_RATING)
}

/// One row's ratings.
#[derive(Serialize, Deserialize)]
pub(super) struct Rated {
    pub(super) key: Key,
    pub(super) right: Vec<i8>,
    pub(super) wrong: Vec<i8>,
}

fn extremes(ratings: &[i8]) -> (f64, f64) {
    let all = || ratings.iter().copied().map(f64::from);
    (all().fold(f64::NAN, f64::min), all().fold(f64::NAN, f64::max))
}

impl Rated {
    pub(super) fn all(&self) -> impl Iterator<Item = i8> {
        self.right.iter().chain(&self.wrong).copied()
    }

    pub(super) fn is_correct(&self) -> bool {
        self.gap() > 0.0
    }

    pub(super) fn is_compliant(&self) -> bool {
        self.all().any(|rating| rating != NO_RATING)
    }

    fn gap(&self) -> f64 {
        extremes(&self.right).0 - extremes(&self.wrong).1
    }

    fn spread(&self) -> f64 {
        let (lowest, highest) = extremes(&self.right);
        highest - lowest
    }
}

/// The official score, from -0.01 to 1.01.
pub(super) fn score(rows: &[&Rated]) -> f64 {
    let or_zero = |value: f64| if value.is_nan() { 0.0 } else { value };
    let accuracy = |tied: bool| {
        let own = rows.iter().filter(|row| matches!(row.key, Key::Tied(_)) == tied);
        or_zero(mean(own.map(|row| row.is_correct())))
    };
    let by_key = BTreeMap::from_iter(rows.iter().map(|row| (row.key, row)));
    // The tied row's gap and spread, and the smaller of the two gaps.
    let pairs = Vec::from_iter(rows.iter().filter_map(|tied| {
        let Key::Tied(number) = tied.key else { return None };
        let reference = by_key.get(&Key::Reference(number))?;
        Some((tied.gap(), tied.spread(), tied.gap().min(reference.gap())))
    }));
    let preferred = mean(pairs.iter().map(|(gap, spread, _)| gap > spread));
    let preferred_in_both = mean(pairs.iter().map(|(_, spread, least)| least > spread));
    let margin =
        mean(pairs.iter().map(|(_, spread, least)| or_zero((least / spread - 1.0).tanh())));
    0.3 * accuracy(true)
        + 0.3 * accuracy(false)
        + 0.2 * or_zero(preferred)
        + 0.2 * or_zero(preferred_in_both)
        + 0.01 * or_zero(margin)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rating_is_read_as_the_official_scorer_reads_it() {
        let replies =
            ["Rating: 7 \n", "7/10", "8.5", "8.", "**8**", "0", "11", "x8", "é8", "_8", "07", ""];
        assert_eq!(
            replies.map(|reply| rating(reply, false)),
            [7, 10, 5, -1, -1, -1, -1, -1, -1, -1, -1, -1]
        );
        assert_eq!(
            ["<think>3</think>4", "3</think>4", "<think>4"].map(|reply| rating(reply, true)),
            [4, -1, -1]
        );
    }

    #[test]
    fn a_constant_rating_scores_nothing_and_a_perfect_one_the_most() {
        let pair = |right, wrong| {
            [Key::Reference(1), Key::Tied(1)].map(|key| Rated {
                key,
                right: vec![right; 2],
                wrong: vec![wrong],
            })
        };
        assert_eq!(score(&pair(7, 7).each_ref()), 0.0);
        assert!((score(&pair(9, 1).each_ref()) - 1.01).abs() < 1e-12);
        assert_eq!(score(&pair(1, 9).each_ref()), -0.01);
        assert_eq!(score(&[&pair(9, 1)[0]]), 0.3);
    }
}
