//! reasoning-gym, TextArena and verifiers, as they are installed.

use super::{FIXTURES, write_recipe};
use crate::harness::*;

/// A model that writes noise earns the same every time, so flat groups have to be trained on.
fn train(library: &str, own: &str) -> Workspace {
    let workspace = Workspace::new();
    let model = workspace.copy_model("qwen3");
    workspace
        .edit_json("model/config.json", |config| config["max_position_embeddings"] = 4096.into());
    let shared =
        "python = 'agents-python'\nsize = 8\neval_size = 4\nensure_scores_are_not_same = false";
    write_recipe(&workspace, &model, shared, &[(library, own)]);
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
    assert_eq!(workspace.series("run", "eval/reward").len(), 2);
    assert_eq!(workspace.rows("run/samples/eval.jsonl").len(), 8);
    workspace
}

#[test]
fn a_task_of_reasoning_gym_pays_for_the_right_answer_alone() {
    let workspace = train("reasoning_gym", "task = 'chain_sum'");
    assert_eq!(workspace.series("run", "eval/reward"), [0.0, 0.0]);
    assert!(workspace.text("run/samples/eval.jsonl").contains("arithmetic problem"));
    let set = "envs.reasoning_gym.task=chain_sun";
    workspace
        .start(&["run", "tiny.toml", "--dry-run", "--set", set])
        .fails_with(&["chain_sun", "chain_sum"]);
}

#[test]
fn a_game_of_textarena_is_measured_beside_random_moves() {
    let workspace = train("textarena", "game = 'TicTacToe-v0'");
    assert_eq!(workspace.series("run", "eval/invalid_move_rate"), [1.0, 1.0]);
    assert_eq!(workspace.series("run", "eval/win_rate"), [0.0, 0.0]);
    assert!(workspace.series("run", "eval/random_win_rate")[0] > 0.0);
}

#[test]
fn a_taskset_of_verifiers_runs_on_this_machine() {
    let workspace = train("verifiers", "taskset = 'long-replies'");
    assert!(workspace.series("run", "train/rewards/size")[0] > 0.0);
    assert!(workspace.series("run", "train/sampler_gap_max")[0] < 1e-4);
}
