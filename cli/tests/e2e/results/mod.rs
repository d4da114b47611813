//! What a researcher reads off a run: errors, comparisons, kept steps and its record; resting; DPO.

mod dpo;
mod record;
mod scores;
mod steps;

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::*;

/// What a script in `tests/results` prints last.
fn ask(workspace: &Workspace, script: &str, args: &[&str]) -> Value {
    let mut python = Command::new(from_test_script("TEST_PYTHON"));
    python.arg(format!("{}/../tests/results/{script}", env!("CARGO_MANIFEST_DIR"))).args(args);
    let printed = workspace.launch(&mut python).succeeds().stdout();
    serde_json::from_str(printed.lines().last().unwrap()).unwrap()
}

fn write_held_out(workspace: &Workspace, numbers: std::ops::Range<u32>) {
    let row = |n| json!({"prompt": format!("q{n}"), "chosen": "yes", "rejected": "no"});
    workspace.write_rows("held.jsonl", numbers.map(row));
}

fn assert_close(ours: &Value, theirs: &Value, tolerance: f64, what: &str) {
    let (ours, theirs) = (ours.as_f64().expect(what), theirs.as_f64().expect(what));
    assert!((ours - theirs).abs() <= tolerance, "{what}: {ours} against {theirs}");
}
