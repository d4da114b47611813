//! Weights travel in chunks, and are checked against their digest at the far end.

use std::time::Duration;

use bytes::Bytes;
use futures::stream;
use tonic::{Response, Status, Streaming};

use crate::client::Server;
use crate::v1::{Version, WeightsChunk};

/// A server holds a few chunks for each worker that is downloading.
const CHUNK_BYTES: usize = 64 << 10;
/// Long, since a thousand workers may share the server's link. Pings end a transfer that is dead.
const TRANSFER_DEADLINE: Duration = Duration::from_secs(1800);
const MAX_WEIGHTS_BYTES: usize = 16 << 30;

pub fn digest(bytes: &[u8]) -> String {
    blake3::hash(bytes).to_hex().to_string()
}

/// Whether `text` has the form of a digest, and so is safe in a key or a file name.
pub fn is_digest(text: &str) -> bool {
    text.len() == 2 * blake3::OUT_LEN && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub fn chunks(bytes: Bytes) -> impl Iterator<Item = WeightsChunk> {
    (0..bytes.len()).step_by(CHUNK_BYTES).map(move |start| WeightsChunk {
        data: bytes.slice(start..bytes.len().min(start + CHUNK_BYTES)),
        ..Default::default()
    })
}

/// Joins the rest of a stream, and refuses it unless it is exactly `version`.
pub async fn receive(
    stream: &mut Streaming<WeightsChunk>,
    version: &Version,
) -> Result<Bytes, Status> {
    let (mut parts, mut len, mut hasher) = (Vec::new(), 0, blake3::Hasher::new());
    while let Some(WeightsChunk { data, .. }) = stream.message().await? {
        len += data.len();
        if len > MAX_WEIGHTS_BYTES {
            return Err(Status::invalid_argument("the weights exceed 16 GiB; lower lora.rank"));
        }
        hasher.update(&data);
        parts.push(data);
    }
    if hasher.finalize().to_hex().as_str() != version.digest {
        let step = version.step;
        return Err(Status::data_loss(format!(
            "the weights of step {step} do not match their digest"
        )));
    }
    Ok(parts.concat().into())
}

impl Server {
    /// Stores the weights of `step`. They are not served until they are published.
    pub async fn put_weights(
        &self,
        token: &str,
        step: u64,
        bytes: Bytes,
    ) -> Result<Version, Status> {
        let version = Version { number: 0, step, digest: digest(&bytes) };
        let first = WeightsChunk {
            token: token.into(),
            version: Some(version.clone()),
            data: Bytes::new(),
        };
        self.with_deadline(TRANSFER_DEADLINE)
            .call((first, bytes), |mut client, (first, bytes)| async move {
                client.put_weights(stream::iter([first].into_iter().chain(chunks(bytes)))).await
            })
            .await?;
        Ok(version)
    }

    pub async fn get_weights(&self, version: &Version) -> Result<Bytes, Status> {
        self.with_deadline(TRANSFER_DEADLINE)
            .call(version.clone(), |mut client, version| async move {
                let mut stream = client.get_weights(version.clone()).await?.into_inner();
                receive(&mut stream, &version).await.map(Response::new)
            })
            .await
    }
}
