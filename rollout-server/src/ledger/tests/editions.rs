//! A host that is told only what has changed.

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::ledger::editions::KEPT_EDITIONS;

fn worker(url: &str) -> Worker {
    Worker { url: url.into(), ..Default::default() }
}

impl Queue {
    fn news_since(&self, edition: &str) -> HeartbeatResponse {
        let request = HeartbeatRequest { edition: edition.into(), ..Default::default() };
        self.ok(|l| l.heartbeat(&request))
    }

    /// Does any one thing that might change what hosts are told. Some are refused.
    fn disturb(&self, random: &mut ChaCha8Rng) {
        let mut pick = |choices: &[&str]| choices.choose(random).unwrap().to_string();
        let name = pick(&["a", "a-b", "ab", "c"]);
        let environment =
            Environment { name: name.clone(), options_json: pick(&["1", "2"]), kind: "k".into() };
        let worker = Worker {
            url: pick(&["w1", "w2", "w3", "w4"]),
            model: pick(&["", "", "other"]),
            pool: pick(&["", "", "teacher"]),
            chat_template: pick(&["", "", "other"]),
        };
        let data_digest = pick(&["one", "two"]);
        let outcome = match random.random_bool(0.8) {
            true => loaded::Outcome::Profile(PROFILE),
            false => loaded::Outcome::Error("it broke".into()),
        };
        let loaded = self.news_since("").registrations.choose(random).map(|chosen| Loaded {
            name: chosen.environment.clone().unwrap().name,
            revision: chosen.revision,
            outcome: Some(outcome),
            data_digest,
        });
        let heartbeat = HeartbeatRequest { loaded: Vec::from_iter(loaded), ..Default::default() };
        let offer = OfferRequest { token: "t".into(), environments: vec![environment.clone()] };
        let deed = random.random_range(0..100);
        if (75..88).contains(&deed) {
            return self.pass_time(random.random_range(1..25));
        }
        let outcome = self.try_(|l| match deed {
            0..15 => l.register(&environment),
            15..22 => l.unregister(&name),
            22..45 => l.heartbeat(&heartbeat).map(drop),
            45..68 => l.join(&worker),
            68..75 => l.leave(&worker),
            88..92 => l.offer(&offer),
            92..94 => l.attach(&self.plan, "t").map(drop),
            94..97 => l.reset(),
            97 => l.start_listening(),
            _ => l.pause(&name, true),
        });
        assert!(!matches!(outcome, Err(Error::Storage(_))), "{outcome:?}");
    }
}

fn changes_always_add_up_to_the_whole_answer(store: NewStore) {
    let mut partial_answers = 0;
    for seed in 0..if store().is_shared() { 3 } else { 20 } {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let queue = Queue::new(store, &[], 0);
        // One host hears every change by itself, and the other several at once.
        let mut views = [1.0, 0.2].map(|chance| (HeartbeatResponse::default(), chance));
        for turn in 0..200 {
            queue.disturb(&mut random);
            for (view, chance) in &mut views {
                if random.random_bool(*chance) {
                    let answer = queue.news_since(&view.edition);
                    partial_answers += u32::from(answer.changes.is_some());
                    view.update(answer);
                    assert_eq!(*view, queue.news_since(""), "seed {seed}, turn {turn}");
                }
            }
        }
    }
    assert!(partial_answers > 500, "{partial_answers}");
}

fn signs_of_life_are_no_news_and_one_change_is_told_alone(store: NewStore) {
    let queue = Queue::new(store, &["a", "b"], 0).start(1);
    queue.ok(|l| l.join(&worker("old")));
    let known = queue.news_since("");
    queue.pass_time(20);
    queue.ok(|l| l.join(&worker("old")));
    let nothing = HeartbeatResponse {
        changes: Some(Changes::default()),
        edition: known.edition.clone(),
        revision: known.revision,
        ..Default::default()
    };
    assert_eq!(queue.news_since(&known.edition), nothing);

    queue.ok(|l| l.join(&worker("new")));
    let news = queue.news_since(&known.edition);
    assert_eq!(news.workers, ["new"]);
    assert!(news.registrations.is_empty());
}

fn an_edition_that_is_too_old_or_of_another_history_gets_the_whole_answer(store: NewStore) {
    let [queue, twin] = [(); 2].map(|()| Queue::new(store, &["a"], 0));
    let first = queue.news_since("").edition;
    let beyond = format!("{}-0", u64::MAX);
    for unknown in [&twin.news_since("").edition, "-", "nonsense", &beyond] {
        assert_eq!(queue.news_since(unknown), queue.news_since(""));
    }
    queue.ok(|l| (1..KEPT_EDITIONS).try_for_each(|number| l.join(&worker(&number.to_string()))));
    assert!(queue.news_since(&first).changes.is_some());
    queue.ok(|l| l.join(&worker("last")));
    assert_eq!(queue.news_since(&first), queue.news_since(""));
    let kept = queue.ok(|l| l.records.keys(key::EDITIONS, usize::MAX));
    assert_eq!(kept.len() as u64, KEPT_EDITIONS);
}

on_both_stores!(
    changes_always_add_up_to_the_whole_answer,
    signs_of_life_are_no_news_and_one_change_is_told_alone,
    an_edition_that_is_too_old_or_of_another_history_gets_the_whole_answer,
);
