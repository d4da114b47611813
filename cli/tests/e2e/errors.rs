//! What goes wrong gets one line, with the cause and the fix.

use std::fs;
use std::net::TcpListener;

use rollcage_model::{Adapter, ModelFiles};

use crate::harness::*;

/// Leaves the judge as the only environment.
fn judge_only() -> Workspace {
    let workspace = Workspace::new();
    let recipe = fs::read_to_string(workspace.path("tiny.toml")).unwrap();
    workspace.write("tiny.toml", recipe.split_once("[envs.synthetic]").unwrap().0);
    workspace
}

#[test]
fn mistakes_are_caught_before_anything_is_written() {
    let workspace = Workspace::new();
    workspace.write(
        "bad.jsonl",
        "{\"prompt\": \"q\", \"chosen\": \"a\", \"rejected\": \"b\"}\n{\"prompt\": 3}",
    );
    for (set, expected) in [
        ("train.stpes=3", &["unknown key `train.stpes`", "did you mean `steps`"][..]),
        ("model.name=./no/such/folder", &["no model `./no/such/folder`", "check the name"]),
        ("model.name=.", &["no config.json"]),
        ("envs.judge.group_size=1", &["envs.judge.group_size must be from 2"]),
        ("train.batch_size=10", &["does not hold whole groups", "8 or 12"]),
        ("envs.judge.num_choices=4", &["set num_choices = 2"]),
        ("envs.judge.train_dataset=bad.jsonl", &["bad.jsonl, line 2", "`prompt` must be"]),
        ("envs.judge.train_dataset=", &["nothing to train on", "train_dataset"]),
        ("queue.budget_mib=0", &["queue.budget_mib"]),
    ] {
        let run = workspace.run("out", &[set]).fails_with(expected);
        assert!(run.stderr().lines().count() == 1 && !workspace.path("out").exists(), "{set}");
    }
    workspace.start(&["run", "quickstrat"]).fails_with(&["`quickstrat`", "quickstart"]);
    workspace.start(&["env-host", "--server", "redis://x"]).fails_with(&["not a gRPC address"]);
}

#[test]
fn a_damaged_or_unsupported_model_is_named() {
    let workspace = Workspace::new();
    let model = workspace.copy_model("qwen2");
    workspace.edit_json("model/config.json", |config| config["intermediate_size"] = 7.into());
    workspace.worker(&model, &[]).fails_with(&["gate_proj.weight", "config.json implies [7, 64]"]);
    fs::File::options()
        .write(true)
        .open(workspace.path("model/model.safetensors"))
        .unwrap()
        .set_len(20_000)
        .unwrap();
    workspace.worker(&model, &[]).fails_with(&["model.safetensors", "cut short"]);
    workspace.write(
        "model/config.json",
        r#"{"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}"#,
    );
    workspace
        .worker(&model, &[])
        .fails_with(&["`GPT2LMHeadModel` is not supported", "Llama, Qwen2 or Qwen3"]);
}

#[test]
fn a_busy_port_names_its_flag() {
    let (workspace, taken) = (Workspace::new(), TcpListener::bind(ANY_PORT).unwrap());
    let address = taken.local_addr().unwrap().to_string();
    workspace.rollout_server(&address).fails_with(&[&address, "in use", "--grpc"]);
    let worker = ["inference-worker", "--model", ".", "--grpc", ANY_PORT, "--http", &address];
    workspace.start(&worker).fails_with(&[&address, "in use", "--http"]);
}

#[test]
fn a_folder_that_is_in_use_or_holds_something_else_is_left_alone() {
    let workspace = Workspace::new();
    let mut first = workspace.run("out", &["train.steps=100000"]);
    first.says("step      5/");
    workspace.run("out", &[]).fails_with(&["out is in use by another run", "--out"]);
    drop(first);
    workspace.run("out", &["seed=1"]).fails_with(&["another `seed`", "--out"]);

    workspace.write("metrics.jsonl", "mine");
    workspace.run(".", &[]).fails_with(&["`metrics.jsonl` would be overwritten", "--out"]);
    assert_eq!(fs::read_to_string(workspace.path("metrics.jsonl")).unwrap(), "mine");
}

#[test]
fn a_prompt_past_the_context_is_skipped_and_counted_unless_all_are() {
    let workspace = judge_only();
    let long = format!(r#"{{"prompt": "{}", "chosen": "a", "rejected": "b"}}"#, "x".repeat(600));
    workspace.write("long.jsonl", &long);
    let reason = "which leaves no room in the model's context of 512; shorten it";
    workspace
        .run("out", &["envs.judge.train_dataset=long.jsonl"])
        .fails_with(&["no rollout could be scored", reason]);
    workspace
        .start(&["eval", "tiny.toml", "--set", "envs.judge.eval_dataset=long.jsonl"])
        .fails_with(&[reason]);

    // The failed run learned nothing, so the mended one may take its folder.
    workspace.write("items.jsonl", &format!("{}\n{long}", workspace.text("items.jsonl")));
    let (held, other_long) = (workspace.text("held.jsonl"), long.replace("xx", "yy"));
    workspace.write("held.jsonl", &format!("{held}\n{held}\n{other_long}"));
    let run = workspace.run("out", &[]).succeeds();
    assert!(run.stderr().contains(reason) && run.stdout().contains("incomplete, as 1 of 21 items"));
    assert!(workspace.series("out", "train/skipped_items").iter().sum::<f64>() >= 2.0);
    assert_eq!(workspace.series("out", "eval/skipped_items"), [1.0; 3]);
}

#[test]
fn a_run_in_which_every_group_is_flat_ends_and_says_why() {
    let workspace = judge_only();
    let sure =
        ["envs.judge.rollout_temperature=0.001", "train.steps=1000", "train.max_empty_steps=3"];
    workspace.run("sure", &sure).fails_with(&[
        "saved at step 3",
        "every group was flat",
        "raise the temperature",
    ]);
    assert_eq!(workspace.series("sure", "groups/dropped_flat"), [16.0; 3]);

    let cut_off = [
        "envs.judge.verdict_only=false",
        "envs.judge.train_max_tokens=2",
        "envs.judge.eval_dataset=",
        "train.steps=2",
    ];
    let expected =
        "of replies were cut off at the limit of 2 tokens, and 100% of groups had equal rewards";
    let run = workspace.run("cut", &cut_off).fails_with(&[expected, "train_max_tokens"]);
    assert!(run.stderr().lines().any(|line| line.contains("step 1:") && line.contains(expected)));
}

#[test]
fn a_diverging_run_never_publishes_weights_that_are_not_finite() {
    let workspace = Workspace::new();
    workspace
        .run("out", &["optimizer.learning_rate=1e39"])
        .fails_with(&["not finite", "lower optimizer.learning_rate"]);
    assert_eq!(workspace.series("out", "train/skipped_not_finite"), [1.0; 5]);
    let published = fs::read_dir(workspace.path("out/queue/weights"))
        .unwrap()
        .map(|file| fs::read(file.unwrap().path()).unwrap());
    assert_eq!(std::collections::BTreeSet::from_iter(published).len(), 1, "the weights changed");
    let model = ModelFiles::open(tiny_model("qwen3").as_ref()).unwrap().architecture;
    assert!(
        Adapter::load(&workspace.path("out/adapter"), &model)
            .unwrap()
            .values
            .iter()
            .all(|value| value.is_finite())
    );
}
