//! What a run does next. This is a state machine with no I/O: a session asks for an [`Action`],
//! carries it out, and reports what came of it.

mod setbacks;
#[cfg(test)]
mod tests;

use rollcage_proto::v1::Stage;

pub(crate) use self::setbacks::EmptyStep;
use self::setbacks::Setbacks;
use crate::course::Part;
use crate::position::{Place, Position};
use crate::{Course, Error, Evaluation, GateSettings, Phase, RefineSettings, Verdict};

#[derive(Debug)]
pub(crate) enum Action<'a> {
    /// Evaluate, and keep or take back the weights.
    Gate(&'a GateSettings),
    /// Evaluate these environments.
    Evaluate(Vec<String>),
    /// The same between the usual times: for one that has just joined, or because somebody asked.
    EvaluateAside(Vec<String>),
    Checkpoint,
    Step(&'a Phase),
    Errand(&'static str),
    Distil(&'a RefineSettings),
    /// Go on to the next part of the course.
    Advance,
    /// All is saved, and the run is over or has been told to stop.
    Finish,
}

/// What a decision depends on, besides the run's position.
pub(crate) struct Facts<'a> {
    pub(crate) weights_digest: &'a str,
    /// The environments that can be evaluated, each with its steps between evaluations.
    pub(crate) evaluated: &'a [(String, u64)],
    /// Those to evaluate now, whatever the step.
    pub(crate) wanted_aside: &'a [String],
    pub(crate) is_told_to_stop: bool,
}

pub(crate) struct Schedule<'a> {
    course: &'a Course,
    parts: Vec<Part<'a>>,
    pub(crate) position: Position,
    pub(crate) setbacks: Setbacks,
    /// The committed checkpoint holds all that has happened.
    is_saved: bool,
}

impl<'a> Schedule<'a> {
    pub(crate) fn new(course: &'a Course, position: Position, is_saved: bool) -> Self {
        Self { course, parts: course.parts(), position, setbacks: Setbacks::default(), is_saved }
    }

    pub(crate) fn next(&self, facts: &Facts) -> Action<'a> {
        let finish = if self.is_saved { Action::Finish } else { Action::Checkpoint };
        if facts.is_told_to_stop {
            return finish;
        }
        if let Some(settings) = self.due_gate(facts) {
            return Action::Gate(settings);
        }
        let due = self.due_evaluations(facts);
        if !due.is_empty() {
            return Action::Evaluate(due);
        }
        if !facts.wanted_aside.is_empty() {
            return Action::EvaluateAside(facts.wanted_aside.into());
        }
        if self.is_stuck() || self.is_over() {
            return finish;
        }
        if self.is_part_over() {
            return Action::Advance;
        }
        match self.part() {
            Part::Phase(phase) if self.is_checkpoint_due(phase) => Action::Checkpoint,
            Part::Phase(phase) => Action::Step(phase),
            Part::Errand(name) => Action::Errand(name),
            Part::Distil(settings) => Action::Distil(settings),
        }
    }

    pub(crate) fn part(&self) -> Part<'a> {
        self.parts[self.position.place.part]
    }

    /// The part that [`Action::Advance`] leads to.
    pub(crate) fn next_part(&self) -> Part<'a> {
        self.parts[(self.position.place.part + 1) % self.parts.len()]
    }

    /// The phases of this round that have begun.
    pub(crate) fn phases_begun(&self) -> usize {
        let so_far = self.parts[..=self.position.place.part].iter();
        so_far.filter(|part| matches!(part, Part::Phase(_))).count()
    }

    pub(crate) fn is_saved(&self) -> bool {
        self.is_saved
    }

    pub(crate) fn is_part_over(&self) -> bool {
        let Position { step, place, .. } = &self.position;
        place.is_done
            || matches!(self.part(), Part::Phase(phase) if step - place.start >= phase.train.steps)
    }

    /// Whether nothing is left to train.
    pub(crate) fn is_over(&self) -> bool {
        self.is_part_over() && self.is_last_part()
    }

    fn ends_round(&self) -> bool {
        self.position.place.part + 1 == self.parts.len()
    }

    fn is_last_part(&self) -> bool {
        self.ends_round() && self.position.place.round + 1 >= self.course.rounds
    }

    fn is_stuck(&self) -> bool {
        let Part::Phase(phase) = self.part() else { return false };
        self.setbacks.have_lasted(phase.train.max_empty_steps.get(), self.is_last_part())
    }

    /// Whether the part will change the weights no more, and they are worth a last look.
    fn has_final_weights(&self) -> bool {
        self.is_part_over() || (self.is_stuck() && self.position.updates > 0)
    }

    fn is_checkpoint_due(&self, phase: &Phase) -> bool {
        let step = self.position.step;
        // The first evaluation is not worth a second copy of a whole model.
        let is_wasted = step == 0 && self.course.is_full();
        !self.is_saved && !is_wasted && step.is_multiple_of(phase.train.checkpoint_every.get())
    }

    /// The gate looks at the start, at its intervals, and at the end of each round.
    fn due_gate(&self, facts: &Facts) -> Option<&'a GateSettings> {
        let settings = self.course.gate.as_ref()?;
        let Position { step, place, gate, .. } = &self.position;
        let (_, rounds_decided) = gate.decided_at;
        let is_undecided =
            gate.kept.digest != facts.weights_digest || rounds_decided <= place.round;
        let is_round_over = self.has_final_weights() && (self.ends_round() || self.is_stuck());
        let is_due = gate.decisions == 0
            || *step >= gate.next_step(settings)
            || (is_round_over && is_undecided);
        is_due.then_some(settings)
    }

    fn due_evaluations(&self, facts: &Facts) -> Vec<String> {
        let Position { step, last_evaluation, last_evaluated, .. } = &self.position;
        let is_evaluated = last_evaluation.as_ref().is_some_and(|last| last.step == *step)
            && last_evaluated == facts.weights_digest;
        if is_evaluated || !matches!(self.part(), Part::Phase(_)) {
            return Vec::new();
        }
        // Under refinement, distilling changes a phase's weights again before the gate sees them.
        let are_all_due = self.has_final_weights() && self.course.refine.is_none();
        let due =
            facts.evaluated.iter().filter(|(_, every)| are_all_due || step.is_multiple_of(*every));
        due.map(|(name, _)| name.clone()).collect()
    }

    /// The last step that may open, and how. It stops at each change of phase and at each decision,
    /// so that no group is sampled for a phase that is over or with weights that are taken back.
    pub(crate) fn stage(&self) -> (u64, Stage) {
        let Position { step, place, gate, .. } = &self.position;
        let stage = Stage { first_numbers: place.first_numbers.clone(), ..Default::default() };
        let Part::Phase(phase) = self.part() else {
            return (*step, Stage { goes_on: !(self.is_last_part() && place.is_done), ..stage });
        };
        let decision =
            self.course.gate.as_ref().map_or(u64::MAX, |settings| gate.next_step(settings));
        let end = if place.is_done { *step } else { place.start.saturating_add(phase.train.steps) };
        let stage = Stage {
            batch_size: phase.train.batch_size,
            resting: phase.resting.clone(),
            goes_on: !self.is_last_part() || decision < end,
            ..stage
        };
        (end.min(decision), stage)
    }

    /// Why a run that has come to [`Action::Finish`] by itself has failed. One that never made an
    /// update has, even if it reached its last step.
    pub(crate) fn failure(&self) -> Option<Error> {
        let has_failed = self.is_stuck() || self.position.updates == 0;
        self.setbacks.error(self.position.step).filter(|_| has_failed)
    }

    /// The batch with this digest has been trained.
    pub(crate) fn stepped(&mut self, batch_digest: String, updates: u64) {
        self.position.step += 1;
        self.position.history = batch_digest;
        self.position.updates += updates;
        self.is_saved = false;
    }

    /// An errand or a distillation is done, or a phase's items have run out.
    pub(crate) fn ended_part(&mut self, updates: u64) {
        self.position.place.is_done = true;
        self.position.updates += updates;
        self.is_saved = false;
    }

    /// `reference` names the snapshot of the weights that the new part begins with.
    pub(crate) fn advanced(&mut self, reference: Option<String>) {
        let Place { round, part, .. } = self.position.place;
        self.position.place = Place {
            round: round + u64::from(self.ends_round()),
            part: (part + 1) % self.parts.len(),
            start: self.position.step,
            first_numbers: self.position.next_numbers.clone(),
            reference,
            ..Default::default()
        };
        self.setbacks.empty_steps.clear();
        self.is_saved = false;
    }

    /// `evaluation` is of the current weights, though it may have been made at an earlier step.
    pub(crate) fn evaluated(&mut self, evaluation: Evaluation, weights_digest: &str) {
        self.position.last_evaluation = Some(Evaluation { step: self.position.step, ..evaluation });
        self.position.last_evaluated = weights_digest.into();
        self.is_saved = false;
    }

    /// These environments have had an evaluation, of any kind.
    pub(crate) fn baselined(&mut self, names: Vec<String>) {
        self.position.baselined.extend(names);
        self.is_saved = false;
    }

    pub(crate) fn decided(&mut self, verdict: Verdict) {
        let rounds = if verdict == Verdict::Base { 0 } else { self.position.place.round + 1 };
        self.position.gate.decided_at = (self.position.step, rounds);
        if let Part::Distil(settings) = self.part()
            && self.is_part_over()
        {
            self.position.pool.settle(settings, verdict != Verdict::Revert);
        }
        self.is_saved = false;
    }

    pub(crate) fn saved(&mut self) {
        self.is_saved = true;
    }

    /// Adds to the record of the gate's next decision.
    pub(crate) fn count(&mut self, name: &str, amount: f64) {
        if self.course.gate.is_some() && amount.is_finite() {
            *self.position.tally.entry(name.into()).or_default() += amount;
        }
    }
}
