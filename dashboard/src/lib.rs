//! The web pages that show runs.

use std::path::PathBuf;

use axum::Router;
use rollcage_proto::client::Server;

/// The pages for the run folders in `runs`. With `server`, they also show its roles and its queue.
pub fn pages(runs: Vec<PathBuf>, server: Option<Server>) -> Router {
    drop((runs, server));
    Router::new()
}
