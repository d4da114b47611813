//! `rollcage run` with device lists. This process keeps the queue and hosts the environments. Each
//! device has a process of its own, so that a fault on one ends nothing that holds data.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::{CommandFactory, ValueEnum};
use futures::future::join_all;
use rollcage_inference_worker::WorkerSettings;
use rollcage_model::{Device, ModelFiles};
use tokio::process::Command;
use tokio_util::sync::CancellationToken;

use super::children::{self, FAILED, has_code, run_ranks};
use super::placement::Placement;
use super::{INTERRUPTED, RANK_LOST, Storage, take_feedback};
use crate::args::Devices;
use crate::commands::line::Args;
use crate::commands::stop_on_signal;
use crate::devices::DeviceLists;
use crate::local_services::LocalServices;
use crate::recipe::Recipe;
use crate::roles::{FrozenParts, WorkerParts};
use crate::served::Served;
use crate::terminal::Terminal;
use crate::{args, roles};

const ANY_PORT: &str = "127.0.0.1:0";
/// For each worker, and for the trainer. More would mean a fault that a restart does not cure.
const RESTARTS_AN_HOUR: usize = 5;

#[derive(Default)]
struct Restarts(VecDeque<Instant>);

impl Restarts {
    fn allow(&mut self, what: &str) -> Result<()> {
        self.0.retain(|restart| restart.elapsed() < Duration::from_secs(3600));
        ensure!(
            self.0.len() < RESTARTS_AN_HOUR,
            "{what} again, after {RESTARTS_AN_HOUR} restarts within an hour; check the device and its memory, then run this again to resume"
        );
        self.0.push_back(Instant::now());
        tracing::warn!("{what}, and is started again");
        Ok(())
    }
}

/// Makes the children's command lines.
struct Commands<'a> {
    args: &'a args::WholeLoop,
    storage: &'a Storage,
    recipe: &'a Path,
    server: String,
    processes: usize,
    /// Of each rank's device.
    rank_share: f64,
}

impl Commands<'_> {
    /// Variables such as `ROLLCAGE_HTTP` were meant for `run`, and mean something else to a role.
    fn role(&self, name: &str, memory_share: f64) -> Result<Command> {
        let (mut command, program) = (children::rollcage(self.processes)?, Args::command());
        let own = program.find_subcommand(name).into_iter().flat_map(|role| role.get_arguments());
        for variable in own.filter_map(|argument| argument.get_env()) {
            command.env_remove(variable);
        }
        command.env("ROLLCAGE_MEMORY_SHARE", memory_share.to_string());
        command.env("ROLLCAGE_ALLOW_OTHER_BASE", crate::adapters::allows_other_base().to_string());
        command.env_remove("ROLLCAGE_SET").args([name, "--server", &self.server]);
        Ok(command)
    }

    fn worker(
        &self,
        served: &Served,
        settings: WorkerSettings,
        memory_share: f64,
        http: &str,
    ) -> Result<Command> {
        let mut command = self.role("inference-worker", memory_share)?;
        command.args(["--model", &served.base, "--grpc", ANY_PORT, "--http", http]);
        if let Some(adapter) = &served.adapter {
            command.arg("--adapter").arg(adapter);
        }
        command.args(
            served.chat_template.as_ref().map(|template| format!("--chat-template={template}")),
        );
        command.args(served.quantize.map(|quantize| format!("--quantize={}", quantize.name())));
        command.arg("--adapter-root").arg(&self.storage.out).stdout(Stdio::null());
        // The keys of `[worker]` are a worker's flags.
        for (key, value) in toml::Table::try_from(settings)? {
            let value = value.as_str().map_or_else(|| value.to_string(), Into::into);
            command.arg(format!("--{}={value}", key.replace('_', "-")));
        }
        Ok(command)
    }

    fn rank(&self, devices: &[Device]) -> Result<Command> {
        let (mut command, options) = (self.role("trainer", self.rank_share)?, &self.args.ranks);
        let devices = Vec::from_iter(devices.iter().map(Device::to_string)).join(",");
        command.arg(self.recipe).arg("--out").arg(&self.storage.out).args([
            "--supervised".into(),
            format!("--checkpoints={}", self.storage.checkpoints),
            format!("--trainer-devices={devices}"),
            format!("--rank-timeout-seconds={}", options.rank_timeout_seconds),
            format!("--join-timeout-seconds={}", options.join_timeout_seconds),
        ]);
        let collective = options.collective.and_then(|name| name.to_possible_value());
        command.args(collective.map(|value| format!("--collective={}", value.get_name())));
        command.args(self.storage.restore.then_some("--restore"));
        Ok(command)
    }
}

/// `None` if the whole run is to be one process.
pub(super) fn device_lists(args: &args::WholeLoop, recipe: &Recipe) -> Option<DeviceLists> {
    let (workers, ranks) = (&args.worker_devices, &args.ranks.trainer_devices);
    let or_one =
        |listed: &Option<Devices>, usual| listed.clone().map_or(vec![usual], |listed| listed.0);
    (workers.is_some() || ranks.is_some()).then(|| DeviceLists {
        samplers: or_one(workers, recipe.worker_settings().device.unwrap_or_default()),
        ranks: or_one(ranks, recipe.model.device),
    })
}

pub(super) async fn run(
    args: &args::WholeLoop,
    lists: &DeviceLists,
    recipe: &Recipe,
    storage: &Storage,
    terminal: &Terminal,
) -> Result<ExitCode> {
    // What can be checked is checked here, once, before any process starts.
    let files = recipe.served().fetch(terminal)?;
    let (inspections, _) = recipe.check(&files)?;
    WorkerParts::new(&files, &recipe.policy())?;
    let frozen = FrozenParts::all(recipe, &inspections, |name| roles::fetch(name, terminal))?;
    let folder = storage.claim(recipe).await?;
    // They outlive the work, so that an open dashboard sees how it ends.
    let mut services = None;
    let run = Run { args, lists, recipe, storage, terminal, queue: folder.queue() };
    let outcome = run.supervise(&files, &frozen, &mut services).await;
    folder.end(outcome.as_ref().map(|&status| status == INTERRUPTED)).await;
    Ok(outcome?.into())
}

/// A run that has passed its checks.
struct Run<'a> {
    args: &'a args::WholeLoop,
    lists: &'a DeviceLists,
    recipe: &'a Recipe,
    storage: &'a Storage,
    terminal: &'a Terminal,
    queue: PathBuf,
}

impl Run<'_> {
    /// Returns the trainer's exit status.
    async fn supervise(
        self,
        files: &ModelFiles,
        frozen: &[FrozenParts],
        services: &mut Option<LocalServices>,
    ) -> Result<u8> {
        let Self { args, lists, recipe, storage, terminal, queue } = self;
        let settings = recipe.worker_settings();
        let DeviceLists { samplers, ranks } = lists;
        // The one in the run's folder changes only when a step is trained with it.
        let recipe_file = tempfile::NamedTempFile::new()?;
        std::fs::write(&recipe_file, toml::to_string(recipe)?)?;
        let [server_ports, worker_ports] = LocalServices::bind(recipe, args.ports).await?;
        let is_awaited = args.ports.worker_http.is_some() || !recipe.outside.is_empty();
        let url = worker_ports.http_url();
        let first_http =
            url.split_once("://").filter(|_| is_awaited).map_or(ANY_PORT, |parts| parts.1);
        drop(worker_ports);

        let on = |device| WorkerSettings { device: Some(device), ..settings };
        let frozen_files = Vec::from_iter(frozen.iter().map(|parts| &parts.files));
        let (works, shares) = lists.processes(files, &frozen_files, recipe)?;
        let frozen = Vec::from_iter(frozen.iter().zip(lists.for_frozen()));
        let (sampler_shares, rest) = shares.split_at(samplers.len());
        let (frozen_shares, rank_shares) = rest.split_at(frozen.len());

        let commands = Commands {
            args,
            storage,
            recipe: recipe_file.path(),
            server: server_ports.grpc_url(),
            processes: works.len(),
            rank_share: rank_shares[0],
        };
        let mut workers = Vec::new();
        for (index, (&device, &share)) in samplers.iter().zip(sampler_shares).enumerate() {
            let http = if index == 0 { first_http } else { ANY_PORT };
            let command = commands.worker(&recipe.policy(), on(device), share, http)?;
            workers.push((format!("worker {index}"), device, command));
        }
        for (&(FrozenParts { pool, served, .. }, device), &share) in
            frozen.iter().zip(frozen_shares)
        {
            let mut command = commands.worker(
                served,
                WorkerSettings { keep_untrained: None, ..on(device) },
                share,
                ANY_PORT,
            )?;
            command.args(["--frozen", "--pool", pool]);
            workers.push((format!("the worker of {pool}"), device, command));
        }

        let services =
            services.insert(LocalServices::without_workers(recipe, server_ports, &queue).await?);
        let (stop, done) = (stop_on_signal()?, CancellationToken::new());
        take_feedback(recipe, services, &stop, terminal).await?;
        let sampling = workers.into_iter().map(async |(name, device, command)| {
            // A worker that cannot go on has the trainer save and stop.
            keep_worker(&name, device, command, &done).await.inspect_err(|_| stop.cancel())
        });
        let training = async {
            let _ends_the_workers = done.drop_guard_ref();
            keep_trainer(&commands, ranks, &stop).await
        };
        let both = async {
            let (workers, status) = tokio::join!(join_all(sampling), training);
            workers.into_iter().collect::<Result<()>>().and(status)
        };
        services.all.supervise(both).await
    }
}

async fn keep_worker(
    name: &str,
    device: Device,
    mut command: Command,
    done: &CancellationToken,
) -> Result<()> {
    let mut restarts = Restarts::default();
    loop {
        let mut worker = children::start(name, device, &mut command)?;
        let Some(status) = done.run_until_cancelled(worker.wait()).await.transpose()? else {
            return worker.kill().await.with_context(|| format!("cannot end {name}"));
        };
        ensure!(!has_code(status, FAILED), "{name} cannot run on {device}; its own error is above");
        restarts.allow(&format!("{name} has ended ({status})"))?;
    }
}

/// The ranks start again together, from the last checkpoint. Returns their last exit status.
async fn keep_trainer(
    commands: &Commands<'_>,
    devices: &[Device],
    stop: &CancellationToken,
) -> Result<u8> {
    let mut restarts = Restarts::default();
    loop {
        let placement = Placement::local(Some(children::free_port()?));
        match run_ranks(|| commands.rank(devices), devices, &placement, stop).await? {
            RANK_LOST => restarts.allow("the trainer has lost a rank")?,
            FAILED => bail!("the trainer cannot go on; its own error is above"),
            status => return Ok(status),
        }
    }
}
