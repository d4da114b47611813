//! What training every weight, or sharding the weights, adds to a plan. All in bytes.

use rollcage_model::{Architecture, Device, ModelTable, Stage};

use super::costs::Costs;

const FLOAT: u64 = size_of::<f32>() as u64;
/// A weight, its gradient and its two moments.
const STATE_FLOATS: u64 = 4;

fn trained<'a>(costs: &'a Costs) -> Option<&'a Architecture> {
    let trainer = costs.work.trainer.filter(|_| costs.work.trainer_has_own_weights());
    trainer.map(|(files, _)| &files.architecture)
}

/// The copies that are computed with, beyond those of the untrained models that workers load.
pub(super) fn weights(costs: &Costs) -> u64 {
    let Costs { place, work } = costs;
    let copy = |model: &Architecture| (model.parameters() * place.stored_bytes) as u64;
    let mut total = 0;
    if let Some(model) = trained(costs) {
        let mut phases = work.trainer.iter().flat_map(|(_, course)| &course.phases);
        let has_reference = work.is_full() && phases.any(|phase| phase.needs_reference());
        total += (1 + u64::from(has_reference)) * copy(model) / work.shards as u64;
    }
    if let Some(policy) = work.workers.first().map(|files| &files.architecture) {
        // Trained weights take the place of the untrained ones, though a CPU may need more for them.
        let untrained = (policy.parameters() * place.weight_bytes(policy)) as u64;
        let is_shared =
            work.workers[1..].iter().any(|other| other.identity() == work.workers[0].identity());
        total += match work.keeps_untrained() || (work.is_full() && is_shared) {
            true => copy(policy),
            false if work.is_full() => copy(policy).saturating_sub(untrained),
            false => 0,
        };
    }
    total
}

/// The master weights, with their gradient and their optimizer.
pub(super) fn state(costs: &Costs) -> u64 {
    let Some(model) = trained(costs).filter(|_| costs.work.is_full()) else { return 0 };
    STATE_FLOATS * FLOAT * model.parameters() as u64 / costs.work.shards as u64
}

/// What is at hand only for a part of a step: gathered weights, and gradients on their way.
pub(super) fn passing(costs: &Costs) -> u64 {
    let Some(model) = trained(costs) else { return 0 };
    let Costs { place, work } = costs;
    let largest = model.largest_matrix() as u64;
    if work.shards == 1 {
        // A norm, a sum over ranks and a conversion each take one matrix at a time.
        return largest * FLOAT;
    }
    let table = ModelTable::new(model);
    let lengths = Vec::from_iter(table.matrices().map(|matrix| matrix.len() as u64));
    let values =
        |stage| table.read_by(stage).into_iter().map(|matrix| lengths[matrix]).sum::<u64>();
    let layer = (0..model.layers.len()).map(|index| values(Stage::Layer(index))).max().unwrap_or(0);
    // One leg of a pass is computed while the next arrives, or the last leaves.
    let at_once = values(Stage::Entry).max(values(Stage::Head)) + 2 * layer;
    // A CPU packs what it has gathered, and the head once more for the backward pass.
    let copies = if place.device == Device::Cpu { 2 } else { 1 };
    let gathered = copies * at_once * place.stored_bytes as u64;
    // A gradient is whole, and then its shard arrives and is added to the last.
    let gradients = at_once * FLOAT + 2 * at_once * FLOAT / work.shards as u64;
    gathered + if work.is_full() { gradients } else { 0 }
}
