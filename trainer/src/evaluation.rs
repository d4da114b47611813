//! From the results on the held-out items to scores.

use std::collections::BTreeMap;

use rollcage_proto::Coverage;
use rollcage_proto::statistics::Estimate;
use rollcage_proto::v1::TicketResult;
use rollcage_run_folder::{ItemScores, differing};
use rollcage_telemetry::Metrics;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::headline::Headline;
use crate::item_scores::{self, REWARD};
use crate::report::Tally;
use crate::{EnvironmentEntry, Split};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Evaluation {
    pub step: u64,
    pub metrics: Metrics,
    /// Why the scores do not cover every item, if they do not.
    pub incomplete: Option<String>,
    /// An environment left too many items unscored to have a score.
    #[serde(default)]
    pub lacks_a_score: bool,
    /// The digest of each environment's items.
    #[serde(default)]
    pub held_out: BTreeMap<String, String>,
    /// Each environment's options that say how they were asked and scored.
    #[serde(default)]
    pub options: BTreeMap<String, Map<String, Value>>,
}

impl Evaluation {
    pub(crate) fn new(
        step: u64,
        environments: &[EnvironmentEntry],
        headline: &mut Headline,
        results: &[TicketResult],
    ) -> (Self, Vec<ItemScores>) {
        let mut items = Vec::new();
        let (mut metrics, mut coverages) = (Metrics::new(), BTreeMap::new());
        for (name, tally) in Tally(results).by_environment() {
            let (mut own, coverage) =
                (tally.own_metrics(Split::Eval, environments), Coverage::new(tally.0));
            coverage.correct(&mut own);
            let entry = environments.iter().find(|entry| entry.environment.name == name);
            items.push(item_scores::measure(tally.0, entry, &mut own));
            headline.add(&mut metrics, name, own);
            coverages.insert(name, coverage);
        }
        let unscored: usize = coverages.values().map(|coverage| coverage.unscored).sum();
        metrics.insert("eval/unscored_items".into(), unscored as f64);

        let common = headline.evaluated(coverages.keys().copied());
        if common.iter().all(|name| coverages.get(&name[..]).is_some_and(Coverage::has_score)) {
            let own = items.iter().filter(|record| common.contains(&record.environment));
            let rewards = own.flat_map(|record| {
                record.values(REWARD).map(|(prompt, reward)| (&record.environment, prompt, reward))
            });
            let Estimate { value, error } = Estimate::over_environments(rewards);
            metrics.insert("eval/reward".into(), value);
            metrics.extend(error.map(|error| ("eval/se/reward".into(), error)));
            let own = results.iter().filter(|result| common.contains(&result.environment));
            metrics.extend(Tally(&Vec::from_iter(own.cloned())).teacher_metrics(Split::Eval));
        }
        metrics.retain(|_, value| value.is_finite());

        let shortfall = |(name, coverage): (&&str, &Coverage)| {
            let place = if coverages.len() > 1 { format!("in `{name}`, ") } else { String::new() };
            Some(place + &coverage.shortfall()?)
        };
        let incomplete =
            coverages.iter().filter_map(shortfall).reduce(|all, one| format!("{all}; {one}"));
        let lacks_a_score = !coverages.values().all(Coverage::has_score);
        let named = items.iter().filter(|record| !record.held_out.is_empty());
        let held_out = named.map(|it| (it.environment.clone(), it.held_out.clone())).collect();
        let options = items.iter().map(|it| (it.environment.clone(), it.options.clone())).collect();
        (Self { step, metrics, incomplete, lacks_a_score, held_out, options }, items)
    }

    /// Why their scores cannot be set side by side, if they cannot.
    pub(crate) fn change_to(&self, other: &Self) -> Option<String> {
        let is_same = |(name, own)| other.held_out.get(name).is_none_or(|digest| digest == own);
        if !self.held_out.iter().all(is_same) {
            return Some("the held-out items have changed".into());
        }
        self.options.iter().find_map(|(name, own)| {
            let option = *differing(own, other.options.get(name)?).first()?;
            Some(format!("envs.{name}.{option} has changed"))
        })
    }

    /// What makes one step better than another.
    pub(crate) fn merit(&self) -> Option<f64> {
        let divergence = self.metrics.get("eval/teacher_kl").unwrap_or(&0.0);
        Some(self.metrics.get("eval/reward")? - divergence)
    }
}

#[cfg(test)]
mod tests {
    use rollcage_proto::v1::{Plan, Report, Scored};

    use super::*;

    #[test]
    fn an_item_weighs_the_same_in_a_mix_however_many_replies_it_has() {
        let mut results = Vec::new();
        for (name, number, score, replies) in
            [("a", 0, 0.0, 4), ("a", 1, 1.0, 4), ("b", 0, 9.0, 1), ("b", 1, 9.0, 1)]
        {
            let report = Some(Report { scores: vec![score], ..Default::default() });
            let scored = Some(Scored { group: None, report });
            let result =
                TicketResult { environment: name.into(), number, scored, ..Default::default() };
            results.extend(vec![result; replies]);
        }
        let mut headline = Headline::default();
        let environments = vec!["a".into(), "b".into()];
        headline.settle(&Plan { environments, ..Default::default() }, &[]);
        let metrics = Evaluation::new(0, &[], &mut headline, &results).0.metrics;
        assert_eq!((metrics["eval/reward"], metrics["eval/se/reward"]), (4.75, 0.25));
    }
}
