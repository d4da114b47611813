//! What a run says of itself, for the commands and the pages that read it later.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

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
    /// As `group` in the samples.
    pub items: Vec<u64>,
    /// For each item, the mean over its replies, if it has that score. Empty if too many have none.
    pub scores: BTreeMap<String, Vec<Option<f64>>>,
}
