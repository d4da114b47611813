//! The dashboard and the metric sinks.

mod pages;
mod sinks;

use std::process::Command;

use serde_json::json;

use crate::harness::*;

/// `scripts/needs/dashboard` installs it, with a browser's driver, TensorBoard and wandb.
const PYTHON: &str = "dashboard-python";
const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/dashboard");
const MARKUP: &str = "<img src=x onerror=alert(1)>";

fn script(workspace: &Workspace, name: &str, args: &[&str]) -> Process {
    let mut python = Command::new(PYTHON);
    python.arg(format!("{SCRIPTS}/{name}")).args(args).env("WANDB_ERROR_REPORTING", "false");
    workspace.launch(&mut python)
}

/// A run into `out` of it stands still after the step that the file `allowed` names. Its prompts and
/// replies hold markup, and its checkpoints are at steps 0, 4 and 8.
fn held_run(allowed: u64) -> Workspace {
    let workspace = Workspace::new();
    workspace.write("allowed", &allowed.to_string());
    let prompts = ["<script>a()</script>", "<script>b()</script>"];
    workspace.write_rows("train.jsonl", prompts.map(|prompt| json!({"prompt": prompt})));
    workspace
        .write_rows("held.jsonl", ["held 1", "held 2"].map(|prompt| json!({"prompt": prompt})));
    let recipe = format!(
        r#"
        model.name = {:?}
        train = {{ steps = 9, batch_size = 8, max_staleness = 0 }}
        optimizer.learning_rate = 1e-3
        gate.every = 4

        [envs.command]
        command = "python3 '{SCRIPTS}/reward.py'"
        timeout_seconds = 1200
        train_dataset = "train.jsonl"
        eval_dataset = "held.jsonl"
        reply_prefix = "{MARKUP}"
        group_size = 4
        rollout_temperature = 3.0
        train_max_tokens = 6
        eval_max_tokens = 1
        num_rollouts_per_group_for_logging = -1
        "#,
        tiny_model("qwen3")
    );
    workspace.write("tiny.toml", &recipe);
    workspace
}
