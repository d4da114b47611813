//! Published adapters, in an object store. An object is written whole and never changed.

use std::path::Path as FilePath;
use std::sync::Arc;

use bytes::Bytes;
use futures::TryStreamExt;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use rollcage_proto::v1::Version;
use rollcage_proto::weights::is_digest;

use crate::Error;

pub(crate) struct WeightStore(Arc<dyn ObjectStore>);

fn path(version: &Version) -> Result<Path, Error> {
    match is_digest(&version.digest) {
        true => Ok(format!("{:010}-{}.safetensors", version.step, version.digest).into()),
        false => Err(Error::Invalid("`digest` must be 64 hexadecimal digits".into())),
    }
}

fn failure(version: &Version, error: object_store::Error) -> Error {
    match error {
        object_store::Error::NotFound { .. } => Error::NotFound(format!(
            "the rollout server does not hold these weights of step {}",
            version.step
        )),
        error => Error::storage(error),
    }
}

impl WeightStore {
    pub(crate) fn in_folder(folder: &FilePath) -> Result<Self, Error> {
        let store = LocalFileSystem::new_with_prefix(folder).map_err(Error::storage)?;
        Ok(Self(Arc::new(store.with_fsync(true))))
    }

    pub(crate) async fn put(&self, version: &Version, bytes: Bytes) -> Result<(), Error> {
        self.0.put(&path(version)?, bytes.into()).await.map(drop).map_err(Error::storage)
    }

    pub(crate) async fn get(&self, version: &Version) -> Result<Bytes, Error> {
        let path = path(version)?;
        async { self.0.get(&path).await?.bytes().await }
            .await
            .map_err(|error| failure(version, error))
    }

    /// Fails unless the version is stored.
    pub(crate) async fn check(&self, version: &Version) -> Result<(), Error> {
        self.0.head(&path(version)?).await.map(drop).map_err(|error| failure(version, error))
    }

    pub(crate) async fn delete_before(&self, step: u64) -> Result<(), Error> {
        let objects: Vec<_> = self.0.list(None).try_collect().await.map_err(Error::storage)?;
        for object in objects {
            let made_at =
                object.location.as_ref().split('-').next().and_then(|s| s.parse::<u64>().ok());
            if made_at.is_some_and(|made_at| made_at < step) {
                self.0.delete(&object.location).await.map_err(Error::storage)?;
            }
        }
        Ok(())
    }
}
