//! The environment's metrics, from what each rollout observed. Names are those of Atropos.

use std::collections::{BTreeMap, BTreeSet};

use rollcage_proto::v1::TicketResult;
use rollcage_proto::v1::ticket_result::Outcome;
use serde::{Deserialize, Serialize};

use super::Options;
use super::verdict::letters;

/// One item, and what the judge made of it.
#[derive(Serialize, Deserialize)]
pub(super) struct Observation {
    pub(super) subset: String,
    pub(super) correct: char,
    pub(super) replies: Vec<Reply>,
    /// Of the whole held-out file. Metrics are computed where the file is not at hand.
    pub(super) dataset_rows: usize,
    pub(super) unusable_rows: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Reply {
    pub(super) verdict: Option<char>,
    pub(super) tokens: usize,
    pub(super) characters: usize,
    /// Longer than 95% of what its limits allowed.
    pub(super) near_limit: bool,
    /// Has a valid think block that is not blank.
    pub(super) thought: bool,
}

struct Seen {
    observations: Vec<Observation>,
    failed: f64,
    skipped: f64,
}

impl Seen {
    fn new(results: &[TicketResult]) -> Self {
        let reports = results.iter().filter_map(TicketResult::report);
        let count =
            |outcome| results.iter().filter(|result| result.outcome() == outcome).count() as f64;
        Self {
            observations: reports
                .filter_map(|report| serde_json::from_str(&report.observation_json).ok())
                .collect(),
            failed: count(Outcome::Failed),
            skipped: count(Outcome::Skipped),
        }
    }

    fn replies(&self) -> impl Iterator<Item = (&Observation, &Reply)> {
        self.observations
            .iter()
            .flat_map(|seen| seen.replies.iter().map(move |reply| (seen, reply)))
    }

    fn count(&self, picks: impl Fn(&Observation, &Reply) -> bool) -> f64 {
        self.replies().filter(|(seen, reply)| picks(seen, reply)).count() as f64
    }

    fn values(&self, value: impl Fn(&Reply) -> usize) -> Vec<f64> {
        self.replies().map(|(_, reply)| value(reply) as f64).collect()
    }
}

fn is_right(seen: &Observation, reply: &Reply) -> bool {
    reply.verdict == Some(seen.correct)
}

fn mean_and_deviation(values: &[f64]) -> (f64, f64) {
    let count = values.len() as f64;
    let mean = values.iter().sum::<f64>() / count;
    (mean, (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / count).sqrt())
}

fn entropy(shares: &[f64]) -> f64 {
    shares.iter().filter(|&&share| share != 0.0).fold(0.0, |sum, share| sum - share * share.ln())
}

/// Leaves out what has no denominator.
fn named<N: AsRef<str>>(
    prefix: &str,
    values: impl IntoIterator<Item = (N, f64)>,
) -> BTreeMap<String, f64> {
    let finite = values.into_iter().filter(|(_, value)| value.is_finite());
    finite.map(|(name, value)| (format!("{prefix}/{}", name.as_ref()), value)).collect()
}

pub(crate) fn training_metrics(
    options: &Options,
    results: &[TicketResult],
) -> BTreeMap<String, f64> {
    let seen = Seen::new(results);
    let (total, with_verdict) =
        (seen.count(|_, _| true), seen.count(|_, reply| reply.verdict.is_some()));
    let (mut metrics, mut shares) = (BTreeMap::new(), Vec::new());
    for letter in letters(options.num_choices) {
        let given = seen.count(|_, reply| reply.verdict == Some(letter));
        let right = seen.count(|seen, reply| seen.correct == letter && is_right(seen, reply));
        shares.push(given / with_verdict);
        if with_verdict > 0.0 {
            let own = [("freq", given / with_verdict), ("acc", right / given.max(1.0))];
            metrics.extend(named(
                "train",
                own.map(|(name, value)| (format!("judgment_{name}_{letter}"), value)),
            ));
        }
    }
    let lengths = seen.values(|reply| reply.tokens);
    let (mean, deviation) = mean_and_deviation(&lengths);
    let flat =
        results.iter().filter_map(TicketResult::report).filter(|report| report.is_flat()).count();
    metrics.extend(named(
        "train",
        [
            ("percent_correct", seen.count(is_right) / total),
            ("judgment_entropy", entropy(&shares)),
            ("judgment_balance", entropy(&shares) / (options.num_choices as f64).ln()),
            ("error_rate", (total - with_verdict) / total),
            ("format_compliance_rate", with_verdict / total),
            ("total_judgments", total),
            ("thinking_mode_enabled", f64::from(u8::from(options.thinking_mode))),
            ("completion_lengths", mean),
            ("completion_lengths_std", deviation),
            ("completion_lengths_min", lengths.iter().copied().fold(f64::NAN, f64::min)),
            ("completion_lengths_max", lengths.iter().copied().fold(f64::NAN, f64::max)),
            ("completion_lengths_p95", seen.count(|_, reply| reply.near_limit) / total),
            ("flat_group_rate", flat as f64 / seen.observations.len() as f64),
            ("skipped_items", seen.skipped),
            ("failed_groups", seen.failed),
        ],
    ));
    metrics.extend(named(
        "config",
        [
            ("group_size", f64::from(options.group_size)),
            ("num_choices", options.num_choices as f64),
            ("max_token_length", f64::from(options.max_token_length)),
            ("train_max_tokens", f64::from(options.train_max_tokens)),
            ("eval_max_tokens", f64::from(options.eval_max_tokens)),
        ],
    ));
    metrics
}

/// A request that failed stays in the overall denominator, as a reply with no verdict.
pub(crate) fn evaluation_metrics(
    options: &Options,
    results: &[TicketResult],
) -> BTreeMap<String, f64> {
    let seen = Seen::new(results);
    let (total, right) = (seen.count(|_, _| true) + seen.failed, seen.count(is_right));
    let compliant = seen.count(|_, reply| reply.verdict.is_some());
    let given = |letter| seen.count(|_, reply| reply.verdict == Some(letter));
    let counts = letters(options.eval_num_choices()).map(given).chain([total - compliant]);
    let shares: Vec<f64> = counts.map(|count| count / total).collect();
    let wrong_with_a = seen.count(|seen, reply| reply.verdict == Some('A') && seen.correct != 'A');
    let (mean, deviation) = mean_and_deviation(&seen.values(|reply| reply.characters));
    let subsets = BTreeSet::from_iter(seen.observations.iter().map(|seen| &seen.subset));
    let (rows, unusable) = seen
        .observations
        .first()
        .map_or((f64::NAN, 0.0), |seen| (seen.dataset_rows as f64, seen.unusable_rows as f64));

    let mut metrics = named(
        "eval",
        [
            ("percent_correct", right / total),
            ("total_items", rows),
            ("total_dataset_items", rows),
            ("evaluated_items", total),
            ("total_samples", total),
            ("valid_scores", total),
            ("choice_samples", total),
            ("correct_samples", right),
            ("subset_count", subsets.len() as f64),
            ("skipped_items", unusable + seen.skipped),
            ("failed_requests", seen.failed),
            ("format_compliance_rate", compliant / total),
            ("choice_format_compliance_rate", compliant / total),
            ("format_error_rate", (total - compliant) / total),
            ("judgment_entropy", entropy(&shares)),
            ("most_common_judgment_freq", shares.iter().copied().fold(f64::NAN, f64::max)),
            ("wrong_answer_total_count", total - right),
            ("wrong_answer_a_count", wrong_with_a),
            ("wrong_answer_a_bias_rate", wrong_with_a / (total - right).max(1.0)),
            ("avg_response_length", mean),
            ("response_length_std", deviation),
        ],
    );
    if options.thinking_mode {
        metrics.extend(named(
            "eval",
            [("thinking_utilization_rate", seen.count(|_, reply| reply.thought) / total)],
        ));
    }
    let by_subset = subsets.into_iter().map(|subset| {
        let right = seen.count(|seen, reply| seen.subset == *subset && is_right(seen, reply));
        (format!("percent_correct_{subset}"), right / seen.count(|seen, _| seen.subset == *subset))
    });
    metrics.extend(named("eval", by_subset));
    metrics
}

#[cfg(test)]
mod tests {
    use rollcage_proto::v1::{Report, Scored};
    use serde_json::json;

    use super::super::verdict::reward;
    use super::*;

    /// In `verdicts`, `-` is a reply with none.
    fn result(subset: &str, correct: char, verdicts: &str) -> TicketResult {
        let verdicts =
            verdicts.chars().map(|verdict| Some(verdict).filter(|&verdict| verdict != '-'));
        let reply = |verdict| Reply {
            verdict,
            tokens: 2,
            characters: 5,
            near_limit: false,
            thought: false,
        };
        let replies = verdicts.clone().map(reply).collect();
        let seen = Observation {
            subset: subset.into(),
            correct,
            replies,
            dataset_rows: 9,
            unusable_rows: 2,
        };
        let scores = verdicts.map(|verdict| reward(verdict, correct)).collect();
        let report =
            Report { scores, observation_json: json!(seen).to_string(), ..Default::default() };
        TicketResult {
            scored: Some(Scored { group: None, report: Some(report) }),
            ..Default::default()
        }
    }

    fn unscored(outcome: Outcome) -> TicketResult {
        TicketResult { outcome: outcome.into(), ..Default::default() }
    }

    #[test]
    fn training_metrics_cover_flat_groups_and_replies_with_no_verdict() {
        let results =
            [result("x", 'A', "AAB-"), result("x", 'C', "BBB-"), unscored(Outcome::Skipped)];
        let metrics = training_metrics(&Options::default(), &results);
        for (name, expected) in [
            ("percent_correct", 0.25),
            ("format_compliance_rate", 0.75),
            ("judgment_freq_B", 4.0 / 6.0),
            ("judgment_acc_A", 1.0),
            ("judgment_acc_D", 0.0),
            ("judgment_entropy", 3f64.ln() - 2.0 / 3.0 * 2f64.ln()),
            ("flat_group_rate", 0.5),
            ("skipped_items", 1.0),
        ] {
            assert!((metrics[&format!("train/{name}")] - expected).abs() < 1e-12, "{name}");
        }
    }

    #[test]
    fn failed_requests_stay_in_the_denominator_and_skipped_rows_are_reported() {
        let results = [
            result("x", 'B', "B"),
            result("x", 'B', "A"),
            result("y z", 'C', "C"),
            unscored(Outcome::Failed),
            unscored(Outcome::Skipped),
        ];
        let metrics = evaluation_metrics(&Options::default(), &results);
        for (name, expected) in [
            ("percent_correct", 0.5),
            ("percent_correct_x", 0.5),
            ("percent_correct_y z", 1.0),
            ("format_error_rate", 0.25),
            ("wrong_answer_a_bias_rate", 0.5),
            ("skipped_items", 3.0),
            ("total_items", 9.0),
        ] {
            assert_eq!(metrics[&format!("eval/{name}")], expected, "{name}");
        }
    }
}
