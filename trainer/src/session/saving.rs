//! What a session leaves for its user, for the workers and for the next session.

use std::fs;
use std::path::Path;

use rollcage_model::{Adapter, Pointer};
use rollcage_proto::judge;
use rollcage_proto::v1::{Checkpoint, Stage};
use rollcage_run_folder::{ADAPTER, WEIGHTS};
use rollcage_storage::replace_file;
use rollcage_telemetry::Metrics;
use tokio::task::block_in_place;

use super::Session;
use crate::Error;
use crate::checkpoint::Extent;
use crate::position::Position;

/// The checkpoint that the rollout server has on record.
pub(super) struct Committed {
    checkpoint: Checkpoint,
    /// The snapshots that it refers to.
    snapshots: Vec<String>,
}

impl Committed {
    pub(super) fn new(checkpoint: Checkpoint, position: &Position) -> Self {
        Self { checkpoint, snapshots: position.snapshots() }
    }
}

/// Moves `folder` aside if it holds trained weights other than `adapter`, which is about to go there.
pub(super) fn spare(folder: &Path, adapter: &Adapter) -> Result<(), Error> {
    if Adapter::learned_in(folder).is_none_or(|there| Some(there) == adapter.learned()) {
        return Ok(());
    }
    let mut names = (1..).map(|number| folder.with_added_extension(format!("earlier-{number}")));
    let (aside, shown) = (names.find(|name| !name.exists()).unwrap_or_default(), folder.display());
    fs::rename(folder, &aside)
        .map_err(|error| Error::Checkpoint(format!("cannot move {shown}: {error}")))?;
    tracing::warn!(
        "{shown} held other weights than this run's, which are now in {}",
        aside.display()
    );
    Ok(())
}

impl Session<'_, '_> {
    /// Puts the current weights in `folder`: an adapter, or else a pointer to `checkpoint`, which has
    /// them. A judge's weights go with the way to ask it.
    pub(super) fn save_weights(&self, folder: &Path, checkpoint: &str) -> Result<(), Error> {
        let config = self.config;
        if let Some(card) = self.roster.judge(config) {
            replace_file(&folder.join(judge::FILE), card.to_json())?;
        }
        Ok(block_in_place(|| match self.rank.adapter() {
            Some(adapter) => adapter.save(folder, &config.base),
            None => {
                Pointer::save(folder, &config.folder, &config.base, &config.checkpoints, checkpoint)
            }
        })?)
    }

    /// `adapter/` may be ahead of the checkpoint that this session starts from, or be another run's.
    pub(super) async fn spare_other_adapter(&self) -> Result<(), Error> {
        let gate = &self.position().gate;
        let own = match gate.decisions {
            0 => self.rank.adapter(),
            _ => self.checkpoints.adapter(&gate.kept.snapshot).await?,
        };
        let Some(own) = own else { return Ok(()) };
        block_in_place(|| spare(&self.config.folder.join(ADAPTER), &own))
    }

    /// Says what that took.
    pub(super) async fn store_weights(&mut self) -> Result<Metrics, Error> {
        let step = self.schedule.position.step;
        let (version, metrics) = self.rank.store(&self.queue.token, step, &mut self.chain).await?;
        self.weights = version;
        Ok(metrics)
    }

    fn checkpoints_to_keep(&self) -> usize {
        let phases = self.config.course.phases.iter();
        phases.map(|phase| phase.train.keep_checkpoints.get() as usize).max().unwrap_or(1)
    }

    /// Writes the checkpoint, commits it, and only then saves the weights and cleans up. With
    /// nothing new, committing the last one again tells the server where the stage now ends.
    pub(super) async fn checkpoint(&mut self) -> Result<(), Error> {
        let previous = self.committed.as_ref().map(|committed| committed.checkpoint.clone());
        let checkpoint = match &previous {
            // The files that an earlier session sent of a whole model may be gone.
            Some(previous) if self.schedule.is_saved() && self.weights.is_whole() => {
                Checkpoint { weights: Some(self.weights.clone()), ..previous.clone() }
            }
            Some(previous) if self.schedule.is_saved() => previous.clone(),
            _ => self.write_checkpoint().await?,
        };
        let (stage_end, stage) = self.schedule.stage();
        let stage = Stage { last_step: self.last_step(), ..stage };
        self.queue.commit(previous.as_ref(), &checkpoint, (stage_end, stage)).await?;

        let config = self.config;
        let folder = config.folder.join(if config.course.is_full() { WEIGHTS } else { ADAPTER });
        let kept = &self.position().gate.kept;
        if config.course.gate.is_none() {
            self.save_weights(&folder, &checkpoint.name)?;
        } else if kept.digest == self.weights.digest {
            self.save_weights(&folder, &kept.snapshot)?;
        }
        self.write_outcome()?;
        self.keep_step(&checkpoint.name)?;

        let replaced = self.committed.replace(Committed::new(checkpoint, &self.schedule.position));
        if !self.schedule.is_saved()
            && let Some(replaced) = replaced
            && let Err(error) = self.prune(replaced).await
        {
            tracing::warn!("old checkpoints stay until the next one: {error}");
        }
        self.schedule.saved();
        Ok(())
    }

    async fn write_checkpoint(&mut self) -> Result<Checkpoint, Error> {
        let keep = self.checkpoints_to_keep();
        let position = &mut self.schedule.position;
        position.kept_steps.push(position.step);
        position.kept_steps.dedup();
        position.kept_steps.drain(..position.kept_steps.len().saturating_sub(keep));
        position.log_lengths = self.logs.sync()?;
        self.queue.confirm().await?;
        Ok(Checkpoint {
            name: self.rank.save(&self.checkpoints, Some(position), Extent::WithOptimizer).await?,
            weights: Some(self.weights.clone()),
            history: position.history.clone(),
            positions: position.next_numbers.clone(),
        })
    }

    /// Deletes what a recovery could need neither with the new commit nor with the one it `replaced`.
    async fn prune(&mut self, replaced: Committed) -> Result<(), Error> {
        let wanted = [replaced.snapshots, self.position().snapshots()].concat();
        self.prune_before(replaced.checkpoint.step(), wanted).await
    }

    /// A run that is over has no use for the checkpoint before its last.
    pub(super) async fn prune_at_the_end(&mut self) {
        let mut wanted = self.position().snapshots();
        wanted.extend(self.committed.as_ref().map(|it| it.checkpoint.name.clone()));
        if let Err(error) = self.prune_before(self.position().step + 1, wanted).await {
            tracing::warn!("old checkpoints stay: {error}");
        }
    }

    async fn prune_before(&mut self, oldest: u64, wanted: Vec<String>) -> Result<(), Error> {
        // In this order, so that nothing of a trainer that has taken over can be among them.
        let names = self.checkpoints.names().await?;
        self.queue.confirm().await?;
        let keep = self.checkpoints_to_keep();
        let Position { step, kept_steps, .. } = self.position();
        let earlier = Vec::from_iter(kept_steps.iter().copied().filter(|kept| kept < step));
        self.checkpoints.prune(&names, oldest, (keep, &earlier), wanted).await
    }
}
