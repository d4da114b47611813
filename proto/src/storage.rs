//! Where large files are kept: in a folder, or in S3 as the standard `AWS_*` variables say.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::buffered::BufWriter;
use object_store::local::LocalFileSystem;
use object_store::prefix::PrefixStore;
use object_store::{ClientConfigKey, ObjectStore, ObjectStoreExt, PutMode, RetryConfig};
use tokio::io::AsyncWriteExt;

/// S3 takes larger files in parts of this size.
const PART_BYTES: usize = 16 << 20;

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
}

fn s3(bucket: &str) -> object_store::Result<impl ObjectStore + use<>> {
    let builder = AmazonS3Builder::from_env().with_bucket_name(bucket);
    let endpoint =
        builder.get_config_value(&Key::S3Endpoint).or(builder.get_config_value(&Key::Endpoint));
    // An endpoint that says `http` needs no second permission, as with AWS's own tools.
    let is_plain = endpoint.is_some_and(|endpoint| endpoint.starts_with("http://"));
    let client = |key| Key::Client(key);
    builder
        .with_config(client(ClientConfigKey::AllowHttp), is_plain.to_string())
        // A large download may take long, but not stand still.
        .with_config(client(ClientConfigKey::Timeout), "1h")
        .with_config(client(ClientConfigKey::ReadTimeout), "60s")
        // Callers wait out longer outages, and say that they do.
        .with_retry(RetryConfig {
            max_retries: 3,
            retry_timeout: Duration::from_secs(60),
            ..Default::default()
        })
        .build()
}

fn failure(location: &Location, name: &str, error: object_store::Error) -> StorageError {
    use object_store::Error::{Generic, NotFound};
    let (is_s3, cause) = (matches!(location, Location::S3 { .. }), error.to_string());
    // The library keeps the status of a refusal to itself, but for these words.
    let is_refusal = cause.contains("status code: 4") && !cause.contains("status code: 429");
    let kind = match error {
        NotFound { .. } if !cause.contains("NoSuchBucket") => Failure::NotFound,
        Generic { .. } if is_s3 && !is_refusal => Failure::Passing,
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
        let lasting = |cause: &dyn fmt::Display| StorageError {
            message: format!("{location}: {cause}"),
            kind: Failure::Lasting,
        };
        let store: Arc<dyn ObjectStore> = match location {
            Location::Folder(folder) => {
                std::fs::create_dir_all(folder).map_err(|error| lasting(&error))?;
                let store =
                    LocalFileSystem::new_with_prefix(folder).map_err(|error| lasting(&error))?;
                Arc::new(store.with_fsync(true))
            }
            Location::S3 { bucket, prefix } => {
                let prefix =
                    object_store::path::Path::parse(prefix).map_err(|error| lasting(&error))?;
                Arc::new(PrefixStore::new(s3(bucket).map_err(|error| lasting(&error))?, prefix))
            }
        };
        Ok(Self { location: location.clone(), store })
    }

    pub fn location(&self) -> &Location {
        &self.location
    }

    fn about<T>(&self, name: &str, outcome: object_store::Result<T>) -> Result<T, StorageError> {
        outcome.map_err(|error| failure(&self.location, name, error))
    }

    pub async fn put(&self, name: &str, bytes: Bytes) -> Result<(), StorageError> {
        if bytes.len() <= PART_BYTES || matches!(self.location, Location::Folder(_)) {
            return self.about(name, self.store.put(&name.into(), bytes.into()).await).map(drop);
        }
        let mut writer = BufWriter::with_capacity(self.store.clone(), name.into(), PART_BYTES);
        let writing = async {
            for start in (0..bytes.len()).step_by(PART_BYTES) {
                writer.put(bytes.slice(start..bytes.len().min(start + PART_BYTES))).await?;
            }
            let generic = |error: std::io::Error| object_store::Error::Generic {
                store: "S3",
                source: error.into(),
            };
            writer.shutdown().await.map_err(generic)
        };
        self.about(name, writing.await)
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

    pub async fn delete(&self, name: &str) -> Result<(), StorageError> {
        self.about(name, self.store.delete(&name.into()).await)
    }

    /// Oldest first.
    pub async fn list(&self) -> Result<Vec<String>, StorageError> {
        let mut objects = self.about("", self.store.list_with_delimiter(None).await)?.objects;
        objects.sort_by_key(|object| object.last_modified);
        Ok(objects.into_iter().map(|object| object.location.into()).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_is_a_folder_or_a_bucket_with_no_keys_in_it() {
        let joined = |text: &str| text.parse::<Location>().map(|place| place.join("x").to_string());
        assert_eq!(joined("s3://bucket").unwrap(), "s3://bucket/x");
        assert_eq!(joined("s3://bucket/a/b/").unwrap(), "s3://bucket/a/b/x");
        assert_eq!(joined("runs/a").unwrap(), "runs/a/x");
        for wrong in ["", "s3://", "gs://bucket", "s3://key:secret@bucket", "s3://bucket/../a"] {
            assert!(joined(wrong).is_err(), "{wrong}");
        }
    }
}
