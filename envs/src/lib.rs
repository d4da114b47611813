//! Environments, which turn tickets into scored groups, and the host that runs them.
//!
//! - `environment` is the trait; `catalog` lists the types that implement it.
//! - `host` takes tickets and pushes results; `policy` is how a rollout reaches the workers.
//! - `data` reads item files.

mod catalog;
mod data;
mod environment;
mod host;
mod pairwise_judgement;
mod policy;
mod synthetic;

pub use catalog::{EnvironmentOptions, OptionsError};
pub use environment::LoadError;
pub use host::host;
