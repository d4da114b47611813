//! An append-only log that can be cut back to a checkpoint.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::Metrics;

#[derive(Debug, thiserror::Error)]
#[error("cannot write {}: {cause}; check the disk's free space and permissions", path.display())]
pub struct WriteError {
    path: PathBuf,
    cause: io::Error,
}

impl WriteError {
    pub(crate) fn new(path: &Path, cause: io::Error) -> Self {
        Self { path: path.to_owned(), cause }
    }
}

/// Replaces a file at once, so that a reader never sees half of it.
pub fn replace_file(path: &Path, text: &str) -> Result<(), WriteError> {
    let partial = path.with_added_extension("partial");
    (path.parent().map_or(Ok(()), fs::create_dir_all))
        .and_then(|()| File::create(&partial))
        .and_then(|mut file| file.write_all(text.as_bytes()).and_then(|()| file.sync_data()))
        .and_then(|()| fs::rename(&partial, path))
        .map_err(|cause| WriteError { path: path.to_owned(), cause })
}

/// One JSON object a line, each starting with its `step`.
pub struct JsonLines {
    path: PathBuf,
    file: File,
}

impl JsonLines {
    /// Opens the log, keeping at most its first `length` bytes.
    pub fn open(path: &Path, length: u64) -> Result<Self, WriteError> {
        let open = || {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            let file = File::options().create(true).append(true).open(path)?;
            file.set_len(length.min(file.metadata()?.len()))?;
            Ok(file)
        };
        let path = path.to_owned();
        match open() {
            Ok(file) => Ok(Self { path, file }),
            Err(cause) => Err(WriteError { path, cause }),
        }
    }

    pub fn append(&mut self, step: u64, fields: Map<String, Value>) -> Result<(), WriteError> {
        let mut row = Map::from_iter([("step".to_owned(), step.into())]);
        row.extend(fields);
        let line = format!("{}\n", Value::Object(row));
        self.file.write_all(line.as_bytes()).map_err(|cause| self.failure(cause))
    }

    /// Leaves out values that are not finite, which JSON cannot hold.
    pub fn append_metrics(&mut self, step: u64, metrics: &Metrics) -> Result<(), WriteError> {
        let finite = metrics.iter().filter(|(_, value)| value.is_finite());
        self.append(step, finite.map(|(name, &value)| (name.clone(), value.into())).collect())
    }

    /// Makes the log durable, and returns its length.
    pub fn sync(&mut self) -> Result<u64, WriteError> {
        let synced = self.file.sync_data().and_then(|()| self.file.metadata());
        synced.map(|metadata| metadata.len()).map_err(|cause| self.failure(cause))
    }

    fn failure(&self, cause: io::Error) -> WriteError {
        WriteError { path: self.path.clone(), cause }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reopening_drops_what_came_after_the_checkpoint() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("metrics.jsonl");
        let metrics = |loss| Metrics::from([("loss".into(), loss), ("norm".into(), f64::NAN)]);
        let mut log = JsonLines::open(&path, 0).unwrap();
        log.append_metrics(1, &metrics(0.5)).unwrap();
        let length = log.sync().unwrap();
        log.append_metrics(2, &metrics(0.4)).unwrap();
        JsonLines::open(&path, length).unwrap().append_metrics(2, &metrics(0.3)).unwrap();
        let expected = "{\"step\":1,\"loss\":0.5}\n{\"step\":2,\"loss\":0.3}\n";
        assert_eq!(fs::read_to_string(path).unwrap(), expected);
    }
}
