//! An append-only log that can be cut back to a checkpoint.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use rollcage_storage::WriteError;
use serde_json::{Map, Value};

use crate::Metrics;

/// One JSON object a line, each starting with its `step`.
pub struct JsonLines {
    path: PathBuf,
    file: File,
}

/// The checkpoint may be that of a trainer with another folder, so `length` is only where to look.
/// Whole lines of earlier steps always stay, and half a line never does.
fn kept_length(file: &File, step: u64, length: u64) -> io::Result<u64> {
    let (mut reader, mut line) = (BufReader::new(file), Vec::new());
    reader.seek(SeekFrom::Start(length.saturating_sub(1)))?;
    reader.read_until(b'\n', &mut line)?;
    let is_own = line == b"\n";
    let mut kept = reader.seek(SeekFrom::Start(if is_own { length } else { 0 }))?;
    loop {
        line.clear();
        reader.read_until(b'\n', &mut line)?;
        let row: Value = serde_json::from_slice(&line).unwrap_or_default();
        let stays = |own: u64| own < step || (own == step && !is_own && length > 0);
        if !(line.ends_with(b"\n") && row["step"].as_u64().is_some_and(stays)) {
            return Ok(kept);
        }
        kept += line.len() as u64;
    }
}

impl JsonLines {
    /// Opens the log as it was at a checkpoint of `step`, when it had `length` bytes.
    pub fn open(path: &Path, step: u64, length: u64) -> Result<Self, WriteError> {
        let open = || {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            let file = File::options().create(true).read(true).append(true).open(path)?;
            file.set_len(kept_length(&file, step, length)?)?;
            Ok(file)
        };
        let path = path.to_owned();
        match open() {
            Ok(file) => Ok(Self { path, file }),
            Err(cause) => Err(WriteError::new(&path, cause)),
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
        WriteError::new(&self.path, cause)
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
        let mut log = JsonLines::open(&path, 0, 0).unwrap();
        log.append_metrics(1, &metrics(0.5)).unwrap();
        let length = log.sync().unwrap();
        log.append_metrics(2, &metrics(0.4)).unwrap();
        JsonLines::open(&path, 1, length).unwrap().append_metrics(2, &metrics(0.3)).unwrap();
        let expected = "{\"step\":1,\"loss\":0.5}\n{\"step\":2,\"loss\":0.3}\n";
        assert_eq!(fs::read_to_string(&path).unwrap(), expected);

        // Lengths from another trainer's folder.
        for length in [5, length, 1000] {
            JsonLines::open(&path, 3, length).unwrap();
            assert_eq!(fs::read_to_string(&path).unwrap(), expected);
        }
        JsonLines::open(&path, 1, length + 3).unwrap();
        assert_eq!(fs::metadata(path).unwrap().len(), length);
    }
}
