//! Where large files are kept: in a folder, or in S3 as the standard `AWS_*` variables say.

mod files;
mod link;

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::buffered::BufWriter;
use object_store::local::LocalFileSystem;
use object_store::prefix::PrefixStore;
use object_store::signer::Signer;
use object_store::{ClientConfigKey, ObjectStore, ObjectStoreExt, PutMode, RetryConfig};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

pub use self::files::{WriteError, replace_file};
pub use self::link::read_link;

/// S3 takes larger files in parts of this size.
const PART_BYTES: usize = 16 << 20;
/// How long S3 may say nothing.
const SILENCE: Duration = Duration::from_secs(60);
/// An upload that is slower than this is taken to stand still.
const LEAST_BYTES_PER_SECOND: u64 = 8 << 10;

#[derive(Clone, Debug, PartialEq)]
pub enum Location {
    Folder(PathBuf),
    S3 { bucket: String, prefix: String },
}

impl From<PathBuf> for Location {
    fn from(folder: PathBuf) -> Self {
        Self::Folder(folder)
    }
}

impl FromStr for Location {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const RULE: &str =
            "it must be a folder or s3://BUCKET/PREFIX, with any keys in the AWS_* variables";
        let rest = match text.split_once("://") {
            None if !text.is_empty() => return Ok(Self::Folder(text.into())),
            Some(("s3", rest)) => rest,
            _ => return Err(RULE),
        };
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        match object_store::path::Path::parse(prefix) {
            Ok(prefix) if !bucket.is_empty() && bucket.bytes().all(is_plain) => {
                Ok(Self::S3 { bucket: bucket.into(), prefix: prefix.into() })
            }
            _ => Err(RULE),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Folder(folder) => folder.display().fmt(out),
            Self::S3 { bucket, prefix } if prefix.is_empty() => write!(out, "s3://{bucket}"),
            Self::S3 { bucket, prefix } => write!(out, "s3://{bucket}/{prefix}"),
        }
    }
}

impl Location {
    /// `name` is a plain word.
    pub fn join(&self, name: &str) -> Self {
        match self {
            Self::Folder(folder) => Self::Folder(folder.join(name)),
            Self::S3 { bucket, prefix } => {
                let prefix = format!("{prefix}/{name}").trim_start_matches('/').into();
                Self::S3 { bucket: bucket.clone(), prefix }
            }
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct StorageError {
    message: String,
    pub kind: Failure,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    NotFound,
    /// S3 did not answer, or answered that it cannot serve now.
    Passing,
    Lasting,
}

/// The files directly in one location. A file is whole or absent, and durable once it is written.
#[derive(Clone)]
pub struct Storage {
    location: Location,
    store: Arc<dyn ObjectStore>,
    /// The same store with no limit on silence, since S3 says nothing for as long as an upload takes.
    uploads: Arc<dyn ObjectStore>,
    /// `None` for a folder.
    signer: Option<Arc<dyn Signer>>,
}

fn s3(settings: AmazonS3Builder, prefix: &str) -> object_store::Result<Arc<PrefixStore<AmazonS3>>> {
    let endpoint =
        settings.get_config_value(&Key::S3Endpoint).or(settings.get_config_value(&Key::Endpoint));
    // An endpoint that says `http` needs no second permission, as with AWS's own tools.
    let is_plain = endpoint.is_some_and(|endpoint| endpoint.starts_with("http://"));
    let store = settings
        .with_allow_http(is_plain)
        .with_config(Key::Client(ClientConfigKey::Timeout), "6h")
        // Files are deleted one at a time, and some stores have no call to delete many.
        .with_disable_bulk_delete(true)
        // Callers wait out longer outages, and say that they do.
        .with_retry(RetryConfig { max_retries: 3, retry_timeout: SILENCE, ..Default::default() })
        .build()?;
    Ok(Arc::new(PrefixStore::new(store, object_store::path::Path::parse(prefix)?)))
}

/// Whether S3 has answered in a way that asking again will not change.
fn is_refusal(cause: &str) -> bool {
    // The library keeps the status to itself, but for these words.
    let has_status = |start: &str| cause.contains(&format!("status code: {start}"));
    // Amazon gives up on an upload that has paused with a 400.
    let is_timeout = has_status("408") || cause.contains("<Code>RequestTimeout</Code>");
    (has_status("4") && !has_status("429") && !is_timeout) || has_status("501")
}

fn failure(location: &Location, name: &str, error: object_store::Error) -> StorageError {
    use object_store::Error::{Generic, NotFound};
    let is_s3 = matches!(location, Location::S3 { .. });
    let cause = error.to_string();
    let kind = match error {
        NotFound { .. } if !cause.contains("NoSuchBucket") => Failure::NotFound,
        Generic { .. } if is_s3 && !is_refusal(&cause) => Failure::Passing,
        _ => Failure::Lasting,
    };
    // S3's whole answer quotes the request, with its session token.
    let code = cause.split_once("<Code>").and_then(|(_, rest)| rest.split_once("</Code>"));
    let cause = code.map_or(cause.clone(), |(code, _)| format!("S3 answered {code}"));
    let fix = if is_s3 { "; check the bucket and the AWS_* variables" } else { "" };
    StorageError { message: format!("{location}/{name}: {cause}{fix}"), kind }
}

impl Storage {
    /// Makes a folder that is missing. A bucket has to exist, and is not yet asked whether it does.
    pub fn open(location: &Location) -> Result<Self, StorageError> {
        Self::open_with(location, AmazonS3Builder::from_env(), SILENCE)
    }

    fn open_with(
        location: &Location,
        settings: AmazonS3Builder,
        silence: Duration,
    ) -> Result<Self, StorageError> {
        let lasting = |cause: &dyn fmt::Display| StorageError {
            message: format!("{location}: {cause}"),
            kind: Failure::Lasting,
        };
        match location {
            Location::Folder(folder) => {
                std::fs::create_dir_all(folder).map_err(|error| lasting(&error))?;
                let store =
                    LocalFileSystem::new_with_prefix(folder).map_err(|error| lasting(&error))?;
                let store = Arc::new(store.with_fsync(true));
                Ok(Self { location: location.clone(), uploads: store.clone(), store, signer: None })
            }
            Location::S3 { bucket, prefix } => {
                let settings = settings.with_bucket_name(bucket);
                let watchful = settings.clone().with_config(
                    Key::Client(ClientConfigKey::ReadTimeout),
                    format!("{}ms", silence.as_millis()),
                );
                let store = s3(watchful, prefix).map_err(|error| lasting(&error))?;
                Ok(Self {
                    location: location.clone(),
                    signer: Some(store.clone()),
                    store,
                    uploads: s3(settings, prefix).map_err(|error| lasting(&error))?,
                })
            }
        }
    }

    pub fn location(&self) -> &Location {
        &self.location
    }

    fn about<T>(&self, name: &str, outcome: object_store::Result<T>) -> Result<T, StorageError> {
        outcome.map_err(|error| failure(&self.location, name, error))
    }

    pub async fn put(&self, name: &str, bytes: Bytes) -> Result<(), StorageError> {
        if let Location::Folder(_) = self.location {
            return self.about(name, self.store.put(&name.into(), bytes.into()).await).map(drop);
        }
        let allowed = SILENCE + Duration::from_secs(bytes.len() as u64 / LEAST_BYTES_PER_SECOND);
        let upload = async {
            let mut upload = std::pin::pin!(self.upload(name, bytes));
            if let Ok(outcome) = timeout(SILENCE, &mut upload).await {
                return outcome;
            }
            tracing::warn!("{}/{name}: the upload is slow or stands still; waiting", self.location);
            upload.await
        };
        match timeout(allowed, upload).await {
            Ok(outcome) => self.about(name, outcome),
            Err(_) => Err(StorageError {
                message: format!(
                    "{}/{name}: the upload did not end in {} s; check the network to S3",
                    self.location,
                    allowed.as_secs()
                ),
                kind: Failure::Passing,
            }),
        }
    }

    async fn upload(&self, name: &str, bytes: Bytes) -> object_store::Result<()> {
        if bytes.len() <= PART_BYTES {
            return self.uploads.put(&name.into(), bytes.into()).await.map(drop);
        }
        let mut writer = BufWriter::with_capacity(self.uploads.clone(), name.into(), PART_BYTES);
        for start in (0..bytes.len()).step_by(PART_BYTES) {
            writer.put(bytes.slice(start..bytes.len().min(start + PART_BYTES))).await?;
        }
        let generic = |error: std::io::Error| object_store::Error::Generic {
            store: "S3",
            source: error.into(),
        };
        writer.shutdown().await.map_err(generic)
    }

    /// Writes `bytes` unless the file exists, and returns what it then holds.
    pub async fn get_or_put(&self, name: &str, bytes: Bytes) -> Result<Bytes, StorageError> {
        let created =
            self.store.put_opts(&name.into(), bytes.clone().into(), PutMode::Create.into()).await;
        match self.get(name).await {
            // Some file systems and stores cannot write on a condition.
            Err(error) if error.kind == Failure::NotFound && created.is_err() => {
                self.put(name, bytes.clone()).await.map(|()| bytes)
            }
            found => found,
        }
    }

    pub async fn get(&self, name: &str) -> Result<Bytes, StorageError> {
        self.about(name, async { self.store.get(&name.into()).await?.bytes().await }.await)
    }

    /// Fails unless the file exists.
    pub async fn check(&self, name: &str) -> Result<(), StorageError> {
        self.about(name, self.store.head(&name.into()).await).map(drop)
    }

    /// A file that is gone already is no failure, though some stores call it one.
    pub async fn delete(&self, name: &str) -> Result<(), StorageError> {
        match self.about(name, self.store.delete(&name.into()).await) {
            Err(error) if error.kind == Failure::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    /// Oldest first.
    pub async fn list(&self) -> Result<Vec<String>, StorageError> {
        let mut objects = self.about("", self.store.list_with_delimiter(None).await)?.objects;
        objects.sort_by_key(|object| object.last_modified);
        Ok(objects.into_iter().map(|object| object.location.into()).collect())
    }
}

#[cfg(test)]
mod tests;
