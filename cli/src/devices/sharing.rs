//! Dividing devices among processes that are about to start.

use anyhow::Result;

use super::plan::{given_share, least_bytes};
use super::{Place, Work};

/// The `--memory-share` of each process, given its work. Those on one device divide what is free
/// there in proportion to the least that each needs, so that all fit if that can be.
pub(crate) fn shares(processes: &[Work]) -> Result<Vec<f64>> {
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
