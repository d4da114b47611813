//! Where a session starts from.

use rollcage_proto::v1::Checkpoint;
use rollcage_run_folder::WEIGHTS;

use crate::checkpoint::{Checkpoints, Extent};
use crate::course::Part;
use crate::position::Position;
use crate::rank::Rank;
use crate::{Error, TrainerConfig};

pub(super) fn needs_reference(part: Part) -> bool {
    matches!(part, Part::Phase(phase) if phase.needs_reference())
}

/// The committed checkpoint, or `None` for a new run. Any checkpoint that is newer is ignored.
async fn starting_point(
    config: &TrainerConfig,
    checkpoints: &Checkpoints<'_>,
    committed: Option<&Checkpoint>,
) -> Result<Option<String>, Error> {
    if let Some(committed) = committed {
        return Ok(Some(committed.name.clone()));
    }
    let place = checkpoints.location();
    match checkpoints
        .newest()
        .await?
        .filter(|(_, position)| position.step > 0 || position.updates > 0)
    {
        Some((name, _)) if !config.restore => Err(Error::Checkpoint(format!(
            "the queue is empty, but {place} holds {name}; pass --restore to go on from it, or to begin anew, choose a new --out, with its own --checkpoints if you give any"
        ))),
        newest => Ok(newest.map(|(name, _)| name)),
    }
}

/// Gives the ranks their weights, their optimizer and their reference, and says where the run stands.
pub(super) async fn take_up(
    rank: &mut Rank<'_>,
    checkpoints: &Checkpoints<'_>,
    committed: Option<&Checkpoint>,
) -> Result<Position, Error> {
    let config = rank.config;
    let name = starting_point(config, checkpoints, committed).await?;
    let mut position = match &name {
        Some(name) => checkpoints.position(name).await?,
        None => Position::default(),
    };
    let Some(&part) = config.course.parts().get(position.place.part) else {
        return Err(Error::Checkpoint(format!(
            "the run in {} had other phases or another objective; restore those, or choose a new --out",
            checkpoints.location()
        )));
    };
    // Whole weights exist only in the checkpoints, and a new folder is not the one that wrote these.
    let is_new_folder = !config.folder.join(WEIGHTS).exists();
    if committed.is_none() && name.is_some() && config.course.is_full() && is_new_folder {
        position.inherited = checkpoints.manifests().await?;
    }
    let reference = &mut position.place.reference;
    if name.is_none() {
        rank.begin().await?;
        if config.start.is_some() {
            *reference = Some(rank.save(checkpoints, None, Extent::Parameters).await?);
        }
    }
    // An adapter that started from nothing has the model itself as its reference, at no cost.
    let is_a_copy = needs_reference(part) && (reference.is_some() || config.course.is_full());
    if name.is_some() && is_a_copy {
        match reference {
            Some(snapshot) => rank.load(checkpoints, snapshot, Extent::Parameters).await?,
            None => rank.begin().await?,
        }
    }
    rank.set_reference(is_a_copy).await?;
    if let Some(name) = &name {
        rank.load(checkpoints, name, Extent::WithOptimizer).await?;
    }
    Ok(position)
}
