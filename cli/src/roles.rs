//! Building the roles from a recipe, and running the three services inside this process.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use rollcage_envs::{EnvironmentOptions, Inspection};
use rollcage_inference_worker::{HttpSettings, InferenceWorker, WorkerSettings};
use rollcage_kernels::Kernels;
use rollcage_kernels::cpu::Cpu;
use rollcage_model::{Adapter, ModelFiles, Tokenizer, Transformer};
use rollcage_proto::FrozenModel;
use rollcage_proto::client::Server;
use rollcage_proto::server::{Listeners, ServeError};
use rollcage_proto::v1::{Environment, OutsideSource, Plan};
use rollcage_rollout_server::RolloutServer;
use rollcage_trainer::{EnvironmentEntry, Split};
use tokio::task::{JoinSet, block_in_place};

use crate::args::{ATROPOS_ADDRESS, GROUPS_PER_WORKER, OPENAI_ADDRESS, Ports};
use crate::machine;
use crate::recipe::Recipe;
use crate::terminal::Terminal;

/// One copy of the base weights, which the worker and the trainer share.
pub(crate) type Model = Arc<Transformer<Cpu>>;

pub(crate) fn fetch(name: &str, terminal: &Terminal) -> Result<ModelFiles> {
    let files = block_in_place(|| ModelFiles::fetch(name, terminal));
    terminal.end_progress();
    Ok(files?)
}

pub(crate) fn load(files: &ModelFiles) -> Result<Model> {
    Ok(Arc::new(block_in_place(|| Cpu::enter(|| Transformer::load(files, &Default::default())))?))
}

/// All that a worker needs besides the weights. It is quick to build, so its faults show first.
pub(crate) struct WorkerParts {
    tokenizer: Tokenizer,
    adapter: Option<Adapter>,
    settings: WorkerSettings,
}

impl WorkerParts {
    pub(crate) fn new(
        files: &ModelFiles,
        adapter: Option<&Path>,
        settings: WorkerSettings,
    ) -> Result<Self> {
        let (cache, memory) =
            (settings.kv_cache_mib, machine::total_memory().map_or(u64::MAX, |bytes| bytes >> 20));
        ensure!(
            u64::from(cache.get()) <= memory,
            "a KV cache of {cache} MiB cannot fit in {memory} MiB of memory; lower worker.kv_cache_mib"
        );
        let adapter =
            adapter.map(|folder| Adapter::load(folder, &files.architecture)).transpose()?;
        Ok(Self { tokenizer: Tokenizer::load(files)?, adapter, settings })
    }

    pub(crate) fn build(self, model: Model, server: Option<Server>) -> Result<InferenceWorker> {
        Ok(InferenceWorker::new(model, self.tokenizer, self.adapter, server, self.settings)?)
    }
}

/// The workers of the models that environments need beside the policy, before their weights load.
pub(crate) struct FrozenParts(Vec<(FrozenModel, ModelFiles, WorkerParts)>);

impl FrozenParts {
    pub(crate) fn new(
        inspections: &[(&str, Inspection)],
        settings: WorkerSettings,
        terminal: &Terminal,
    ) -> Result<Self> {
        let parts = |model: &FrozenModel| {
            let files = fetch(&model.name, terminal)?;
            Ok((
                model.clone(),
                files.clone(),
                WorkerParts::new(&files, model.adapter.as_deref(), settings)?,
            ))
        };
        let models = BTreeSet::from_iter(
            inspections.iter().flat_map(|(_, inspection)| &inspection.frozen_models),
        );
        models.into_iter().map(parts).collect::<Result<_>>().map(Self)
    }
}

impl Recipe {
    /// Reads each environment's data, so that a fault in it shows before any model loads.
    pub(crate) fn inspect(&self, files: &ModelFiles) -> Result<Vec<(&str, Inspection)>> {
        let context_length = files.architecture.context_length as u32;
        self.environments
            .iter()
            .map(|(name, options)| Ok((name.as_str(), options.inspect(context_length)?)))
            .collect()
    }

    /// The weights that training starts from, if they are not new ones.
    pub(crate) fn start(&self, files: &ModelFiles) -> Result<Option<Adapter>> {
        Ok(self
            .model
            .adapter
            .as_deref()
            .map(|folder| Adapter::load(folder, &files.architecture))
            .transpose()?)
    }

    pub(crate) fn plan(&self, model: &Model) -> Plan {
        Plan {
            model: model.fingerprint().into(),
            vocab_size: model.architecture().vocab_size as u32,
            context_length: model.architecture().context_length as u32,
            seed: self.seed,
            batch_size: self.train.batch_size,
            max_staleness: self.train.max_staleness,
            environments: self.environments.keys().cloned().collect(),
            template_kwargs_json: serde_json::json!(self.model.chat_template_kwargs).to_string(),
            outside: self.outside.clone(),
            exclude_held_out: self.course.gate.is_some(),
        }
    }

    pub(crate) fn registrations(&self) -> Vec<Environment> {
        self.environments.iter().map(|(name, options)| options.registration(name)).collect()
    }
}

/// An environment of a type that this build does not know gets the common metrics alone.
pub(crate) fn describe(model_name: &str, environment: Environment) -> EnvironmentEntry {
    let model_name = model_name.to_owned();
    let options = serde_json::from_str(&environment.options_json).unwrap_or_default();
    let options = EnvironmentOptions::parse(&environment.kind, &options).ok();
    EnvironmentEntry {
        environment,
        steps_per_eval: options.as_ref().and_then(EnvironmentOptions::steps_per_eval),
        logged_groups: options.as_ref().map_or(usize::MAX, EnvironmentOptions::logged_groups),
        summarise: Box::new(move |split, results| match (&options, split) {
            (Some(options), Split::Train) => options.training_metrics(results),
            (Some(options), Split::Eval) => options.record_evaluation(&model_name, results),
            (None, _) => Default::default(),
        }),
    }
}

/// A rollout server, workers and a host on loopback ports. They stop when this is dropped.
pub(crate) struct LocalServices {
    pub(crate) server: Server,
    tasks: JoinSet<Result<()>>,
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
                (&recipe.model.name, server.http_address, worker.http_address);
            tracing::info!(
                "start the Atropos environment for `{name}` with: --env.wandb_name {name} \
                 --env.rollout_server_url http://{server} --env.tokenizer_name {model} \
                 --openai.base_url http://{worker}/v1 --openai.server_type vllm \
                 --openai.tokenizer_name {model} --slurm false"
            );
        }
        Ok([server, worker])
    }

    pub(crate) async fn start(
        recipe: &Recipe,
        [server_ports, worker_ports]: [Listeners; 2],
        queue: &Path,
        model: &Model,
        (worker, frozen): (WorkerParts, FrozenParts),
    ) -> Result<Self> {
        let (server, worker_url) =
            (Server::new(&server_ports.grpc_url())?, worker_ports.grpc_url());
        let http = HttpSettings { model_name: recipe.model.name.clone(), adapter_root: None };
        let (rollout_server, host_server) =
            (RolloutServer::open(queue, recipe.queue)?, server.clone());
        let worker = worker.build(model.clone(), Some(server.clone()))?;
        let mut tasks = JoinSet::new();
        tasks.spawn(async move { Ok(rollout_server.serve(server_ports).await?) });
        tasks.spawn(async move { Ok(worker.serve(worker_ports, worker_url, http).await?) });
        let mut loaded = BTreeMap::from([(recipe.model.name.clone(), model.clone())]);
        for (frozen, files, parts) in frozen.0 {
            let base = loaded.get(&frozen.name).cloned().map_or_else(|| load(&files), Ok)?;
            loaded.insert(frozen.name.clone(), base.clone());
            let (worker, ports) = (
                parts.build(base, Some(server.clone()))?.frozen(frozen.pool()),
                Listeners::any().await?,
            );
            let (url, http) =
                (ports.grpc_url(), HttpSettings { model_name: frozen.name, adapter_root: None });
            tasks.spawn(async move { Ok(worker.serve(ports, url, http).await?) });
        }
        tasks.spawn(host(host_server, GROUPS_PER_WORKER.get(), None));
        Ok(Self { server, tasks })
    }

    pub(crate) fn add(&mut self, service: impl Future<Output = Result<()>> + Send + 'static) {
        self.tasks.spawn(service);
    }

    /// Runs `work`, unless a service ends first.
    pub(crate) async fn supervise<T>(
        &mut self,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        tokio::select! {
            biased;
            outcome = work => outcome,
            Some(ended) = self.tasks.join_next() => ended?.and(Err(anyhow!("a service stopped unexpectedly"))),
        }
    }
}

pub(crate) async fn host(
    server: Server,
    groups_per_worker: u16,
    only: Option<String>,
) -> Result<()> {
    let Err(status) = rollcage_envs::host(server, groups_per_worker.into(), only).await;
    Err(anyhow!("the rollout server refused this host: {}", status.message()))
}
