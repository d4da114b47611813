//! The ledger's rules, each checked on both stores, and the harness that they share.

mod editions;
mod episodes;
mod outside;
mod planning;
mod protocol;
mod pulling;
mod resting;
mod simulation;
mod stages;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;

use rollcage_proto::v1::progress::State;
use rollcage_proto::v1::push_request::Outcome as Pushed;
use rollcage_proto::v1::ticket_result::Outcome;
use rollcage_proto::v1::*;

use super::format::FORMAT;
use super::{Ledger, key};
use crate::store::contract::{NewStore, TestStore, on_both_stores};
use crate::store::{Millis, Records, Store};
use crate::{Error, QueueSettings};

/// Two groups of two a step; a group may take a quarter MiB.
const PROFILE: Profile = Profile {
    group_size: 2,
    weight: 1.0,
    max_group_bytes: 1 << 18,
    drop_flat_groups: true,
    evaluation_items: 3,
    min_batch_allocation: 0.0,
    training_items: 10,
    max_groups: 0,
    max_trajectories: 0,
    steps_per_eval: 0,
    eval_samples: 0,
    max_rest_epochs: 0,
};

struct Queue {
    store: TestStore,
    settings: QueueSettings,
    clock: Cell<Millis>,
    plan: Plan,
    /// What the one host has loaded, and keeps reporting.
    hosted: RefCell<BTreeMap<String, Profile>>,
}

/// The store's records, on the test's clock.
struct At<'a>(&'a mut dyn Records, Millis);

impl Records for At<'_> {
    fn now(&self) -> Millis {
        self.1
    }
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        self.0.get(key)
    }
    fn put(&mut self, key: &str, value: &[u8]) -> Result<(), Error> {
        self.0.put(key, value)
    }
    fn delete(&mut self, key: &str) -> Result<(), Error> {
        self.0.delete(key)
    }
    fn keys_in(&self, range: Range<&str>, limit: usize) -> Result<Vec<String>, Error> {
        self.0.keys_in(range, limit)
    }
    fn body(&mut self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        self.0.body(key)
    }
    fn put_body(&mut self, key: &str, body: &[u8]) -> Result<(), Error> {
        self.0.put_body(key, body)
    }
    fn delete_body(&mut self, key: &str) -> Result<(), Error> {
        self.0.delete_body(key)
    }
}

fn weights(step: u64) -> Version {
    Version { step, digest: format!("{step:064}"), ..Default::default() }
}

fn commit_of(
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
        stage: None,
    }
}

fn group(scores: [f32; 2]) -> ScoredDataGroup {
    let trajectory = |score| Trajectory {
        tokens: vec![2],
        logprobs: vec![-1.0],
        score: Some(score),
        ..Default::default()
    };
    ScoredDataGroup {
        prompt: vec![1],
        trajectories: scores.map(trajectory).into(),
        temperature: 1.0,
        ..Default::default()
    }
}

fn scored(ticket: &Ticket, scores: [f32; 2]) -> PushRequest {
    let scored = Scored { group: Some(group(scores)), report: Some(Report::default()) };
    PushRequest { ticket: Some(ticket.clone()), outcome: Some(Pushed::Scored(scored)) }
}

fn broken(ticket: &Ticket) -> PushRequest {
    PushRequest {
        ticket: Some(ticket.clone()),
        outcome: Some(Pushed::Error("the judge is down".into())),
    }
}

impl Queue {
    fn new(store: NewStore, environments: &[&str], max_staleness: u64) -> Self {
        let plan = Plan {
            vocab_size: 10,
            context_length: 10,
            batch_size: 4 * environments.len().max(1) as u32,
            max_staleness,
            environments: environments.iter().map(|&name| name.into()).collect(),
            ..Default::default()
        };
        let queue = Self {
            store: store(),
            settings: QueueSettings::default(),
            clock: 1.into(),
            plan,
            hosted: Default::default(),
        };
        queue.ok(|l| l.tick());
        environments.iter().for_each(|name| queue.host(name, PROFILE));
        queue
    }

    fn host(&self, name: &str, profile: Profile) {
        let options_json = format!("{profile:?}");
        self.ok(|l| {
            l.register(&Environment {
                name: name.into(),
                options_json: options_json.clone(),
                ..Default::default()
            })
        });
        self.hosted.borrow_mut().insert(name.into(), profile);
        self.heartbeat();
    }

    fn heartbeat(&self) {
        if self.hosted.borrow().is_empty() {
            return;
        }
        let loaded = |Registration { environment, revision, .. }| {
            let Environment { name, .. } = environment?;
            let outcome = Some(loaded::Outcome::Profile(*self.hosted.borrow().get(&name)?));
            Some(Loaded { name, revision, outcome, ..Default::default() })
        };
        let registrations = self.ok(|l| l.heartbeat(&HeartbeatRequest::default())).registrations;
        let request = HeartbeatRequest {
            loaded: registrations.into_iter().filter_map(loaded).collect(),
            ..Default::default()
        };
        self.ok(|l| l.heartbeat(&request));
    }

    fn start(self, steps: u64) -> Self {
        self.ok(|l| l.attach(&self.plan, "t"));
        self.heartbeat();
        self.ok(|l| l.commit(&commit_of("t", "", 0, "", steps)));
        self
    }

    fn started(store: NewStore, max_staleness: u64, steps: u64) -> Self {
        Self::new(store, &["a"], max_staleness).start(steps)
    }

    fn try_<T>(&self, operation: impl Fn(&mut Ledger) -> Result<T, Error>) -> Result<T, Error> {
        let (mut answer, settings) = (None, self.settings);
        self.store.transact(&mut |records| {
            let records = &mut At(records, self.clock.get());
            operation(&mut Ledger { records, settings }).map(|value| answer = Some(value))
        })?;
        Ok(answer.unwrap())
    }

    fn ok<T>(&self, operation: impl Fn(&mut Ledger) -> Result<T, Error>) -> T {
        self.try_(operation).unwrap()
    }

    /// With the server and the host both running.
    fn pass_time(&self, seconds: u64) {
        for stretch in (0..seconds).step_by(5).map(|gone| (seconds - gone).min(5)) {
            self.clock.set(self.clock.get() + 1000 * stretch);
            self.heartbeat();
            self.ok(|l| l.tick());
        }
    }

    fn awaited(&self) -> String {
        self.ok(|l| l.status()).waiting_for
    }

    /// The environment of each group in a step's batch.
    fn batch(&self, step: u64) -> Vec<String> {
        let mut results = self.results(&Round::training(step)).unwrap();
        results.retain(|result| result.outcome() == Outcome::Filled);
        results.into_iter().map(|result| result.environment).collect()
    }

    fn counts(&self) -> Counts {
        self.ok(|l| l.status()).counts.unwrap()
    }

    fn results(&self, round: &Round) -> Result<Vec<TicketResult>, Error> {
        self.try_(|l| l.result_keys(round)?.iter().map(|key| l.read_result(key)).collect())
    }

    fn take_all(&self) -> Vec<Ticket> {
        self.ok(|l| {
            l.take(&TakeRequest {
                environments: self.hosted.borrow().keys().cloned().collect(),
                limit: 100,
                revision: None,
            })
        })
    }

    fn fill_all(&self) {
        for ticket in self.take_all() {
            self.ok(|l| l.push(&scored(&ticket, [0.0, 1.0]), ""));
        }
    }

    fn lease(&self, step: u64, history: &str) -> Result<State, Error> {
        self.try_(|l| {
            l.lease(&LeaseRequest { token: "t".into(), step, history: history.into() }, true)
        })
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
