//! The run folder's metrics, samples, and records of batches and decisions.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rollcage_proto::v1::ticket_result::Outcome;
use rollcage_proto::v1::{TicketResult, Version};
use rollcage_run_folder::{
    BATCHES, CHANGES, DECISIONS, EVALUATION_SAMPLES, ItemScores, METRICS, SCORES, TRAINING_SAMPLES,
    environment_files,
};
use rollcage_storage::{WriteError, replace_file};
use rollcage_telemetry::{EventFiles, JsonLines, Metrics};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::Split;
use crate::changes::Change;

pub(crate) struct Logs {
    folder: PathBuf,
    open: BTreeMap<&'static str, JsonLines>,
    events: EventFiles,
}

/// A host chooses the name, so it must not lead anywhere.
fn is_plain(name: &str) -> bool {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    plain && !name.starts_with('.') && (1..200).contains(&name.len())
}

/// A rollout that failed has one row, with its error. So has a held-out item that was skipped.
fn sample_rows(result: &TicketResult, split: Split) -> Vec<Map<String, Value>> {
    let mut name = Map::new();
    name.insert("environment".into(), result.environment.as_str().into());
    name.insert("group".into(), result.number.into());
    let Some(report) = result.report() else {
        name.insert("group_scores".into(), json!([]));
        name.insert("error".into(), result.reason.as_str().into());
        let is_logged = split == Split::Eval || result.has_failed();
        return Vec::from_iter(is_logged.then_some(name));
    };
    let row = |(index, json): (usize, &String)| {
        let mut row = name.clone();
        // These cover the replies that are not logged too.
        if index == 0 {
            row.insert("group_scores".into(), report.rewards().collect());
            row.insert("group_truncated".into(), report.truncated.into());
            if !report.fault.is_empty() {
                row.insert("group_error".into(), report.fault.as_str().into());
            }
        }
        row.extend(serde_json::from_str::<Map<_, _>>(json).unwrap_or_default());
        row
    };
    report.samples_json.iter().enumerate().map(row).collect()
}

impl Logs {
    /// Cuts each log back to its length at a checkpoint.
    pub(crate) fn open(
        folder: &Path,
        step: u64,
        lengths: &BTreeMap<String, u64>,
        has_gate: bool,
    ) -> Result<Self, WriteError> {
        let files = [METRICS, TRAINING_SAMPLES, EVALUATION_SAMPLES, BATCHES, SCORES, CHANGES]
            .into_iter()
            .chain(has_gate.then_some(DECISIONS));
        let open = |file| {
            Ok((
                file,
                JsonLines::open(&folder.join(file), step, lengths.get(file).copied().unwrap_or(0))?,
            ))
        };
        Ok(Self {
            folder: folder.to_owned(),
            open: files.map(open).collect::<Result<_, _>>()?,
            events: EventFiles::open(folder, lengths)?,
        })
    }

    fn write(&mut self, file: &str, step: u64, row: Map<String, Value>) -> Result<(), WriteError> {
        self.open.get_mut(file).map_or(Ok(()), |log| log.append(step, row))
    }

    pub(crate) fn append<'a>(
        &mut self,
        step: u64,
        split: Split,
        metrics: &Metrics,
        results: impl IntoIterator<Item = &'a TicketResult>,
    ) -> Result<(), WriteError> {
        let (samples, kind) = if split == Split::Train {
            (TRAINING_SAMPLES, "train")
        } else {
            (EVALUATION_SAMPLES, "eval")
        };
        for result in results {
            for row in sample_rows(result, split) {
                self.write(samples, step, row)?;
            }
            let Some(report) = result.report() else { continue };
            for (name, text) in report.files.iter().filter(|(name, _)| is_plain(name)) {
                let folder = self.folder.join(environment_files(&result.environment, kind, step));
                replace_file(&folder.join(name), text)?;
            }
        }
        self.events.append(step, split == Split::Train, metrics)?;
        self.open.get_mut(METRICS).map_or(Ok(()), |log| log.append_metrics(step, metrics))
    }

    /// Which groups went into `weights`: their numbers, by environment.
    pub(crate) fn append_batch(
        &mut self,
        weights: &Version,
        results: &[TicketResult],
    ) -> Result<(), WriteError> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for result in results.iter().filter(|result| result.outcome() == Outcome::Filled) {
            groups.entry(&result.environment).or_default().push(result.number);
        }
        let row = [("groups", json!(groups)), ("weights", json!(weights.digest))];
        self.write(
            BATCHES,
            weights.step,
            Map::from_iter(row.map(|(name, value)| (name.to_owned(), value))),
        )
    }

    fn write_each(
        &mut self,
        file: &str,
        step: u64,
        rows: &[impl Serialize],
    ) -> Result<(), WriteError> {
        let object = |row| json!(row).as_object().cloned().unwrap_or_default();
        rows.iter().try_for_each(|row| self.write(file, step, object(row)))
    }

    pub(crate) fn append_items(
        &mut self,
        step: u64,
        items: &[ItemScores],
    ) -> Result<(), WriteError> {
        self.write_each(SCORES, step, items)
    }

    pub(crate) fn append_changes(
        &mut self,
        step: u64,
        changes: &[Change],
    ) -> Result<(), WriteError> {
        self.write_each(CHANGES, step, changes)
    }

    pub(crate) fn append_decision(
        &mut self,
        step: u64,
        row: Map<String, Value>,
    ) -> Result<(), WriteError> {
        self.write(DECISIONS, step, row)
    }

    /// Makes the logs durable, and returns their lengths.
    pub(crate) fn sync(&mut self) -> Result<BTreeMap<String, u64>, WriteError> {
        let mut lengths = self.events.sync()?;
        for (&file, log) in &mut self.open {
            lengths.insert(file.to_owned(), log.sync()?);
        }
        Ok(lengths)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_that_a_pause_cancelled_is_not_logged_as_an_error() {
        for (is_cancelled, rows) in [(true, 0), (false, 1)] {
            let outcome = Outcome::Failed.into();
            let result = TicketResult { outcome, is_cancelled, ..Default::default() };
            assert_eq!(sample_rows(&result, Split::Train).len(), rows);
        }
    }
}
