//! A step's groups, on their way from the rollout server to the ranks.

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use rollcage_proto::v1::{ScoredDataGroup, TicketResult};
use rollcage_proto::{ValidGroup, derive_seed};
use rollcage_telemetry::traces;
use tonic::Status;

use crate::{Phase, TrainerConfig};

pub(crate) enum Batch {
    /// The lead has the groups, and sends each rank its own.
    AtHand(Vec<ValidGroup>),
    /// Each rank has read the groups that have these places among all the batch's.
    Fetched(Vec<Vec<usize>>),
}

/// Ends a group's trace with a span that points at the current one, the step's, and back.
pub(crate) fn link_to_step(result: &TicketResult, step: u64) {
    if !result.traceparent.is_empty() {
        let outcome = result.outcome().as_str_name();
        let leased = tracing::info_span!(parent: None, "leased", step = step as i64, outcome);
        traces::continue_from(&leased, &result.traceparent);
        traces::link(&leased, &tracing::Span::current());
    }
}

fn shuffle_rewards(group: &mut ScoredDataGroup, seed: u64) {
    let mut scores =
        Vec::from_iter(group.trajectories.iter().map(|trajectory| trajectory.reward()));
    scores.shuffle(&mut ChaCha8Rng::seed_from_u64(seed));
    for (trajectory, score) in group.trajectories.iter_mut().zip(scores) {
        trajectory.set_reward(score);
    }
}

/// Takes the groups out of those `results` that have one.
pub(crate) fn take_groups(
    results: &mut [TicketResult],
    config: &TrainerConfig,
    phase: &Phase,
) -> Result<Vec<ValidGroup>, Status> {
    let group_of = |result: &mut TicketResult| {
        let mut group = result.scored.as_mut()?.group.take()?;
        if phase.train.shuffle_rewards {
            let label = format!("shuffle/{}", result.environment);
            shuffle_rewards(&mut group, derive_seed(&label, &[config.plan.seed, result.number]));
        }
        Some(config.checked(group))
    };
    results.iter_mut().filter_map(group_of).collect()
}
