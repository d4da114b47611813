//! Standard errors, pass@k and `rollcage compare`; and items that rest.

use serde_json::json;

use super::{ask, assert_close, write_held_out};
use crate::harness::*;

#[test]
fn pass_at_k_errors_and_intervals_equal_an_independent_computation() {
    let workspace = Workspace::new();
    write_held_out(&workspace, 10..50);
    let sampled = [
        "envs.judge.eval_samples=6",
        "envs.judge.eval_temperature=2",
        "optimizer.learning_rate=1e-2",
    ];
    let run = workspace.run("out", &sampled).succeeds();
    let expected = ask(&workspace, "statistics_of.py", &["out/samples/eval.jsonl", "0", "6"]);
    let last = workspace.metrics("out").pop().unwrap();
    let compared =
        &json_lines(&workspace.rollcage("compare out@0 out --json").succeeds().stdout())[0];
    assert_eq!(
        (&last["judge/eval/evaluated_items"], &compared["b"]),
        (&json!(40.0), &json!("out@6"))
    );
    for name in ["reward", "percent_correct", "pass@1", "pass@2", "pass@4", "pass@6"] {
        let (ours, theirs) = (&compared["scores"][name], &expected[name]);
        assert_close(&last[format!("judge/eval/{name}")], &theirs["b"], 1e-9, name);
        assert_close(&last[format!("judge/eval/se/{name}")], &theirs["b_error"], 1e-9, name);
        for end in 0..2 {
            assert_close(&ours["interval"][end], &theirs["interval"][end], 1e-9, name);
        }
        assert_eq!(
            [&ours["gained"], &ours["lost"]],
            [&theirs["gained"], &theirs["lost"]],
            "{name}"
        );
    }
    assert_close(&last["eval/se/reward"], &expected["reward"]["b_error"], 1e-9, "the whole run's");
    assert!(
        expected["reward"]["gained"][0].is_u64()
            && last["judge/eval/pass@6"].as_f64() > last["judge/eval/pass@1"].as_f64()
    );
    assert!(run.stdout().contains("pass@6") && run.stdout().contains("% ± "), "{}", run.stdout());
    workspace.run("greedy", &sampled[..1]).fails_with(&["eval_temperature must be above 0"]);
}

#[test]
fn rows_that_share_a_prompt_count_as_one_draw() {
    let workspace = Workspace::new();
    let row =
        |n| json!({"prompt": format!("q{}", n % 8), "chosen": "yes", "rejected": format!("{n}")});
    workspace.write_rows("held.jsonl", (0..40).map(row));
    workspace.run("out", &[]).succeeds();
    let mut means = [0.0; 8];
    for sample in workspace.rows("out/samples/eval.jsonl").iter().filter(|it| it["step"] == 6) {
        means[parse::<usize>(&sample["group"]) % 8] += f64::from(sample["correct"] == true) / 5.0;
    }
    let mean = means.iter().sum::<f64>() / 8.0;
    let squares: f64 = means.iter().map(|own| (own - mean).powi(2)).sum();
    let expected = json!((squares / 7.0 / 8.0).sqrt());
    let last = workspace.metrics("out").pop().unwrap();
    assert_close(&last["judge/eval/se/percent_correct"], &expected, 1e-9, "in the run");
    let compared = json_lines(&workspace.rollcage("compare out@0 out --json").succeeds().stdout());
    let accuracy = &compared[0]["scores"]["percent_correct"];
    assert_close(&accuracy["b_error"], &expected, 1e-9, "in compare");
    assert_eq!([&accuracy["items"], &accuracy["prompts"]], [40, 8]);
}

#[test]
fn compare_leaves_the_scores_of_single_tasks_to_its_json() {
    let workspace = Workspace::new();
    let sets = ["eval_dataset=builtin:bank", "eval_trained_tasks=false", "eval_max_tokens=2"];
    let sets = String::from_iter(sets.map(|set| format!(" --set envs.prompt_golf.{set}")));
    workspace.rollcage(&format!("eval prompt-golf-mock --out out{sets}")).succeeds();
    let task = parse::<String>(&workspace.rows("out/samples/eval.jsonl")[0]["task"]);
    let [text, json] = ["compare out out", "compare out out --json"]
        .map(|line| workspace.rollcage(line).succeeds().stdout());
    assert!(text.contains("raw_task_score") && !text.contains(&task), "{text}");
    assert!(json.contains(&task), "{json}");
}

#[test]
fn compare_takes_the_same_items_however_they_are_asked_and_refuses_others() {
    let workspace = Workspace::new();
    workspace.run("out", &[]).succeeds();
    workspace
        .rollcage("eval tiny.toml --out control --set envs.judge.custom_system_prompt=Choose.")
        .succeeds();
    let shown = workspace.rollcage("compare control out@best").succeeds().stdout();
    assert!(
        shown.contains("A is control, and B is out@") && shown.contains("percent_correct_s1"),
        "{shown}"
    );
    assert!(shown.contains("evaluated with another custom_system_prompt."), "{shown}");

    write_held_out(&workspace, 20..30);
    workspace.rollcage("eval tiny.toml --out other").succeeds();
    std::fs::create_dir_all(workspace.path("unreadable/scores.jsonl")).unwrap();
    for (line, expected) in [
        ("compare unreadable out", "cannot read unreadable/scores.jsonl"),
        ("compare other out", "different held-out items in `judge`"),
        ("compare out@5 out", "no evaluation of step 5, but only of 0, 3, 6"),
        ("compare out@last out", "`last` is no step"),
        ("compare absent out", "absent is not a folder"),
    ] {
        workspace.rollcage(line).fails_with(&[expected]);
    }
    workspace.write("other/scores.jsonl", &workspace.text("other/scores.jsonl")[..100]);
    let cut = workspace.rollcage("compare other out").fails_with(&["--adapter ADAPTER"]);
    assert!(cut.stderr().contains("other/scores.jsonl is damaged"), "{}", cut.stderr());
}

#[test]
fn flat_items_rest_and_a_killed_run_rests_the_same_ones() {
    let workspace = Workspace::new();
    let resting =
        ["envs.judge.max_rest_epochs=4", "envs.judge.rollout_temperature=1", "train.steps=30"];
    workspace.run("calm", &resting).succeeds();
    workspace.run("killed", &resting).kill_at("step 14/");
    workspace.run("killed", &resting).succeeds();
    assert_eq!(workspace.outcome("killed"), workspace.outcome("calm"));

    let samples = workspace.rows("calm/samples/train.jsonl");
    let groups = Vec::from_iter(samples.iter().filter(|row| row["environment"] == "judge"));
    let mut returns = 0;
    for (at, group) in groups.iter().enumerate() {
        let scores: Vec<f64> = parse(&group["group_scores"]);
        let is_later = |other: &&&serde_json::Value| {
            other["dataset_item_id"] == group["dataset_item_id"] && other["step"] != group["step"]
        };
        let next =
            groups[at..].iter().find(is_later).filter(|_| scores.iter().all(|&it| it == scores[0]));
        if let Some(next) = next {
            assert!(
                parse::<u64>(&next["group"]) >= parse::<u64>(&group["group"]) + 30,
                "{group}\n{next}"
            );
            returns += 1;
        }
    }
    assert!(
        returns > 0 && workspace.series("calm", "judge/groups/rested").iter().sum::<f64>() > 0.0
    );
    workspace.run("finite", &[resting[0], "envs.judge.epochs=2"]).fails_with(&["max_rest_epochs"]);
}
