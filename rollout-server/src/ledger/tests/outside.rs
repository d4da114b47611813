//! Groups with no ticket, under our own trainer.

use super::*;
use crate::ledger::{Admission, Client};

fn with_sources(store: NewStore, names: &[&str], max_staleness: u64) -> Queue {
    let mut queue = Queue::new(store, &[], max_staleness);
    let source = |&name: &&str| OutsideSource {
        name: name.into(),
        weight: 1.0,
        temperature: 1.0,
        ..Default::default()
    };
    (queue.plan.outside, queue.plan.batch_size) =
        (names.iter().map(source).collect(), 4 * names.len() as u32);
    queue.start(99)
}

impl Queue {
    pub(super) fn connect(
        &self,
        name: &str,
        group_size: u32,
        min_batch_allocation: f64,
    ) -> Result<u64, String> {
        let client = Client {
            name: name.into(),
            group_size,
            weight: 1.0,
            min_batch_allocation,
            max_token_length: 10,
            ..Default::default()
        };
        match self.ok(|l| l.connect(&client)) {
            Admission::Admitted { id, .. } => Ok(id),
            Admission::Early => Err("early".into()),
            Admission::Unwanted(why) => Err(why),
        }
    }

    fn submit(&self, source: &str, rest: SubmitRequest) -> Result<bool, Error> {
        let request = SubmitRequest {
            source: source.into(),
            group: rest.group.or(Some(group([0.0, 1.0]))),
            ..rest
        };
        self.try_(|l| l.submit(&request))
    }

    fn send(&self, source: &str, groups: usize) {
        (0..groups).for_each(|_| assert!(self.submit(source, SubmitRequest::default()).unwrap()));
    }

    pub(super) fn queue_size(&self, id: u64) -> u64 {
        self.ok(|l| l.outlook()).clients[&id].1.queue_size
    }
}

fn a_quick_source_takes_neither_the_share_nor_the_room_of_a_slow_one(store: NewStore) {
    let mut queue = with_sources(store, &["quick", "slow"], 4);
    queue.settings.budget_mib = 1.try_into().unwrap();
    let [quick, slow] = ["quick", "slow"].map(|name| queue.connect(name, 2, 0.0).unwrap());
    let sent =
        (0..).take_while(|_| queue.submit("quick", SubmitRequest::default()).is_ok()).count();
    assert!(
        (500..1100).contains(&sent) && queue.queue_size(quick) >= 12 && queue.queue_size(slow) == 0
    );
    assert!(matches!(queue.lease(1, ""), Ok(State::Waiting(_))));
    queue.send("slow", 100);
    queue.train(1, "");
    assert_eq!(queue.batch(1), ["quick", "quick", "slow", "slow"]);
    let numbers = queue
        .results(&Round::training(1))
        .unwrap()
        .into_iter()
        .map(|result| result.number as usize);
    assert_eq!(Vec::from_iter(numbers), [0, 1, sent, sent + 1]);
}

fn a_group_of_unknown_age_counts_as_a_step_older_and_is_dropped_when_stale(store: NewStore) {
    let queue = with_sources(store, &["a"], 2);
    queue.send("a", 2);
    let history = queue.train(1, "");
    queue.send("a", 4);
    let history = queue.train(2, &history);
    queue.send("a", 3);
    assert_eq!((queue.counts().dropped_by_reason["stale"], queue.counts().queued), (1, 4));
    queue.train(4, &queue.train(3, &history));
    assert_eq!(queue.results(&Round::training(4)).unwrap()[0].weights_step, 1);
    let future = SubmitRequest { weights_step: Some(5), ..Default::default() };
    assert!(queue.submit("a", future).unwrap_err().to_string().contains("weights_step"));
}

fn a_key_stores_a_group_once_and_is_forgotten_in_time(store: NewStore) {
    let queue = with_sources(store, &["a"], 4);
    let submit =
        || queue.submit("a", SubmitRequest { key: "k\n".into(), ..Default::default() }).unwrap();
    assert_eq!([submit(), submit()], [true, false]);
    queue.clock.set(queue.clock.get() + 3_601_000);
    queue.ok(|l| l.tick());
    assert_eq!(queue.ok(|l| l.records.keys(key::USED_KEYS, 1)).len(), 0);
    assert_eq!((submit(), queue.counts().accepted), (true, 2));
}

fn a_source_that_never_comes_or_dies_is_waited_for_only_so_long(store: NewStore) {
    let queue = with_sources(store, &["a", "b"], 0);
    assert!(queue.connect("c", 2, 0.0).unwrap_err().contains("one of: a, b"));
    queue.send("a", 4);
    assert!(queue.awaited().contains("to connect as `b`"));
    queue.pass_time(35);
    let history = queue.train(1, "");
    assert_eq!(queue.batch(1), ["a"; 4]);

    queue.send("b", 1);
    queue.pass_time(35);
    queue.send("a", 3);
    queue.pass_time(35);
    queue.send("a", 4);
    queue.train(2, &history);
    assert_eq!(queue.batch(2).len(), 4);
}

fn bad_groups_are_refused_by_field_and_cost_nothing(store: NewStore) {
    let queue = with_sources(store, &["a"], 0);
    let large = ScoredDataGroup {
        trajectories: [(); 3].map(|()| group([0.0; 2]).trajectories).concat(),
        ..group([0.0; 2])
    };
    for (source, group, field) in [
        ("a", group([0.0, f32::NAN]), "score"),
        ("a", large, "tokens"),
        ("b", group([0.0, 1.0]), "source"),
    ] {
        let refusal = queue
            .submit(source, SubmitRequest { group: Some(group), ..Default::default() })
            .unwrap_err();
        assert!(matches!(&refusal, Error::Invalid(why) if why.contains(field)), "{refusal}");
    }
    assert_eq!(queue.counts().accepted, 0);
    assert!(matches!(queue.try_(|l| l.reset()), Err(Error::Unworkable(_))));
}

fn a_commit_frees_every_body_but_the_one_on_show(store: NewStore) {
    let queue = with_sources(store, &["a"], 0);
    queue.send("a", 2);
    let history = queue.train(1, "");
    queue.ok(|l| l.commit(&commit_of("t", "step-0", 1, &history, 9)));
    let kept =
        || [0, 1].map(|number| queue.ok(|l| l.records.body(&key::group_body(number))).is_some());
    assert!(kept() == [false, true] && queue.ok(|l| l.latest_example()).is_some());
    queue.send("a", 1);
    assert_eq!(kept(), [false, false]);
}

on_both_stores!(
    a_quick_source_takes_neither_the_share_nor_the_room_of_a_slow_one,
    a_group_of_unknown_age_counts_as_a_step_older_and_is_dropped_when_stale,
    a_key_stores_a_group_once_and_is_forgotten_in_time,
    a_source_that_never_comes_or_dies_is_waited_for_only_so_long,
    bad_groups_are_refused_by_field_and_cost_nothing,
    a_commit_frees_every_body_but_the_one_on_show,
);
