//! Batches for an Atropos trainer.

use super::*;
use crate::ledger::{Arrival, Payload, Pulled, Puller};

fn registered(store: NewStore, batch_size: u32) -> Queue {
    let queue = Queue::new(store, &[], 0);
    assert!(matches!(queue.ok(|l| l.pull()), Pulled::Refused(_)));
    queue.ok(|l| l.register_puller(batch_size, &Puller { step: 5, ..Default::default() }, "run"));
    assert_eq!(queue.connect("early", 2, 0.0), Err("early".into()));
    assert!(queue.pull().is_err());
    queue
}

impl Queue {
    /// Each body is its label.
    fn post(&self, id: u64, groups: &[(&str, u32)]) {
        let arrival = |&(label, sequences): &(&str, u32)| Arrival {
            source: format!("#{id}"),
            sequences,
            payload: Payload::Atropos(label.into()),
            weights_step: None,
        };
        self.ok(|l| l.accept(&Vec::from_iter(groups.iter().map(arrival))));
    }

    /// The labels, with `*` for a group of one of our environments; or what is awaited.
    fn pull(&self) -> Result<String, String> {
        let label = |body: Vec<u8>| {
            if body[0] == b'{' { "*".into() } else { String::from_utf8(body).unwrap() }
        };
        match self.ok(|l| l.pull()) {
            Pulled::Batch(groups) => Ok(groups.into_iter().map(label).collect()),
            Pulled::Nothing(awaited, _) => Err(awaited),
            Pulled::Refused(why) => panic!("{why}"),
        }
    }
}

fn batches_are_exact_and_oldest_first_whatever_the_sizes(store: NewStore) {
    let queue = registered(store, 8);
    let id = queue.connect("a", 4, 0.0).unwrap();
    queue.post(
        id,
        &[("a", 3), ("b", 4), ("c", 4), ("d", 4), ("e", 1), ("f", 3), ("g", 3), ("h", 3)],
    );
    assert_eq!([queue.pull().unwrap(), queue.pull().unwrap()], ["bc", "ade"]);
    assert!(queue.pull().unwrap_err().contains("sizes {3} do not"));
    assert_eq!(
        (
            queue.ok(|l| l.outlook()).stranger.current_step,
            queue.counts().trained,
            queue.counts().queued
        ),
        (7, 5, 3)
    );
}

fn a_minimum_share_is_kept_until_its_environment_dies_and_again_when_it_polls(store: NewStore) {
    let queue = registered(store, 8);
    let [rare, common] = [0.3, 0.0].map(|minimum| queue.connect("e", 2, minimum).unwrap());
    queue.post(common, &[("c", 2); 20]);
    assert!(queue.pull().unwrap_err().contains("min_batch_allocation"));
    queue.post(rare, &[("R", 2)]);
    assert_eq!(queue.pull().unwrap(), "cccR");
    queue.pass_time(35);
    assert_eq!(queue.pull().unwrap(), "cccc");
    queue.ok(|l| l.note_polls(&[rare]));
    assert!(queue.pull().is_err());
    assert_eq!([rare, 9].map(|id| queue.ok(|l| l.disconnect(id))), [true, false]);
    assert_eq!(queue.pull().unwrap(), "cccc");
}

fn the_throttle_has_atroposs_numbers(store: NewStore) {
    let queue = registered(store, 16);
    let (a, b) = (queue.connect("a", 2, 0.25).unwrap(), queue.connect("b", 8, 0.0).unwrap());
    assert_eq!(queue.ok(|l| l.outlook()).clients[&a].1.max_group_size, 1);
    queue.post(a, &[("a", 2); 5]);
    queue.post(b, &[("b", 8)]);
    let numbers = |id| {
        let throttle = queue.ok(|l| l.outlook()).clients[&id].1;
        (
            throttle.queue_size,
            throttle.self_queue_size,
            throttle.max_group_size,
            throttle.env_weight,
            throttle.unallocated_fraction,
        )
    };
    assert_eq!([numbers(a), numbers(b)], [(9, 5, 8, 0.5, 0.75), (2, 1, 8, 0.5, 0.75)]);
}

fn our_environments_fill_a_pullers_batches_and_share_them_with_its_own(store: NewStore) {
    let queue = registered(store, 8);
    queue.host("ours", PROFILE);
    let tickets = queue.take_all();
    assert_eq!(tickets.len(), 8);
    let flat = scored(&tickets[0], [1.0, 1.0]);
    assert_eq!([(); 2].map(|()| queue.ok(|l| l.push(&flat, ""))), [true, false]);
    tickets[1..]
        .iter()
        .for_each(|ticket| assert!(queue.ok(|l| l.push(&scored(ticket, [0.0, 1.0]), ""))));
    assert_eq!((queue.pull().unwrap(), queue.take_all().len()), ("****".into(), 5));

    let theirs = queue.connect("theirs", 2, 0.0).unwrap();
    assert!(queue.pull().is_err());
    queue.post(theirs, &[("t", 2); 9]);
    assert_eq!((queue.pull().unwrap(), queue.queue_size(theirs)), ("**tt".into(), 7));
    let Counts { accepted, queued, trained, dropped, .. } = queue.counts();
    assert_eq!((accepted, dropped), (queued + trained + dropped, 1));
}

fn a_reset_clears_everything_and_lets_our_trainer_in(store: NewStore) {
    let queue = registered(store, 8);
    queue.host("ours", PROFILE);
    queue.post(queue.connect("a", 2, 0.0).unwrap(), &[("a", 2)]);
    assert!(matches!(queue.try_(|l| l.attach(&queue.plan, "t")), Err(Error::Unworkable(_))));
    queue.ok(|l| l.reset());
    let mut left = queue.ok(|l| l.records.keys("", 99));
    let of_hosts = [key::HOSTS, key::HOST_REPORTS, key::EDITIONS, key::LAST_EDITION];
    left.retain(|key| !of_hosts.iter().any(|prefix| key.starts_with(prefix)));
    assert_eq!(left, ["clock", "environment/ours", "revision"]);
    assert_eq!(queue.ok(|l| l.records.body(&key::group_body(0))), None);
    queue.start(9).train(1, "");
}

on_both_stores!(
    batches_are_exact_and_oldest_first_whatever_the_sizes,
    a_minimum_share_is_kept_until_its_environment_dies_and_again_when_it_polls,
    the_throttle_has_atroposs_numbers,
    our_environments_fill_a_pullers_batches_and_share_them_with_its_own,
    a_reset_clears_everything_and_lets_our_trainer_in,
);
