//! `rollcage run` and `rollcage trainer`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use rollcage_model::Adapter;
use rollcage_proto::client::Server;
use rollcage_rollout_server::check_batch;
use rollcage_trainer::{Event, Summary, Trainer, TrainerConfig};

use super::{INTERRUPTED, stop_on_signal};
use crate::args::{self, Ports};
use crate::devices::Model;
use crate::feedback::Listener;
use crate::local_services::LocalServices;
use crate::recipe::Recipe;
use crate::roles::{self, FrozenParts, WorkerParts};
use crate::run_folder::RunFolder;
use crate::terminal::Terminal;

pub(crate) async fn run(args: args::WholeLoop, terminal: &Terminal) -> Result<ExitCode> {
    let args::WholeLoop { run: args, ports, dry_run } = args;
    let (recipe, out, start) = prepare(&args)?;
    if dry_run {
        return super::tools::dry_run(&recipe, &out, terminal).await.map(|()| ExitCode::SUCCESS);
    }
    let events = |event: Event| terminal.event(event);
    let summary = whole_loop(&recipe, &out, args.restore, ports, terminal, &events).await?;
    Ok(conclude(&summary, &out, start, terminal))
}

pub(crate) async fn trainer(args: args::Trainer, terminal: &Terminal) -> Result<ExitCode> {
    let (recipe, out, start) = prepare(&args.run)?;
    let server = Server::new(&args.server.server)?;
    let files = roles::fetch(&recipe.model.name, terminal)?;
    let folder = RunFolder::claim(out.clone(), &recipe).await?;
    let (events, start_adapter) = (|event: Event| terminal.event(event), recipe.start(&files)?);
    let trainer = trainer_of(
        &recipe,
        &folder,
        args.run.restore,
        Model::for_trainer(&files, &recipe)?,
        start_adapter,
    );
    let summary = trainer.run(&server, &stop_on_signal()?, &events).await?;
    Ok(conclude(&summary, &out, start, terminal))
}

/// All four roles in this process. Everything that can be checked is checked before the weights load.
pub(super) async fn whole_loop(
    recipe: &Recipe,
    out: &Path,
    restore: bool,
    ports: Ports,
    terminal: &Terminal,
    events: &(dyn Fn(Event) + Sync),
) -> Result<Summary> {
    ensure!(
        !recipe.environments.is_empty() || !recipe.outside.is_empty() || ports.grpc.is_some(),
        "the recipe has no environment; add a section such as [envs.pairwise_judgement]"
    );
    let files = roles::fetch(&recipe.model.name, terminal)?;
    let (inspections, start) = (recipe.inspect(&files)?, recipe.start(&files)?);
    for phase in &recipe.course.phases {
        let working = inspections
            .iter()
            .filter(|(name, _)| !phase.resting.iter().any(|resting| resting == name));
        let profiles =
            Vec::from_iter(working.map(|(name, inspection)| (*name, inspection.profile)));
        let place = if phase.name.is_empty() {
            String::new()
        } else {
            format!("in phases.{}, ", phase.name)
        };
        check_batch(phase.train.batch_size, &profiles, recipe.queue)
            .map_err(|error| anyhow!("{place}{error}"))?;
    }
    let workers = (
        WorkerParts::new(&files, None, recipe.worker)?,
        FrozenParts::new(&inspections, recipe.worker, terminal)?,
    );
    let folder = RunFolder::claim(out.to_owned(), recipe).await?;
    let listeners = LocalServices::bind(recipe, ports).await?;
    let [sampler, model] = Model::for_run(&files, recipe)?;
    let mut services =
        LocalServices::start(recipe, listeners, &folder.queue(), &sampler, workers).await?;
    let (server, stop) = (services.server.clone(), stop_on_signal()?);
    if recipe.environments.values().any(|options| options.asks_for_feedback()) {
        let (listener, stop) = (Listener::join(server.clone(), terminal).await?, stop.clone());
        services.add(async move {
            // The open question stays open until the run has stopped, so that it is asked again.
            let _still_listening = listener.until_end_of_input().await?;
            tracing::info!("the input has ended, so the run is saved and stops");
            stop.cancel();
            std::future::pending().await
        });
    }
    let trainer = trainer_of(recipe, &folder, restore, model, start);
    services.supervise(async { Ok(trainer.run(&server, &stop, events).await?) }).await
}

fn prepare(args: &args::Run) -> Result<(Recipe, PathBuf, Instant)> {
    let recipe = Recipe::load(&args.recipe.recipe, &args.recipe.overrides.all())?;
    Ok((
        recipe,
        args.out.clone().unwrap_or_else(|| RunFolder::default_path(&args.recipe.recipe)),
        Instant::now(),
    ))
}

fn trainer_of(
    recipe: &Recipe,
    folder: &RunFolder,
    restore: bool,
    model: Model,
    start: Option<Adapter>,
) -> Trainer {
    let config = TrainerConfig {
        folder: folder.path.clone(),
        model_name: recipe.model.name.clone(),
        plan: recipe.plan(&model),
        environments: recipe.registrations(),
        describe: roles::describe,
        lora: recipe.lora.clone(),
        start,
        course: recipe.course.clone(),
        restore,
    };
    model.trainer(config)
}

fn conclude(summary: &Summary, out: &Path, start: Instant, terminal: &Terminal) -> ExitCode {
    terminal.summary(summary, out, start.elapsed());
    if summary.interrupted { INTERRUPTED.into() } else { ExitCode::SUCCESS }
}
