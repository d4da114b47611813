//! `rollcage run` and `rollcage trainer`.
//!
//! - `placement` reads what a launcher says; `rank` is the `trainer` command.
//! - `supervisor` is `run` with device lists; `children` starts and ends its processes.

mod children;
mod placement;
mod rank;
mod supervisor;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use rollcage_model::whole::Handover;
use rollcage_model::{Adapter, Base, ModelFiles};
use rollcage_run_folder::{CHECKPOINTS, is_marked};
use rollcage_storage::Location;
use rollcage_trainer::{Event, Ranks, Summary, TrainerConfig};
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;

pub(crate) use self::rank::trainer;
use super::{INTERRUPTED, stop_on_signal};
use crate::args::{self, Ports};
use crate::devices::{Model, Work};
use crate::feedback::Listener;
use crate::local_services::LocalServices;
use crate::recipe::Recipe;
use crate::roles::{self, FrozenParts, WorkerParts};
use crate::run_folder::RunFolder;
use crate::terminal::Terminal;

/// The exit status of ranks that have lost one of their number: sysexits' "try again".
const RANK_LOST: u8 = 75;

/// Where a run keeps what it makes.
struct Storage {
    out: PathBuf,
    checkpoints: Location,
    restore: bool,
}

impl Storage {
    fn new(out: PathBuf, checkpoints: Option<Location>, restore: bool) -> Self {
        Self {
            checkpoints: checkpoints.unwrap_or_else(|| out.join(CHECKPOINTS).into()),
            out,
            restore,
        }
    }

    async fn claim(&self, recipe: &Recipe) -> Result<RunFolder> {
        RunFolder::claim(self.out.clone(), &self.checkpoints, recipe).await
    }

    fn trainer_config(
        &self,
        recipe: &Recipe,
        files: &ModelFiles,
        model: &Model,
        start: Option<Adapter>,
    ) -> Result<TrainerConfig> {
        let tokenizer = recipe.policy().tokenizer(files)?;
        let base = Base {
            name: recipe.model.name.clone(),
            fingerprint: files.base_fingerprint()?,
            chat_template: tokenizer.foreign_template().map(Into::into),
        };
        Ok(TrainerConfig {
            folder: self.out.clone(),
            checkpoints: self.checkpoints.clone(),
            recipe_text: toml::to_string(recipe)?,
            recipe: serde_json::to_value(recipe)?,
            base,
            plan: recipe.plan(model, &tokenizer),
            environments: recipe.registrations(),
            describe: roles::describe,
            lora: recipe.lora.clone(),
            start,
            course: recipe.course.clone(),
            limits: model.pass_limits,
            restore: self.restore,
            handover: None,
        })
    }
}

pub(crate) async fn run(args: args::WholeLoop, terminal: &Terminal) -> Result<ExitCode> {
    let (start, (mut recipe, storage)) = (Instant::now(), prepare(&args.run)?);
    // A dry run leaves the run's folder as it is.
    let is_trial = args.from.is_some() && args.dry_run && !is_marked(&storage.out);
    let scratch = is_trial.then(tempfile::tempdir).transpose()?;
    if let Some(from) = &args.from {
        let home = scratch.as_ref().map_or(&*storage.out, |scratch| scratch.path());
        let origin =
            block_in_place(|| super::tools::fork(from, home, recipe.course.is_full(), terminal))?;
        let fork = vec!["model.adapter=".into(), origin];
        let choice = &args.run.recipe;
        recipe = Recipe::load(&choice.recipe, &[choice.overrides.all()?, fork].concat())?;
    }
    ensure!(
        !recipe.environments.is_empty() || !recipe.outside.is_empty() || args.ports.grpc.is_some(),
        "the recipe has no environment; add a section such as [envs.pairwise_judgement]"
    );
    let lists = supervisor::device_lists(&args, &recipe);
    if args.dry_run {
        let Storage { out, checkpoints, .. } = &storage;
        super::tools::dry_run(&recipe, lists.as_ref(), out, checkpoints, terminal).await?;
        return Ok(ExitCode::SUCCESS);
    }
    if let Some(lists) = &lists {
        return supervisor::run(&args, lists, &recipe, &storage, terminal).await;
    }
    let events = |event: Event| terminal.event(event);
    let summary = in_one_process(&recipe, &storage, args.ports, terminal, &events).await?;
    terminal.summary(&summary, &storage.out, start.elapsed());
    Ok(exit_code(&summary))
}

pub(super) async fn whole_loop(
    recipe: &Recipe,
    out: &Path,
    restore: bool,
    ports: Ports,
    terminal: &Terminal,
    events: &(dyn Fn(Event) + Sync),
) -> Result<Summary> {
    in_one_process(recipe, &Storage::new(out.into(), None, restore), ports, terminal, events).await
}

/// All four roles. Everything that can be checked is checked before the weights load.
async fn in_one_process(
    recipe: &Recipe,
    storage: &Storage,
    ports: Ports,
    terminal: &Terminal,
    events: &(dyn Fn(Event) + Sync),
) -> Result<Summary> {
    let files = recipe.served().fetch(terminal)?;
    let (inspections, start) = recipe.check(&files)?;
    let mut worker = WorkerParts::new(&files, &recipe.policy())?;
    let frozen = FrozenParts::all(recipe, &inspections, |name| roles::fetch(name, terminal))?;
    let folder = storage.claim(recipe).await?;
    let queue = folder.queue();
    // They outlive the work, so that an open dashboard sees how it ends.
    let mut services = None;
    let work = async {
        let listeners = LocalServices::bind(recipe, ports).await?;
        let frozen_files = Vec::from_iter(frozen.iter().map(|parts| &parts.files));
        let works = Work::of_run(&files, &frozen_files, recipe)?;
        // With an open gRPC port, other workers may join, which need the weights as files.
        let shares_weights = recipe.course.is_full() && works.len() == 1 && ports.grpc.is_none();
        let handover = shares_weights.then(Handover::default);
        worker.handover.clone_from(&handover);
        let mut samplers = Model::for_roles(&works)?;
        let model = samplers.pop().expect("the trainer's comes last");
        let started = LocalServices::start(recipe, listeners, &queue, samplers, worker, frozen);
        let services = services.insert(started.await?);
        let (server, stop) = (services.server.clone(), stop_on_signal()?);
        take_feedback(recipe, services, &stop, terminal).await?;
        let config =
            TrainerConfig { handover, ..storage.trainer_config(recipe, &files, &model, start)? };
        let training = model.trainer(config, Ranks::alone())?.run(&server, &stop, events);
        services.all.supervise(async { Ok(training.await?) }).await
    };
    let outcome = work.await;
    folder.end(outcome.as_ref().map(|summary| summary.interrupted)).await;
    outcome
}

/// Puts the environments' questions to the user, if they have any.
async fn take_feedback(
    recipe: &Recipe,
    services: &mut LocalServices,
    stop: &CancellationToken,
    terminal: &Terminal,
) -> Result<()> {
    if recipe.environments.values().any(|options| options.asks_for_feedback()) {
        let (listener, stop) =
            (Listener::join(services.server.clone(), terminal).await?, stop.clone());
        services.all.add(async move {
            // The open question stays open until the run has stopped, so that it is asked again.
            let _still_listening = listener.until_end_of_input().await?;
            tracing::info!("the input has ended, so the run is saved and stops");
            stop.cancel();
            std::future::pending().await
        });
    }
    Ok(())
}

fn prepare(args: &args::Run) -> Result<(Recipe, Storage)> {
    let recipe = Recipe::load(&args.recipe.recipe, &args.recipe.overrides.all()?)?;
    let out = args.out.clone().unwrap_or_else(|| RunFolder::default_path(&args.recipe.recipe));
    Ok((recipe, Storage::new(out, args.checkpoints.clone(), args.restore)))
}

fn exit_code(summary: &Summary) -> ExitCode {
    if summary.interrupted { INTERRUPTED.into() } else { ExitCode::SUCCESS }
}
