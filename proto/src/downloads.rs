//! Where a worker reads published weights: in the object store if there is one, so that a thousand
//! workers do not share the server's link, and otherwise through the server.

use std::time::{Duration, Instant};

use bytes::Bytes;
use rollcage_storage::read_link;
use tonic::Status;

use crate::client::Server;
use crate::rpc;
use crate::v1::WeightsFile;
use crate::weights::digest;

/// How long an object store is left alone once it has failed where the server did not.
const REST: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Downloads {
    store_failed: Option<Instant>,
    has_warned: bool,
}

async fn read_checked(link: &str, file: &WeightsFile) -> Result<Bytes, String> {
    let bytes = read_link(link).await?;
    if digest(&bytes) != file.digest() {
        return Err("what came does not match its digest".into());
    }
    Ok(bytes)
}

impl Downloads {
    /// Exactly that file, or an error.
    pub async fn get(&mut self, server: &Server, file: WeightsFile) -> Result<Bytes, Status> {
        if self.store_failed.is_some_and(|then| then.elapsed() < REST) {
            return server.get_weights(file).await;
        }
        let Some(link) = rpc!(server, locate_weights, file.clone()).await?.url else {
            return server.get_weights(file).await;
        };
        let cause = match read_checked(&link, &file).await {
            Ok(bytes) => {
                self.has_warned = false;
                return Ok(bytes);
            }
            Err(cause) => cause,
        };
        // If the file itself is at fault, the server says how.
        let bytes = server.get_weights(file).await?;
        self.store_failed = Some(Instant::now());
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(
                "cannot read the weights in the object store ({cause}), so they come through the rollout \
                 server; let this worker reach the server's S3 endpoint, and trust its certificate"
            );
        }
        Ok(bytes)
    }
}
