//! Environments that come, go, pause and change.

use super::*;

fn pair(store: NewStore) -> Queue {
    Queue::new(store, &["a", "b"], 0).start(9)
}

fn a_paused_environments_share_passes_on_and_comes_back(store: NewStore) {
    let queue = pair(store);
    queue.ok(|l| l.pause("b", true));
    let history = queue.train(1, "");
    assert_eq!((queue.batch(1), queue.counts().failed_tickets), (vec!["a".to_owned(); 4], 2));
    queue.ok(|l| l.pause("b", false));
    queue.train(3, &queue.train(2, &history));
    assert_eq!(queue.batch(3), ["a", "a", "b", "b"]);
}

fn a_dead_environment_stalls_the_rest_only_for_the_set_time(store: NewStore) {
    let queue = pair(store);
    queue.hosted.borrow_mut().remove("b");
    queue.fill_all();
    queue.pass_time(25);
    assert!(matches!(queue.lease(1, ""), Ok(State::Waiting(_))));
    queue.pass_time(10);
    queue.train(1, "");
    assert_eq!(queue.batch(1), ["a"; 4]);
}

fn the_servers_own_absence_is_held_against_nobody(store: NewStore) {
    let queue = pair(store);
    let held = queue.take_all();
    queue.clock.set(queue.clock.get() + 3_600_000);
    let b = queue.hosted.borrow_mut().remove("b").unwrap();
    queue.pass_time(10);
    queue.host("b", b);
    assert!(
        queue
            .ok(|l| l.heartbeat(&HeartbeatRequest { held: held.clone(), ..Default::default() }))
            .lost
            .is_empty()
    );
    assert_eq!(queue.counts().failed_tickets, 0);
}

fn with_no_other_environment_the_step_waits_and_says_why(store: NewStore) {
    let queue = Queue::started(store, 0, 9);
    queue.ok(|l| l.join(&Worker::default()));
    queue.ok(|l| l.pause("a", true));
    assert_eq!((queue.take_all().len(), &queue.awaited()[..]), (0, "`envctl resume a`"));
    queue.ok(|l| l.pause("a", false));
    queue.train(1, "");
    assert_eq!(queue.counts().failed_tickets, 0);
    assert!(matches!(queue.try_(|l| l.pause("nobody", true)), Err(Error::NotFound(_))));
}

fn a_run_with_no_environment_starts_when_one_is_registered(store: NewStore) {
    let queue = Queue::new(store, &[], 0).start(9);
    assert!(queue.awaited().contains("envctl register"));
    queue.host("misfit", Profile { group_size: 3, ..PROFILE });
    assert!(queue.awaited().contains("does not hold whole groups"));
    queue.host("late", PROFILE);
    queue.train(1, "");
    assert_eq!(queue.batch(1), ["late"; 2]);
}

fn a_latecomer_gets_its_share_and_no_more_and_keeps_its_place_in_its_data(store: NewStore) {
    let queue = Queue::started(store, 0, 99);
    let mut history = (1..=5).fold(String::new(), |history, step| queue.train(step, &history));
    queue.host("late", PROFILE);
    history = queue.train(7, &queue.train(6, &history));
    assert_eq!(queue.batch(7), ["a", "late"]);
    queue.ok(|l| l.unregister("late"));
    history = queue.train(8, &history);
    assert_eq!(queue.batch(8), ["a", "a"]);
    queue.host("late", PROFILE);
    queue.train(10, &queue.train(9, &history));
    assert_eq!(queue.results(&Round::training(10)).unwrap()[1].number, 2);
}

fn new_options_take_over_the_open_tickets(store: NewStore) {
    let queue = Queue::started(store, 0, 9);
    let outdated = TakeRequest {
        revision: Some(queue.ok(|l| l.heartbeat(&Default::default())).revision),
        ..Default::default()
    };
    assert!(!queue.ok(|l| l.is_outdated(&outdated)));
    queue.host("a", Profile { group_size: 4, ..PROFILE });
    assert!(queue.ok(|l| l.is_outdated(&outdated)));
    queue.train(1, "");
    assert_eq!(queue.batch(1), ["a"]);
}

fn a_full_store_asks_for_a_checkpoint_only_if_that_frees_something(store: NewStore) {
    let queue = Queue::started(store, 0, 9);
    queue.ok(|l| l.note_full());
    assert!(matches!(queue.lease(1, ""), Ok(State::Waiting(what)) if what.contains("maxmemory")));
    let history = queue.train(1, "");
    assert_eq!(queue.lease(2, &history).unwrap(), State::CheckpointFirst(Done {}));
    queue.ok(|l| l.commit(&commit_of("t", "step-0", 1, &history, 9)));
    assert!(
        matches!(queue.lease(2, &history), Ok(State::Waiting(what)) if !what.contains("maxmemory"))
    );
}

fn a_host_takes_its_own_tickets_in_order_whatever_the_names(store: NewStore) {
    // In a key, `a-b` comes before `a`.
    let names = ["a", "a-b", "a_", "ab", "b"];
    for subset in 0..1 << names.len() {
        let queue = Queue::new(store, &names, 1).start(2);
        let own = names.iter().enumerate().filter(|(at, _)| subset >> at & 1 == 1);
        let environments = Vec::from_iter(own.map(|(_, name)| name.to_string()));
        let mut expected = queue.ok(|l| l.records.keys(key::OPEN, usize::MAX));
        expected.retain(|key| environments.iter().any(|name| name == key::environment_of(key)));
        assert_eq!(expected.len(), 4 * environments.len());
        let request = TakeRequest { environments, limit: 3, revision: None };
        for wanted in expected.chunks(3).chain([&[][..]]) {
            let tickets = queue.ok(|l| l.take(&request));
            let taken = tickets.iter().map(|ticket| key::open(ticket.id.as_ref().unwrap()));
            assert_eq!(Vec::from_iter(taken), wanted);
        }
    }
}

on_both_stores!(
    a_host_takes_its_own_tickets_in_order_whatever_the_names,
    a_paused_environments_share_passes_on_and_comes_back,
    a_dead_environment_stalls_the_rest_only_for_the_set_time,
    the_servers_own_absence_is_held_against_nobody,
    with_no_other_environment_the_step_waits_and_says_why,
    a_run_with_no_environment_starts_when_one_is_registered,
    a_latecomer_gets_its_share_and_no_more_and_keeps_its_place_in_its_data,
    new_options_take_over_the_open_tickets,
    a_full_store_asks_for_a_checkpoint_only_if_that_frees_something,
);
