//! Scalars as TensorBoard's event files, which can be cut back to a checkpoint like the other logs.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use prost::Message;

use crate::Metrics;
use rollcage_storage::WriteError;

const PREFIX: &str = "tensorboard/events.out.tfevents.";

/// The fields that are used of TensorFlow's `Event`.
#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    /// Part of a `oneof`, so a zero has to be written too.
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

const START: SessionLog = SessionLog { status: 1 };

impl Event {
    /// As a TFRecord: the length and the body, each followed by its checksum.
    fn record(self) -> Vec<u8> {
        let wall_time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let body = Self { wall_time, ..self }.encode_to_vec();
        let length = (body.len() as u64).to_le_bytes();
        let checksum =
            |bytes| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
        [&length[..], &checksum(&length), &body, &checksum(&body)].concat()
    }
}

/// The files in a run folder's `tensorboard/`. Each opening writes a new one, since a TensorBoard
/// that is watching never reads a part of a file twice.
pub struct EventFiles {
    run: PathBuf,
    /// By path within the run folder.
    lengths: BTreeMap<String, u64>,
    name: String,
    file: Option<File>,
}

impl EventFiles {
    /// Cuts each file back to its entry in `lengths`, or to nothing.
    pub fn open(run: &Path, lengths: &BTreeMap<String, u64>) -> Result<Self, WriteError> {
        let mut kept = BTreeMap::new();
        // TensorBoard reads files in the order of their names, whatever the clock has done.
        let mut stamp = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        for entry in fs::read_dir(run.join("tensorboard")).into_iter().flatten().flatten() {
            let name = format!("tensorboard/{}", entry.file_name().display());
            let Some(earlier) = stamp_of(&name) else { continue };
            stamp = stamp.max(earlier.saturating_add(1));
            let cut = || {
                let file = File::options().write(true).open(entry.path())?;
                let length = file.metadata()?.len().min(lengths.get(&name).copied().unwrap_or(0));
                file.set_len(length).map(|()| length)
            };
            let length = cut().map_err(|cause| WriteError::new(&entry.path(), cause))?;
            kept.insert(name, length);
        }
        let name = format!("{PREFIX}{stamp}.rollcage");
        Ok(Self { run: run.to_owned(), lengths: kept, name, file: None })
    }

    /// `begins_step` says that no metrics of this step came before.
    pub fn append(
        &mut self,
        step: u64,
        begins_step: bool,
        metrics: &Metrics,
    ) -> Result<(), WriteError> {
        let scalar = |(tag, &value): (&String, &f64)| Scalar {
            tag: tag.clone(),
            simple_value: Some(value as f32),
        };
        let summary = Some(Summary { values: metrics.iter().map(scalar).collect() });
        let record = Event { step, summary, ..Default::default() }.record();
        let written = match &mut self.file {
            Some(file) => file.write_all(&record),
            None => self.create(step + u64::from(!begins_step), record),
        };
        written.map_err(|cause| WriteError::new(&self.run.join(&self.name), cause))
    }

    /// The header tells a TensorBoard that is watching to forget what it has from `step` on.
    fn create(&mut self, step: u64, record: Vec<u8>) -> io::Result<()> {
        fs::create_dir_all(self.run.join("tensorboard"))?;
        let version = Event { file_version: Some("brain.Event:2".into()), ..Default::default() };
        let start = Event { step, session_log: Some(START), ..Default::default() };
        let file = self.file.insert(File::create(self.run.join(&self.name))?);
        file.write_all(&[version.record(), start.record(), record].concat())
    }

    /// Makes the files durable, and returns their lengths.
    pub fn sync(&mut self) -> Result<BTreeMap<String, u64>, WriteError> {
        if let Some(file) = &self.file {
            let synced = file.sync_data().and_then(|()| file.metadata());
            let synced = synced.map_err(|e| WriteError::new(&self.run.join(&self.name), e))?;
            self.lengths.insert(self.name.clone(), synced.len());
        }
        Ok(self.lengths.clone())
    }
}

/// `None` for a file that another program wrote.
fn stamp_of(name: &str) -> Option<u64> {
    name.strip_prefix(PREFIX)?.strip_suffix(".rollcage")?.parse().ok()
}
