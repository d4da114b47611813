//! The run folder's metrics, samples and record of batches.

use std::collections::BTreeMap;
use std::path::Path;

use rollcage_proto::v1::ticket_result::Outcome;
use rollcage_proto::v1::{TicketResult, Version};
use rollcage_telemetry::{JsonLines, Metrics, WriteError};
use serde_json::{Map, Value, json};

use crate::Split;

const FILES: [&str; 4] =
    ["metrics.jsonl", "samples/train.jsonl", "samples/eval.jsonl", "batches.jsonl"];

/// In the order of [`FILES`].
pub(crate) struct Logs([JsonLines; 4]);

impl Logs {
    /// Cuts each log back to its length at a checkpoint.
    pub(crate) fn open(folder: &Path, lengths: &BTreeMap<String, u64>) -> Result<Self, WriteError> {
        let [metrics, train, eval, batches] = FILES.map(|file| {
            JsonLines::open(&folder.join(file), lengths.get(file).copied().unwrap_or(0))
        });
        Ok(Self([metrics?, train?, eval?, batches?]))
    }

    pub(crate) fn append<'a>(
        &mut self,
        step: u64,
        split: Split,
        metrics: &Metrics,
        results: impl IntoIterator<Item = &'a TicketResult>,
    ) -> Result<(), WriteError> {
        let [metrics_log, train, eval, _] = &mut self.0;
        let samples = if split == Split::Train { train } else { eval };
        for result in results {
            for json in result.report().iter().flat_map(|report| &report.samples_json) {
                let mut row =
                    Map::from_iter([("environment".to_owned(), Value::from(&*result.environment))]);
                row.extend(serde_json::from_str::<Map<_, _>>(json).unwrap_or_default());
                samples.append(step, row)?;
            }
        }
        metrics_log.append_metrics(step, metrics)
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
        let [.., batches] = &mut self.0;
        batches
            .append(weights.step, Map::from_iter(row.map(|(name, value)| (name.to_owned(), value))))
    }

    /// Makes the logs durable, and returns their lengths.
    pub(crate) fn sync(&mut self) -> Result<BTreeMap<String, u64>, WriteError> {
        FILES
            .iter()
            .zip(&mut self.0)
            .map(|(&file, log)| Ok((file.to_owned(), log.sync()?)))
            .collect()
    }
}
