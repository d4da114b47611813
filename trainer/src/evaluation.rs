//! From the results on the held-out items to scores.

use std::collections::BTreeMap;

use rollcage_proto::Coverage;
use rollcage_proto::v1::TicketResult;
use rollcage_telemetry::Metrics;
use serde::{Deserialize, Serialize};

use crate::headline::Headline;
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
}

impl Evaluation {
    pub(crate) fn new(
        step: u64,
        environments: &[EnvironmentEntry],
        headline: &mut Headline,
        results: &[TicketResult],
    ) -> Self {
        let (mut metrics, mut coverages) = (Metrics::new(), BTreeMap::new());
        for (name, tally) in Tally(results).by_environment() {
            let (mut own, coverage) =
                (tally.own_metrics(Split::Eval, environments), Coverage::new(tally.0));
            coverage.correct(&mut own);
            headline.add(&mut metrics, name, own);
            coverages.insert(name, coverage);
        }
        let unscored: usize = coverages.values().map(|coverage| coverage.unscored).sum();
        metrics.insert("eval/unscored_items".into(), unscored as f64);

        let common = headline.evaluated(coverages.keys().copied());
        let scored =
            |name: &String| coverages.get(&name[..]).filter(|coverage| coverage.has_score());
        if let Some(parts) = common.iter().map(scored).collect::<Option<Vec<_>>>() {
            let scores =
                Vec::from_iter(parts.iter().flat_map(|coverage| &coverage.scores).copied());
            metrics.insert("eval/reward".into(), scores.iter().sum::<f64>() / scores.len() as f64);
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
        Self { step, metrics, incomplete, lacks_a_score }
    }
}
