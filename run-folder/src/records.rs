//! What a run says of itself, for the commands and the pages that read it later.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::STATE;

/// While a run is going, its [`STATE`] is touched this often.
pub const PULSE: Duration = Duration::from_secs(2);
/// Leaves room for a busy machine, and for clocks that differ.
const LONGEST_SILENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Running,
    Finished,
    Stopped,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Standing {
    pub state: State,
    pub why: String,
}

impl Standing {
    /// A run that is killed cannot say so, but its pulse ends.
    pub fn of(run: &Path) -> Option<Self> {
        let path = run.join(STATE);
        let said: Self = serde_json::from_slice(&fs::read(&path).ok()?).ok()?;
        let silence = fs::metadata(&path).ok()?.modified().ok()?.elapsed().unwrap_or_default();
        if said.state == State::Running && silence > LONGEST_SILENCE {
            let why = "it was killed, or its machine has stopped; run it again to resume".into();
            return Some(Self { state: State::Failed, why });
        }
        Some(said)
    }
}

/// The steps whose weights can be used.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct KeptSteps {
    /// The step that the run's folder itself stands for.
    pub latest: u64,
    pub best: Option<u64>,
    /// Paths within the run's folder.
    pub folders: BTreeMap<u64, String>,
}

/// One environment's held-out items in one evaluation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ItemScores {
    pub environment: String,
    /// The digest of the items. Empty if their host gives none.
    pub held_out: String,
    /// Those that say how an item was asked and scored.
    #[serde(default)]
    pub options: Map<String, Value>,
    /// As `group` in the samples.
    pub items: Vec<u64>,
    /// For an item that shares its prompt with earlier ones, the first of those.
    #[serde(default)]
    pub same_prompt: Vec<(u64, u64)>,
    /// For each item, the mean over its replies, if it has that score. Empty if too many have none.
    pub scores: BTreeMap<String, Vec<Option<f64>>>,
}

impl ItemScores {
    /// For each item, the first that has its prompt.
    pub fn prompts(&self) -> Vec<u64> {
        let firsts = BTreeMap::from_iter(self.same_prompt.iter().copied());
        self.items.iter().map(|item| *firsts.get(item).unwrap_or(item)).collect()
    }

    /// The prompt and the value of each item that has the score.
    pub fn values(&self, score: &str) -> impl Iterator<Item = (u64, f64)> {
        let values = self.scores.get(score).into_iter().flatten();
        self.prompts().into_iter().zip(values).filter_map(|(prompt, &value)| Some((prompt, value?)))
    }
}

/// The options that two evaluations had other values for. One that only a later release has is not among them.
pub fn differing<'a>(one: &'a Map<String, Value>, other: &Map<String, Value>) -> Vec<&'a str> {
    let differs = |(name, own): &(&String, &Value)| other.get(*name).is_some_and(|it| it != *own);
    one.iter().filter(differs).map(|(name, _)| name.as_str()).collect()
}

/// The metric that has the standard error of a held-out one.
pub fn error_name(metric: &str) -> Option<String> {
    match metric.strip_prefix("eval/") {
        Some(score) => Some(format!("eval/se/{score}")),
        None => {
            metric.split_once("/eval/").map(|(start, score)| format!("{start}/eval/se/{score}"))
        }
    }
}

/// Hands over the rows of one of a run's logs, if it is there. Counts the lines that are damaged or cut short.
pub fn read_rows<T: DeserializeOwned>(log: &Path, mut take: impl FnMut(T)) -> io::Result<usize> {
    let mut read = || {
        let mut damaged = 0;
        for line in BufReader::new(File::open(log)?).split(b'\n') {
            match serde_json::from_slice(&line?) {
                Ok(row) => take(row),
                Err(_) => damaged += 1,
            }
        }
        Ok(damaged)
    };
    read().or_else(|error: io::Error| match error.kind() {
        io::ErrorKind::NotFound => Ok(0),
        kind => Err(io::Error::new(kind, format!("cannot read {}: {error}", log.display()))),
    })
}
