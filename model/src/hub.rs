//! Which of a hub model's files to download.

use std::path::{Path, PathBuf};

use rollcage_hub::Error::{NotFound, Offline, Refused};
use rollcage_hub::{DownloadProgress, Repository};

use crate::Error;
use crate::files::{self, CONFIG, PROCESSOR_FILES, WEIGHTS, WEIGHTS_INDEX};
use crate::tokenizer_files::{OPTIONAL_FILES, TOKENIZER, has_default_template, template_name};

/// A model's name without its revision, and the revision: `OWNER/NAME@REVISION` names one.
pub fn split_revision(name: &str) -> (&str, Option<&str>) {
    match name.split_once('@') {
        Some((bare, revision)) if !Path::new(name).is_dir() => (bare, Some(revision)),
        _ => (name, None),
    }
}

/// The cached folder of `name`. A cached commit is kept to, so a resumed run gets the same weights.
pub(crate) fn snapshot(
    name: &str,
    with_weights: bool,
    progress: &dyn DownloadProgress,
) -> Result<PathBuf, Error> {
    let (bare, revision) = split_revision(name);
    let revision = revision.unwrap_or("main");
    let explain = |error| Error::hub(name, error);
    let repository = Repository::model(bare, progress).map_err(explain)?;
    let at = |commit: String| Snapshot {
        name,
        repository: &repository,
        folder: repository.snapshot(&commit),
        commit,
        with_weights,
    };

    if let Some(cached) = repository.cached_commit(revision).map(at).filter(Snapshot::can_run) {
        // Another program may have left out files that it had no use for.
        match cached.complete() {
            Ok(()) => {}
            // A download of the whole repository leaves no record of the files that it lacks.
            Err(Error::Hub { cause: Offline { .. }, .. })
                if has_default_template(&cached.folder) => {}
            Err(error) => {
                tracing::warn!("going on with the cached files, which may not be all: {error}")
            }
        }
        return Ok(cached.folder);
    }
    let latest = at(repository.latest_commit(revision, CONFIG).map_err(explain)?);
    latest.complete()?;
    repository.set_cached_commit(revision, &latest.commit).map_err(explain)?;
    Ok(latest.folder)
}

struct Snapshot<'a> {
    name: &'a str,
    repository: &'a Repository<'a>,
    commit: String,
    folder: PathBuf,
    with_weights: bool,
}

impl Snapshot<'_> {
    fn can_run(&self) -> bool {
        let has = |file: &str| self.folder.join(file).exists();
        let has_weights =
            || files::shards(&self.folder).is_ok_and(|all| all.iter().all(|f| has(f)));
        has(CONFIG) && has(TOKENIZER) && (!self.with_weights || has_weights())
    }

    /// Asks the hub only for files that the cache neither has nor knows to be absent.
    fn complete(&self) -> Result<(), Error> {
        self.require(CONFIG)?;
        // Refuse an unsupported model before fetching gigabytes of it.
        let is_wrapped = files::read_architecture(&self.folder)?.is_wrapped;
        self.require(TOKENIZER)?;
        if OPTIONAL_FILES.iter().any(|file| self.repository.has(&self.commit, file).is_none()) {
            self.named_templates()?;
        }
        for file in
            OPTIONAL_FILES.into_iter().chain(PROCESSOR_FILES.into_iter().filter(|_| is_wrapped))
        {
            self.optional(file)?;
        }
        if self.with_weights {
            self.weights()?;
        }
        Ok(())
    }

    fn named_templates(&self) -> Result<(), Error> {
        let mut files = match self.repository.latest_listing(&self.commit) {
            Ok(listing) => listing.files,
            // Some mirrors serve files but no lists.
            Err(NotFound | Refused(_) | Offline { .. }) => return Ok(()),
            Err(error) => return Err(Error::hub(self.name, error)),
        };
        files.retain(|file| template_name(file).is_some());
        files.iter().try_for_each(|file| self.require(file))
    }

    fn weights(&self) -> Result<(), Error> {
        if let Some(file) = files::stated_weights(&self.folder)? {
            self.require(&file)?;
        } else if !self.optional(WEIGHTS)? && !self.optional(WEIGHTS_INDEX)? {
            return Err(self.lacks("safetensors weights"));
        }
        files::shards(&self.folder)?.iter().try_for_each(|file| self.require(file))
    }

    fn optional(&self, file: &str) -> Result<bool, Error> {
        let exists = self.repository.fetch_optional(&self.commit, file);
        exists.map_err(|error| Error::hub(self.name, error))
    }

    fn require(&self, file: &str) -> Result<(), Error> {
        let exists = self.repository.fetch(&self.commit, file);
        if exists.map_err(|error| Error::hub(self.name, error))? {
            return Ok(());
        }
        Err(self.lacks(file))
    }

    fn lacks(&self, what: &str) -> Error {
        Error::Incomplete { model: self.name.into(), lacks: what.into() }
    }
}
