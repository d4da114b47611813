//! What a run goes through: rounds of phases, with a gate and refinement if the recipe has them.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use rollcage_proto::errand::{CRITIQUE, CURATE};
use rollcage_proto::v1::Profile;

use crate::objective::{Objective, Sft};
use crate::{
    DpoSettings, GateSettings, GrpoSettings, ObjectiveKind, OptimizerSettings, PpoSettings,
    RefineSettings, Sharding, TrainSettings, Tuning,
};

/// A mix of environments with an objective.
#[derive(Clone, Debug, Default)]
pub struct Phase {
    /// Empty for the one phase of a recipe that names none.
    pub name: String,
    /// The recipe's environments that have no part in it.
    pub resting: Vec<String>,
    pub train: TrainSettings,
    pub optimizer: OptimizerSettings,
    pub grpo: GrpoSettings,
    pub ppo: PpoSettings,
    pub dpo: DpoSettings,
}

#[derive(Clone, Debug, Default)]
pub struct Course {
    /// Never empty.
    pub phases: Vec<Phase>,
    pub rounds: u64,
    pub gate: Option<GateSettings>,
    pub refine: Option<RefineSettings>,
}

/// One part of a round.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Part<'a> {
    Errand(&'static str),
    Phase(&'a Phase),
    Distil(&'a RefineSettings),
}

impl Part<'_> {
    pub(crate) fn name(&self) -> &str {
        match self {
            Self::Errand(name) => name,
            Self::Phase(Phase { name, .. }) if name.is_empty() => "train",
            Self::Phase(Phase { name, .. }) => name,
            Self::Distil(_) => "distill",
        }
    }
}

impl Course {
    pub(crate) fn parts(&self) -> Vec<Part<'_>> {
        let errands = self.refine.iter().flat_map(|_| [CURATE, CRITIQUE].map(Part::Errand));
        errands
            .chain(self.phases.iter().map(Part::Phase))
            .chain(self.refine.iter().map(Part::Distil))
            .collect()
    }

    /// How the part with this index trains. Distilling is supervised, and otherwise like the first phase.
    pub(crate) fn phase_of(&self, part: usize) -> Phase {
        let mut phase = self.phases[0].clone();
        match self.parts()[part] {
            Part::Phase(own) => phase = own.clone(),
            Part::Distil(settings) => {
                phase.train.objective = Some(ObjectiveKind::Sft);
                phase.train.substeps = NonZeroU32::MIN;
                phase.ppo.value_rate_multiple = 0.0;
                let rate = &mut phase.optimizer.learning_rate;
                *rate = settings.sft_learning_rate.unwrap_or(*rate);
            }
            Part::Errand(_) => unreachable!("an errand trains nothing"),
        }
        phase
    }

    /// Whether every weight is trained, and no adapter.
    pub fn is_full(&self) -> bool {
        self.phases[0].train.tuning == Tuning::Full
    }

    pub fn is_sharded(&self) -> bool {
        self.phases[0].train.sharding == Sharding::Full
    }

    pub(crate) fn has_value_head(&self) -> bool {
        self.phases.iter().any(|phase| phase.objective().needs_value_head())
    }

    /// The steps from the start of `part` of `round`, both counted from 0, to the end of the run.
    pub(crate) fn steps_from(
        &self,
        round: u64,
        part: usize,
        profiles: &BTreeMap<String, Profile>,
    ) -> u64 {
        let steps = |parts: &[Part]| {
            let phases = parts.iter().map(|part| match part {
                Part::Phase(phase) => phase.expected_steps(profiles),
                _ => 0,
            });
            phases.fold(0, u64::saturating_add)
        };
        let (parts, later_rounds) = (self.parts(), self.rounds.saturating_sub(round + 1));
        steps(&parts[part..]).saturating_add(later_rounds.saturating_mul(steps(&parts)))
    }
}

impl Phase {
    /// Whether a KL penalty holds it near the weights that it began with.
    pub fn needs_reference(&self) -> bool {
        let is_ppo = self.train.objective == Some(ObjectiveKind::Ppo);
        self.objective().needs_reference() || (is_ppo && self.ppo.has_penalty())
    }

    pub(crate) fn objective(&self) -> &dyn Objective {
        match self.train.objective.unwrap_or_default() {
            ObjectiveKind::Grpo => &self.grpo,
            ObjectiveKind::Ppo => &self.ppo,
            ObjectiveKind::Sft => &Sft,
            ObjectiveKind::Dpo => &self.dpo,
        }
    }

    /// Each environment that has only so many groups to give: that number, and its groups a step.
    fn supplies<'a>(&self, profiles: &'a BTreeMap<String, Profile>) -> Vec<(&'a str, f64, f64)> {
        let givers = || {
            profiles
                .iter()
                .filter(|(name, profile)| profile.group_size > 0 && !self.resting.contains(name))
        };
        let weights: f64 = givers().map(|(_, profile)| profile.weight).sum();
        let supply = |(name, profile): (&'a String, &Profile)| {
            let sequences = f64::from(self.train.batch_size) * profile.weight / weights;
            (name.as_str(), profile.max_groups as f64, sequences / f64::from(profile.group_size))
        };
        givers().filter(|(_, profile)| profile.max_groups > 0).map(supply).collect()
    }

    /// It ends early when an environment's items run out.
    pub(crate) fn expected_steps(&self, profiles: &BTreeMap<String, Profile>) -> u64 {
        let lasting = self
            .supplies(profiles)
            .into_iter()
            .map(|(_, groups, rate)| (groups / rate - 1e-9).ceil() as u64);
        lasting.fold(self.train.steps, u64::min)
    }

    /// The environments whose items will not all be reached, with how many are left out of how many.
    pub(crate) fn unused<'a>(
        &self,
        profiles: &'a BTreeMap<String, Profile>,
    ) -> Vec<(&'a str, u64, u64)> {
        let steps = self.expected_steps(profiles) as f64;
        let left = |(name, groups, rate): (_, f64, f64)| {
            (name, (groups - steps * rate).round() as u64, groups as u64)
        };
        self.supplies(profiles).into_iter().map(left).filter(|(_, left, _)| *left > 0).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_phase_lasts_as_long_as_its_shortest_data_set() {
        let profile = |weight, max_groups| Profile {
            group_size: 4,
            weight,
            max_groups,
            ..Default::default()
        };
        let profiles = [("a", profile(3.0, 10)), ("b", profile(1.0, 50)), ("c", profile(9.0, 1))];
        let profiles = BTreeMap::from(profiles.map(|(name, profile)| (name.to_owned(), profile)));
        let train = TrainSettings { batch_size: 16, ..Default::default() };
        let phase = Phase { resting: vec!["c".into()], train, ..Default::default() };
        assert_eq!(
            (phase.expected_steps(&profiles), phase.unused(&profiles)),
            (4, vec![("b", 46, 50)])
        );
        let course = Course { phases: vec![phase; 2], rounds: 3, ..Default::default() };
        assert_eq!(course.steps_from(1, 1, &profiles), 12);
    }
}
