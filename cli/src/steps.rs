//! Finding a run's weights: its latest, `RUN@STEP` and `RUN@best`.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rollcage_model::Pointer;
use rollcage_run_folder::{
    ADAPTER, BATCHES, DECISIONS, KeptSteps, ORIGIN, STEP_INDEX, Standing, State, WEIGHTS,
    is_marked, read_rows,
};
use rollcage_trainer::Verdict;
use serde::Deserialize;

/// Where a run keeps its latest weights.
pub(crate) fn weights_of(run: &Path) -> PathBuf {
    run.join(if Pointer::is_in(&run.join(WEIGHTS)) { WEIGHTS } else { ADAPTER })
}

#[derive(Clone, Copy)]
pub(crate) enum Which {
    Step(u64),
    Best,
}

/// The run and its step, if `name` is of that form. A path that exists is never.
pub(crate) fn split(name: &Path) -> Result<Option<(PathBuf, Which)>> {
    let Some((run, which)) = name.to_str().and_then(|name| name.rsplit_once('@')) else {
        return Ok(None);
    };
    if name.exists() || !is_marked(run.as_ref()) {
        return Ok(None);
    }
    let which = match (which, which.parse()) {
        ("best", _) => Which::Best,
        (_, Ok(step)) => Which::Step(step),
        _ => bail!("`{which}` is no step; write a number, as in {run}@40, or {run}@best"),
    };
    Ok(Some((run.into(), which)))
}

pub(crate) fn kept_in(run: &Path) -> Result<KeptSteps> {
    let (path, shown) = (run.join(STEP_INDEX), run.display());
    ensure!(
        path.exists(),
        "{shown} has kept no step yet; let it reach a checkpoint, or if it is over, run it again"
    );
    let text =
        rollcage_text::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    serde_json::from_str(&text).with_context(|| {
        format!("{} is damaged; run the run again, which writes it anew", path.display())
    })
}

impl Which {
    pub(crate) fn step_of(self, run: &Path) -> Result<u64> {
        match self {
            Self::Step(step) => Ok(step),
            Self::Best => kept_in(run)?.best.with_context(|| {
                format!(
                    "{} has no best step, since none has a held-out score; name a step",
                    run.display()
                )
            }),
        }
    }
}

pub(crate) fn listed(steps: impl IntoIterator<Item = u64>) -> String {
    Vec::from_iter(steps.into_iter().map(|step| step.to_string())).join(", ")
}

/// A run that is going, or was cut off, is ahead of its weights. Says so, and refuses those of its start.
pub(crate) fn check_saved(run: &Path) -> Result<()> {
    #[derive(Deserialize)]
    struct Row {
        step: u64,
    }
    let remedy = match Standing::of(run).map(|standing| standing.state) {
        Some(State::Running) => {
            "let it reach a checkpoint, or if it was killed, run it again to resume"
        }
        Some(State::Failed) => "run it again to resume",
        _ => return Ok(()),
    };
    let Ok(KeptSteps { latest, .. }) = kept_in(run) else { return Ok(()) };
    let (mut trained, shown) = (0, run.display());
    read_rows(&run.join(BATCHES), |row: Row| trained = row.step)?;
    if trained > latest {
        ensure!(
            latest > 0,
            "{shown} reached step {trained}, but has kept only the weights that it began with; {remedy}"
        );
        tracing::warn!("{shown} reached step {trained}, but has kept none after step {latest}");
    }
    Ok(())
}

/// The folder that has the weights of `RUN@STEP`. Any other name stands for itself.
pub(crate) fn resolve(name: &Path) -> Result<PathBuf> {
    let Some((run, which)) = split(name)? else { return Ok(name.into()) };
    let (step, kept) = (which.step_of(&run)?, kept_in(&run)?);
    if matches!(which, Which::Best) {
        check_saved(&run)?;
    }
    match kept.folders.get(&step) {
        Some(folder) => Ok(run.join(folder)),
        None if step == 0 && run.join(ORIGIN).is_dir() => {
            bail!("{} is the fork's start, so use {}", name.display(), run.join(ORIGIN).display())
        }
        None if step > kept.latest => {
            bail!("{} has kept no step after {}", run.display(), kept.latest)
        }
        None if step == 0 => {
            bail!("{} is the run's start, so use the model that it began with", name.display())
        }
        None => bail!(
            "{} has not kept step {step}, but only {}; train.keep_checkpoints keeps more",
            run.display(),
            listed(kept.folders.into_keys())
        ),
    }
}

/// The step of the `weights` that are in a folder of the `run`.
pub(crate) fn step_in(run: &Path, weights: &Path) -> Option<u64> {
    let (kept, weights) = (kept_in(run).ok()?, std::path::absolute(weights).ok()?);
    let latest = [ADAPTER, WEIGHTS].map(|folder| (kept.latest, folder.to_owned()));
    let mut all = kept.folders.into_iter().chain(latest);
    all.find(|(_, folder)| run.join(folder) == weights).map(|(step, _)| step)
}

/// If the gate turned down the weights of `step`, the step whose weights it put back.
pub(crate) fn rolled_back_to(run: &Path, step: u64) -> io::Result<Option<u64>> {
    #[derive(Deserialize)]
    struct Row {
        step: u64,
        decision: Verdict,
    }
    let (mut kept, mut put_back) = (0, None);
    read_rows(&run.join(DECISIONS), |row: Row| {
        let is_reverted = row.decision == Verdict::Revert;
        if !is_reverted {
            kept = row.step;
        }
        if row.step == step {
            put_back = is_reverted.then_some(kept);
        }
    })?;
    Ok(put_back)
}
