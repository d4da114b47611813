//! The `[queue]` section of a recipe.

use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct QueueSettings {
    /// Room for the batches that no checkpoint contains yet.
    pub budget_mib: NonZeroU32,
    /// The longest that one rollout may take.
    pub rollout_timeout_seconds: NonZeroU32,
}

impl Default for QueueSettings {
    fn default() -> Self {
        Self {
            budget_mib: const { NonZeroU32::new(4096).unwrap() },
            rollout_timeout_seconds: const { NonZeroU32::new(7200).unwrap() },
        }
    }
}

impl QueueSettings {
    pub(crate) fn budget_bytes(self) -> u64 {
        u64::from(self.budget_mib.get()) << 20
    }
}
