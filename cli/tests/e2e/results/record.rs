//! A run's record says how it ended, with which settings, and on which data.

use serde_json::{Value, json};

use super::write_held_out;
use crate::harness::*;

fn state(workspace: &Workspace) -> Value {
    read_json(workspace.path("out/state.json"))
}

#[test]
fn a_change_is_recorded_with_its_step_and_only_if_a_step_is_trained_with_it() {
    let workspace = Workspace::new();
    workspace.run("out", &[]).succeeds();
    let keys = |step: u64| {
        let rows = workspace.rows("out/changes.jsonl").into_iter();
        let mut keys = Vec::from_iter(
            rows.filter(|row| row["step"] == step).map(|row| parse::<String>(&row["key"])),
        );
        keys.sort();
        keys
    };
    assert_eq!(keys(0), ["data.judge", "data.synthetic"]);

    let (recipe, faster) = (workspace.text("out/recipe.toml"), "optimizer.learning_rate=0.002");
    let again = workspace.run("out", &[faster]).succeeds().stdout();
    assert!(again.contains("Nothing was trained"), "{again}");
    assert_eq!((workspace.text("out/recipe.toml"), keys(6).len()), (recipe, 0));
    assert_eq!(state(&workspace)["state"], "finished");

    workspace.run("out", &[faster, "train.steps=8"]).succeeds();
    assert_eq!(keys(6), ["optimizer.learning_rate", "train.steps"]);
    let change = json!({"step": 6, "key": "optimizer.learning_rate", "from": 0.001, "to": 0.002});
    assert!(workspace.rows("out/changes.jsonl").contains(&change));
    assert!(workspace.text("out/recipe.toml").contains("learning_rate = 0.002"));
}

#[test]
fn a_registered_environment_is_named_by_digest_and_no_summary_spans_two_held_out_sets() {
    let workspace = Workspace::new();
    let mut run = workspace
        .rollcage("run tiny.toml --out out --json --grpc 127.0.0.1:0 --set train.steps=100000");
    let server = run.says("gRPC at ");
    run.says("\"step\":3,");
    assert_eq!(state(&workspace)["state"], "running");
    let register = |name: &str, sets: &[&str]| {
        let sets = sets.iter().flat_map(|set| ["--set", set]);
        workspace
            .envctl(&Vec::from_iter(
                ["register", name, "--server", &server].into_iter().chain(sets),
            ))
            .succeeds();
    };
    register("extra", &["type=synthetic", "group_size=4", "prompt_words=3", "train_max_tokens=2"]);
    write_held_out(&workspace, 30..36);
    std::fs::rename(workspace.path("held.jsonl"), workspace.path("other.jsonl")).unwrap();
    register("judge", &["eval_dataset=other.jsonl"]);
    run.says("the held-out items have changed");
    run.signal("INT");
    assert_eq!(run.exit().code(), Some(130));
    assert_eq!(state(&workspace)["state"], "stopped");

    let summary = &json_lines(&run.stdout()).pop().unwrap()["summary"];
    let [first, last] = ["first_evaluation", "last_evaluation"].map(|name| &summary[name]);
    assert!(first["step"].as_u64() > Some(0) && first["held_out"] == last["held_out"], "{summary}");
    assert!(summary["best"]["step"].as_u64() >= first["step"].as_u64());
    let changes = workspace.rows("out/changes.jsonl");
    let later =
        |key: &str| changes.iter().find(|row| row["key"] == key && row["step"] != 0).expect(key);
    assert_eq!(later("envs.judge.eval_dataset")["to"], "other.jsonl");
    assert_eq!(later("envs.extra")["to"]["type"], "synthetic");
    assert!(later("data.extra")["to"].is_string() && later("data.judge")["from"].is_string());
}

#[test]
fn a_pause_is_recorded_and_scores_start_again_only_if_they_are_taken_otherwise() {
    let workspace = Workspace::new();
    let mut run = workspace
        .rollcage("run tiny.toml --out out --json --grpc 127.0.0.1:0 --set train.steps=100000");
    let server = run.says("gRPC at ");
    run.says("\"step\":3,");
    let envctl = |words: &[&str]| workspace.envctl(&[words, &["--server", &server]].concat());
    envctl(&["pause", "synthetic"]).succeeds();
    envctl(&["register", "judge", "--set", "weight=3"]).succeeds();
    envctl(&["register", "judge", "--set", "custom_system_prompt=Choose."]).succeeds();
    run.says("envs.judge.custom_system_prompt has changed");
    run.signal("INT");
    assert_eq!(run.exit().code(), Some(130));

    assert_eq!(run.stderr().matches("compared from this step on").count(), 1);
    let summary = &json_lines(&run.stdout()).pop().unwrap()["summary"];
    let first = &summary["first_evaluation"];
    assert_eq!(first["options"]["judge"]["custom_system_prompt"], "Choose.");
    assert!(summary["best"]["step"].as_u64() >= first["step"].as_u64());
    let changes = workspace.rows("out/changes.jsonl");
    assert!(changes.iter().any(|row| row["key"] == "envs.synthetic.paused" && row["to"] == true));
}
