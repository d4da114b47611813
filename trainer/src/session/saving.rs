//! Where a session starts from, and what it leaves for the next.

use std::fs;
use std::path::Path;

use rollcage_model::Adapter;
use rollcage_proto::v1::{Checkpoint, Stage};
use rollcage_proto::{derive_seed, judge};
use rollcage_run_folder::ADAPTER;
use rollcage_storage::replace_file;
use tokio::task::block_in_place;

use super::Session;
use crate::checkpoint::{Checkpoints, Trainee};
use crate::learner::LearnerState;
use crate::position::Position;
use crate::{Error, TrainerConfig};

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

/// The committed checkpoint, or a new run's start. Any checkpoint that is newer is ignored.
pub(super) async fn starting_point(
    config: &TrainerConfig,
    trainee: &Trainee,
    checkpoints: &Checkpoints<'_>,
    committed: Option<&Checkpoint>,
) -> Result<(Position, LearnerState), Error> {
    let place = checkpoints.location();
    let name = match committed {
        Some(committed) => Some(committed.name.clone()),
        None => match checkpoints
            .newest()
            .await?
            .filter(|(_, position)| position.step > 0 || position.updates > 0)
        {
            Some((name, _)) if !config.restore => {
                return Err(Error::Checkpoint(format!(
                    "the queue is empty, but {place} holds {name}; pass --restore to go on from it, or choose a new --out"
                )));
            }
            newest => newest.map(|(name, _)| name),
        },
    };
    if let Some(name) = name {
        let (position, state) = checkpoints.load(&name).await?;
        if position.place.part >= config.course.parts().len() {
            return Err(Error::Checkpoint(format!(
                "the run in {place} had other phases or another objective; restore those, or choose a new --out"
            )));
        }
        return Ok((position, state));
    }
    let untrained =
        || Adapter::untrained(trainee.shape.clone(), derive_seed("adapter", &[config.plan.seed]));
    let mut parameters = config.start.clone().unwrap_or_else(untrained).values;
    // A value head that starts at zero leaves the first advantages to the rewards.
    parameters.resize(trainee.table.values(), 0.0);
    let (mut position, state) = (Position::default(), LearnerState::new(parameters));
    if config.start.is_some() {
        position.place.reference = Some(checkpoints.snapshot(&state).await?);
    }
    Ok((position, state))
}

impl Session<'_> {
    pub(super) fn adapter(&self) -> Adapter {
        self.trainee.adapter(self.rank.learner().parameters())
    }

    /// A judge's weights go with the way to ask it.
    pub(super) fn save_adapter(&self, adapter: &Adapter, folder: &Path) -> Result<(), Error> {
        if let Some(card) = self.roster.judge(self.config) {
            replace_file(&folder.join(judge::FILE), card.to_json())?;
        }
        Ok(adapter.save(folder, &self.config.base)?)
    }

    /// `adapter/` may be ahead of the checkpoint that this session starts from, or be another run's.
    pub(super) async fn spare_other_adapter(&self) -> Result<(), Error> {
        let mut own = self.adapter();
        let gate = &self.position().gate;
        if gate.decisions > 0 {
            let (_, kept) = self.checkpoints.load(&gate.kept.snapshot).await?;
            own = self.trainee.adapter(kept.parameters);
        }
        block_in_place(|| spare(&self.config.folder.join(ADAPTER), &own))
    }

    pub(super) async fn store_weights(&mut self) -> Result<(), Error> {
        let files = block_in_place(|| self.adapter().publish(&self.trainee.base));
        self.weights = self.queue.store(self.schedule.position.step, files).await?;
        Ok(())
    }

    fn checkpoints_to_keep(&self) -> usize {
        let phases = self.config.course.phases.iter();
        phases.map(|phase| phase.train.keep_checkpoints.get() as usize).max().unwrap_or(1)
    }

    /// Writes the checkpoint, commits it, and only then writes `adapter/` and cleans up. With
    /// nothing new, committing the last one again tells the server where the stage now ends.
    pub(super) async fn checkpoint(&mut self) -> Result<(), Error> {
        let previous = self.committed.as_ref().map(|committed| committed.checkpoint.clone());
        let checkpoint = match &previous {
            Some(previous) if self.schedule.is_saved() => previous.clone(),
            _ => self.write_checkpoint().await?,
        };
        let (stage_end, stage) = self.schedule.stage();
        let stage = Stage { last_step: self.last_step(), ..stage };
        self.queue.commit(previous.as_ref(), &checkpoint, (stage_end, stage)).await?;

        let config = self.config;
        if config.course.gate.is_none() || self.position().gate.kept.digest == self.weights.digest {
            block_in_place(|| self.save_adapter(&self.adapter(), &config.folder.join(ADAPTER)))?;
        }
        self.write_outcome()?;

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
        let position = &mut self.schedule.position;
        position.log_lengths = self.logs.sync()?;
        self.queue.confirm().await?;
        Ok(Checkpoint {
            name: self.checkpoints.save(position, &self.rank.learner().state()).await?,
            weights: Some(self.weights.clone()),
            history: position.history.clone(),
            positions: position.next_numbers.clone(),
        })
    }

    /// Deletes what a recovery could need neither with the new commit nor with the one it `replaced`.
    async fn prune(&mut self, replaced: Committed) -> Result<(), Error> {
        let oldest = replaced.checkpoint.step();
        let wanted = [replaced.snapshots, self.position().snapshots()].concat();
        // In this order, so that nothing of a trainer that has taken over can be among them.
        let names = self.checkpoints.names().await?;
        self.queue.confirm().await?;
        let keep = self.checkpoints_to_keep();
        self.checkpoints.prune(&names, oldest, keep, wanted).await
    }
}
