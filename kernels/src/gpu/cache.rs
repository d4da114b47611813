//! Where compiled kernels and the tuner's choices are kept between runs.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::UNIX_EPOCH;

/// Rollcage's part of the user's cache.
pub(super) fn root() -> Option<PathBuf> {
    let chosen = std::env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty());
    let cache = chosen.map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")))?;
    Some(cache.join("rollcage"))
}

/// CubeCL names a compiled kernel by its arguments alone. So there is a folder for each build of
/// the program, and in it one for each kind of card with its driver and compiler.
///
/// `None` if there is nowhere to write, or if the process can see cards of several kinds.
pub(super) fn folder() -> Option<&'static Path> {
    static FOLDER: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
        let program = std::env::current_exe().and_then(fs::metadata).ok()?;
        let seconds = program.modified().ok()?.duration_since(UNIX_EPOCH).ok()?.as_secs();
        let folder = root()?.join(format!("kernels/{seconds}-{}", program.len()));
        #[cfg(feature = "cuda")]
        let folder = match &super::cuda::kinds_of_card()[..] {
            [] => folder,
            [kind] => folder.join(kind),
            _ => return None,
        };
        fs::create_dir_all(&folder).ok().map(|()| folder)
    });
    FOLDER.as_deref()
}

pub(super) fn recall(name: &str) -> Option<String> {
    fs::read_to_string(folder()?.join(name)).ok()
}

/// Other processes see the whole text or none of it. With nowhere to write, the next run only has
/// to do the work again.
pub(super) fn keep(name: &str, text: &str) {
    let write = |folder: &Path| {
        let file = tempfile::NamedTempFile::new_in(folder)?;
        fs::write(&file, text)?;
        file.persist(folder.join(name)).map_err(std::io::Error::from)
    };
    folder().map(write);
}
