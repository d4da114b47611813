//! What goes wrong gets one line, with the cause and the fix.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use rollcage_model::{Adapter, ModelFiles};
use serde_json::json;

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
    workspace.write("bad.jsonl", "\n{\"prompt\": [3]}");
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
        .fails_with(&["`GPT2LMHeadModel` is not supported", "llama, qwen2, qwen3"]);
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
    let run = workspace.run("sure", &sure).fails_with(&[
        "saved at step 3",
        "every group was flat",
        "raise the temperature",
    ]);
    assert_eq!(workspace.series("sure", "groups/dropped_flat"), [16.0; 3]);
    assert_eq!(workspace.series("sure", "groups/missing"), [4.0; 3]);
    let short = "step 1: the batch is short: judge gave 0 of its 4 groups, since 16 of the 16";
    assert_eq!(run.stderr().matches("the batch is short").count(), 1);
    assert!(run.stderr().contains(short), "{}", run.stderr());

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
    // One manifest, and its one part.
    assert_eq!(std::collections::BTreeSet::from_iter(published).len(), 2, "the weights changed");
    let model = ModelFiles::open(tiny_model("qwen3").as_ref()).unwrap().architecture;
    assert!(
        Adapter::load(&workspace.path("out/adapter"), &model)
            .unwrap()
            .values
            .iter()
            .all(|value| value.is_finite())
    );
}

#[test]
fn a_recipe_with_no_data_does_not_train_on_the_built_in_items() {
    let unset = ["envs.judge.train_dataset=", "envs.judge.eval_dataset="];
    judge_only().run("out", &unset).fails_with(&["train_dataset must be set", "builtin:easy"]);
}

#[test]
fn the_advice_on_a_truncated_queue_leads_to_the_same_run() {
    let workspace = Workspace::new();
    let line =
        "run tiny.toml --set envs.judge.eval_dataset= --set envs.synthetic.train_max_tokens=2";
    let run = |more: &str| workspace.rollcage(&format!("{line} {more}"));
    run("--out whole --set train.steps=2").succeeds();
    run("--out cut --set train.steps=1").succeeds();
    let queue = workspace.path("cut/queue/queue.redb");
    fs::File::options().write(true).open(&queue).unwrap().set_len(20_000).unwrap();
    let advice = ["cut/queue/queue.redb is damaged", "delete it", "--restore"];
    run("--out cut --set train.steps=2").fails_with(&advice);

    fs::remove_file(queue).unwrap();
    run("--out cut --set train.steps=2 --restore").succeeds();
    let weights = |out| fs::read(workspace.path(out).join("adapter/adapter_model.safetensors"));
    assert!(weights("cut").unwrap() == weights("whole").unwrap());
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_is_not_taken_for_a_server_that_is_away() {
    let workspace = Workspace::new();
    fs::create_dir(workspace.path("out")).unwrap();
    workspace.write("out/run.json", "");
    std::os::unix::fs::symlink("/dev/full", workspace.path("out/.recipe.toml.partial")).unwrap();
    workspace.run("out", &[]).fails_with(&["No space left", "once there is room"]);

    // A write past the limit on file sizes then fails as on a full disk, instead of ending it.
    let script =
        format!("trap '' XFSZ; exec \"$0\" rollout-server --grpc {ANY_PORT} --http {ANY_PORT}");
    let mut shell = Command::new("sh");
    let mut server = workspace.launch(shell.args(["-c", &script, env!("CARGO_BIN_EXE_rollcage")]));
    let address = server.grpc_address();
    let limit = ["--pid", &server.id().to_string(), "--fsize=8192:"];
    workspace.launch(Command::new("prlimit").args(limit)).succeeds();
    let register = workspace.envctl(&["register", "synthetic", "--server", &address]);
    let register = register.fails_with(&["is not ready: the queue's storage failed", "too large"]);
    assert!(!register.stderr().contains("cannot reach"), "{}", register.stderr());
}

#[test]
fn escape_codes_never_reach_the_terminal() {
    const CODES: &str = "x\x1b[2J\r\u{9b}y";
    let assert_spelt_out = |text: String| {
        let is_obeyed = |character: char| character.is_control() && character != '\n';
        assert!(text.contains("[2J") && !text.contains(is_obeyed), "{text:?}");
    };
    let workspace = Workspace::new();
    workspace.write_rows("columns.jsonl", [json!({CODES: 1})]);
    let preview = ["preview", "math", "--set", "train_dataset=columns.jsonl"];
    for format in ["text", "json"] {
        let mut process = workspace.envctl(&[&preview[..], &["--log-format", format]].concat());
        assert_eq!(process.exit().code(), Some(1));
        assert_spelt_out(process.stderr());
    }

    workspace.write_rows("items.jsonl", [json!({"prompt": CODES, "answer": 1})]);
    let preview = ["preview", "math", "--set", "train_dataset=items.jsonl"];
    assert_spelt_out(workspace.envctl(&preview).succeeds().stdout());

    workspace.write_rows("answer.jsonl", [json!({"error": CODES})]);
    workspace.write("reward.sh", "while read line; do cat answer.jsonl; done");
    workspace.write_rows("cases.jsonl", [json!({"item": {"prompt": "q"}, "completion": "a"})]);
    let score = ["score", "command", "cases.jsonl", "--set", "command=sh reward.sh"];
    let scored = workspace.envctl(&score).fails_with(&["no score"]);
    assert_spelt_out(scored.stderr());
    assert_spelt_out(scored.stdout());
    assert!(json_lines(&scored.stdout())[0]["error"].as_str().unwrap().contains("[2J"));

    let recipe = format!(
        "model.name = {:?}\ntrain = {{ steps = 1, batch_size = 2 }}\n\
         [envs.command]\ncommand = 'sh reward.sh'\ntrain_dataset = 'items.jsonl'\n\
         group_size = 2\ntrain_max_tokens = 1",
        tiny_model("qwen3")
    );
    workspace.write("tiny.toml", &recipe);
    let mut run = workspace.run("out", &[]);
    run.exit();
    assert!(run.stderr().contains("items were left out"), "{}", run.stderr());
    assert_spelt_out(run.stderr());
}
