//! Dividing devices among processes that are about to start.

use anyhow::Result;
use rollcage_inference_worker::WorkerSettings;
use rollcage_model::{Device, ModelFiles};

use super::plan::{given_share, least_bytes};
use super::{Place, Work};
use crate::recipe::Recipe;

/// The devices of a run that has a process for each.
pub(crate) struct DeviceLists {
    pub(crate) samplers: Vec<Device>,
    pub(crate) ranks: Vec<Device>,
}

impl DeviceLists {
    /// Where frozen models go: from the last sampler's device back, round and round.
    pub(crate) fn for_frozen(&self) -> impl Iterator<Item = Device> {
        self.samplers.iter().rev().copied().cycle()
    }

    /// Each process's work and `--memory-share`: the policy's workers, then the frozen ones, then
    /// the ranks.
    pub(crate) fn processes<'a>(
        &self,
        files: &'a ModelFiles,
        frozen: &[&'a ModelFiles],
        recipe: &'a Recipe,
    ) -> Result<(Vec<Work<'a>>, Vec<f64>)> {
        let policies = self.samplers.iter().map(|&device| (files, device));
        let mut works = Vec::new();
        for (files, device) in policies.chain(frozen.iter().copied().zip(self.for_frozen())) {
            let mut settings = WorkerSettings { device: Some(device), ..recipe.worker_settings() };
            if works.len() >= self.samplers.len() {
                settings.keep_untrained = None;
            }
            works.push(Work::sampling(vec![files], settings)?);
        }
        let (workers, training) = (works.len(), Work::training(files, recipe, self.ranks.len())?);
        for &device in &self.ranks {
            works.push(training.clone().on(device)?);
        }
        let mut shares = shares(&works)?;
        // All ranks take passes of the same size.
        let least = shares[workers..].iter().copied().fold(1.0, f64::min);
        shares[workers..].fill(least);
        Ok((works, shares))
    }
}

/// The `--memory-share` of each process, given its work. Those on one device divide what is free
/// there in proportion to the least that each needs, so that all fit if that can be.
fn shares(processes: &[Work]) -> Result<Vec<f64>> {
    let whole = given_share().unwrap_or(1.0);
    let share = |work: &Work| {
        let neighbours =
            Vec::from_iter(processes.iter().filter(|other| other.device == work.device));
        if neighbours.len() == 1 {
            return Ok(whole);
        }
        let Some(place) = Place::survey(work.device)? else { return Ok(whole) };
        let usable = place.memory.map_or(1.0, |memory| memory.usable as f64 / memory.total as f64);
        let all: u64 = neighbours.iter().map(|other| least_bytes(&place, other)).sum();
        Ok(whole.min(usable) * least_bytes(&place, work) as f64 / all as f64)
    };
    processes.iter().map(share).collect()
}
