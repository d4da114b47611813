//! Why an environment cannot start, and why a rollout has no score.

use rollcage_proto::v1::Errand;
use tonic::{Code, Status};

/// An environment cannot start. The message names the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct LoadError(pub(crate) String);

/// Why a rollout has no score. Neither is ever turned into a reward.
#[derive(Debug)]
pub(crate) enum RolloutError {
    /// The item cannot be used.
    Skipped(String),
    /// Something broke, and another try may work.
    Failed(String),
}

impl RolloutError {
    pub(crate) fn unknown_errand(errand: &Errand) -> Self {
        Self::Skipped(format!("this type of environment cannot {}", errand.name))
    }

    pub(crate) fn missing_item() -> Self {
        Self::Failed("this host has no such item; give every host the same data".into())
    }
}

impl From<Status> for RolloutError {
    fn from(status: Status) -> Self {
        match status.code() {
            Code::OutOfRange => Self::Skipped(status.message().into()),
            _ => Self::Failed(status.message().into()),
        }
    }
}
