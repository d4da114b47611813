//! Shows run folders, finished or not: as web pages, and in Weights & Biases. It only reads them.
//!
//! - `runs` finds the folders; `tail` follows a log, and `history` keeps the metrics that it read.
//! - `warnings` and `plot` turn metrics into advice and charts.
//! - `groups` searches the samples, whose rows `sample` interprets.
//! - `routes` serves all that to the page in `web/`, and `audience` knows if one is open.
//! - `wandb` sends it to the official client.

mod audience;
mod error;
mod groups;
mod history;
mod plot;
mod routes;
mod runs;
mod sample;
mod tail;
mod wandb;
mod warnings;

pub use audience::let_pages_catch_up;
pub use error::Error;
pub use routes::pages;
pub use runs::check_folder;
pub use wandb::WandbMirror;
