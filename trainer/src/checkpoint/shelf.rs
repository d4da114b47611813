//! The files of a run's checkpoints. Each is a manifest, named by step and digest, with parts whose
//! names begin as its own does. The manifest is written last, so a checkpoint is whole or absent.

use std::fmt::Display;
use std::ops::Range;
use std::time::{Duration, Instant};

use backon::Retryable;
use bytes::Bytes;
use rollcage_model::saved::{EXTENSION, PART, part_name};
use rollcage_proto::weights::digest;
use rollcage_storage::{Failure, Location, Storage, StorageError};
use rollcage_transport::client::pauses;

use crate::Error;

/// How long S3 may be away before a checkpoint fails.
const PATIENCE: Duration = Duration::from_secs(600);
const DAMAGED: &str = "the file is damaged; delete it and the run's queue, and use --restore";

pub(super) fn name_ending(manifest: &[u8]) -> String {
    format!("-{}{EXTENSION}", &digest(manifest)[..16])
}

/// The manifest that the file belongs to, which may be the file itself.
pub(super) fn manifest_of(name: &str) -> String {
    name.split_once(PART).map_or(name.into(), |(stem, _)| format!("{stem}{EXTENSION}"))
}

/// `None` for any file but the manifest of a step's checkpoint.
pub(super) fn step_of(name: &str) -> Option<u64> {
    let stem = name.strip_prefix("step-")?.strip_suffix(EXTENSION)?;
    stem.split('-').next().filter(|_| !stem.contains(PART))?.parse().ok()
}

impl From<StorageError> for Error {
    fn from(error: StorageError) -> Self {
        Self::Checkpoint(error.to_string())
    }
}

async fn patiently<T, F>(operation: impl Fn() -> F) -> Result<T, StorageError>
where
    F: Future<Output = Result<T, StorageError>>,
{
    let mut first_failure = None;
    let may_pass = |error: &StorageError| {
        if error.kind != Failure::Passing {
            return false;
        }
        let since = first_failure.get_or_insert_with(|| {
            tracing::warn!("{error}; still trying");
            Instant::now()
        });
        since.elapsed() <= PATIENCE
    };
    operation.retry(pauses()).when(may_pass).await
}

pub(super) struct Shelf {
    pub(super) storage: Storage,
}

impl Shelf {
    pub(super) fn at(location: &Location) -> Result<Self, Error> {
        Ok(Self { storage: Storage::open(location)? })
    }

    pub(super) async fn put(&self, name: &str, bytes: Bytes) -> Result<(), Error> {
        Ok(patiently(|| self.storage.put(name, bytes.clone())).await?)
    }

    pub(super) async fn read_manifest(&self, wanted: &str) -> Result<Bytes, Error> {
        let bytes = match patiently(|| self.storage.get(wanted)).await {
            Err(error) if error.kind == Failure::NotFound => {
                return Err(self.absence(wanted, &self.storage.list().await?));
            }
            other => other?,
        };
        if !wanted.ends_with(&name_ending(&bytes)) {
            return Err(self.failure(wanted, DAMAGED));
        }
        Ok(bytes)
    }

    /// `expected` is the digest that the manifest lists.
    pub(super) async fn read_part(
        &self,
        manifest: &str,
        index: usize,
        expected: &str,
    ) -> Result<Bytes, Error> {
        let name = part_name(manifest, index);
        match patiently(|| self.storage.get(&name)).await {
            Ok(bytes) if digest(&bytes) == expected => Ok(bytes),
            Ok(_) => Err(self.lost_part(manifest, &name, "is damaged")),
            Err(error) if error.kind == Failure::NotFound => {
                Err(self.lost_part(manifest, &name, "is missing"))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// The name of the first of these parts that is not there.
    pub(super) async fn first_missing(
        &self,
        manifest: &str,
        parts: Range<usize>,
    ) -> Result<Option<String>, Error> {
        for name in parts.map(|index| part_name(manifest, index)) {
            match patiently(|| self.storage.check(&name)).await {
                Err(error) if error.kind == Failure::NotFound => return Ok(Some(name)),
                other => other?,
            }
        }
        Ok(None)
    }

    pub(super) fn lost_part(&self, manifest: &str, part: &str, problem: &str) -> Error {
        let fix =
            format!("put it back, or delete {manifest} and the run's queue, and use --restore");
        self.failure(part, format!("this part of a checkpoint {problem}; {fix}"))
    }

    /// The queue wants a file that is not among `names`. Those tell which of the two is out of place.
    fn absence(&self, wanted: &str, names: &[String]) -> Error {
        const EMPTY_QUEUE: &str = "start the rollout server on another --namespace or, without \
            Redis, an empty --data (under `rollcage run`, remove the run's `queue` folder)";
        const ELSEWHERE: &str =
            "give the --out that the run began with, or give its checkpoints as --checkpoints";
        let cause = match names.iter().filter_map(|name| step_of(name)).max() {
            None => format!(
                "the queue holds an earlier run, whose committed checkpoint is not here. To resume \
                 that run, {ELSEWHERE}. To begin a new one, {EMPTY_QUEUE}"
            ),
            Some(newest) => format!(
                "the queue's committed checkpoint is not here, and the newest here is of step \
                 {newest}, as when the queue or this folder is restored from an old copy. To go on \
                 from step {newest}, {EMPTY_QUEUE}, and pass --restore. If the queue holds another \
                 run, {ELSEWHERE}"
            ),
        };
        self.failure(wanted, cause)
    }

    pub(super) fn failure(&self, name: &str, cause: impl Display) -> Error {
        Error::Checkpoint(format!("{}/{name}: {cause}", self.storage.location()))
    }
}
