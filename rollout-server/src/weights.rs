//! Published adapters, in a folder or in S3. A file is written whole and never changed.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use rollcage_proto::v1::Version;
use rollcage_proto::weights::{digest, is_digest};
use rollcage_storage::{Failure, Storage, StorageError};
use tokio::sync::OnceCell;

use crate::Error;

/// Versions kept in memory, besides those that are being sent.
const CACHED_VERSIONS: usize = 2;

pub(crate) struct WeightStore {
    storage: Storage,
    /// By name, the newest first. All workers that ask for a version share one read and one copy.
    recent: Mutex<VecDeque<(String, Arc<OnceCell<Bytes>>)>>,
}

fn name_of(version: &Version) -> Result<String, Error> {
    match is_digest(&version.digest) {
        true => Ok(format!("{:010}-{}.safetensors", version.step, version.digest)),
        false => Err(Error::Invalid("`digest` must be 64 hexadecimal digits".into())),
    }
}

fn is_before(name: &str, step: u64) -> bool {
    name.split('-').next().and_then(|text| text.parse().ok()).is_some_and(|made: u64| made < step)
}

fn failure(version: &Version, error: StorageError) -> Error {
    match error.kind {
        Failure::NotFound => Error::NotFound(format!(
            "the rollout server does not hold these weights of step {}",
            version.step
        )),
        _ => Error::storage(error),
    }
}

impl WeightStore {
    pub(crate) fn new(storage: Storage) -> Self {
        Self { storage, recent: Mutex::default() }
    }

    fn cached(&self, name: &str) -> Arc<OnceCell<Bytes>> {
        let mut recent = self.recent.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, known)) = recent.iter().find(|(known, _)| known == name) {
            return known.clone();
        }
        recent.truncate(CACHED_VERSIONS - 1);
        recent.push_front((name.into(), Arc::default()));
        recent[0].1.clone()
    }

    pub(crate) async fn put(&self, version: &Version, bytes: Bytes) -> Result<(), Error> {
        let name = name_of(version)?;
        self.storage.put(&name, bytes.clone()).await.map_err(Error::storage)?;
        // If it is set, then to the same bytes.
        self.cached(&name).set(bytes).ok();
        Ok(())
    }

    pub(crate) async fn get(&self, version: &Version) -> Result<Bytes, Error> {
        let name = name_of(version)?;
        let cell = self.cached(&name);
        // A damaged file is sent for the worker to refuse, but not kept: it may be mended.
        let read = || async {
            match self.storage.get(&name).await {
                Ok(bytes) if digest(&bytes) == version.digest => Ok(bytes),
                unfit => Err(unfit.map_err(|error| failure(version, error))),
            }
        };
        cell.get_or_try_init(read).await.cloned().or_else(|unfit| unfit)
    }

    /// Fails unless the version is stored.
    pub(crate) async fn check(&self, version: &Version) -> Result<(), Error> {
        self.storage.check(&name_of(version)?).await.map_err(|error| failure(version, error))
    }

    pub(crate) async fn delete_before(&self, step: u64) -> Result<(), StorageError> {
        for name in self.storage.list().await?.iter().filter(|name| is_before(name, step)) {
            self.storage.delete(name).await?;
        }
        Ok(())
    }
}
