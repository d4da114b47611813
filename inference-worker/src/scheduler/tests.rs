use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rollcage_kernels::Draw;

use super::*;
use crate::job::Member;

/// A model whose answer is a hash of the context as the cache holds it, so any mix-up shows.
struct Hasher {
    slots: BTreeMap<usize, u32>,
    tokens_computed: usize,
}

impl Hasher {
    fn run(&mut self, step: &Step) -> Vec<Drawn> {
        let (mut states, mut tokens) = (Vec::new(), step.tokens.iter());
        for run in &step.runs {
            let slots: Vec<usize> =
                run.context.iter().flat_map(|e| e.slot..e.slot + e.len).collect();
            self.slots.extend(
                slots[slots.len() - run.rows..].iter().copied().zip(tokens.by_ref().copied()),
            );
            let running = slots.iter().scan(1u32, |state, slot| {
                *state = (*state * 31 + self.slots[slot]) % 10_007;
                Some(*state)
            });
            states.extend(running.skip(slots.len() - run.rows));
        }
        self.tokens_computed += step.tokens.len();
        let answer = |(row, question): &(usize, Question)| {
            let token = match question {
                Question::Draw(draw) => (states[*row] + (draw.uniform * 1e4) as u32) % 100,
                Question::Score(target) => target.token,
            };
            Drawn { token, logprob: -((states[*row] + token) as f32), ..Default::default() }
        };
        step.questions.iter().map(answer).collect()
    }
}

fn job(prompt_len: usize, members: Vec<Member>, max_new_tokens: usize) -> Job {
    Job {
        prompt: (0..prompt_len as u32).map(|i| i * 7 % 100).collect(),
        members,
        distribution: Draw { temperature: 1.0, ..Default::default() },
        watcher: None,
        max_new_tokens,
        stops: Box::new(|tokens| tokens.last() == Some(&0)),
    }
}

fn random_jobs(seed: u64) -> Vec<Job> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let one = |number: u64| {
        let members = (0..random.random_range(1..6)).map(|member| match number % 3 {
            0 => Member::given((0..random.random_range(0..90)).collect()),
            _ => Member::sampled(number, member),
        });
        let members = members.collect();
        job(random.random_range(1..100), members, 90)
    };
    (0..8).map(one).collect()
}

/// Each job's trajectories, and the tokens that were computed. Odd and even jobs never mix.
fn run(
    jobs: Vec<Job>,
    pages: usize,
    batch_tokens: usize,
    weights: fn(usize) -> usize,
) -> (BTreeMap<usize, Vec<Trajectory>>, usize) {
    let mut scheduler = Scheduler::new(pages, batch_tokens);
    jobs.into_iter()
        .enumerate()
        .for_each(|(tag, job)| scheduler.add(job, &weights(tag).to_string(), tag));
    let (mut model, mut results) =
        (Hasher { slots: BTreeMap::new(), tokens_computed: 0 }, BTreeMap::new());
    loop {
        results.extend(
            scheduler.retire(|_| false).into_iter().map(|(tag, result)| (tag, result.unwrap())),
        );
        let Some(&oldest) = scheduler.oldest() else { break };
        let step = scheduler.plan(|tag| tag % 2 == oldest % 2);
        assert!((1..=batch_tokens).contains(&step.tokens.len()));
        let answers = model.run(&step);
        scheduler.record(&step, answers);
    }
    assert_eq!(scheduler.pages.available(), pages, "pages leaked");
    assert!(model.slots.keys().all(|&slot| slot < pages * PAGE_TOKENS));
    (results, model.tokens_computed)
}

#[test]
fn results_depend_on_neither_the_cache_nor_the_chunk_size() {
    let mut recomputed = 0;
    for seed in 0..20 {
        let (expected, needed) = run(random_jobs(seed), 1000, 1000, |tag| tag);
        let least = random_jobs(seed).iter().map(least_pages).max().unwrap();
        for (pages, batch_tokens) in [(least, 1000), (least + 3, 7), (20, 50), (1000, 1)] {
            let (results, computed) = run(random_jobs(seed), pages, batch_tokens, |tag| tag);
            assert_eq!(results, expected);
            assert_eq!(run(random_jobs(seed), pages, batch_tokens, |tag| tag % 2).0, expected);
            assert!(computed < 2 * needed, "evictions thrash: {computed} tokens for {needed}");
            recomputed += computed - needed;
        }
    }
    assert!(recomputed > 0, "nothing was ever evicted");
}

#[test]
fn a_groups_prompt_is_computed_once() {
    let group = job(200, (0..16).map(|member| Member::sampled(0, member)).collect(), 5);
    let (results, computed) = run(vec![group], 100, 64, |_| 0);
    let fed_back: usize = results[&0].iter().map(|trajectory| trajectory.tokens.len() - 1).sum();
    assert_eq!(computed, 200 + fed_back);
}

#[test]
fn a_common_start_is_computed_once_for_each_version_of_the_weights() {
    let branches =
        || Vec::from_iter([200, 210, 192].map(|len| job(len, vec![Member::sampled(0, 0)], 1)));
    let (apart, shared) = (run(branches(), 100, 64, |tag| tag), run(branches(), 100, 64, |_| 0));
    assert_eq!((apart.1, shared.1), (602, 200 + (210 - 192) + PAGE_TOKENS));
    assert_eq!(apart.0, shared.0);
}

#[test]
fn a_nan_fails_its_own_job_and_a_cancelled_job_frees_its_pages() {
    let mut scheduler = Scheduler::new(10, 100);
    for tag in 0..3 {
        scheduler.add(job(5, vec![Member::sampled(0, 0)], 9), "", tag);
    }
    let step = scheduler.plan(|_| true);
    scheduler.record(
        &step,
        [f32::NAN, -1.0, -1.0]
            .map(|logprob| Drawn { token: 1, logprob, ..Default::default() })
            .into(),
    );
    assert_eq!(scheduler.retire(|&tag| tag == 1), [(0, Err(NotFinite))]);
    assert_eq!((scheduler.oldest(), scheduler.pages.available()), (Some(&2), 9));
}
