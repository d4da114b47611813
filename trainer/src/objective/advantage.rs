//! Rewards to advantages: each episode's against the others of its group.

use super::settings::Advantage;
use super::share::{Alone, Spread, Totals};
use crate::Error;

const EPSILON: f64 = 1e-4;

/// A missing reward takes no part in any baseline, and has an advantage of 0.
pub(super) fn advantages(
    kind: Advantage,
    rewards: &[Vec<Option<f64>>],
    totals: &mut dyn Totals,
) -> Result<Vec<Vec<f64>>, Error> {
    let mut batch_deviation = 0.0;
    if kind == Advantage::BatchStd {
        let all = Vec::from_iter(rewards.iter().flatten().flatten().copied());
        batch_deviation = Spread::of(&all, totals)?.variance.sqrt();
    }
    let of_group = |group: &Vec<Option<f64>>| {
        let present: Vec<f64> = group.iter().flatten().copied().collect();
        // Compared, not subtracted: a rounded mean leaves a residue that the division magnifies.
        if present.iter().all(|&reward| reward == present[0]) {
            return Ok(vec![0.0; group.len()]);
        }
        let Spread { count, mean, variance } = Spread::of(&present, &mut Alone)?;
        let divisor = match kind {
            Advantage::GroupStd => variance.sqrt() + EPSILON,
            Advantage::BatchStd => batch_deviation + EPSILON,
            Advantage::Mean => 1.0,
            Advantage::Rloo => (count - 1.0) / count,
        };
        let advantage = |reward: f64| (reward - mean) / divisor;
        Ok(group.iter().map(|reward| reward.map_or(0.0, advantage)).collect())
    };
    rewards.iter().map(of_group).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flat_groups_lone_scores_and_missing_scores_get_exactly_zero() {
        let rewards = [
            vec![Some(0.0), None, Some(1.0)],
            vec![Some(0.1); 3],
            vec![None, Some(7.0)],
            vec![None],
        ];
        for kind in [Advantage::GroupStd, Advantage::BatchStd, Advantage::Mean, Advantage::Rloo] {
            let result = advantages(kind, &rewards, &mut Alone).unwrap();
            assert!(result[0][0] < 0.0 && result[0][1] == 0.0 && result[0][2] == -result[0][0]);
            assert_eq!(result[1..].concat(), [0.0; 6]);
        }
        assert_eq!(advantages(Advantage::Rloo, &rewards, &mut Alone).unwrap()[0], [-1.0, 0.0, 1.0]);
    }
}
