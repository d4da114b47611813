//! Following a log that grows, and that is cut back when its run resumes.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;

use crate::Error;

/// No row is longer than the message that brought it.
pub(crate) const MAX_LINE_BYTES: usize = rollcage_proto::MAX_MESSAGE_BYTES;
/// A log may be cut and grow past its old end between two looks, so its length proves nothing.
const COMPARED_BYTES: usize = 16 << 10;
const LATEST_ROWS: usize = 200;

/// `None` for a log that has not been begun.
pub(crate) fn open(path: &Path) -> io::Result<Option<File>> {
    match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        opened => opened.map(Some),
    }
}

/// `None` for a blank or damaged line.
pub(crate) fn parse<'a, T: Deserialize<'a>>(line: &'a [u8]) -> Option<T> {
    // Rows borrow from their line, which only UTF-8 allows. Logs are written in nothing else.
    let Cow::Borrowed(text) = rollcage_text::decode(line).ok()? else { return None };
    serde_json::from_str(text).ok()
}

pub(crate) struct Tail {
    path: PathBuf,
    offset: u64,
    /// The bytes that came before `offset`.
    last: Vec<u8>,
}

impl Tail {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self { path, offset: 0, last: Vec::new() }
    }

    /// Goes back to the start, and says so, if lines that were read are gone.
    pub(crate) fn rewind_if_cut(&mut self) -> Result<bool, Error> {
        let mut found = Vec::new();
        if let Some(file) = self.open_at(self.offset - self.last.len() as u64)? {
            let read = file.take(self.last.len() as u64).read_to_end(&mut found);
            read.map_err(Error::reading(&self.path))?;
        }
        let is_cut = found != self.last;
        if is_cut {
            (self.offset, self.last) = (0, Vec::new());
        }
        Ok(is_cut)
    }

    /// Hands over each new line, once it is whole.
    pub(crate) fn read(
        &mut self,
        mut take: impl FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Some(file) = self.open_at(self.offset)? else { return Ok(()) };
        let (mut file, mut line) = (BufReader::with_capacity(1 << 16, file), Vec::new());
        loop {
            line.clear();
            let read = (&mut file).take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut line);
            if read.map_err(Error::reading(&self.path))? < MAX_LINE_BYTES && !line.ends_with(b"\n")
            {
                return Ok(());
            }
            take(&line)?;
            self.offset += line.len() as u64;
            self.last.extend_from_slice(&line);
            if self.last.len() > 2 * COMPARED_BYTES {
                self.last.drain(..self.last.len() - COMPARED_BYTES);
            }
        }
    }

    fn open_at(&self, offset: u64) -> Result<Option<File>, Error> {
        let seek = |mut file: File| file.seek(SeekFrom::Start(offset)).map(|_| file);
        (open(&self.path).and_then(|file| file.map(seek).transpose()))
            .map_err(Error::reading(&self.path))
    }
}

/// The last rows of a log.
pub(crate) struct Latest {
    tail: Tail,
    pub(crate) rows: VecDeque<Value>,
}

impl Latest {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self { tail: Tail::new(path), rows: VecDeque::new() }
    }

    pub(crate) fn catch_up(&mut self, is_wanted: fn(&Value) -> bool) -> Result<(), Error> {
        if self.tail.rewind_if_cut()? {
            self.rows.clear();
        }
        self.tail.read(|line| {
            self.rows.extend(parse(line).filter(is_wanted));
            self.rows.drain(..self.rows.len().saturating_sub(LATEST_ROWS));
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_growth_half_lines_and_cuts() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("log");
        let mut tail = Tail::new(path.clone());
        let mut look = |text: Option<&str>| {
            text.inspect(|text| std::fs::write(&path, text).unwrap());
            let (is_cut, mut rows) = (tail.rewind_if_cut().unwrap(), Vec::new());
            let take = |line: &[u8]| {
                rows.extend(parse::<u32>(line));
                Ok(())
            };
            tail.read(take).unwrap();
            (is_cut, rows)
        };
        assert_eq!(look(None), (false, vec![]));
        assert_eq!(look(Some("\u{feff}1\r\n\n2\n3")), (false, vec![1, 2]));
        assert_eq!(look(Some("\u{feff}1\r\n\n2\n34\n")), (false, vec![34]));
        assert_eq!(look(Some("\u{feff}1\r\n\n2\n56\n7\n")), (true, vec![1, 2, 56, 7]));
        assert_eq!(look(Some("1\n")), (true, vec![1]));
    }
}
