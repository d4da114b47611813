//! Signed links, with which a process that has no credentials can read one file in S3.

use std::sync::LazyLock;
use std::time::Duration;

use bytes::Bytes;
use object_store::signer::Method;
use reqwest::Client;

use crate::{SILENCE, Storage, StorageError};

/// A download has to begin within this time.
const LIFETIME: Duration = Duration::from_secs(600);
const CONNECT_PATIENCE: Duration = Duration::from_secs(5);

static CLIENT: LazyLock<Result<Client, String>> = LazyLock::new(|| {
    let builder = Client::builder().connect_timeout(CONNECT_PATIENCE).read_timeout(SILENCE);
    builder.build().map_err(describe)
});

/// Without the link, which is a secret.
fn describe(error: reqwest::Error) -> String {
    let error = error.without_url();
    let mut cause: &dyn std::error::Error = &error;
    while let Some(deeper) = cause.source() {
        cause = deeper;
    }
    cause.to_string()
}

impl Storage {
    /// `None` for a folder. S3 is not asked whether the file exists.
    pub async fn link(&self, name: &str) -> Result<Option<String>, StorageError> {
        let Some(signer) = &self.signer else { return Ok(None) };
        let link = signer.signed_url(Method::GET, &name.into(), LIFETIME).await;
        Ok(Some(self.about(name, link)?.into()))
    }
}

/// Tries once. The error is the cause, in words.
pub async fn read_link(link: &str) -> Result<Bytes, String> {
    let client = CLIENT.clone()?;
    let reading = async { client.get(link).send().await?.error_for_status()?.bytes().await };
    reading.await.map_err(describe)
}
