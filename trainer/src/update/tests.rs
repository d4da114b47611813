//! Packing, objective, backward pass and optimizer together, against transformers and PEFT.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use rollcage_kernels::Derivatives;
use rollcage_kernels::cpu::Cpu;
use rollcage_model::{Adapter, ModelFiles, Transformer};
use rollcage_proto::v1::{FinishReason, ScoredDataGroup, TokenSet, Trajectory};
use rollcage_proto::{GroupLimits, ValidGroup};
use safetensors::SafeTensors;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::*;
use crate::GrpoSettings;
use crate::learner::DeviceLearner;
use crate::objective::{Alone, Objective, Sft};
use crate::packing::pack;
use crate::trainee::Trainee;

mod branches;
mod experts;
mod full;
mod ppo;

const ABSOLUTE: f64 = 2e-4;
const RELATIVE: f64 = 1e-3;

struct Oracle {
    folder: PathBuf,
    expected: Value,
    model: Transformer<Cpu>,
    adapter: Adapter,
}

fn parse<T: DeserializeOwned>(value: &Value) -> T {
    serde_json::from_value(value.clone()).unwrap()
}

fn tensors(bytes: &[u8]) -> BTreeMap<String, Vec<f32>> {
    let tensors = SafeTensors::deserialize(bytes).unwrap().tensors().into_iter();
    tensors.map(|(name, view)| (name, bytemuck::pod_collect_to_vec(view.data()))).collect()
}

fn relative_error(actual: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let error: f64 = actual.iter().zip(expected).map(|(a, e)| f64::from(a - e).powi(2)).sum();
    (error / expected.iter().map(|&e| f64::from(e).powi(2)).sum::<f64>()).sqrt()
}

fn objective(config: &Value) -> Box<dyn Objective> {
    if config["objective"] == "sft" {
        return Box::new(Sft);
    }
    let mut settings = config.as_object().unwrap().clone();
    settings.retain(|key, _| !["objective", "temperature", "use_allowed"].contains(&key.as_str()));
    settings["cap"] = config["cap"].as_f64().unwrap_or(f64::MAX).into();
    settings["correction"] = config["correction"].as_str().unwrap_or("none").into();
    settings.insert("loss".into(), config["objective"].clone());
    let settings: GrpoSettings = parse(&settings.into());
    settings.validate().unwrap();
    Box::new(settings)
}

fn gradient(
    learner: &mut dyn Learner,
    objective: &dyn Objective,
    groups: &[ValidGroup],
    settings: Value,
) -> Measured {
    let mut passes = Passes { learner, peers: &mut Peers::default(), settings: &parse(&settings) };
    let examples = objective.examples(groups, &mut Alone).unwrap();
    passes.accumulate(objective, &examples, &CancellationToken::new()).unwrap().unwrap()
}

fn apply(learner: &mut dyn Learner, measured: &Measured, rate: f64) -> Option<f64> {
    super::apply(learner, &mut Peers::default(), measured, rate).unwrap()
}

/// Checks the loss and the gradient's norm at each.
fn take_three_steps(
    learner: &mut dyn Learner,
    adamw: &Value,
    objective: &dyn Objective,
    groups: &[ValidGroup],
) {
    let settings = json!({
        "betas": adamw["betas"], "epsilon": adamw["eps"],
        "weight_decay": adamw["weight_decay"], "max_grad_norm": adamw["max_norm"],
    });
    learner.configure(&parse(&settings), 1.0);
    for step in 0..3 {
        let measured = gradient(learner, objective, groups, json!({}));
        let norm = apply(learner, &measured, parse(&adamw["lr"])).unwrap();
        assert!((measured.loss() - parse::<f64>(&adamw["losses"][step])).abs() < ABSOLUTE);
        assert!((norm / parse::<f64>(&adamw["grad_norms"][step]) - 1.0).abs() < RELATIVE);
    }
}

impl Oracle {
    fn root() -> PathBuf {
        std::env::var_os("TEST_MODELS").expect("run the tests with scripts/test").into()
    }

    fn open(folder: &Path) -> Self {
        let files = ModelFiles::open(folder).unwrap();
        Self {
            folder: folder.to_owned(),
            expected: serde_json::from_slice(&fs::read(folder.join("expected.json")).unwrap())
                .unwrap(),
            model: Transformer::load(&files, &Default::default()).unwrap(),
            adapter: Adapter::load(&folder.join("adapter"), &files.architecture).unwrap(),
        }
    }

    fn all() -> Vec<Self> {
        let all: Vec<_> = fs::read_dir(Self::root())
            .unwrap()
            .map(|entry| Self::open(&entry.unwrap().path()))
            .collect();
        assert!(all.len() >= 30);
        all
    }

    fn bare_learner(&self, has_value_head: bool) -> DeviceLearner<Cpu> {
        let trainee = Trainee::new(&self.model, Some(self.adapter.shape.clone()), has_value_head);
        let mut learner = DeviceLearner::new(&self.model, &trainee, Default::default()).unwrap();
        learner.set_reference(false);
        learner
    }

    fn learner(&self, optimizer: Value) -> DeviceLearner<Cpu> {
        let mut learner = self.bare_learner(false);
        learner.configure(&parse(&optimizer), 10.0);
        learner.start_from(&self.adapter.values);
        learner
    }

    fn groups(&self, case: &str) -> Vec<ValidGroup> {
        self.groups_of(&self.expected["cases"][case])
    }

    fn groups_of(&self, case: &Value) -> Vec<ValidGroup> {
        let batch = &self.expected["batch"];
        let mut sampler = parse::<Vec<Vec<f32>>>(&case["sampler_logprobs"]).into_iter();
        let mut trajectory = |completion: &Value| {
            let sets = parse::<Vec<Option<Vec<u32>>>>(&completion["allowed"]).into_iter();
            let sets = sets.map(|ids| TokenSet { ids: ids.unwrap_or_default() });
            Trajectory {
                tokens: parse(&completion["ids"]),
                logprobs: sampler.next().unwrap(),
                mask: parse::<Vec<u8>>(&completion["mask"])
                    .into_iter()
                    .map(|flag| flag == 1)
                    .collect(),
                kept: sets.filter(|_| case["config"]["use_allowed"] == true).collect(),
                finish_reason: if completion["truncated"] == true {
                    FinishReason::Length
                } else {
                    FinishReason::Stop
                }
                .into(),
                score: parse(&completion["reward"]),
                ..Default::default()
            }
        };
        let groups = batch["groups"].as_array().unwrap().iter().map(|group| ScoredDataGroup {
            prompt: parse(&group["prompt_ids"]),
            trajectories: group["completions"]
                .as_array()
                .unwrap()
                .iter()
                .map(&mut trajectory)
                .collect(),
            temperature: parse(&case["config"]["temperature"]),
            allowed: Vec::new(),
            max_new_tokens: parse(&batch["max_new_tokens"]),
        });
        groups
            .map(|group| {
                ValidGroup::new(group, GroupLimits { vocab_size: 320, context_length: 512 })
                    .unwrap()
            })
            .collect()
    }

    /// A flat vector as PEFT's named tensors.
    fn named(&self, values: Vec<f32>) -> BTreeMap<String, Vec<f32>> {
        let folder = tempfile::tempdir().unwrap();
        let adapter = Adapter { shape: self.adapter.shape.clone(), values };
        adapter.save(folder.path(), &Default::default()).unwrap();
        tensors(&fs::read(folder.path().join("adapter_model.safetensors")).unwrap())
    }

    fn stored(&self, path: &Value) -> BTreeMap<String, Vec<f32>> {
        tensors(&fs::read(self.folder.join(path.as_str().unwrap())).unwrap())
    }
}

#[test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
fn every_loss_and_gradient_equals_the_reference() {
    let (mut worst_absolute, mut worst_relative) = (0.0f64, 0.0f64);
    for oracle in Oracle::all() {
        for (name, case) in oracle.expected["cases"].as_object().unwrap() {
            let label = format!("{} {name}", oracle.expected["name"]);
            let (objective, groups) = (objective(&case["config"]), oracle.groups(name));
            let mut learner = oracle.learner(json!({}));
            let measured = gradient(&mut learner, &*objective, &groups, json!({}));
            let mut close = |actual: f64, expected: &Value, what: &str| {
                let error = (actual - expected.as_f64().unwrap()).abs();
                assert!(error < ABSOLUTE, "{label}: {what} is {actual}, not {expected}");
                worst_absolute = worst_absolute.max(error);
            };
            close(measured.loss(), &case["loss"], "the loss");

            let examples = objective.examples(&groups, &mut Alone).unwrap();
            let unpacked: usize = examples.iter().map(|example| example.group.prompt.len()).sum();
            assert!(measured.micro_batches == 1 && measured.packed_tokens < unpacked / 2);
            for (example, tokens) in examples.iter().zip(&measured.examples) {
                let mut all = groups.iter().flat_map(|group| &group.trajectories);
                let index = all.position(|trajectory| trajectory == example.trajectory).unwrap();
                if case["config"]["objective"] != "sft" {
                    close(example.advantage, &case["advantages"][index], "an advantage");
                }
                for (&at, (token, _)) in example.positions.iter().zip(tokens) {
                    close(token.logprob, &case["logprobs"][index][at], "a log-probability");
                    close(token.entropy, &case["entropy"][index][at], "an entropy");
                    if objective.needs_reference() {
                        close(token.reference, &case["ref_logprobs"][index][at], "a reference");
                    }
                }
            }

            let (actual, expected) =
                (oracle.named(learner.gradient().unwrap()), oracle.stored(&case["grads"]));
            assert!(actual.keys().eq(expected.keys()));
            for (tensor, expected) in &expected {
                let error = relative_error(&actual[tensor], expected);
                assert!(error < RELATIVE, "{label}: {tensor} is off by {error}");
                worst_relative = worst_relative.max(error);
            }
        }
    }
    println!("worst errors: {worst_absolute:.1e} absolute, {worst_relative:.1e} on a gradient");
}

#[test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
fn adamw_steps_equal_the_reference() {
    let stepped = Oracle::all().into_iter().filter(|oracle| !oracle.expected["adamw"].is_null());
    let stepped = Vec::from_iter(stepped);
    assert!(stepped.len() >= 6);
    for oracle in stepped {
        let adamw = &oracle.expected["adamw"];
        let mut learner = oracle.learner(json!({}));
        take_three_steps(&mut learner, adamw, &Sft, &oracle.groups("sft"));
        let (start, end) =
            (oracle.named(oracle.adapter.values.clone()), oracle.named(learner.column(0)));
        for (tensor, expected) in oracle.stored(&adamw["weights"]) {
            let change = |values: &[f32]| {
                Vec::from_iter(values.iter().zip(&start[&tensor]).map(|(new, old)| new - old))
            };
            let error = relative_error(&change(&end[&tensor]), &change(&expected));
            assert!(error < RELATIVE, "{}: {tensor} is off by {error}", oracle.expected["name"]);
        }
    }
}

#[test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
fn the_gradient_depends_on_neither_the_micro_batch_size_nor_recomputation() {
    let oracle = Oracle::open(&Oracle::root().join("qwen3"));
    for case in ["default", "gspo", "sequence_kl", "entropy"] {
        let objective = objective(&oracle.expected["cases"][case]["config"]);
        // Short prompts, so that a small budget splits the groups themselves.
        let shorten = |group: ValidGroup| {
            let group =
                ScoredDataGroup { prompt: group.prompt[20..23].into(), ..group.into_inner() };
            ValidGroup::new(group, GroupLimits { vocab_size: 320, context_length: 512 }).unwrap()
        };
        let groups: Vec<_> = oracle.groups(case).into_iter().map(shorten).collect();
        let run = |tokens: u32, recompute: &str| {
            let mut learner = oracle.learner(json!({}));
            let settings = json!({"micro_batch_tokens": tokens, "recompute": recompute});
            (
                gradient(&mut learner, &*objective, &groups, settings).micro_batches,
                learner.gradient().unwrap(),
            )
        };
        let (_, whole) = run(1000, "never");
        assert_eq!(run(1000, "always"), (1, whole.clone()));
        for (tokens, least_batches) in [(30, 2), (15, 4), (1, 7)] {
            let (batches, split) = run(tokens, "auto");
            assert!(
                batches >= least_batches && relative_error(&split, &whole) < 1e-5,
                "{case} at {tokens}"
            );
        }
    }
}

#[test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
fn nothing_that_is_not_finite_reaches_the_weights() {
    let oracle = Oracle::open(&Oracle::root().join("llama-tied"));
    let groups = oracle.groups("default");
    let mut learner = oracle.learner(json!({}));
    let state =
        |learner: &DeviceLearner<Cpu>| ([0, 1, 2].map(|at| learner.column(at)), learner.updates());
    let before = state(&learner);

    let batch =
        &pack(&Sft.examples(&groups, &mut Alone).unwrap()[..1], &Default::default(), None)[0];
    let mut slopes = |scores: &[_]| vec![[f32::NAN, 0.0, 0.0]; scores.len()];
    let peers = &mut Peers::default();
    learner.accumulate(batch, Derivatives::Logprob, false, &mut slopes, peers).unwrap();
    learner.sum_gradients(peers).unwrap();
    assert_eq!(apply(&mut learner, &Measured::default(), 1e-3), None, "a NaN gradient");

    let mut measured = gradient(&mut learner, &Sft, &groups, json!({}));
    assert_eq!(apply(&mut learner, &measured, 1e39), None, "an update that overflows");

    gradient(&mut learner, &Sft, &groups, json!({}));
    measured.losses[0] = f64::INFINITY;
    assert_eq!(apply(&mut learner, &measured, 1e-3), None, "an infinite loss");
    assert_eq!((state(&learner), learner.gradient()), (before, None));
}

#[test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
fn tiny_updates_add_up_on_a_bf16_model() {
    let oracle = Oracle::open(&Oracle::root().join("llama-bf16"));
    let mut learner = oracle.learner(json!({}));
    let mut start = oracle.adapter.values.clone();
    start[0] = 1.0;
    learner.start_from(&start);
    for _ in 0..100 {
        let measured = gradient(&mut learner, &Sft, &oracle.groups("sft"), json!({}));
        apply(&mut learner, &measured, 1e-5).unwrap();
    }
    let moved = (learner.column(0)[0] - 1.0).abs();
    assert!((0.8e-3..1.2e-3).contains(&moved), "{moved}");
}
