//! The rollout server: the one authority on what has been sampled, queued and trained.
//!
//! - `ledger` is the protocol, as synchronous functions over ordered records.
//! - `store` runs each of those functions as one durable transaction, in a file or in Redis.
//! - `planner` divides a batch among environments; `weights` keeps published adapters.
//! - `service` is the gRPC shell and `atropos` the HTTP one. Both go through `queue`, and `server`
//!   runs them. `metrics` shows the run to Prometheus, and `diagnosis` says why it is slow.
//! - `runs` lists and removes the runs in a Redis.

mod atropos;
mod atropos_format;
mod changes;
mod diagnosis;
mod error;
mod ledger;
mod metrics;
mod planner;
mod queue;
mod runs;
mod server;
mod service;
mod settings;
mod store;
mod stored;
mod weights;

pub use error::{Error, is_disk_full};
pub use ledger::StoredRun;
pub use planner::check_batch;
pub use runs::{Weights, list_runs, remove_run};
pub use server::RolloutServer;
pub use settings::{OutsideSettings, QueueSettings};
