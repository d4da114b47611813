//! Optional copies of an environment's groups and evaluations, in the places that Atropos has.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use rollcage_proto::v1::{Report, ScoredDataGroup, TicketResult};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::LoadError;
use crate::metrics::{Metrics, Seen};
use crate::options::section;

section! {
    pub(crate) struct RecordOptions {
        /// Each evaluation writes metrics.json and samples.jsonl to step-N/ in this folder
        data_dir_to_save_evals: Option<PathBuf> = None,
        /// Each host adds the groups that it sends to this JSON Lines file
        data_path_to_save_groups: Option<PathBuf> = None,
        /// Log every request to the policy, and the ends of every reply
        pub(crate) full_debug: bool = false,
    }
}

/// When an item's evaluation began and ended.
#[derive(Deserialize)]
struct Timed {
    clock: [f64; 2],
}

pub(crate) fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

pub(crate) struct Records {
    times_evaluations: bool,
    groups: Option<Mutex<File>>,
}

impl RecordOptions {
    pub(crate) fn open(&self) -> Result<Records, LoadError> {
        let refused = |path: &Path, option: &str, error: io::Error| {
            LoadError(format!("cannot write to {}: {error}; change {option}", path.display()))
        };
        if let Some(folder) = &self.data_dir_to_save_evals {
            fs::create_dir_all(folder).map_err(|e| refused(folder, "data_dir_to_save_evals", e))?;
        }
        let groups = self.data_path_to_save_groups.as_ref().map(|path| {
            fs::create_dir_all(path.parent().unwrap_or(path))
                .and_then(|()| File::options().create(true).append(true).open(path))
                .map_err(|error| refused(path, "data_path_to_save_groups", error))
        });
        let groups = groups.transpose()?.map(Mutex::new);
        Ok(Records { times_evaluations: self.data_dir_to_save_evals.is_some(), groups })
    }

    /// `parameters` say how the replies were generated.
    pub(crate) fn save_evaluation(
        &self,
        model_name: &str,
        parameters: Value,
        metrics: &Metrics,
        results: &[TicketResult],
    ) -> io::Result<()> {
        let Some(folder) = &self.data_dir_to_save_evals else { return Ok(()) };
        let reported = || results.iter().filter_map(|result| Some((result, result.report()?)));
        let Some((first, _)) = reported().next() else { return Ok(()) };
        let clocks = Seen::<Timed>::new(results).observations;
        let times = || clocks.iter().flat_map(|timed| timed.clock);
        let summary = json!({
            "config_general": {
                "model_name": model_name,
                "total_evaluation_time_seconds": times().fold(f64::NAN, f64::max) - times().fold(f64::NAN, f64::min),
                "generation_parameters": parameters,
            },
            "complete": reported().filter(|(_, report)| !report.scores.is_empty()).count() == results.len(),
            "results": {"all": metrics},
        });
        let samples = reported().flat_map(|(_, report)| &report.samples_json);
        let folder = folder.join(format!("step-{}", first.weights_step));
        fs::create_dir_all(&folder)?;
        fs::write(
            folder.join("samples.jsonl"),
            String::from_iter(samples.flat_map(|row| [row, "\n"])),
        )?;
        fs::write(folder.join("metrics.json"), format!("{summary:#}\n"))
    }
}

impl Records {
    pub(crate) fn note_time(&self, report: &mut Report, start: f64) {
        if self.times_evaluations
            && let Ok(mut seen) = serde_json::from_str::<Map<_, _>>(&report.observation_json)
        {
            seen.insert("clock".into(), json!([start, now()]));
            report.observation_json = Value::Object(seen).to_string();
        }
    }

    pub(crate) fn save_group(&self, number: u64, group: &ScoredDataGroup) -> io::Result<()> {
        let Some(file) = &self.groups else { return Ok(()) };
        let trajectories = group.trajectories.iter().map(|trajectory| {
            json!({
                "tokens": trajectory.tokens,
                "logprobs": trajectory.logprobs,
                "mask": Vec::from_iter((0..trajectory.tokens.len()).map(|at| trajectory.is_trained(at))),
                "turns": Vec::from_iter(trajectory.turns.iter().map(|turn| json!({"start": turn.start, "branches_at": turn.branches_at}))),
                "score": trajectory.score,
                "advantages": trajectory.advantages,
                "finish_reason": crate::messages::finish_reason(trajectory),
            })
        });
        let row = json!({"number": number, "prompt": group.prompt, "trajectories": Vec::from_iter(trajectories)});
        file.lock().unwrap_or_else(PoisonError::into_inner).write_all(format!("{row}\n").as_bytes())
    }
}
