//! The latest steps that went wrong, which end a run if they go on for too long.

use std::collections::BTreeMap;

use crate::Error;

/// Why a step made no update.
pub(crate) struct EmptyStep {
    pub(crate) why: String,
    /// Something broke, as against there being nothing to learn.
    pub(crate) is_fault: bool,
}

/// Steps in a row in which many of an environment's replies had no score.
struct Failing {
    steps: u64,
    last_error: String,
}

/// No checkpoint keeps these, so a run that is started again gets a fresh chance.
#[derive(Default)]
pub(crate) struct Setbacks {
    /// The latest steps, if they made no update.
    pub(crate) empty_steps: Vec<EmptyStep>,
    /// By environment.
    failing: BTreeMap<String, Failing>,
}

impl Setbacks {
    /// `error` is what many of the environment's replies failed with in a step, if many did.
    pub(crate) fn note_scoring(&mut self, environment: &str, error: Option<&str>) {
        let steps = self.failing.remove(environment).map_or(0, |failing| failing.steps) + 1;
        if let Some(error) = error {
            self.failing.insert(environment.into(), Failing { steps, last_error: error.into() });
        }
    }

    /// Forgets the failures of environments that no longer take part.
    pub(crate) fn keep_only(&mut self, takes_part: impl Fn(&String) -> bool) {
        self.failing.retain(|name, _| takes_part(name));
    }

    /// Steps with nothing to learn count only in a run's last part, since a later one may do better.
    pub(super) fn have_lasted(&self, steps: u64, is_last_part: bool) -> bool {
        let latest = self.empty_steps.iter().rev();
        let empty = latest.take_while(|empty| empty.is_fault || is_last_part).count();
        empty as u64 >= steps || self.failing.values().any(|failing| failing.steps >= steps)
    }

    /// What to say of a run that they have ended at `step`.
    pub(super) fn error(&self, step: u64) -> Option<Error> {
        let longest = self.failing.iter().max_by_key(|(_, failing)| failing.steps);
        if let Some((name, Failing { steps, last_error })) = longest {
            return Some(Error::Unscored(format!(
                "stopped and saved at step {step}, since many replies of `{name}` had no score in each of its last {steps} steps: {last_error}"
            )));
        }
        let why = &self.empty_steps.last()?.why;
        Some(Error::NothingToLearn(format!(
            "stopped and saved at step {step}, with nothing learned in the last {} steps: {why}",
            self.empty_steps.len()
        )))
    }
}
