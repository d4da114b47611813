//! reasoning-gym, TextArena and verifiers, as they are installed.

use super::{FIXTURES, write_recipe};
use crate::harness::*;

/// `rollcage COMMAND`, on a shipped recipe that is cut to one step and 8 held-out items.
fn shipped(workspace: &Workspace, command: &str, recipe: &str, sets: &[&str]) -> Process {
    let own = ["python=agents-python", "size=40", "eval_size=8"].iter().chain(sets);
    let own = own.map(|set| format!(" --set envs.{}.{set}", recipe.replace('-', "_")));
    let own = String::from_iter(own);
    let file = format!("{}/../recipes/{recipe}.toml", env!("CARGO_MANIFEST_DIR"));
    std::fs::copy(file, workspace.path("shipped.toml")).unwrap();
    workspace.rollcage(&format!(
        "{command} shipped.toml --set train.steps=1 --set train.batch_size=16{own}"
    ))
}

#[test]
fn a_task_of_reasoning_gym_pays_for_the_right_answer_alone() {
    let workspace = Workspace::new();
    shipped(&workspace, "run --out run", "reasoning-gym", &["config.max_digits=1"]).succeeds();
    let samples = workspace.rows("run/samples/eval.jsonl");
    assert!(samples.iter().any(|sample| sample["score"] == 1.0));
    for sample in samples {
        let text = |place: usize| parse::<String>(&sample["messages"][place]["content"]);
        let question = text(1);
        let [a, sign, b]: [String; 3] = parse(&question.rsplit(' ').skip(1).take(3).collect());
        let [a, b] = [a, b].map(|term: String| term.parse::<i32>().unwrap());
        let right = if sign == "+" { b + a } else { b - a };
        let answer = text(2).replace("The answer is <answer>", "");
        assert!(
            sample["score"] == 0.0 || answer.trim().parse() == Ok(f64::from(right)),
            "{sample}"
        );
    }
    // A prefix with no tag is no part of the answer.
    let plain = ["config.max_digits=1", "reply_prefix=Sum:", "stop=", "eval_max_tokens=2"];
    shipped(&workspace, "eval --out plain", "reasoning-gym", &plain).succeeds();
    assert!(workspace.rows("plain/samples/eval.jsonl").iter().any(|it| it["score"] == 1.0));
    shipped(&workspace, "run --dry-run", "reasoning-gym", &["task=chain_sun"])
        .fails_with(&["chain_sun", "chain_sum"]);
}

#[test]
fn tasks_of_reasoning_gym_can_be_mixed() {
    let workspace = Workspace::new();
    let mix = "config={datasets=[{name='products'},{name='gcd',weight=2,config={max_value=9}}]}";
    let sets = ["task=composite", mix, "eval_max_tokens=1"];
    shipped(&workspace, "eval --out mix", "reasoning-gym", &sets).succeeds();
    let asked = workspace.text("mix/samples/eval.jsonl");
    assert!(asked.contains("multiplication") && asked.contains("Greatest Common Divisor"));
    let misspelt = ["task=composite", "config={datasets=[{name='product'}]}"];
    shipped(&workspace, "run --dry-run", "reasoning-gym", &misspelt).fails_with(&["'product'"]);
}

#[test]
fn a_game_of_textarena_is_measured_beside_random_moves_where_it_lists_them() {
    let workspace = Workspace::new();
    shipped(&workspace, "run --out run", "textarena", &["opponent=self"]).succeeds();
    assert_eq!(workspace.series("run", "eval/win_rate").len(), 2);
    assert!((0.1..0.9).contains(&workspace.series("run", "eval/random_win_rate")[0]));
    assert!(workspace.series("run", "train/sampler_gap_max")[0] < 1e-4);

    // This game shows one move, as an example. The few games that it wins are no baseline.
    shipped(
        &workspace,
        "eval --out guessed",
        "textarena",
        &["game=GuessTheNumber-v0", "config={}", "max_token_length=250"],
    )
    .succeeds();
    assert_eq!(workspace.series("guessed", "eval/win_rate").len(), 1);
    assert!(workspace.series("guessed", "eval/random_win_rate").is_empty());
}

#[test]
fn a_taskset_of_verifiers_runs_on_this_machine() {
    let workspace = Workspace::new();
    let own = "taskset = 'long-replies'\npython = 'agents-python'\nsize = 8\neval_size = 2";
    write_recipe(&workspace, &tiny_model("qwen3"), "", &[("verifiers", own)]);
    let args = [
        "run",
        "tiny.toml",
        "--out",
        "run",
        "--set",
        "train.steps=1",
        "--set",
        "train.batch_size=4",
    ];
    let run = workspace.start_with(&args, &[("PYTHONPATH", FIXTURES)]).succeeds();
    assert!(!run.stderr().contains("failed"), "{}", run.stderr());
    assert_eq!(workspace.series("run", "eval/rewards/size").len(), 2);
    assert!(workspace.series("run", "train/sampler_gap_max")[0] < 1e-4);
}
