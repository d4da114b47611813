//! Each way of training gives on several ranks what it gives on one.

use std::net::TcpListener;

use serde_json::json;

use super::*;
use crate::gate::{self, column, table};
use crate::refinement::{MARKER, THINGS, answer};

fn on_ranks(workspace: &Workspace, sets: &[&str]) {
    let args = ["run", "tiny.toml", "--out", "ranks", "--trainer-devices", "cpu,cpu,cpu"];
    workspace.start(&with_sets(&args, sets)).succeeds();
    assert!(workspace.series("ranks", "ranks/count").contains(&3.0));
}

#[test]
fn phases_of_sft_and_of_grpo_and_ppo_against_a_reference() {
    three_objectives(&[]);
}

#[test]
fn the_same_objectives_with_every_weight_trained_or_with_shards() {
    for tuning in [&[FULL, SHARDED][..], &[FULL], &[SHARDED]] {
        three_objectives(tuning);
    }
}

fn three_objectives(tuning: &[&str]) {
    let workspace = Workspace::new();
    with_plain_steps(&workspace);
    let chat = |n| json!({"prompt": format!("q{n}"), "completion": "yes ".repeat(n)});
    workspace.write_rows("chats.jsonl", (1..9).map(chat));
    let sets = [
        "train={steps = 2, batch_size = 16, max_staleness = 0, micro_batch_tokens = 64, compute_post_kl = true}",
        "envs.synthetic.train_max_tokens=3",
        "envs.examples={type = 'sft', train_dataset = 'chats.jsonl'}",
        "phases.warm-up={envs = ['examples'], train = {batch_size = 4}}",
        "phases.grpo={envs = ['judge', 'synthetic'], grpo = {advantage = 'batch_std', beta = 0.1, entropy_coef = 0.01}, train = {substeps = 2}}",
        "phases.ppo={envs = ['judge', 'synthetic'], ppo = {beta = 0.1, epochs = 2}, train = {objective = 'ppo', substeps = 3}}",
    ];
    let sets = [&sets, tuning].concat();
    workspace.run("single", &sets).succeeds();
    on_ranks(&workspace, &sets);
    assert_eq!(workspace.series("ranks", "train/phase"), [1.0, 1.0, 2.0, 2.0, 3.0, 3.0]);
    assert_trained_alike(&workspace, "ranks");

    // Each metric is made of all the ranks' sums.
    let depends_on_packing = ["tokens/packed", "train/micro_batches", "weights/sent_bytes"];
    for (single, ranks) in workspace.metrics("single").iter().zip(workspace.metrics("ranks")) {
        for (name, value) in single.as_object().unwrap() {
            let [ours, theirs] = [&ranks[name], value].map(|value| value.as_f64().unwrap());
            let is_near = (ours - theirs).abs() < 1e-4 * theirs.abs().max(1.0);
            assert!(
                is_near || depends_on_packing.contains(&&name[..]),
                "{name}: {ours}, not {theirs}"
            );
        }
    }
}

#[test]
fn the_gates_rollback_reaches_every_rank() {
    roll_back(&[]);
    roll_back(&[FULL, SHARDED]);
}

fn roll_back(tuning: &[&str]) {
    let (workspace, scores) = (Workspace::new(), json!([0.5, 0.6, 0.1, 0.7]));
    let sets = [&["train.rounds=3", "train.steps=2", "train.batch_size=12"], tuning].concat();
    gate::prepare(&workspace, "single", scores.clone());
    with_plain_steps(&workspace);
    workspace.run("single", &sets).succeeds();
    gate::prepare(&workspace, "ranks", scores);
    with_plain_steps(&workspace);
    on_ranks(&workspace, &sets);
    assert_eq!(
        column(&table(&workspace, "ranks"), "decision"),
        json!(["base", "keep", "revert", "keep"])
    );
    assert_trained_alike(&workspace, "ranks");
}

#[test]
fn a_round_of_refinement() {
    refine(&[]);
    refine(&[FULL, SHARDED]);
}

fn refine(tuning: &[&str]) {
    let (workspace, judge) = (Workspace::new(), TcpListener::bind(ANY_PORT).unwrap());
    let address = judge.local_addr().unwrap();
    std::thread::spawn(move || judge.incoming().flatten().map(answer).for_each(drop));
    fs::create_dir(workspace.path("notes")).unwrap();
    for thing in &THINGS[..3] {
        workspace.write(&format!("notes/{thing}.md"), &format!("{MARKER} {thing}"));
    }
    let task = |prompt| json!({"prompt": prompt, "type": "regex", "answer": "e"});
    workspace.write_rows("tasks.jsonl", ["a", "b"].map(task));
    workspace.write_rows("held.jsonl", ["c"].map(task));
    let recipe = format!(
        "model.name = {:?}\ntrain = {{ steps = 1, batch_size = 8, max_staleness = 0 }}\ngate.tolerance = 100.0\n\
         grpo.entropy_coef = 0.01\nrefine = {{ sft_learning_rate = 0.03, sft_epochs = 2, sft_batch_size = 3 }}\n\
         [envs.refine]\ntrain_dataset = 'tasks.jsonl'\neval_dataset = 'held.jsonl'\nrubric = 'Short.'\n\
         verifier_weight = 1.0\ncustom_system_prompt = 'Help.'\njudge_url = 'http://{address}/v1'\njudge_model = 'Note'\n\
         group_size = 4\ntrain_max_tokens = 4\neval_max_tokens = 4\nensure_scores_are_not_same = false\n\
         sources = [{{path = 'notes'}}]",
        tiny_model("qwen3")
    );
    workspace.write("tiny.toml", &recipe);
    with_plain_steps(&workspace);
    workspace.run("single", tuning).succeeds();
    on_ranks(&workspace, tuning);
    let round = &table(&workspace, "ranks")[1];
    assert!(
        round["pairs_curated"] == 3
            && round["pairs_trained"] == 3 + parse::<u64>(&round["revisions_better"])
            && round["decision"] == "keep",
        "{round}"
    );
    assert_trained_alike(&workspace, "ranks");
}
