//! Weights travel file by file and in chunks. Each file is checked against its digest at the far end.

use std::time::Duration;

use bytes::Bytes;
use futures::stream;
use tonic::{Response, Status, Streaming};

use crate::client::Server;
use crate::v1::{Version, WeightsChunk, WeightsFile};

/// A server holds a few chunks for each worker that is downloading.
const CHUNK_BYTES: usize = 64 << 10;
/// Long, since a thousand workers may share the server's link. Pings end a transfer that is dead.
const TRANSFER_DEADLINE: Duration = Duration::from_secs(1800);
const MAX_FILE_BYTES: usize = 16 << 30;

pub fn digest(bytes: &[u8]) -> String {
    blake3::hash(bytes).to_hex().to_string()
}

/// Whether `text` has the form of a digest, and so is safe in a key or a file name.
pub fn is_digest(text: &str) -> bool {
    text.len() == 2 * blake3::OUT_LEN && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Version {
    /// Whether it is a version of every weight, and not of an adapter.
    pub fn is_whole(&self) -> bool {
        self.whole_step.is_some()
    }

    pub fn manifest(&self) -> WeightsFile {
        self.part(String::new())
    }

    pub fn part(&self, part_digest: String) -> WeightsFile {
        WeightsFile { version: Some(self.clone()), part_digest }
    }
}

impl WeightsFile {
    pub fn step(&self) -> u64 {
        self.version.as_ref().map_or(0, |version| version.step)
    }

    /// That of the version which it belongs to.
    pub fn manifest_digest(&self) -> &str {
        self.version.as_ref().map_or("", |version| &version.digest)
    }

    /// That of its own bytes.
    pub fn digest(&self) -> &str {
        if self.part_digest.is_empty() { self.manifest_digest() } else { &self.part_digest }
    }
}

pub fn chunks(bytes: Bytes) -> impl Iterator<Item = WeightsChunk> {
    (0..bytes.len()).step_by(CHUNK_BYTES).map(move |start| WeightsChunk {
        data: bytes.slice(start..bytes.len().min(start + CHUNK_BYTES)),
        ..Default::default()
    })
}

/// Joins the rest of a stream, and refuses it unless it is exactly `file`.
pub async fn receive(
    stream: &mut Streaming<WeightsChunk>,
    file: &WeightsFile,
) -> Result<Bytes, Status> {
    let mut pieces = Vec::new();
    let mut len = 0;
    let mut hasher = blake3::Hasher::new();
    while let Some(WeightsChunk { data, .. }) = stream.message().await? {
        len += data.len();
        if len > MAX_FILE_BYTES {
            return Err(Status::invalid_argument("one file of the weights exceeds 16 GiB"));
        }
        hasher.update(&data);
        pieces.push(data);
    }
    if hasher.finalize().to_hex().as_str() != file.digest() {
        let step = file.step();
        return Err(Status::data_loss(format!(
            "the weights of step {step} do not match their digest"
        )));
    }
    Ok(pieces.concat().into())
}

impl Server {
    /// Stores the adapter of `step`, each part with its digest. They are not served until they are
    /// published.
    pub async fn put_weights(
        &self,
        token: &str,
        step: u64,
        manifest: Bytes,
        parts: Vec<(String, Bytes)>,
    ) -> Result<Version, Status> {
        let version = Version { step, digest: digest(&manifest), ..Default::default() };
        // The manifest goes last, so that the server has the whole version if it has that.
        for (digest, bytes) in parts {
            self.put_file(token, version.part(digest), bytes).await?;
        }
        self.put_file(token, version.manifest(), manifest).await?;
        Ok(version)
    }

    pub async fn put_file(
        &self,
        token: &str,
        file: WeightsFile,
        bytes: Bytes,
    ) -> Result<(), Status> {
        let first = WeightsChunk { token: token.into(), file: Some(file), data: Bytes::new() };
        self.with_deadline(TRANSFER_DEADLINE)
            .call((first, bytes), |mut client, (first, bytes)| async move {
                client.put_weights(stream::iter([first].into_iter().chain(chunks(bytes)))).await
            })
            .await
            .map(drop)
    }

    pub async fn get_weights(&self, file: WeightsFile) -> Result<Bytes, Status> {
        self.with_deadline(TRANSFER_DEADLINE)
            .call(file, |mut client, file| async move {
                let mut stream = client.get_weights(file.clone()).await?.into_inner();
                receive(&mut stream, &file).await.map(Response::new)
            })
            .await
    }
}
