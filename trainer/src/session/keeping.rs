//! The steps whose weights stay in the run's folder: those of the newest checkpoints, and the best.

use std::fs;

use rollcage_run_folder::{KeptSteps, STEP_INDEX, STEPS, kept_adapter, kept_step};
use rollcage_storage::replace_file;
use serde_json::json;

use super::Session;
use crate::checkpoint::Extent;
use crate::position::Position;
use crate::{Best, Error};

impl Session<'_, '_> {
    /// For a run with no gate. `score` is that of the current weights.
    pub(super) async fn keep_if_best(&mut self, score: f64) -> Result<(), Error> {
        let Position { step, updates, ref best, .. } = *self.position();
        if best.as_ref().is_some_and(|best| best.score > score) {
            return Ok(());
        }
        let folder = self.config.folder.join(kept_step(step));
        let mut snapshot = None;
        if !self.config.course.is_full() {
            self.save_weights(&folder, "")?;
        } else if updates > 0 {
            // Before any update they are the model's own, and not worth a copy.
            let name = self.rank.save(&self.checkpoints, None, Extent::Parameters).await?;
            self.save_weights(&folder, snapshot.insert(name))?;
        }
        self.schedule.position.best = Some(Best { step, score, snapshot });
        Ok(())
    }

    /// Brings the kept steps into line with the `checkpoint` that has just been committed.
    pub(super) fn keep_step(&self, checkpoint: &str) -> Result<(), Error> {
        let Position { step, gate, best, .. } = self.position();
        let folder = self.config.folder.join(kept_step(*step));
        if gate.kept.digest == self.weights.digest {
            // The gate has these weights, and after a rollback they are not this step's.
            fs::remove_dir_all(folder).ok();
        } else {
            let own = best.as_ref().filter(|best| best.step == *step);
            self.save_weights(
                &folder,
                own.and_then(|it| it.snapshot.as_deref()).unwrap_or(checkpoint),
            )?;
        }
        let kept = self.kept_steps();
        replace_file(&self.config.folder.join(STEP_INDEX), format!("{:#}\n", json!(kept)))?;

        for entry in self.config.folder.join(STEPS).read_dir().into_iter().flatten().flatten() {
            let number = entry.file_name().to_string_lossy().parse::<u64>();
            if number.is_ok_and(|number| number < *step && !kept.folders.contains_key(&number)) {
                // One that stays does no harm.
                fs::remove_dir_all(entry.path()).ok();
            }
        }
        Ok(())
    }

    fn kept_steps(&self) -> KeptSteps {
        let Position { step, gate, best, former_bests, kept_steps, .. } = self.position();
        let has_weights = |best: &Best| best.snapshot.is_some() || !self.config.course.is_full();
        let former = former_bests.iter().filter(|best| has_weights(best)).map(|best| &best.step);
        let saved = kept_steps.iter().chain(former).chain([step]);
        let saved = saved.map(|&step| (step, kept_step(step)));
        let mut kept = KeptSteps { latest: *step, best: None, folders: saved.collect() };
        kept.folders.retain(|_, folder| self.config.folder.join(folder).exists());
        if gate.decisions > 0 {
            kept.latest = gate.kept.evaluation.step;
            kept.folders.insert(kept.latest, kept_adapter(gate.kept.round));
        }
        if let Some(best @ Best { step, .. }) = best {
            kept.best = Some(*step);
            if gate.decisions > 0 {
                kept.folders.insert(*step, kept_adapter(gate.best_round));
            } else if has_weights(best) {
                kept.folders.insert(*step, kept_step(*step));
            }
        }
        kept
    }
}
