//! Writing files on this machine.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

fn advice(cause: &io::Error) -> &'static str {
    const TOO_MANY_OPEN_FILES: i32 = 24;
    if cause.raw_os_error() == Some(TOO_MANY_OPEN_FILES) {
        return "raise the limit, as with `ulimit -n`";
    }
    "check the disk's free space and permissions"
}

#[derive(Debug, thiserror::Error)]
#[error("cannot write {}: {cause}; {}", path.display(), advice(cause))]
pub struct WriteError {
    path: PathBuf,
    cause: io::Error,
}

impl WriteError {
    pub fn new(path: &Path, cause: io::Error) -> Self {
        Self { path: path.to_owned(), cause }
    }
}

/// Replaces a file at once, so that a reader never sees half of it. It has one writer at a time, so
/// whatever a killed one left is written over.
pub fn replace_file(path: &Path, content: impl AsRef<[u8]>) -> Result<(), WriteError> {
    let name = path.file_name().unwrap_or_default().display();
    let partial = path.with_file_name(format!(".{name}.partial"));
    let write = || {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut file = File::create(&partial)?;
        file.write_all(content.as_ref())?;
        file.sync_data()?;
        fs::rename(&partial, path)
    };
    write().map_err(|cause| WriteError::new(path, cause))
}
