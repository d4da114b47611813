//! Which of a hub model's files to download.

use std::path::{Path, PathBuf};

use rollcage_hub::{DownloadProgress, Repository};

use crate::files::{self, CONFIG, WEIGHTS, WEIGHTS_INDEX};
use crate::{Architecture, Error};

const OPTIONAL_FILES: [&str; 4] =
    ["tokenizer_config.json", "chat_template.jinja", "generation_config.json", WEIGHTS_INDEX];
const TOKENIZER: &str = "tokenizer.json";

/// The cached folder of `name`. A complete one is used without asking the hub, so a resumed run
/// gets the same weights and needs no network.
pub(crate) fn snapshot(
    name: &str,
    with_weights: bool,
    progress: &dyn DownloadProgress,
) -> Result<PathBuf, Error> {
    let failure = |file: &str, cause: &str| Error::Download {
        model: name.into(),
        file: file.into(),
        cause: cause.into(),
    };
    let explain = |error| match error {
        rollcage_hub::Error::NotFound => Error::NotFound(name.into()),
        rollcage_hub::Error::Download { file, cause } => failure(&file, &cause),
        rollcage_hub::Error::Cache { path, cause } => Error::file(&path, cause),
    };
    let repository = Repository::model(name, progress).map_err(explain)?;
    let cached = repository.cached_commit().map(|commit| repository.snapshot(&commit));
    if let Some(folder) = cached.filter(|folder| is_complete(folder)) {
        return Ok(folder);
    }

    let commit = repository.latest_commit(CONFIG).map_err(explain)?;
    let folder = repository.snapshot(&commit);
    let fetch = |file: &str| repository.fetch(&commit, file).map_err(explain);
    let require = |file: &str| match fetch(file)? {
        true => Ok(()),
        false if file == WEIGHTS => Err(failure(file, "the model has no safetensors weights")),
        false => Err(failure(file, "the model has no such file")),
    };
    require(CONFIG)?;
    // Refuse an unsupported model before fetching gigabytes of it.
    Architecture::read(&folder.join(CONFIG))?;
    require(TOKENIZER)?;
    for file in OPTIONAL_FILES {
        fetch(file)?;
    }
    if with_weights {
        files::shards(&folder)?.iter().try_for_each(|file| require(file))?;
        repository.set_cached_commit(&commit).map_err(explain)?;
    }
    Ok(folder)
}

/// Weights are fetched last, so their presence implies that of the optional files.
fn is_complete(folder: &Path) -> bool {
    let has = |file: &str| folder.join(file).exists();
    has(CONFIG)
        && has(TOKENIZER)
        && files::shards(folder).is_ok_and(|all| all.iter().all(|f| has(f)))
}
