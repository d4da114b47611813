//! A task environment's metrics: the means of what its rewards report.

use std::collections::BTreeMap;

use rollcage_proto::v1::TicketResult;
use serde::{Deserialize, Serialize};

use super::Grade;
use crate::data::Purpose;
use crate::metrics::{Metrics, Seen, count, mean, named};

#[derive(Serialize, Deserialize)]
pub(crate) struct Observation {
    pub(crate) subset: String,
    pub(crate) replies: Vec<Reply>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Reply {
    /// Those that the policy wrote.
    pub(crate) tokens: u32,
    pub(crate) grade: Option<Grade>,
}

/// By name. With a `subset`, the two main ones are there under its name too.
fn scores_of(grade: &Grade, subset: Option<&str>) -> Vec<(String, f64)> {
    let mut scores = Vec::new();
    let own = grade.metrics.iter().map(|(name, &value)| (&name[..], value));
    for (name, value) in own.filter(|(name, _)| *name != "reward").chain([("reward", grade.reward)])
    {
        scores.push((name.into(), value));
        if let (Some(subset), "reward" | "percent_correct") = (subset, name) {
            scores.push((format!("{name}_{subset}"), value));
        }
    }
    scores
}

pub(crate) fn item_scores(result: &TicketResult) -> Metrics {
    let mut scores = Vec::new();
    for Observation { subset, replies } in Seen::new(std::slice::from_ref(result)).observations {
        let grades = replies.iter().flat_map(|reply| &reply.grade);
        scores.extend(grades.flat_map(|grade| scores_of(grade, Some(&subset))));
    }
    named("eval", scores)
}

pub(crate) fn metrics(purpose: Purpose, results: &[TicketResult]) -> Metrics {
    let seen = Seen::<Observation>::new(results);
    let replies = || seen.observations.iter().flat_map(|seen| &seen.replies);
    let has_subsets = seen.observations.iter().any(|one| one.subset != seen.observations[0].subset);
    let mut values = BTreeMap::<String, Vec<f64>>::new();
    for Observation { subset, replies } in &seen.observations {
        let subset = (has_subsets && purpose == Purpose::Evaluation).then_some(&subset[..]);
        let grades = replies.iter().flat_map(|reply| &reply.grade);
        for (name, value) in grades.flat_map(|grade| scores_of(grade, subset)) {
            values.entry(name).or_default().push(value);
        }
    }
    if let (Some(correct), Purpose::Evaluation) = (values.get_mut("percent_correct"), purpose) {
        correct.extend(results.iter().filter(|result| !result.is_scored()).map(|_| 0.0));
    }
    let means = values.into_iter().map(|(name, values)| (name, mean(values)));
    let lengths = Vec::from_iter(replies().map(|reply| f64::from(reply.tokens)));
    let mut metrics = named(if purpose == Purpose::Training { "train" } else { "eval" }, means);
    match purpose {
        Purpose::Training => {
            let unscored = count(replies().filter(|reply| reply.grade.is_none()));
            metrics.extend(seen.common_training_metrics(&lengths));
            metrics.extend(named("train", [("unscored_replies", unscored)]));
        }
        Purpose::Evaluation => metrics.extend(named(
            "eval",
            [
                ("evaluated_items", lengths.len() as f64),
                ("completion_lengths", mean(lengths)),
                ("skipped_items", seen.skipped),
                ("failed_requests", seen.failed),
            ],
        )),
    }
    metrics
}
