//! The trainer: leases batches, takes GRPO steps on a LoRA adapter, and publishes the result.
//!
//! - `objective` maps log-probabilities to their gradients; `packing` shares prefixes. Both are pure.
//! - `learner` holds the adapter and the optimizer on the device; `update` makes a step of the three.
//! - `checkpoint` stores all that later steps depend on; `report` turns results into metrics.
//! - `queue` speaks to the rollout server; `session` is the loop, which `trainer` starts and restarts.

mod checkpoint;
mod error;
mod learner;
mod logs;
mod objective;
mod packing;
mod queue;
mod report;
mod session;
mod settings;
mod trainer;
mod update;

pub use checkpoint::has_learned;
pub use error::Error;
pub use objective::GrpoSettings;
pub use queue::evaluate;
pub use report::{EnvironmentEntry, Evaluation, Split};
pub use settings::{OptimizerSettings, TrainSettings};
pub use trainer::{Event, Summary, Trainer, TrainerConfig};
