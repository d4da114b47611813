//! Logs and traces for people, and metrics for programs.

mod json_lines;
mod logs;
pub mod memory;
pub mod prometheus;
mod tensorboard;
pub mod traces;

use std::collections::BTreeMap;

pub use json_lines::JsonLines;
pub use logs::{LogFormat, init_logs};
pub use tensorboard::EventFiles;

/// Named values of one step or one evaluation.
pub type Metrics = BTreeMap<String, f64>;
