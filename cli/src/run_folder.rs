//! A run's folder: claiming it, checking that it belongs to this recipe, and saying how the run stands.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use rollcage_model::Adapter;
use rollcage_run_folder::{
    ADAPTER, CHECKPOINTS, CONTENTS, FORMAT, KEPT, MARKER, ORIGIN, PULSE, QUEUE, RECIPE, STATE,
    Standing, State, format_in, marker_text,
};
use rollcage_storage::{Location, replace_file};
use rollcage_trainer::saved_updates;
use serde_json::json;
use tokio::task::JoinSet;

use crate::recipe::Recipe;
use crate::terminal::in_a_line;

/// The claim ends when this is dropped, or when the process dies.
pub(crate) struct RunFolder {
    pub(crate) path: PathBuf,
    _lock: File,
    pulse: JoinSet<()>,
}

impl RunFolder {
    pub(crate) fn default_path(recipe: &str) -> PathBuf {
        Path::new("runs").join(Path::new(recipe).file_stem().unwrap_or_default())
    }

    /// Whether `recipe` may run in `path`, which it leaves as it is. If the recipe differs from that
    /// of a run there that has learned nothing yet, this is the first key that does.
    pub(crate) async fn check(
        path: &Path,
        checkpoints: &Location,
        recipe: &Recipe,
    ) -> Result<Option<String>> {
        let (shown, earlier) = (path.display(), path.join(RECIPE));
        match rollcage_text::read(path.join(MARKER)) {
            Ok(marker) => check_format(&marker).with_context(|| format!("{shown}/{MARKER}"))?,
            Err(_) if path.join(MARKER).exists() => {
                bail!("cannot read {shown}/{MARKER}; choose another --out")
            }
            Err(_) => {
                if let Some(name) = CONTENTS.iter().find(|name| path.join(name).exists()) {
                    bail!(
                        "{shown} is not a run's folder, and its `{name}` would be overwritten; choose another --out"
                    );
                }
            }
        }
        let earlier =
            earlier.exists().then(|| Recipe::load(&earlier.to_string_lossy(), &[])).transpose()?;
        let conflict =
            earlier.as_ref().map(|earlier| recipe.first_conflict(earlier)).transpose()?.flatten();
        let (updates, trained) =
            (saved_updates(checkpoints).await?, trained_weights(path, earlier.as_ref()));
        if let Some(key) = &conflict {
            let own_updates = saved_updates(&path.join(CHECKPOINTS).into()).await?;
            let is_origin =
                matches!(&key[..], "model.name" | "model.adapter") && path.join(ORIGIN).is_dir();
            let remedy =
                if is_origin { "give the --from that it began with" } else { "set it back" };
            ensure!(
                trained.is_none() && updates.max(own_updates) <= Some(0),
                "{shown} holds a run with another `{key}`; {remedy} to resume that run, or choose another --out"
            );
        }
        if let Some(trained) = trained.filter(|_| updates.is_none()) {
            let trained = trained.display();
            bail!(
                "{trained} holds trained weights, and there is no checkpoint in {checkpoints} to go on from; give the \
                 --checkpoints that the run began with, or train them further in another --out with --set model.adapter={trained}"
            );
        }
        Ok(conflict)
    }

    pub(crate) async fn claim(
        path: PathBuf,
        checkpoints: &Location,
        recipe: &Recipe,
    ) -> Result<Self> {
        let shown = path.display().to_string();
        // The marker would make any folder look like a run's.
        if !path.join(MARKER).exists() {
            Self::check(&path, checkpoints, recipe).await?;
        }
        let mut lock = fs::create_dir_all(&path)
            .and_then(|()| File::options().append(true).create(true).open(path.join(MARKER)))
            .map_err(|error| {
                anyhow::anyhow!("cannot write to {shown}: {error}; choose another --out")
            })?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("{shown} is in use by another run; stop that one, or choose another --out")
            }
            // Some network file systems have no locks. The queue still fences a second trainer.
            Ok(()) | Err(TryLockError::Error(_)) => {}
        }
        if lock.metadata()?.len() == 0 {
            lock.write_all(marker_text().as_bytes())
                .with_context(|| format!("{shown}/{MARKER}"))?;
        }
        let conflict = Self::check(&path, checkpoints, recipe).await?;
        let mut folder = Self { path, _lock: lock, pulse: JoinSet::new() };
        folder.adopt(recipe, conflict)?;
        folder.say(State::Running, "")?;
        folder.pulse.spawn(keep_touching(folder.path.join(STATE)));
        Ok(folder)
    }

    fn say(&self, state: State, why: &str) -> Result<()> {
        let standing = json!(Standing { state, why: why.into() });
        Ok(replace_file(&self.path.join(STATE), format!("{standing}\n"))?)
    }

    /// Records how the run has ended: whether it was interrupted, or else its error.
    pub(crate) async fn end(self, outcome: Result<bool, &anyhow::Error>) {
        let said = match outcome {
            Ok(false) => self.say(State::Finished, "nothing is left to train"),
            Ok(true) => {
                self.say(State::Stopped, "it was interrupted, and saved; run it again to resume")
            }
            Err(error) => self.say(State::Failed, &in_a_line(error)),
        };
        if let Err(error) = said {
            tracing::warn!("{error}");
        }
        rollcage_dashboard::let_pages_catch_up().await;
    }

    pub(crate) fn queue(&self) -> PathBuf {
        self.path.join(QUEUE)
    }

    fn clear(&self) -> Result<()> {
        for path in
            CONTENTS.map(|name| self.path.join(name)).into_iter().filter(|path| path.exists())
        {
            let removed =
                if path.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) };
            removed.with_context(|| format!("cannot remove {}", path.display()))?;
        }
        Ok(())
    }

    fn adopt(&self, recipe: &Recipe, conflict: Option<String>) -> Result<()> {
        let shown = self.path.display();
        // With the queue on a server elsewhere, its checkpoint has to stay.
        if let Some(key) = conflict.as_ref().filter(|_| self.queue().exists()) {
            tracing::info!(
                "starting afresh: `{key}` has changed, and the run in {shown} had saved no update"
            );
            self.clear()?;
        }
        // Later it is the trainer's to write, which knows whether there is anything left to train.
        let file = self.path.join(RECIPE);
        if conflict.is_some() || !file.exists() {
            replace_file(&file, toml::to_string(recipe)?)?;
        }
        Ok(())
    }
}

/// A beat that is missed does no harm.
async fn keep_touching(path: PathBuf) {
    loop {
        tokio::time::sleep(PULSE).await;
        let file = File::options().append(true).open(&path);
        file.and_then(|file| file.set_modified(SystemTime::now())).ok();
    }
}

/// A folder in the run at `path` that holds weights which exist nowhere else.
fn trained_weights(path: &Path, recipe: Option<&Recipe>) -> Option<PathBuf> {
    let is_inside = |folder: &&Path| {
        folder
            .canonicalize()
            .ok()
            .zip(path.canonicalize().ok())
            .is_some_and(|(folder, run)| folder.starts_with(run))
    };
    let start = recipe
        .and_then(|recipe| recipe.model.adapter.as_deref())
        .filter(|folder| !is_inside(folder));
    let start = start.and_then(Adapter::learned_in);
    let kept = path.join(KEPT).read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let mut folders = [path.join(ADAPTER)].into_iter().chain(kept);
    folders.find(|folder| Adapter::learned_in(folder).is_some_and(|learned| Some(learned) != start))
}

/// It is empty if a run was killed as it began.
fn check_format(text: &str) -> Result<()> {
    if text.is_empty() {
        return Ok(());
    }
    ensure!(
        format_in(text).context("Rollcage did not write this file; choose another --out")?
            <= FORMAT,
        "a newer Rollcage made this run; upgrade this one"
    );
    Ok(())
}
