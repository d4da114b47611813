//! Checkpoints: the learner's table with its optimizer's state, and the run's position.

mod shelf;

use bytes::Bytes;
use rollcage_model::manifest::{Column, Files, Manifest, Tensors};
use rollcage_model::{Adapter, AdapterShape, Fingerprint, LoraSettings, Table};
use rollcage_proto::weights::digest;
use rollcage_storage::Location;
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

use self::shelf::{Shelf, manifest_of, step_of};
use crate::Error;
use crate::learner::LearnerState;
use crate::position::Position;

/// Starts the name of a learner's state that checkpoints refer to.
const SNAPSHOT: &str = "snapshot";
/// What comes before the table's own names.
const COLUMNS: [&str; 3] = ["parameters/", "moment_1/", "moment_2/"];

#[derive(Serialize, Deserialize)]
struct Header {
    /// The model's fingerprint.
    base: String,
    lora: LoraSettings,
    updates: u64,
    position: Position,
}

impl Shelf {
    async fn position_in(&self, name: &str) -> Result<Position, Error> {
        let manifest = Manifest::<Header>::read(&self.read_manifest(name).await?);
        Ok(manifest.map_err(|why| self.failure(name, why))?.header.position)
    }

    async fn newest(&self) -> Result<Option<(String, Position)>, Error> {
        let names = self.storage.list().await?;
        let saved = names.into_iter().filter_map(|name| Some((step_of(&name)?, name)));
        let Some((_, name)) = saved.max_by_key(|(step, _)| *step) else { return Ok(None) };
        let position = self.position_in(&name).await?;
        Ok(Some((name, position)))
    }
}

/// The updates that have gone into the newest checkpoint in `location`, if there is any checkpoint.
pub async fn saved_updates(location: &Location) -> Result<Option<u64>, Error> {
    // Opening a folder would make it.
    if matches!(location, Location::Folder(folder) if !folder.exists()) {
        return Ok(None);
    }
    Ok(Shelf::at(location)?.newest().await?.map(|(_, position)| position.updates))
}

/// What a run trains, and on which model.
pub(crate) struct Trainee {
    pub(crate) base: Fingerprint,
    pub(crate) shape: AdapterShape,
    /// The learner's.
    pub(crate) table: Table,
}

impl Trainee {
    pub(crate) fn adapter(&self, mut parameters: Vec<f32>) -> Adapter {
        parameters.truncate(self.shape.parameters());
        Adapter { shape: self.shape.clone(), values: parameters }
    }
}

pub(crate) struct Checkpoints<'a> {
    shelf: Shelf,
    trainee: &'a Trainee,
}

impl<'a> Checkpoints<'a> {
    pub(crate) fn at(location: &Location, trainee: &'a Trainee) -> Result<Self, Error> {
        Ok(Self { shelf: Shelf::at(location)?, trainee })
    }

    pub(crate) fn location(&self) -> &Location {
        self.shelf.storage.location()
    }

    /// Returns the checkpoint's name.
    pub(crate) async fn save(
        &self,
        position: &Position,
        state: &LearnerState,
    ) -> Result<String, Error> {
        self.shelf.write(&format!("step-{:08}", position.step), self.files(position, state)).await
    }

    /// Returns a name for [`Self::load`].
    pub(crate) async fn snapshot(&self, state: &LearnerState) -> Result<String, Error> {
        self.shelf.write(SNAPSHOT, self.files(&Position::default(), state)).await
    }

    fn files(&self, position: &Position, state: &LearnerState) -> Files {
        let header = Header {
            base: self.trainee.base.to_string(),
            lora: self.trainee.shape.settings().clone(),
            updates: state.updates,
            position: position.clone(),
        };
        let vectors = [&state.parameters, &state.moments[0], &state.moments[1]];
        let columns =
            COLUMNS.into_iter().zip(vectors).map(|(prefix, values)| Column { prefix, values });
        Files::new(header, &self.trainee.table, &Vec::from_iter(columns))
    }

    pub(crate) async fn load(&self, name: &str) -> Result<(Position, LearnerState), Error> {
        let failure = |why: &str| self.shelf.failure(name, why);
        let bytes = self.shelf.read_manifest(name).await?;
        let Manifest { format, header, parts } =
            Manifest::<Header>::read(&bytes).map_err(|why| failure(&why))?;
        let Trainee { base, shape, table } = self.trainee;
        if header.base != block_in_place(|| base.in_format(format))?
            || header.lora != *shape.settings()
        {
            return Err(failure(
                "it was trained with another model or [lora]; restore those, or choose a new --out",
            ));
        }
        let vectors = match format {
            1 => vectors_in_format_1(bytes, table),
            _ => vectors(&self.shelf.read_parts(name, &parts).await?, COLUMNS, table),
        };
        let [parameters, first, second] = vectors.map_err(|why| {
            failure(&format!(
                "the run had other phases or another objective ({why}); restore those, or choose a new --out"
            ))
        })?;

        let mut position = header.position;
        if format == 1 {
            // The position knows weights by the digest that they are published under.
            let adapter = self.trainee.adapter(parameters.clone());
            let old = digest(&adapter.publish_in_format_1(base)?);
            position.rename_weights(&old, &digest(&adapter.publish(base).manifest));
        }
        Ok((
            position,
            LearnerState { parameters, moments: [first, second], updates: header.updates },
        ))
    }

    pub(crate) async fn names(&self) -> Result<Vec<String>, Error> {
        Ok(self.shelf.storage.list().await?)
    }

    pub(crate) async fn newest(&self) -> Result<Option<(String, Position)>, Error> {
        self.shelf.newest().await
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
        let is_unwanted_snapshot = |name: &str, wanted: &[String]| {
            name.starts_with(SNAPSHOT) && !wanted.contains(&manifest_of(name))
        };
        for &(made_at, name) in &saved[saved.len().saturating_sub(keep)..] {
            wanted.push(name.clone());
            if made_at < step && names.iter().any(|name| is_unwanted_snapshot(name, &wanted)) {
                wanted.extend(self.shelf.position_in(name).await?.snapshots());
            }
        }
        let is_old = |name: &str| {
            let manifest = manifest_of(name);
            step_of(&manifest).is_some_and(|made_at| made_at < step) && !wanted.contains(&manifest)
        };
        let unwanted =
            names.iter().filter(|name| is_old(name) || is_unwanted_snapshot(name, &wanted));
        // Manifests first, so that none is ever without its parts.
        let (manifests, parts): (Vec<_>, Vec<_>) =
            unwanted.partition(|name| manifest_of(name) == **name);
        for name in manifests.into_iter().chain(parts) {
            self.shelf.storage.delete(name).await?;
        }
        Ok(())
    }
}

fn vectors(files: &[Bytes], prefixes: [&str; 3], table: &Table) -> Result<[Vec<f32>; 3], String> {
    let mut tensors = Tensors::read(files)?;
    let [parameters, first, second] = prefixes.map(|prefix| tensors.take_column(prefix, table));
    let vectors = [parameters?, first?, second?];
    tensors.finish().map(|()| vectors)
}

/// Format 1 had one file, with each vector whole.
fn vectors_in_format_1(file: Bytes, table: &Table) -> Result<[Vec<f32>; 3], String> {
    let mut whole = Table::default();
    whole.push(String::new(), vec![table.values()]);
    vectors(&[file], ["parameters", "moment_1", "moment_2"], &whole)
}
