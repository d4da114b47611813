//! Held-out items that have no score. The others are no fair sample, since a reward tends to fail on
//! the bad replies.

use std::collections::BTreeMap;

use crate::v1::TicketResult;
use crate::v1::ticket_result::Outcome;

/// With a larger share of its items unscored, an evaluation has no score.
const MOST_UNSCORED: f64 = 0.05;
/// The metrics that stay true however many items have no score.
const COUNTS: [&str; 3] = ["eval/unscored_items", "eval/skipped_items", "eval/failed_requests"];
/// The metrics by subset. Nothing says which subset an item with no report is from.
const BY_SUBSET: [&str; 3] = ["eval/percent_correct_", "eval/reward_", "eval/rb2_score"];

/// What an unscored item counts as, beside these scores: the lowest of them, and at most 0.
pub fn floor_of(scores: impl IntoIterator<Item = f64>) -> f64 {
    scores.into_iter().fold(0.0, f64::min)
}

/// How much of one environment's evaluation was scored.
pub struct Coverage {
    /// Of the held-out items, with the floor for each that has none.
    scores: Vec<f64>,
    pub unscored: usize,
    is_cancelled: bool,
    knows_subsets: bool,
    /// With `eval_samples`, an item has several results.
    counts_replies: bool,
    reason: String,
}

impl Coverage {
    pub fn new(results: &[TicketResult]) -> Self {
        let held_out = results.iter().filter(|result| result.is_held_out());
        let (scored, unscored): (Vec<_>, Vec<_>) = held_out.partition(|result| result.is_scored());
        let reports = scored.iter().filter_map(|result| result.report());
        let mut scores = Vec::from_iter(reports.flat_map(|report| report.rewards()));
        let floor = floor_of(scores.iter().copied());
        scores.extend(unscored.iter().map(|_| floor));
        let reason = unscored.iter().map(|result| &result.reason).find(|why| !why.is_empty());
        Self {
            scores,
            unscored: unscored.len(),
            is_cancelled: unscored.iter().any(|result| result.is_cancelled),
            knows_subsets: unscored.iter().all(|result| result.report().is_some()),
            counts_replies: crate::by_item(results).count() < results.len(),
            reason: reason.map_or("a request failed every attempt".into(), String::clone),
        }
    }

    /// An evaluation that was cut short has none, however few items it missed.
    pub fn has_score(&self) -> bool {
        !self.is_cancelled && self.unscored as f64 <= MOST_UNSCORED * self.scores.len() as f64
    }

    /// In words, if any item has no score.
    pub fn shortfall(&self) -> Option<String> {
        let (unscored, all) = (self.unscored, self.scores.len());
        let effect =
            if self.has_score() { "and count as the worst" } else { "so the whole has none" };
        let counted = if self.counts_replies { "replies" } else { "items" };
        (unscored > 0).then(|| {
            format!("{unscored} of {all} {counted} have no score, {effect}: {}", self.reason)
        })
    }

    /// Sets `eval/reward` and `eval/unscored_items`, and takes out what the unscored items could have raised.
    pub fn correct(&self, metrics: &mut BTreeMap<String, f64>) {
        let mean = self.scores.iter().sum::<f64>() / self.scores.len() as f64;
        metrics.insert("eval/reward".into(), mean);
        metrics.insert("eval/unscored_items".into(), self.unscored as f64);
        metrics.retain(|name, value| {
            let is_by_subset = BY_SUBSET.iter().any(|start| name.starts_with(start));
            let is_true = self.has_score() && (self.knows_subsets || !is_by_subset);
            value.is_finite() && (is_true || COUNTS.contains(&&name[..]))
        });
    }
}

impl TicketResult {
    /// For a result of an evaluation.
    pub fn is_held_out(&self) -> bool {
        self.report().is_none_or(|report| !report.is_uncounted)
    }

    /// One that was cancelled, as by a pause, is no fault of its environment.
    pub fn has_failed(&self) -> bool {
        self.outcome() == Outcome::Failed && !self.is_cancelled
    }

    pub fn is_scored(&self) -> bool {
        self.report().is_some_and(|report| !report.scores.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::v1::{Report, Scored};

    fn corrected(scored: usize, others: &[TicketResult]) -> BTreeMap<String, f64> {
        let report = Some(Report { scores: vec![1.0], ..Default::default() });
        let right =
            TicketResult { scored: Some(Scored { group: None, report }), ..Default::default() };
        let mut metrics = BTreeMap::from([("eval/percent_correct_easy".into(), 1.0)]);
        Coverage::new(&[&vec![right; scored], others].concat()).correct(&mut metrics);
        metrics
    }

    #[test]
    fn an_unscored_item_lowers_the_score_and_several_or_a_cancelled_one_take_it_away() {
        let failed = TicketResult::default();
        let cancelled = TicketResult { is_cancelled: true, ..Default::default() };
        assert_eq!(corrected(20, &[]).len(), 3);
        let one_short = corrected(19, std::slice::from_ref(&failed));
        assert_eq!((one_short["eval/reward"], one_short.len()), (0.95, 2));
        for none in [corrected(18, &[failed]), corrected(99, &[cancelled])] {
            assert_eq!(Vec::from_iter(none), [("eval/unscored_items".to_owned(), 1.0)]);
        }
    }
}
