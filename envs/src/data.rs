//! Reads rows from JSON Lines or a JSON array, in a file or a folder of files.

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use serde_json::{Map, Value};

use crate::LoadError;

/// Items are held in memory.
const MAX_FILE_BYTES: u64 = 4 << 30;

pub(crate) struct Row {
    fields: Map<String, Value>,
    file: Arc<Path>,
    /// "line" or "item", and its number from 1.
    place: (&'static str, usize),
}

impl Row {
    /// Letter case does not matter, and null counts as absent.
    pub(crate) fn get(&self, column: &str) -> Result<Option<&Value>, LoadError> {
        field(&self.fields, column).map_err(|problem| self.error(problem))
    }

    pub(crate) fn error(&self, problem: impl Display) -> LoadError {
        LoadError(format!("{}, {} {}: {problem}", self.file.display(), self.place.0, self.place.1))
    }
}

/// The value of `name` in any letter case. An exact match wins over the others.
pub(crate) fn field<'a>(
    object: &'a Map<String, Value>,
    name: &str,
) -> Result<Option<&'a Value>, String> {
    let mut similar = object.iter().filter(|(key, _)| key.trim().eq_ignore_ascii_case(name));
    let value = match (object.get(name), similar.next(), similar.next()) {
        (Some(exact), ..) => Some(exact),
        (None, Some((a, _)), Some((b, _))) => {
            return Err(format!("both `{a}` and `{b}` could be `{name}`; rename one"));
        }
        (None, only, _) => only.map(|(_, value)| value),
    };
    Ok(value.filter(|value| !value.is_null()))
}

/// A folder's files are read in order of name.
pub(crate) fn read_rows(source: &Path) -> Result<Vec<Row>, LoadError> {
    let failure =
        |path: &Path, problem: &dyn Display| LoadError(format!("{}: {problem}", path.display()));
    if !source.exists() {
        return Err(failure(
            source,
            &"no such file or folder; give the path of a JSON Lines or JSON file",
        ));
    }
    let files = match source.is_dir() {
        true => data_files(source).map_err(|error| failure(source, &error))?,
        false => vec![source.to_owned()],
    };
    if files.is_empty() {
        return Err(failure(source, &"the folder has no .jsonl or .json files"));
    }
    let mut rows = Vec::new();
    for file in files {
        let text = read_text(&file).map_err(|problem| failure(&file, &problem))?;
        rows.extend(parse(&text, file.into())?);
    }
    Ok(rows)
}

fn data_files(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut files = fs::read_dir(folder)?
        .map(|entry| Ok(entry?.path()))
        .collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        !name.starts_with('.')
            && [".jsonl", ".json", ".ndjson"].iter().any(|ending| name.ends_with(ending))
    });
    files.sort();
    Ok(files)
}

fn read_text(path: &Path) -> Result<String, Box<dyn std::error::Error>> {
    if fs::metadata(path)?.len() > MAX_FILE_BYTES {
        return Err("the file is over 4 GiB; use a part of it".into());
    }
    let bytes = fs::read(path)?;
    // JSON starts with ASCII, so a zero among the first two bytes gives UTF-16 away.
    let (encoding, mark) = Encoding::for_bom(&bytes).unwrap_or(match bytes[..] {
        [0, _, ..] => (UTF_16BE, 0),
        [_, 0, ..] => (UTF_16LE, 0),
        _ => (UTF_8, 0),
    });
    let text = encoding.decode_without_bom_handling_and_without_replacement(&bytes[mark..]);
    Ok(text.ok_or("this is not UTF-8 or UTF-16 text; save it as JSON Lines in UTF-8")?.into_owned())
}

fn parse(text: &str, file: Arc<Path>) -> Result<Vec<Row>, LoadError> {
    let row = |place, value: serde_json::Result<Value>| {
        let mut row = Row { fields: Map::new(), file: file.clone(), place };
        match value {
            Ok(Value::Object(fields)) => row.fields = fields,
            Ok(_) => return Err(row.error("a row must be a JSON object")),
            Err(error) => {
                let (message, column) = (error.to_string(), error.column());
                let cause = message.split(" at line").next().unwrap_or_default();
                return Err(row.error(format!(
                    "{cause} at column {column}; the file must be JSON Lines or a JSON array"
                )));
            }
        }
        Ok(row)
    };
    if text.trim_start().starts_with('[') {
        return match serde_json::from_str::<Vec<Value>>(text) {
            Ok(values) => {
                values.into_iter().zip(1..).map(|(value, n)| row(("item", n), Ok(value))).collect()
            }
            Err(error) => row(("line", error.line()), Err(error)).map(|row| vec![row]),
        };
    }
    // A raw line break cannot be inside a JSON string. Marks recur where files were joined.
    let lines =
        text.split('\n').zip(1..).flat_map(|(line, n)| line.split('\r').map(move |part| (part, n)));
    let lines = lines.map(|(line, n)| (line.trim_start_matches('\u{feff}').trim(), n));
    lines
        .filter(|(line, _)| !line.is_empty())
        .map(|(line, n)| row(("line", n), serde_json::from_str(line)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prompts(bytes: &[u8]) -> Result<Vec<Value>, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        let rows = read_rows(file.path()).map_err(|error| error.0)?;
        rows.iter()
            .map(|row| Ok(row.get("prompt").map_err(|error| error.0)?.unwrap().clone()))
            .collect()
    }

    #[test]
    fn files_as_people_save_them_give_the_same_rows() {
        let clean = "{\"prompt\": \"é\"}\n{\"prompt\": \"b\"}\n";
        let utf16 = |text: &str, to_bytes: fn(u16) -> [u8; 2]| {
            text.encode_utf16().flat_map(to_bytes).collect::<Vec<_>>()
        };
        let variants = [
            format!("\u{feff}{clean}").into_bytes(),
            clean.replace('\n', "\r\n\r\n  \r\n").into_bytes(),
            clean.replace('\n', "\r").into_bytes(),
            clean.replace("prompt", "Prompt").into_bytes(),
            "\n[{\"prompt\": \"é\"},\n {\"PROMPT\": \"b\"}]".into(),
            utf16(&format!("\u{feff}{clean}"), u16::to_le_bytes),
            utf16(clean, u16::to_be_bytes),
        ];
        for variant in variants {
            assert_eq!(prompts(&variant).unwrap(), ["é", "b"]);
        }
    }

    #[test]
    fn faults_are_reported_with_their_place() {
        for (bytes, expected) in [
            (&b"{\"prompt\": 1}\n\n{\"prompt\": }"[..], "line 3: expected value at column 12"),
            (b"[{\"prompt\": 1}, 2]", "item 2: a row must be a JSON object"),
            (b"{\"Prompt\": 1, \"PROMPT\": 2}", "both `Prompt` and `PROMPT`"),
            (b"{\"prompt\": \"caf\xe9\"}", "not UTF-8"),
        ] {
            let message = prompts(bytes).unwrap_err();
            assert!(message.contains(expected), "{message}");
        }
    }
}
