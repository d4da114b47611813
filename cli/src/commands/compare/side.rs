//! Finding the evaluation that a name stands for.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use rollcage_run_folder::{ItemScores, SCORES, is_marked, read_rows};
use serde::Deserialize;

use crate::steps::{self, Which};

#[derive(Deserialize)]
struct Row {
    step: u64,
    #[serde(flatten)]
    scores: ItemScores,
}

pub(super) struct Side {
    /// With its step, if it is of a run.
    pub(super) name: String,
    /// By name. None is without scores.
    pub(super) environments: BTreeMap<String, ItemScores>,
}

impl Side {
    /// `name` is a run, one of its steps, or the folder of an `eval --out`.
    pub(super) fn read(name: &Path) -> Result<Self> {
        let (folder, which) = match steps::split(name)? {
            Some((run, which)) => (run, which),
            None if is_marked(name) => {
                let latest = steps::kept_in(name)?.latest;
                (name.into(), Which::Step(steps::rolled_back_to(name, latest)?.unwrap_or(latest)))
            }
            None => (name.into(), Which::Step(0)),
        };
        let (step, shown) = (which.step_of(&folder)?, folder.display());
        ensure!(
            folder.is_dir(),
            "{shown} is not a folder; give a run's, RUN@STEP, or that of an `eval --out`"
        );
        let name = if is_marked(&folder) { format!("{shown}@{step}") } else { shown.to_string() };
        let weights = if is_marked(&folder) { &name } else { "ADAPTER" };
        let fix = format!(
            "evaluate it with `rollcage eval RECIPE --adapter {weights} --out DIR`, and give DIR"
        );
        ensure!(folder.join(SCORES).exists(), "{shown} holds no evaluation's {SCORES}; {fix}");

        if let Some(kept) = steps::rolled_back_to(&folder, step)? {
            tracing::warn!(
                "the scores of {name} are of weights that the gate turned down; it put back those of step {kept}"
            );
        }

        let (mut environments, mut evaluated) = (BTreeMap::new(), BTreeSet::new());
        let damaged = read_rows(&folder.join(SCORES), |row: Row| {
            evaluated.insert(row.step);
            if row.step == step {
                environments.insert(row.scores.environment.clone(), row.scores);
            }
        })?;
        if damaged > 0 {
            tracing::warn!("{shown}/{SCORES} is damaged: {damaged} of its lines cannot be read");
        }
        ensure!(!evaluated.is_empty(), "{shown} has no evaluation; {fix}");
        if environments.is_empty() {
            bail!(
                "{shown} has no evaluation of step {step}, but only of {}; name one of those, or if that step was kept, {fix}",
                steps::listed(evaluated)
            );
        }
        if let Some(unscored) = environments.values().find(|it| it.scores.is_empty()) {
            bail!(
                "too many items of `{}` have no score in {name}; its samples/eval.jsonl says why. Mend that, {fix}",
                unscored.environment
            );
        }
        Ok(Self { name, environments })
    }
}
