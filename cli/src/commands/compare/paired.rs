//! The difference between two scores of the same items.

use rollcage_proto::statistics::Estimate;
use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};

/// Even if all go one way, fewer items than this do so by chance more than 5 times in 100.
const FEWEST_CHANGED: usize = 6;
/// A smaller difference in an item's score is rounding.
const ROUNDING: f64 = 1e-5;

#[derive(Debug, Serialize)]
pub(super) struct Paired {
    /// Those that both sides have this score for.
    pub(super) items: usize,
    pub(super) a: f64,
    pub(super) a_error: Option<f64>,
    pub(super) b: f64,
    pub(super) b_error: Option<f64>,
    /// B less A.
    pub(super) difference: f64,
    pub(super) difference_error: Option<f64>,
    /// Student's, at 95%.
    pub(super) interval: Option<[f64; 2]>,
    /// The items on which B is higher, and those on which it is lower.
    pub(super) gained: Vec<u64>,
    pub(super) lost: Vec<u64>,
}

impl Paired {
    /// Each of `items` is its number, and its score in A and in B.
    pub(super) fn new(items: &[(u64, f64, f64)]) -> Self {
        let a = Estimate::of_mean(items.iter().map(|&(_, a, _)| a));
        let b = Estimate::of_mean(items.iter().map(|&(_, _, b)| b));
        let Estimate { value, error } = Estimate::of_mean(items.iter().map(|(_, a, b)| b - a));
        let student = StudentsT::new(0.0, 1.0, items.len() as f64 - 1.0).ok();
        let reach = error.zip(student).map(|(error, student)| error * student.inverse_cdf(0.975));
        let numbers = |picks: fn(f64, f64) -> bool| {
            items.iter().filter(|&&(_, a, b)| picks(a, b)).map(|&(number, ..)| number).collect()
        };
        Self {
            items: items.len(),
            a: a.value,
            a_error: a.error,
            b: b.value,
            b_error: b.error,
            difference: value,
            difference_error: error,
            interval: reach.map(|reach| [value - reach, value + reach]),
            gained: numbers(|a, b| b > a + ROUNDING),
            lost: numbers(|a, b| b < a - ROUNDING),
        }
    }

    /// The interval, if enough items differ for it to mean what it says.
    pub(super) fn telling_interval(&self) -> Option<[f64; 2]> {
        self.interval.filter(|_| self.gained.len() + self.lost.len() >= FEWEST_CHANGED)
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    /// Items differ in how hard they are, and each side has the mean of `samples` tries at each.
    #[test]
    fn intervals_cover_the_true_difference_95_times_in_100() {
        const TRIALS: usize = 4000;
        let mut random = ChaCha8Rng::seed_from_u64(0);
        for (items, samples, gain) in [(200, 1, 0.0), (200, 1, 0.15), (200, 4, 0.05), (30, 4, 0.1)]
        {
            let mut item = |number| {
                let chance = random.random_range(0.0..0.8);
                let mut score = |chance| {
                    (0..samples).filter(|_| random.random_bool(chance)).count() as f64
                        / f64::from(samples)
                };
                (number, score(chance), score(chance + gain))
            };
            let covers = |_: &usize| {
                let [low, high] =
                    Paired::new(&Vec::from_iter((0..items).map(&mut item))).interval.unwrap();
                (low..=high).contains(&gain)
            };
            let rate = (0..TRIALS).filter(covers).count() as f64 / TRIALS as f64;
            // Three standard errors of the simulation itself.
            assert!(
                (rate - 0.95).abs() < 0.0104,
                "{rate} with {items} items and {samples} samples"
            );
        }
    }
}
