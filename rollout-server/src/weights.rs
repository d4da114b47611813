//! Published weights, in a folder or in S3. A file is written whole and never changed.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use rollcage_proto::v1::{Version, WeightsFile};
use rollcage_proto::weights::{digest, is_digest};
use rollcage_storage::{Failure, Storage, StorageError};
use tokio::sync::OnceCell;

use crate::Error;

/// Versions kept in memory, besides the files that are being sent.
const CACHED_VERSIONS: usize = 2;
/// Of each version of a whole model, which may be larger than the server's memory.
const CACHED_PARTS: usize = 4;

/// The files of one version that have been asked for.
struct Cached {
    /// Its step, and its manifest's digest.
    version: (u64, String),
    /// Each with its name, the newest first. All workers that ask for one share a read and a copy.
    files: VecDeque<(String, Arc<OnceCell<Bytes>>)>,
}

pub(crate) struct WeightStore {
    storage: Storage,
    /// The newest first.
    recent: Mutex<VecDeque<Cached>>,
}

fn name_of(file: &WeightsFile) -> Result<String, Error> {
    if !is_digest(file.manifest_digest()) || !is_digest(file.digest()) {
        return Err(Error::Invalid("`digest` must be 64 hexadecimal digits".into()));
    }
    let stem = format!("{:010}-{}", file.step(), file.manifest_digest());
    Ok(match &file.part_digest[..] {
        "" => format!("{stem}.safetensors"),
        part => format!("{stem}.part-{part}.safetensors"),
    })
}

fn is_before(name: &str, step: u64) -> bool {
    name.split('-').next().and_then(|text| text.parse().ok()).is_some_and(|made: u64| made < step)
}

fn failure(step: u64, error: StorageError) -> Error {
    match error.kind {
        Failure::NotFound => Error::NotFound(format!(
            "the rollout server does not hold these weights of step {step}"
        )),
        _ => Error::storage(error),
    }
}

impl WeightStore {
    pub(crate) fn new(storage: Storage) -> Self {
        Self { storage, recent: Mutex::default() }
    }

    fn cached(&self, file: &WeightsFile, name: &str) -> Arc<OnceCell<Bytes>> {
        let mut recent = self.recent.lock().unwrap_or_else(PoisonError::into_inner);
        let version = (file.step(), file.manifest_digest().to_owned());
        let known = recent.iter().position(|cached| cached.version == version);
        if known.is_none() {
            recent.truncate(CACHED_VERSIONS - 1);
            recent.push_front(Cached { version, files: VecDeque::new() });
        }
        let files = &mut recent[known.unwrap_or(0)].files;
        if let Some((_, cell)) = files.iter().find(|(own, _)| own == name) {
            return cell.clone();
        }
        if file.version.as_ref().is_some_and(Version::is_whole) {
            files.truncate(CACHED_PARTS - 1);
        }
        files.push_front((name.into(), Arc::default()));
        files[0].1.clone()
    }

    pub(crate) async fn put(&self, file: &WeightsFile, bytes: Bytes) -> Result<(), Error> {
        let name = name_of(file)?;
        self.storage.put(&name, bytes.clone()).await.map_err(Error::storage)?;
        // If it is set, then to the same bytes.
        self.cached(file, &name).set(bytes).ok();
        Ok(())
    }

    pub(crate) async fn get(&self, file: &WeightsFile) -> Result<Bytes, Error> {
        let name = name_of(file)?;
        let cell = self.cached(file, &name);
        // A damaged file is sent for the worker to refuse, but not kept: it may be mended.
        let read = || async {
            match self.storage.get(&name).await {
                Ok(bytes) if digest(&bytes) == file.digest() => Ok(bytes),
                unfit => Err(unfit.map_err(|error| failure(file.step(), error))),
            }
        };
        cell.get_or_try_init(read).await.cloned().or_else(|unfit| unfit)
    }

    /// `None` unless the weights are in an object store.
    pub(crate) async fn link(&self, file: &WeightsFile) -> Result<Option<String>, Error> {
        self.storage.link(&name_of(file)?).await.map_err(Error::storage)
    }

    /// Fails unless the version is stored.
    pub(crate) async fn check(&self, version: &Version) -> Result<(), Error> {
        let name = name_of(&version.manifest())?;
        self.storage.check(&name).await.map_err(|error| failure(version.step, error))
    }

    pub(crate) async fn delete_before(&self, step: u64) {
        let deleting = async {
            for name in self.storage.list().await?.iter().filter(|name| is_before(name, step)) {
                self.storage.delete(name).await?;
            }
            Ok::<_, StorageError>(())
        };
        if let Err(error) = deleting.await {
            tracing::warn!("old weights stay until the next checkpoint: {error}");
        }
    }
}
