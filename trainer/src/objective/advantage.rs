//! Rewards to advantages, group by group.

use super::settings::Advantage;

const EPSILON: f64 = 1e-4;

/// The mean, and the deviation with `n - 1`.
fn moments(values: &[f64]) -> (f64, f64) {
    let count = values.len() as f64;
    let mean = values.iter().sum::<f64>() / count;
    (mean, (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (count - 1.0)).sqrt())
}

/// A missing reward takes no part in any baseline, and has an advantage of 0.
pub(super) fn advantages(kind: Advantage, rewards: &[Vec<Option<f64>>]) -> Vec<Vec<f64>> {
    let all: Vec<f64> = rewards.iter().flatten().flatten().copied().collect();
    let (_, batch_deviation) = moments(&all);
    let of_group = |group: &Vec<Option<f64>>| {
        let present: Vec<f64> = group.iter().flatten().copied().collect();
        // Compared, not subtracted: a rounded mean leaves a residue that the division magnifies.
        if present.iter().all(|&reward| reward == present[0]) {
            return vec![0.0; group.len()];
        }
        let ((mean, deviation), count) = (moments(&present), present.len() as f64);
        let divisor = match kind {
            Advantage::GroupStd => deviation + EPSILON,
            Advantage::BatchStd => batch_deviation + EPSILON,
            Advantage::Mean => 1.0,
            Advantage::Rloo => (count - 1.0) / count,
        };
        group.iter().map(|reward| reward.map_or(0.0, |reward| (reward - mean) / divisor)).collect()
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
            let result = advantages(kind, &rewards);
            assert!(result[0][0] < 0.0 && result[0][1] == 0.0 && result[0][2] == -result[0][0]);
            assert_eq!(result[1..].concat(), [0.0; 6]);
        }
        assert_eq!(advantages(Advantage::Rloo, &rewards)[0], [-1.0, 0.0, 1.0]);
    }
}
