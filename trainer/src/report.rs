//! From a round's results to metrics and explanations. Sums are in ticket order, so they repeat.

use rollcage_proto::by_item;
use rollcage_proto::judge::Card;
use rollcage_proto::statistics::Estimate;
use rollcage_proto::v1::ticket_result::Outcome;
use rollcage_proto::v1::{Environment, Report, TicketResult};
use rollcage_telemetry::Metrics;
use serde_json::{Map, Value};

use crate::headline::Headline;
use crate::measures;

/// With a larger share of a step's replies unscored, the rest say nothing true of the reward.
const MOST_UNSCORED: f64 = 0.1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    Train,
    Eval,
}

type ScoreItem = dyn Fn(&TicketResult) -> Metrics + Send + Sync;
type Summarise = dyn Fn(Split, &[TicketResult]) -> Metrics + Send + Sync;

/// An environment as the trainer knows it.
pub struct EnvironmentEntry {
    pub environment: Environment,
    /// `None` when it has no held-out items.
    pub steps_per_eval: Option<u64>,
    /// Whether its held-out items are drawn from its training data.
    pub is_split: bool,
    /// Whether it gathers pairs to distil when it is sent on those errands.
    pub gathers_pairs: bool,
    /// How many of its groups in a batch have their samples logged, counting from the last.
    pub logged_groups: usize,
    /// How the policy is asked, if this trains it as a judge.
    pub judge: Option<Card>,
    /// The options that say how a held-out item is asked and scored.
    pub measuring: Map<String, Value>,
    /// The environment's own metrics, from its results in one round.
    pub summarise: Box<Summarise>,
    /// For one held-out reply, those of them that are means over the items.
    pub item_scores: Box<ScoreItem>,
}

/// The results in a batch whose samples are logged.
pub(crate) fn logged<'a>(
    environments: &'a [EnvironmentEntry],
    results: &'a [TicketResult],
) -> impl Iterator<Item = &'a TicketResult> {
    Tally(results).by_environment().flat_map(|(name, Tally(own))| {
        let entry = environments.iter().find(|entry| entry.environment.name == name);
        &own[own.len().saturating_sub(entry.map_or(0, |entry| entry.logged_groups))..]
    })
}

/// One round's results.
#[derive(Clone, Copy)]
pub(crate) struct Tally<'a>(pub(crate) &'a [TicketResult]);

impl<'a> Tally<'a> {
    pub(crate) fn reports(self) -> impl Iterator<Item = &'a Report> {
        self.0.iter().filter_map(TicketResult::report)
    }

    pub(crate) fn by_environment(self) -> impl Iterator<Item = (&'a str, Self)> {
        let chunks = self.0.chunk_by(|a, b| a.environment == b.environment);
        chunks.map(|own| (own[0].environment.as_str(), Self(own)))
    }

    fn sum(self, value: impl Fn(&Report) -> f64) -> f64 {
        self.reports().map(value).fold(0.0, |sum, value| sum + value)
    }

    pub(crate) fn count(self, outcome: Outcome) -> f64 {
        self.0.iter().filter(|result| result.outcome() == outcome).count() as f64
    }

    pub(crate) fn failures(self) -> f64 {
        self.0.iter().filter(|result| result.has_failed()).count() as f64
    }

    pub(crate) fn mean_reward(self) -> f64 {
        self.sum(|report| report.rewards().sum()) / self.sum(|report| report.scores.len() as f64)
    }

    /// The divergence from the teacher for each token, with its standard error over items.
    pub(crate) fn teacher_metrics(self, split: Split) -> Metrics {
        let of_item = |item: &[TicketResult]| {
            let reports = item.iter().filter_map(|result| result.report()?.teacher.as_ref());
            let sum: f64 = reports.clone().flat_map(|report| &report.divergences).sum();
            let tokens: f64 =
                reports.flat_map(|report| &report.tokens).map(|&n| f64::from(n)).sum();
            (tokens > 0.0).then_some((sum, tokens))
        };
        let items = Vec::from_iter(by_item(self.0).filter_map(of_item));
        let Estimate { value: mean, error } = Estimate::of_ratio(items.iter().copied());
        let error = error.unwrap_or(f64::NAN);
        let seconds =
            self.sum(|report| report.teacher.as_ref().map_or(0.0, |teacher| teacher.seconds));
        let metrics = match split {
            Split::Train => vec![("train/teacher_kl", mean), ("time/teacher_seconds", seconds)],
            Split::Eval => vec![
                ("eval/teacher_kl", mean),
                ("eval/teacher_kl_error", error),
                ("eval/se/teacher_kl", error),
                ("eval/teacher_tokens", items.iter().map(|(_, tokens)| tokens).sum()),
            ],
        };
        metrics
            .into_iter()
            .filter(|_| !items.is_empty())
            .map(|(name, value)| (name.to_owned(), value))
            .collect()
    }

    fn truncated_share(self) -> f64 {
        self.sum(|report| report.truncated.into()) / self.sum(|report| report.completions.into())
    }

    /// Dropped or not. A lone example or search has nothing to be equal to.
    fn flat_share(self) -> f64 {
        let groups = || self.reports().filter(|report| report.completions > 1);
        groups().filter(|report| report.is_flat()).count() as f64 / groups().count() as f64
    }

    pub(crate) fn first_reason(self) -> Option<&'a str> {
        self.0.iter().find(|result| result.report().is_none()).map(|result| result.reason.as_str())
    }

    /// For one environment's results: the reward's error, if it left many replies with no score.
    pub(crate) fn common_fault(self) -> Option<&'a str> {
        let unscored = |result: &'a TicketResult| match result.report() {
            Some(report) if report.fault.is_empty() => None,
            Some(report) => Some((
                1.0 - report.scores.len() as f64 / f64::from(report.completions),
                &report.fault,
            )),
            None => result.has_failed().then_some((1.0, &result.reason)),
        };
        let (shares, reasons): (Vec<f64>, Vec<_>) = self.0.iter().filter_map(unscored).unzip();
        let is_common = shares.iter().sum::<f64>() > MOST_UNSCORED * self.0.len() as f64;
        reasons.first().filter(|_| is_common).map(|reason| reason.as_str())
    }

    /// For one environment's results.
    pub(crate) fn own_metrics(self, split: Split, environments: &[EnvironmentEntry]) -> Metrics {
        let entry =
            environments.iter().find(|entry| entry.environment.name == self.0[0].environment);
        let mut metrics = measures::aggregate(split, self.reports());
        metrics.extend(entry.map(|entry| (entry.summarise)(split, self.0)).unwrap_or_default());
        metrics.extend(self.teacher_metrics(split));
        metrics
    }

    /// What became of the groups. It is told for the batch, and for each environment.
    fn yields(self) -> Metrics {
        let passed_over = self.0.iter().map(|result| f64::from(result.passed_over));
        let yields = [
            ("train/truncated_share", self.truncated_share()),
            ("train/flat_share", self.flat_share()),
            ("groups/trained", self.count(Outcome::Filled)),
            ("groups/failed", self.failures()),
            ("groups/rested", passed_over.sum()),
        ];
        yields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }

    pub(crate) fn metrics(
        self,
        step: u64,
        environments: &[EnvironmentEntry],
        headline: &Headline,
    ) -> Metrics {
        let is_true = self.by_environment().all(|(_, own)| own.common_fault().is_none());
        let filled = self.0.iter().filter(|result| result.outcome() == Outcome::Filled);
        let oldest = filled.map(|result| step - 1 - result.weights_step).max();
        let common = [
            ("train/reward", if is_true { self.mean_reward() } else { f64::NAN }),
            ("train/staleness_max", oldest.map_or(f64::NAN, |age| age as f64)),
            ("groups/dropped_flat", self.count(Outcome::Flat)),
            ("groups/skipped", self.count(Outcome::Skipped)),
            ("tokens/prompt", self.sum(|report| report.prompt_tokens as f64)),
            ("tokens/completion", self.sum(|report| report.completion_tokens as f64)),
        ];
        let mut metrics = Metrics::new();
        for (name, tally) in self.by_environment() {
            let mut own = tally.own_metrics(Split::Train, environments);
            own.insert("train/reward".into(), tally.mean_reward());
            own.extend(tally.yields());
            if tally.common_fault().is_some() {
                own.retain(|name, _| {
                    !["train/reward", "train/percent_correct"].contains(&&name[..])
                });
            }
            headline.add(&mut metrics, name, own);
        }
        metrics.extend(self.teacher_metrics(Split::Train));
        metrics.extend(self.yields());
        metrics.extend(common.map(|(name, value)| (name.to_owned(), value)));
        metrics
    }

    /// Speaks up when most replies are cut off and most groups teach nothing.
    pub(crate) fn truncation_warning(self) -> Option<String> {
        let (truncated, flat) = (100.0 * self.truncated_share(), 100.0 * self.flat_share());
        let limit = self.reports().map(|report| report.max_new_tokens).max()?;
        // A limit of one token is meant: the token is the answer.
        (limit > 1 && truncated >= 50.0 && flat >= 50.0).then(|| {
            format!(
                "{truncated:.0}% of replies were cut off at the limit of {limit} tokens, and {flat:.0}% of groups \
                 had equal rewards; raise the environment's train_max_tokens"
            )
        })
    }

    /// The cause and the fix, for a batch that gave no gradient.
    pub(crate) fn why_empty(self) -> String {
        if self.reports().next().is_none() {
            return format!(
                "no rollout could be scored: {}",
                self.first_reason().unwrap_or("there were none")
            );
        }
        self.truncation_warning().unwrap_or_else(|| match self.flat_share() {
            1.0 => format!(
                "every group was flat, with all its rewards equal (mean reward {:.2}), so the task is too easy or too \
                 hard for the policy; change the items, or raise the temperature or the group size",
                self.mean_reward()
            ),
            _ => "every reply with an advantage was masked; turn off grpo.mask_truncated, or allow longer replies".into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use rollcage_proto::v1::Scored;

    use super::*;

    #[test]
    fn a_group_that_a_pause_cancelled_has_not_failed() {
        let outcome = Outcome::Failed.into();
        let result = |is_cancelled| TicketResult { outcome, is_cancelled, ..Default::default() };
        assert_eq!(Tally(&[true, false, true].map(result)).yields()["groups/failed"], 1.0);
    }

    #[test]
    fn answers_of_one_token_are_not_called_cut_off() {
        for (max_new_tokens, is_warned) in [(1, false), (2, true)] {
            let report = Some(Report {
                scores: vec![0.0; 2],
                completions: 2,
                truncated: 2,
                max_new_tokens,
                ..Default::default()
            });
            let scored = Some(Scored { group: None, report });
            let results = [TicketResult { scored, ..Default::default() }];
            assert_eq!(Tally(&results).truncation_warning().is_some(), is_warned);
        }
    }
}
