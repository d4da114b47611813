//! Environments, which turn tickets into scored groups, and the host that runs them.
//!
//! Each layer uses only those before it:
//!
//! 1. `error`, `context`, `messages`, `metrics`, `activity` and `options` are the plain types.
//! 2. `data` reads items, [`sandbox`] runs generated code, and `policy` reaches the workers. `program`
//!    and `bridge` run the user's code; `judge` and `endpoint` reach other models.
//! 3. `environment` has the traits, and `tasks` is the environment for any prompt and reward.
//! 4. Each type has a module. `math`, `code`, `rubric`, `ranked`, `command`, `python`, `proof` and
//!    `refine` are rewards for `tasks`; the others stand alone, and `teacher` adds to any of them.
//! 5. `catalog` lists the types, and `host` takes tickets for them and pushes the results. `generator`
//!    does without tickets, and `hosted` stands in for a worker.

mod activity;
mod agent;
mod bridge;
mod catalog;
mod code;
mod command;
mod context;
mod data;
mod distill;
mod dpo;
mod endpoint;
mod environment;
mod error;
mod generator;
mod golf;
mod host;
mod hosted;
mod judge;
mod math;
mod messages;
mod metrics;
mod options;
mod pairwise_judgement;
mod policy;
mod program;
mod proof;
mod python;
mod ranked;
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
mod words;

pub use catalog::{EnvironmentOptions, EnvironmentType, Inspection};
pub use data::HeldOut;
pub use error::LoadError;
pub use generator::{GeneratedGroup, GeneratedReply, Generator};
pub use host::{HostSettings, host};
pub use hosted::HostedModel;
pub use math::is_answered_in_words;
pub use options::{OptionHelp, OptionsError};
