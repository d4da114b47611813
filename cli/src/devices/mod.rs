//! Choosing a device, checking that the work fits on it, and loading a model there.
//!
//! - `place` opens a device, and `failure` reports its faults.
//! - `work` is what a process wants there, `costs` what that takes, and `sizing` what fits.
//! - `plan` puts those together, and `sharing` divides a device among processes.

mod costs;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod failure;
mod place;
mod plan;
mod sharing;
mod sizing;
mod work;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use rollcage_inference_worker::{InferenceWorker, WorkerSizes};
use rollcage_kernels::Kernels;
use rollcage_model::{Adapter, Architecture, Fingerprint, ModelFiles, Tokenizer, Transformer};
use rollcage_proto::client::Server;
use rollcage_trainer::{PassLimits, Trainer, TrainerConfig};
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
    pub(crate) pass_limits: PassLimits,
}

/// Where code stops being generic over the back end.
trait Loaded: Send + Sync {
    fn identity(&self) -> (&Architecture, &Fingerprint);
    fn worker(
        self: Arc<Self>,
        tokenizer: Tokenizer,
        adapter: Option<Adapter>,
        server: Option<Server>,
        sizes: WorkerSizes,
    ) -> Result<InferenceWorker>;
    fn trainer(self: Arc<Self>, config: TrainerConfig) -> Trainer;
    fn time_updates(self: Arc<Self>, recipe: &Recipe, stepped: &dyn Fn()) -> Option<Vec<f64>>;
}

impl<K: Kernels> Loaded for Transformer<K> {
    fn identity(&self) -> (&Architecture, &Fingerprint) {
        (self.architecture(), self.fingerprint())
    }

    fn worker(
        self: Arc<Self>,
        tokenizer: Tokenizer,
        adapter: Option<Adapter>,
        server: Option<Server>,
        sizes: WorkerSizes,
    ) -> Result<InferenceWorker> {
        Ok(InferenceWorker::new(self, tokenizer, adapter, server, sizes)?)
    }

    fn trainer(self: Arc<Self>, config: TrainerConfig) -> Trainer {
        Trainer::new(self, config)
    }

    fn time_updates(self: Arc<Self>, recipe: &Recipe, stepped: &dyn Fn()) -> Option<Vec<f64>> {
        Trainer::time_updates(self, &recipe.lora, &recipe.train, stepped)
    }
}

fn load(files: &ModelFiles, place: &Place) -> Result<Arc<dyn Loaded>> {
    block_in_place(|| {
        on!(place, |K, device| {
            Ok(Arc::new(K::enter(device, || Transformer::<K>::load(files, device))?)
                as Arc<dyn Loaded>)
        })
    })
}

impl Model {
    /// One for each role, in order. No weights load unless every work fits.
    pub(crate) fn for_roles(works: &[Work]) -> Result<Vec<Self>> {
        let plans = works.iter().map(Plan::new).collect::<Result<Vec<_>>>()?;
        let mut models = Vec::new();
        for (work, plan) in works.iter().zip(plans) {
            tracing::info!("{plan}");
            let mut copies = HashMap::new();
            for files in work.models() {
                copies.insert(files.identity(), load(files, &plan.place)?);
            }
            models.extend(work.roles().map(|files| Self {
                loaded: copies[&files.identity()].clone(),
                worker_sizes: plan.worker_sizes(),
                pass_limits: plan.pass_limits(),
            }));
        }
        Ok(models)
    }

    /// For work whose roles all have the same model.
    pub(crate) fn for_work(work: Work) -> Result<Self> {
        Ok(Self::for_roles(&[work])?.remove(0))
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
        self.loaded.worker(tokenizer, adapter, server, self.worker_sizes)
    }

    pub(crate) fn trainer(self, config: TrainerConfig) -> Trainer {
        self.loaded.trainer(config)
    }

    /// See [`Trainer::time_updates`].
    pub(crate) fn time_updates(self, recipe: &Recipe, stepped: &dyn Fn()) -> Option<Vec<f64>> {
        block_in_place(|| self.loaded.time_updates(recipe, stepped))
    }
}
