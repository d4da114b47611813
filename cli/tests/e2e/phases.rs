//! Supervised training, phases, a starting adapter and PPO, on a tiny model.

use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{Tokens, TranscribeRequest};
use serde_json::json;

use crate::harness::*;

const TWO_PHASES: [&str; 8] = [
    "envs.examples.type=sft",
    "envs.examples.train_dataset=chats.jsonl",
    "envs.examples.eval_dataset=held-chats.jsonl",
    "envs.examples.epochs=3",
    "phases.warm-up={envs = ['examples'], train = {batch_size = 4, steps = 99}}",
    "phases.rl.envs=['judge', 'synthetic']",
    "phases.rl.grpo.beta=0.1",
    "phases.rl.train.steps=20",
];

#[tokio::test]
async fn only_the_assistants_tokens_and_the_ends_of_its_turns_carry_loss() {
    let (workspace, model) = (Workspace::new(), tiny_model("qwen3"));
    let Sampler { client: mut worker, process: _process } =
        Sampler::new(workspace.worker(&model, &[]));
    let known = &read_json(format!("{model}/expected.json"))["chat"][2];
    let mut messages = known["messages"].as_array().unwrap().clone();
    messages.extend([
        json!({"role": "user", "content": "Sure?"}),
        json!({"role": "assistant", "content": "Yes, sure."}),
    ]);
    let Kind::Chat(chat) = chat(&json!(messages), "", json!({})) else { unreachable!() };
    let transcript = worker
        .transcribe(TranscribeRequest { chat: Some(chat), allowed_texts: Vec::new() })
        .await
        .unwrap()
        .into_inner();
    let trajectory = transcript.trajectory.unwrap();
    assert!(
        [&transcript.prompt[..], &trajectory.tokens]
            .concat()
            .starts_with(&parse::<Vec<u32>>(&known["ids"]))
    );
    let ids = trajectory
        .tokens
        .iter()
        .zip(&trajectory.mask)
        .filter(|(_, trained)| **trained)
        .map(|(&id, _)| id)
        .collect();
    assert_eq!(
        worker.decode(Tokens { ids }).await.unwrap().into_inner().text,
        "42<|im_end|>Yes, sure.<|im_end|>"
    );
}

#[test]
fn a_run_goes_from_examples_to_rewards_and_resumes_in_the_phase_that_it_was_killed_in() {
    let workspace = Workspace::new();
    let chat = |n| json!({"prompt": format!("q{n}"), "completion": "yes yes"});
    workspace.write_rows("chats.jsonl", (0..10).map(chat));
    workspace.write_rows("held-chats.jsonl", (10..20).map(chat));
    workspace.run("alone", &TWO_PHASES).succeeds();
    assert_eq!(workspace.series("alone", "train/phase"), [&[1.0; 8][..], &[2.0; 20]].concat());
    assert_eq!(
        workspace.series("alone", "examples/groups/trained"),
        [4, 4, 4, 4, 4, 4, 4, 2].map(f64::from)
    );
    assert_eq!(workspace.series("alone", "judge/groups/trained").len(), 20);
    let (losses, divergence) =
        (workspace.series("alone", "examples/eval/loss"), workspace.series("alone", "train/kl"));
    assert!(losses[1] < losses[0] - 0.1, "{losses:?}");
    assert!(
        divergence[0] == 0.0 && divergence[19] > 0.0,
        "the reference is the phase's start: {divergence:?}"
    );

    for moment in ["round 1: warm-up", "round 1: rl", "step 14/"] {
        workspace.run("killed", &TWO_PHASES).kill_at(moment);
    }
    let resumed = workspace.run("killed", &TWO_PHASES).succeeds();
    assert!(resumed.stdout().starts_with("round 1: rl"), "{}", resumed.stdout());
    assert_eq!(workspace.outcome("killed"), workspace.outcome("alone"));
}

#[test]
fn a_run_starts_from_a_peft_adapter_and_holds_to_it() {
    let (workspace, adapter) = (Workspace::new(), format!("{}/adapter", tiny_model("qwen3")));
    let (start, sets) = (format!("model.adapter={adapter}"), ["grpo.beta=0.1", "train.steps=2"]);
    workspace.run("still", &[&start, "optimizer.learning_rate=0", sets[1]]).succeeds();
    let [ours, theirs] = [workspace.path("still/adapter"), adapter.into()].map(|folder| {
        let bytes = std::fs::read(folder.join("adapter_model.safetensors")).unwrap();
        let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
        std::collections::BTreeMap::from_iter(
            tensors.map(|(name, view)| (name, view.data().to_vec())),
        )
    });
    assert!(ours == theirs);
    workspace.run("moving", &[&start, sets[0], sets[1]]).succeeds();
    let divergence = workspace.series("moving", "train/kl");
    assert!(divergence[0] == 0.0 && divergence[1] > 0.0, "{divergence:?}");
    workspace
        .run("missing", &["model.adapter=nowhere"])
        .fails_with(&["nowhere", "give a PEFT folder"]);
}

#[test]
fn ppo_raises_the_reward_and_its_value_head_and_beta_survive_a_kill() {
    let workspace = Workspace::new();
    workspace.write("reward.py", DIGITS);
    let sets = [
        "envs={command = {command = 'python3 reward.py', train_dataset = 'items.jsonl', group_size = 4, train_max_tokens = 4, rollout_temperature = 1.0, ensure_scores_are_not_same = false}}",
        "train={objective = 'ppo', steps = 40, batch_size = 32, max_staleness = 0, checkpoint_every = 4}",
        "ppo={epochs = 2, beta = 0.001, kl_target = 6, kl_horizon = 64, value_rate_multiple = 1}",
        "optimizer.learning_rate=3e-3",
    ];
    workspace.run("alone", &sets).succeeds();
    let [rewards, values, betas] =
        ["reward", "value", "beta"].map(|name| workspace.series("alone", &format!("train/{name}")));
    assert!(rewards[0] < 0.3 && rewards[39] > 0.8, "{rewards:?}");
    assert!(values[0] == 0.0 && values[39] > 0.5 && betas[1] < betas[0], "{values:?} {betas:?}");
    workspace.run("killed", &sets).kill_at("step 10/");
    workspace.run("killed", &sets).succeeds();
    assert_eq!(workspace.outcome("killed"), workspace.outcome("alone"));
}

const DIGITS: &str = r#"
import json, sys
for line in sys.stdin:
    text = json.loads(line)["completion"]
    print(json.dumps({"reward": sum(c in "0123456789" for c in text) / max(len(text), 1)}), flush=True)
"#;
