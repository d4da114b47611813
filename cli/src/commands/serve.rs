//! The three long-lived roles, each as a process of its own. A signal ends one with status 0.

use std::time::Duration;

use anyhow::{Result, ensure};
use rollcage_envs::HostSettings;
use rollcage_inference_worker::{HttpSettings, WorkerSettings};
use rollcage_proto::FrozenModel;
use rollcage_proto::client::{self, Server};
use rollcage_rollout_server::{QueueSettings, RolloutServer};
use rollcage_transport::server::Listeners;
use tokio_util::sync::CancellationToken;

use super::stop_on_signal;
use crate::args::{self, Drain};
use crate::devices::{Model, Work};
use crate::hosting::host;
use crate::recipe::Recipe;
use crate::roles::WorkerParts;
use crate::served::Served;
use crate::terminal::Terminal;
use crate::{adapters, advertise, local_services};

/// Even with no time to drain, a role may take this long to say that it is leaving.
const LEAST_DRAIN: Duration = Duration::from_secs(1);

pub(crate) async fn until_signal<E>(service: impl Future<Output = Result<(), E>>) -> Result<()>
where
    anyhow::Error: From<E>,
{
    Ok(stop_on_signal()?.run_until_cancelled(service).await.unwrap_or(Ok(()))?)
}

/// Runs `service`, which ends by itself after `stop`, and gives it until `drain` is over to do so.
async fn until_drained<E>(
    service: impl Future<Output = Result<(), E>>,
    stop: CancellationToken,
    Drain { drain_seconds }: Drain,
) -> Result<()>
where
    anyhow::Error: From<E>,
{
    let signal = stop_on_signal()?;
    let out_of_time = async {
        signal.cancelled().await;
        stop.cancel();
        tokio::time::sleep(LEAST_DRAIN.max(Duration::from_secs(drain_seconds.into()))).await;
        if drain_seconds > 0 {
            tracing::warn!("--drain-seconds are over; others will do the unfinished work again");
        }
    };
    tokio::select! {
        outcome = service => Ok(outcome?),
        () = out_of_time => Ok(()),
    }
}

fn announce(role: &str, listeners: &Listeners) {
    tracing::info!("{role}: gRPC at {}, HTTP at {}", listeners.grpc_url(), listeners.http_url());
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
        Some(url) => {
            let weights = args.weights.unwrap_or(args.data.into());
            RolloutServer::open_redis(url, namespace, &weights, settings, args.accept_redis_risk)
                .await?
        }
        None => RolloutServer::open(&args.data, args.weights.as_ref(), settings).await?,
    };
    announce("rollout server", &listeners);
    let stop = listeners.stop_token();
    let listeners = local_services::with_dashboard(listeners, args.runs)?;
    until_drained(server.serve(listeners), stop, args.drain).await
}

pub(crate) async fn inference_worker(
    args: args::InferenceWorker,
    terminal: &Terminal,
) -> Result<()> {
    let server = args.server.as_deref().map(Server::new).transpose()?;
    let listeners = Listeners::bind(args.grpc, args.http).await?;
    let (ip, port) = (args.grpc.ip(), listeners.grpc_address.port());
    let url = match (&args.advertise, &args.server) {
        (Some(given), _) => advertise::complete(given, port),
        (None, Some(server)) if ip.is_unspecified() => {
            advertise::complete(&advertise::address_towards(server, ip).await?.to_string(), port)
        }
        (None, _) => listeners.grpc_url(),
    };
    client::worker(&url)?;
    let recipe = args
        .recipe
        .as_ref()
        .map(|recipe| Recipe::load(recipe, &args.overrides.all()?))
        .transpose()?;
    let named = match &recipe {
        Some(recipe) => recipe.policy(),
        None => Served { base: args.model.unwrap_or_default(), ..Served::default() },
    };
    let chat_template = args.chat_template.or(named.chat_template);
    let quantize = args.quantize.or(named.quantize);
    let served =
        Served { chat_template, quantize, ..Served::named(&named.base, args.adapter.as_deref())? };
    let files = served.fetch(terminal)?;
    let settings = WorkerSettings {
        device: Some(args.device),
        kv_cache_mib: args.kv_cache_mib,
        batch_tokens: args.batch_tokens,
        keep_untrained: args
            .keep_untrained
            .or_else(|| recipe?.worker_settings().keep_untrained)
            .filter(|_| !args.frozen),
    };
    let mut worker = WorkerParts::new(&files, &served)?
        .build(Model::for_work(Work::sampling(vec![&files], settings)?)?, server)?;
    if args.frozen {
        let model = FrozenModel { name: named.base, adapter: args.adapter };
        worker = worker.frozen(args.pool.unwrap_or_else(|| model.pool()));
    }
    announce("inference worker", &listeners);
    let http = HttpSettings {
        base_fingerprint: adapters::required_base(&files)?,
        adapter_root: Some(args.adapter_root),
        ..served.http_settings()
    };
    let stop = listeners.stop_token();
    until_drained(worker.serve(listeners, url, http), stop, args.drain).await
}

pub(crate) async fn env_host(args: args::EnvHost) -> Result<()> {
    for root in &args.data_root {
        ensure!(root.is_dir(), "{} is not a folder; check --data-root", root.display());
    }
    let (server, stop) = (Server::new(&args.server.server)?, CancellationToken::new());
    let _serving = args.monitor.serve().await?;
    let groups_per_worker = args.groups_per_worker.get().into();
    let settings = HostSettings { groups_per_worker, only: None, data_roots: args.data_root };
    until_drained(host(server, settings, stop.clone()), stop, args.drain).await
}
