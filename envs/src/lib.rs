//! Environments, which turn tickets into scored groups, and the host that runs them.
//!
//! - `environment` is the trait; `catalog` lists the types that implement it, and `options` reads
//!   their options.
//! - `host` takes tickets and pushes results; `policy` is how a rollout reaches the workers.
//! - `tasks` is the environment behind `math`, `code`, `rubric`, `command`, `proof` and `refine`,
//!   each of which is a reward. The other types stand alone, and `teacher` adds to any of them.
//! - `data` reads items, and [`sandbox`] runs generated code.

mod catalog;
mod code;
mod command;
mod data;
mod distill;
mod environment;
mod golf;
mod host;
mod math;
mod metrics;
mod offline;
mod options;
mod pairwise_judgement;
mod policy;
mod proof;
mod records;
mod refine;
mod reply;
mod rubric;
mod sampling;
pub mod sandbox;
mod secrets;
mod sft;
mod synthetic;
mod tasks;
mod teacher;
#[cfg(test)]
mod testing;

pub use catalog::{EnvironmentOptions, EnvironmentType, Inspection};
pub use data::HeldOut;
pub use environment::LoadError;
pub use host::{HostSettings, host};
pub use math::is_answered_in_words;
pub use options::{OptionHelp, OptionsError};
