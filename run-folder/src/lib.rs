//! What a run's folder holds, for all that write or read one. Each name is a path within the folder.

mod baseline;
mod records;

use std::path::{Path, PathBuf};

use serde_json::Value;

pub use self::baseline::{Baseline, Conditions};
pub use self::records::{
    ItemScores, KeptSteps, PULSE, Standing, State, differing, error_name, read_rows,
};

/// The format that this release writes. It reads that and every earlier one.
pub const FORMAT: u64 = 1;

/// Marks the folder as a run's, holds its format, and is locked while the run is going.
pub const MARKER: &str = "run.json";
/// A [`Standing`].
pub const STATE: &str = "state.json";
/// As the run last trained with it, with every default written out.
pub const RECIPE: &str = "recipe.toml";
pub const QUEUE: &str = "queue";
pub const CHECKPOINTS: &str = "checkpoints";
/// The latest weights that are committed and that the gate has kept, in PEFT's format.
pub const ADAPTER: &str = "adapter";
/// The same where every weight is trained. It points at a checkpoint.
pub const WEIGHTS: &str = "weights";
/// Holds each [`kept_adapter`].
pub const KEPT: &str = "kept";
/// The path of the best of those.
pub const FINAL_POLICY: &str = "FINAL_POLICY.txt";
/// Holds each [`kept_step`].
pub const STEPS: &str = "steps";
/// The [`KeptSteps`].
pub const STEP_INDEX: &str = "steps/index.json";
/// The weights that a fork began with.
pub const ORIGIN: &str = "origin";
/// [`ItemScores`], for each environment in each evaluation.
pub const SCORES: &str = "scores.jsonl";
/// Each change of a setting or of an environment's data.
pub const CHANGES: &str = "changes.jsonl";
pub const METRICS: &str = "metrics.jsonl";
/// Which groups went into each step.
pub const BATCHES: &str = "batches.jsonl";
/// The gate's decisions.
pub const DECISIONS: &str = "rounds.jsonl";
/// The pairs that refinement trains on again.
pub const REPLAY: &str = "replay.jsonl";
pub const SAMPLES: &str = "samples";
pub const TRAINING_SAMPLES: &str = "samples/train.jsonl";
pub const EVALUATION_SAMPLES: &str = "samples/eval.jsonl";
pub const TENSORBOARD: &str = "tensorboard";
pub const WANDB: &str = "wandb";

/// All that a run may write at the top of its folder, besides the [`MARKER`].
pub const CONTENTS: [&str; 18] = [
    STATE,
    STEPS,
    SCORES,
    CHANGES,
    QUEUE,
    CHECKPOINTS,
    ADAPTER,
    WEIGHTS,
    SAMPLES,
    METRICS,
    BATCHES,
    DECISIONS,
    REPLAY,
    KEPT,
    TENSORBOARD,
    WANDB,
    FINAL_POLICY,
    RECIPE,
];

/// The weights that one of the gate's decisions kept.
pub fn kept_adapter(decision: u64) -> String {
    format!("{KEPT}/round-{decision}")
}

pub fn kept_step(step: u64) -> String {
    format!("{STEPS}/{step}")
}

/// Each held-out item's score at one of the gate's decisions.
pub fn gate_scores(decision: u64) -> String {
    format!("{SAMPLES}/gate/round-{decision}.json")
}

/// The pairs that a round of refinement gathered.
pub fn pairs(round: u64) -> String {
    format!("{SAMPLES}/pairs/round-{round}.jsonl")
}

/// Where the files go that come with an environment's results. `split` is `train` or `eval`.
pub fn environment_files(environment: &str, split: &str, step: u64) -> PathBuf {
    format!("{SAMPLES}/{environment}/{split}-{step}").into()
}

pub fn is_marked(folder: &Path) -> bool {
    folder.join(MARKER).is_file()
}

/// What goes in a new [`MARKER`].
pub fn marker_text() -> String {
    format!("{{\"format\": {FORMAT}}}\n")
}

/// `None` if `text` is not that of a [`MARKER`].
pub fn format_in(text: &str) -> Option<u64> {
    serde_json::from_str::<Value>(text).ok()?["format"].as_u64()
}
