//! Prompt Golf against a real target.

use serde_json::{Value, json};

use crate::harness::*;

#[test]
fn a_real_target_is_steered_and_stays_frozen_while_the_policy_trains() {
    let workspace = Workspace::new();
    let reviews = [
        ("I love this lamp.", "positive"),
        ("The worst kettle I have owned.", "negative"),
        ("Great sound for the price.", "positive"),
        ("The battery life is terrible.", "negative"),
        ("An excellent meal.", "positive"),
        ("Awful service and cold food.", "negative"),
    ];
    let examples = reviews.map(|(input, expected)| json!({"input": input, "expected": expected}));
    let description = "Classify the sentiment of the review as positive or negative.";
    workspace.write_rows("tasks.jsonl", [json!({"task_id": "mood", "description": description, "scorer": "contains_label", "test_examples": examples})]);
    let recipe = format!(
        "model.name = {MODEL:?}\ntrain = {{ steps = 1, batch_size = 2 }}\noptimizer.learning_rate = 3e-3\n[envs.prompt_golf]\n\
         train_dataset = 'tasks.jsonl'\nmax_target_output_tokens = 16\ngroup_size = 2\ntrain_max_tokens = 12\neval_max_tokens = 12"
    );
    workspace.write("golf.toml", &recipe);
    let start = |more: &[&str], backend| {
        workspace.start_with(
            &[&["run", "golf.toml"], more].concat(),
            &[("PROMPT_GOLF_TARGET_MODEL", MODEL), ("PROMPT_GOLF_TARGET_BACKEND", backend)],
        )
    };
    assert!(!start(&[], "").succeeds().stderr().contains("mock"));
    // A new process remembers no output, and this one's passes are too small to batch any prompts.
    let again = [
        "eval",
        "runs/golf/recipe.toml",
        "--adapter",
        "runs/golf/adapter",
        "--set",
        "worker.batch_tokens=5",
        "--json",
    ];
    let trained = json_lines(&workspace.start(&again).succeeds().stdout()).remove(0);
    let all = workspace.metrics("runs/golf");
    let of_target = |row: &Value| {
        ["description_score", "baseline_zero_shot_score"]
            .map(|name| row[format!("eval/trained/{name}")].as_f64().unwrap())
    };
    println!("with the instruction and without: {:?}", of_target(&trained));
    assert!(
        of_target(&trained) == of_target(&all[0])
            && of_target(&trained)[0] >= of_target(&trained)[1] + 0.5
    );
    assert!(all[1]["train/updates"] == 1.0 && trained["eval/reward"].is_null());
    assert_eq!(trained["eval/trained/reward"].as_f64().unwrap(), all[2]["eval/trained/reward"]);

    assert!(
        start(&["--out", "mocked"], " MOCK ")
            .succeeds()
            .stderr()
            .contains("the target is the rule-based mock")
    );
    start(&["--out", "unknown"], "fake").fails_with(&["target_backend must be hf or mock"]);
}
