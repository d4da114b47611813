//! A run's folder: claiming it, and checking that it belongs to this recipe.

use std::fs::{self, File, TryLockError};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::recipe::Recipe;

const FORMAT: u64 = 1;
/// Marks the folder as a run's, holds its format, and is locked while the run is going.
const MARKER: &str = "run.json";
const RECIPE: &str = "recipe.toml";
const QUEUE: &str = "queue";
const CONTENTS: [&str; 11] = [
    QUEUE,
    "checkpoints",
    "adapter",
    "samples",
    "metrics.jsonl",
    "batches.jsonl",
    "rounds.jsonl",
    "replay.jsonl",
    "kept",
    "FINAL_POLICY.txt",
    RECIPE,
];

/// The claim ends when this is dropped, or when the process dies.
pub(crate) struct RunFolder {
    pub(crate) path: PathBuf,
    _lock: File,
}

impl RunFolder {
    pub(crate) fn default_path(recipe: &str) -> PathBuf {
        Path::new("runs").join(Path::new(recipe).file_stem().unwrap_or_default())
    }

    pub(crate) async fn claim(path: PathBuf, recipe: &Recipe) -> Result<Self> {
        let shown = path.display().to_string();
        if !path.join(MARKER).exists()
            && let Some(name) = CONTENTS.iter().find(|name| path.join(name).exists())
        {
            bail!(
                "{shown} is not a run's folder, and its `{name}` would be overwritten; choose another --out"
            );
        }
        let mut lock = fs::create_dir_all(&path)
            .and_then(|()| {
                File::options().read(true).append(true).create(true).open(path.join(MARKER))
            })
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
        check_format(&mut lock).with_context(|| format!("{shown}/{MARKER}"))?;
        let folder = Self { path, _lock: lock };
        folder.adopt(recipe).await?;
        Ok(folder)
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

    async fn adopt(&self, recipe: &Recipe) -> Result<()> {
        let (path, shown) = (self.path.join(RECIPE), self.path.display());
        if path.exists()
            && let Some(key) =
                recipe.first_conflict(&Recipe::load(&path.to_string_lossy(), &[])?)?
        {
            ensure!(
                !rollcage_trainer::has_learned(&self.path).await?,
                "{shown} holds a run with another `{key}`; set it back to resume that run, or choose another --out"
            );
            // With the queue on a server elsewhere, its checkpoint has to stay.
            if self.queue().exists() {
                tracing::info!(
                    "starting afresh: `{key}` has changed, and the run in {shown} had saved no update"
                );
                self.clear()?;
            }
        }
        let (partial, text) = (path.with_extension("partial"), toml::to_string(recipe)?);
        fs::write(&partial, text)
            .and_then(|()| fs::rename(&partial, &path))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

fn check_format(marker: &mut File) -> Result<()> {
    let mut text = String::new();
    marker.read_to_string(&mut text)?;
    if text.is_empty() {
        return Ok(marker.write_all(format!("{{\"format\": {FORMAT}}}\n").as_bytes())?);
    }
    let format = serde_json::from_str::<serde_json::Value>(&text)
        .ok()
        .and_then(|marker| marker["format"].as_u64());
    ensure!(
        format.context("Rollcage did not write this file; choose another --out")? <= FORMAT,
        "a newer Rollcage made this run; upgrade this one"
    );
    Ok(())
}
