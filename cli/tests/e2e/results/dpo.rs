//! DPO, beside TRL's.

use serde_json::json;

use super::{ask, assert_close};
use crate::harness::*;

/// Three steps on the same four pairs, of which two share a prompt. With this epsilon, a weight's
/// change follows the size of its gradient, and not only the sign.
fn pairs() -> Workspace {
    let workspace = Workspace::new();
    let pair = |[prompt, chosen, rejected]: [&str; 3]| json!({"prompt": prompt, "chosen": chosen, "rejected": rejected});
    let training = [
        ["Name a fruit that grows on a tall tree.", "An apple.", "A carrot, I would think."],
        ["Name a fruit that grows on a tall tree.", "A pear", "A pea"],
        ["What is 2 + 2?", "It is 4, as anyone can work out.", "5"],
        ["Greet me.", "Hello!", "No."],
    ];
    workspace.write_rows("pairs.jsonl", training.map(pair));
    workspace.write_rows(
        "held.jsonl",
        [["Greet us.", "Hello!", "No."], ["Say hi.", "Hello!", "No."]].map(pair),
    );
    let recipe = format!(
        r#"
        model.name = {:?}
        train = {{ steps = 3, batch_size = 8, tuning = "full" }}
        optimizer = {{ learning_rate = 0.01, epsilon = 1.0, max_grad_norm = inf }}
        dpo.beta = 0.2
        envs.dpo = {{ train_dataset = "pairs.jsonl", eval_dataset = "held.jsonl", epochs = 0 }}
        "#,
        tiny_model("qwen3")
    );
    workspace.write("tiny.toml", &recipe);
    workspace
}

#[test]
fn losses_and_gradients_equal_trls_and_a_prompt_is_computed_once() {
    let workspace = pairs();
    workspace.run("out", &[]).succeeds();
    workspace.rollcage("export out --out trained").succeeds();
    let theirs = ask(&workspace, "trl_dpo.py", &[&tiny_model("qwen3"), "pairs.jsonl", "trained"]);
    for (ours, name) in [
        ("train/loss", "loss"),
        ("train/grad_norm", "grad_norm"),
        ("train/dpo_margin", "rewards/margins"),
    ] {
        for (step, value) in workspace.series("out", ours).into_iter().enumerate() {
            assert_close(&value.into(), &theirs["steps"][step][name], 1e-4 * value.max(1.0), ours);
        }
    }
    assert_close(&theirs["worst_error"], &0.into(), 1e-3, "a weight's change");
    let [prompt, replies, packed] = ["prompt", "completion", "packed"]
        .map(|kind| workspace.series("out", &format!("tokens/{kind}"))[0]);
    assert!(packed <= prompt + replies, "{packed} of {prompt} and {replies}");
    assert_eq!(workspace.series("out", "eval/percent_correct"), [0.5, 1.0]);
}

#[test]
fn a_pair_is_never_parted_by_a_small_budget_or_by_ranks() {
    let workspace = pairs();
    let lora = "--set train.tuning=lora --set optimizer.learning_rate=0.1";
    workspace.rollcage(&format!("run tiny.toml --out plain {lora}")).succeeds();
    let expected = workspace.series("plain", "train/loss");
    assert!(expected[2] < expected[0] - 1e-3, "{expected:?}");
    for (out, more) in [
        ("cramped", "--set train.micro_batch_tokens=4"),
        ("ranks", "--trainer-devices cpu,cpu,cpu"),
    ] {
        workspace.rollcage(&format!("run tiny.toml --out {out} {lora} {more}")).succeeds();
        for (loss, expected) in workspace.series(out, "train/loss").into_iter().zip(&expected) {
            assert_close(&loss.into(), &(*expected).into(), 1e-5, out);
        }
    }
    assert_eq!(workspace.series("cramped", "train/micro_batches"), [4.0; 3]);
}
