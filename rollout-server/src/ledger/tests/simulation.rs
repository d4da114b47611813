//! Hosts and trainers on a seeded, faulty network. Requests are reordered, lost, repeated late and
//! cut off by server crashes; replies are lost; hosts die; trainers are replaced and keep going.

use std::collections::BTreeSet;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

const STEPS: u64 = 12;

type GroupId = (String, u64);

/// What a trainer has in memory, and what its checkpoints hold.
#[derive(Clone, Default)]
struct Learned {
    step: u64,
    history: String,
    groups: Vec<GroupId>,
}

struct Trainer {
    token: String,
    learned: Learned,
    committed: Option<String>,
    published: bool,
    must_commit: bool,
}

struct World {
    queue: Queue,
    random: ChaCha8Rng,
    faulty: bool,
    held: Vec<Ticket>,
    /// Copies of pushes and commits that the network delivers again, much later.
    stray_pushes: Vec<PushRequest>,
    stray_commits: Vec<CommitRequest>,
    trainers: Vec<Trainer>,
    attached: u32,
    checkpoints: BTreeMap<String, Learned>,
    /// Groups that the server has said it stored.
    acknowledged: Vec<GroupId>,
    batches: BTreeMap<u64, Vec<TicketResult>>,
}

fn group_id(ticket: &Ticket) -> GroupId {
    let id = ticket.id.as_ref().unwrap();
    (id.environment.clone(), id.number)
}

fn is_flat((_, number): &GroupId) -> bool {
    number % 5 == 3
}

impl World {
    fn chance(&mut self, probability: f64) -> bool {
        self.faulty && self.random.random_bool(probability)
    }

    /// `None` when the caller hears nothing, whether or not the operation took effect.
    fn call<T>(
        &mut self,
        operation: impl Fn(&mut Ledger) -> Result<T, Error>,
    ) -> Option<Result<T, Error>> {
        if self.chance(0.1) {
            let crash = self
                .queue
                .try_(|ledger| operation(ledger).and(Err::<(), _>(Error::storage("crash"))));
            assert!(crash.is_err());
            return None;
        }
        let answer = self.queue.try_(operation);
        (!self.chance(0.1)).then_some(answer)
    }

    fn take(&mut self) {
        let mut environments = self.queue.plan.environments.clone();
        // The first environment is far quicker than the second.
        environments.truncate(if self.chance(0.7) { 1 } else { 2 });
        let request =
            TakeRequest { environments, limit: self.random.random_range(1..4), revision: None };
        let tickets = self.call(|ledger| ledger.take(&request));
        self.held.extend(tickets.into_iter().flat_map(Result::unwrap));
    }

    fn finish_a_rollout(&mut self) {
        if self.held.is_empty() {
            return;
        }
        let index = self.random.random_range(0..self.held.len());
        let ticket = self.held[index].clone();
        let scores = if is_flat(&group_id(&ticket)) { [1.0, 1.0] } else { [0.0, 1.0] };
        let request = if self.chance(0.15) { broken(&ticket) } else { scored(&ticket, scores) };
        if self.chance(0.3) {
            self.stray_pushes.push(request.clone());
        }
        if self.push(&request) || self.chance(0.1) {
            self.held.swap_remove(index);
        }
    }

    /// Whether the host heard an answer.
    fn push(&mut self, request: &PushRequest) -> bool {
        let accepted = self.call(|ledger| ledger.push(request, "")).map(Result::unwrap);
        let id = group_id(request.ticket.as_ref().unwrap());
        let is_group = matches!(request.outcome, Some(push_request::Outcome::Scored(_)));
        if accepted == Some(true) && is_group && !is_flat(&id) {
            self.acknowledged.push(id);
        }
        accepted.is_some()
    }

    fn deliver_a_stray(&mut self) {
        if self.random.random_bool(0.2) && !self.stray_commits.is_empty() {
            let request = self
                .stray_commits
                .swap_remove(self.random.random_range(0..self.stray_commits.len()));
            self.call(|ledger| ledger.commit(&request));
        } else if !self.stray_pushes.is_empty() {
            let request =
                self.stray_pushes.swap_remove(self.random.random_range(0..self.stray_pushes.len()));
            self.push(&request);
        }
    }

    fn start_a_trainer(&mut self) {
        self.attached += 1;
        let (plan, token) = (self.queue.plan.clone(), self.attached.to_string());
        let Some(answer) = self.call(|ledger| ledger.attach(&plan, &token)) else { return };
        self.queue.heartbeat();
        let committed = answer.unwrap().committed.map(|checkpoint| checkpoint.name);
        let learned =
            committed.as_ref().map(|name| self.checkpoints[name].clone()).unwrap_or_default();
        self.trainers.push(Trainer {
            token,
            learned,
            committed,
            published: true,
            must_commit: true,
        });
    }

    /// One call of the trainer's loop; an unanswered one is made again next time.
    fn advance(&mut self, trainer: &mut Trainer) -> Result<(), Error> {
        let (token, Learned { step, history, .. }) =
            (trainer.token.clone(), trainer.learned.clone());
        let was_current = self.queue.try_(|ledger| ledger.confirm(&token)).is_ok();
        if !trainer.published {
            let request = PublishRequest { token, weights: Some(weights(step)) };
            trainer.published = self.call(|ledger| ledger.publish(&request)).transpose()?.is_some();
        } else if trainer.must_commit {
            let request = commit_of(
                &token,
                trainer.committed.as_deref().unwrap_or(""),
                step,
                &history,
                STEPS,
            );
            let name = request.checkpoint.clone().unwrap().name;
            self.checkpoints.insert(name.clone(), trainer.learned.clone());
            self.stray_commits.push(request.clone());
            if self.call(|ledger| ledger.commit(&request)).transpose()?.is_some() {
                assert!(was_current, "a replaced trainer committed");
                (trainer.committed, trainer.must_commit) = (Some(name), false);
            }
        } else if step < STEPS {
            let request = LeaseRequest { token, step: step + 1, history };
            match self.call(|ledger| ledger.lease(&request, true)).transpose()? {
                Some(State::Ready(digest)) => self.train(trainer, digest)?,
                Some(State::CheckpointFirst(_)) => trainer.must_commit = true,
                _ => {}
            }
        }
        Ok(())
    }

    fn train(&mut self, trainer: &mut Trainer, digest: String) -> Result<(), Error> {
        let step = trainer.learned.step + 1;
        let results = self.queue.results(&Round::training(step))?;
        assert_eq!(
            self.batches.entry(step).or_insert(results.clone()),
            &results,
            "a cut batch changed"
        );
        for result in results.iter().filter(|result| result.outcome() == Outcome::Filled) {
            assert!(
                step - 1 - result.weights_step <= self.queue.plan.max_staleness,
                "a stale group"
            );
            trainer.learned.groups.push((result.environment.clone(), result.number));
        }
        (trainer.learned.step, trainer.learned.history) = (step, digest);
        (trainer.published, trainer.must_commit) = (false, step.is_multiple_of(5) || step == STEPS);
        Ok(())
    }

    fn act(&mut self) {
        match self.random.random_range(0..100) {
            0..20 => self.take(),
            20..55 => self.finish_a_rollout(),
            55..62 => self.deliver_a_stray(),
            62..64 => self.queue.pass_time(self.random.random_range(1..20)),
            64 if self.chance(0.3) => self.start_a_trainer(),
            _ if self.trainers.is_empty() => self.start_a_trainer(),
            _ => {
                let mut trainer =
                    self.trainers.swap_remove(self.random.random_range(0..self.trainers.len()));
                match self.advance(&mut trainer) {
                    Ok(()) if self.chance(0.01) => {}
                    Ok(()) => self.trainers.push(trainer),
                    Err(Error::Fenced) => {}
                    Err(error) => panic!("{error}"),
                }
            }
        }
        let counts = self.queue.counts();
        assert_eq!(
            counts.accepted,
            counts.queued + counts.leased + counts.trained + counts.dropped
        );
        assert_eq!(counts.dropped, counts.dropped_by_reason.values().sum::<u64>());
    }

    /// Runs to the end, and returns the groups in the last checkpoint's history.
    fn run(store: NewStore, seed: u64, max_staleness: u64, faulty: bool) -> Vec<GroupId> {
        let mut queue = Queue::new(store, &["quick", "slow"], max_staleness);
        queue.settings.budget_mib = (2 + seed as u32 % 6).try_into().unwrap();
        let mut world = Self {
            queue,
            random: ChaCha8Rng::seed_from_u64(seed),
            faulty,
            held: Vec::new(),
            stray_pushes: Vec::new(),
            stray_commits: Vec::new(),
            trainers: Vec::new(),
            attached: 0,
            checkpoints: BTreeMap::new(),
            acknowledged: Vec::new(),
            batches: BTreeMap::new(),
        };
        let committed = (0..100_000).find_map(|_| {
            world.act();
            world.queue.ok(|ledger| ledger.status()).committed.filter(|c| c.step() == STEPS)
        });
        let trained =
            world.checkpoints.remove(&committed.expect("the run is stuck").name).unwrap().groups;

        let distinct: BTreeSet<_> = trained.iter().collect();
        assert_eq!(distinct.len(), trained.len(), "a group was trained twice");
        assert!(world.acknowledged.iter().all(|id| distinct.contains(id)), "a group was lost");
        assert_eq!(BTreeSet::from_iter(&world.acknowledged).len(), world.acknowledged.len());
        let counts = world.queue.counts();
        assert_eq!((counts.queued, counts.leased, counts.trained), (0, 0, trained.len() as u64));
        let leftovers = ["round/", "ticket/", "lane/", "wanted/", "open/", "hold/"]
            .map(|prefix| world.queue.ok(|ledger| ledger.records.keys(prefix, 1)));
        assert_eq!(leftovers.concat(), [""; 0]);
        trained
    }
}

fn no_group_is_lost_stale_or_trained_twice_under_faults(store: NewStore) {
    for seed in 0..if store().is_shared() { 9 } else { 60 } {
        let trained = World::run(store, seed, seed % 3, true);
        let slow = trained.iter().filter(|(environment, _)| environment == "slow").count() as u64;
        assert!((2 * STEPS - 2..=2 * STEPS).contains(&slow), "the slow environment lost its share");
    }
}

fn on_policy_batches_do_not_depend_on_timing(store: NewStore) {
    let expected = World::run(store, 0, 0, false);
    for seed in 1..10 {
        assert_eq!(World::run(store, seed, 0, false), expected);
    }
}

on_both_stores!(
    no_group_is_lost_stale_or_trained_twice_under_faults,
    on_policy_batches_do_not_depend_on_timing
);
