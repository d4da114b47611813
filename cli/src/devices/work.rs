//! The roles that one process puts on one device.

use std::num::NonZeroUsize;

use anyhow::Result;
use rollcage_inference_worker::WorkerSettings;
use rollcage_model::{Device, LoraSettings, ModelFiles};
use rollcage_trainer::Course;

use super::resolve;
use crate::recipe::Recipe;

/// What a plan allows for where no recipe says: the longest prompt with its reply, and the rank of
/// the adapters that a worker will be sent.
const USUAL_SEQUENCE: usize = 16_384;
const GENEROUS_RANK: NonZeroUsize = NonZeroUsize::new(64).unwrap();

#[derive(Clone)]
pub(crate) struct Work<'a> {
    /// Never `Auto`.
    pub(super) device: Device,
    /// The model of each worker.
    pub(super) workers: Vec<&'a ModelFiles>,
    pub(super) sampling: WorkerSettings,
    pub(super) trainer: Option<(&'a ModelFiles, &'a Course)>,
    /// The shape of the adapters that are trained or served. `None` in a run that trains every weight.
    pub(super) lora: Option<LoraSettings>,
    /// The ranks among which the trainer's weights are divided.
    pub(crate) shards: usize,
    /// In tokens.
    pub(super) longest_sequence: usize,
    /// Roles that this process knows nothing of may come to the device.
    pub(super) expects_company: bool,
}

impl<'a> Work<'a> {
    /// Workers with no trainer.
    pub(crate) fn sampling(workers: Vec<&'a ModelFiles>, settings: WorkerSettings) -> Result<Self> {
        let contexts = workers.iter().map(|files| files.architecture.context_length);
        Ok(Self {
            device: resolve(settings.device.unwrap_or_default())?,
            longest_sequence: contexts.fold(USUAL_SEQUENCE, usize::min),
            workers,
            sampling: settings,
            trainer: None,
            lora: Some(LoraSettings { rank: GENEROUS_RANK, ..Default::default() }),
            shards: 1,
            expects_company: true,
        })
    }

    /// One of a trainer's `ranks`, with no worker.
    pub(crate) fn training(
        files: &'a ModelFiles,
        recipe: &'a Recipe,
        ranks: usize,
    ) -> Result<Self> {
        let context = files.architecture.context_length;
        let own = recipe.environments.values().map(|options| {
            options.longest_sequence().map_or(USUAL_SEQUENCE, |tokens| tokens as usize)
        });
        // An Atropos environment may push whatever the model can read.
        let outside = recipe.outside.iter().map(|_| context);
        let lora = recipe
            .start(files)?
            .map_or(recipe.lora.clone(), |start| start.shape.settings().clone());
        Ok(Self {
            device: resolve(recipe.model.device)?,
            workers: Vec::new(),
            sampling: recipe.worker_settings(),
            trainer: Some((files, &recipe.course)),
            lora: (!recipe.course.is_full()).then_some(lora),
            shards: if recipe.course.is_sharded() { ranks } else { 1 },
            longest_sequence: own.chain(outside).max().unwrap_or(USUAL_SEQUENCE).min(context),
            expects_company: true,
        })
    }

    /// A whole run: the policy's worker, then those of the `frozen` models, then the trainer. It is
    /// one work if they share a device, and else two.
    pub(crate) fn of_run(
        files: &'a ModelFiles,
        frozen: &[&'a ModelFiles],
        recipe: &'a Recipe,
    ) -> Result<Vec<Self>> {
        let training = Self { expects_company: false, ..Self::training(files, recipe, 1)? };
        let both = Self { workers: [&[files], frozen].concat(), ..training.clone() };
        let device = resolve(recipe.worker.device.unwrap_or(recipe.model.device))?;
        if device == training.device {
            return Ok(vec![both]);
        }
        Ok(vec![Self { device, trainer: None, ..both }, training])
    }

    /// The same work on another device.
    pub(crate) fn on(self, device: Device) -> Result<Self> {
        Ok(Self { device: resolve(device)?, ..self })
    }

    pub(super) fn is_full(&self) -> bool {
        self.lora.is_none()
    }

    /// Whether a trainer computes with other weights than a worker's untrained ones.
    pub(super) fn trainer_has_own_weights(&self) -> bool {
        self.is_full() || self.shards > 1
    }

    pub(super) fn keeps_untrained(&self) -> bool {
        self.sampling.keep_untrained == Some(true)
    }

    /// The model of each role: the workers', then the trainer's.
    pub(super) fn roles(&self) -> impl Iterator<Item = &'a ModelFiles> {
        self.workers.iter().copied().chain(self.trainer.map(|(files, _)| files))
    }

    /// Each model once, since its roles share one copy of the weights.
    pub(super) fn models(&self) -> Vec<&'a ModelFiles> {
        let mut models = Vec::from_iter(self.roles());
        models.sort_by_key(|files| files.identity());
        models.dedup_by_key(|files| files.identity());
        models
    }
}
