//! Several trainer ranks, and supervised processes.

mod launchers;
#[cfg(feature = "mpi")]
mod mpirun;
mod objectives;
mod supervised;

use std::fs;
use std::process::Command;

use safetensors::SafeTensors;
use serde_json::Value;

use crate::harness::*;

/// Ranks add up the same terms as one process does, in another order.
const TOLERANCE: f32 = 1e-5;

/// Two judges with prompts of very different lengths. Rounding changes about one draw in 6,000 from
/// the whole vocabulary, and runs then part ways; between two verdicts it practically never does.
fn two_judges() -> Workspace {
    let workspace = Workspace::new();
    let recipe = fs::read_to_string(workspace.path("tiny.toml")).unwrap();
    let (start, judge) =
        recipe.split_once("[envs.synthetic]").unwrap().0.split_once("[envs.judge]").unwrap();
    let wordy = judge.replace("Pick.", &"Pick one. ".repeat(30));
    workspace.write("tiny.toml", &format!("{start}[envs.judge]{judge}[envs.wordy]{wordy}"));
    workspace
}

fn with_sets<'a>(args: &[&'a str], sets: &[&'a str]) -> Vec<&'a str> {
    args.iter().copied().chain(sets.iter().flat_map(|&set| ["--set", set])).collect()
}

fn adapter(workspace: &Workspace, out: &str) -> Vec<f32> {
    let bytes = fs::read(workspace.path(out).join("adapter/adapter_model.safetensors")).unwrap();
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    let words = tensors.iter().flat_map(|(_, tensor)| tensor.data().as_chunks().0);
    words.map(|&word| f32::from_le_bytes(word)).collect()
}

/// The groups of each committed step.
fn history(workspace: &Workspace, out: &str) -> Vec<(Value, Value)> {
    let rows = workspace.rows(&format!("{out}/batches.jsonl"));
    rows.iter().map(|row| (row["step"].clone(), row["groups"].clone())).collect()
}

/// The run in `out` has trained as the one in `single` has.
fn assert_trained_alike(workspace: &Workspace, out: &str) {
    assert_eq!(history(workspace, out), history(workspace, "single"));
    let error = max_difference(&adapter(workspace, out), &adapter(workspace, "single"));
    println!("{out}: the weights differ by at most {error:.1e}");
    assert!(error < TOLERANCE);
    // AdamW would hide a gradient of the wrong scale.
    for name in ["train/grad_norm", "train/loss", "tokens/trained"] {
        let [ours, theirs] = [out, "single"].map(|out| workspace.series(out, name));
        assert!(ours.len() == theirs.len() && !ours.is_empty());
        let is_near = |(a, b): (&f64, &f64)| (a - b).abs() < 1e-4 * b.abs().max(1.0);
        assert!(ours.iter().zip(&theirs).all(is_near), "{name}: {ours:?} against {theirs:?}");
    }
}

/// The ids of all processes that `parent` has said it started, with their names, in order.
fn children(parent: &Process) -> Vec<(String, u32)> {
    let child = |line: &str| {
        let (before, after) = line.split_once(" is process ")?;
        Some((before.to_owned(), after.split(' ').next()?.parse().ok()?))
    };
    parent.stderr().lines().filter_map(child).collect()
}

/// Signals the latest process of that name.
fn signal_child(parent: &Process, name: &str, signal: &str) {
    let (_, id) = children(parent).into_iter().rfind(|(said, _)| said.ends_with(name)).unwrap();
    let kill = format!("kill -{signal} {id}");
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
}

/// One that has ended may not have been waited for yet.
fn is_running(id: u32) -> bool {
    let state = Command::new("ps").args(["-o", "stat=", "-p", &id.to_string()]).output().unwrap();
    state.status.success() && !state.stdout.trim_ascii().starts_with(b"Z")
}

fn has_left_a_child(parent: &Process) -> bool {
    let children = children(parent);
    assert!(!children.is_empty());
    children.into_iter().any(|(_, id)| is_running(id))
}

/// A rollout server with a queue of its own, a worker and a host.
fn services(workspace: &Workspace, queue: &str) -> (String, [Process; 3]) {
    let mut server = workspace.start(&[
        "rollout-server",
        "--grpc",
        ANY_PORT,
        "--http",
        ANY_PORT,
        "--data",
        queue,
    ]);
    let address = server.grpc_address();
    let worker = workspace.worker(&tiny_model("qwen3"), &["--server", &address, "--threads", "1"]);
    let host = workspace.start(&["env-host", "--server", &address]);
    (address, [server, worker, host])
}
