//! Checkpoints. Each is one safetensors object, named by step and digest, so it is whole or absent.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use futures::TryStreamExt;
use object_store::local::LocalFileSystem;
use object_store::{ObjectStore, ObjectStoreExt};
use rollcage_model::LoraSettings;
use rollcage_proto::weights::digest;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};

use crate::learner::LearnerState;
use crate::{Error, Evaluation};

const FORMAT: u32 = 1;
const HEADER_KEY: &str = "rollcage";
const TENSORS: [&str; 3] = ["parameters", "moment_1", "moment_2"];

/// Where a run stands, apart from its tensors.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Position {
    pub(crate) step: u64,
    /// The digest of the last batch trained.
    pub(crate) history: String,
    /// Each environment's next ticket number.
    pub(crate) next_numbers: BTreeMap<String, u64>,
    pub(crate) first_evaluation: Option<Evaluation>,
    pub(crate) last_evaluation: Option<Evaluation>,
    /// The length of each log, by its path in the run folder.
    pub(crate) log_lengths: BTreeMap<String, u64>,
}

#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
    base: String,
    lora: LoraSettings,
    updates: u64,
    position: Position,
}

fn name(step: u64, bytes: &[u8]) -> String {
    format!("step-{step:08}-{}.safetensors", &digest(bytes)[..16])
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

/// Whether the run in `folder` has a checkpoint that any update has gone into.
pub async fn has_learned(folder: &Path) -> Result<bool, Error> {
    let checkpoints = Checkpoints::open(folder)?;
    let Some(newest) = checkpoints.newest().await? else { return Ok(false) };
    let header = header(&checkpoints.read(&newest).await?)
        .map_err(|why| checkpoints.failure(&newest, why))?;
    Ok(header.updates > 0)
}

pub(crate) struct Checkpoints {
    store: Arc<dyn ObjectStore>,
    location: String,
}

impl Checkpoints {
    pub(crate) fn open(run_folder: &Path) -> Result<Self, Error> {
        let folder = run_folder.join("checkpoints");
        let location = folder.display().to_string();
        let failure = |cause: &dyn Display| Error::Checkpoint(format!("{location}: {cause}"));
        std::fs::create_dir_all(&folder).map_err(|error| failure(&error))?;
        let store = LocalFileSystem::new_with_prefix(&folder).map_err(|error| failure(&error))?;
        Ok(Self { store: Arc::new(store.with_fsync(true)), location })
    }

    /// Returns the checkpoint's name. `base` is the model's fingerprint.
    pub(crate) async fn save(
        &self,
        position: &Position,
        state: &LearnerState,
        base: &str,
        lora: &LoraSettings,
    ) -> Result<String, Error> {
        let header = Header {
            format: FORMAT,
            base: base.into(),
            lora: lora.clone(),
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
            .expect("the tensors are well formed");
        let name = name(position.step, &bytes);
        self.store
            .put(&name.as_str().into(), bytes.into())
            .await
            .map_err(|error| self.failure(&name, error))?;
        Ok(name)
    }

    pub(crate) async fn load(
        &self,
        name: &str,
        base: &str,
        lora: &LoraSettings,
    ) -> Result<(Position, LearnerState), Error> {
        let bytes = self.read(name).await?;
        let parse = || -> Result<_, Box<dyn std::error::Error>> {
            let header = header(&bytes)?;
            if header.base != base || header.lora != *lora {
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

    /// The latest checkpoint past step 0.
    pub(crate) async fn newest(&self) -> Result<Option<String>, Error> {
        Ok(self.list().await?.into_iter().filter(|(step, _)| *step > 0).max().map(|(_, name)| name))
    }

    pub(crate) async fn delete_before(&self, step: u64) -> Result<(), Error> {
        for (_, name) in self.list().await?.into_iter().filter(|(made_at, _)| *made_at < step) {
            self.store
                .delete(&name.as_str().into())
                .await
                .map_err(|error| self.failure(&name, error))?;
        }
        Ok(())
    }

    async fn list(&self) -> Result<Vec<(u64, String)>, Error> {
        let objects: Vec<_> =
            self.store.list(None).try_collect().await.map_err(|error| self.failure("", error))?;
        let names = objects.into_iter().map(|object| object.location.to_string());
        Ok(names.filter_map(|name| Some((step_of(&name)?, name))).collect())
    }

    async fn read(&self, wanted: &str) -> Result<bytes::Bytes, Error> {
        let bytes = match async { self.store.get(&wanted.into()).await?.bytes().await }.await {
            Err(object_store::Error::NotFound { .. }) => {
                return Err(self.failure(wanted, "the queue's committed checkpoint is not here; give the --out that the run began with"));
            }
            other => other.map_err(|error| self.failure(wanted, error))?,
        };
        if step_of(wanted).is_none_or(|step| name(step, &bytes) != wanted) {
            return Err(self.failure(
                wanted,
                "the file is damaged; delete it and the run's queue, and use --restore",
            ));
        }
        Ok(bytes)
    }

    fn failure(&self, name: &str, cause: impl Display) -> Error {
        Error::Checkpoint(format!("{}/{name}: {cause}", self.location))
    }
}
