//! The weights of a run that has trained them all, found by the folder that points at them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, ensure};
use rollcage_model::{ModelFiles, Pointer};
use rollcage_storage::{Location, Storage, replace_file};
use tokio::runtime::Handle;
use tokio::task::block_in_place;

use crate::adapters;

/// In the pointer's folder. It has a copy of what is needed of one checkpoint in S3.
const DOWNLOADED: &str = "downloaded";

/// The manifest comes last, so the copy is whole if it has that.
async fn download(
    pointer: &Pointer,
    bucket: &Location,
    base: &ModelFiles,
    folder: PathBuf,
) -> Result<PathBuf> {
    let manifest_path = folder.join(&pointer.checkpoint);
    if manifest_path.exists() {
        return Ok(folder);
    }
    tracing::info!("copying the weights from {bucket} to {}", folder.display());
    fs::remove_dir_all(&folder).ok();
    let storage = Storage::open(bucket)?;
    let manifest = storage.get(&pointer.checkpoint).await?;
    for (name, _) in pointer.parts(&manifest, base).map_err(Error::msg)? {
        replace_file(&folder.join(&name), storage.get(&name).await?)?;
    }
    replace_file(&manifest_path, manifest)?;
    Ok(folder)
}

/// `base`, with the weights that `folder` points at in place of its own.
pub(crate) fn laid_over(folder: &Path, base: ModelFiles) -> Result<ModelFiles> {
    let pointer = Pointer::read(folder)?;
    let fingerprints = adapters::required_base(&base)?.zip(pointer.base_fingerprint.clone());
    ensure!(
        fingerprints.is_none_or(|(given, trained)| given == trained),
        "{} was trained from another model, {}; give that one, or pass --allow-other-base",
        folder.display(),
        pointer.base_model
    );
    block_in_place(|| {
        let checkpoints = match pointer.checkpoints(folder)? {
            Location::Folder(checkpoints) => checkpoints,
            bucket => Handle::current()
                .block_on(download(&pointer, &bucket, &base, folder.join(DOWNLOADED)))
                .context("cannot fetch the run's weights")?,
        };
        Ok(pointer.laid_over(base, &checkpoints)?)
    })
}
