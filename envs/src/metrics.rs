//! What every environment's metrics are built from.

use std::collections::BTreeMap;

use rollcage_proto::v1::TicketResult;
use rollcage_proto::v1::ticket_result::Outcome;
use serde::de::DeserializeOwned;

pub(crate) type Metrics = BTreeMap<String, f64>;

/// What one round's rollouts observed, and how many came to nothing.
pub(crate) struct Seen<T> {
    pub(crate) observations: Vec<T>,
    pub(crate) failed: f64,
    pub(crate) skipped: f64,
    flat: f64,
}

impl<T: DeserializeOwned> Seen<T> {
    pub(crate) fn new(results: &[TicketResult]) -> Self {
        let reports = || results.iter().filter_map(TicketResult::report);
        Self {
            observations: reports()
                .filter_map(|report| serde_json::from_str(&report.observation_json).ok())
                .collect(),
            failed: count(results.iter().filter(|result| result.has_failed())),
            skipped: count(results.iter().filter(|result| result.outcome() == Outcome::Skipped)),
            flat: count(reports().filter(|report| report.is_flat())),
        }
    }

    /// The training metrics that all types have. `lengths` are the replies', in tokens.
    pub(crate) fn common_training_metrics(&self, lengths: &[f64]) -> Metrics {
        let (mean, deviation) = mean_and_deviation(lengths);
        named(
            "train",
            [
                ("completion_lengths", mean),
                ("completion_lengths_std", deviation),
                ("completion_lengths_min", lengths.iter().copied().fold(f64::NAN, f64::min)),
                ("completion_lengths_max", lengths.iter().copied().fold(f64::NAN, f64::max)),
                ("flat_group_rate", self.flat / self.observations.len() as f64),
                ("skipped_items", self.skipped),
                ("failed_groups", self.failed),
            ],
        )
    }
}

pub(crate) fn count<T>(items: impl IntoIterator<Item = T>) -> f64 {
    items.into_iter().count() as f64
}

/// NaN when there are no values.
pub(crate) fn mean<T: Into<f64>>(values: impl IntoIterator<Item = T>) -> f64 {
    let (sum, count) = values
        .into_iter()
        .fold((0.0, 0.0), |(sum, count), value| (sum + value.into(), count + 1.0));
    sum / count
}

pub(crate) fn mean_and_deviation(values: &[f64]) -> (f64, f64) {
    let centre = mean(values.iter().copied());
    (centre, mean(values.iter().map(|value| (value - centre).powi(2))).sqrt())
}

/// Leaves out what has no denominator.
pub(crate) fn named<N: AsRef<str>>(
    prefix: &str,
    values: impl IntoIterator<Item = (N, f64)>,
) -> Metrics {
    let finite = values.into_iter().filter(|(_, value)| value.is_finite());
    finite.map(|(name, value)| (format!("{prefix}/{}", name.as_ref()), value)).collect()
}
