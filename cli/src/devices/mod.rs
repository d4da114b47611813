//! Choosing a device, checking that the work fits on it, and loading a model there.

use std::sync::Arc;

use anyhow::Result;
use rollcage_inference_worker::{InferenceWorker, WorkerSettings};
use rollcage_kernels::Kernels;
use rollcage_kernels::cpu::Cpu;
use rollcage_model::{Adapter, Architecture, Device, ModelFiles, Tokenizer, Transformer};
use rollcage_proto::client::Server;
use rollcage_trainer::{Trainer, TrainerConfig};
use tokio::task::block_in_place;

use crate::recipe::Recipe;

/// One copy of the base weights.
#[derive(Clone)]
pub(crate) struct Model(Arc<Transformer<Cpu>>);

/// The memory plan of a whole run, in words, or an error if it cannot fit. It loads no weights.
pub(crate) fn memory_plan(recipe: &Recipe, _files: &ModelFiles) -> Result<String> {
    Ok(format!("KV cache {} MiB", recipe.worker.kv_cache_mib))
}

/// What `device` means on this machine. It is never `Auto`.
pub(crate) fn resolve(device: Device) -> Result<Device> {
    Ok(if device == Device::Auto { Device::Cpu } else { device })
}

/// The NVIDIA GPUs that this build can use.
pub(crate) fn cuda_devices() -> u16 {
    0
}

impl Model {
    fn load(files: &ModelFiles) -> Result<Self> {
        let model = block_in_place(|| Cpu::enter(|| Transformer::load(files, &Default::default())));
        Ok(Self(Arc::new(model?)))
    }

    /// The worker's and the trainer's, which are one copy if they share a device.
    pub(crate) fn for_run(files: &ModelFiles, recipe: &Recipe) -> Result<[Self; 2]> {
        tracing::info!("{}", memory_plan(recipe, files)?);
        Self::load(files).map(|model| [model.clone(), model])
    }

    pub(crate) fn for_worker(files: &ModelFiles, _settings: WorkerSettings) -> Result<Self> {
        Self::load(files)
    }

    pub(crate) fn for_trainer(files: &ModelFiles, _recipe: &Recipe) -> Result<Self> {
        Self::load(files)
    }

    pub(crate) fn architecture(&self) -> &Architecture {
        self.0.architecture()
    }

    pub(crate) fn fingerprint(&self) -> &str {
        self.0.fingerprint()
    }

    pub(crate) fn worker(
        self,
        tokenizer: Tokenizer,
        adapter: Option<Adapter>,
        server: Option<Server>,
        settings: WorkerSettings,
    ) -> Result<InferenceWorker> {
        Ok(InferenceWorker::new(self.0, tokenizer, adapter, server, settings)?)
    }

    pub(crate) fn trainer(self, config: TrainerConfig) -> Trainer {
        Trainer::new(self.0, config)
    }
}
