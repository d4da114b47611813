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

pub(crate) fn metrics(purpose: Purpose, results: &[TicketResult]) -> Metrics {
    let seen = Seen::<Observation>::new(results);
    let replies = || seen.observations.iter().flat_map(|seen| &seen.replies);
    let has_subsets = seen.observations.iter().any(|one| one.subset != seen.observations[0].subset);
    let mut values = BTreeMap::<String, Vec<f64>>::new();
    for Observation { subset, replies } in &seen.observations {
        for Grade { reward, metrics, .. } in replies.iter().flat_map(|reply| &reply.grade) {
            let own = metrics.iter().map(|(name, value)| (&name[..], value));
            for (name, &value) in
                own.filter(|(name, _)| *name != "reward").chain([("reward", reward)])
            {
                values.entry(name.into()).or_default().push(value);
                if purpose == Purpose::Evaluation
                    && has_subsets
                    && matches!(name, "reward" | "percent_correct")
                {
                    values.entry(format!("{name}_{subset}")).or_default().push(value);
                }
            }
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
