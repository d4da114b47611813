//! Building the roles from a recipe, and running the three services inside this process.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use rollcage_inference_worker::{InferenceWorker, WorkerSettings};
use rollcage_kernels::Kernels;
use rollcage_kernels::cpu::Cpu;
use rollcage_model::{Adapter, ModelFiles, Tokenizer, Transformer};
use rollcage_proto::client::Server;
use rollcage_proto::server::Listeners;
use rollcage_proto::v1::{Plan, Profile};
use rollcage_rollout_server::RolloutServer;
use rollcage_trainer::{EnvironmentEntry, Split};
use tokio::task::{JoinSet, block_in_place};

use crate::args::GROUPS_PER_WORKER;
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

impl Recipe {
    /// Reads each environment's data, so that a fault in it shows before the model loads.
    pub(crate) fn profiles(&self, files: &ModelFiles) -> Result<Vec<(&str, Profile)>> {
        let context_length = files.architecture.context_length as u32;
        self.environments
            .iter()
            .map(|(name, options)| Ok((name.as_str(), options.profile(context_length)?)))
            .collect()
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
        }
    }

    pub(crate) fn entries(&self) -> Vec<EnvironmentEntry> {
        let entry =
            |(name, options): (String, rollcage_envs::EnvironmentOptions)| EnvironmentEntry {
                environment: options.registration(&name),
                steps_per_eval: options.steps_per_eval(),
                summarise: Box::new(move |split, results| match split {
                    Split::Train => options.training_metrics(results),
                    Split::Eval => options.evaluation_metrics(results),
                }),
            };
        self.environments.clone().into_iter().map(entry).collect()
    }
}

/// A rollout server, a worker and a host on loopback ports. They stop when this is dropped.
pub(crate) struct LocalServices {
    pub(crate) server: Server,
    tasks: JoinSet<Result<()>>,
}

impl LocalServices {
    pub(crate) async fn start(
        recipe: &Recipe,
        queue: &Path,
        model: &Model,
        worker: WorkerParts,
    ) -> Result<Self> {
        let (server_ports, worker_ports) = (Listeners::any().await?, Listeners::any().await?);
        let (server, worker_url) =
            (Server::new(&server_ports.grpc_url())?, worker_ports.grpc_url());
        tracing::debug!("the rollout server is at {}", server_ports.grpc_url());
        let (rollout_server, host_server) =
            (RolloutServer::open(queue, recipe.queue)?, server.clone());
        let worker = worker.build(model.clone(), Some(server.clone()))?;
        let mut tasks = JoinSet::new();
        tasks.spawn(async move { Ok(rollout_server.serve(server_ports).await?) });
        tasks.spawn(async move { Ok(worker.serve(worker_ports, worker_url).await?) });
        tasks.spawn(host(host_server, GROUPS_PER_WORKER.get()));
        Ok(Self { server, tasks })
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

pub(crate) async fn host(server: Server, groups_per_worker: u16) -> Result<()> {
    let Err(status) = rollcage_envs::host(server, groups_per_worker.into()).await;
    Err(anyhow!("the rollout server refused this host: {}", status.message()))
}
