//! An evaluation's scores item by item, which its standard errors and `rollcage compare` rest on.

use std::collections::{BTreeMap, BTreeSet};

use rollcage_proto::statistics::{Estimate, pass_at};
use rollcage_proto::v1::TicketResult;
use rollcage_proto::v1::measure::Aggregate;
use rollcage_proto::{by_item, floor_of};
use rollcage_run_folder::ItemScores;
use rollcage_telemetry::Metrics;

use crate::EnvironmentEntry;

pub(crate) const REWARD: &str = "reward";
const CORRECT: &str = "percent_correct";
/// The mean over replies, where `teacher_kl` is that over tokens.
const REPLY_KL: &str = "reply_teacher_kl";
const PASS_AT: &str = "pass@";

fn mean(values: impl Iterator<Item = f64> + Clone) -> f64 {
    Estimate::of_mean(values).value
}

/// By their names after `eval/`. With no score, a reply has the reward `floor`.
fn of_reply(result: &TicketResult, entry: Option<&EnvironmentEntry>, floor: f64) -> Metrics {
    let Some(report) = result.report().filter(|_| result.is_scored()) else {
        return [(REWARD.into(), floor), (CORRECT.into(), 0.0)].into();
    };
    let own = entry.map(|entry| (entry.item_scores)(result)).unwrap_or_default();
    let own =
        own.iter().filter_map(|(name, &value)| Some((name.strip_prefix("eval/")?.into(), value)));
    let means = report.measures.iter().filter(|measure| measure.aggregate() == Aggregate::Mean);
    let mut scores = Metrics::from_iter(means.map(|it| (it.name.clone(), it.value)).chain(own));
    scores.insert(REWARD.into(), mean(report.rewards()));
    if let Some(teacher) = &report.teacher {
        let tokens = f64::from(teacher.tokens.iter().sum::<u32>().max(1));
        scores.insert(REPLY_KL.into(), teacher.divergences.iter().sum::<f64>() / tokens);
    }
    scores
}

/// A reply solves its item if the score called `verdict` is 1 or more.
fn of_item(replies: &[Metrics], verdict: &str) -> Metrics {
    let mut scores = Metrics::new();
    for name in BTreeSet::from_iter(replies.iter().flat_map(Metrics::keys)) {
        scores.insert(name.clone(), mean(replies.iter().filter_map(|it| it.get(name).copied())));
    }
    let samples = replies.len();
    let solved = replies.iter().filter(|reply| reply.get(verdict) >= Some(&1.0)).count();
    for k in (1..=samples).filter(|&k| samples > 1 && (k.is_power_of_two() || k == samples)) {
        scores.insert(format!("{PASS_AT}{k}"), pass_at(k, solved, samples));
    }
    scores
}

/// Each item's results.
pub(crate) fn held_out(results: &[TicketResult]) -> impl Iterator<Item = &[TicketResult]> + Clone {
    by_item(results).filter(|item| item.iter().all(TicketResult::is_held_out))
}

/// Each item's results, with the number of the first item in its environment that has its prompt.
pub(crate) fn with_prompts(
    results: &[TicketResult],
) -> impl Iterator<Item = (&[TicketResult], u64)> {
    let mut firsts = BTreeMap::new();
    held_out(results).map(move |item| {
        let TicketResult { environment, number, .. } = &item[0];
        let key = item.iter().find_map(|reply| reply.report()?.prompt_key);
        (item, key.map_or(*number, |key| *firsts.entry((environment, key)).or_insert(*number)))
    })
}

/// `results` are one environment's, and `metrics` its own from them, which gain pass@K and the errors.
pub(crate) fn measure(
    results: &[TicketResult],
    entry: Option<&EnvironmentEntry>,
    metrics: &mut Metrics,
) -> ItemScores {
    let items = held_out(results);
    let reports = items.clone().flatten().filter_map(TicketResult::report);
    let prompts = with_prompts(results).map(|(item, first)| (item[0].number, first));
    let mut record = ItemScores {
        environment: results[0].environment.clone(),
        held_out: reports.clone().next().map(|it| it.held_out_digest.clone()).unwrap_or_default(),
        options: entry.map(|entry| entry.measuring.clone()).unwrap_or_default(),
        items: items.clone().map(|item| item[0].number).collect(),
        same_prompt: prompts.filter(|(item, first)| item != first).collect(),
        scores: BTreeMap::new(),
    };
    if let Some(report) = reports.clone().find(|report| !report.code_digest.is_empty()) {
        record.options.insert("code_digest".into(), report.code_digest.as_str().into());
    }
    let has = |name: &str| metrics.contains_key(&format!("eval/{name}"));
    if !has(REWARD) {
        return record;
    }

    let floor = floor_of(reports.flat_map(|report| report.rewards()));
    let verdict = if has(CORRECT) { CORRECT } else { REWARD };
    let score = |item: &[TicketResult]| {
        of_item(&Vec::from_iter(item.iter().map(|it| of_reply(it, entry, floor))), verdict)
    };
    let items = Vec::from_iter(items.map(score));
    for name in BTreeSet::from_iter(items.iter().flat_map(Metrics::keys)) {
        if has(name) || name.starts_with(PASS_AT) || name == REPLY_KL {
            let values = items.iter().map(|item| item.get(name).copied());
            record.scores.insert(name.clone(), values.collect());
        }
    }
    // It is set again below, as the mean over items that `compare` gives.
    metrics.remove("eval/reward");
    for name in record.scores.keys() {
        let Estimate { value, error } = Estimate::over_prompts(record.values(name));
        metrics.entry(format!("eval/{name}")).or_insert(value);
        metrics.extend(error.map(|error| (format!("eval/se/{name}"), error)));
    }
    record
}

#[cfg(test)]
mod tests {
    use rollcage_proto::Coverage;
    use rollcage_proto::v1::{Report, Scored};

    use super::*;

    /// NaN is a reply with no score.
    fn measured(items: &[&[f32]]) -> Metrics {
        let mut results = Vec::new();
        for (number, replies) in (0..).zip(items) {
            results.extend(replies.iter().map(|&score| {
                let report = Some(Report { scores: vec![score], ..Default::default() });
                let scored = score.is_finite().then_some(Scored { group: None, report });
                TicketResult { number, scored, ..Default::default() }
            }));
        }
        let mut metrics = Metrics::new();
        Coverage::new(&results).correct(&mut metrics);
        measure(&results, None, &mut metrics);
        metrics
    }

    #[test]
    fn replies_to_one_item_count_as_one() {
        let metrics = measured(&[&[1.0; 3], &[0.0; 3]]);
        assert_eq!((metrics["eval/reward"], metrics["eval/se/reward"]), (0.5, 0.5));
        let passes = metrics.keys().filter(|name| name.starts_with("eval/pass@"));
        assert_eq!(Vec::from_iter(passes), ["eval/pass@1", "eval/pass@2", "eval/pass@3"]);
    }

    #[test]
    fn an_unscored_reply_is_a_miss_and_too_many_leave_no_error() {
        let mut items = vec![&[1.0, 1.0][..]; 19];
        items.push(&[1.0, f32::NAN]);
        let metrics = measured(&items);
        assert_eq!((metrics["eval/pass@1"], metrics["eval/pass@2"]), (0.975, 1.0));
        assert_eq!(Vec::from_iter(measured(&items[17..]).into_keys()), ["eval/unscored_items"]);
    }
}
