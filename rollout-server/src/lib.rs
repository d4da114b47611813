//! The rollout server: the one authority on what has been sampled, queued and trained.
//!
//! - `ledger` is the protocol, as synchronous functions over ordered records.
//! - `store` runs each of those functions as one durable transaction.
//! - `planner` divides a batch among environments.
//! - `weights` keeps published adapters; `service` is the gRPC shell around it all.

mod error;
mod ledger;
mod planner;
mod service;
mod settings;
mod store;
mod weights;

pub use error::Error;
pub use planner::check_batch;
pub use service::RolloutServer;
pub use settings::QueueSettings;
