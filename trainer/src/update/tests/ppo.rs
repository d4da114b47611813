//! PPO, against a PyTorch computation that shares nothing with it.

use std::process::Command;

use super::*;
use crate::objective::weigh_tokens;
use crate::{ObjectiveKind, PpoSettings, TrainSettings};

const EARLIER_SHARE: f32 = 0.6;

fn head(oracle: &Oracle, phase: f32) -> Vec<f32> {
    (0..=oracle.model.architecture().hidden_size)
        .map(|at| 0.05 * (at as f32 + phase).sin())
        .collect()
}

#[test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
fn advantages_loss_and_gradients_equal_pytorchs() {
    let (oracle, scratch) =
        (Oracle::open(&Oracle::root().join("qwen3")), tempfile::tempdir().unwrap());
    let (groups, heads) = (oracle.groups("default"), [head(&oracle, 0.0), head(&oracle, 1.0)]);
    for (whiten, recompute) in [(true, "never"), (false, "always")] {
        let settings = json!({
            "gamma": 0.9, "lambda": 0.8, "whiten": whiten, "eps_low": 0.1, "eps_high": 0.15, "value_clip": 0.1,
            "value_coef": 0.7, "entropy_coef": 0.05, "beta": 0.2,
        });
        let case = json!({"ppo": settings, "earlier_share": EARLIER_SHARE, "earlier_head": heads[0], "head": heads[1]});
        let [case_file, grads] =
            ["case.json", "grads.safetensors"].map(|name| scratch.path().join(name));
        fs::write(&case_file, case.to_string()).unwrap();
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/ppo_oracle.py");
        let output = Command::new(std::env::var_os("TEST_PYTHON").unwrap())
            .arg(script)
            .args([&oracle.folder, &case_file, &grads])
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let expected: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(
            parse::<[f64; 2]>(&expected["clipped"])
                .iter()
                .all(|share| (0.05..0.95).contains(share)),
            "{}",
            expected["clipped"]
        );

        let (ppo, train): (PpoSettings, TrainSettings) =
            (parse(&settings), parse(&json!({"micro_batch_tokens": 60, "recompute": recompute})));
        let mut learner = oracle.bare_learner(true);
        let mut examples = ppo.examples(&groups, &mut Alone).unwrap();
        let earlier = oracle.adapter.values.iter().map(|value| value * EARLIER_SHARE);
        learner.start_from(&Vec::from_iter(earlier.chain(heads[0].clone())));
        let mut passes =
            Passes { learner: &mut learner, peers: &mut Peers::default(), settings: &train };
        let seen = passes.survey(&examples, true).unwrap();
        ppo.aim(&mut examples, &seen, ppo.beta, &mut Alone).unwrap();
        weigh_tokens(&mut examples, ppo.entropy_coef, &mut Alone).unwrap();
        learner.start_from(&[&oracle.adapter.values[..], &heads[1]].concat());
        let mut passes =
            Passes { learner: &mut learner, peers: &mut Peers::default(), settings: &train };
        let measured =
            passes.accumulate(&ppo, &examples, &CancellationToken::new()).unwrap().unwrap();

        let aims = || examples.iter().flat_map(|example| &example.aims);
        let ours = aims()
            .map(|aim| aim.advantage)
            .chain(aims().map(|aim| aim.target))
            .chain([measured.loss()]);
        let theirs = [
            parse::<Vec<f64>>(&expected["advantages"]),
            parse(&expected["targets"]),
            vec![parse(&expected["loss"])],
        ]
        .concat();
        assert!(measured.micro_batches > 1 && ours.clone().count() == theirs.len());
        let absolute =
            ours.zip(theirs).map(|(ours, theirs)| (ours - theirs).abs()).fold(0.0, f64::max);
        let mut gradient = learner.gradient().unwrap();
        let head_error = relative_error(
            &gradient.split_off(oracle.adapter.values.len()),
            &parse::<Vec<f32>>(&expected["head_gradient"]),
        );
        let (ours, theirs) = (oracle.named(gradient), tensors(&fs::read(grads).unwrap()));
        assert!(ours.keys().eq(theirs.keys()));
        let relative = theirs
            .iter()
            .map(|(name, theirs)| relative_error(&ours[name], theirs))
            .fold(head_error, f64::max);
        println!("PPO's worst errors: {absolute:.1e} absolute, {relative:.1e} on a gradient");
        assert!(absolute < ABSOLUTE && relative < RELATIVE);
    }
}

#[test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
fn the_value_head_has_its_own_rate_and_each_epoch_and_substep_is_an_update() {
    let oracle = Oracle::open(&Oracle::root().join("qwen3"));
    let start = [oracle.adapter.values.clone(), head(&oracle, 0.0)].concat();
    let share = Share { groups: oracle.groups("default"), places: vec![0, 1], batch_groups: 2 };
    let train = |train: Value, ppo: Value| {
        let mut learner = oracle.bare_learner(true);
        learner.start_from(&start);
        let train = TrainSettings { objective: Some(ObjectiveKind::Ppo), ..parse(&train) };
        let phase = Phase {
            train,
            ppo: parse(&ppo),
            optimizer: parse(&json!({"learning_rate": 1e-3})),
            ..Default::default()
        };
        let trained = Updater {
            learner: &mut learner,
            peers: &mut Peers::default(),
            phase: &phase,
            steps: 1,
            stop: CancellationToken::new(),
        }
        .train(&share, None);
        (trained.unwrap().unwrap(), learner.column(0))
    };
    // AdamW's first step is as long as its rate.
    let (_, end) = train(json!({}), json!({"whiten": false}));
    let moved = [0, start.len() - 1].map(|at| ((end[at] - start[at]).abs() * 1e4).round());
    assert_eq!(moved, [10.0, 100.0]);
    let (trained, _) = train(json!({"substeps": 2, "compute_post_kl": true}), json!({"epochs": 3}));
    assert!(trained.updates == 6 && trained.metrics["train/kl_pre_post_v2"] > 0.0);
}
