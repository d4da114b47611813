//! The weights of a run that trains them all. They are as large as the model, so a run does not copy
//! them out of its checkpoints: a small folder points at one.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rollcage_storage::{Location, replace_file};
use serde::{Deserialize, Serialize};

use crate::checkpoint::{Overlay, Segment, read_header};
use crate::files::{POINTER, read_json};
use crate::manifest::Manifest;
use crate::saved::{Contents, Locator, part_name};
use crate::{Base, Error, ModelFiles, ModelTable, TRAINED_TEMPLATE};

const FORMAT: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pointer {
    format: u32,
    pub base_model: String,
    /// From [`ModelFiles::base_fingerprint`].
    pub base_fingerprint: Option<String>,
    /// A folder, from the pointer's own, or a place in S3.
    checkpoints: String,
    /// The name of a manifest there.
    pub checkpoint: String,
}

#[derive(Deserialize)]
struct Header {
    contents: Contents,
}

/// The way from `folder` to `target`, if both are within `root`, so that a run can be moved.
fn relative(folder: &Path, target: &Path, root: &Path) -> Option<PathBuf> {
    let up = folder.strip_prefix(root).ok()?.components().map(|_| Path::new(".."));
    Some(up.chain([target.strip_prefix(root).ok()?]).collect())
}

impl Pointer {
    /// Points `folder`, which is in the folder of the `run`, at one of its `checkpoints`.
    pub fn save(
        folder: &Path,
        run: &Path,
        base: &Base,
        checkpoints: &Location,
        name: &str,
    ) -> Result<(), Error> {
        let whole =
            |path: &Path| std::path::absolute(path).map_err(|error| Error::file(path, error));
        let checkpoints = match checkpoints {
            Location::Folder(target) => {
                let target = whole(target)?;
                relative(&whole(folder)?, &target, &whole(run)?)
                    .unwrap_or(target)
                    .display()
                    .to_string()
            }
            Location::S3 { .. } => checkpoints.to_string(),
        };
        let pointer = Self {
            format: FORMAT,
            base_model: base.name.clone(),
            base_fingerprint: base.fingerprint.clone(),
            checkpoints,
            checkpoint: name.into(),
        };
        if let Some(source) = &base.chat_template {
            replace_file(&folder.join(TRAINED_TEMPLATE), source)?;
        }
        Ok(replace_file(&folder.join(POINTER), format!("{:#}\n", serde_json::json!(pointer)))?)
    }

    pub fn is_in(folder: &Path) -> bool {
        folder.join(POINTER).exists()
    }

    pub fn read(folder: &Path) -> Result<Self, Error> {
        let path = folder.join(POINTER);
        let pointer: Self = read_json(&path)?;
        if pointer.format > FORMAT {
            return Err(Error::file(&path, "a newer Rollcage wrote it; upgrade this one"));
        }
        if !rollcage_hub::stays_inside(&pointer.checkpoint) {
            return Err(Error::file(&path, "`checkpoint` is not the name of a file"));
        }
        Ok(pointer)
    }

    /// For the pointer that is in `folder`.
    pub fn checkpoints(&self, folder: &Path) -> Result<Location, Error> {
        match self.checkpoints.parse().map_err(|why| Error::file(&folder.join(POINTER), why))? {
            Location::Folder(path) => Ok(folder.join(path).into()),
            in_s3 => Ok(in_s3),
        }
    }

    /// The names and digests of the checkpoint's parts that have a model's weights, by its `manifest`.
    pub fn parts(
        &self,
        manifest: &[u8],
        files: &ModelFiles,
    ) -> Result<Vec<(String, String)>, String> {
        let Manifest { header: Header { contents }, parts, .. } = Manifest::read(manifest)?;
        let values = ModelTable::new(&files.architecture).table().values();
        let all = parts.into_iter().zip(contents).enumerate();
        let wanted = all.filter(|(_, (_, places))| places.iter().any(|it| it.start < values));
        Ok(wanted
            .map(|(index, (digest, _))| (part_name(&self.checkpoint, index), digest))
            .collect())
    }

    /// `base` with these weights in place of its own. The checkpoint's files are in `checkpoints`.
    pub fn laid_over(&self, mut base: ModelFiles, checkpoints: &Path) -> Result<ModelFiles, Error> {
        let gone = |path: &Path, error| {
            let fix = "if the run is still going, a newer checkpoint has replaced it, so try again";
            Error::file(
                path,
                format!("{error}; the trained weights are in the run's checkpoints, and {fix}"),
            )
        };
        let path = checkpoints.join(&self.checkpoint);
        let manifest = fs::read(&path).map_err(|error| gone(&path, error))?;
        let table = ModelTable::new(&base.architecture);
        let values = table.table().values();
        let locator = Locator::new(table.table());
        let mut segments = Vec::new();
        for (name, digest) in self.parts(&manifest, &base).map_err(|why| Error::file(&path, why))? {
            let path = checkpoints.join(name);
            let mut hasher = blake3::Hasher::new();
            let hashed = File::open(&path).and_then(|file| hasher.update_reader(file).map(drop));
            hashed.map_err(|error| gone(&path, error))?;
            if hasher.finalize().to_string() != digest {
                return Err(Error::file(
                    &path,
                    "this part of a checkpoint is damaged; put it back",
                ));
            }
            let (start, header) = read_header(&path).map_err(|why| Error::file(&path, why))?;
            // A value head and the optimizer's state are no part of the model.
            for (name, info) in header.tensors() {
                let Ok(range) = locator.places(&name, info) else { continue };
                let offset = start + info.data_offsets.0 as u64;
                segments.extend((range.end <= values).then(|| Segment {
                    range,
                    path: path.clone(),
                    offset,
                }));
            }
        }
        segments.sort_by_key(|segment| segment.range.start);
        let follow =
            |end, segment: &Segment| (segment.range.start == end).then_some(segment.range.end);
        if segments.iter().try_fold(0, follow) != Some(values) {
            let problem =
                format!("these weights do not fit the model; they are for {}", self.base_model);
            return Err(Error::file(&path, problem));
        }
        base.trained = Some(Arc::new(Overlay { path, segments }));
        base.architecture.is_bf16 = false;
        Ok(base)
    }
}
