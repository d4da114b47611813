//! The gate, on a tiny model whose held-out score a script decides.

use std::fs;

use serde_json::{Value, json};

use crate::harness::*;

/// A held-out item scores the argument whose number is that of the decisions so far; `null` is a fault.
const SCRIPT: &str = r#"
import json, sys, zlib
for line in sys.stdin:
    case = json.loads(line)
    if case["item"]["prompt"].startswith("held"):
        scores = json.load(open("scores.json"))
        score = scores[len(open(scores[0] + "/rounds.jsonl").readlines()) + 1]
    else:
        score = zlib.crc32(case["completion"].encode()) % 100
    print(json.dumps({"error": "the judge is away"} if score is None else {"reward": score}), flush=True)
"#;

pub(crate) fn prepare(workspace: &Workspace, out: &str, scores: Value) {
    workspace.write("reward.py", SCRIPT);
    workspace.write(
        "scores.json",
        &json!([&[json!(out)][..], scores.as_array().unwrap()].concat()).to_string(),
    );
    workspace.write_rows(
        "train.jsonl",
        ["a", "b", "HELD  1", "c"].map(|prompt| json!({"prompt": prompt})),
    );
    workspace
        .write_rows("held.jsonl", ["held 1", "held 2"].map(|prompt| json!({"prompt": prompt})));
    let recipe = format!(
        "model.name = {:?}\ntrain = {{ rounds = 4, steps = 3, batch_size = 8, max_staleness = 0 }}\noptimizer.learning_rate = 1e-3\n\
         gate.tolerance = 0.02\n[envs.command]\ncommand = 'python3 reward.py'\ntrain_dataset = 'train.jsonl'\n\
         eval_dataset = 'held.jsonl'\ngroup_size = 4\ntrain_max_tokens = 20\neval_max_tokens = 1",
        tiny_model("qwen3")
    );
    workspace.write("tiny.toml", &recipe);
}

/// Without the timings.
pub(crate) fn table(workspace: &Workspace, out: &str) -> Vec<Value> {
    let mut rows = workspace.rows(&format!("{out}/rounds.jsonl"));
    rows.iter_mut().for_each(|row| {
        row.as_object_mut().unwrap().retain(|name, _| !name.starts_with("seconds_"))
    });
    rows
}

pub(crate) fn column(table: &[Value], name: &str) -> Value {
    table.iter().map(|row| row[name].clone()).collect()
}

pub(crate) fn weights(workspace: &Workspace, folder: &str) -> String {
    rollcage_proto::weights::digest(
        &fs::read(workspace.path(folder).join("adapter_model.safetensors")).unwrap(),
    )
}

#[test]
fn only_rounds_near_the_best_are_kept_and_a_killed_run_ends_with_the_same_table() {
    let (workspace, scores) = (Workspace::new(), json!([0.5, 0.4, 0.6, 0.585, 0.57]));
    prepare(&workspace, "alone", scores.clone());
    let run = workspace.run("alone", &[]).succeeds();
    assert!(run.stderr().contains(
        "1 items of train.jsonl are also held out, and are left out of training: rows 3"
    ));
    assert!(
        !fs::read_to_string(workspace.path("alone/samples/train.jsonl")).unwrap().contains("HELD")
    );
    let rows = table(&workspace, "alone");
    assert_eq!(column(&rows, "decision"), json!(["base", "revert", "keep", "keep", "revert"]));
    assert!(
        rows[1]["weights"] == rows[0]["weights"]
            && rows[4]["weights"] == rows[3]["weights"]
            && rows[3]["weights"] != rows[2]["weights"]
    );
    let best = fs::read_to_string(workspace.path("alone/FINAL_POLICY.txt")).unwrap();
    assert!(
        best.ends_with("alone/kept/round-2\n")
            && fs::read_dir(workspace.path("alone/kept")).unwrap().count() == 2
    );
    assert_eq!(weights(&workspace, "alone/adapter"), weights(&workspace, "alone/kept/round-3"));

    prepare(&workspace, "killed", scores);
    for moment in ["round 0: gate", "round 1: gate", "step  7/", "round 3: gate"] {
        workspace.run("killed", &[]).kill_at(moment);
    }
    workspace.run("killed", &[]).succeeds();
    assert_eq!(
        (table(&workspace, "killed"), workspace.outcome("killed")),
        (rows, workspace.outcome("alone"))
    );

    workspace
        .write_rows("held.jsonl", ["held 1", "held 3"].map(|prompt| json!({"prompt": prompt})));
    workspace
        .run("killed", &["train.rounds=5"])
        .fails_with(&["held-out items of `command` have changed"]);
}

#[test]
fn a_run_that_ends_in_a_rollback_is_compared_and_exported_with_the_kept_weights_score() {
    let workspace = Workspace::new();
    prepare(&workspace, "out", json!([0.5, 0.75, 0.25]));
    workspace.run("out", &["train.rounds=2"]).succeeds();
    for (name, score, is_warned) in [("out", 0.75, false), ("out@6", 0.25, true)] {
        let compared = workspace.rollcage(&format!("compare out@0 {name} --json")).succeeds();
        assert_eq!(json_lines(&compared.stdout())[0]["scores"]["reward"]["b"], score);
        assert_eq!(compared.stderr().contains("put back those of step 3"), is_warned);
    }
    workspace.rollcage("export out --out exported").succeeds();
    let card = fs::read_to_string(workspace.path("exported/README.md")).unwrap();
    assert!(card.contains("those of step 3") && card.contains("| 0.750 ±"), "{card}");
}

#[tokio::test]
async fn small_losses_do_not_add_up_and_every_worker_goes_back_with_the_optimizer() {
    let (workspace, model) = (Workspace::new(), tiny_model("qwen3"));
    prepare(&workspace, "out", json!([0.5, 0.485, 0.47, 0.455]));
    let (address, [_server, first, _host]) = workspace.cluster(&model);
    let workers = [first, workspace.worker(&model, &["--server", &address])].map(Sampler::new);
    let sets = "train={steps = 9, batch_size = 8, max_staleness = 2}\ngate.every=3\noptimizer.warmup_steps=100";
    let run = workspace
        .start_with(
            &["trainer", "tiny.toml", "--server", &address, "--out", "out"],
            &[("ROLLCAGE_SET", sets)],
        )
        .succeeds();
    assert!(run.stdout().contains("nothing improved on the start's 0.500"));
    let rows = table(&workspace, "out");
    assert_eq!(
        [column(&rows, "step"), column(&rows, "decision")],
        [json!([0, 3, 6, 9]), json!(["base", "keep", "revert", "revert"])]
    );
    // The rate counts the optimizer's updates, and no group outlives the weights that sampled it.
    let (rates, ages) = (
        workspace.series("out", "train/learning_rate"),
        workspace.series("out", "train/staleness_max"),
    );
    assert!(
        rates[3..6] == rates[6..] && rates[3] > rates[2] && [ages[3], ages[6]] == [0.0; 2],
        "{rates:?} {ages:?}"
    );

    let question = request(ids(&[1, 50, 60]), sampling(1.0, 8), 2);
    let kept = Sampler::new(workspace.worker(&model, &["--adapter", "out/kept/round-1"]))
        .generate(question.clone())
        .await
        .unwrap();
    assert_eq!(rows[3]["weights"], kept.weights_digest);
    for worker in workers {
        let mut tries = 0..10_000;
        while worker.generate(question.clone()).await.unwrap() != kept {
            tries.next().expect("the worker never went back");
        }
    }
}

#[test]
fn a_gate_that_cannot_score_stops_the_run_with_the_kept_weights_intact() {
    let workspace = Workspace::new();
    prepare(&workspace, "out", json!([0.5, null]));
    workspace
        .run("out", &["train.rounds=1"])
        .fails_with(&["2 of 2 held-out items have no score", "the judge is away"]);
    assert_eq!(weights(&workspace, "out/adapter"), weights(&workspace, "out/kept/round-0"));
    prepare(&workspace, "out", json!([0.5, 0.9]));
    workspace.run("out", &["train.rounds=1"]).succeeds();
    assert_eq!(column(&table(&workspace, "out"), "decision"), json!(["base", "keep"]));
    workspace
        .run("other", &["envs.command.eval_dataset="])
        .fails_with(&["the gate needs held-out items"]);
    workspace
        .run("other", &["envs.command.train_dataset=held.jsonl"])
        .fails_with(&["all 2 items of held.jsonl are also held out"]);
}
