//! Choosing a device, checking that the work fits on it, and loading a model there.

mod place;
mod plan;

use std::sync::Arc;

use anyhow::Result;
use rollcage_inference_worker::{InferenceWorker, WorkerSettings};
use rollcage_kernels::Kernels;
use rollcage_model::{Adapter, Architecture, ModelFiles, Tokenizer, Transformer};
use rollcage_proto::client::Server;
use rollcage_trainer::{Trainer, TrainerConfig};
use tokio::task::block_in_place;

pub(crate) use self::place::{Place, cuda_devices, on, resolve};
pub(crate) use self::plan::Plan;
use crate::recipe::Recipe;

/// One copy of the base weights, on any device.
#[derive(Clone)]
pub(crate) struct Model(Arc<dyn Loaded>);

/// Where code stops being generic over the back end.
trait Loaded: Send + Sync {
    fn identity(&self) -> (&Architecture, &str);
    fn worker(
        self: Arc<Self>,
        tokenizer: Tokenizer,
        adapter: Option<Adapter>,
        server: Option<Server>,
        settings: WorkerSettings,
    ) -> Result<InferenceWorker>;
    fn trainer(self: Arc<Self>, config: TrainerConfig) -> Trainer;
    fn time_updates(self: Arc<Self>, recipe: &Recipe) -> Option<Vec<f64>>;
}

impl<K: Kernels> Loaded for Transformer<K> {
    fn identity(&self) -> (&Architecture, &str) {
        (self.architecture(), self.fingerprint())
    }

    fn worker(
        self: Arc<Self>,
        tokenizer: Tokenizer,
        adapter: Option<Adapter>,
        server: Option<Server>,
        settings: WorkerSettings,
    ) -> Result<InferenceWorker> {
        Ok(InferenceWorker::new(self, tokenizer, adapter, server, settings)?)
    }

    fn trainer(self: Arc<Self>, config: TrainerConfig) -> Trainer {
        Trainer::new(self, config)
    }

    fn time_updates(self: Arc<Self>, recipe: &Recipe) -> Option<Vec<f64>> {
        Trainer::time_updates(self, &recipe.lora, &recipe.train)
    }
}

/// One plan if the worker and the trainer share a device, and else the worker's and the trainer's.
pub(crate) fn plans(recipe: &Recipe, model: &Architecture) -> Result<Vec<Plan>> {
    let worker = recipe.worker_settings();
    let (sampling, training) =
        (Place::open(worker.device.unwrap_or_default())?, Place::open(recipe.model.device)?);
    let plans = match sampling.device == training.device {
        true => vec![Plan::new(&training, model, Some(worker), Some(recipe))],
        false => vec![
            Plan::new(&sampling, model, Some(worker), None),
            Plan::new(&training, model, None, Some(recipe)),
        ],
    };
    plans.into_iter().map(Plan::checked).collect()
}

/// The memory plan of a whole run, in words, or an error if it cannot fit. It loads no weights.
pub(crate) fn memory_plan(recipe: &Recipe, files: &ModelFiles) -> Result<String> {
    Ok(Vec::from_iter(plans(recipe, &files.architecture)?.iter().map(Plan::to_string)).join("\n"))
}

impl Model {
    fn load(files: &ModelFiles, plan: &Plan) -> Result<Self> {
        tracing::info!("{plan}");
        block_in_place(|| {
            on!(plan.place, |K, device| {
                Ok(Self(Arc::new(K::enter(|| Transformer::<K>::load(files, device))?)))
            })
        })
    }

    /// The worker's and the trainer's, which are one copy if they share a device.
    pub(crate) fn for_run(files: &ModelFiles, recipe: &Recipe) -> Result<[Self; 2]> {
        let plans = plans(recipe, &files.architecture)?;
        let first = Self::load(files, &plans[0])?;
        let second = plans.get(1).map_or(Ok(first.clone()), |plan| Self::load(files, plan))?;
        Ok([first, second])
    }

    pub(crate) fn for_worker(files: &ModelFiles, settings: WorkerSettings) -> Result<Self> {
        let place = Place::open(settings.device.unwrap_or_default())?;
        Self::load(files, &Plan::new(&place, &files.architecture, Some(settings), None).checked()?)
    }

    pub(crate) fn for_trainer(files: &ModelFiles, recipe: &Recipe) -> Result<Self> {
        let place = Place::open(recipe.model.device)?;
        Self::load(files, &Plan::new(&place, &files.architecture, None, Some(recipe)).checked()?)
    }

    pub(crate) fn architecture(&self) -> &Architecture {
        self.0.identity().0
    }

    pub(crate) fn fingerprint(&self) -> &str {
        self.0.identity().1
    }

    pub(crate) fn worker(
        self,
        tokenizer: Tokenizer,
        adapter: Option<Adapter>,
        server: Option<Server>,
        settings: WorkerSettings,
    ) -> Result<InferenceWorker> {
        self.0.worker(tokenizer, adapter, server, settings)
    }

    pub(crate) fn trainer(self, config: TrainerConfig) -> Trainer {
        self.0.trainer(config)
    }

    /// See [`Trainer::time_updates`].
    pub(crate) fn time_updates(self, recipe: &Recipe) -> Option<Vec<f64>> {
        block_in_place(|| self.0.time_updates(recipe))
    }
}
