//! Logs for people, and run metrics for programs.

mod json_lines;
mod logs;
mod tensorboard;

use std::collections::BTreeMap;

pub use json_lines::{JsonLines, WriteError, replace_file};
pub use logs::init_logs;
pub use tensorboard::EventFiles;

/// Named values of one step or one evaluation.
pub type Metrics = BTreeMap<String, f64>;
