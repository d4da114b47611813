//! Running the three services inside this process.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rollcage_inference_worker::HttpSettings;
use rollcage_proto::client::Server;
use rollcage_proto::v1::OutsideSource;
use rollcage_rollout_server::RolloutServer;
use rollcage_run_folder::QUEUE;
use rollcage_transport::access;
use rollcage_transport::server::{Listeners, ServeError};

use crate::args::{ATROPOS_ADDRESS, OPENAI_ADDRESS, Ports};
use crate::devices::Model;
use crate::hosting::host_here;
use crate::recipe::Recipe;
use crate::roles::{FrozenParts, WorkerParts};
use crate::services::Services;

/// Adds the dashboard to a rollout server's HTTP port.
pub(crate) fn with_dashboard(listeners: Listeners, runs: Vec<PathBuf>) -> Result<Listeners> {
    let pages = rollcage_dashboard::pages(runs, Some(Server::new(&listeners.grpc_url())?));
    tracing::info!("dashboard at {}/dashboard/", listeners.http_url());
    Ok(listeners.with_pages(pages))
}

/// A rollout server, workers and a host on loopback ports. They stop when this is dropped.
pub(crate) struct LocalServices {
    pub(crate) server: Server,
    pub(crate) all: Services,
}

impl LocalServices {
    /// The server's ports, and the worker's.
    pub(crate) async fn bind(recipe: &Recipe, ports: Ports) -> Result<[Listeners; 2]> {
        let any = SocketAddr::from(([127, 0, 0, 1], 0));
        let usual =
            |address: &str| if recipe.outside.is_empty() { Ok(any) } else { address.parse() };
        let server = Listeners::bind(
            ports.grpc.unwrap_or(any),
            ports.http.unwrap_or(usual(ATROPOS_ADDRESS)?),
        )
        .await?;
        let worker =
            Listeners::bind(any, ports.worker_http.unwrap_or(usual(OPENAI_ADDRESS)?)).await;
        let worker = worker.map_err(|error| match error {
            ServeError::Bind { address, cause, .. } => {
                ServeError::Bind { address, flag: "worker-http", cause }
            }
            error => error,
        })?;
        if ports.grpc.is_some() {
            tracing::info!("gRPC at {}", server.grpc_url());
        }
        for OutsideSource { name, .. } in &recipe.outside {
            let (model, server, worker) =
                (&recipe.model.name, server.http_url(), worker.http_url());
            let (server, key) = match access::has_token() {
                true => (
                    server.replace("://", "://rollcage:$ROLLCAGE_TOKEN@"),
                    " --openai.api_key $ROLLCAGE_TOKEN",
                ),
                false => (server, ""),
            };
            tracing::info!(
                "start the Atropos environment for `{name}` with: --env.wandb_name {name} \
                 --env.rollout_server_url {server} --env.tokenizer_name {model} \
                 --openai.base_url {worker}/v1{key} --openai.server_type vllm \
                 --openai.tokenizer_name {model} --slurm false"
            );
        }
        Ok([server, worker])
    }

    /// The rollout server and a host. A `queue` in a run's folder puts that run on the dashboard.
    pub(crate) async fn without_workers(
        recipe: &Recipe,
        ports: Listeners,
        queue: &Path,
    ) -> Result<Self> {
        let server = Server::new(&ports.grpc_url())?;
        let rollout_server = RolloutServer::open(queue, None, recipe.queue).await?;
        let ports = match queue.parent().filter(|_| queue.ends_with(QUEUE)) {
            Some(run) => with_dashboard(ports, vec![run.into()])?,
            None => ports,
        };
        let mut all = Services::default();
        all.add(async move { Ok(rollout_server.serve(ports).await?) });
        all.add(host_here(server.clone(), None));
        Ok(Self { server, all })
    }

    /// `models` are the policy's, and then those of the `frozen` workers.
    pub(crate) async fn start(
        recipe: &Recipe,
        [server_ports, worker_ports]: [Listeners; 2],
        queue: &Path,
        models: Vec<Model>,
        worker: WorkerParts,
        frozen: Vec<FrozenParts>,
    ) -> Result<Self> {
        let Self { server, mut all } = Self::without_workers(recipe, server_ports, queue).await?;
        let http = HttpSettings { model_name: recipe.model.name.clone(), ..Default::default() };
        all.add_worker(
            worker.build(models[0].clone(), Some(server.clone()))?,
            "",
            worker_ports,
            http,
        );
        all.add_frozen(frozen, &models[1..], Some(&server)).await?;
        Ok(Self { server, all })
    }
}
