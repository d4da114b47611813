//! The inference worker: samples and scores completions under any version of the weights.
//!
//! - `request` turns a message into a job within the `limits`, and `ending` says where its replies
//!   stop. `service` is the gRPC shell, `http` the other. `judging` asks the model for a verdict.
//! - `scheduler` decides what runs next and hands out KV `pages` and recurrent `states`. It touches no tensor.
//! - `decoder` runs one step on the device; `engine` is the thread that alternates the two.
//! - `weights` fetches adapters and follows the trainer. `whole` has one version of every weight at a time.

mod cached;
mod capacity;
mod chat;
mod decoder;
mod ending;
mod engine;
mod http;
mod job;
mod judging;
mod limits;
mod metrics;
mod pages;
mod recall;
mod reply_format;
mod request;
mod routes;
mod scheduler;
mod service;
mod serving;
mod settings;
mod states;
mod transcript;
mod weights;
mod whole;
mod windows;

pub use capacity::{cache_bytes, least_cache_layers};
pub use http::HttpSettings;
pub use service::{Error, InferenceWorker};
pub use settings::{WorkerSettings, WorkerSizes};
