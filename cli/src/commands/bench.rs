//! `rollcage bench`: `rollcage run` on a synthetic workload, timed from outside.

use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rollcage_kernels::cpu;
use rollcage_trainer::Event;
use serde_json::json;

use super::train::whole_loop;
use crate::args::{self, Workload};
use crate::machine;
use crate::recipe::Recipe;
use crate::terminal::Terminal;

pub(crate) async fn bench(args: args::Bench, terminal: &Terminal) -> Result<()> {
    let name = match args.workload {
        Workload::Judge => "judge",
        Workload::Reason => "reason",
        Workload::Queue => return super::queue_bench::bench(&args, terminal).await,
    };
    let (recipe, folder) =
        (Recipe::load(&format!("bench-{name}"), &args.overrides.all())?, tempfile::tempdir()?);
    // The clock runs without a gap from the start of training, so nothing falls between steps.
    let record = Mutex::new((Instant::now(), Vec::new()));
    let events = |event: Event| {
        let (last, steps) = &mut *record.lock().unwrap_or_else(PoisonError::into_inner);
        match event {
            Event::Started { .. } => *last = Instant::now(),
            Event::Stepped { step, metrics, .. } => {
                let seconds = std::mem::replace(last, Instant::now()).elapsed().as_secs_f64();
                tracing::info!("step {step}: {seconds:.2} s");
                steps.push((seconds, metrics.clone()));
            }
            _ => {}
        }
    };
    let summary =
        whole_loop(&recipe, folder.path(), false, Default::default(), terminal, &events).await?;
    ensure!(
        !summary.interrupted && summary.updates == summary.step,
        "not every step made an update, so the times would mislead"
    );

    let (_, steps) = record.into_inner().unwrap_or_else(PoisonError::into_inner);
    // The first step's sampling starts a moment before the clock does.
    let timed = steps.iter().skip(1).min_by(|a, b| a.0.total_cmp(&b.0));
    let (best, metrics) =
        timed.context("the first step is a warm-up; set train.steps to 2 or more")?;
    let [sampling, training, publishing] =
        ["wait", "update", "publish"].map(|part| metrics[&format!("time/{part}_seconds")]);
    let peak = machine::peak_memory();
    let text = format!(
        "{name}: {best:.2} s a step (sampling {sampling:.2}, training {training:.2}, publishing {publishing:.2}){}",
        peak.map_or(String::new(), |bytes| format!(", peak memory {:.2} GB", bytes as f64 / 1e9))
    );
    terminal.say(
        text,
        json!({
            "workload": name,
            "model": recipe.model.name,
            "seconds_per_step": best,
            "steps": Vec::from_iter(steps.iter().map(|(seconds, _)| seconds)),
            "sampling_seconds": sampling,
            "training_seconds": training,
            "publishing_seconds": publishing,
            "prompt_tokens": metrics["tokens/prompt"],
            "completion_tokens": metrics["tokens/completion"],
            "trained_tokens": metrics["tokens/trained"],
            "peak_memory_bytes": peak,
            "threads": cpu::threads(),
            "simd": cpu::instructions(),
        }),
    );
    Ok(())
}
