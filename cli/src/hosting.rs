//! Hosting environments in this process.

use anyhow::{Result, anyhow};
use rollcage_envs::HostSettings;
use rollcage_proto::client::Server;
use tokio_util::sync::CancellationToken;

use crate::args;

/// Hosts every registered environment, or `only` one, until it is dropped.
pub(crate) async fn host_here(server: Server, only: Option<String>) -> Result<()> {
    let groups_per_worker = args::GROUPS_PER_WORKER.get().into();
    let settings = HostSettings { groups_per_worker, only, data_roots: Vec::new() };
    host(server, settings, CancellationToken::new()).await
}

pub(crate) async fn host(
    server: Server,
    settings: HostSettings,
    stop: CancellationToken,
) -> Result<()> {
    let hosting = rollcage_envs::host(server, settings, stop).await;
    hosting.map_err(|status| anyhow!("the rollout server refused this host: {}", status.message()))
}
