//! Checkpoints: the learner's table with its optimizer's state, and the run's position.
//!
//! The lead writes a checkpoint's manifest, and each rank the `parts` that have its own shards.

mod parts;
mod shelf;

use std::ops::Range;

use bytes::Bytes;
use rollcage_model::manifest::Manifest;
use rollcage_model::saved::{COLUMNS, Contents};
use rollcage_model::{Adapter, LoraSettings};
use rollcage_proto::weights::digest;
use rollcage_storage::Location;
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

pub(crate) use self::parts::Part;
use self::shelf::{Shelf, manifest_of, name_ending, step_of};
use crate::Error;
use crate::position::Position;
use crate::trainee::Trainee;

/// Starts the name of a learner's state that checkpoints refer to.
const SNAPSHOT: &str = "snapshot";

/// How much of a learner's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Extent {
    Parameters,
    WithOptimizer,
}

impl Extent {
    fn columns(self) -> Range<usize> {
        match self {
            Self::Parameters => 0..1,
            Self::WithOptimizer => 0..COLUMNS.len(),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Header {
    /// The model's fingerprint.
    base: String,
    /// `None` if every weight is trained.
    lora: Option<LoraSettings>,
    pub(crate) updates: u64,
    position: Position,
    /// If it is empty, any part may have any values.
    #[serde(default)]
    contents: Contents,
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

    /// A checkpoint's name and manifest. With no `position`, it is a snapshot.
    pub(crate) fn manifest(
        &self,
        position: Option<&Position>,
        updates: u64,
        parts: Vec<Part>,
    ) -> (String, Bytes) {
        let (digests, contents) = parts.into_iter().map(|part| (part.digest, part.places)).unzip();
        let header = Header {
            base: self.trainee.base.to_string(),
            lora: self.lora().cloned(),
            updates,
            position: position.cloned().unwrap_or_default(),
            contents,
        };
        let manifest = Manifest::write(header, digests);
        let stem =
            position.map_or(SNAPSHOT.into(), |position| format!("step-{:08}", position.step));
        (format!("{stem}{}", name_ending(&manifest)), manifest)
    }

    /// Makes a checkpoint exist, once the ranks have written these of its `parts`.
    pub(crate) async fn complete(
        &self,
        name: &str,
        manifest: Bytes,
        of_others: Range<usize>,
    ) -> Result<(), Error> {
        if let Some(part) = self.shelf.first_missing(name, of_others).await? {
            let problem = "another rank wrote this, and rank 0 cannot see it; with train.sharding, give \
                           --checkpoints a folder or a bucket that all ranks share";
            return Err(self.shelf.failure(&part, problem));
        }
        self.shelf.put(name, manifest).await
    }

    fn lora(&self) -> Option<&LoraSettings> {
        self.trainee.shape.as_ref().map(|shape| shape.settings())
    }

    /// A manifest and its bytes, if it is of this run's model.
    pub(crate) async fn open(&self, name: &str) -> Result<(Manifest<Header>, Bytes), Error> {
        let bytes = self.shelf.read_manifest(name).await?;
        let manifest =
            Manifest::<Header>::read(&bytes).map_err(|why| self.shelf.failure(name, why))?;
        let base = block_in_place(|| self.trainee.base.in_format(manifest.format))?;
        if manifest.header.base != base || manifest.header.lora.as_ref() != self.lora() {
            return Err(self.shelf.failure(
                name,
                "it was trained with another model or [lora] or train.tuning; restore those, or choose a new --out",
            ));
        }
        Ok((manifest, bytes))
    }

    /// Fails if a run could not go on from this checkpoint. Of a whole model's it reads no part.
    pub(crate) async fn check(&self, name: &str) -> Result<(), Error> {
        if self.trainee.shape.is_some() {
            let all = 0..self.trainee.table.values();
            return self.read(name, Extent::WithOptimizer, &[all], &mut |_, _, _| {}).await;
        }
        let (manifest, _) = self.open(name).await?;
        match self.shelf.first_missing(name, 0..manifest.parts.len()).await? {
            Some(part) => Err(self.shelf.lost_part(name, &part, "is missing")),
            None => Ok(()),
        }
    }

    /// `None` if every weight is trained.
    pub(crate) async fn adapter(&self, name: &str) -> Result<Option<Adapter>, Error> {
        if self.trainee.shape.is_none() {
            return Ok(None);
        }
        let mut parameters = Vec::new();
        self.read(name, Extent::Parameters, &self.trainee.blocks, &mut |_, _, values| {
            parameters = values
        })
        .await?;
        Ok(self.trainee.adapter(parameters))
    }

    pub(crate) async fn position(&self, name: &str) -> Result<Position, Error> {
        let (Manifest { format, header, .. }, _) = self.open(name).await?;
        let mut position = header.position;
        if format == 1
            && let Some(adapter) = self.adapter(name).await?
        {
            // The position knows weights by the digest that they are published under.
            let base = &self.trainee.base;
            let old = digest(&adapter.publish_in_format_1(base)?);
            position.rename_weights(&old, &digest(&adapter.publish(base).manifest));
        }
        Ok(position)
    }

    pub(crate) async fn names(&self) -> Result<Vec<String>, Error> {
        Ok(self.shelf.storage.list().await?)
    }

    pub(crate) async fn manifests(&self) -> Result<Vec<String>, Error> {
        Ok(self.names().await?.into_iter().filter(|name| manifest_of(name) == *name).collect())
    }

    pub(crate) async fn newest(&self) -> Result<Option<(String, Position)>, Error> {
        self.shelf.newest().await
    }

    /// Of `names`, deletes the checkpoints before `step`, but for the newest `keep` and those of
    /// `kept_steps`, and the snapshots that no checkpoint that stays refers to. Those from `step` on refer only to `wanted`.
    pub(crate) async fn prune(
        &self,
        names: &[String],
        step: u64,
        (keep, kept_steps): (usize, &[u64]),
        mut wanted: Vec<String>,
    ) -> Result<(), Error> {
        let mut saved =
            Vec::from_iter(names.iter().filter_map(|name| Some((step_of(name)?, name))));
        saved.sort_by_key(|(made_at, name)| (*made_at, wanted.contains(name)));
        let is_unwanted_snapshot = |name: &str, wanted: &[String]| {
            name.starts_with(SNAPSHOT) && !wanted.contains(&manifest_of(name))
        };
        let (older, newest) = saved.split_at(saved.len().saturating_sub(keep));
        let older = older.iter().filter(|(made_at, _)| kept_steps.contains(made_at));
        for &(made_at, name) in older.chain(newest) {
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
