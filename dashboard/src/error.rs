use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("there is no run in {0}; name the folder that `rollcage run` wrote")]
    NoRun(String),
    #[error("a newer Rollcage made the run in {}; upgrade this one", .0.display())]
    Newer(PathBuf),
    #[error("cannot draw the chart: {0}")]
    Chart(String),
    #[error("{0}")]
    Wandb(String),
}

impl Error {
    pub(crate) fn reading(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Read { path: path.to_owned(), cause }
    }
}
