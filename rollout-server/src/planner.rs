//! What goes into a batch: how many groups from each environment, and which waiting groups fit.

use std::collections::BTreeSet;

use rollcage_proto::v1::Profile;

use crate::{Error, QueueSettings};

/// The most sequences in a batch; a step opens all its tickets in one transaction.
pub(crate) const MAX_BATCH_SIZE: u32 = 1 << 16;

/// An environment's claim on a batch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Claim {
    pub(crate) profile: Profile,
    /// The sequences that it is owed from earlier batches, which could not hold its share exactly.
    pub(crate) credit: f64,
}

/// The sequences that each of `minimums` is sure of. Minimums past a whole batch shrink together.
pub(crate) fn minimum_sequences(sequences: u32, minimums: &[f64]) -> Vec<u32> {
    let total = minimums.iter().sum::<f64>().max(1.0);
    minimums.iter().map(|minimum| (minimum / total * f64::from(sequences)) as u32).collect()
}

/// Shares by weight, with any that would fall below its minimum raised to it.
pub(crate) fn shares(profiles: &[Profile]) -> Vec<f64> {
    let excess = profiles.iter().map(|p| p.min_batch_allocation).sum::<f64>().max(1.0);
    let mut raised = vec![false; profiles.len()];
    loop {
        let (mut left, mut weights) = (1.0, 0.0);
        for (profile, &raised) in profiles.iter().zip(&raised) {
            match raised {
                true => left -= profile.min_batch_allocation / excess,
                false => weights += profile.weight,
            }
        }
        let share = |env: usize| match raised[env] {
            true => profiles[env].min_batch_allocation / excess,
            false => left * profiles[env].weight / weights,
        };
        let shares: Vec<f64> = (0..profiles.len()).map(share).collect();
        let is_low = |&env: &usize| shares[env] < profiles[env].min_batch_allocation / excess;
        match (0..profiles.len()).find(is_low) {
            Some(env) => raised[env] = true,
            None => return shares,
        }
    }
}

/// Each claim's groups, with the credits brought up to date. They total `sequences` exactly
/// whenever the group sizes can.
pub(crate) fn quotas(sequences: u32, claims: &mut [Claim]) -> Vec<u32> {
    let profiles: Vec<Profile> = claims.iter().map(|claim| claim.profile).collect();
    let sizes: BTreeSet<usize> = profiles.iter().map(|p| p.group_size as usize).collect();
    let mut fillable = vec![true];
    for room in 1..=sequences as usize {
        fillable.push(sizes.range(..=room).any(|size| fillable[room - size]));
    }
    let mut room = fillable.iter().rposition(|&fillable| fillable).unwrap_or(0);
    for (claim, share) in claims.iter_mut().zip(shares(&profiles)) {
        claim.credit += share * room as f64;
    }

    let minimums = Vec::from_iter(profiles.iter().map(|p| p.min_batch_allocation));
    let (minimums, mut quotas) = (minimum_sequences(sequences, &minimums), vec![0; claims.len()]);
    loop {
        let size = |env: usize| profiles[env].group_size;
        let fits = |&env: &usize| room.checked_sub(size(env) as usize).is_some_and(|r| fillable[r]);
        let need = |env: usize| {
            let owed = claims[env].credit - f64::from(size(env)) / 2.0;
            (quotas[env] * size(env) < minimums[env], owed)
        };
        let neediest = (0..claims.len()).filter(fits).min_by(|&a, &b| {
            let (a, b) = (need(a), need(b));
            b.0.cmp(&a.0).then(b.1.total_cmp(&a.1))
        });
        let Some(env) = neediest else { break };
        quotas[env] += 1;
        room -= size(env) as usize;
        claims[env].credit -= f64::from(size(env));
    }
    // A minimum that is rounded up in every batch would otherwise run up a debt with no end.
    let bound = 2.0 * f64::from(sequences).max(sizes.last().map_or(0.0, |&size| size as f64));
    claims.iter_mut().for_each(|claim| claim.credit = claim.credit.clamp(-bound, bound));
    quotas
}

/// Indices of `sizes`, which are oldest first, that total exactly `room`. The newest of them is as
/// old as it can be.
pub(crate) fn exact_fill(sizes: &[u32], room: u32) -> Option<Vec<usize>> {
    let room = room as usize;
    let mut total = 0;
    let taken = sizes.iter().take_while(|&&size| {
        let wanted = total < room;
        total += if wanted { size as usize } else { 0 };
        wanted
    });
    let taken = taken.count();
    if total <= room {
        return (total == room).then(|| (0..taken).collect());
    }

    // For each total, the group that first made it possible.
    let (mut completed_by, mut totals) = (vec![None; room + 1], vec![0]);
    for (index, &size) in sizes.iter().enumerate() {
        for known in 0..totals.len() {
            let total = totals[known] + size as usize;
            if completed_by.get(total) == Some(&None) {
                completed_by[total] = Some(index);
                totals.push(total);
            }
        }
        if completed_by[room].is_some() {
            break;
        }
    }
    let (mut chosen, mut left) = (Vec::new(), room);
    while left > 0 {
        let index = completed_by[left]?;
        chosen.push(index);
        left -= sizes[index] as usize;
    }
    chosen.reverse();
    Some(chosen)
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
    match batch_size {
        0 => refuse("train.batch_size is 0; use at least 2".into()),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    fn profile(group_size: u32, weight: f64, min_batch_allocation: f64) -> Profile {
        let max_group_bytes = 1 << 20;
        Profile { group_size, weight, min_batch_allocation, max_group_bytes, ..Default::default() }
    }

    /// The sequences from each environment, in each of 100 batches.
    fn batches(size: u32, profiles: &[Profile]) -> Vec<Vec<u32>> {
        let mut claims =
            Vec::from_iter(profiles.iter().map(|&profile| Claim { profile, credit: 0.0 }));
        let batch = |_| {
            let quotas = quotas(size, &mut claims).into_iter().zip(profiles);
            quotas.map(|(groups, profile)| groups * profile.group_size).collect()
        };
        (0..100).map(batch).collect()
    }

    fn totals(batches: &[Vec<u32>]) -> Vec<u32> {
        (0..batches[0].len()).map(|env| batches.iter().map(|batch| batch[env]).sum()).collect()
    }

    #[test]
    fn shares_follow_the_weights_over_time() {
        let batches = batches(16, &[profile(8, 1.0, 0.0), profile(8, 9.0, 0.0)]);
        assert_eq!(totals(&batches), [160, 1440]);
    }

    #[test]
    fn sizes_that_do_not_divide_each_other_still_fill_every_batch() {
        let batches = batches(12, &[profile(4, 1.0, 0.0), profile(6, 1.0, 0.0)]);
        assert!(batches.iter().all(|batch| batch[0] + batch[1] == 12));
        assert_eq!(totals(&batches), [600, 600]);
    }

    #[test]
    fn a_minimum_holds_in_every_batch_and_the_rest_go_by_weight() {
        let profiles = [profile(4, 0.01, 0.3), profile(8, 1.0, 0.0), profile(2, 3.0, 0.0)];
        let batches = batches(64, &profiles);
        assert!(batches.iter().all(|batch| batch[0] >= 20 && batch.iter().sum::<u32>() == 64));
        let totals = totals(&batches);
        assert!((f64::from(totals[2]) / f64::from(totals[1]) - 3.0).abs() < 0.2, "{totals:?}");
    }

    #[test]
    fn minimums_past_a_whole_batch_shrink_in_proportion() {
        assert_eq!(batches(24, &[profile(2, 9.0, 0.5), profile(2, 1.0, 1.0)])[7], [8, 16]);
    }

    #[test]
    fn an_exact_fill_is_found_whenever_there_is_one_and_is_the_oldest() {
        let mut random = ChaCha8Rng::seed_from_u64(0);
        for _ in 0..500 {
            let sizes: Vec<u32> = (0..8).map(|_| random.random_range(1..9)).collect();
            let room = random.random_range(0..30);
            let members = |set: usize| (0..8).filter(move |bit| set >> bit & 1 == 1);
            let oldest = (0..256).find(|&set| members(set).map(|i| sizes[i]).sum::<u32>() == room);
            assert_eq!(exact_fill(&sizes, room), oldest.map(|set| members(set).collect()));
        }
    }

    #[test]
    fn impossible_batches_are_refused_with_values_that_work() {
        let refusal = |batch_size, settings| {
            check_batch(batch_size, &[("judge", profile(16, 1.0, 0.0))], settings)
                .unwrap_err()
                .to_string()
        };
        assert!(refusal(40, QueueSettings::default()).ends_with("use a batch of 32 or 48"));
        let small = QueueSettings { budget_mib: 3.try_into().unwrap(), ..Default::default() };
        assert!(refusal(64, small).contains("can take 4 MiB, but queue.budget_mib is 3"));
    }
}
