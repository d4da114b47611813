//! Loading an adapter, but not onto a base that it was not trained on.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use rollcage_model::{Adapter, ModelFiles};

static ALLOWS_OTHER_BASE: AtomicBool = AtomicBool::new(false);

/// For the whole process.
pub(crate) fn allow_other_base() {
    ALLOWS_OTHER_BASE.store(true, Ordering::Relaxed);
}

pub(crate) fn allows_other_base() -> bool {
    ALLOWS_OTHER_BASE.load(Ordering::Relaxed)
}

/// The fingerprint that adapters for this model must have, if they have any.
pub(crate) fn required_base(files: &ModelFiles) -> Result<Option<String>> {
    Ok(if allows_other_base() { None } else { files.base_fingerprint()? })
}

pub(crate) fn load(folder: &Path, files: &ModelFiles) -> Result<Adapter> {
    let adapter = Adapter::load(folder, &files.architecture)?;
    if let Some(fingerprint) = required_base(files)? {
        Adapter::check_base(folder, &fingerprint)?;
    }
    Ok(adapter)
}
