//! Several trainer ranks, and supervised processes.

mod launchers;
#[cfg(feature = "mpi")]
mod mpirun;
mod objectives;
mod supervised;

use std::fs;
use std::path::Path;
use std::process::Command;

use safetensors::SafeTensors;
use serde_json::Value;

use crate::harness::*;

/// Ranks add up the same terms as one process does, in another order. Each addition rounds by up to
/// half of f32's epsilon, so two sums of n terms are about epsilon * sqrt(n) apart. No step here has
/// more than 4,096 tokens. Leaving one out would change the sum by 1/4,096 or so, which is 32 times this.
const GRADIENT_BOUND: f64 = f32::EPSILON as f64 * 64.0;

/// With so large an epsilon, a step is in proportion to the mean gradient. The usual one makes a whole
/// step of a gradient that is nothing but rounding, and two runs then drift apart.
const PLAIN_STEPS: &str = "optimizer = { learning_rate = 0.03, epsilon = 1.0 }";

fn with_plain_steps(workspace: &Workspace) {
    let recipe = fs::read_to_string(workspace.path("tiny.toml")).unwrap();
    let others = recipe.lines().filter(|line| !line.trim_start().starts_with("optimizer"));
    workspace
        .write("tiny.toml", &Vec::from_iter([PLAIN_STEPS].into_iter().chain(others)).join("\n"));
}

/// Two judges with prompts of very different lengths. Rounding changes about one draw in 6,000 from
/// the whole vocabulary, and runs then part ways; between two verdicts it practically never does.
fn two_judges() -> Workspace {
    let workspace = Workspace::new();
    let recipe = fs::read_to_string(workspace.path("tiny.toml")).unwrap();
    let (start, judge) =
        recipe.split_once("[envs.synthetic]").unwrap().0.split_once("[envs.judge]").unwrap();
    let wordy = judge.replace("Pick.", &"Pick one. ".repeat(30));
    workspace.write("tiny.toml", &format!("{start}[envs.judge]{judge}[envs.wordy]{wordy}"));
    with_plain_steps(&workspace);
    workspace
}

fn with_sets<'a>(args: &[&'a str], sets: &[&'a str]) -> Vec<&'a str> {
    args.iter().copied().chain(sets.iter().flat_map(|&set| ["--set", set])).collect()
}

/// The values of the tensors whose names have `part`.
fn values(file: &Path, part: &str) -> Vec<f32> {
    let bytes = fs::read(file).unwrap();
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.retain(|(name, _)| name.contains(part));
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    let words = tensors.iter().flat_map(|(_, tensor)| tensor.data().as_chunks().0);
    words.map(|&word| f32::from_le_bytes(word)).collect()
}

/// AdamW's first moment: a weighted sum of the gradients that the ranks summed at each step.
pub(crate) fn summed_gradients(workspace: &Workspace, out: &str) -> Vec<f32> {
    let files = fs::read_dir(workspace.path(out).join("checkpoints")).unwrap();
    let is_part_of_a_step = |name: &str| name.starts_with("step-") && name.contains(".part-");
    let steps =
        files.flatten().filter(|file| is_part_of_a_step(&file.file_name().to_string_lossy()));
    let last = steps.max_by_key(|file| file.metadata().unwrap().modified().unwrap());
    values(&last.unwrap().path(), "moment_1")
}

/// The half of the adapter that starts at zero, and so is the sum of all steps.
pub(crate) fn summed_steps(workspace: &Workspace, out: &str) -> Vec<f32> {
    values(&workspace.path(out).join("adapter/adapter_model.safetensors"), "lora_B")
}

pub(crate) fn relative_error(actual: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let error: f64 = actual.iter().zip(expected).map(|(a, e)| f64::from(a - e).powi(2)).sum();
    (error / expected.iter().map(|&e| f64::from(e).powi(2)).sum::<f64>()).sqrt()
}

/// The groups of each committed step.
fn history(workspace: &Workspace, out: &str) -> Vec<(Value, Value)> {
    let rows = workspace.rows(&format!("{out}/batches.jsonl"));
    rows.iter().map(|row| (row["step"].clone(), row["groups"].clone())).collect()
}

/// The run in `out` has trained as the one in `single` has.
fn assert_trained_alike(workspace: &Workspace, out: &str) {
    assert_eq!(history(workspace, out), history(workspace, "single"));
    for (name, sums) in [("gradients", summed_gradients as fn(_, _) -> _), ("steps", summed_steps)]
    {
        let error = relative_error(&sums(workspace, out), &sums(workspace, "single"));
        println!("{out}: the summed {name} differ by {error:.1e}");
        assert!(error < GRADIENT_BOUND, "{out}: the summed {name} differ by {error:.1e}");
    }
    // Clipping would hide a gradient of the wrong scale.
    for name in ["train/grad_norm", "train/loss", "tokens/trained"] {
        let [ours, theirs] = [out, "single"].map(|out| workspace.series(out, name));
        assert!(ours.len() == theirs.len() && !ours.is_empty());
        let is_near = |(a, b): (&f64, &f64)| (a - b).abs() < 1e-4 * b.abs().max(1.0);
        assert!(ours.iter().zip(&theirs).all(is_near), "{name}: {ours:?} against {theirs:?}");
    }
}

#[test]
fn one_dropped_token_in_thousands_breaks_the_bound_on_gradients() {
    let workspace = Workspace::new();
    let recipe = format!(
        "model.name = {:?}\ntrain = {{ steps = 1, batch_size = 16 }}\n{PLAIN_STEPS}\n\
         envs.sft.train_dataset = 'chats.jsonl'",
        tiny_model("qwen3")
    );
    workspace.write("tiny.toml", &recipe);
    let tokens = [("whole", 200), ("cut", 199)].map(|(out, last_length)| {
        let chat = |n| {
            let reply = "7".repeat(if n == 15 { last_length } else { 200 });
            serde_json::json!({"prompt": format!("q{n}"), "completion": reply})
        };
        workspace.write_rows("chats.jsonl", (0..16).map(chat));
        workspace.run(out, &[]).succeeds();
        workspace.series(out, "tokens/trained")[0]
    });
    assert!(tokens[0] > 3000.0 && tokens[0] - tokens[1] == 1.0, "{tokens:?}");
    let error = relative_error(
        &summed_gradients(&workspace, "cut"),
        &summed_gradients(&workspace, "whole"),
    );
    println!("one token in {} changes the gradient by {error:.1e}", tokens[0]);
    assert!(error > 4.0 * GRADIENT_BOUND, "{error:.1e}");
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
pub(crate) fn services(workspace: &Workspace, queue: &str) -> (String, [Process; 3]) {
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
