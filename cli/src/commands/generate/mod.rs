//! `rollcage generate`: samples and scores with no trainer, and writes the best as training data.

mod output;
mod rows;

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, stream};
use rollcage_envs::{GeneratedGroup, Generator, HeldOut};
use serde_json::{Map, Value, json};

use self::output::{Output, Place, Progress};
use self::rows::{Format, rows};
use super::{INTERRUPTED, stop_on_signal};
use crate::args::{self, GROUPS_PER_WORKER};
use crate::recipe::Recipe;
use crate::services::Services;
use crate::subject::Subject;
use crate::terminal::{Tally, Terminal};

/// So many failures in a row mean a fault that the next item will meet too.
const MAX_FAILURES_IN_A_ROW: u32 = 5;
/// These options change no row.
const FREE_OPTIONS: [&str; 7] = [
    "timeout_seconds",
    "processes",
    "max_episodes",
    "judge_concurrency",
    "max_retries",
    "retry_delay",
    "python",
];

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    recipe: args::RecipeChoice,
    /// What to write, as TRL's trainers read it
    #[arg(long)]
    format: Format,
    /// A JSON Lines file. With the same one, it goes on from where it stopped
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// How many of each environment's training items [default: all]
    #[arg(long, value_name = "N")]
    count: Option<NonZeroU64>,
    /// The least reward of a reply to imitate [default: for sft, anything above 0]
    #[arg(long, value_name = "REWARD", allow_negative_numbers = true)]
    min_reward: Option<f64>,
    #[command(flatten)]
    subject: args::Subject,
}

fn settings(args: &Args, recipe: &Recipe, subject: &Subject) -> Result<Map<String, Value>> {
    let plan = &subject.plan;
    let mut settings: Map<String, Value> = serde_json::from_value(json!({
        "--format": args.format,
        "--min-reward": args.min_reward,
        "model": plan.model,
        "adapter": subject.adapter_digest,
        "model.chat_template": plan.chat_template,
        "model.chat_template_kwargs": plan.template_kwargs_json,
        "seed": plan.seed,
    }))?;
    for environment in recipe.registrations() {
        let options: Map<String, Value> = serde_json::from_str(&environment.options_json)?;
        let options = options.into_iter().filter(|(key, _)| !FREE_OPTIONS.contains(&&key[..]));
        settings.extend(
            options.map(|(key, value)| (format!("envs.{}.{key}", environment.name), value)),
        );
    }
    for file in recipe.environments.values().flat_map(|options| options.code_files()) {
        let name = file.display().to_string();
        let code = std::fs::read(&file).with_context(|| format!("cannot read {name}"))?;
        settings.insert(name, rollcage_proto::weights::digest(&code).into());
    }
    Ok(settings)
}

/// In the items' order, so that the record is one number.
async fn write_rows(
    name: &str,
    generator: &Generator,
    args: &Args,
    output: &mut Output,
    terminal: &Terminal,
) -> Result<()> {
    let end = args.count.map_or(generator.items(), |count| generator.items().min(count.get()));
    let Place { next, failed } = output.progress.places.get(name).cloned().unwrap_or_default();
    let numbers = Vec::from_iter(failed.into_iter().chain(next..end));
    let mut tally = Tally::new(terminal, end.saturating_sub(numbers.len() as u64), end);
    let groups =
        stream::iter(numbers).map(|number| async move { (number, generator.group(number).await) });
    let mut groups = groups.buffered(GROUPS_PER_WORKER.get().into());
    let mut failures_in_a_row = 0;
    while let Some((number, group)) = groups.next().await {
        let Progress { places, lacks, .. } = &mut output.progress;
        let place = places.entry(name.into()).or_default();
        place.next = place.next.max(number + 1);
        place.failed.remove(&number);
        // The replies that went unscored might have given a row.
        let group = group.and_then(|group| match &group {
            Some(own @ GeneratedGroup { fault: Some(why), .. })
                if rows(own, args.format, args.min_reward).is_err() =>
            {
                Err(why.clone())
            }
            _ => Ok(group),
        });
        let new_rows = match &group {
            Ok(Some(group)) => {
                rows(group, args.format, args.min_reward).map_err(|lack| lack.explanation())
            }
            Ok(None) => Err("could not be used"),
            Err(_) => {
                place.failed.insert(number);
                Ok(Vec::new())
            }
        };
        if let Err(reason) = new_rows {
            *lacks.entry(reason.into()).or_default() += 1;
        }
        output.append(&new_rows.unwrap_or_default())?;
        tally.advance(&format!("items of {name}, {} rows", output.progress.rows));
        failures_in_a_row = if group.is_err() { failures_in_a_row + 1 } else { 0 };
        if let Err(why) = group {
            ensure!(
                failures_in_a_row < MAX_FAILURES_IN_A_ROW,
                "{name}: {why}; once that is mended, run this again to go on"
            );
            tracing::warn!("{name}: an item failed: {why}");
        }
    }
    Ok(())
}

pub(crate) async fn generate(args: Args, terminal: &Terminal) -> Result<ExitCode> {
    let recipe = Recipe::load(&args.recipe.recipe, &args.recipe.overrides.all()?)?;
    ensure!(
        !recipe.environments.is_empty(),
        "the recipe has no environment; add a section such as [envs.math]"
    );
    if let Some((name, options)) =
        recipe.environments.iter().find(|(_, options)| !options.has_scored_replies())
    {
        bail!(
            "envs.{name}, of the type {}, has no scored replies to choose from; leave it out of the recipe",
            options.kind()
        );
    }
    ensure!(args.min_reward.is_none_or(f64::is_finite), "--min-reward must be a finite number");
    let mut output = Output::open(&args.out)?;
    let held_out = HeldOut::of(recipe.environments.values(), recipe.seed);
    let subject = Subject::open(&recipe, &args.subject, &held_out, terminal).await?;
    let mut settings = settings(&args, &recipe, &subject)?;
    let plan = subject.plan.clone();
    let mut services = Services::default();
    subject.serve(&mut services, None).await?;
    let mut generators = Vec::new();
    for (name, options) in &recipe.environments {
        let generator = Generator::start(name, options, &plan, &held_out, &services.workers).await;
        let generator = generator.with_context(|| format!("envs.{name}"))?;
        ensure!(generator.items() > 0, "envs.{name} has no training items; set its train_dataset");
        settings.insert(format!("data for envs.{name}"), generator.data_digest().into());
        generators.push((name, generator));
    }
    output.resume(settings)?;

    let stop = stop_on_signal()?;
    let writing = async {
        for (name, generator) in &generators {
            write_rows(name, generator, &args, &mut output, terminal).await?;
        }
        Ok(())
    };
    let outcome = stop.run_until_cancelled(services.supervise(writing)).await.transpose()?;
    terminal.end_progress();
    let Progress { rows, places, lacks, .. } = output.close()?;
    let failed: usize = places.values().map(|place| place.failed.len()).sum();
    let items = places.values().map(|place| place.next).sum::<u64>() - failed as u64;
    let mut text = format!("{} has {rows} rows, from {items} items.", args.out.display());
    text.extend(lacks.iter().map(|(reason, count)| format!("\n  {count} items {reason}")));
    let is_interrupted = outcome.is_none();
    text.extend(is_interrupted.then_some("\nInterrupted. Run the same command again to go on."));
    let summary = json!({"out": args.out.to_string_lossy(), "rows": rows, "items": items, "without_rows": lacks, "failed": failed, "interrupted": is_interrupted});
    terminal.say(text, summary);
    if is_interrupted {
        return Ok(INTERRUPTED.into());
    }
    ensure!(failed == 0, "{failed} items failed; run the same command again to try just those");
    Ok(ExitCode::SUCCESS)
}
