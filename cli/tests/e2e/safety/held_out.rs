//! A held-out item is never trained on.

use std::collections::BTreeSet;

use super::*;

const REWARD: &str = "len(reply) + hash(reply) % 7";

fn prompts(workspace: &Workspace, log: &str) -> BTreeSet<String> {
    let rows = workspace.rows(&format!("out/samples/{log}.jsonl"));
    rows.iter().map(|row| parse(&row["messages"][0]["content"])).collect()
}

/// Trains on every item, and gives what the run said.
fn train_apart(workspace: &Workspace, sets: &[&str]) -> String {
    let run = workspace.run("out", &[&["train.batch_size=96"], sets].concat()).succeeds();
    let [trained, held_out] = ["train", "eval"].map(|log| prompts(workspace, log));
    assert!(trained.len() >= 4 && !held_out.is_empty());
    assert!(trained.is_disjoint(&held_out), "{trained:?} and {held_out:?}");
    run.stderr()
}

#[test]
fn a_repeated_prompt_lands_on_one_side_of_a_split() {
    let workspace = Workspace::with_reward(REWARD);
    workspace.write_prompts("train.jsonl", (0..24).map(|row| row % 8));
    train_apart(&workspace, &["envs.command.eval_dataset=", "envs.command.eval_split=0.25"]);
}

#[test]
fn what_any_environment_holds_out_is_left_out_and_counted() {
    let workspace = Workspace::with_reward(REWARD);
    workspace.write_prompts("train.jsonl", 14..26);
    let recipe = workspace.text("tiny.toml");
    let other = recipe
        .split_once("[envs.command]")
        .unwrap()
        .1
        .replace("eval_dataset = 'held.jsonl'", "type = 'command'");
    workspace.write("tiny.toml", &format!("{recipe}\n[envs.other]{other}"));
    let said = train_apart(&workspace, &[]);
    for name in ["command", "other"] {
        assert!(
            said.contains(&format!("{name}: 6 items of train.jsonl are also held out")),
            "{said}"
        );
    }
}

#[test]
fn a_folders_splits_are_never_merged_or_used_twice() {
    let workspace = Workspace::with_reward(REWARD);
    let folder = |name: &str, files: &[&str]| {
        fs::create_dir(workspace.path(name)).unwrap();
        for (first, file) in (0..).step_by(10).zip(files) {
            workspace.write_prompts(&format!("{name}/{file}.jsonl"), first..first + 5);
        }
        ["train", "eval"].map(|side| format!("envs.command.{side}_dataset={name}"))
    };
    let [train, eval] = folder("one", &["all"]);
    workspace.run("out", &[&train, &eval]).fails_with(&[
        "all 5 items",
        "also held out",
        "eval_split",
    ]);
    let [train, _] = folder("kinds", &["train_sft-00000-of-00001", "train_gen-00000-of-00001"]);
    workspace.run("out", &[&train]).fails_with(&["several train splits", "train_gen", "`*`"]);
    let [train, eval] = folder("long", &["training", "testing"]);
    train_apart(&workspace, &[&train, &eval]);
    assert_eq!(prompts(&workspace, "eval").len(), 5);
}

#[test]
fn prompt_golfs_held_out_score_has_no_training_task_in_it() {
    let workspace = Workspace::new();
    let line = format!(
        "eval prompt-golf-mock --json --out out --set model.name={MODEL} --set envs.prompt_golf.eval_max_tokens=12"
    );
    let scores = json_lines(&workspace.rollcage(&line).succeeds().stdout()).remove(0);
    let (held_out, trained): (Vec<_>, Vec<_>) = workspace
        .rows("out/samples/eval.jsonl")
        .into_iter()
        .partition(|row| row["held_out"] == true);
    let mean = |rows: &[Value], name: &str| {
        rows.iter().map(|row| parse::<f64>(&row[name])).sum::<f64>() / rows.len() as f64
    };
    assert!((mean(&held_out, "reward") - mean(&trained, "reward")).abs() > 1e-4);
    for name in ["reward", "raw_task_score"] {
        let shown: f64 = parse(&scores[format!("eval/{name}")]);
        assert!((shown - mean(&held_out, name)).abs() < 1e-6, "{scores}");
    }
}

#[test]
fn a_run_does_not_resume_on_data_that_splits_otherwise() {
    let workspace = Workspace::with_reward(REWARD);
    let split = ["envs.command.eval_dataset=", "envs.command.eval_split=0.3", "train.steps=3"];
    workspace.run("out", &split[..2]).succeeds();
    workspace.write_prompts("train.jsonl", 100..127);
    workspace.run("out", &split).fails_with(&["held-out items of `command` have changed"]);
    workspace.write_prompts("train.jsonl", 100..120);
    workspace.run("out", &split).succeeds();
}

#[test]
fn an_environment_that_comes_late_cannot_hold_out_what_is_trained_on() {
    let workspace = Workspace::with_reward(REWARD);
    let (server, [_server, _worker, mut host]) = workspace.cluster(&tiny_model("qwen3"));
    let mut trainer =
        workspace.rollcage(&format!("trainer tiny.toml --server {server} --set train.steps=9999"));
    trainer.says("tokens/s");
    workspace.write_prompts("late.jsonl", 117..125);
    workspace.write_prompts("others.jsonl", 200..210);
    let late = "register late --set type=command --set command=cat --set group_size=4 --set train_dataset=others.jsonl";
    workspace
        .envctl_at(&server, &format!("{late} --set eval_dataset=train.jsonl"))
        .fails_with(&["all 20 items", "are trained on"]);
    workspace.envctl_at(&server, &format!("{late} --set eval_dataset=late.jsonl")).succeeds();
    host.says("late: 5 held-out items");
}
