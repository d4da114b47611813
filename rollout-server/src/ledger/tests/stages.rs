//! Phases, limits on items, and questions to a person.

use super::*;

fn numbers(tickets: &[Ticket]) -> Vec<String> {
    tickets
        .iter()
        .flat_map(|ticket| &ticket.id)
        .map(|id| format!("{}{}", id.environment, id.number))
        .collect()
}

fn a_stage_sets_the_batch_and_its_givers_and_items_are_counted_from_its_start(store: NewStore) {
    let queue = Queue::new(store, &["a", "b"], 9);
    queue.host("a", Profile { max_groups: 5, ..PROFILE });
    queue.ok(|l| l.attach(&queue.plan, "t"));
    queue.heartbeat();
    let stage = |first| {
        Some(Stage {
            last_step: 0,
            batch_size: 6,
            resting: vec!["b".into()],
            first_numbers: [("a".into(), first)].into(),
            goes_on: true,
        })
    };
    queue.ok(|l| l.commit(&CommitRequest { stage: stage(0), ..commit_of("t", "", 0, "", 9) }));
    let tickets = queue.take_all();
    assert_eq!(numbers(&tickets), ["a0", "a1", "a2", "a3", "a4"]);
    // Neither a flat group nor one with nothing in it is replaced, once there are no more items.
    let empty = Pushed::Scored(Scored { group: None, report: Some(Report::default()) });
    queue.ok(|l| {
        l.push(&PushRequest { ticket: Some(tickets[0].clone()), outcome: Some(empty.clone()) }, "")
    });
    tickets[1..]
        .iter()
        .for_each(|ticket| assert!(queue.ok(|l| l.push(&scored(ticket, [1.0, 1.0]), ""))));
    let history = queue.train(2, &queue.train(1, ""));
    assert!(matches!(queue.lease(3, &history), Ok(State::Exhausted(_))));
    assert_eq!((queue.counts().accepted, queue.counts().failed_tickets), (4, 0));

    queue.ok(|l| {
        l.commit(&CommitRequest { stage: stage(5), ..commit_of("t", "step-0", 2, &history, 3) })
    });
    assert_eq!(numbers(&queue.take_all()), ["a5", "a6", "a7"]);
}

fn a_question_waits_only_for_someone_who_is_there_and_its_reply_is_kept(store: NewStore) {
    let queue = Queue::started(store, 0, 9);
    let tickets = queue.take_all();
    let question = |number| Question {
        ticket: tickets[0].id.clone(),
        number,
        timeout_seconds: 20,
        ..Default::default()
    };
    let ask = |number| queue.ok(|l| l.ask(&question(number)));
    let answer = |number| {
        queue.ok(|l| {
            l.answer(&AnswerRequest { question: Some(question(number)), reply: " y\r".into() })
        })
    };
    assert_eq!(ask(0), Some(String::new()), "nobody is listening");

    assert_eq!((queue.ok(|l| l.listen()), ask(1), ask(2)), (None, None, None));
    assert_eq!(
        (queue.ok(|l| l.listen()), queue.awaited()),
        (Some(question(1)), "a person's feedback".into())
    );
    assert_eq!([answer(1), answer(1)], [true, false]);
    queue.pass_time(20);
    assert_eq!((queue.ok(|l| l.listen()), ask(2), answer(2)), (None, Some(String::new()), false));

    queue.ok(|l| l.attach(&queue.plan, "t"));
    assert_eq!((ask(1), ask(3)), (Some("y".into()), None));
    queue.pass_time(15);
    queue.ok(|l| l.attach(&queue.plan, "t"));
    queue.ok(|l| l.listen());
    queue.pass_time(10);
    assert_eq!(ask(3), None, "a resumed run asks with its whole timeout");
    queue.ok(|l| l.attach(&queue.plan, "t"));
    assert_eq!((answer(3), ask(3)), (true, Some("y".into())), "it was on the screen all along");
    queue.pass_time(40);
    assert_eq!(ask(4), Some(String::new()), "the listener has gone");

    let history = queue.train(1, "");
    queue.ok(|l| l.commit(&commit_of("t", "step-0", 1, &history, 9)));
    assert!(queue.ok(|l| Ok(l.records.keys(key::REPLIES, 1)?.is_empty()
        && l.records.keys(key::QUESTIONS, 1)?.is_empty())));
}

on_both_stores!(
    a_stage_sets_the_batch_and_its_givers_and_items_are_counted_from_its_start,
    a_question_waits_only_for_someone_who_is_there_and_its_reply_is_kept,
);
