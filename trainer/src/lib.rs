//! The trainer: leases batches, takes steps on a LoRA adapter, and publishes the result.
//!
//! - `objective` maps log-probabilities to their gradients; `packing` shares prefixes. Both are pure.
//! - `learner` holds the adapter and the optimizer on the device; `update` makes a step of the three.
//! - `course` says what comes next, `gate` what is kept, and `refine` what is distilled. All are pure.
//! - `checkpoint` stores all that later steps depend on; `report` turns results into metrics.
//! - `memory` says what a pass holds. `ranks` spreads the passes of a step over several processes.
//! - `queue` speaks to the rollout server; `session` is the loop, which `trainer` starts and restarts.

mod checkpoint;
mod course;
mod error;
mod gate;
mod learner;
mod logs;
mod memory;
mod objective;
mod packing;
mod queue;
mod ranks;
mod refine;
mod report;
mod session;
mod settings;
mod trainer;
mod update;

pub use checkpoint::holds_updates;
pub use course::{Course, Phase};
pub use error::Error;
pub use gate::{Decision, GateSettings, Verdict};
pub use memory::{PassCost, PassLimits};
pub use objective::{GrpoSettings, PpoSettings};
pub use queue::evaluate;
pub use ranks::{Collective, Membership, Ranks};
pub use refine::RefineSettings;
pub use report::{EnvironmentEntry, Evaluation, Split};
pub use settings::{ObjectiveKind, OptimizerSettings, TrainSettings};
pub use trainer::{Event, FinalPolicy, Summary, Trainer, TrainerConfig};
