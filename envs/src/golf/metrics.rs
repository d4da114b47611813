//! The means of the episodes' figures: in all, and in evaluation by task as well.

use std::collections::BTreeMap;

use rollcage_proto::v1::TicketResult;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::data::Purpose;
use crate::metrics::{Metrics, Seen, mean, named};

const BY_TASK: [&str; 5] = [
    "raw_task_score",
    "submitted_tokens",
    "baseline_zero_shot_score",
    "description_score",
    "description_tokens",
];

#[derive(Serialize, Deserialize)]
pub(super) struct Observation {
    pub(super) task: String,
    pub(super) is_held_out: bool,
    /// Numbers and flags, by name.
    pub(super) episodes: Vec<Map<String, Value>>,
}

pub(super) fn metrics(purpose: Purpose, results: &[TicketResult]) -> Metrics {
    let (seen, mut values) =
        (Seen::<Observation>::new(results), BTreeMap::<String, Vec<f64>>::new());
    for Observation { task, is_held_out, episodes } in &seen.observations {
        for (name, value) in episodes.iter().flatten() {
            // An evaluation's plain names are for the held-out tasks alone.
            let is_counted = purpose == Purpose::Training || *is_held_out;
            let mut names = vec![if is_counted { name.clone() } else { format!("trained/{name}") }];
            if purpose == Purpose::Evaluation && BY_TASK.contains(&&name[..]) {
                let side = if *is_held_out { "held_out" } else { "trained" };
                names.push(format!("{side}/{task}/{name}"));
                names.extend(is_held_out.then(|| format!("held_out/{name}")));
            }
            let value = value.as_f64().or(value.as_bool().map(f64::from));
            names.into_iter().for_each(|name| values.entry(name).or_default().extend(value));
        }
    }
    let means = values.into_iter().map(|(name, values)| (name, mean(values)));
    named(if purpose == Purpose::Training { "train" } else { "eval" }, means)
}
