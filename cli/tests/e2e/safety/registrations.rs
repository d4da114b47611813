//! What `envctl` changes stays changed, and what fails changes nothing.

use super::*;

fn trainer(workspace: &Workspace, server: &str) -> Process {
    let mut trainer = workspace
        .rollcage(&format!("trainer tiny.toml --server {server} --out run --set train.steps=9999"));
    trainer.says("tokens/s");
    trainer
}

fn await_steps(workspace: &Workspace, count: usize) {
    let steps = || workspace.rows_so_far("run/batches.jsonl").len();
    let before = steps();
    wait_until("more steps", || (steps() >= before + count).then_some(()));
}

#[test]
fn register_changes_what_it_names_and_a_restart_undoes_nothing() {
    let workspace = Workspace::new();
    let (server, _roles) = workspace.cluster(&tiny_model("qwen3"));
    let first = trainer(&workspace, &server);
    let envctl = |line| json_lines(&workspace.envctl_at(&server, line).succeeds().stdout());
    let mut expected = envctl("status").remove(0)["options"].clone();

    let changed = envctl("register judge --set inference_weight=3").remove(0);
    expected["weight"] = json!(3.0);
    assert_eq!(changed["changes"], json!({"weight": {"from": 1.0, "to": 3.0}}));
    assert_eq!(changed["options"], expected);
    envctl("unregister synthetic");
    drop(first);
    let _second = trainer(&workspace, &server);
    let all = envctl("status");
    assert!(all.len() == 1 && all[0]["options"] == expected, "{all:?}");
}

#[test]
fn a_register_that_fails_costs_the_running_environment_no_group() {
    let workspace = Workspace::new();
    let (server, _roles) = workspace.cluster(&tiny_model("qwen3"));
    let _trainer = trainer(&workspace, &server);
    let whole = "--set type=pairwise_judgement --set num_choices=2 --set verdict_only=true";
    for fault in
        ["train_dataset=missing.jsonl", "train_dataset=items.jsonl --set group_size=5"].repeat(3)
    {
        workspace
            .envctl_at(&server, &format!("register judge {whole} --set {fault}"))
            .fails_with(&["earlier options stay"]);
        await_steps(&workspace, 1);
    }

    // This one takes its time to fail: the host reads from a pipe, which is held open.
    let pipe = workspace.path("slow.jsonl");
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let slow = workspace
        .envctl_at(&server, &format!("register judge {whole} --set train_dataset=slow.jsonl"));
    let open = std::fs::File::create(&pipe).unwrap();
    await_steps(&workspace, 5);
    std::fs::remove_file(&pipe).unwrap();
    drop(open);
    slow.fails_with(&["earlier options stay"]);

    let mut steps = workspace.rows_so_far("run/metrics.jsonl");
    steps.retain(|row| row["groups/failed"].is_number());
    assert!(
        steps
            .iter()
            .all(|row| row["groups/failed"] == 0.0 && row["judge/train/reward"].is_number())
    );
}

#[test]
fn a_host_with_other_data_gets_no_tickets_and_is_named() {
    let workspace = Workspace::with_reward("len(reply) + hash(reply) % 7");
    let (server, _roles) = workspace.cluster(&tiny_model("qwen3"));
    let mut trainer = trainer(&workspace, &server);
    let elsewhere = Workspace::with_reward("1000 + len(reply)");
    elsewhere.write_prompts("train.jsonl", 101..121);
    let mut odd = elsewhere.start(&["env-host", "--server", &server]);
    odd.says("20 training items");
    await_steps(&workspace, 30);
    let steps = workspace.rows_so_far("run/metrics.jsonl");
    assert!(
        steps.iter().filter_map(|row| row["train/reward"].as_f64()).all(|reward| reward < 99.0)
    );

    odd.says("data differs from the run's");
    trainer.says("has other data for `command`");
    let status = json_lines(&workspace.envctl_at(&server, "status").succeeds().stdout());
    assert_eq!(status[0]["hosts_with_other_data"].as_array().unwrap().len(), 1);
}

#[test]
fn a_run_that_is_resumed_with_mended_data_takes_it() {
    let workspace = Workspace::with_reward("len(reply) + hash(reply) % 7");
    workspace.run("out", &[]).succeeds();
    workspace.write_prompts("train.jsonl", 101..121);
    workspace.run("out", &["train.steps=3"]).succeeds();
}

#[test]
fn a_bare_metric_never_passes_to_another_environment() {
    let workspace = Workspace::new();
    workspace
        .write("tiny.toml", workspace.text("tiny.toml").split_once("[envs.synthetic]").unwrap().0);
    let (server, _roles) = workspace.cluster(&tiny_model("qwen3"));
    let _trainer = trainer(&workspace, &server);
    workspace.write_rows(
        "sums.jsonl",
        (0..9).map(|n| json!({"question": format!("{n}+1"), "answer": n + 1})),
    );
    let sums = "train_dataset=sums.jsonl eval_split=0.3 steps_per_eval=3 group_size=4 train_max_tokens=2 eval_max_tokens=2";
    workspace
        .envctl_at(&server, &format!("register math --set {}", sums.replace(' ', " --set ")))
        .succeeds();
    let evaluations = || {
        let mut rows = workspace.rows_so_far("run/metrics.jsonl");
        rows.retain(|row| row["eval/unscored_items"].is_number());
        rows
    };
    wait_until("both", || evaluations().pop().filter(|row| row["math/eval/reward"].is_number()));
    workspace.envctl_at(&server, "unregister judge").succeeds();
    wait_until("math alone", || {
        evaluations().pop().filter(|row| row["judge/eval/unscored_items"].is_null())
    });
    assert!(evaluations()[0]["judge/eval/percent_correct"].is_number());
    for row in evaluations() {
        for name in ["eval/percent_correct", "eval/reward"] {
            assert_eq!(row[name], row[format!("judge/{name}")], "{row}");
        }
    }
}
