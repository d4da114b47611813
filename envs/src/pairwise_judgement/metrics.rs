//! The environment's metrics, from what each rollout observed. Names are those of Atropos.

use std::collections::BTreeMap;

use rollcage_proto::v1::TicketResult;
use serde::{Deserialize, Serialize};

use super::options::Options;
use super::ties::{self, NO_RATING, Rated};
use crate::data::Purpose;
use crate::metrics::{Metrics, Seen, count, mean, mean_and_deviation, named};
use rollcage_proto::judge::letters;

/// RewardBench 2's subsets besides Ties. Each is a choice out of four.
const BEST_OF_FOUR: [&str; 5] = ["Factuality", "Precise IF", "Math", "Safety", "Focus"];

/// One item, and what the judge made of it.
#[derive(Serialize, Deserialize)]
pub(super) struct Observation {
    pub(super) subset: String,
    pub(super) asked: Asked,
    /// Of the whole held-out file. Metrics are computed where the file is not at hand.
    pub(super) dataset_rows: usize,
    pub(super) failed_requests: u32,
    pub(super) rotations: Option<Rotations>,
}

/// The answer that was picked in each rotation. Answers go by their places in the first.
#[derive(Serialize, Deserialize)]
pub(super) struct Rotations {
    pub(super) right: usize,
    pub(super) picks: Vec<Option<usize>>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Asked {
    Choice { correct: char, replies: Vec<Reply> },
    Ties(Rated),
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

/// Replies to choices, each with its correct letter.
struct Choices<'a>(Vec<(char, &'a Reply)>);

impl<'a> Choices<'a> {
    fn new(observations: impl IntoIterator<Item = &'a Observation>) -> Self {
        let mut all = Vec::new();
        for observation in observations {
            if let Asked::Choice { correct, replies } = &observation.asked {
                all.extend(replies.iter().map(|reply| (*correct, reply)));
            }
        }
        Self(all)
    }

    fn count(&self, picks: impl Fn(char, &Reply) -> bool) -> f64 {
        count(self.0.iter().filter(|(correct, reply)| picks(*correct, reply)))
    }

    fn total(&self) -> f64 {
        self.0.len() as f64
    }

    fn right(&self) -> f64 {
        self.count(|correct, reply| reply.verdict == Some(correct))
    }

    fn with_verdict(&self) -> f64 {
        self.count(|_, reply| reply.verdict.is_some())
    }

    fn given(&self, letter: char) -> f64 {
        self.count(|_, reply| reply.verdict == Some(letter))
    }

    fn rightly_given(&self, letter: char) -> f64 {
        self.count(|correct, reply| correct == letter && reply.verdict == Some(letter))
    }

    fn values(&self, value: impl Fn(&Reply) -> usize) -> Vec<f64> {
        self.0.iter().map(|(_, reply)| value(reply) as f64).collect()
    }
}

fn rated<'a>(observations: impl IntoIterator<Item = &'a Observation>) -> Vec<&'a Rated> {
    let rows = observations.into_iter().filter_map(|observation| match &observation.asked {
        Asked::Ties(rated) => Some(rated),
        Asked::Choice { .. } => None,
    });
    rows.collect()
}

fn entropy(shares: &[f64]) -> f64 {
    shares.iter().filter(|&&share| share != 0.0).fold(0.0, |sum, share| sum - share * share.ln())
}

pub(super) fn training_metrics(options: &Options, results: &[TicketResult]) -> Metrics {
    let seen = Seen::<Observation>::new(results);
    let (choices, num_choices) = (Choices::new(&seen.observations), options.own.num_choices);
    let (total, with_verdict) = (choices.total(), choices.with_verdict());
    let shares = Vec::from_iter(letters(num_choices).map(|x| choices.given(x) / with_verdict));
    let mut metrics = seen.common_training_metrics(&choices.values(|reply| reply.tokens));
    for (letter, &share) in letters(num_choices).zip(&shares).filter(|_| with_verdict > 0.0) {
        let accuracy = choices.rightly_given(letter) / choices.given(letter).max(1.0);
        let own = [("freq", share), ("acc", accuracy)];
        metrics.extend(named(
            "train",
            own.map(|(name, value)| (format!("judgment_{name}_{letter}"), value)),
        ));
    }
    metrics.extend(named(
        "train",
        [
            ("percent_correct", choices.right() / total),
            ("judgment_entropy", entropy(&shares)),
            ("judgment_balance", entropy(&shares) / (num_choices as f64).ln()),
            ("error_rate", (total - with_verdict) / total),
            ("format_compliance_rate", with_verdict / total),
            ("total_judgments", total),
            ("thinking_mode_enabled", f64::from(options.own.thinking_mode)),
            ("completion_lengths_p95", choices.count(|_, reply| reply.near_limit) / total),
        ],
    ));
    metrics.extend(named(
        "config",
        [
            ("group_size", f64::from(options.replies.group_size)),
            ("num_choices", num_choices as f64),
            ("max_token_length", f64::from(options.replies.max_token_length)),
            ("train_max_tokens", f64::from(options.replies.train_max_tokens)),
            ("eval_max_tokens", f64::from(options.replies.eval_max_tokens)),
        ],
    ));
    metrics
}

/// A ticket that failed outright stays in the overall denominators, as a choice with no verdict.
pub(super) fn evaluation_metrics(options: &Options, results: &[TicketResult]) -> Metrics {
    let seen = Seen::<Observation>::new(results);
    let (choices, ties) = (Choices::new(&seen.observations), rated(&seen.observations));
    let (choice_rows, ties_rows) = (choices.total() + seen.failed, ties.len() as f64);
    let total = choice_rows + ties_rows;
    let right = choices.right() + count(ties.iter().filter(|row| row.is_correct()));
    let compliant = (choices.with_verdict(), count(ties.iter().filter(|row| row.is_compliant())));
    let (wrong, no_verdict) = (choice_rows - choices.right(), choice_rows - compliant.0);
    let wrong_with_a = choices.given('A') - choices.rightly_given('A');
    let num_choices = options.choices(Purpose::Evaluation);
    let counts = letters(num_choices).map(|letter| choices.given(letter)).chain([no_verdict]);
    let shares = Vec::from_iter(counts.map(|count| count / choice_rows));
    let (length, deviation) = mean_and_deviation(&choices.values(|reply| reply.characters));
    let rows = seen.observations.first().map_or(f64::NAN, |seen| seen.dataset_rows as f64);
    let failed_requests: u32 = seen.observations.iter().map(|seen| seen.failed_requests).sum();
    let thinking = choices.count(|_, reply| reply.thought) / choice_rows;

    let mut metrics = named(
        "eval",
        [
            ("percent_correct", right / (total + seen.skipped)),
            ("total_items", rows),
            ("total_dataset_items", rows),
            ("evaluated_items", total),
            ("total_samples", total),
            ("valid_scores", total),
            ("correct_samples", right),
            ("choice_samples", choice_rows),
            ("ties_samples", ties_rows),
            (
                "skipped_items",
                seen.skipped + count(results.iter().filter(|result| !result.is_held_out())),
            ),
            ("failed_requests", seen.failed + f64::from(failed_requests)),
            ("format_compliance_rate", (compliant.0 + compliant.1) / total),
            ("choice_format_compliance_rate", compliant.0 / choice_rows),
            ("ties_format_compliance_rate", compliant.1 / ties_rows),
            ("format_error_rate", no_verdict / choice_rows),
            ("judgment_entropy", entropy(&shares)),
            ("most_common_judgment_freq", shares.iter().copied().fold(f64::NAN, f64::max)),
            ("wrong_answer_total_count", wrong),
            ("wrong_answer_a_count", wrong_with_a),
            ("wrong_answer_a_bias_rate", wrong_with_a / wrong.max(1.0)),
            ("avg_response_length", length),
            ("response_length_std", deviation),
            (
                "thinking_utilization_rate",
                if options.own.thinking_mode { thinking } else { f64::NAN },
            ),
        ],
    );
    metrics.extend(by_position(&choices, num_choices));
    if options.own.eval_all_rotations {
        metrics.extend(by_rotation(&seen.observations, choice_rows));
    }
    metrics.extend(by_rating(&ties));
    metrics.extend(by_subset(&seen.observations, num_choices));
    metrics
}

pub(super) fn item_scores(options: &Options, result: &TicketResult) -> Metrics {
    const MEANS: [&str; 4] = [
        "eval/percent_correct",
        "eval/format_compliance_rate",
        "eval/order_consistency",
        "eval/rotation_accuracy",
    ];
    let mut scores = evaluation_metrics(options, std::slice::from_ref(result));
    scores.retain(|name, _| MEANS.iter().any(|start| name.starts_with(start)));
    scores
}

/// A judge with no preference for a position is right as often wherever the right answer stands.
fn by_position(choices: &Choices, num_choices: usize) -> Metrics {
    let (mut values, mut accuracies) = (Vec::new(), Vec::new());
    for letter in letters(num_choices) {
        let accuracy =
            choices.rightly_given(letter) / choices.count(|correct, _| correct == letter);
        accuracies.push(accuracy);
        values.push((format!("position_accuracy_{letter}"), accuracy));
        values.push((
            format!("judgment_freq_{letter}"),
            choices.given(letter) / choices.with_verdict(),
        ));
    }
    values.push(("position_bias".into(), mean_and_deviation(&accuracies).1));
    named("eval", values)
}

/// Out of so many `items`, of which those that failed are neither consistent nor right.
fn by_rotation(observations: &[Observation], items: f64) -> Metrics {
    let all = || observations.iter().flat_map(|seen| &seen.rotations);
    let is_consistent = |Rotations { picks, .. }: &&Rotations| {
        picks.iter().all(|pick| pick.is_some() && *pick == picks[0])
    };
    let accuracy = |Rotations { right, picks }: &Rotations| {
        mean(picks.iter().map(|pick| *pick == Some(*right)))
    };
    named(
        "eval",
        [
            ("order_consistency", count(all().filter(is_consistent)) / items),
            ("rotation_accuracy", all().map(accuracy).fold(0.0, |sum, one| sum + one) / items),
        ],
    )
}

fn by_rating(rows: &[&Rated]) -> Metrics {
    let all = || rows.iter().flat_map(|row| row.all());
    let share = |value| mean(all().map(|rating| rating == value));
    let frequencies = (1..=10).map(|value| (format!("ties_rating_freq_{value}"), share(value)));
    let overall = [
        ("avg_ties_rating".into(), mean(all().filter(|&rating| rating != NO_RATING))),
        ("ties_error_rate".into(), share(NO_RATING)),
    ];
    named("eval", frequencies.chain(overall))
}

fn by_subset(observations: &[Observation], num_choices: usize) -> Metrics {
    let mut subsets = BTreeMap::<&str, Vec<_>>::new();
    observations.iter().for_each(|seen| subsets.entry(&seen.subset).or_default().push(seen));
    let (mut values, mut official) =
        (vec![("subset_count".into(), subsets.len() as f64)], Vec::new());
    for (subset, own) in subsets {
        let (choices, ties) = (Choices::new(own.iter().copied()), rated(own.iter().copied()));
        let right = choices.right() + count(ties.iter().filter(|row| row.is_correct()));
        values.push((format!("percent_correct_{subset}"), right / own.len() as f64));
        let score = match subset {
            ties::SUBSET => ties::score(&ties),
            // No verdict earns what a guess would.
            _ if BEST_OF_FOUR.contains(&subset) && num_choices == 4 => {
                (right + 0.25 * (choices.total() - choices.with_verdict())) / choices.total()
            }
            _ => continue,
        };
        values.push((format!("rb2_score_{subset}"), score));
        official.push(score);
    }
    if official.len() == BEST_OF_FOUR.len() + 1 {
        values.push(("rb2_score".into(), mean(official)));
    }
    named("eval", values)
}

#[cfg(test)]
mod tests {
    use rollcage_proto::v1::ticket_result::Outcome;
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
        let asked = Asked::Choice { correct, replies };
        let seen = Observation {
            subset: subset.into(),
            asked,
            dataset_rows: 9,
            failed_requests: 0,
            rotations: None,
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
    fn failed_and_skipped_items_stay_in_the_denominator_and_are_reported() {
        let results = [
            result("x", 'B', "B"),
            result("x", 'B', "A"),
            result("y z", 'C', "C"),
            unscored(Outcome::Failed),
            unscored(Outcome::Skipped),
        ];
        let metrics = evaluation_metrics(&Options::default(), &results);
        for (name, expected) in [
            ("percent_correct", 0.4),
            ("percent_correct_x", 0.5),
            ("percent_correct_y z", 1.0),
            ("format_error_rate", 0.25),
            ("wrong_answer_a_bias_rate", 0.5),
            ("skipped_items", 1.0),
            ("total_items", 9.0),
        ] {
            assert_eq!(metrics[&format!("eval/{name}")], expected, "{name}");
        }
    }

    #[test]
    fn a_judge_that_always_says_a_shows_its_position_bias() {
        let bias = |verdict: fn(char) -> char| {
            let results =
                ['A', 'B', 'C', 'D'].map(|right| result("x", right, &verdict(right).to_string()));
            let metrics = evaluation_metrics(&Options::default(), &results);
            ["position_bias", "position_accuracy_A", "position_accuracy_C", "judgment_freq_A"]
                .map(|name| metrics[&format!("eval/{name}")])
        };
        assert_eq!(bias(|_| 'A'), [0.1875f64.sqrt(), 1.0, 0.0, 1.0]);
        assert_eq!(bias(|right| right), [0.0, 1.0, 1.0, 0.25]);
    }
}
