//! Services that run inside this process, on loopback ports, until they are dropped.

use anyhow::{Result, anyhow};
use rollcage_inference_worker::{HttpSettings, InferenceWorker};
use rollcage_proto::client::Server;
use rollcage_proto::v1::Worker;
use rollcage_transport::server::Listeners;
use tokio::task::JoinSet;

use crate::devices::Model;
use crate::roles::FrozenParts;

#[derive(Default)]
pub(crate) struct Services {
    tasks: JoinSet<Result<()>>,
    /// The addresses and pools of those that are workers.
    pub(crate) workers: Vec<Worker>,
}

impl Services {
    pub(crate) fn add(&mut self, service: impl Future<Output = Result<()>> + Send + 'static) {
        self.tasks.spawn(service);
    }

    /// `pool` is empty for the policy.
    pub(crate) fn add_worker(
        &mut self,
        worker: InferenceWorker,
        pool: &str,
        ports: Listeners,
        http: HttpSettings,
    ) {
        let url = ports.grpc_url();
        self.workers.push(Worker { url: url.clone(), pool: pool.into(), ..Default::default() });
        self.add(async move { Ok(worker.serve(ports, url, http).await?) });
    }

    /// `models` has the base of each of them.
    pub(crate) async fn add_frozen(
        &mut self,
        frozen: Vec<FrozenParts>,
        models: &[Model],
        server: Option<&Server>,
    ) -> Result<()> {
        for (FrozenParts { pool, served, worker, .. }, base) in frozen.into_iter().zip(models) {
            let worker = worker.build(base.clone(), server.cloned())?.frozen(pool.clone());
            self.add_worker(worker, &pool, Listeners::any().await?, served.http_settings());
        }
        Ok(())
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
