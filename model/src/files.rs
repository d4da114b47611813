//! The folder that holds a model.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rollcage_hub::{DownloadProgress, stays_inside};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::architecture::names::{EMBEDDING, HEAD};
use crate::checkpoint::{Checkpoint, Overlay};
use crate::inventory::Piece;
use crate::{
    Architecture, Error, ModelTable, Quantize, family, hub, inventory, peft_config, tokenizer_files,
};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const WEIGHTS_INDEX: &str = "model.safetensors.index.json";
/// See [`crate::Pointer`].
pub(crate) const POINTER: &str = "trained.json";
/// The key of `config.json` that names other weight files than those.
pub(crate) const STATED_WEIGHTS: &str = "transformers_weights";

/// What a wrapper needs to read images and sound. A merged model takes them along.
pub(crate) const PROCESSOR_FILES: [&str; 3] =
    ["preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"];

/// A model's folder, whose architecture is known to be supported.
#[derive(Clone, Debug)]
pub struct ModelFiles {
    pub(crate) folder: PathBuf,
    pub architecture: Architecture,
    /// What `config.json` says, which the weights can overrule.
    pub(crate) claims_tied_head: bool,
    /// Weights that stand in place of the folder's.
    pub(crate) trained: Option<Arc<Overlay>>,
}

impl ModelFiles {
    /// `name` is a folder, or a model on the hub, which is downloaded unless it is in the cache.
    pub fn fetch(name: &str, progress: &dyn DownloadProgress) -> Result<Self, Error> {
        Self::find(name, true, progress)
    }

    /// The same, but the weights may be absent.
    pub fn fetch_without_weights(
        name: &str,
        progress: &dyn DownloadProgress,
    ) -> Result<Self, Error> {
        Self::find(name, false, progress)
    }

    fn find(
        name: &str,
        with_weights: bool,
        progress: &dyn DownloadProgress,
    ) -> Result<Self, Error> {
        match Path::new(name) {
            folder if folder.is_dir() => Self::open(folder),
            _ => Self::open(&hub::snapshot(name, with_weights, progress)?),
        }
    }

    /// The same files, to be loaded so.
    pub fn quantized(mut self, quantize: Option<Quantize>) -> Self {
        self.architecture.is_nf4 = quantize == Some(Quantize::Nf4);
        self
    }

    /// Whether `folder` holds an adapter and no whole model.
    pub fn is_adapter(folder: &Path) -> bool {
        folder.join(peft_config::CONFIG).exists() && !folder.join(CONFIG).exists()
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Files that are the same in this load as the same weights.
    pub fn identity(&self) -> (&Path, bool) {
        let weights = self.trained.as_ref().map_or(&self.folder, |overlay| &overlay.path);
        (weights, self.architecture.is_nf4)
    }

    /// Reads the headers of the weight files, to see that all are there and whole.
    pub fn check_weights(&self) -> Result<(), Error> {
        self.weights().map(drop)
    }

    pub(crate) fn checkpoint(&self) -> Result<Checkpoint, Error> {
        let model = &self.architecture;
        let mut checkpoint =
            Checkpoint::open(&self.folder, shards(&self.folder)?, model, self.claims_tied_head)?;
        let Some(overlay) = &self.trained else { return Ok(checkpoint) };
        for (Piece { name, shape }, place) in ModelTable::new(model).pieces(&checkpoint) {
            checkpoint.replace(&name, &shape, overlay.clone(), place.start);
            // A tied head that the files have too has to stay the same as the embedding.
            if name == EMBEDDING && model.tied_head {
                checkpoint.replace(HEAD, &shape, overlay.clone(), place.start);
            }
        }
        Ok(checkpoint)
    }

    /// The weights, with a warning of whatever else the folder holds that seems meant to count.
    pub(crate) fn weights(&self) -> Result<Checkpoint, Error> {
        let checkpoint = self.checkpoint()?;
        let folder = self.folder.display();
        if self.claims_tied_head && !self.architecture.tied_head {
            tracing::warn!(
                "{folder}: lm_head differs from the embedding, so it is not tied to it; set tie_word_embeddings to false in config.json"
            );
        }
        let unused = inventory::unused(&checkpoint, &self.architecture);
        if !unused.is_empty() {
            let examples = rollcage_text::printable(&unused[..unused.len().min(4)].join(", "));
            tracing::warn!(
                "{folder}: config.json has no place for {} of the tensors, which go unused ({examples}); check that it belongs to these weights",
                unused.len()
            );
        }
        if self.folder.join(peft_config::CONFIG).exists() {
            tracing::warn!(
                "{folder} also holds an adapter, which is used only if it is given as one"
            );
        }
        Ok(checkpoint)
    }

    /// What an adapter knows its base by. `None` if the weights have not been downloaded.
    pub fn base_fingerprint(&self) -> Result<Option<String>, Error> {
        let is_here = shards(&self.folder)?.iter().all(|shard| self.folder.join(shard).exists());
        is_here.then(|| self.checkpoint()?.sample()).transpose()
    }

    /// Copies the tokenizer, the chat template and the stop tokens into the existing `folder`.
    pub fn copy_tokenizer(&self, folder: &Path) -> Result<(), Error> {
        tokenizer_files::copy(&self.folder, folder)
    }

    pub fn open(folder: &Path) -> Result<Self, Error> {
        if !folder.join(CONFIG).exists() {
            let problem = if folder.join(peft_config::CONFIG).exists() {
                "there is no config.json here, but an adapter; give it as model.adapter, and its base as the model"
            } else if folder.join(POINTER).exists() {
                "there is no config.json here, but a run's weights; make a model of them with `rollcage export`"
            } else {
                "there is no config.json here; give the folder of a Hugging Face model"
            };
            return Err(Error::file(folder, problem));
        }
        let architecture = read_architecture(folder)?;
        let claims_tied_head = architecture.tied_head;
        let mut files =
            Self { folder: folder.to_owned(), architecture, claims_tied_head, trained: None };
        // Weights that are absent or damaged are reported to whoever needs them.
        if claims_tied_head && let Ok(checkpoint) = files.checkpoint() {
            files.architecture.tied_head =
                !inventory::has_own_head(&checkpoint, &files.architecture)?;
        }
        Ok(files)
    }
}

pub(crate) fn read_architecture(folder: &Path) -> Result<Architecture, Error> {
    let path = folder.join(CONFIG);
    family::describe(&read_json(&path)?).map_err(|problem| Error::file(&path, problem))
}

/// The weight file or the index that `config.json` names, if it names one.
pub(crate) fn stated_weights(folder: &Path) -> Result<Option<String>, Error> {
    let path = folder.join(CONFIG);
    let config: Value = read_json(&path)?;
    config[STATED_WEIGHTS].as_str().map(|name| inside(name.into(), &path)).transpose()
}

/// The names of the weight files in `folder`. As in transformers, a whole file comes before an index.
pub(crate) fn shards(folder: &Path) -> Result<BTreeSet<String>, Error> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let is_sharded = !folder.join(WEIGHTS).exists() && folder.join(WEIGHTS_INDEX).exists();
    let usual = if is_sharded { WEIGHTS_INDEX } else { WEIGHTS };
    let name = stated_weights(folder)?.unwrap_or(usual.into());
    let path = folder.join(&name);
    if !name.ends_with(".index.json") || !path.exists() {
        return Ok([name].into());
    }
    read_json::<Index>(&path)?.weight_map.into_values().map(|name| inside(name, &path)).collect()
}

/// `name` comes from the file at `source`.
fn inside(name: String, source: &Path) -> Result<String, Error> {
    if !stays_inside(&name) {
        return Err(Error::file(source, format!("`{name}` is outside the model's folder")));
    }
    Ok(name)
}

pub(crate) fn read_text(path: &Path) -> Result<String, Error> {
    rollcage_text::read(path).map_err(|error| Error::file(path, error))
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    serde_json::from_str(&read_text(path)?).map_err(|error| Error::file(path, error))
}

pub(crate) fn read_optional_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    path.exists().then(|| read_json(path)).transpose()
}
