//! `rollcage doctor`: every kernel against its reference, and then a tiny model's whole loop.

use std::env::consts::{ARCH, OS};
use std::sync::{Mutex, PoisonError};

use anyhow::{Result, ensure};
use rollcage_kernels::check::{self, Check};
use rollcage_kernels::cpu;
use rollcage_model::ModelFiles;
use rollcage_trainer::Event;
use serde::Serialize;
use serde_json::json;
use tokio::task::block_in_place;

use super::train::whole_loop;
use crate::devices::{Place, on};
use crate::recipe::Recipe;
use crate::terminal::Terminal;
use crate::{args, machine};

/// A few steps in which a model with random weights learns to write even token ids.
const LESSON: [&str; 9] = [
    "train.steps=20",
    "train.batch_size=256",
    "optimizer.learning_rate=0.01",
    "worker.kv_cache_mib=16",
    "envs.synthetic.learnable=true",
    "envs.synthetic.group_size=128",
    "envs.synthetic.prompt_words=36",
    "envs.synthetic.train_max_tokens=2",
    "train.recompute=always",
];
/// Chance is 0.5, give or take 0.02. So small a model levels off between 0.8 and 0.95.
const LEARNED: f64 = 0.75;

#[derive(Serialize)]
struct Lesson {
    first_reward: f64,
    last_reward: f64,
    /// The largest difference between the sampler's log-probability of a token and the trainer's.
    sampler_gap_max: f64,
    sampler_gap_limit: f64,
}

impl Lesson {
    async fn give(place: &Place, terminal: &Terminal) -> Result<Self> {
        let (model, out) = (tempfile::tempdir()?, tempfile::tempdir()?);
        ModelFiles::random("tiny", model.path())?;
        let name = toml::Value::from(model.path().to_string_lossy().as_ref());
        let own = [format!("model.name={name}"), format!("model.device={}", place.device)];
        let recipe = Recipe::load("bench-judge", &[&LESSON.map(String::from)[..], &own].concat())?;
        let steps = Mutex::new(Vec::new());
        let events = |event: Event| {
            if let Event::Stepped { metrics, .. } = event {
                let row = ["train/reward", "train/sampler_gap_max"]
                    .map(|name| metrics.get(name).copied().unwrap_or(f64::NAN));
                steps.lock().unwrap_or_else(PoisonError::into_inner).push(row);
            }
        };
        whole_loop(&recipe, out.path(), false, Default::default(), terminal, &events).await?;
        let steps = steps.into_inner().unwrap_or_else(PoisonError::into_inner);
        let rewards =
            [steps.first(), steps.last()].map(|step| step.map_or(f64::NAN, |step| step[0]));
        Ok(Self {
            first_reward: rewards[0],
            last_reward: rewards[1],
            sampler_gap_max: steps.iter().map(|step| step[1]).fold(f64::NAN, f64::max),
            sampler_gap_limit: if place.stored_bytes() == size_of::<f32>() { 1e-3 } else { 0.25 },
        })
    }

    fn passed(&self) -> bool {
        self.first_reward < LEARNED
            && self.last_reward >= LEARNED
            && self.sampler_gap_max <= self.sampler_gap_limit
    }
}

fn verdict(passed: bool) -> &'static str {
    if passed { "ok    " } else { "FAILED" }
}

pub(crate) async fn doctor(args: args::Doctor, terminal: &Terminal) -> Result<()> {
    let (place, available) = (Place::open(args.device)?, cpu::available_instructions());
    let mut text = format!(
        "device: {place}, on {OS} {ARCH}\nthe CPU's vector instructions: {}\n",
        available.join(", ")
    );
    let mut checks = Vec::<Check>::new();
    let mut report = |check: Check| {
        let Check { operation, mode, error, tolerance } = &check;
        if checks.last().is_none_or(|last| last.mode != *mode) {
            tracing::info!("checking the kernels: {mode}");
            text += &format!(
                "{mode}: errors against plain burn operations, of at most {tolerance:.1e}\n"
            );
        }
        text += &format!("  {} {operation:<22} {error:.1e}\n", verdict(check.passed()));
        checks.push(check);
    };
    block_in_place(|| on!(place, |K, device| check::kernels::<K>(device, &mut report)));

    let lesson = Lesson::give(&place, terminal).await.map_err(|error| format!("{error:#}"));
    let has_learned = lesson.as_ref().is_ok_and(Lesson::passed);
    text += &format!("the whole loop, on a tiny model\n  {} ", verdict(has_learned));
    text += &lesson.as_ref().map_or_else(String::clone, |lesson| {
        let Lesson { first_reward, last_reward, sampler_gap_max, sampler_gap_limit } = lesson;
        format!(
            "reward {first_reward:.2} to {last_reward:.2} (at least {LEARNED}); sampler and trainer \
             {sampler_gap_max:.1e} apart (at most {sampler_gap_limit})"
        )
    });
    let passed = has_learned && checks.iter().all(Check::passed);
    let kernels = checks.iter().map(|check| {
        let Check { operation, mode, error, tolerance } = check;
        json!({"operation": operation, "mode": mode, "error": error, "tolerance": tolerance, "ok": check.passed()})
    });
    terminal.say(
        text,
        json!({
            "ok": passed,
            "device": place.device,
            "name": place.name,
            "os": OS,
            "arch": ARCH,
            "threads": cpu::threads(),
            "memory_bytes": machine::total_memory(),
            "simd": cpu::instructions(),
            "simd_available": available,
            "kernels": Vec::from_iter(kernels),
            "loop": lesson.map_or_else(|error| json!({"error": error}), |lesson| json!(lesson)),
        }),
    );
    ensure!(
        passed,
        "a check failed on {place}; please report it, and choose another device or --simd meanwhile"
    );
    Ok(())
}
