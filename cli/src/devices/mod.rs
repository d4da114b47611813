//! Choosing a device, checking that the work fits on it, and loading a model there.
//!
//! - `place` opens a device, and `failure` reports its faults.
//! - `work` is what a process wants there, `costs` and `whole` what that takes, and `sizing` what fits.
//! - `plan` puts those together, and `sharing` divides a device among processes.

mod costs;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod failure;
mod place;
mod plan;
mod sharing;
mod sizing;
mod whole;
mod work;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use rollcage_inference_worker::{InferenceWorker, WorkerSizes};
use rollcage_kernels::Kernels;
use rollcage_model::{
    Adapter, Architecture, Fingerprint, ModelFiles, TensorDigests, Tokenizer, Transformer,
};
use rollcage_proto::client::Server;
use rollcage_trainer::{PassLimits, Ranks, Trainer, TrainerConfig};
use tokio::task::block_in_place;

pub(crate) use self::place::{Place, cuda_devices, on, resolve};
pub(crate) use self::plan::{Plan, keep_to_share};
pub(crate) use self::sharing::DeviceLists;
pub(crate) use self::work::Work;
use crate::recipe::Recipe;

/// A role's base weights, on any device, and the sizes that were planned for it.
#[derive(Clone)]
pub(crate) struct Model {
    loaded: Arc<dyn Loaded>,
    worker_sizes: WorkerSizes,
    keeps_untrained: bool,
    pub(crate) pass_limits: PassLimits,
}

/// Where code stops being generic over the back end.
trait Loaded: Send + Sync {
    fn identity(&self) -> (&Architecture, &Fingerprint);
    fn worker(
        &self,
        tokenizer: Tokenizer,
        adapter: Option<Adapter>,
        server: Option<Server>,
        sizes: WorkerSizes,
    ) -> Result<InferenceWorker>;
    fn trainer(&self, config: TrainerConfig, ranks: Ranks) -> Result<Trainer>;
    fn time_updates(
        &self,
        recipe: &Recipe,
        shards: usize,
        stepped: &dyn Fn(),
    ) -> Result<Option<Vec<f64>>>;
}

impl<K: Kernels> Loaded for Transformer<K> {
    fn identity(&self) -> (&Architecture, &Fingerprint) {
        (self.architecture(), self.fingerprint())
    }

    fn worker(
        &self,
        tokenizer: Tokenizer,
        adapter: Option<Adapter>,
        server: Option<Server>,
        sizes: WorkerSizes,
    ) -> Result<InferenceWorker> {
        Ok(InferenceWorker::new(self.clone(), tokenizer, adapter, server, sizes)?)
    }

    fn trainer(&self, config: TrainerConfig, ranks: Ranks) -> Result<Trainer> {
        Ok(Trainer::new(self, config, ranks)?)
    }

    fn time_updates(
        &self,
        recipe: &Recipe,
        shards: usize,
        stepped: &dyn Fn(),
    ) -> Result<Option<Vec<f64>>> {
        Ok(Trainer::time_updates(self, &recipe.lora, &recipe.train, shards, stepped)?)
    }
}

/// With the `digests` of the matrices, none of those is loaded.
fn load(
    files: &ModelFiles,
    digests: Option<TensorDigests>,
    place: &Place,
) -> Result<Arc<dyn Loaded>> {
    block_in_place(|| {
        on!(place, |K, device| {
            let model = K::enter(device, || match digests {
                Some(digests) => Transformer::<K>::hollow(files, digests, device),
                None => Transformer::<K>::load(files, device),
            });
            Ok(Arc::new(model?) as Arc<dyn Loaded>)
        })
    })
}

impl Model {
    fn new(loaded: Arc<dyn Loaded>, work: &Work, plan: &Plan) -> Self {
        Self {
            loaded,
            worker_sizes: plan.worker_sizes(),
            keeps_untrained: work.keeps_untrained(),
            pass_limits: plan.pass_limits(),
        }
    }

    /// One for each role, in order. No weights load unless every work fits.
    pub(crate) fn for_roles(works: &[Work]) -> Result<Vec<Self>> {
        let plans = works.iter().map(Plan::new).collect::<Result<Vec<_>>>()?;
        let mut models = Vec::new();
        for (work, plan) in works.iter().zip(plans) {
            tracing::info!("{plan}");
            let mut copies = HashMap::new();
            for files in work.models() {
                copies.insert(files.identity(), load(files, None, &plan.place)?);
            }
            models.extend(
                work.roles().map(|files| Self::new(copies[&files.identity()].clone(), work, &plan)),
            );
        }
        Ok(models)
    }

    /// For work whose roles all have the same model.
    pub(crate) fn for_work(work: Work) -> Result<Self> {
        Ok(Self::for_roles(&[work])?.remove(0))
    }

    /// For a trainer with no worker. If it reads its own weights, it needs only their `digests`.
    pub(crate) async fn for_trainer(
        work: Work<'_>,
        digests: impl Future<Output = Result<TensorDigests>>,
    ) -> Result<Self> {
        let Some((files, _)) = work.trainer.filter(|_| work.trainer_has_own_weights()) else {
            return Self::for_work(work);
        };
        let plan = Plan::new(&work)?;
        tracing::info!("{plan}");
        Ok(Self::new(load(files, Some(digests.await?), &plan.place)?, &work, &plan))
    }

    pub(crate) fn architecture(&self) -> &Architecture {
        self.loaded.identity().0
    }

    pub(crate) fn fingerprint(&self) -> &Fingerprint {
        self.loaded.identity().1
    }

    pub(crate) fn worker(
        self,
        tokenizer: Tokenizer,
        adapter: Option<Adapter>,
        server: Option<Server>,
    ) -> Result<InferenceWorker> {
        Ok(self
            .loaded
            .worker(tokenizer, adapter, server, self.worker_sizes)?
            .keeping_untrained(self.keeps_untrained))
    }

    pub(crate) fn trainer(self, config: TrainerConfig, ranks: Ranks) -> Result<Trainer> {
        block_in_place(|| self.loaded.trainer(config, ranks))
    }

    /// See [`Trainer::time_updates`].
    pub(crate) fn time_updates(
        self,
        recipe: &Recipe,
        shards: usize,
        stepped: &dyn Fn(),
    ) -> Result<Option<Vec<f64>>> {
        block_in_place(|| self.loaded.time_updates(recipe, shards, stepped))
    }
}
