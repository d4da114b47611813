//! Seeded runs of random courses, with and without kills and stops.

use std::num::NonZeroU64;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rollcage_proto::derive_seed;

use super::*;
use crate::TrainSettings;

#[derive(Clone, Debug, PartialEq)]
enum Done {
    Step(u64),
    Part(String),
    Evaluation { step: u64, names: Vec<String> },
    Decision { step: u64, verdict: Verdict, rounds_begun: u64 },
}

/// What a checkpoint brings back. The weights are a hash of all that has been trained into them.
#[derive(Clone, Default)]
struct Run {
    position: Position,
    weights: u64,
    log: Vec<Done>,
}

fn random_course(random: &mut ChaCha8Rng) -> Course {
    let mut count = |most| NonZeroU64::new(random.random_range(1..=most)).unwrap();
    let phases = (0..count(3).get()).map(|_| Phase {
        train: TrainSettings {
            steps: count(9).get(),
            checkpoint_every: count(4),
            ..Default::default()
        },
        ..Default::default()
    });
    let phases = phases.collect();
    let rounds = count(3).get();
    let mut gate = GateSettings::default();
    gate.every = Some(count(6)).filter(|every| every.get() < 5);
    let kind = count(3).get();
    Course {
        phases,
        rounds,
        gate: (kind > 1).then_some(gate),
        refine: (kind > 2).then(RefineSettings::default),
    }
}

/// Does as a session does, in a world where all that happens follows from `seed` and the run so far.
struct Session<'a> {
    schedule: Schedule<'a>,
    weights: u64,
    log: Vec<Done>,
    committed: Run,
    /// The last step that the server has been told to open.
    stage_end: u64,
    seed: u64,
}

impl<'a> Session<'a> {
    fn resume(course: &'a Course, committed: Run, seed: u64) -> Self {
        let schedule = Schedule::new(course, committed.position.clone(), true);
        let stage_end = schedule.stage().0;
        Self {
            schedule,
            weights: committed.weights,
            log: committed.log.clone(),
            committed,
            stage_end,
            seed,
        }
    }

    fn checkpoint(&mut self) {
        let position = self.schedule.position.clone();
        self.committed = Run { position, weights: self.weights, log: self.log.clone() };
        self.stage_end = self.schedule.stage().0;
        self.schedule.saved();
    }

    fn evaluated(&mut self) {
        self.schedule.evaluated(Evaluation::default(), &self.weights.to_string());
    }

    fn gate(&mut self, settings: &GateSettings) {
        let Position { step, place, gate, .. } = &mut self.schedule.position;
        let score = (derive_seed("score", &[self.seed, self.weights]) % 4) as f64;
        let prompts = [("item".into(), "item".into())].into();
        let verdict = gate.decide(settings, [("item".into(), score)].into(), &prompts).decision;
        match verdict {
            Verdict::Revert => self.weights = gate.kept.digest.parse().unwrap(),
            Verdict::Base | Verdict::Keep => gate.kept.digest = self.weights.to_string(),
        }
        self.log.push(Done::Decision { step: *step, verdict, rounds_begun: place.round + 1 });
        self.schedule.decided(verdict);
        self.evaluated();
        self.checkpoint();
    }

    fn step(&mut self, phase: &Phase) {
        let Position { step, place, .. } = &self.schedule.position;
        let step = step + 1;
        let luck = derive_seed("step", &[self.seed, step, place.round, place.part as u64]);
        assert!(step <= self.stage_end, "step {step} would never open");
        assert!(step - self.committed.position.step <= phase.train.checkpoint_every.get());
        if luck.is_multiple_of(20) {
            return self.schedule.ended_part(0);
        }
        self.weights = derive_seed("weights", &[self.weights, luck]);
        self.log.push(Done::Step(step));
        self.schedule.stepped(String::new(), 1);
    }

    /// Returns whether the session goes on.
    fn act(&mut self, is_told_to_stop: bool) -> bool {
        let evaluated = &[("often".into(), 2), ("seldom".into(), 5)];
        let facts = Facts {
            weights_digest: &self.weights.to_string(),
            evaluated,
            wanted_aside: &[],
            is_told_to_stop,
        };
        match self.schedule.next(&facts) {
            Action::Gate(settings) => self.gate(settings),
            Action::EvaluateAside(names) => panic!("nobody asked for {names:?}"),
            Action::Evaluate(names) => {
                self.log.push(Done::Evaluation { step: self.schedule.position.step, names });
                self.evaluated();
            }
            Action::Checkpoint => self.checkpoint(),
            Action::Step(phase) => self.step(phase),
            Action::Errand(name) => {
                self.log.push(Done::Part(name.into()));
                self.schedule.ended_part(0);
            }
            Action::Distil(_) => {
                // Half of the rounds gather nothing to distil.
                self.weights += self.weights % 2;
                self.log.push(Done::Part("distil".into()));
                self.schedule.ended_part(1);
            }
            Action::Advance => {
                self.schedule.advanced(None);
                self.checkpoint();
            }
            Action::Finish => {
                assert_eq!(self.committed.log, self.log, "it ended with something unsaved");
                return false;
            }
        }
        true
    }
}

/// After each action, the run is killed with this `chance`, and stopped with the same.
fn simulate(course: &Course, seed: u64, chance: f64) -> Run {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let mut session = Session::resume(course, Run::default(), seed);
    for _ in 0..100_000 {
        if !session.act(false) {
            return session.committed;
        }
        let is_stopped = random.random_bool(chance);
        if is_stopped {
            assert!(!session.act(true) || !session.act(true), "a stop does more than save");
        }
        if is_stopped || random.random_bool(chance) {
            session = Session::resume(course, session.committed, seed);
        }
    }
    panic!("seed {seed} never ends");
}

fn check_decisions(course: &Course, settings: &GateSettings, run: &Run) {
    let decisions = run.log.iter().filter_map(|done| match *done {
        Done::Decision { step, rounds_begun, .. } => Some((step, rounds_begun)),
        _ => None,
    });
    let (steps, rounds): (Vec<_>, Vec<_>) = decisions.unzip();
    assert!(matches!(run.log[0], Done::Decision { verdict: Verdict::Base, .. }));
    assert!((1..=course.rounds).all(|round| rounds[1..].contains(&round)));
    if let Some(every) = settings.every {
        assert!(
            (0..=run.position.step).step_by(every.get() as usize).all(|step| steps.contains(&step))
        );
    }
    assert_eq!(run.position.gate.kept.digest, run.weights.to_string(), "it ended undecided");
}

#[test]
fn kills_and_stops_change_nothing_and_all_that_is_due_happens_once() {
    let mut reverts = 0;
    for seed in 0..500 {
        let course = random_course(&mut ChaCha8Rng::seed_from_u64(seed));
        let calm = simulate(&course, seed, 0.0);
        let rough = simulate(&course, seed, 0.1);
        assert_eq!((&rough.log, &rough.position), (&calm.log, &calm.position), "seed {seed}");

        let steps = calm.log.iter().filter(|done| matches!(done, Done::Step(_)));
        assert!(steps.cloned().eq((1..=calm.position.step).map(Done::Step)));
        assert_eq!(calm.position.place.round + 1, course.rounds);
        assert_eq!(calm.position.last_evaluated, calm.weights.to_string(), "it ended unevaluated");
        assert!(calm.log.windows(2).all(|pair| pair[0] != pair[1] || is_decision(&pair[0])));
        if let Some(settings) = &course.gate {
            check_decisions(&course, settings, &calm);
        }
        let is_revert =
            |done: &&Done| matches!(done, Done::Decision { verdict: Verdict::Revert, .. });
        reverts += calm.log.iter().filter(is_revert).count();
    }
    assert!(reverts > 100);
}

fn is_decision(done: &Done) -> bool {
    matches!(done, Done::Decision { .. })
}

#[test]
fn faults_end_any_phase_and_nothing_to_learn_ends_only_the_last() {
    let course = Course { phases: vec![Phase::default(); 2], rounds: 1, ..Default::default() };
    let facts =
        Facts { weights_digest: "", evaluated: &[], wanted_aside: &[], is_told_to_stop: false };
    for (part, is_fault, ends) in [(0, false, false), (0, true, true), (1, false, true)] {
        let mut position = Position { updates: 1, ..Default::default() };
        position.place.part = part;
        let mut schedule = Schedule::new(&course, position, true);
        for _ in 0..course.phases[0].train.max_empty_steps.get() {
            assert!(matches!(schedule.next(&facts), Action::Step(_)));
            schedule.setbacks.empty_steps.push(EmptyStep { why: String::new(), is_fault });
        }
        assert_eq!(matches!(schedule.next(&facts), Action::Finish), ends);
        assert_eq!(schedule.failure().is_some(), ends);
    }
}
