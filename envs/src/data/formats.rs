//! Reads the rows of one file: JSON Lines, JSON, CSV or Parquet, plain or gzipped.

use std::error::Error;
use std::fs::{self, File};
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use flate2::read::MultiGzDecoder;
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use serde_json::Value;
use tonic::codegen::Bytes;

use super::row::{Origin, Row};
use crate::LoadError;

/// Items are held in memory.
const MAX_FILE_BYTES: u64 = 4 << 30;
const TOO_LARGE: &str = "the file holds over 4 GiB; use a part of it";
const SEPARATORS: [u8; 4] = *b",;\t|";

/// A name's ending in lower case, without `.gz`.
pub(super) fn extension(name: &str) -> String {
    let name = name.to_lowercase();
    let name = name.strip_suffix(".gz").unwrap_or(&name);
    name.rsplit_once('.').map_or("", |(_, extension)| extension).to_owned()
}

/// The content decides the format, and the name only where that cannot. Messages call it `label`.
pub(crate) fn read_file(path: &Path, label: &str) -> Result<Vec<Row>, LoadError> {
    let failure = |problem: &dyn std::fmt::Display| LoadError(format!("{label}: {problem}"));
    let bytes = read_bytes(path).map_err(|error| failure(&error))?;
    if bytes.starts_with(b"PAR1") {
        let values = parquet(bytes.into()).map_err(|error| {
            failure(&format!("{error}; write the file again, with Snappy or zstd"))
        })?;
        return listed(values, &Origin::new(label, false));
    }
    let text = decode(&bytes).map_err(|problem| failure(&problem))?;
    match (&extension(label)[..], text.trim_start().chars().next()) {
        ("parquet", _) => {
            Err(failure(&"this is not Parquet; if it is a Git LFS pointer, fetch the file"))
        }
        ("csv" | "tsv", _) => csv(&text, &Origin::new(label, true)),
        ("json" | "jsonl" | "ndjson", _) | (_, Some('{' | '[')) => {
            json(&text, &Origin::new(label, false))
        }
        _ => csv(&text, &Origin::new(label, true)),
    }
}

fn read_bytes(path: &Path) -> Result<Vec<u8>, Box<dyn Error>> {
    let bounded = |source: &mut dyn Read| -> Result<_, Box<dyn Error>> {
        let mut bytes = Vec::new();
        match source.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 {
            ..=MAX_FILE_BYTES => Ok(bytes),
            _ => Err(TOO_LARGE.into()),
        }
    };
    if fs::metadata(path)?.len() > MAX_FILE_BYTES {
        return Err(TOO_LARGE.into());
    }
    let bytes = bounded(&mut File::open(path)?)?;
    match bytes[..] {
        [0x1F, 0x8B, ..] => bounded(&mut MultiGzDecoder::new(&bytes[..]))
            .map_err(|error| format!("cannot unpack it: {error}").into()),
        _ => Ok(bytes),
    }
}

pub(crate) fn decode(bytes: &[u8]) -> Result<String, &'static str> {
    // Data starts with ASCII, so a zero among the first two bytes gives UTF-16 away.
    let (encoding, mark) = Encoding::for_bom(bytes).unwrap_or(match bytes[..] {
        [0, _, ..] => (UTF_16BE, 0),
        [_, 0, ..] => (UTF_16LE, 0),
        _ => (UTF_8, 0),
    });
    let text = encoding.decode_without_bom_handling_and_without_replacement(&bytes[mark..]);
    let text = text.ok_or("this is not UTF-8 or UTF-16 text; save it in UTF-8")?;
    // A raw line break cannot be inside a JSON string, and in a CSV cell it means a plain one.
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

pub(super) fn listed(values: Vec<Value>, origin: &Arc<Origin>) -> Result<Vec<Row>, LoadError> {
    values.into_iter().zip(1..).map(|(value, n)| Row::new(value, origin, ("item", n))).collect()
}

fn parquet(bytes: Bytes) -> Result<Vec<Value>, ParquetError> {
    let reader = SerializedFileReader::new(bytes)?;
    let unpacked =
        reader.metadata().row_groups().iter().map(|group| group.total_byte_size() as u64);
    if unpacked.fold(0, u64::saturating_add) > MAX_FILE_BYTES {
        return Err(ParquetError::General(TOO_LARGE.into()));
    }
    reader.get_row_iter(None)?.map(|row| Ok(row?.to_json_value())).collect()
}

fn json(text: &str, origin: &Arc<Origin>) -> Result<Vec<Row>, LoadError> {
    let malformed = |line, error: serde_json::Error| {
        let (message, column) = (error.to_string(), error.column());
        let cause = message.split(" at line").next().unwrap_or_default();
        let problem =
            format!("{cause} at column {column}; the file must be JSON Lines or a JSON array");
        origin.error(("line", line), problem)
    };
    if text.trim_start().starts_with('[') {
        return listed(serde_json::from_str(text).map_err(|e| malformed(e.line(), e))?, origin);
    }
    // Byte-order marks recur where files were joined.
    let lines = text.lines().map(|line| line.trim_start_matches('\u{feff}').trim()).zip(1..);
    lines
        .filter(|(line, _)| !line.is_empty())
        .map(|(line, n)| {
            Row::new(serde_json::from_str(line).map_err(|e| malformed(n, e))?, origin, ("line", n))
        })
        .collect()
}

fn csv(text: &str, origin: &Arc<Origin>) -> Result<Vec<Row>, LoadError> {
    let first_line = text.lines().find(|line| !line.trim().is_empty()).unwrap_or_default();
    // Excel's hint, on a line of its own.
    let stated = first_line.strip_prefix("sep=").and_then(|rest| rest.bytes().next());
    let separator = stated.unwrap_or_else(|| {
        let unquoted = String::from_iter(first_line.split('"').step_by(2));
        let count = |separator: &u8| unquoted.bytes().filter(|byte| byte == separator).count();
        SEPARATORS.into_iter().rev().max_by_key(count).unwrap_or(b',')
    });
    let mut reader = csv::ReaderBuilder::new();
    let reader = reader.has_headers(false).flexible(true).delimiter(separator);

    let (mut header, mut rows) = (None::<Vec<String>>, Vec::new());
    let mut records = reader.from_reader(text.as_bytes()).into_records().peekable();
    let mut hint = stated.is_some();
    while let Some(record) = records.next() {
        let record = record.map_err(|error| origin.error(("line", 1), error))?;
        // A record's position is that of the blank lines before it.
        let (line, byte) = record.position().map_or((1, 0), |at| (at.line(), at.byte()));
        let raw = text.get(byte as usize..).unwrap_or_default();
        let place = ("line", line as usize + raw.len() - raw.trim_start_matches('\n').len());
        let is_blank = |cell: &str| cell.trim().is_empty();
        if record.iter().all(is_blank) || std::mem::take(&mut hint) {
            continue;
        }
        let swallowed = record.iter().next_back().is_some_and(|cell| cell.contains('\n'));
        if records.peek().is_none() && swallowed && raw.matches('"').count() % 2 == 1 {
            return Err(origin.error(place, "a quotation mark is never closed"));
        }
        let Some(names) = &header else {
            let names = Vec::from_iter(record.iter().map(|name| name.trim().to_owned()));
            let repeated = (1..names.len())
                .find(|&at| !is_blank(&names[at]) && names[..at].contains(&names[at]));
            if let Some(at) = repeated {
                return Err(origin
                    .error(place, format!("two columns are called `{}`; rename one", names[at])));
            }
            header = Some(names);
            continue;
        };
        // Spreadsheets add and drop empty cells at the end of a row, but a row of one cell is a note.
        if !record.iter().skip(names.len()).all(is_blank) || (record.len() == 1 && names.len() > 1)
        {
            let (cells, columns, separator) = (record.len(), names.len(), char::from(separator));
            return Err(origin.error(place, format!(
                "it has {cells} cells and the header has {columns}; put the header on the first line, and quote text that holds {separator:?}"
            )));
        }
        let cells = names.iter().zip(&record).filter(|(name, _)| !name.is_empty());
        let cells = cells.map(|(name, cell)| (name.clone(), Value::from(cell)));
        rows.push(Row::new(Value::Object(cells.collect()), origin, place)?);
    }
    Ok(rows)
}
