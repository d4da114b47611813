//! Who waited for whom in a run, and so which role to scale.

use std::collections::BTreeMap;

/// When the two sides overlap, a trainer that waits longer than this is short of groups.
const STARVED_SHARE: f64 = 0.15;

#[derive(Default)]
pub(crate) struct Balance {
    waited: f64,
    total: f64,
    /// Whether any group was sampled while an earlier step trained.
    overlapped: bool,
}

impl Balance {
    pub(crate) fn add(&mut self, metrics: &BTreeMap<String, f64>) {
        self.waited += metrics["time/wait_seconds"];
        self.total += metrics["time/step_seconds"];
        self.overlapped |= metrics.get("train/staleness_max").is_some_and(|&age| age > 0.0);
    }

    /// `None` before the first step.
    pub(crate) fn describe(&self) -> Option<String> {
        let share = Some(self.waited / self.total).filter(|share| share.is_finite())?;
        let (waited, worked) = (100.0 * share, 100.0 - 100.0 * share);
        let others = match self.overlapped {
            true => String::new(),
            false => format!(", and the workers for it {worked:.0}%"),
        };
        let advice = match share > if self.overlapped { STARVED_SHARE } else { 0.5 } {
            true => "scale the workers, or the env hosts if rewards are slow",
            false => "scale the trainer",
        };
        Some(format!(
            "the trainer waited for groups {waited:.0}% of the time{others}; to go faster, {advice}"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn advice(waited: f64, staleness: f64) -> String {
        let row = [
            ("time/wait_seconds", waited),
            ("time/step_seconds", 10.0),
            ("train/staleness_max", staleness),
        ];
        let mut balance = Balance::default();
        assert_eq!(balance.describe(), None);
        balance.add(&row.map(|(name, value)| (name.to_owned(), value)).into());
        balance.describe().unwrap()
    }

    #[test]
    fn the_slower_side_is_named() {
        assert!(advice(3.0, 0.0).ends_with(
            "30% of the time, and the workers for it 70%; to go faster, scale the trainer"
        ));
        assert!(advice(6.0, 0.0).contains("scale the workers"));
        assert!(advice(3.0, 1.0).contains("30% of the time; to go faster, scale the workers"));
        assert!(advice(0.5, 1.0).contains("scale the trainer"));
    }
}
