//! Where a session starts from, and what it leaves for the next.

use std::fs;
use std::path::Path;

use rollcage_model::{Adapter, AdapterShape};
use rollcage_proto::derive_seed;
use rollcage_proto::v1::{Checkpoint, Stage};
use tokio::task::block_in_place;

use super::Session;
use crate::checkpoint::{Checkpoints, Position};
use crate::course::Part;
use crate::learner::LearnerState;
use crate::{Error, TrainerConfig};

const ADAPTER: &str = "adapter";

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
    shape: &AdapterShape,
    value_head: usize,
    checkpoints: &Checkpoints,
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
        if state.parameters.len() != shape.parameters() + value_head
            || position.place.part >= config.course.parts().len()
        {
            return Err(Error::Checkpoint(format!(
                "the run in {place} had other phases or another objective; restore those, or choose a new --out"
            )));
        }
        return Ok((position, state));
    }
    let untrained =
        || Adapter::untrained(shape.clone(), derive_seed("adapter", &[config.plan.seed]));
    let mut parameters = config.start.clone().unwrap_or_else(untrained).values;
    // A head that starts at zero leaves the first advantages to the rewards.
    parameters.resize(parameters.len() + value_head, 0.0);
    let (mut position, state) = (Position::default(), LearnerState::new(parameters));
    if config.start.is_some() {
        position.place.reference = Some(checkpoints.snapshot(&state).await?);
    }
    Ok((position, state))
}

impl Session<'_> {
    pub(super) fn adapter(&self) -> Adapter {
        let mut values = self.learner.parameters();
        values.truncate(self.shape.parameters());
        Adapter { shape: self.shape.clone(), values }
    }

    /// `adapter/` may be ahead of the checkpoint that this session starts from, or be another run's.
    pub(super) async fn spare_other_adapter(&self) -> Result<(), Error> {
        let mut own = self.adapter();
        if self.position.gate.decisions > 0 {
            own.values =
                self.checkpoints.load(&self.position.gate.kept.snapshot).await?.1.parameters;
            own.values.truncate(self.shape.parameters());
        }
        block_in_place(|| spare(&self.config.folder.join(ADAPTER), &own))
    }

    pub(super) async fn store_weights(&mut self) -> Result<(), Error> {
        let bytes = block_in_place(|| self.adapter().to_bytes(&self.config.plan.model));
        self.weights = self.queue.store(self.position.step, bytes.into()).await?;
        Ok(())
    }

    /// The last step that may open, and how. It stops at each change of phase and at each decision,
    /// so that no group is sampled for a phase that is over or with weights that are taken back.
    fn stage(&self) -> (u64, Stage) {
        let Position { step, place, gate, .. } = &self.position;
        let stage = Stage { first_numbers: place.first_numbers.clone(), ..Default::default() };
        let Part::Phase(phase) = self.part() else {
            return (*step, Stage { goes_on: !(self.is_last_part() && place.is_done), ..stage });
        };
        let decision =
            self.config.course.gate.as_ref().map_or(u64::MAX, |settings| gate.next_step(settings));
        let end = if place.is_done { *step } else { place.start.saturating_add(phase.train.steps) };
        let (batch_size, resting) = (phase.train.batch_size, phase.resting.clone());
        (
            end.min(decision),
            Stage { batch_size, resting, goes_on: !self.is_last_part() || decision < end, ..stage },
        )
    }

    fn checkpoints_to_keep(&self) -> usize {
        let phases = self.config.course.phases.iter();
        phases.map(|phase| phase.train.keep_checkpoints.get() as usize).max().unwrap_or(1)
    }

    /// Writes the checkpoint, commits it, and only then writes `adapter/` and cleans up. With
    /// nothing new, committing the last one again tells the server where the stage now ends.
    pub(super) async fn checkpoint(&mut self) -> Result<(), Error> {
        let config = self.config;
        let checkpoint = match self.committed.clone().filter(|_| !self.dirty) {
            Some(unchanged) => unchanged,
            None => {
                self.position.log_lengths = self.logs.sync()?;
                self.queue.confirm().await?;
                Checkpoint {
                    name: self.checkpoints.save(&self.position, &self.learner.state()).await?,
                    weights: Some(self.weights.clone()),
                    history: self.position.history.clone(),
                    positions: self.position.next_numbers.clone(),
                }
            }
        };
        self.queue.commit(self.committed.as_ref(), &checkpoint, self.stage()).await?;
        if config.course.gate.is_none() || self.position.gate.kept.digest == self.weights.digest {
            block_in_place(|| self.adapter().save(&config.folder.join(ADAPTER), &config.base))?;
        }
        self.write_outcome()?;
        if let Some(previous) = self.committed.replace(checkpoint).filter(|_| self.dirty) {
            let earlier =
                std::mem::replace(&mut self.committed_snapshots, self.position.snapshots());
            let oldest = previous.step().saturating_sub(config.plan.max_staleness);
            let wanted = [earlier, self.position.snapshots()].concat();
            let pruning = async {
                // In this order, so that nothing of a trainer that has taken over can be among them.
                let names = self.checkpoints.names().await?;
                self.queue.confirm().await?;
                self.checkpoints.prune(&names, oldest, self.checkpoints_to_keep(), wanted).await
            };
            if let Err(error) = pruning.await {
                tracing::warn!("old checkpoints stay until the next one: {error}");
            }
        }
        self.dirty = false;
        Ok(())
    }
}
