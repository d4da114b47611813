//! Trained weights, read where a run's checkpoint has them.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::PathBuf;

use crate::Error;

/// Some values of a model's table, which lie in a file as f32.
#[derive(Debug)]
pub(crate) struct Segment {
    pub(crate) range: Range<usize>,
    pub(crate) path: PathBuf,
    pub(crate) offset: u64,
}

#[derive(Debug)]
pub(crate) struct Overlay {
    /// The checkpoint's manifest.
    pub(crate) path: PathBuf,
    /// In order, and with no gap.
    pub(crate) segments: Vec<Segment>,
}

impl Overlay {
    pub(super) fn read(&self, range: Range<usize>) -> Result<Vec<u8>, Error> {
        const WIDTH: usize = size_of::<f32>();
        let mut bytes = vec![0; range.len() * WIDTH];
        let first = self.segments.partition_point(|segment| segment.range.end <= range.start);
        for segment in self.segments[first..].iter().take_while(|it| it.range.start < range.end) {
            let start = segment.range.start.max(range.start);
            let end = segment.range.end.min(range.end);
            let own = &mut bytes[(start - range.start) * WIDTH..(end - range.start) * WIDTH];
            let offset = segment.offset + ((start - segment.range.start) * WIDTH) as u64;
            let read = File::open(&segment.path).and_then(|mut file| {
                file.seek(SeekFrom::Start(offset))?;
                file.read_exact(own)
            });
            read.map_err(|error| Error::file(&segment.path, error))?;
        }
        Ok(bytes)
    }
}
