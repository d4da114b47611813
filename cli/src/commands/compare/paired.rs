//! The difference between two scores of the same items.

use std::collections::BTreeSet;

use rollcage_proto::statistics::Estimate;
use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};

/// Even if all go one way, fewer prompts than this do so by chance more than 5 times in 100.
const FEWEST_CHANGED: usize = 6;
/// A smaller difference in an item's score is rounding.
const ROUNDING: f64 = 1e-5;

/// A held-out item, with its score on each side.
pub(super) struct Item {
    pub(super) number: u64,
    /// The first item that has its prompt.
    pub(super) prompt: u64,
    pub(super) a: f64,
    pub(super) b: f64,
}

fn count_prompts<'a>(items: impl Iterator<Item = &'a Item>) -> usize {
    BTreeSet::from_iter(items.map(|item| item.prompt)).len()
}

#[derive(Debug, Serialize)]
pub(super) struct Paired {
    /// Those that both sides have this score for.
    pub(super) items: usize,
    /// The different ones among them, which the errors are over.
    pub(super) prompts: usize,
    #[serde(skip)]
    changed_prompts: usize,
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
    pub(super) fn new(items: &[Item]) -> Self {
        let estimate = |score: fn(&Item) -> f64| {
            Estimate::over_prompts(items.iter().map(|item| (item.prompt, score(item))))
        };
        let (a, b) = (estimate(|item| item.a), estimate(|item| item.b));
        let Estimate { value, error } = estimate(|item| item.b - item.a);
        let prompts = count_prompts(items.iter());
        let student = StudentsT::new(0.0, 1.0, prompts as f64 - 1.0).ok();
        let reach = error.zip(student).map(|(error, student)| error * student.inverse_cdf(0.975));
        let gained = items.iter().filter(|item| item.b > item.a + ROUNDING);
        let lost = items.iter().filter(|item| item.b < item.a - ROUNDING);
        Self {
            items: items.len(),
            prompts,
            changed_prompts: count_prompts(gained.clone().chain(lost.clone())),
            a: a.value,
            a_error: a.error,
            b: b.value,
            b_error: b.error,
            difference: value,
            difference_error: error,
            interval: reach.map(|reach| [value - reach, value + reach]),
            gained: gained.map(|item| item.number).collect(),
            lost: lost.map(|item| item.number).collect(),
        }
    }

    /// The interval, if enough prompts differ for it to mean what it says.
    pub(super) fn telling_interval(&self) -> Option<[f64; 2]> {
        self.interval.filter(|_| self.changed_prompts >= FEWEST_CHANGED)
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    const TRIALS: usize = 4000;

    /// Training helps some prompts and harms others, and a prompt has from one to ten items.
    #[test]
    fn intervals_cover_as_often_where_items_share_their_prompts() {
        let mut random = ChaCha8Rng::seed_from_u64(0);
        let mut trial = || {
            let mut items = Vec::new();
            for prompt in 0..60 {
                let chances = [random.random_range(0.0..0.9), random.random_range(0.1..1.0)];
                for _ in 0..random.random_range(1..=10) {
                    let [a, b] = chances.map(|chance| random.random_bool(chance).into());
                    items.push(Item { number: items.len() as u64, prompt, a, b });
                }
            }
            Paired::new(&items).interval.unwrap()
        };
        let covers = (0..TRIALS).map(|_| trial()).filter(|&[low, high]| low <= 0.1 && 0.1 <= high);
        let rate = covers.count() as f64 / TRIALS as f64;
        assert!((rate - 0.95).abs() < 0.0104, "{rate}");
    }

    /// Items differ in how hard they are, and each side has the mean of `samples` tries at each.
    #[test]
    fn intervals_cover_the_true_difference_95_times_in_100() {
        let mut random = ChaCha8Rng::seed_from_u64(0);
        for (items, samples, gain) in [(200, 1, 0.0), (200, 1, 0.15), (200, 4, 0.05), (30, 4, 0.1)]
        {
            let mut item = |number| {
                let chance = random.random_range(0.0..0.8);
                let mut score = |chance| {
                    (0..samples).filter(|_| random.random_bool(chance)).count() as f64
                        / f64::from(samples)
                };
                Item { number, prompt: number, a: score(chance), b: score(chance + gain) }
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
