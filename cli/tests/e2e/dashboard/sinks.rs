//! TensorBoard and Weights & Biases, through their own reader and client.

use std::collections::BTreeMap;
use std::process::Command;

use serde_json::{Value, json};

use super::{MARKUP, PYTHON, held_run, script};
use crate::harness::*;

/// Offline, and with all its files in the workspace.
fn wandb(workspace: &Workspace, args: &[&str]) -> Process {
    let home = workspace.path("home").display().to_string();
    let folders =
        ["WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"].map(|name| (name, &*home));
    let offline = [("WANDB_MODE", "offline"), ("WANDB_ERROR_REPORTING", "false")];
    workspace.start_with(&[&["wandb"], args].concat(), &[&folders[..], &offline].concat())
}

#[test]
fn both_hold_the_metrics_of_a_run_that_was_killed_and_resumed() {
    let workspace = held_run(6);
    let mut run = workspace.start(&["run", "tiny.toml", "--out", "out", "--json"]);
    run.says(r#""step":6,"#);
    let args = ["out", "--follow", "--table-every", "3", "--python", PYTHON];
    let mut mirror = wandb(&workspace, &args);
    let mut tensorboard = script(&workspace, "read_tensorboard.py", &[]);
    tensorboard.says("has read to step 6");
    mirror.says("offline");
    run.kill_at(r#""step":6,"#);
    workspace.write("allowed", "9");
    workspace.run("out", &[]).succeeds();
    workspace.write("resumed", "");
    mirror.signal("INT");
    assert_eq!(mirror.succeeds().stdout(), "sent the run up to step 9\n");

    // The timings tell the steps that were taken again from those that were lost.
    let rows = workspace.rows("out/metrics.jsonl");
    let mut scalars = BTreeMap::<String, Vec<(u64, f32)>>::new();
    for row in &rows {
        for (name, value) in row.as_object().unwrap().iter().filter(|(name, _)| *name != "step") {
            scalars.entry(name.clone()).or_default().push((parse(&row["step"]), parse(value)));
        }
    }
    assert_eq!((scalars["time/step_seconds"].len(), scalars["eval/reward"].len()), (9, 4));
    let read = tensorboard.succeeds().stdout();
    assert_eq!(json_lines(read.split_once('\n').unwrap().1), [json!(scalars), json!(scalars)]);

    let copies = json_lines(&script(&workspace, "read_wandb.py", &[]).succeeds().stdout());
    let [lost, copy] = &copies[..] else { panic!("{} copies", copies.len()) };
    assert_eq!((&lost["tags"], &copy["tags"]), (&json!(["superseded"]), &json!([])));
    assert_eq!(copy["history"], json!(rows));
    let described =
        json!([copy["project"], copy["name"], copy["config"]["train"]["steps"], copy["exit"]]);
    assert_eq!(described, json!(["rollcage", "out", 9, 0]));
    assert!(copy["axes"].as_array().unwrap().contains(&json!(["*", "step"])));

    let tables =
        |name| copy["tables"].as_array().unwrap().iter().filter(move |t| t["name"] == name);
    let sent = Vec::from_iter(
        tables("train/rollouts").flat_map(|table| parse::<Vec<Value>>(&table["data"])),
    );
    let samples = workspace.rows("out/samples/train.jsonl");
    let due = samples.iter().filter(|row| [1, 3, 6, 9].contains(&parse(&row["step"])));
    let expected = due.map(|row| {
        let [prompt, reply] = [0, 1].map(|turn| &row["messages"][turn]["content"]);
        json!([row["step"], "command", row["group"], prompt, reply, row["score"]])
    });
    assert_eq!(sent, Vec::from_iter(expected));
    assert!(sent.len() == 32 && sent[0][4].as_str().unwrap().starts_with(MARKUP));
    assert_eq!(tables("eval/rollouts").count(), 4);
}

#[test]
fn wandb_names_what_it_lacks() {
    let workspace = Workspace::new();
    wandb(&workspace, &["."]).fails_with(&["there is no run in ."]);
    workspace.write("metrics.jsonl", "{\"step\":1}\n");
    wandb(&workspace, &[".", "--python", "absent"])
        .fails_with(&["cannot start absent", "--python"]);
    workspace
        .launch(Command::new("python3").args(["-m", "venv", "--without-pip", "bare"]))
        .succeeds();
    std::fs::create_dir(workspace.path("wandb")).unwrap();
    wandb(&workspace, &[".", "--follow", "--python", "bare/bin/python"])
        .fails_with(&["pip install wandb"]);
}
