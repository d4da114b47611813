//! The gate: new weights are kept only if they score within a tolerance of the best so far.

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use rollcage_proto::floor_of;
use rollcage_proto::statistics::Estimate;
use rollcage_proto::v1::TicketResult;
use rollcage_proto::v1::ticket_result::Outcome;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Evaluation;
use crate::item_scores::{held_out, with_prompts};
use crate::rules::{first_broken, is_non_negative};

/// Scores are f32, and a fall of exactly the tolerance is within it.
const ROUNDING: f64 = 1e-7;

/// The `[gate]` section of a recipe.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct GateSettings {
    /// Steps between decisions. There is one at the end of each round as well.
    pub(crate) every: Option<NonZeroU64>,
    /// New weights are kept if they score no more than this below the best so far.
    tolerance: f64,
    /// The run stops if more than this share of the held-out items cannot be scored.
    max_failure_rate: f64,
}

impl Default for GateSettings {
    fn default() -> Self {
        Self { every: None, tolerance: 0.01, max_failure_rate: 0.05 }
    }
}

impl GateSettings {
    pub fn validate(&self) -> Result<(), String> {
        first_broken(
            "gate",
            &[
                ("tolerance", is_non_negative(self.tolerance), "be 0 or more"),
                (
                    "max_failure_rate",
                    (0.0..=1.0).contains(&self.max_failure_rate),
                    "be from 0 to 1",
                ),
            ],
        )
    }

    /// Each held-out item's score, or why there are too few.
    pub(crate) fn scores(&self, results: &[TicketResult]) -> Result<Scores, String> {
        let score = |result: &TicketResult| {
            let report = result.report().filter(|report| !report.scores.is_empty())?;
            let reward = Estimate::of_mean(report.rewards()).value;
            let divergence = report.teacher.as_ref().map_or(0.0, |teacher| {
                teacher.divergences.iter().sum::<f64>()
                    / f64::from(teacher.tokens.iter().sum::<u32>().max(1))
            });
            Some(reward - divergence)
        };
        // An item has a score only if all its replies have.
        let of_item = |item: &[TicketResult]| {
            let replies: Vec<f64> = item.iter().map(score).collect::<Option<_>>()?;
            Some((name_of(item, item[0].number), Estimate::of_mean(replies.into_iter()).value))
        };
        let scores: Scores = held_out(results).filter_map(of_item).collect();
        let asked = held_out(results).filter(|item| item[0].outcome() != Outcome::Skipped).count();
        let failed = asked - scores.len();
        let is_cancelled = results.iter().any(|result| result.is_cancelled);
        if scores.is_empty() || is_cancelled || failed as f64 > self.max_failure_rate * asked as f64
        {
            let cause =
                results.iter().map(|result| &result.reason).find(|reason| !reason.is_empty());
            return Err(format!(
                "the gate cannot decide: {failed} of {asked} held-out items have no score, against a gate.max_failure_rate \
                 of {} ({}); mend that and run again. The kept weights are unchanged",
                self.max_failure_rate,
                cause.map_or(
                    "the recipe needs an environment with an eval_dataset that can be scored",
                    String::as_str
                )
            ));
        }
        Ok(scores)
    }
}

fn name_of(item: &[TicketResult], number: u64) -> String {
    format!("{}/{number}", item[0].environment)
}

fn environment_of(name: &str) -> &str {
    name.rsplit_once('/').map_or("", |(environment, _)| environment)
}

/// By environment and item.
pub(crate) type Scores = BTreeMap<String, f64>;

/// For every held-out item, scored or not, the first that has its prompt.
pub(crate) type Prompts = BTreeMap<String, String>;

pub(crate) fn prompts(results: &[TicketResult]) -> Prompts {
    let named = |(item, first): (&[TicketResult], u64)| {
        (name_of(item, item[0].number), name_of(item, first))
    };
    with_prompts(results).map(named).collect()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// The starting policy, which sets the first best score.
    Base,
    Keep,
    Revert,
}

/// Errors are standard errors over prompts, and absent with fewer than two.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Decision {
    /// Counts decisions, from 0.
    pub round: u64,
    pub decision: Verdict,
    pub score: f64,
    pub score_error: Option<f64>,
    /// Against the best policy before, on the items that it has a score for.
    pub change: f64,
    pub change_error: Option<f64>,
    pub compared_items: usize,
    pub best_score: f64,
}

/// What a rollback goes back to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Kept {
    pub(crate) round: u64,
    /// The stored weights and optimizer.
    pub(crate) snapshot: String,
    pub(crate) digest: String,
    pub(crate) evaluation: Evaluation,
}

/// The gate's memory.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Gate {
    pub(crate) decisions: u64,
    /// The step of the last decision, and how many of the run's rounds had begun by then.
    pub(crate) decided_at: (u64, u64),
    pub(crate) kept: Kept,
    pub(crate) best_round: u64,
    pub(crate) base_score: f64,
    pub(crate) best_score: f64,
    best_scores: Scores,
    /// Of each environment's held-out items.
    fingerprints: BTreeMap<String, String>,
    /// Evaluations that were of no use. Counting them makes a new checkpoint, which discards them.
    pub(crate) failures: u64,
}

/// A fingerprint covers the items as they are shown, so this changes whenever rows are read otherwise.
const FINGERPRINT_VERSION: &str = "2:";

impl Gate {
    /// Whether `digest` is of the held-out items that the run has had so far. The first one is kept.
    pub(crate) fn has_same_items(&mut self, environment: &str, digest: &str) -> bool {
        let current = format!("{FINGERPRINT_VERSION}{digest}");
        let known = self.fingerprints.entry(environment.into()).or_insert_with(|| current.clone());
        if !known.starts_with(FINGERPRINT_VERSION) {
            if known != digest {
                tracing::warn!(
                    "the held-out items of `{environment}` are not shown as they were when this run was \
                     saved; unless the data has changed, that is because rows are now read more fully"
                );
            }
            known.clone_from(&current);
        }
        *known == current
    }

    /// The first step at which a decision by `every` is due.
    pub(crate) fn next_step(&self, settings: &GateSettings) -> u64 {
        settings
            .every
            .map_or(u64::MAX, |every| (self.decided_at.0 + 1).next_multiple_of(every.get()))
    }

    /// Items with no score count as the worst, so that failing on one never gains anything.
    pub(crate) fn decide(
        &mut self,
        settings: &GateSettings,
        scores: Scores,
        prompts: &Prompts,
    ) -> Decision {
        let (round, floor) = (self.decisions, floor_of(scores.values().copied()));
        let items = prompts.iter().map(|(item, prompt)| {
            (environment_of(item), prompt, scores.get(item).copied().unwrap_or(floor))
        });
        let Estimate { value: score, error: score_error } = Estimate::over_environments(items);
        self.decisions += 1;
        if round == 0 {
            (self.base_score, self.best_score, self.best_scores) = (score, score, scores.clone());
        }
        let changes = self.best_scores.iter().map(|(item, &best)| {
            let score = scores.get(item).copied().unwrap_or(floor.min(best));
            (environment_of(item), prompts.get(item).unwrap_or(item), score - best)
        });
        let Estimate { value: change, error: change_error } = Estimate::over_environments(changes);
        let compared_items = self.best_scores.len();
        let decision = match change >= -settings.tolerance - ROUNDING {
            _ if round == 0 => Verdict::Base,
            true => Verdict::Keep,
            false => Verdict::Revert,
        };
        if change >= 0.0 {
            (self.best_round, self.best_score) = (round, self.best_score.max(score));
            // An item that failed this time keeps its earlier score, so the set never shrinks.
            self.best_scores.extend(scores);
        }
        Decision {
            round,
            decision,
            score,
            score_error,
            change,
            change_error,
            compared_items,
            best_score: self.best_score,
        }
    }
}

#[cfg(test)]
mod tests {
    use rollcage_proto::v1::{Report, Scored};

    use super::Verdict::*;
    use super::*;

    fn decide(gate: &mut Gate, items: &[(&str, f32)]) -> Decision {
        let scores = items.iter().map(|&(item, score)| (item.to_owned(), score.into()));
        let prompts = items.iter().map(|&(item, _)| (item.into(), item.into())).collect();
        let settings = GateSettings { tolerance: 0.02, ..Default::default() };
        gate.decide(&settings, scores.collect(), &prompts)
    }

    #[test]
    fn items_that_share_a_prompt_count_as_one_draw() {
        let (mut gate, settings) = (Gate::default(), GateSettings::default());
        let mut decide = |by_prompt: [f32; 2]| {
            let result = |number: u64| {
                let report = Some(Report {
                    scores: vec![by_prompt[number as usize % 2]],
                    prompt_key: Some(number % 2),
                    ..Default::default()
                });
                let scored = Some(Scored { group: None, report });
                TicketResult { number, scored, ..Default::default() }
            };
            let results = Vec::from_iter((0..8).map(result));
            gate.decide(&settings, settings.scores(&results).unwrap(), &prompts(&results))
        };
        assert_eq!(decide([1.0, 0.0]).score_error, Some(0.5));
        assert_eq!(decide([1.0, 0.5]).change_error, Some(0.25));
    }

    #[test]
    fn its_error_is_that_of_the_evaluation_where_environments_are_mixed() {
        let items = [("a/0", 0.0), ("a/1", 1.0), ("b/0", 9.0), ("b/1", 9.0)];
        assert_eq!(decide(&mut Gate::default(), &items).score_error, Some(0.25));
    }

    #[test]
    fn a_fingerprint_with_no_version_is_replaced_once() {
        let mut gate = Gate::default();
        gate.fingerprints.insert("math".into(), "old".into());
        assert!(gate.has_same_items("math", "new") && gate.has_same_items("math", "new"));
        assert!(!gate.has_same_items("math", "other"));
    }

    fn verdicts(scores: &[f32]) -> (Vec<Verdict>, u64) {
        let mut gate = Gate::default();
        (
            scores.iter().map(|&score| decide(&mut gate, &[("a", score)]).decision).collect(),
            gate.best_round,
        )
    }

    #[test]
    fn each_score_is_held_against_the_best_ever() {
        assert_eq!(
            verdicts(&[0.5, 0.4, 0.6, 0.585, 0.57]),
            (vec![Base, Revert, Keep, Keep, Revert], 2)
        );
        assert_eq!(verdicts(&[0.5, 0.49, 0.48, 0.47]), (vec![Base, Keep, Keep, Revert], 0));
        assert_eq!(verdicts(&[0.5, 0.5]), (vec![Base, Keep], 1));
    }

    #[test]
    fn failing_on_the_hard_items_gains_nothing() {
        let mut gate = Gate::default();
        let base = decide(&mut gate, &[("easy", 1.0), ("hard", 0.0)]);
        assert_eq!((base.score, base.score_error), (0.5, Some(0.5)));
        let next = decide(&mut gate, &[("easy", 0.75)]);
        assert_eq!(
            (next.decision, next.change, next.compared_items, next.best_score),
            (Revert, -0.125, 2, 0.5)
        );
    }
}
