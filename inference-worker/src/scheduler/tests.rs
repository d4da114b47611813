use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rollcage_kernels::{Draw, Drawn, Routing};

use super::*;
use crate::job::Member;

mod states;
mod windows;

/// The tokens that the model's windowed layer sees.
const WINDOW: usize = 40;
const ROUTING: Routing = Routing { layers: 1, experts: 10_007, chosen: 1 };

/// A model whose answer is a hash of the context as the cache holds it, so any mix-up shows.
#[derive(Default)]
struct Hasher {
    slots: BTreeMap<usize, u32>,
    /// The cache of its windowed layer, which holds the hashes.
    window_slots: BTreeMap<usize, u32>,
    /// The slots of its recurrent layer, which hold the hashes too.
    states: BTreeMap<usize, u32>,
    tokens_computed: usize,
}

impl Hasher {
    fn run(&mut self, step: &Step) -> Decoded {
        let in_window = |slot: usize| match &step.window_pages {
            Some(pages) => pages[slot / PAGE_TOKENS] * PAGE_TOKENS + slot % PAGE_TOKENS,
            None => slot,
        };
        let mut tokens = step.tokens.iter();
        // For each row, the slots in its window.
        let mut windows = Vec::new();
        // A token's route is its hash.
        let mut routes = Vec::new();
        states::assert_independent(&step.carries);
        for (index, run) in step.runs.iter().enumerate() {
            let carry = step.carries.get(index);
            let slots = Vec::from_iter(run.context.iter().flat_map(|e| e.slot..e.slot + e.len));
            let first = slots.len() - run.rows;
            self.slots.extend(slots[first..].iter().copied().zip(tokens.by_ref().copied()));
            let mut state = 1;
            for (position, &slot) in slots.iter().enumerate() {
                if let Some(carry) = carry.filter(|_| position == first) {
                    assert_eq!(carry.from.map_or(1, |from| self.states[&from]), state);
                    assert_eq!(carry.rows, run.rows);
                }
                state = (state * 31 + self.slots[&slot]) % 10_007;
                if position >= first {
                    let saves = carry.iter().flat_map(|carry| &carry.saves);
                    let due = saves.filter(|save| first + save.after == position + 1);
                    self.states.extend(due.map(|save| (save.slot, state)));
                    routes.push(state as u16);
                    self.window_slots.insert(in_window(slot), state);
                    windows.push(slots[(position + 1).saturating_sub(WINDOW)..=position].to_vec());
                }
            }
        }
        // As on a device, a layer writes for all rows before it reads for any.
        let hash =
            |state, slot: &usize| (state * 31 + self.window_slots[&in_window(*slot)]) % 10_007;
        let states = Vec::from_iter(windows.iter().map(|slots| slots.iter().fold(1, hash)));
        self.tokens_computed += step.tokens.len();
        let answer = |(row, question): &(usize, Question)| {
            let token = match question {
                Question::Draw(draw) => (states[*row] + (draw.uniform * 1e4) as u32) % 100,
                Question::Score(target) => target.token,
            };
            Drawn { token, logprob: -((states[*row] + token) as f32), ..Default::default() }
        };
        Decoded { drawn: step.questions.iter().map(answer).collect(), routes }
    }
}

impl From<usize> for Capacity {
    fn from(pages: usize) -> Self {
        Self { pages, routing: Some(ROUTING), ..Self::default() }
    }
}

/// Of a scheduler that has finished all its requests.
fn assert_kept_to(capacity: Capacity, scheduler: &Scheduler<usize>, model: &Hasher) {
    let window_pages = capacity.room(Kept::Window);
    let states = capacity.room(Kept::State);
    let all = Need { pages: capacity.pages, window_pages, states };
    assert!(scheduler.pages.can_meet(all), "pages leaked");
    assert!(model.slots.keys().all(|&slot| slot < capacity.pages * PAGE_TOKENS));
    assert!(model.window_slots.keys().all(|&slot| slot < window_pages * PAGE_TOKENS));
    assert!(model.states.keys().all(|&slot| slot < states));
}

fn job(prompt_len: usize, members: Vec<Member>, max_new_tokens: usize) -> Job {
    Job {
        prompt: (0..prompt_len as u32).map(|i| i * 7 % 100).collect(),
        members,
        distribution: Draw { temperature: 1.0, ..Default::default() },
        watcher: None,
        wants_routes: true,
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

/// Each job's trajectories, and the tokens that were computed.
fn run(
    jobs: Vec<Job>,
    capacity: impl Into<Capacity>,
    batch_tokens: usize,
    weights: fn(usize) -> usize,
) -> (BTreeMap<usize, Vec<Trajectory>>, usize) {
    let capacity = capacity.into();
    let mut scheduler = Scheduler::new(capacity, batch_tokens);
    jobs.into_iter()
        .enumerate()
        .for_each(|(tag, job)| scheduler.add(vec![job], &weights(tag).to_string(), tag));
    let (mut model, mut results) = (Hasher::default(), BTreeMap::new());
    loop {
        results.extend(
            scheduler.retire(|_| false).into_iter().map(|(tag, result)| (tag, result.unwrap())),
        );
        let Some((step, &leader)) = scheduler.plan() else { break };
        let mut askers = step.askers.iter().map(|(address, _)| &scheduler.queue[address.request]);
        assert!(askers.all(|request| weights(request.tag) == weights(leader)));
        assert!((1..=batch_tokens).contains(&step.tokens.len()));
        let answers = model.run(&step);
        scheduler.record(&step, answers);
    }
    assert_kept_to(capacity, &scheduler, &model);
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
fn each_token_has_the_route_that_led_to_it_and_the_first_reply_the_prompt_s_too() {
    let group = || job(70, sampled(3), 9);
    let (results, _) = run(vec![group(), group()], 100, 16, |_| 0);
    for (member, reply) in results.values().flat_map(|replies| replies.iter().enumerate()) {
        let read = [&group().prompt, &reply.tokens[..reply.tokens.len() - 1]].concat();
        let hashes = read.iter().scan(1, |hash, token| {
            *hash = (*hash * 31 + token) % 10_007;
            Some(ROUTING.encode(&[*hash as u16]))
        });
        assert_eq!(reply.routes, Vec::from_iter(hashes.skip(if member == 0 { 0 } else { 69 })));
    }
}

#[test]
fn a_common_start_is_computed_once_for_each_version_of_the_weights() {
    let branches =
        || Vec::from_iter([200, 210, 192].map(|len| job(len, vec![Member::sampled(0, 0)], 1)));
    let (apart, shared) = (run(branches(), 100, 64, |tag| tag), run(branches(), 100, 64, |_| 0));
    assert_eq!((apart.1, shared.1), (602, 200 + 10 + 1));
    assert_eq!(apart.0, shared.0);
}

/// Four turns of each of `episodes`, after one prompt. Gives their tokens, and how many were computed.
fn converse(
    episodes: u64,
    capacity: impl Into<Capacity>,
    weights: fn(usize) -> usize,
) -> (Vec<Vec<u32>>, usize) {
    let capacity = capacity.into();
    let mut scheduler = Scheduler::new(capacity, 64);
    let mut model = Hasher::default();
    let mut histories = vec![job(45, Vec::new(), 0).prompt; episodes as usize];
    for turn in 0..4 {
        for (episode, history) in histories.iter().enumerate() {
            let length = 1 + (17 * episode + 29 * turn) % 70;
            let next = Job {
                prompt: history.clone(),
                stops: Box::new(move |tokens| tokens.len() == length),
                // The longer replies are cut short.
                ..job(0, vec![Member::sampled(episode as u64, turn as u64)], 50)
            };
            scheduler.add(vec![next], &weights(turn).to_string(), episode);
        }
        while let Some((step, _)) = scheduler.plan() {
            scheduler.record(&step, model.run(&step));
            for (episode, result) in scheduler.retire(|_| false) {
                histories[episode].extend(&result.unwrap()[0].tokens);
                // What a tool answers.
                histories[episode].extend((0..5 + episode as u32).map(|token| token + 100));
            }
        }
    }
    assert_kept_to(capacity, &scheduler, &model);
    (histories, model.tokens_computed)
}

#[test]
fn a_reply_is_not_computed_again_in_the_next_turn() {
    for episodes in [1, 8] {
        let (expected, from_scratch) = converse(episodes, 2000, |turn| turn);
        let (histories, computed) = converse(episodes, 2000, |_| 0);
        let distinct = 45 + histories.iter().map(|history| history.len() - 45).sum::<usize>();
        assert_eq!(histories, expected);
        assert!(computed <= distinct && from_scratch > 2 * distinct, "{computed} of {distinct}");
        for cramped in [12, 13, 16, 40, 100] {
            assert_eq!(converse(episodes, cramped, |_| 0).0, expected);
        }
    }
}

fn sampled(count: u64) -> Vec<Member> {
    (0..count).map(|member| Member::sampled(0, member)).collect()
}

#[test]
fn a_request_of_several_prompts_gets_what_each_would_alone() {
    for seed in 0..5 {
        let (apart, _) = run(random_jobs(seed), 1000, 1000, |_| 0);
        let mut scheduler = Scheduler::new(9.into(), 8);
        scheduler.add(random_jobs(seed), "", 0);
        let together = run_until_one_ends(&mut scheduler, usize::MAX).unwrap().1;
        assert_eq!(together, Vec::from_iter(apart.into_values().flatten()));
    }
}

/// The tag and the trajectories of the first request to end, if one does within `steps`.
fn run_until_one_ends(
    scheduler: &mut Scheduler<usize>,
    steps: usize,
) -> Option<(usize, Vec<Trajectory>)> {
    let mut model = Hasher::default();
    for _ in 0..steps {
        if let Some((tag, result)) = scheduler.retire(|_| false).pop() {
            return Some((tag, result.unwrap()));
        }
        let (step, _) = scheduler.plan().unwrap();
        scheduler.record(&step, model.run(&step));
    }
    None
}

#[test]
fn a_small_request_is_not_kept_waiting_by_large_ones() {
    let long = |members| Job { stops: Box::new(|_| false), ..job(5, sampled(members), 60) };
    let one_prompt = || vec![long(4096)];
    let many_prompts = || Vec::from_iter((0..256).map(|_| long(16)));
    // Alone, the small request takes 4 steps and a large one 1,900 or more.
    for (what, large, pages, weights, steps) in [
        ("rows", vec![one_prompt()], 1000, "", 8),
        ("rows, to many prompts", vec![many_prompts()], 1000, "", 8),
        ("the adapter", vec![one_prompt()], 1000, "other", 24),
        ("pages", vec![one_prompt()], 20, "", 8),
        ("a crowd", Vec::from_iter((0..8).map(|_| one_prompt())), 1000, "", 150),
    ] {
        let mut scheduler = Scheduler::new(pages.into(), 128);
        for jobs in large {
            scheduler.add(jobs, "", 0);
        }
        scheduler.add(vec![job(9, sampled(2), 4)], weights, 1);
        let first = run_until_one_ends(&mut scheduler, steps);
        assert_eq!(first.map(|(tag, _)| tag), Some(1), "starved of {what}");
    }
}

#[test]
fn a_bad_answer_fails_its_own_request_and_a_cancelled_one_frees_its_pages() {
    let mut scheduler = Scheduler::new(10.into(), 100);
    for tag in 0..4 {
        scheduler.add(vec![job(5, sampled(1), 9)], "", tag);
    }
    scheduler.queue[3].kept_ids = MAX_KEPT_IDS;
    let (step, _) = scheduler.plan().unwrap();
    let answer = |logprob| Drawn { token: 1, logprob, kept: Some(vec![1]), ranking: None };
    let drawn = [f32::NAN, -1.0, -1.0, -1.0].map(answer).into();
    scheduler.record(&step, Decoded { drawn, routes: vec![0; step.tokens.len()] });
    assert_eq!(
        scheduler.retire(|&tag| tag == 1),
        [(0, Err(Failure::NotFinite)), (3, Err(Failure::TooManyKept))]
    );
    assert_eq!((scheduler.len(), scheduler.pages.available()), (1, 9));
    assert_eq!(scheduler.plan().unwrap().1, &2);
}
