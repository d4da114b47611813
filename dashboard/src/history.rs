//! A run's metrics, as one series for each name.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::tail::parse;

/// The values that "early" and "recent" are means of.
pub(crate) const WINDOW: usize = 10;
/// Later names are left out.
const MAX_NAMES: usize = 2000;
/// Of all series together, at 8 bytes each. Beyond it, the long series lose detail.
const MAX_POINTS: usize = 1 << 24;

/// Scores by task, such as `eval/held_out/TASK/score`, can be thousands, and leave half to the others.
fn room_for(name: &str) -> usize {
    let score = name.split_once("eval/").map_or("", |(_, score)| score.trim_start_matches("se/"));
    if score.matches('/').count() > 1 { MAX_NAMES / 2 } else { MAX_NAMES }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Point {
    pub(crate) step: u32,
    pub(crate) value: f32,
}

pub(crate) fn mean(points: &[Point]) -> f64 {
    points.iter().map(|point| f64::from(point.value)).sum::<f64>() / points.len() as f64
}

#[derive(Serialize)]
pub(crate) struct Outline {
    first: f32,
    last: f32,
    last_step: u32,
    /// Over up to [`WINDOW`] values at each end, which never overlap.
    early: f64,
    recent: f64,
}

/// Borrows from the line, unless it has an escape.
#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Default)]
pub(crate) struct History {
    /// None is empty, and each is in the order of steps.
    series: BTreeMap<String, Vec<Point>>,
    points: usize,
    pub(crate) step: u32,
}

impl History {
    /// Takes a line of `metrics.jsonl`, unless it is damaged or out of order.
    pub(crate) fn add(&mut self, line: &[u8]) {
        let mut row: BTreeMap<Name, Option<f64>> = parse(line).unwrap_or_default();
        let step = row.remove(&Name("step".into())).flatten().map(|step| step as u32);
        let Some(step) = step.filter(|&step| step >= self.step) else { return };
        self.step = step;
        for (Name(name), value) in row {
            let Some(value) = value.map(|v| v as f32).filter(|v| v.is_finite()) else { continue };
            if let Some(series) = self.series.get_mut(&*name) {
                series.push(Point { step, value });
            } else if self.series.len() < room_for(&name) {
                self.series.insert(name.into_owned(), vec![Point { step, value }]);
            } else {
                continue;
            }
            self.points += 1;
        }
        if self.points > MAX_POINTS {
            self.coarsen();
        }
    }

    /// Averages pairs in the older half of each series that is longer than most.
    fn coarsen(&mut self) {
        let long = self.points / self.series.len() / 2;
        for series in self.series.values_mut().filter(|series| series.len() > long) {
            let (old, new) = series.split_at(series.len() / 2);
            let merged = |pair: &[Point]| Point { step: pair[0].step, value: mean(pair) as f32 };
            *series = old.chunks(2).map(merged).chain(new.iter().copied()).collect();
        }
        self.points = self.series.values().map(Vec::len).sum();
    }

    pub(crate) fn series(&self, name: &str) -> &[Point] {
        self.series.get(name).map_or(&[], Vec::as_slice)
    }

    /// What precedes `ending` in the names that have it.
    pub(crate) fn names_before<'a>(&'a self, ending: &'a str) -> impl Iterator<Item = &'a str> {
        self.series.keys().filter_map(move |name| name.strip_suffix(ending))
    }

    /// The standard errors of a held-out metric.
    pub(crate) fn errors(&self, name: &str) -> &[Point] {
        rollcage_run_folder::error_name(name).map_or(&[], |name| self.series(&name))
    }

    /// The values of the last [`WINDOW`] steps.
    pub(crate) fn recent(&self, name: &str) -> &[Point] {
        let series = self.series(name);
        &series[series.partition_point(|point| (self.step - point.step) as usize >= WINDOW)..]
    }

    /// Of a held-out score before the step `baseline`, at most the last value counts.
    pub(crate) fn outlines(&self, baseline: u64) -> BTreeMap<&str, Outline> {
        let outline = |name: &str, series: &[Point]| {
            let start = if name.contains("eval/") { baseline } else { 0 };
            let first = series.iter().position(|point| u64::from(point.step) >= start);
            let series = &series[first.unwrap_or(series.len() - 1)..];
            let (length, window) = (series.len(), (series.len() / 2).clamp(1, WINDOW));
            Outline {
                first: series[0].value,
                last: series[length - 1].value,
                last_step: series[length - 1].step,
                early: mean(&series[..window]),
                recent: mean(&series[length - window..]),
            }
        };
        self.series.iter().map(|(name, series)| (name.as_str(), outline(name, series))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damaged_rows_and_values_are_left_out() {
        let mut history = History::default();
        let lines = [
            r#"{"step":2,"a":1,"b\"":2,"huge":1e300,"none":null}"#,
            r#"{"step":1,"a":9}"#,
            r#"{"a":9}"#,
            r#"{"step":3,"a":"#,
            r#"{"step":4,"a":3}"#,
        ];
        lines.iter().for_each(|line| history.add(line.as_bytes()));
        assert_eq!(Vec::from_iter(history.outlines(0).into_keys()), ["a", "b\""]);
        let expected = [Point { step: 2, value: 1.0 }, Point { step: 4, value: 3.0 }];
        assert_eq!(history.series("a"), expected);
    }

    #[test]
    fn scores_by_task_leave_room_for_the_training_curves() {
        let tasks = (0..MAX_NAMES).map(|task| format!(r#","eval/held_out/{task}/score":1"#));
        let mut history = History::default();
        history.add(format!(r#"{{"step":0{}}}"#, String::from_iter(tasks)).as_bytes());
        history.add(br#"{"step":1,"train/reward":1}"#);
        assert_eq!(history.series("train/reward").len(), 1);
    }

    #[test]
    fn coarsening_spares_the_latest_steps_and_the_short_series() {
        let mut history = History::default();
        history.add(br#"{"step":0,"eval":1}"#);
        (1..=8).for_each(|n| history.add(format!(r#"{{"step":{n},"a":{n}}}"#).as_bytes()));
        history.coarsen();
        let values = Vec::from_iter(history.series("a").iter().map(|point| point.value));
        assert_eq!((values, history.points), (vec![1.5, 3.5, 5.0, 6.0, 7.0, 8.0], 7));
    }
}
