//! Held-out scores as estimates. The prompts are the sample, so all that share one count as one draw.

use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    pub value: f64,
    /// The standard error. It takes two items.
    pub error: Option<f64>,
}

impl Estimate {
    pub fn of_mean(values: impl Iterator<Item = f64> + Clone) -> Self {
        Self::of_ratio(values.map(|value| (value, 1.0)))
    }

    /// The mean of the items' values, with its error over their prompts.
    pub fn over_prompts<K: Ord>(items: impl Iterator<Item = (K, f64)>) -> Self {
        Self::of_ratio(by_prompt(items.map(|(prompt, value)| (prompt, value, 1.0))).into_iter())
    }

    /// As [`Self::over_prompts`], for items that each name their environment first. An environment's
    /// share of the items is fixed, so the gaps between environments are no noise.
    pub fn over_environments<E: Ord, K: Ord>(items: impl Iterator<Item = (E, K, f64)>) -> Self {
        let mut environments = BTreeMap::<E, Vec<(K, f64)>>::new();
        for (environment, prompt, value) in items {
            environments.entry(environment).or_default().push((prompt, value));
        }
        if environments.is_empty() {
            return Self { value: f64::NAN, error: None };
        }
        let count = environments.values().map(Vec::len).sum::<usize>() as f64;
        let (mut value, mut variances) = (0.0, Vec::new());
        for items in environments.into_values() {
            let share = items.len() as f64 / count;
            let own = Self::over_prompts(items.into_iter());
            value += share * own.value;
            variances.push(own.error.map(|error| (share * error).powi(2)));
        }
        Self { value, error: variances.into_iter().sum::<Option<f64>>().map(f64::sqrt) }
    }

    /// The sum of the items' first numbers over that of their second, such as a loss for each token.
    pub fn of_ratio(items: impl Iterator<Item = (f64, f64)> + Clone) -> Self {
        let count = items.clone().count() as f64;
        let whole: f64 = items.clone().map(|(_, size)| size).sum();
        let value = items.clone().map(|(sum, _)| sum).sum::<f64>() / whole;
        let squares: f64 = items.map(|(sum, size)| (sum - value * size).powi(2)).sum();
        let error = (squares * count / (count - 1.0)).sqrt() / whole;
        Self { value, error: (count > 1.0).then_some(error) }
    }
}

/// For [`Estimate::of_ratio`]: each prompt's sums of its items' two numbers.
pub fn by_prompt<K: Ord>(items: impl Iterator<Item = (K, f64, f64)>) -> Vec<(f64, f64)> {
    let mut prompts = BTreeMap::<K, (f64, f64)>::new();
    for (prompt, sum, size) in items {
        let totals = prompts.entry(prompt).or_default();
        *totals = (totals.0 + sum, totals.1 + size);
    }
    prompts.into_values().collect()
}

/// The chance that `k` of an item's `samples`, drawn without replacement, hold one of the `solved`.
pub fn pass_at(k: usize, solved: usize, samples: usize) -> f64 {
    let failed = samples - solved;
    let misses_again =
        |drawn: usize| failed.saturating_sub(drawn) as f64 / (samples - drawn) as f64;
    1.0 - (0..k).map(misses_again).product::<f64>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pass_at_k_is_the_share_of_all_draws_that_hold_a_solution() {
        for (k, solved) in (1..=8).flat_map(|k| (0..=8).map(move |solved| (k, solved))) {
            let draws = Vec::from_iter((0..256_u32).filter(|draw| draw.count_ones() == k));
            let hits = draws.iter().filter(|&&draw| draw & ((1 << solved) - 1) != 0).count();
            let expected = hits as f64 / draws.len() as f64;
            assert!((pass_at(k as usize, solved, 8) - expected).abs() < 1e-12);
        }
    }

    #[test]
    fn errors_are_over_items() {
        let mean = Estimate::of_mean([1.0, 0.0, 1.0, 0.0, 3.0].into_iter());
        assert!(mean.value == 1.0 && (mean.error.unwrap() - 0.3_f64.sqrt()).abs() < 1e-12);
        let same_rate = Estimate::of_ratio([(2.0, 1.0), (20.0, 10.0)].into_iter());
        assert_eq!(same_rate, Estimate { value: 2.0, error: Some(0.0) });
        assert_eq!(Estimate::of_mean([4.0].into_iter()).error, None);
    }

    #[test]
    fn the_gap_between_two_environments_is_no_noise() {
        let items = [("a", 0, 0.0), ("a", 1, 1.0), ("b", 0, 9.0), ("b", 1, 9.0)];
        let both = Estimate::over_environments(items.into_iter());
        assert_eq!(both, Estimate { value: 4.75, error: Some(0.25) });
        assert_eq!(Estimate::over_environments(items.into_iter().take(0)).error, None);
    }

    #[test]
    fn copies_of_a_prompt_make_an_estimate_no_surer() {
        let values = [1.0, 0.0, 1.0, 0.0, 3.0];
        let copied = values.into_iter().enumerate().cycle().take(4 * values.len());
        assert_eq!(Estimate::over_prompts(copied), Estimate::of_mean(values.into_iter()));
    }
}
