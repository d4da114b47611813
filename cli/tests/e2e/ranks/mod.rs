//! Several trainer ranks, and supervised processes.

mod launchers;
#[cfg(feature = "mpi")]
mod mpirun;
mod objectives;
mod sharded;
mod supervised;

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use safetensors::SafeTensors;
use serde_json::Value;

use crate::harness::*;

/// Ranks add up the same terms as one process does, in another order. Each addition rounds by up to
/// half of f32's epsilon, so two sums of n terms are about epsilon * sqrt(n) apart. No step here has
/// more than 4,096 tokens. Leaving one out would change the sum by 1/4,096 or so, which is 32 times this.
const GRADIENT_BOUND: f64 = f32::EPSILON as f64 * 64.0;

/// A weight near 1 moves by about 1e-3 here, and each step rounds it by up to half of f32's epsilon.
const WEIGHT_BOUND: f64 = f32::EPSILON as f64 * 1000.0;

const FULL: &str = "train.tuning=full";
const SHARDED: &str = "train.sharding=full";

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

/// The tensors in `files` whose names start with `prefix`, by the rest of their names. The shards of a
/// tensor are put together.
fn tensors(files: &[PathBuf], prefix: &str) -> BTreeMap<String, Vec<f32>> {
    let mut shards = BTreeMap::new();
    for file in files {
        for (name, tensor) in SafeTensors::deserialize(&fs::read(file).unwrap()).unwrap().tensors()
        {
            let Some(name) = name.strip_prefix(prefix) else { continue };
            let (name, bounds) = name.split_once('[').unwrap_or((name, "0"));
            let start: usize = bounds.split('.').next().unwrap().parse().unwrap();
            let values = tensor.data().as_chunks().0.iter().map(|&word| f32::from_le_bytes(word));
            shards.insert((name.to_owned(), start), Vec::from_iter(values));
        }
    }
    let mut whole = BTreeMap::<_, Vec<f32>>::new();
    for ((name, _), values) in shards {
        whole.entry(name).or_default().extend(values);
    }
    whole
}

/// One column of the run's last checkpoint.
pub(crate) fn saved(workspace: &Workspace, out: &str, column: &str) -> BTreeMap<String, Vec<f32>> {
    let files = fs::read_dir(workspace.path(out).join("checkpoints")).unwrap().flatten();
    let named = Vec::from_iter(files.map(|file| (file.file_name().into_string().unwrap(), file)));
    let manifests =
        named.iter().filter(|(name, _)| name.starts_with("step-") && !name.contains(".part-"));
    let (last, _) =
        manifests.max_by_key(|(_, file)| file.metadata().unwrap().modified().unwrap()).unwrap();
    let own =
        named.iter().filter(|(name, _)| name.starts_with(last.trim_end_matches("safetensors")));
    tensors(&Vec::from_iter(own.map(|(_, file)| file.path())), &format!("{column}/"))
}

/// AdamW's first moment: a weighted sum of the gradients that the ranks summed at each step.
pub(crate) fn summed_gradients(workspace: &Workspace, out: &str) -> Vec<f32> {
    saved(workspace, out, "moment_1").into_values().flatten().collect()
}

/// The half of the adapter that starts at zero, and so is the sum of all steps.
pub(crate) fn summed_steps(workspace: &Workspace, out: &str) -> Vec<f32> {
    let all = tensors(&[workspace.path(out).join("adapter/adapter_model.safetensors")], "");
    all.into_iter()
        .filter(|(name, _)| name.contains("lora_B"))
        .flat_map(|(_, values)| values)
        .collect()
}

/// How far each weight of the tiny Qwen3 has moved.
pub(crate) fn moved_weights(workspace: &Workspace, out: &str) -> Vec<f32> {
    let end = saved(workspace, out, "parameters");
    let start = tensors(&[PathBuf::from(tiny_model("qwen3")).join("model.safetensors")], "");
    start
        .iter()
        .flat_map(|(name, old)| end[name].iter().zip(old).map(|(new, old)| new - old))
        .collect()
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
    let compare = |name: &str, sums: fn(&Workspace, &str) -> Vec<f32>, bound: f64| {
        let error = relative_error(&sums(workspace, out), &sums(workspace, "single"));
        println!("{out}: the summed {name} differ by {error:.1e}");
        assert!(error < bound, "{out}: the summed {name} differ by {error:.1e}");
    };
    compare("gradients", summed_gradients, GRADIENT_BOUND);
    match workspace.path(out).join("weights").exists() {
        true => compare("steps", moved_weights, WEIGHT_BOUND),
        false => compare("steps", summed_steps, GRADIENT_BOUND),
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
