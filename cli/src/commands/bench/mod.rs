//! `rollcage bench`: `rollcage run` on a synthetic workload, timed from outside.

mod decode;
mod yardstick;

use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rollcage_kernels::cpu;
use rollcage_model::{AdapterShape, ModelFiles};
use rollcage_telemetry::memory;
use rollcage_trainer::{Event, Trainer};
use serde_json::{Value, json};

use self::yardstick::Yardstick;
use super::train::whole_loop;
use crate::args::{self, Workload};
use crate::devices::{Model, Place, Plan, Work};
use crate::recipe::Recipe;
use crate::terminal::Terminal;

/// What one workload did in its best step.
struct Measured {
    steps: Vec<f64>,
    best: f64,
    tokens: f64,
    flops: f64,
    /// What the trainer's products with weights did in a second of its update.
    training_rate: f64,
    /// Bytes of weights that sampling read in a second.
    bandwidth: Option<f64>,
    planned_bytes: u64,
    /// On CUDA.
    launches: Option<f64>,
    detail: String,
    fields: Value,
}

const RESIDENT: &str = "resident_bytes";
const LAUNCHES: &str = "launches";
const NEEDS_STEPS: &str = "the first step is a warm-up; set train.steps to 2 or more";

pub(crate) async fn bench(args: args::Bench, terminal: &Terminal) -> Result<()> {
    let (name, source, defaults) = match args.workload {
        Workload::Judge => ("judge", "bench-judge", None),
        Workload::Reason => ("reason", "bench-reason", None),
        Workload::Decode => ("decode", "bench-judge", None),
        Workload::Long => ("long", "bench-reason", Some("train.micro_batch_tokens=16384")),
        Workload::Queue => return super::queue_bench::bench(&args, terminal).await,
    };
    let mut overrides = vec![format!("model.device={}", args.device)];
    overrides.extend(defaults.map(String::from));
    let folder = tempfile::tempdir()?;
    if let Some(shape) = &args.shape {
        ModelFiles::random(shape, folder.path())?;
        overrides.push(format!(
            "model.name={}",
            toml::Value::from(folder.path().to_string_lossy().as_ref())
        ));
    }
    overrides.extend(args.overrides.all()?);
    let recipe = Recipe::load(source, &overrides)?;
    let (place, files) = (Place::open(recipe.model.device)?, recipe.served().fetch(terminal)?);
    let measured = match args.workload {
        Workload::Decode => {
            return decode::bench(&recipe, &files, &place, args.with_adapter, terminal).await;
        }
        Workload::Long => long(&recipe, &files, &place, args.ranks.get()).await?,
        _ => steps(&recipe, &files, &place, terminal).await?,
    };

    // Before the yardstick, which may compute too.
    let peak = place.peak_bytes();
    let in_use = place.memory_peaks().map(|peaks| peaks.in_use);
    let taken = place.taken_bytes();
    let all_launches = place.launches();
    let yardstick = Yardstick::of(&place);
    let Measured { best, tokens, detail, .. } = &measured;
    let flops_share = measured.flops / best / yardstick.flops_per_second;
    let bandwidth_share = measured.bandwidth.map(|rate| rate / yardstick.bytes_per_second);
    let mut text =
        format!("{name} on {place}: {best:.2} s a step{detail}, {:.0} tokens/s", tokens / best);
    text.extend(measured.launches.map(|count| format!(", {count:.0} launches a step")));
    text.extend(peak.map(|bytes| {
        format!(
            "\npeak memory {:.2} GB, of {:.2} planned",
            bytes as f64 / 1e9,
            measured.planned_bytes as f64 / 1e9
        )
    }));
    text += &format!(
        "\n{:.1}% of {:.0} GFLOP/s ({})",
        100.0 * flops_share,
        yardstick.flops_per_second / 1e9,
        yardstick.source
    );
    let training_share = measured.training_rate / yardstick.flops_per_second;
    text += &format!("; while training, {:.1}%", 100.0 * training_share);
    text.extend(bandwidth_share.map(|share| {
        format!(
            "; while sampling, {:.1}% of {:.0} GB/s",
            100.0 * share,
            yardstick.bytes_per_second / 1e9
        )
    }));
    let mut report = json!({
        "workload": name,
        "model": args.shape.as_ref().unwrap_or(&recipe.model.name),
        "device": place.device,
        "device_name": place.name,
        "seconds_per_step": best,
        "steps": measured.steps,
        "tokens_per_second": tokens / best,
        "peak_memory_bytes": peak,
        "peak_in_use_bytes": in_use,
        "taken_memory_bytes": taken,
        "launches_per_step": measured.launches,
        "launches": all_launches,
        "planned_memory_bytes": measured.planned_bytes,
        "flops_share": flops_share,
        "training_flops_share": training_share,
        "bandwidth_share": bandwidth_share,
        "yardstick": yardstick,
        "threads": cpu::threads(),
        "simd": cpu::instructions(),
        "precision": if place.stored_bytes == 2 { "bf16" } else { "f32" },
        "tuning": recipe.train.tuning,
        "lora_rank": recipe.lora.rank,
    });
    if let (Some(report), Value::Object(fields)) = (report.as_object_mut(), measured.fields) {
        report.extend(fields);
        // So that a peer can build the same shape.
        let config = std::fs::read(folder.path().join("config.json")).ok();
        report.extend(
            config.and_then(|json| Some(("config".into(), serde_json::from_slice(&json).ok()?))),
        );
    }
    terminal.say(text, report);
    Ok(())
}

/// The operations of a forward and a backward pass for each weight of the model. A multiply-add counts
/// as two. The gradient of an input costs as much as the forward pass, and so does that of a weight.
fn flops_per_weight(recipe: &Recipe) -> usize {
    if recipe.course.is_full() { 6 } else { 4 }
}

/// Attention's backward pass costs twice its forward one. Work that is done again does not count.
async fn long(
    recipe: &Recipe,
    files: &ModelFiles,
    place: &Place,
    ranks: usize,
) -> Result<Measured> {
    let (model, (tokens, recomputes)) = (&files.architecture, Trainer::timed_pass(&recipe.train));
    ensure!(
        ranks == 1 || recipe.course.is_sharded(),
        "--ranks is for a sharded model; add --set train.sharding=full"
    );
    let work = Work::training(files, recipe, ranks)?;
    let planned_bytes = Plan::new(&work)?.bytes();
    let launches = Mutex::new(Vec::new());
    let count = || launches.lock().unwrap_or_else(PoisonError::into_inner).extend(place.launches());
    // Nothing here needs the model's fingerprint.
    let loaded = Model::for_trainer(work, async { Ok(Default::default()) }).await?;
    let steps = loaded.time_updates(recipe, ranks, &count)?.context("a gradient is not finite")?;
    let launches = launches.into_inner().unwrap_or_else(PoisonError::into_inner);
    let attention = model.layers.len() * model.heads.query * model.heads.dim * tokens;
    let per_token =
        flops_per_weight(recipe) * model.matrix_parameters().iter().sum::<usize>() + 6 * attention;
    let (best, flops) = (
        steps.iter().skip(1).copied().reduce(f64::min).context(NEEDS_STEPS)?,
        (tokens * per_token) as f64,
    );
    Ok(Measured {
        best,
        steps,
        tokens: tokens as f64,
        flops,
        training_rate: flops / best,
        bandwidth: None,
        planned_bytes,
        launches: launches.last_chunk().map(|[before, after]| (after - before) as f64),
        detail: String::new(),
        fields: json!({"trained_tokens": tokens, "recompute": recomputes}),
    })
}

async fn steps(
    recipe: &Recipe,
    files: &ModelFiles,
    place: &Place,
    terminal: &Terminal,
) -> Result<Measured> {
    let model = &files.architecture;
    let works = Work::of_run(files, &[], recipe)?;
    let planned_bytes = works.last().map(Plan::new).transpose()?.map_or(0, |plan| plan.bytes());
    // The clock runs without a gap from the start of training, so nothing falls between steps.
    let (record, folder) = (Mutex::new((Instant::now(), Vec::new())), tempfile::tempdir()?);
    let events = |event: Event| {
        let (last, steps) = &mut *record.lock().unwrap_or_else(PoisonError::into_inner);
        match event {
            Event::Started { .. } => *last = Instant::now(),
            Event::Stepped { step, metrics, .. } => {
                let seconds = std::mem::replace(last, Instant::now()).elapsed().as_secs_f64();
                tracing::info!("step {step}: {seconds:.2} s");
                let mut metrics = metrics.clone();
                metrics.extend(memory::resident().map(|bytes| (RESIDENT.into(), bytes as f64)));
                metrics.extend(place.launches().map(|count| (LAUNCHES.into(), count as f64)));
                steps.push((seconds, metrics));
            }
            _ => {}
        }
    };
    let summary =
        whole_loop(recipe, folder.path(), false, Default::default(), terminal, &events).await?;
    ensure!(
        !summary.interrupted && summary.updates == summary.step,
        "not every step made an update, so the times would mislead"
    );

    let (_, steps) = record.into_inner().unwrap_or_else(PoisonError::into_inner);
    // The first step's sampling starts a moment before the clock does.
    let (best, metrics) =
        steps.iter().skip(1).min_by(|a, b| a.0.total_cmp(&b.0)).context(NEEDS_STEPS)?;
    let [sampling, training, publishing] =
        ["wait", "update", "publish"].map(|part| metrics[&format!("time/{part}_seconds")]);
    let [prompt, completion, trained] =
        ["prompt", "completion", "trained"].map(|part| metrics[&format!("tokens/{part}")]);
    let worst = |name: &str| steps.iter().map(|(_, metrics)| metrics[name]).reduce(f64::max);
    let [blocks, head] = model.matrix_parameters().map(|count| count as f64);
    let stored = place.weight_bytes(model);
    let adapter = if recipe.course.is_full() {
        0.0
    } else {
        AdapterShape::new(model, &recipe.lora).parameters() as f64
    };
    let per_weight = flops_per_weight(recipe) as f64;
    // Tokens that are not scored skip most of the last layer; none of it is counted for them.
    let through_layers = |tokens: f64| tokens - (tokens - completion) / model.layers.len() as f64;
    let sampling_flops =
        2.0 * ((blocks + adapter) * through_layers(prompt + completion) + head * completion);
    let training_flops = (per_weight * blocks + 6.0 * adapter)
        * through_layers(metrics["tokens/packed"])
        + per_weight * head * completion;
    let passes = completion / f64::from(recipe.train.batch_size);
    let groups = recipe.registrations().first().map(|environment| environment.options_json.clone());
    Ok(Measured {
        steps: steps.iter().map(|(seconds, _)| *seconds).collect(),
        best: *best,
        tokens: prompt + completion,
        flops: sampling_flops + training_flops,
        training_rate: training_flops / training,
        bandwidth: Some(passes * (blocks + head) * stored as f64 / sampling),
        planned_bytes,
        launches: steps.last_chunk().and_then(|[(_, before), (_, after)]| {
            Some(after.get(LAUNCHES)? - before.get(LAUNCHES)?)
        }),
        detail: format!(
            " (sampling {sampling:.2}, training {training:.2}, publishing {publishing:.2})"
        ),
        fields: json!({
            "flops": sampling_flops + training_flops,
            "sampling_seconds": sampling,
            "training_seconds": training,
            "publishing_seconds": publishing,
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "trained_tokens": trained,
            "sampler_gap": worst("train/sampler_gap"),
            "sampler_gap_max": worst("train/sampler_gap_max"),
            "resident_bytes": Vec::from_iter(steps.iter().map(|(_, metrics)| metrics.get(RESIDENT))),
            "batch_size": recipe.train.batch_size,
            "groups": groups.and_then(|json| serde_json::from_str::<Value>(&json).ok()),
        }),
    })
}
