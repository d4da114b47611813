//! The checks of a recipe against its model and its data, which need none of the model's weights.

use anyhow::{Result, anyhow};
use rollcage_envs::{HeldOut, Inspection};
use rollcage_model::{Adapter, ModelFiles};
use rollcage_rollout_server::check_batch;

use super::Recipe;

const HIGHEST_FULL_RATE: f64 = 1e-4;

type Inspections<'a> = Vec<(&'a str, Inspection)>;

impl Recipe {
    /// Gives what each environment will ask of the run, and the weights that it starts from.
    pub(crate) fn check(&self, files: &ModelFiles) -> Result<(Inspections<'_>, Option<Adapter>)> {
        let held_out = HeldOut::of(self.environments.values(), self.seed);
        let (inspections, start) = (
            self.inspect(files.architecture.context_length as u32, &held_out)?,
            self.start(files)?,
        );
        for phase in &self.course.phases {
            let working = inspections
                .iter()
                .filter(|(name, _)| !phase.resting.iter().any(|resting| resting == name));
            let profiles =
                Vec::from_iter(working.map(|(name, inspection)| (*name, inspection.profile)));
            let place = match &phase.name[..] {
                "" => String::new(),
                name => format!("in phases.{name}, "),
            };
            let rate = phase.optimizer.learning_rate;
            if self.course.is_full() && rate > HIGHEST_FULL_RATE {
                tracing::warn!(
                    "{place}optimizer.learning_rate is {rate}, which suits an adapter and can wreck a whole model; try 1e-5 or less"
                );
            }
            check_batch(phase.train.batch_size, &profiles, self.queue)
                .map_err(|error| anyhow!("{place}{error}"))?;
        }
        Ok((inspections, start))
    }
}
