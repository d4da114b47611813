//! Environments, which turn tickets into scored groups, and the host that runs them.
//!
//! - `environment` is the trait; `catalog` lists the types that implement it, and `options` reads
//!   their options.
//! - `host` takes tickets and pushes results; `policy` is how a rollout reaches the workers.
//! - `tasks` is the environment behind `math`, `code`, `rubric` and `command`, each of which is
//!   only a reward. `pairwise_judgement` and `synthetic` stand alone.
//! - `data` reads items, and [`sandbox`] runs generated code.

mod catalog;
mod code;
mod command;
mod data;
mod environment;
mod host;
mod math;
mod metrics;
mod offline;
mod options;
mod pairwise_judgement;
mod policy;
mod records;
mod reply;
mod rubric;
mod sampling;
pub mod sandbox;
mod synthetic;
mod tasks;
#[cfg(test)]
mod testing;

pub use catalog::{EnvironmentOptions, EnvironmentType};
pub use environment::LoadError;
pub use host::host;
pub use options::{OptionHelp, OptionsError};
