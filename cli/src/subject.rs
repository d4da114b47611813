//! The model that `eval` and `generate` sample from: the recipe's, perhaps with an adapter, or a hosted one.

use std::time::Duration;

use anyhow::Result;
use rollcage_envs::{HeldOut, HostedModel};
use rollcage_inference_worker::{HttpSettings, WorkerSettings};
use rollcage_model::ModelFiles;
use rollcage_proto::client::Server;
use rollcage_proto::v1::{Plan, Worker};
use rollcage_proto::{rpc, weights};
use rollcage_transport::server::Listeners;

use crate::args;
use crate::devices::{Model, Work};
use crate::recipe::Recipe;
use crate::roles::{self, FrozenParts, WorkerParts};
use crate::served::{Served, adapter_in};
use crate::services::Services;
use crate::terminal::Terminal;

const JOIN_INTERVAL: Duration = Duration::from_secs(1);

enum Sampler {
    Local(Box<WorkerParts>, Model),
    Hosted(HostedModel),
}

/// With the frozen models that the recipe needs beside it, all loaded.
pub(crate) struct Subject {
    pub(crate) name: String,
    pub(crate) plan: Plan,
    /// Empty if there is no adapter.
    pub(crate) adapter_digest: String,
    sampler: Sampler,
    frozen: Vec<FrozenParts>,
    frozen_models: Vec<Model>,
}

fn frozen_parts(
    recipe: &Recipe,
    context_length: u32,
    held_out: &HeldOut,
    terminal: &Terminal,
) -> Result<Vec<FrozenParts>> {
    FrozenParts::all(recipe, &recipe.inspect(context_length, held_out)?, |name| {
        roles::fetch(name, terminal)
    })
}

/// In the order of `policy`, and then `frozen`.
fn load(
    recipe: &Recipe,
    policy: Option<&ModelFiles>,
    frozen: &[FrozenParts],
) -> Result<Vec<Model>> {
    let files = Vec::from_iter(policy.into_iter().chain(frozen.iter().map(|parts| &parts.files)));
    if files.is_empty() {
        return Ok(Vec::new());
    }
    let settings = WorkerSettings { keep_untrained: None, ..recipe.worker_settings() };
    Model::for_roles(&[Work::sampling(files, settings)?])
}

async fn keep_joining(server: Server, worker: Worker) -> Result<()> {
    loop {
        rpc!(server, join, worker.clone()).await?;
        tokio::time::sleep(JOIN_INTERVAL).await;
    }
}

impl Subject {
    pub(crate) async fn open(
        recipe: &Recipe,
        choice: &args::Subject,
        held_out: &HeldOut,
        terminal: &Terminal,
    ) -> Result<Self> {
        if let (Some(url), Some(name)) = (&choice.url, &choice.model) {
            let context_length = HostedModel::CONTEXT_LENGTH;
            let frozen = frozen_parts(recipe, context_length, held_out, terminal)?;
            let hosted =
                HostedModel::connect(url, name, choice.key_variable.as_deref(), choice.concurrency)
                    .await?;
            return Ok(Self {
                name: name.clone(),
                plan: Plan {
                    model: format!("hosted {name}"),
                    vocab_size: u32::MAX,
                    context_length,
                    ..recipe.plan_for_any_model()
                },
                adapter_digest: String::new(),
                sampler: Sampler::Hosted(hosted),
                frozen_models: load(recipe, None, &frozen)?,
                frozen,
            });
        }
        let adapter = choice.adapter.as_deref().map(adapter_in).transpose()?;
        let served =
            Served { adapter: adapter.or(recipe.model.adapter.clone()), ..recipe.served() };
        let files = served.fetch(terminal)?;
        let frozen =
            frozen_parts(recipe, files.architecture.context_length as u32, held_out, terminal)?;
        let worker = WorkerParts::new(&files, &served)?;
        let mut models = load(recipe, Some(&files), &frozen)?;
        let model = models.remove(0);
        let published = worker.adapter.as_ref().map(|adapter| adapter.publish(model.fingerprint()));
        Ok(Self {
            name: served.base,
            plan: recipe.plan(&model, &worker.tokenizer),
            adapter_digest: published
                .map(|files| weights::digest(&files.manifest))
                .unwrap_or_default(),
            sampler: Sampler::Local(Box::new(worker), model),
            frozen,
            frozen_models: models,
        })
    }

    /// Its workers join `server`, if there is one.
    pub(crate) async fn serve(
        self,
        services: &mut Services,
        server: Option<&Server>,
    ) -> Result<()> {
        let ports = Listeners::any().await?;
        match self.sampler {
            Sampler::Local(worker, model) => {
                let http = HttpSettings { model_name: self.name, ..Default::default() };
                services.add_worker(worker.build(model, server.cloned())?, "", ports, http);
            }
            Sampler::Hosted(hosted) => {
                let worker =
                    Worker { url: ports.grpc_url(), model: self.plan.model, ..Default::default() };
                services.workers.push(worker.clone());
                services.add(async move { Ok(hosted.serve(ports).await?) });
                if let Some(server) = server {
                    services.add(keep_joining(server.clone(), worker));
                }
            }
        }
        services.add_frozen(self.frozen, &self.frozen_models, server).await
    }
}
