//! The three long-lived roles, each as a process of its own. A signal ends one with status 0.

use std::time::Duration;

use anyhow::{Result, ensure};
use rollcage_inference_worker::{HttpSettings, WorkerSettings};
use rollcage_proto::client::{self, Server};
use rollcage_proto::server::Listeners;
use rollcage_proto::v1::Worker;
use rollcage_proto::{FrozenModel, rpc};
use rollcage_rollout_server::{QueueSettings, RolloutServer};

use super::stop_on_signal;
use crate::args;
use crate::devices::Model;
use crate::roles::{self, WorkerParts};
use crate::terminal::Terminal;

pub(crate) async fn until_signal<E>(service: impl Future<Output = Result<(), E>>) -> Result<()>
where
    anyhow::Error: From<E>,
{
    Ok(stop_on_signal()?.run_until_cancelled(service).await.unwrap_or(Ok(()))?)
}

fn announce(role: &str, listeners: &Listeners) {
    tracing::info!(
        "{role}: gRPC at {}, HTTP at http://{}",
        listeners.grpc_url(),
        listeners.http_address
    );
}

pub(crate) async fn rollout_server(args: args::RolloutServer) -> Result<()> {
    let listeners = Listeners::bind(args.grpc, args.http).await?;
    let settings = QueueSettings {
        budget_mib: args.budget_mib,
        rollout_timeout_seconds: args.rollout_timeout_seconds,
        silence_seconds: args.silence_seconds,
    };
    let namespace = args.namespace.as_deref().unwrap_or("default");
    let server = match &args.redis {
        Some(url) => RolloutServer::open_redis(url, namespace, &args.data, settings)?,
        None => RolloutServer::open(&args.data, settings)?,
    };
    announce("rollout server", &listeners);
    until_signal(server.serve(listeners)).await
}

pub(crate) async fn inference_worker(
    args: args::InferenceWorker,
    terminal: &Terminal,
) -> Result<()> {
    let server = args.server.as_deref().map(Server::new).transpose()?;
    ensure!(
        server.is_none() || args.advertise.is_some() || !args.grpc.ip().is_unspecified(),
        "hosts cannot reach a worker at {}; give its real address with --advertise",
        args.grpc
    );
    let listeners = Listeners::bind(args.grpc, args.http).await?;
    let url = args.advertise.unwrap_or_else(|| listeners.grpc_url());
    client::worker(&url)?;
    let files = roles::fetch(&args.model, terminal)?;
    let settings = WorkerSettings {
        device: Some(args.device),
        kv_cache_mib: args.kv_cache_mib,
        batch_tokens: args.batch_tokens,
    };
    let mut worker = WorkerParts::new(&files, args.adapter.as_deref(), settings)?
        .build(Model::for_worker(&files, settings)?, server.clone())?;
    if args.frozen {
        let model = FrozenModel { name: args.model.clone(), adapter: args.adapter };
        worker = worker.frozen(args.pool.unwrap_or_else(|| model.pool()));
    }
    announce("inference worker", &listeners);
    let http = HttpSettings { model_name: args.model, adapter_root: Some(args.adapter_root) };
    until_signal(worker.serve(listeners, url.clone(), http)).await?;
    // A courtesy: a worker that says nothing is forgotten after a silence.
    if let Some(server) = server {
        let leaving = rpc!(server, leave, Worker { url, ..Default::default() });
        tokio::time::timeout(Duration::from_secs(1), leaving).await.ok();
    }
    Ok(())
}

pub(crate) async fn env_host(args: args::EnvHost) -> Result<()> {
    until_signal(roles::host(Server::new(&args.server.server)?, args.groups_per_worker.get(), None))
        .await
}
