//! What a trainer is given.

use std::path::PathBuf;

use rollcage_model::whole::Handover;
use rollcage_model::{Adapter, Base, LoraSettings};
use rollcage_proto::v1::{Environment, Plan, ScoredDataGroup};
use rollcage_proto::{GroupLimits, ValidGroup};
use rollcage_storage::Location;
use tonic::Status;

use crate::{Course, EnvironmentEntry, PassLimits};

pub struct TrainerConfig {
    pub folder: PathBuf,
    pub checkpoints: Location,
    /// The whole recipe, for the run's record: as its file, and as values.
    pub recipe_text: String,
    pub recipe: serde_json::Value,
    /// What the saved adapter says of its model.
    pub base: Base,
    pub plan: Plan,
    /// The recipe's own, which the trainer registers.
    pub environments: Vec<Environment>,
    /// For these, and for any that someone else registers. It is given the model's name too.
    pub describe: fn(&str, Environment) -> EnvironmentEntry,
    pub lora: LoraSettings,
    /// The weights to start from, whose shape then replaces `lora`.
    pub start: Option<Adapter>,
    pub course: Course,
    /// From the memory plan.
    pub limits: PassLimits,
    /// Start an empty queue from the folder's newest checkpoint.
    pub restore: bool,
    /// If the only worker is in this process and on this device.
    pub handover: Option<Handover>,
}

impl TrainerConfig {
    pub(crate) fn checked(&self, group: ScoredDataGroup) -> Result<ValidGroup, Status> {
        let Plan { vocab_size, context_length, .. } = self.plan;
        ValidGroup::new(group, GroupLimits { vocab_size, context_length })
            .map_err(|error| Status::data_loss(format!("a queued group is damaged: {error}")))
    }
}
