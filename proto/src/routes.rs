//! How much room the experts' routes may take. They only make the trainer agree better with the
//! sampler, so those that do not fit are left out, and nothing is refused.

use crate::v1::{Plan, Trajectory};

/// A prompt has routes for this many of its last tokens.
pub const MAX_PROMPT_ROUTES: usize = 4096;
/// Of an answer, or of a group.
pub const MAX_ROUTES_BYTES: u64 = 64 << 20;
/// Of a batch: a quarter of the queue's usual budget.
const BATCH_ROUTES_BYTES: u64 = 1 << 30;
/// A route's tag and length.
const FRAMING: u64 = 4;

/// What a run allows for routes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouteRoom {
    of_token: u64,
    of_sequence: u64,
}

impl RouteRoom {
    pub const NONE: Self = Self { of_token: 0, of_sequence: 0 };

    pub fn of(plan: &Plan) -> Self {
        let of_token = u64::from(plan.route_bytes) + FRAMING;
        let of_sequence = BATCH_ROUTES_BYTES / u64::from(plan.batch_size.max(1));
        if plan.route_bytes == 0 { Self::NONE } else { Self { of_token, of_sequence } }
    }

    /// In a group of this many `sequences`, which have at most this many `tokens` in all.
    pub fn bytes(self, sequences: u32, tokens: u64) -> u64 {
        let needed = (tokens + MAX_PROMPT_ROUTES as u64).saturating_mul(self.of_token);
        needed.min(u64::from(sequences) * self.of_sequence).min(MAX_ROUTES_BYTES)
    }
}

/// Of trajectories that share a prompt, one keeps the prompt's routes. Then the earliest routes of
/// each are dropped, if that is needed to fit them all in `bytes`.
pub fn fit_routes(trajectories: &mut [Trajectory], bytes: u64) {
    let of_prompt = |it: &Trajectory| it.routes.len().saturating_sub(it.tokens.len());
    let keeper = (0..trajectories.len()).max_by_key(|&index| of_prompt(&trajectories[index]));
    for (index, trajectory) in trajectories.iter_mut().enumerate() {
        if Some(index) != keeper {
            trajectory.routes.drain(..of_prompt(trajectory));
        }
    }
    let size = |route: &Vec<u8>| route.len() as u64 + FRAMING;
    let total: u64 = trajectories.iter().flat_map(|it| &it.routes).map(size).sum();
    if total <= bytes {
        return;
    }
    for Trajectory { routes, .. } in trajectories {
        let mut room = routes.iter().map(size).sum::<u64>() * bytes / total;
        let mut fits = |route: &&Vec<u8>| room.checked_sub(size(route)).map(|left| room = left);
        let kept = routes.iter().rev().take_while(|route| fits(route).is_some()).count();
        routes.drain(..routes.len() - kept);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prompt_s_routes_are_kept_once_and_the_earliest_go_when_there_is_no_room() {
        let episode = |routes: u8| Trajectory {
            tokens: vec![1; 4],
            routes: (0..routes).map(|route| vec![route; 6]).collect(),
            ..Default::default()
        };
        let firsts = |all: &[Trajectory]| Vec::from_iter(all.iter().map(|it| it.routes[0][0]));
        let mut all = [episode(6), episode(8), episode(4)];
        fit_routes(&mut all, 160);
        assert_eq!(firsts(&all), [2, 0, 0]);
        fit_routes(&mut all, 80);
        assert_eq!(firsts(&all), [4, 4, 2]);
    }
}
