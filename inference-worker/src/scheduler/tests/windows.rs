//! Caches whose windowed layers have fewer pages, against those in which all layers keep everything.

use super::*;
use crate::capacity::WindowCapacity;
use crate::windows::Windows;

/// With the fewest window pages that are allowed, and `spare` more.
fn windowed(pages: usize, batch_tokens: usize, spare: usize) -> Capacity {
    let window_pages = Windows::least_pages(WINDOW, batch_tokens) + spare;
    Capacity {
        window: Some(WindowCapacity { tokens: WINDOW, pages: window_pages }),
        ..pages.into()
    }
}

/// Their prompts begin alike, and are several windows long.
fn long_jobs(seed: u64) -> Vec<Job> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let lengthen = |short: Job| job(random.random_range(1..500), short.members, 200);
    random_jobs(seed).into_iter().map(lengthen).collect()
}

#[test]
fn results_do_not_depend_on_the_window_pages() {
    for seed in 0..12 {
        let (expected, _) = run(long_jobs(seed), 1000, 1000, |tag| tag);
        for (pages, batch_tokens, spare) in
            [(1000, 7, 0), (1000, 64, 0), (40, 64, 9), (300, 200, 60)]
        {
            let capacity = windowed(pages, batch_tokens, spare);
            assert_eq!(run(long_jobs(seed), capacity, batch_tokens, |_| 0).0, expected);
            assert_eq!(run(long_jobs(seed), capacity, batch_tokens, |tag| tag % 2).0, expected);
        }
    }
}

#[test]
fn a_long_group_is_computed_once_in_a_few_window_pages() {
    let group = Job { stops: Box::new(|_| false), ..job(3000, sampled(3), 300) };
    let capacity = windowed(130, 64, 0);
    assert_eq!(capacity.room(Kept::Window), 16);
    assert_eq!(run(vec![group], capacity, 64, |_| 0).1, 3000 + 3 * 299);
}

#[test]
fn a_next_turn_goes_on_from_the_window_that_the_last_one_left() {
    let (expected, needed) = converse(8, 2000, |_| 0);
    assert_eq!(converse(8, windowed(2000, 64, 60), |_| 0), (expected.clone(), needed));
    let (histories, computed) = converse(8, windowed(2000, 64, 0), |_| 0);
    assert!(histories == expected && computed > needed, "no window page was ever taken away");
}
