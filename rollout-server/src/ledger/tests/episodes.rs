//! What a host says of an episode's turns, and of its own metrics.

use super::*;

fn edited(ticket: &Ticket, edit: impl FnOnce(&mut ScoredDataGroup, &mut Report)) -> PushRequest {
    let mut group = group([0.0, 1.0]);
    let mut report = Report::default();
    edit(&mut group, &mut report);
    let scored = Scored { group: Some(group), report: Some(report) };
    PushRequest { ticket: Some(ticket.clone()), outcome: Some(Pushed::Scored(scored)) }
}

fn a_group_is_as_old_as_its_oldest_turn(store: NewStore) {
    let queue = Queue::started(store, 1, 9);
    let history = queue.train(1, "");
    queue.ok(|l| {
        l.lease(&LeaseRequest { token: "t".into(), step: 2, history: history.clone() }, true)
    });
    queue.ok(|l| l.publish(&PublishRequest { token: "t".into(), weights: Some(weights(2)) }));
    // The tickets of step 3 name the weights of step 2, and those of step 1 could serve them too.
    let tickets = queue.take_all();
    let push = |ticket: &Ticket, first_step| {
        let push = edited(ticket, |group, _| {
            let first = Turn { weights_step: Some(first_step), ..Default::default() };
            group.trajectories[1].turns = vec![first, Turn { start: 1, ..Default::default() }];
        });
        queue.try_(|l| l.push(&push, ""))
    };
    for unfit in [0, 3] {
        assert!(push(&tickets[0], unfit).unwrap_err().to_string().contains("turns.weights_step"));
    }
    assert!(push(&tickets[0], 1).unwrap() && push(&tickets[1], 2).unwrap());
    let results = queue.results(&Round::training(3)).unwrap();
    assert_eq!(Vec::from_iter(results.iter().map(|result| result.weights_step)), [1, 2]);
}

fn a_measure_needs_a_plain_name_a_finite_value_and_one_aggregate(store: NewStore) {
    let queue = Queue::started(store, 0, 9);
    let ticket = &queue.take_all()[0];
    for (name, value, aggregate, is_fit) in [
        ("a b", 1.0, 0, false),
        ("turns", f64::NAN, 0, false),
        ("calls", 1.0, 9, false),
        ("turns", 1.0, 1, false),
        ("turns", 1.0, 0, true),
    ] {
        let first = Measure { name: "turns".into(), value: 2.0, aggregate: 0 };
        let measure = Measure { name: name.into(), value, aggregate };
        let push = edited(ticket, |_, report| report.measures = vec![first, measure]);
        assert_eq!(queue.try_(|l| l.push(&push, "")).is_ok(), is_fit, "{name} = {value}");
    }
}

on_both_stores!(
    a_group_is_as_old_as_its_oldest_turn,
    a_measure_needs_a_plain_name_a_finite_value_and_one_aggregate,
);
