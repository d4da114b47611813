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

/// Deals out the replies' rewards anew, and what a teacher has said of each trained token.
fn shuffle_rewards(group: &mut ScoredDataGroup, seed: u64) {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let replies = &mut group.trajectories;
    let mut scores = Vec::from_iter(replies.iter().map(|reply| reply.reward()));
    scores.shuffle(&mut random);
    for (reply, score) in replies.iter_mut().zip(scores) {
        reply.set_reward(score);
    }

    let mut places = Vec::new();
    for (member, reply) in replies.iter().enumerate() {
        let trained = (0..reply.advantages.len()).filter(|&at| reply.is_trained(at));
        places.extend(trained.map(|at| (member, at)));
    }
    let mut ratings =
        Vec::from_iter(places.iter().map(|&(member, at)| replies[member].advantages[at]));
    ratings.shuffle(&mut random);
    for ((member, at), rating) in places.into_iter().zip(ratings) {
        replies[member].advantages[at] = rating;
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

#[cfg(test)]
mod tests {
    use rollcage_proto::v1::Trajectory;

    use super::*;

    #[test]
    fn a_control_deals_a_teachers_ratings_among_the_trained_tokens() {
        let reply = |first: f32| Trajectory {
            tokens: vec![0; 5],
            mask: vec![true, true, false, true, true],
            advantages: vec![first, first + 1.0, 0.0, first + 2.0, first + 3.0],
            ..Default::default()
        };
        let trajectories = vec![reply(1.0), reply(5.0)];
        let mut group = ScoredDataGroup { trajectories, ..Default::default() };
        shuffle_rewards(&mut group, 0);
        let [one, other] = [0, 1].map(|member| &group.trajectories[member].advantages[..]);
        assert!(one.iter().any(|&rating| rating >= 5.0) && one[2] == 0.0 && other[2] == 0.0);
        let mut all = [one, other].concat();
        all.sort_by(f32::total_cmp);
        assert_eq!(all[2..], [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]);
    }
}
