//! Items that rest, and held-out items with several replies.

use super::*;

fn number(ticket: &Ticket) -> u64 {
    ticket.id.as_ref().unwrap().number
}

fn an_item_that_stays_flat_rests_longer_each_time_until_it_is_not(store: NewStore) {
    const ITEMS: u64 = 4;
    let queue = Queue::new(store, &["a"], 0);
    queue.host("a", Profile { training_items: ITEMS, max_rest_epochs: 5, ..PROFILE });
    let queue = queue.start(100);
    let (mut history, mut epochs_seen, mut passed_over) = (String::new(), Vec::new(), 0);
    for step in 1..=32 {
        while let tickets @ [_, ..] = &queue.take_all()[..] {
            for ticket in tickets {
                let (epoch, place) = (number(ticket) / ITEMS, number(ticket) % ITEMS);
                let scores = vec![f32::from(place == 0 && epoch != 14), 1.0];
                let mut push = scored(ticket, [scores[0], scores[1]]);
                if let Some(Pushed::Scored(scored)) = &mut push.outcome {
                    scored.report = Some(Report { scores, ..Default::default() });
                }
                queue.ok(|l| l.push(&push, ""));
                epochs_seen.extend((place == 0).then_some(epoch));
            }
        }
        history = queue.train(step, &history);
        let results = queue.results(&Round::training(step)).unwrap();
        passed_over += results.iter().map(|result| result.passed_over).sum::<u32>();
        let previous = format!("step-{}", step - 1);
        queue.ok(|l| l.commit(&commit_of("t", &previous, step, &history, 100)));
    }
    assert_eq!(epochs_seen, [0, 3, 8, 14, 15, 18]);
    assert_eq!(passed_over, 2 + 4 + 5 + 2 + 2);
}

fn each_reply_to_a_held_out_item_has_a_ticket_and_its_result_names_the_item(store: NewStore) {
    let queue = Queue::new(store, &["a"], 0);
    queue.host("a", Profile { eval_samples: 2, ..PROFILE });
    let queue = queue.start(0);
    let request = EvaluateRequest {
        token: "t".into(),
        weights: Some(weights(0)),
        environments: vec!["a".into()],
    };
    queue.ok(|l| l.evaluate(&request, false));
    let tickets = queue.take_all();
    assert_eq!(Vec::from_iter(tickets.iter().map(number)), [0, 1, 2, 3, 4, 5]);
    tickets
        .iter()
        .for_each(|ticket| assert!(queue.ok(|l| l.push(&scored(ticket, [0.0, 1.0]), ""))));
    let results = queue.results(tickets[0].id.as_ref().unwrap().round.as_ref().unwrap()).unwrap();
    assert_eq!(Vec::from_iter(results.iter().map(|result| result.number)), [0, 0, 1, 1, 2, 2]);
}

on_both_stores!(
    an_item_that_stays_flat_rests_longer_each_time_until_it_is_not,
    each_reply_to_a_held_out_item_has_a_ticket_and_its_result_names_the_item,
);
