//! Checkpoints. Each is one safetensors object, named by step and digest, so it is whole or absent.

use std::collections::HashMap;
use std::fmt::Display;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rollcage_model::LoraSettings;
use rollcage_proto::weights::digest;
use rollcage_storage::{Failure, Location, Storage, StorageError};
use rollcage_transport::client::Backoff;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::learner::LearnerState;
use crate::position::Position;

/// How long S3 may be away before a checkpoint fails.
const PATIENCE: Duration = Duration::from_secs(600);
const FORMAT: u32 = 1;
/// Starts the name of a learner's state that checkpoints refer to.
const SNAPSHOT: &str = "snapshot";
const HEADER_KEY: &str = "rollcage";
const TENSORS: [&str; 3] = ["parameters", "moment_1", "moment_2"];

#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
    base: String,
    lora: LoraSettings,
    updates: u64,
    position: Position,
}

fn name_ending(bytes: &[u8]) -> String {
    format!("-{}.safetensors", &digest(bytes)[..16])
}

fn step_of(name: &str) -> Option<u64> {
    name.strip_prefix("step-")?.strip_suffix(".safetensors")?.split('-').next()?.parse().ok()
}

fn header(bytes: &[u8]) -> Result<Header, Box<dyn std::error::Error>> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u32,
    }
    let (_, metadata) = SafeTensors::read_metadata(bytes)?;
    let json = metadata
        .metadata()
        .as_ref()
        .and_then(|all| all.get(HEADER_KEY))
        .ok_or("it has no header")?;
    if serde_json::from_str::<Versioned>(json)?.format > FORMAT {
        return Err("a newer Rollcage wrote it; upgrade this one".into());
    }
    Ok(serde_json::from_str(json)?)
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
    let mut backoff = Backoff::default();
    let mut first_failure = None;
    loop {
        let error = match operation().await {
            Err(error) if error.kind == Failure::Passing => error,
            outcome => return outcome,
        };
        let since = first_failure.get_or_insert_with(|| {
            tracing::warn!("{error}; still trying");
            Instant::now()
        });
        if since.elapsed() > PATIENCE {
            return Err(error);
        }
        backoff.pause().await;
    }
}

/// The updates that have gone into the newest checkpoint in `location`, if there is any checkpoint.
pub async fn saved_updates(location: &Location) -> Result<Option<u64>, Error> {
    // Opening a folder would make it.
    if matches!(location, Location::Folder(folder) if !folder.exists()) {
        return Ok(None);
    }
    // Neither is read.
    let checkpoints = Checkpoints::at(location, "", &LoraSettings::default())?;
    Ok(checkpoints.newest().await?.map(|(_, position)| position.updates))
}

pub(crate) struct Checkpoints {
    storage: Storage,
    base: String,
    lora: LoraSettings,
}

impl Checkpoints {
    /// `base` is the model's fingerprint.
    pub(crate) fn at(location: &Location, base: &str, lora: &LoraSettings) -> Result<Self, Error> {
        Ok(Self { storage: Storage::open(location)?, base: base.into(), lora: lora.clone() })
    }

    pub(crate) fn location(&self) -> &Location {
        self.storage.location()
    }

    /// Returns the checkpoint's name.
    pub(crate) async fn save(
        &self,
        position: &Position,
        state: &LearnerState,
    ) -> Result<String, Error> {
        self.write(&format!("step-{:08}", position.step), position, state).await
    }

    /// Returns a name for [`Self::load`].
    pub(crate) async fn snapshot(&self, state: &LearnerState) -> Result<String, Error> {
        self.write(SNAPSHOT, &Position::default(), state).await
    }

    async fn write(
        &self,
        stem: &str,
        position: &Position,
        state: &LearnerState,
    ) -> Result<String, Error> {
        let header = Header {
            format: FORMAT,
            base: self.base.clone(),
            lora: self.lora.clone(),
            updates: state.updates,
            position: position.clone(),
        };
        let metadata =
            HashMap::from([(HEADER_KEY.to_owned(), serde_json::json!(header).to_string())]);
        let views = [&state.parameters, &state.moments[0], &state.moments[1]].map(|values| {
            TensorView::new(Dtype::F32, vec![values.len()], bytemuck::cast_slice(values))
                .expect("the shape is the length")
        });
        let bytes = safetensors::serialize(TENSORS.into_iter().zip(views), Some(metadata))
            .map_err(|error| self.failure(stem, error))?;
        let name = format!("{stem}{}", name_ending(&bytes));
        let bytes = Bytes::from(bytes);
        patiently(|| self.storage.put(&name, bytes.clone())).await?;
        Ok(name)
    }

    pub(crate) async fn load(&self, name: &str) -> Result<(Position, LearnerState), Error> {
        let bytes = self.read(name).await?;
        let parse = || -> Result<_, Box<dyn std::error::Error>> {
            let header = header(&bytes)?;
            if header.base != self.base || header.lora != self.lora {
                return Err("it was trained with another model or [lora]; restore those, or choose a new --out".into());
            }
            let file = SafeTensors::deserialize(&bytes)?;
            let [parameters, first, second] = TENSORS
                .map(|name| file.tensor(name).map(|t| bytemuck::pod_collect_to_vec(t.data())));
            Ok((
                header.position,
                LearnerState {
                    parameters: parameters?,
                    moments: [first?, second?],
                    updates: header.updates,
                },
            ))
        };
        parse().map_err(|why| self.failure(name, why))
    }

    pub(crate) async fn names(&self) -> Result<Vec<String>, Error> {
        Ok(self.storage.list().await?)
    }

    pub(crate) async fn newest(&self) -> Result<Option<(String, Position)>, Error> {
        let saved =
            self.names().await?.into_iter().filter_map(|name| Some((step_of(&name)?, name)));
        let Some((_, name)) = saved.max_by_key(|(step, _)| *step) else { return Ok(None) };
        let position = self.position_in(&name).await?;
        Ok(Some((name, position)))
    }

    /// Of `names`, deletes the checkpoints before `step`, but for the newest `keep`, and the snapshots
    /// that no checkpoint that stays refers to. Those from `step` on refer only to `wanted`.
    pub(crate) async fn prune(
        &self,
        names: &[String],
        step: u64,
        keep: usize,
        mut wanted: Vec<String>,
    ) -> Result<(), Error> {
        let mut saved =
            Vec::from_iter(names.iter().filter_map(|name| Some((step_of(name)?, name))));
        saved.sort_by_key(|(made_at, _)| *made_at);
        let (older, newest) = saved.split_at(saved.len().saturating_sub(keep));
        for (_, name) in older.iter().filter(|(made_at, _)| *made_at < step) {
            self.storage.delete(name).await?;
        }
        let snapshots = || names.iter().filter(|name| name.starts_with(SNAPSHOT));
        for (_, name) in newest.iter().filter(|(made_at, _)| *made_at < step) {
            if snapshots().any(|name| !wanted.contains(name)) {
                wanted.extend(self.position_in(name).await?.snapshots());
            }
        }
        for name in snapshots().filter(|name| !wanted.contains(name)) {
            self.storage.delete(name).await?;
        }
        Ok(())
    }

    async fn position_in(&self, name: &str) -> Result<Position, Error> {
        Ok(header(&self.read(name).await?).map_err(|why| self.failure(name, why))?.position)
    }

    async fn read(&self, wanted: &str) -> Result<Bytes, Error> {
        let bytes = match patiently(|| self.storage.get(wanted)).await {
            Err(error) if error.kind == Failure::NotFound => {
                return Err(self.absence(wanted, &self.names().await?));
            }
            other => other?,
        };
        if !wanted.ends_with(&name_ending(&bytes)) {
            return Err(self.failure(
                wanted,
                "the file is damaged; delete it and the run's queue, and use --restore",
            ));
        }
        Ok(bytes)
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

    fn failure(&self, name: &str, cause: impl Display) -> Error {
        Error::Checkpoint(format!("{}/{name}: {cause}", self.location()))
    }
}
