//! `rollcage trainer`: one rank, or with a list of devices, one process for each.

use std::num::NonZeroU32;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rollcage_model::Device;
use rollcage_proto::client::Server;
use rollcage_trainer::{Collective, Error, Event, Membership, Ranks, Summary};
use tokio_util::sync::CancellationToken;

use super::children::{self, run_ranks};
use super::placement::Placement;
use super::{RANK_LOST, Storage, exit_code, prepare};
use crate::args::{self, CollectiveName, Devices};
use crate::commands::stop_on_signal;
use crate::devices::{self, Model, Work};
use crate::recipe::Recipe;
use crate::roles;
use crate::terminal::Terminal;

pub(crate) async fn trainer(args: args::Trainer, terminal: &Terminal) -> Result<ExitCode> {
    let ((recipe, storage), mut placement) = (prepare(&args.run)?, Placement::of_this_process()?);
    let device = match &args.ranks.trainer_devices {
        Some(Devices(listed)) if listed.len() > 1 && placement.is_alone_on_its_machine() => {
            if placement.size == 1 && placement.lead_port.is_none() {
                placement = Placement::local(Some(children::free_port()?));
            }
            // Once here, and not by every rank at the same time.
            roles::fetch(&recipe.model.name, terminal)?;
            let rank = || {
                let mut command = children::rollcage(listed.len())?;
                command.args(std::env::args_os().skip(1));
                Ok(command)
            };
            return Ok(run_ranks(rank, listed, &placement, &stop_on_request()?).await?.into());
        }
        Some(Devices(listed)) => devices::resolve(placement.pick(listed)?)?,
        None => {
            placement.count_from(devices::resolve(recipe.model.device)?, devices::cuda_devices())?
        }
    };
    match train(&args, recipe, &storage, &placement, device, terminal).await {
        Err(error) if matches!(error.downcast_ref(), Some(Error::RankLost(_))) => {
            terminal.error(&error);
            Ok(RANK_LOST.into())
        }
        outcome => outcome,
    }
}

/// SIGUSR1 asks for a stop too. mpirun and Slurm pass it on, and leave the ranks time to save.
fn stop_on_request() -> Result<CancellationToken> {
    let stop = stop_on_signal()?;
    #[cfg(unix)]
    {
        use tokio::signal::unix::{SignalKind, signal};
        let (mut requests, stop) = (signal(SignalKind::user_defined1())?, stop.clone());
        tokio::spawn(async move { requests.recv().await.map(|()| stop.cancel()) });
    }
    Ok(stop)
}

fn membership(
    options: &args::RankOptions,
    placement: &Placement,
    device: Device,
) -> Result<Membership> {
    let collective = match (options.collective, device) {
        (None | Some(CollectiveName::Nccl), Device::Cuda(gpu)) => Collective::Nccl(gpu),
        (Some(CollectiveName::Nccl), _) => {
            bail!("NCCL needs a CUDA device, and this rank is on {device}; leave out --collective")
        }
        (Some(CollectiveName::Mpi), _) => Collective::Mpi,
        (None, _) if placement.is_under_mpirun && cfg!(feature = "mpi") => Collective::Mpi,
        (None | Some(CollectiveName::Grpc), _) => Collective::Grpc,
    };
    let seconds = |seconds: NonZeroU32| Duration::from_secs(seconds.get().into());
    Ok(Membership {
        rank: placement.rank,
        size: placement.size,
        lead_host: placement.lead_host.clone(),
        lead_port: placement.lead_port,
        collective,
        join_timeout: seconds(options.join_timeout_seconds),
        timeout: seconds(options.rank_timeout_seconds),
    })
}

async fn train(
    args: &args::Trainer,
    recipe: Recipe,
    storage: &Storage,
    placement: &Placement,
    device: Device,
    terminal: &Terminal,
) -> Result<ExitCode> {
    let (start, server) = (Instant::now(), Server::new(&args.server.server)?);
    let _serving = if placement.local_rank == 0 { Some(args.monitor.serve().await?) } else { None };
    // Before anything slow, so that the others hear of it if this rank dies while loading.
    let mut ranks = Ranks::join(&membership(&args.ranks, placement, device)?).await?;
    let (files, is_lead) = (recipe.served().fetch(terminal)?, placement.rank == 0);
    let folder =
        if is_lead && !args.supervised { Some(storage.claim(&recipe).await?) } else { None };
    let work = async {
        let (events, adapter) = (|event: Event| terminal.event(event), recipe.start(&files)?);
        let mut placed = recipe.clone();
        placed.model.device = device;
        let work = Work::training(&files, &placed, ranks.count())?;
        let digests = async {
            Ok(match recipe.course.is_sharded() {
                true => ranks.digests(&files).await?,
                false => Ranks::alone().digests(&files).await?,
            })
        };
        let model = Model::for_trainer(work, digests).await?;
        let config = storage.trainer_config(&recipe, &files, &model, adapter)?;
        Ok(model.trainer(config, ranks)?.run(&server, &stop_on_request()?, &events).await?)
    };
    let outcome: Result<Summary> = work.await;
    if let Some(folder) = folder {
        folder.end(outcome.as_ref().map(|summary| summary.interrupted)).await;
    }
    let summary = outcome?;
    if is_lead {
        terminal.summary(&summary, &storage.out, start.elapsed());
    }
    Ok(exit_code(&summary))
}
