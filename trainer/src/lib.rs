//! The trainer: leases batches, takes steps on an adapter or a whole model, and publishes the result.
//!
//! - `objective` maps log-probabilities to their gradients; `packing` shares prefixes. Both are pure.
//! - `learner` holds the parameters and the optimizer on the device; `update` makes a step of the three.
//! - `schedule` says what comes next on a `course`, `gate` what is kept, and `refine` what is
//!   distilled. All are pure, and keep their state in a `position`.
//! - `checkpoint` stores all that later steps depend on; `report`, `measures` and `evaluation` turn
//!   results into metrics, `headline` says whose have bare names, and `shortfall` what a batch lacks.
//! - `item_scores` gives held-out scores their errors, and `changes` finds what is new in the settings.
//! - `publishing` sends all of a model's weights to the workers. `memory` says what a pass holds.
//! - `rank` is one of the trainer's processes, `dealing` gives each its groups of a `batch`, and `ranks` ties them.
//! - `attachment` takes the trainer's place on the rollout server, and `queue` speaks to it.
//! - `session` does what the schedule says, with the environments on its `roster`. `trainer` starts
//!   and restarts it.

mod attachment;
mod batch;
mod changes;
mod checkpoint;
mod config;
mod course;
mod dealing;
mod error;
mod evaluation;
mod event;
mod gate;
mod headline;
mod item_scores;
mod learner;
mod logs;
mod measures;
mod memory;
mod objective;
mod packing;
mod position;
mod publishing;
mod queue;
mod rank;
mod ranks;
mod refine;
mod report;
mod roster;
mod rules;
mod schedule;
mod session;
mod settings;
mod shortfall;
mod timing;
mod trainee;
mod trainer;
mod update;

pub use checkpoint::saved_updates;
pub use config::TrainerConfig;
pub use course::{Course, Phase};
pub use error::Error;
pub use evaluation::Evaluation;
pub use event::{Event, FinalPolicy, Summary};
pub use gate::{Decision, GateSettings, Verdict};
pub use memory::{PassCost, PassLimits};
pub use objective::{DpoSettings, GrpoSettings, PpoSettings};
pub use position::Best;
pub use queue::evaluate;
pub use ranks::{Collective, Membership, Ranks};
pub use refine::RefineSettings;
pub use report::{EnvironmentEntry, Split};
pub use settings::{ObjectiveKind, OptimizerSettings, Sharding, TrainSettings, Tuning};
pub use trainer::Trainer;
