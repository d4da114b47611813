//! The main job, with a real model's weights.

use super::*;

/// Ten of the built-in conversations are enough tokens for the tuned products. They have whole
/// replies, since a few one-token verdicts pass their logits' rounding straight on to the gradient.
const RECIPE: &str = r#"
    train = { max_staleness = 0, steps = 1 }
    optimizer.learning_rate = 3e-4
    phases.examples = { envs = ["examples"], train = { batch_size = 10 } }
    phases.judging = { envs = ["judge"], train = { batch_size = 16 } }

    [envs.examples]
    type = "sft"
    train_dataset = "builtin:easy"

    [envs.judge]
    type = "pairwise_judgement"
    train_dataset = "builtin:easy"
    custom_system_prompt = "Pick the best answer."
    verdict_only = true
    group_size = 16
    rollout_temperature = 1.0
"#;

fn sft_and_grpo_agree_with_the_cpu(card: &str) {
    let workspace = Workspace::new();
    workspace.write("tiny.toml", &format!("model.name = {MODEL:?}\n{RECIPE}"));
    workspace.run("cpu", &["model.device=cpu"]).succeeds();
    let words = [ROLLCAGE, "run", "tiny.toml", "--out", "cuda", "--set", "model.device=cuda"];
    on_card(&workspace, card, &[("CUDASIM_MEMORY_MIB", "8000")], &words).succeeds();

    assert_eq!(workspace.series("cuda", "train/updates").last(), Some(&2.0));
    assert!(workspace.series("cuda", "tokens/packed")[0] >= 256.0);
    let [on_cpu, on_cuda] = ["cpu", "cuda"].map(|out| workspace.series(out, "train/grad_norm")[0]);
    let gaps = workspace.series("cuda", "train/sampler_gap");
    println!("{card}: a gradient norm of {on_cuda} against {on_cpu}, and gaps of {gaps:?}");
    assert!((on_cuda / on_cpu - 1.0).abs() <= 0.03, "{on_cuda} against {on_cpu}");
    assert!(gaps.len() == 1 && gaps[0] <= 0.002, "{gaps:?}");
}

#[test]
#[ignore = "takes minutes; bench/long-tests runs it"]
fn sft_and_grpo_on_an_a100_agree_with_the_cpu() {
    sft_and_grpo_agree_with_the_cpu(A100);
}

#[test]
#[ignore = "takes minutes; bench/long-tests runs it"]
fn sft_and_grpo_on_an_h100_agree_with_the_cpu() {
    sft_and_grpo_agree_with_the_cpu(H100);
}
