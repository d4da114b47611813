//! The file of rows, and beside it a record of how far it has come. Rows reach the disk before the
//! record that counts them, so a start after a kill cuts off just what was not counted.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rollcage_storage::replace_file;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

const FORMAT: u64 = 1;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Progress {
    format: u64,
    /// All that the rows depend on.
    settings: Map<String, Value>,
    bytes: u64,
    /// No row was half written, so any more bytes are somebody else's.
    is_closed: bool,
    pub(super) rows: u64,
    /// By environment.
    pub(super) places: BTreeMap<String, Place>,
    /// How many items gave no row, by the reason.
    pub(super) lacks: BTreeMap<String, u64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Place {
    pub(super) next: u64,
    /// Earlier items, to be tried again.
    pub(super) failed: BTreeSet<u64>,
}

pub(super) struct Output {
    path: PathBuf,
    /// Locked while it is open.
    file: File,
    pub(super) progress: Progress,
}

fn record_of(path: &Path) -> PathBuf {
    path.with_added_extension("progress")
}

fn read_progress(path: &Path) -> Result<Option<Progress>> {
    let record = record_of(path);
    let text = match rollcage_text::read(&record) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        text => text.with_context(|| record.display().to_string())?,
    };
    let value: Value = serde_json::from_str(&text).unwrap_or_default();
    ensure!(
        value["format"].as_u64() <= Some(FORMAT),
        "a newer Rollcage wrote {}; upgrade this one",
        record.display()
    );
    let progress = Progress::deserialize(value);
    progress
        .map(Some)
        .with_context(|| format!("{} is damaged; choose another --out", record.display()))
}

impl Output {
    /// Changes nothing that is in the file, so it can come before anything slow.
    pub(super) fn open(path: &Path) -> Result<Self> {
        let shown = path.display();
        let opening = fs::create_dir_all(path.parent().unwrap_or(path))
            .and_then(|()| File::options().create(true).append(true).open(path));
        let file = opening.with_context(|| format!("cannot write to {shown}"))?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            bail!(
                "another `rollcage generate` is writing {shown}; stop it, or choose another --out"
            );
        }
        let length = file.metadata()?.len();
        let progress = match read_progress(path)? {
            _ if length == 0 => Progress::default(),
            None => bail!(
                "{shown} exists, and there is no record of how it was written; choose another --out"
            ),
            Some(progress)
                if length < progress.bytes || (progress.is_closed && length > progress.bytes) =>
            {
                bail!("{shown} has been changed since it was written; choose another --out")
            }
            Some(progress) => progress,
        };
        Ok(Self { path: path.into(), file, progress })
    }

    /// Goes on from the record, which must have been made with the same `settings`.
    pub(super) fn resume(&mut self, settings: Map<String, Value>) -> Result<()> {
        let earlier = &self.progress.settings;
        let changed = settings
            .keys()
            .chain(earlier.keys())
            .find(|key| settings.get(*key) != earlier.get(*key));
        if let Some(key) = changed.filter(|_| !earlier.is_empty()) {
            bail!(
                "{} was begun with another `{key}`; set it back to go on, or choose another --out",
                self.path.display()
            );
        }
        self.file.set_len(self.progress.bytes)?;
        self.progress.format = FORMAT;
        self.progress.settings = settings;
        self.progress.is_closed = false;
        self.append(&[])
    }

    /// Saves the record too.
    pub(super) fn append(&mut self, rows: &[Value]) -> Result<()> {
        let lines = String::from_iter(rows.iter().map(|row| format!("{row}\n")));
        let written = self.file.write_all(lines.as_bytes()).and_then(|()| self.file.sync_data());
        written.with_context(|| format!("cannot write to {}", self.path.display()))?;
        self.progress.bytes += lines.len() as u64;
        self.progress.rows += rows.len() as u64;
        Ok(replace_file(&record_of(&self.path), serde_json::to_vec(&self.progress)?)?)
    }

    pub(super) fn close(mut self) -> Result<Progress> {
        self.progress.is_closed = true;
        self.append(&[])?;
        Ok(self.progress)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_record_of_format_1_cuts_off_a_half_written_row_and_never_somebody_elses() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("rows.jsonl");
        fs::write(&path, "{\"a\":1}\n{\"a\":").unwrap();
        fs::write(record_of(&path), include_str!("format-1.progress")).unwrap();
        let settings = |seed: u64| Map::from_iter([("seed".into(), seed.into())]);
        let mut output = Output::open(&path).unwrap();
        assert!(output.resume(settings(1)).unwrap_err().to_string().contains("another `seed`"));
        output.resume(settings(0)).unwrap();
        output.append(&[json!({"a": 2})]).unwrap();
        let progress = output.close().unwrap();
        assert_eq!((progress.rows, progress.places["math"].next), (2, 3));
        assert_eq!(fs::read_to_string(&path).unwrap(), "{\"a\":1}\n{\"a\":2}\n");

        fs::write(&path, "{\"a\":1}\n{\"a\":2}\nmine").unwrap();
        assert!(Output::open(&path).is_err());
    }
}
