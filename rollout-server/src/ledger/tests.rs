//! The protocol's rules, one by one, and the harness that the simulation shares.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rollcage_proto::v1::progress::State;
use rollcage_proto::v1::push_request::Outcome as Pushed;
use rollcage_proto::v1::ticket_result::Outcome;
use rollcage_proto::v1::*;

use super::rounds::training_round;
use super::{Ledger, apply, key};
use crate::store::EmbeddedStore;
use crate::{Error, QueueSettings};

pub(super) struct Queue {
    store: EmbeddedStore,
    pub(super) settings: QueueSettings,
    clock: Arc<AtomicU64>,
    pub(super) plan: Plan,
}

pub(super) fn weights(step: u64) -> Version {
    Version { number: 0, step, digest: format!("{step:064}") }
}

pub(super) fn commit_of(
    token: &str,
    previous: &str,
    step: u64,
    history: &str,
    stage_end: u64,
) -> CommitRequest {
    let checkpoint = Checkpoint {
        name: format!("step-{step}"),
        weights: Some(weights(step)),
        history: history.into(),
        ..Default::default()
    };
    CommitRequest {
        token: token.into(),
        previous: previous.into(),
        checkpoint: Some(checkpoint),
        stage_end,
    }
}

pub(super) fn scored(ticket: &Ticket, scores: [f32; 2]) -> PushRequest {
    let trajectory = |score| Trajectory {
        tokens: vec![2],
        logprobs: vec![-1.0],
        score: Some(score),
        ..Default::default()
    };
    let group = ScoredDataGroup {
        prompt: vec![1],
        trajectories: scores.map(trajectory).into(),
        temperature: 1.0,
        ..Default::default()
    };
    let scored = Scored { group: Some(group), report: Some(Report::default()) };
    PushRequest { ticket: Some(ticket.clone()), outcome: Some(Pushed::Scored(scored)) }
}

pub(super) fn broken(ticket: &Ticket) -> PushRequest {
    PushRequest {
        ticket: Some(ticket.clone()),
        outcome: Some(Pushed::Error("the judge is down".into())),
    }
}

impl Queue {
    /// Each of `environments` gives two groups of two a step; a group may take a quarter MiB.
    pub(super) fn new(environments: &[&str], max_staleness: u64) -> Self {
        let clock = Arc::new(AtomicU64::new(1));
        let now = clock.clone();
        let plan = Plan {
            vocab_size: 10,
            context_length: 10,
            batch_size: 4 * environments.len() as u32,
            max_staleness,
            environments: environments.iter().map(|&name| name.into()).collect(),
            ..Default::default()
        };
        let store = EmbeddedStore::in_memory(move || now.load(Ordering::SeqCst));
        let queue = Self { store, settings: QueueSettings::default(), clock, plan };
        let profile = Profile {
            group_size: 2,
            weight: 1.0,
            max_group_bytes: 1 << 18,
            drop_flat_groups: true,
            evaluation_items: 3,
            min_batch_allocation: 0.0,
        };
        for &name in environments {
            let loaded = Loaded {
                name: name.into(),
                revision: 1,
                outcome: Some(loaded::Outcome::Profile(profile)),
            };
            let beat = HeartbeatRequest { loaded: vec![loaded], ..Default::default() };
            queue.ok(|l| l.register(&Environment { name: name.into(), ..Default::default() }));
            queue.ok(|l| l.heartbeat(&beat));
        }
        queue
    }

    fn started(max_staleness: u64, steps: u64) -> Self {
        let queue = Self::new(&["a"], max_staleness);
        queue.ok(|l| l.attach(&queue.plan, "t"));
        queue.ok(|l| l.commit(&commit_of("t", "", 0, "", steps)));
        queue
    }

    pub(super) fn try_<T>(
        &self,
        operation: impl Fn(&mut Ledger) -> Result<T, Error>,
    ) -> Result<T, Error> {
        apply(&self.store, self.settings, operation).map(|(answer, _)| answer)
    }

    pub(super) fn ok<T>(&self, operation: impl Fn(&mut Ledger) -> Result<T, Error>) -> T {
        self.try_(operation).unwrap()
    }

    pub(super) fn pass_time(&self, seconds: u64) {
        self.clock.fetch_add(1000 * seconds, Ordering::SeqCst);
        self.ok(|l| l.tick());
    }

    pub(super) fn counts(&self) -> Counts {
        self.ok(|l| l.status()).counts.unwrap()
    }

    pub(super) fn results(&self, round: &Round) -> Result<Vec<TicketResult>, Error> {
        self.try_(|l| l.result_keys(round)?.iter().map(|key| l.read_result(key)).collect())
    }

    fn take_all(&self) -> Vec<Ticket> {
        self.ok(|l| {
            l.take(&TakeRequest { environments: self.plan.environments.clone(), limit: 100 })
        })
    }

    fn fill_all(&self) {
        for ticket in self.take_all() {
            self.ok(|l| l.push(&scored(&ticket, [0.0, 1.0])));
        }
    }

    fn lease(&self, step: u64, history: &str) -> Result<State, Error> {
        self.try_(|l| l.lease(&LeaseRequest { token: "t".into(), step, history: history.into() }))
    }

    /// Returns the new history.
    fn train(&self, step: u64, history: &str) -> String {
        self.fill_all();
        let Ok(State::Ready(history)) = self.lease(step, history) else {
            panic!("step {step} is not ready")
        };
        self.ok(|l| l.publish(&PublishRequest { token: "t".into(), weights: Some(weights(step)) }));
        history
    }
}

fn steps_of(tickets: &[Ticket]) -> Vec<u64> {
    tickets.iter().map(|ticket| ticket.id.clone().unwrap().round.unwrap().step).collect()
}

#[test]
fn tickets_open_only_as_far_as_staleness_and_the_stage_allow() {
    assert_eq!(steps_of(&Queue::started(0, 9).take_all()), [1, 1]);
    assert_eq!(steps_of(&Queue::started(2, 9).take_all()), [1, 1, 2, 2, 3, 3]);
    assert_eq!(steps_of(&Queue::started(2, 2).take_all()), [1, 1, 2, 2]);
}

#[test]
fn a_checkpoint_starts_an_empty_store_where_it_left_off() {
    let queue = Queue::new(&["a"], 1);
    queue.ok(|l| l.attach(&queue.plan, "t"));
    let mut request = commit_of("t", "", 100, "h", 200);
    request.checkpoint.as_mut().unwrap().positions.insert("a".into(), 777);
    queue.ok(|l| l.commit(&request));
    let tickets = queue.take_all();
    assert_eq!(steps_of(&tickets), [101, 101, 102, 102]);
    assert_eq!(tickets[0].id.as_ref().unwrap().number, 777);
}

#[test]
fn a_repeated_push_is_stored_once_even_after_its_step_is_committed() {
    let queue = Queue::started(0, 9);
    let pushes: Vec<_> = queue.take_all().iter().map(|ticket| scored(ticket, [0.0, 1.0])).collect();
    let answers = [0, 0, 1].map(|index| queue.ok(|l| l.push(&pushes[index])));
    assert_eq!(answers, [true, false, true]);
    let history = queue.train(1, "");
    queue.ok(|l| l.commit(&commit_of("t", "step-0", 1, &history, 9)));
    assert!(!queue.ok(|l| l.push(&pushes[0])));
    assert_eq!((queue.counts().accepted, queue.counts().trained), (2, 2));
}

#[test]
fn flat_groups_are_replaced_up_to_a_limit_and_counted() {
    let queue = Queue::started(0, 9);
    while let tickets @ [_, ..] = &queue.take_all()[..] {
        tickets
            .iter()
            .for_each(|ticket| assert!(queue.ok(|l| l.push(&scored(ticket, [5.0, 5.0])))));
    }
    assert!(matches!(queue.lease(1, ""), Ok(State::Ready(_))));
    let counts = queue.counts();
    assert_eq!((counts.accepted, counts.dropped_by_reason["flat"], counts.leased), (8, 8, 0));
}

#[test]
fn an_error_is_retried_and_then_fails_the_ticket_without_a_score() {
    let queue = Queue::started(0, 9);
    let one = TakeRequest { environments: vec!["a".into()], limit: 1 };
    for _ in 0..3 {
        let ticket = queue.ok(|l| l.take(&one)).remove(0);
        assert_eq!(ticket.id.as_ref().unwrap().number, 0);
        assert_eq!([(); 2].map(|()| queue.ok(|l| l.push(&broken(&ticket)))), [true, false]);
    }
    queue.train(1, "");
    let results = queue.results(&training_round(1)).unwrap();
    let outcomes: Vec<_> = results.iter().map(TicketResult::outcome).collect();
    assert_eq!(outcomes, [Outcome::Failed, Outcome::Filled, Outcome::Filled]);
    assert_eq!((&results[0].reason[..], &results[0].scored), ("the judge is down", &None));
}

#[test]
fn a_hold_lapses_unless_renewed_and_ends_at_the_timeout_regardless() {
    let mut queue = Queue::started(0, 9);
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

#[test]
fn bad_groups_are_refused_and_cost_nothing() {
    let queue = Queue::started(0, 9);
    queue.train(1, "");
    let ticket = queue.take_all().remove(0);
    let stale = Ticket { weights: Some(weights(0)), ..ticket.clone() };
    for (push, field) in
        [(scored(&ticket, [0.0, f32::NAN]), "score"), (scored(&stale, [0.0, 1.0]), "weights")]
    {
        assert!(queue.try_(|l| l.push(&push)).unwrap_err().to_string().contains(field));
    }
    assert!(queue.ok(|l| l.push(&scored(&ticket, [0.0, 1.0]))));
}

#[test]
fn a_full_budget_asks_for_a_checkpoint_and_a_commit_frees_everything() {
    let mut queue = Queue::started(0, 9);
    queue.settings.budget_mib = 1.try_into().unwrap();
    let history = queue.train(2, &queue.train(1, ""));
    assert!(queue.take_all().is_empty());
    assert_eq!(queue.lease(3, &history).unwrap(), State::CheckpointFirst(Done {}));
    queue.ok(|l| l.commit(&commit_of("t", "step-0", 2, &history, 9)));
    assert_eq!(steps_of(&queue.take_all()), [3, 3]);
    assert_eq!(queue.ok(|l| l.records.keys("result/", 9)), [""; 0]);
}

#[test]
fn a_replaced_trainer_is_fenced_and_a_wrong_history_is_caught() {
    let queue = Queue::started(0, 9);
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

#[test]
fn evaluations_go_first_on_their_own_weights_and_enter_no_batch() {
    let queue = Queue::started(0, 9);
    let request = EvaluateRequest {
        token: "t".into(),
        weights: Some(weights(7)),
        environments: vec!["a".into()],
    };
    assert!(matches!(queue.ok(|l| l.evaluate(&request)), State::Waiting(_)));
    let tickets = queue.take_all();
    let pinned: Vec<_> =
        tickets.iter().map(|ticket| ticket.weights.as_ref().unwrap().step).collect();
    assert_eq!(pinned, [7, 7, 7, 0, 0]);
    tickets.iter().for_each(|ticket| assert!(queue.ok(|l| l.push(&scored(ticket, [0.0, 1.0])))));
    assert!(matches!(queue.ok(|l| l.evaluate(&request)), State::Ready(_)));
    assert_eq!(queue.counts().accepted, 2);
}

#[test]
fn status_names_what_is_awaited() {
    let queue = Queue::started(0, 9);
    let awaited = || queue.ok(|l| l.status()).waiting_for;
    assert_eq!(awaited(), "an inference worker");
    let stranger = Worker { url: "w".into(), model: "another".into() };
    assert!(matches!(queue.try_(|l| l.join(&stranger)), Err(Error::Unworkable(_))));
    queue.ok(|l| l.join(&Worker { url: "w".into(), model: String::new() }));
    assert_eq!(awaited(), "2 rollouts of step 1");
    queue.pass_time(60);
    assert_eq!(awaited(), "an environment host");
}

#[test]
fn a_store_from_a_later_release_is_refused() {
    let queue = Queue::new(&["a"], 0);
    queue.ok(|l| l.put(key::FORMAT, &2));
    assert!(queue.try_(|l| l.check_format()).unwrap_err().to_string().contains("upgrade"));
}
