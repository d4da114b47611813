//! Tickets, leases and commits.

use super::*;

fn steps_of(tickets: &[Ticket]) -> Vec<u64> {
    tickets.iter().map(|ticket| ticket.id.clone().unwrap().round.unwrap().step).collect()
}

fn tickets_open_only_as_far_as_staleness_and_the_stage_allow(store: NewStore) {
    assert_eq!(steps_of(&Queue::started(store, 0, 9).take_all()), [1, 1]);
    assert_eq!(steps_of(&Queue::started(store, 2, 9).take_all()), [1, 1, 2, 2, 3, 3]);
    assert_eq!(steps_of(&Queue::started(store, 2, 2).take_all()), [1, 1, 2, 2]);
}

fn a_checkpoint_starts_an_empty_store_where_it_left_off(store: NewStore) {
    let queue = Queue::new(store, &["a"], 1);
    queue.ok(|l| l.attach(&queue.plan, "t"));
    queue.heartbeat();
    let mut request = commit_of("t", "", 100, "h", 200);
    request.checkpoint.as_mut().unwrap().positions.insert("a".into(), 777);
    queue.ok(|l| l.commit(&request));
    let tickets = queue.take_all();
    assert_eq!(steps_of(&tickets), [101, 101, 102, 102]);
    assert_eq!(tickets[0].id.as_ref().unwrap().number, 777);
}

fn a_trace_reaches_the_trainer_and_leaves_the_history_alone(store: NewStore) {
    let [plain, traced] = ["", "00-trace"].map(|trace| {
        let queue = Queue::started(store, 0, 9);
        for ticket in queue.take_all() {
            queue.ok(|l| l.push(&scored(&ticket, [0.0, 1.0]), trace));
        }
        let history = queue.train(1, "");
        assert_eq!(queue.results(&Round::training(1)).unwrap()[0].traceparent, trace);
        history
    });
    assert_eq!(plain, traced);
}

fn a_repeated_push_is_stored_once_even_after_its_step_is_committed(store: NewStore) {
    let queue = Queue::started(store, 0, 9);
    let pushes: Vec<_> = queue.take_all().iter().map(|ticket| scored(ticket, [0.0, 1.0])).collect();
    let answers = [0, 0, 1].map(|index| queue.ok(|l| l.push(&pushes[index], "")));
    assert_eq!(answers, [true, false, true]);
    let history = queue.train(1, "");
    queue.ok(|l| l.commit(&commit_of("t", "step-0", 1, &history, 9)));
    assert!(!queue.ok(|l| l.push(&pushes[0], "")));
    assert_eq!((queue.counts().accepted, queue.counts().trained), (2, 2));
}

fn flat_groups_are_replaced_up_to_a_limit_and_counted(store: NewStore) {
    let queue = Queue::started(store, 0, 9);
    while let tickets @ [_, ..] = &queue.take_all()[..] {
        tickets
            .iter()
            .for_each(|ticket| assert!(queue.ok(|l| l.push(&scored(ticket, [5.0, 5.0]), ""))));
    }
    assert!(matches!(queue.lease(1, ""), Ok(State::Ready(_))));
    let counts = queue.counts();
    assert_eq!((counts.accepted, counts.dropped_by_reason["flat"], counts.leased), (8, 8, 0));
}

fn an_error_is_retried_and_then_fails_the_ticket_without_a_score(store: NewStore) {
    let queue = Queue::started(store, 0, 9);
    let one = TakeRequest { environments: vec!["a".into()], limit: 1, revision: None };
    for _ in 0..3 {
        let ticket = queue.ok(|l| l.take(&one)).remove(0);
        assert_eq!(ticket.id.as_ref().unwrap().number, 0);
        assert_eq!([(); 2].map(|()| queue.ok(|l| l.push(&broken(&ticket), ""))), [true, false]);
    }
    queue.train(1, "");
    let results = queue.results(&Round::training(1)).unwrap();
    let outcomes: Vec<_> = results.iter().map(TicketResult::outcome).collect();
    assert_eq!(outcomes, [Outcome::Failed, Outcome::Filled, Outcome::Filled]);
    assert_eq!((&results[0].reason[..], &results[0].scored), ("the judge is down", &None));
}

fn a_hold_lapses_unless_renewed_and_ends_at_the_timeout_regardless(store: NewStore) {
    let mut queue = Queue::started(store, 0, 9);
    queue.settings.rollout_timeout_seconds = 50.try_into().unwrap();
    let tickets = queue.take_all();
    let renew = |held: &[Ticket]| {
        queue
            .ok(|l| l.heartbeat(&HeartbeatRequest { held: held.into(), ..Default::default() }))
            .lost
    };
    queue.pass_time(20);
    assert!(renew(&tickets[..1]).is_empty());
    queue.pass_time(20);
    assert_eq!(renew(&tickets), [1]);
    queue.pass_time(20);
    assert_eq!(renew(&tickets), [0, 1]);
}

fn bad_groups_are_refused_and_cost_nothing(store: NewStore) {
    let queue = Queue::started(store, 0, 9);
    queue.train(1, "");
    let ticket = queue.take_all().remove(0);
    let stale = Ticket { weights: Some(weights(0)), ..ticket.clone() };
    for (push, field) in
        [(scored(&ticket, [0.0, f32::NAN]), "score"), (scored(&stale, [0.0, 1.0]), "weights")]
    {
        assert!(queue.try_(|l| l.push(&push, "")).unwrap_err().to_string().contains(field));
    }
    assert!(queue.ok(|l| l.push(&scored(&ticket, [0.0, 1.0]), "")));
}

fn a_full_budget_asks_for_a_checkpoint_and_a_commit_frees_everything(store: NewStore) {
    let mut queue = Queue::started(store, 0, 9);
    queue.settings.budget_mib = 1.try_into().unwrap();
    let history = queue.train(2, &queue.train(1, ""));
    assert!(queue.take_all().is_empty());
    assert_eq!(queue.lease(3, &history).unwrap(), State::CheckpointFirst(Done {}));
    let bodies = [1, 2].map(|step| queue.ok(|l| l.result_keys(&Round::training(step)))).concat();
    assert_eq!(bodies.len(), 4);
    queue.ok(|l| l.commit(&commit_of("t", "step-0", 2, &history, 9)));
    assert_eq!(steps_of(&queue.take_all()), [3, 3]);
    assert!(bodies.iter().all(|key| queue.ok(|l| l.records.body(key)).is_none()));
}

fn a_replaced_trainer_is_fenced_and_a_wrong_history_is_caught(store: NewStore) {
    let queue = Queue::started(store, 0, 9);
    let history = queue.train(1, "");
    assert!(matches!(queue.lease(2, "other"), Err(Error::Diverged)));
    assert!(matches!(
        queue.try_(|l| l.commit(&commit_of("t", "other", 1, &history, 9))),
        Err(Error::Diverged)
    ));
    assert_eq!(queue.ok(|l| l.attach(&queue.plan, "new")).committed.unwrap().step(), 0);
    assert!(matches!(
        queue.try_(|l| l.commit(&commit_of("t", "step-0", 1, &history, 9))),
        Err(Error::Fenced)
    ));
}

fn evaluations_go_first_on_their_own_weights_and_enter_no_batch(store: NewStore) {
    let queue = Queue::started(store, 0, 9);
    let request = EvaluateRequest {
        token: "t".into(),
        weights: Some(weights(7)),
        environments: vec!["a".into()],
    };
    assert!(matches!(queue.ok(|l| l.evaluate(&request, true)), State::Waiting(_)));
    let tickets = queue.take_all();
    let pinned: Vec<_> =
        tickets.iter().map(|ticket| ticket.weights.as_ref().unwrap().step).collect();
    assert_eq!(pinned, [7, 7, 7, 0, 0]);
    tickets
        .iter()
        .for_each(|ticket| assert!(queue.ok(|l| l.push(&scored(ticket, [0.0, 1.0]), ""))));
    assert!(matches!(queue.ok(|l| l.evaluate(&request, true)), State::Ready(_)));
    assert_eq!(queue.counts().accepted, 2);
}

fn errand_of(for_each_item: bool) -> ErrandRequest {
    ErrandRequest {
        token: "t".into(),
        weights: Some(weights(0)),
        environments: vec!["a".into()],
        errand: Some(Errand { for_each_item, ..Default::default() }),
    }
}

fn an_errand_is_neither_an_evaluation_nor_a_batch(store: NewStore) {
    for (for_each_item, count) in [(false, 1), (true, PROFILE.training_items as usize)] {
        let queue = Queue::started(store, 0, 0);
        let request = errand_of(for_each_item);
        let State::Waiting(awaited) = queue.ok(|l| l.send_on_errand(&request, true)) else {
            panic!("no ticket has been taken")
        };
        assert_eq!(awaited, "an inference worker");
        let tickets = queue.take_all();
        assert_eq!(tickets.len(), count);
        for mut ticket in tickets {
            let id = ticket.id.as_mut().unwrap();
            assert!(id.work() == rollcage_proto::Work::Errand && ticket.errand == request.errand);
            // As from a host whose copy of the protocol lacks the field.
            id.round.as_mut().unwrap().is_errand = false;
            assert!(queue.ok(|l| l.renew(&ticket)));
            assert!(queue.ok(|l| l.push(&scored(&ticket, [0.0, 1.0]), "")));
        }
        assert!(matches!(queue.ok(|l| l.send_on_errand(&request, true)), State::Ready(_)));
        assert_eq!(queue.counts().accepted, 0);
    }
}

fn a_store_of_format_1_keeps_its_groups_and_takes_the_next_trainers_fingerprint(store: NewStore) {
    let queue = Queue::started(store, 0, 9);
    queue.fill_all();
    queue.ok(|l| l.send_on_errand(&errand_of(false), true));
    queue.ok(|l| l.put(key::FORMAT, &1));
    queue.ok(|l| l.migrate());
    assert!(queue.take_all().is_empty() && queue.counts().queued == 2);

    let worker =
        |model: &str| Worker { url: model.into(), model: model.into(), ..Default::default() };
    queue.ok(|l| l.join(&worker("new")).and_then(|()| l.join(&worker("other"))));
    let plan = |model: &str, seed| Plan { model: model.into(), seed, ..queue.plan.clone() };
    assert!(queue.try_(|l| l.attach(&plan("new", 1), "next")).is_err());
    queue.ok(|l| l.attach(&plan("new", 0), "next"));
    queue.ok(|l| l.migrate());
    assert_eq!(queue.ok(|l| l.workers()), ["new"]);
    let refusal = |plan: Plan| queue.try_(|l| l.attach(&plan, "last")).unwrap_err().to_string();
    assert!(refusal(plan("other", 0)).contains("another model"));
    assert!(refusal(plan("new", 1)).contains("another seed"));
    assert!(refusal(Plan { context_length: 7, ..plan("new", 0) }).contains("and not 7"));
}

fn status_names_what_is_awaited(store: NewStore) {
    let queue = Queue::started(store, 0, 9);
    assert_eq!(queue.awaited(), "an inference worker");
    let stranger = Worker { url: "w".into(), model: "another".into(), ..Default::default() };
    assert!(matches!(queue.try_(|l| l.join(&stranger)), Err(Error::Unworkable(_))));
    queue.ok(|l| l.join(&Worker { url: "w".into(), ..Default::default() }));
    assert_eq!(queue.awaited(), "2 rollouts of step 1");
    queue.hosted.take();
    queue.pass_time(60);
    assert_eq!(queue.awaited(), "an environment host");
}

fn a_store_from_a_later_release_is_refused(store: NewStore) {
    let queue = Queue::new(store, &["a"], 0);
    queue.ok(|l| l.put(key::FORMAT, &(FORMAT + 1)));
    assert!(queue.try_(|l| l.migrate()).unwrap_err().to_string().contains("upgrade"));
}

on_both_stores!(
    tickets_open_only_as_far_as_staleness_and_the_stage_allow,
    a_checkpoint_starts_an_empty_store_where_it_left_off,
    a_trace_reaches_the_trainer_and_leaves_the_history_alone,
    a_repeated_push_is_stored_once_even_after_its_step_is_committed,
    flat_groups_are_replaced_up_to_a_limit_and_counted,
    an_error_is_retried_and_then_fails_the_ticket_without_a_score,
    a_hold_lapses_unless_renewed_and_ends_at_the_timeout_regardless,
    bad_groups_are_refused_and_cost_nothing,
    a_full_budget_asks_for_a_checkpoint_and_a_commit_frees_everything,
    a_replaced_trainer_is_fenced_and_a_wrong_history_is_caught,
    evaluations_go_first_on_their_own_weights_and_enter_no_batch,
    an_errand_is_neither_an_evaluation_nor_a_batch,
    a_store_of_format_1_keeps_its_groups_and_takes_the_next_trainers_fingerprint,
    status_names_what_is_awaited,
    a_store_from_a_later_release_is_refused,
);
