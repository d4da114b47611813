//! How many groups each environment gives to a batch.

use rollcage_proto::v1::Profile;

use crate::{Error, QueueSettings};

/// The most sequences in a batch; a step opens all its tickets in one transaction.
const MAX_BATCH_SIZE: u32 = 1 << 20;

/// Each environment's groups. `planned` is the sequences that each has been given so far, which
/// keeps the shares right over time when one batch cannot hold them exactly.
pub(crate) fn quotas(batch_size: u32, profiles: &[Profile], planned: &[u64]) -> Vec<u32> {
    let (mut quotas, mut room) = (vec![0; profiles.len()], batch_size);
    loop {
        let lead = |&env: &usize| {
            let sequences = (f64::from(quotas[env]) + 0.5) * f64::from(profiles[env].group_size);
            (planned[env] as f64 + sequences) / profiles[env].weight
        };
        let fitting = (0..profiles.len()).filter(|&env| profiles[env].group_size <= room);
        let Some(env) = fitting.min_by(|a, b| lead(a).total_cmp(&lead(b))) else {
            return quotas;
        };
        quotas[env] += 1;
        room -= profiles[env].group_size;
    }
}

/// Refuses settings under which no batch could ever be made.
pub fn check_batch(
    batch_size: u32,
    environments: &[(&str, Profile)],
    settings: QueueSettings,
) -> Result<(), Error> {
    let refuse = |message: String| Err(Error::Unworkable(message));
    if batch_size > MAX_BATCH_SIZE {
        return refuse(format!("train.batch_size is {batch_size}; use at most {MAX_BATCH_SIZE}"));
    }
    for (name, profile) in environments {
        let size = profile.group_size;
        if size == 0 {
            return refuse(format!(
                "`{name}` has nothing to train on; set envs.{name}.train_dataset"
            ));
        }
        if batch_size == 0 || !batch_size.is_multiple_of(size) {
            let below = (batch_size / size).max(1).saturating_mul(size);
            return refuse(format!(
                "train.batch_size ({batch_size}) does not hold whole groups of envs.{name}.group_size \
                 ({size}); use a batch of {below} or {}",
                below.saturating_add(size)
            ));
        }
        let largest = u64::from(batch_size / size).saturating_mul(profile.max_group_bytes);
        if largest > settings.budget_bytes() {
            return refuse(format!(
                "one batch from `{name}` can take {} MiB, but queue.budget_mib is {}; raise it, or \
                 lower train.batch_size",
                largest.div_ceil(1 << 20),
                settings.budget_mib
            ));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn profile(group_size: u32, weight: f64) -> Profile {
        Profile { group_size, weight, max_group_bytes: 1 << 20, ..Default::default() }
    }

    #[test]
    fn shares_follow_the_weights_over_time() {
        let profiles = [profile(8, 1.0), profile(8, 9.0)];
        let mut planned = [0, 0];
        for _ in 0..100 {
            let quotas = quotas(16, &profiles, &planned);
            assert_eq!(quotas.iter().sum::<u32>(), 2);
            planned = [0, 1].map(|env| planned[env] + 8 * u64::from(quotas[env]));
        }
        assert_eq!(planned, [160, 1440]);
    }

    #[test]
    fn impossible_batches_are_refused_with_values_that_work() {
        let refusal = |batch_size, settings| {
            check_batch(batch_size, &[("judge", profile(16, 1.0))], settings)
                .unwrap_err()
                .to_string()
        };
        assert!(refusal(40, QueueSettings::default()).ends_with("use a batch of 32 or 48"));
        let small = QueueSettings { budget_mib: 3.try_into().unwrap(), ..Default::default() };
        assert!(refusal(64, small).contains("can take 4 MiB, but queue.budget_mib is 3"));
    }
}
