//! Caches with recurrent layers, against those without. The model checks each state that it reads.

use super::*;
use crate::states::LEAST_STATES;

fn recurrent(pages: usize, states: usize) -> Capacity {
    Capacity { states: Some(states), ..pages.into() }
}

/// As a device demands.
pub(super) fn assert_independent(carries: &[Carry]) {
    for (index, carry) in carries.iter().enumerate() {
        let (last, earlier) = carry.saves.split_last().unwrap();
        assert!(last.after == carry.rows && carry.saves.is_sorted_by(|a, b| a.after < b.after));
        assert!(earlier.iter().all(|save| Some(save.slot) != carry.from && save.slot != last.slot));
        for (_, other) in carries.iter().enumerate().filter(|(other, _)| *other != index) {
            let used = Vec::from_iter(other.saves.iter().map(|save| save.slot).chain(other.from));
            assert!(carry.saves.iter().all(|save| !used.contains(&save.slot)));
        }
    }
}

#[test]
fn results_do_not_depend_on_the_number_of_states() {
    for seed in 0..20 {
        let (expected, needed) = run(random_jobs(seed), 1000, 1000, |tag| tag);
        let least = random_jobs(seed).iter().map(least_pages).max().unwrap();
        for (pages, states, batch_tokens) in
            [(1000, LEAST_STATES, 1000), (1000, 3, 7), (least, 9, 50), (20, 5, 33), (1000, 99, 64)]
        {
            for weights in [|_| 0, |tag| tag % 2] {
                let capacity = recurrent(pages, states);
                let (results, computed) = run(random_jobs(seed), capacity, batch_tokens, weights);
                assert_eq!(results, expected);
                assert!(computed < 2 * needed, "evictions thrash: {computed} tokens for {needed}");
            }
        }
    }
}

#[test]
fn a_prompt_is_computed_once_for_a_group_and_for_requests_that_repeat_it() {
    let endless = |members| Job { stops: Box::new(|_| false), ..job(200, sampled(members), 5) };
    for states in [LEAST_STATES, 5, 40] {
        assert_eq!(run(vec![endless(16)], recurrent(100, states), 64, |_| 0).1, 200 + 16 * 4);
    }
    let episodes = Vec::from_iter((0..16).map(|_| endless(1)));
    assert_eq!(run(episodes, recurrent(100, 40), 1000, |_| 0).1, 200 + 15 + 16 * 4);
}

#[test]
fn groups_that_outnumber_the_states_wait_and_are_not_computed_twice() {
    let group = |_| Job { stops: Box::new(|_| false), ..job(50, sampled(16), 9) };
    let mut groups = Vec::from_iter((0..8).map(group));
    groups.iter_mut().zip(100..).for_each(|(group, first)| group.prompt[0] = first);
    assert_eq!(run(groups, recurrent(1000, 50), 768, |_| 0).1, 8 * (50 + 16 * 8));
}

#[test]
fn a_common_start_is_computed_twice_since_it_shows_only_in_the_second_prompt() {
    let mut jobs = Vec::from_iter((0..6).map(|_| job(210, sampled(1), 1)));
    jobs.iter_mut().zip(100..).for_each(|(job, own)| job.prompt[200] = own);
    assert_eq!(run(jobs, recurrent(200, 40), 1000, |_| 0).1, 2 * 200 + 6 * 10);
}

#[test]
fn a_next_turn_goes_on_from_the_state_that_the_last_one_left() {
    let (expected, needed) = converse(8, 2000, |_| 0);
    let (histories, computed) = converse(8, recurrent(2000, 200), |_| 0);
    assert!(histories == expected && computed <= needed + 8 * 4, "{computed} for {needed}");
    for states in [LEAST_STATES, 3, 9] {
        assert_eq!(converse(8, recurrent(40, states), |_| 0).0, expected);
    }
}
