//! `rollcage run` and `rollcage trainer`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use rollcage_proto::client::Server;
use rollcage_rollout_server::check_batch;
use rollcage_trainer::{Event, Summary, Trainer, TrainerConfig};

use super::{INTERRUPTED, stop_on_signal};
use crate::args::{self, Ports};
use crate::recipe::Recipe;
use crate::roles::{self, LocalServices, Model, WorkerParts};
use crate::run_folder::RunFolder;
use crate::terminal::Terminal;

pub(crate) async fn run(args: args::WholeLoop, terminal: &Terminal) -> Result<ExitCode> {
    let args::WholeLoop { run: args, ports } = args;
    let (recipe, out, start) = prepare(&args)?;
    let events = |event: Event| terminal.event(event, recipe.train.steps);
    let summary = whole_loop(&recipe, &out, args.restore, ports, terminal, &events).await?;
    Ok(conclude(&summary, &out, start, terminal))
}

pub(crate) async fn trainer(args: args::Trainer, terminal: &Terminal) -> Result<ExitCode> {
    let (recipe, out, start) = prepare(&args.run)?;
    let server = Server::new(&args.server.server)?;
    let files = roles::fetch(&recipe.model.name, terminal)?;
    let folder = RunFolder::claim(out.clone(), &recipe).await?;
    let events = |event: Event| terminal.event(event, recipe.train.steps);
    let summary =
        train(&recipe, &folder, args.run.restore, roles::load(&files)?, &server, &events).await?;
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
    check_batch(recipe.train.batch_size, &recipe.profiles(&files)?, recipe.queue)?;
    let worker = WorkerParts::new(&files, None, recipe.worker)?;
    let folder = RunFolder::claim(out.to_owned(), recipe).await?;
    let listeners = LocalServices::bind(recipe, ports).await?;
    let model = roles::load(&files)?;
    let mut services =
        LocalServices::start(recipe, listeners, &folder.queue(), &model, worker).await?;
    let server = services.server.clone();
    services.supervise(train(recipe, &folder, restore, model, &server, events)).await
}

fn prepare(args: &args::Run) -> Result<(Recipe, PathBuf, Instant)> {
    let recipe = Recipe::load(&args.recipe.recipe, &args.recipe.overrides.all())?;
    Ok((
        recipe,
        args.out.clone().unwrap_or_else(|| RunFolder::default_path(&args.recipe.recipe)),
        Instant::now(),
    ))
}

async fn train(
    recipe: &Recipe,
    folder: &RunFolder,
    restore: bool,
    model: Model,
    server: &Server,
    events: &(dyn Fn(Event) + Sync),
) -> Result<Summary> {
    let config = TrainerConfig {
        folder: folder.path.clone(),
        model_name: recipe.model.name.clone(),
        plan: recipe.plan(&model),
        environments: recipe.registrations(),
        describe: roles::describe,
        lora: recipe.lora.clone(),
        train: recipe.train.clone(),
        grpo: recipe.grpo.clone(),
        optimizer: recipe.optimizer.clone(),
        restore,
    };
    Ok(Trainer::new(model, config).run(server, &stop_on_signal()?, events).await?)
}

fn conclude(summary: &Summary, out: &Path, start: Instant, terminal: &Terminal) -> ExitCode {
    terminal.summary(summary, out, start.elapsed());
    if summary.interrupted { INTERRUPTED.into() } else { ExitCode::SUCCESS }
}
