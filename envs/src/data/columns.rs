//! Rows as the `datasets` library would give them to Python: every column in every row, in its own
//! letter case, and typed even if the file is CSV.

use std::sync::{LazyLock, Mutex};

use regex::Regex;
use serde_json::json;

use super::Row;
use crate::activity::lock;

/// What all the cells of a column have held, in files that have only text.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Blank,
    Number,
    Truth,
    ListOrTable,
    Text,
}

fn kind_of(row: &Row, column: &str) -> Kind {
    // With a leading zero it is a code, and no number.
    static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?$").expect("it is valid")
    });
    let is_spelt_out =
        || row.structured(column).is_ok_and(|value| value.is_some_and(|value| !value.is_string()));
    match row.untyped_cell(column).unwrap_or_default().trim() {
        "" => Kind::Blank,
        "true" | "True" | "TRUE" | "false" | "False" | "FALSE" => Kind::Truth,
        text if NUMBER.is_match(text) => Kind::Number,
        _ if is_spelt_out() => Kind::ListOrTable,
        _ => Kind::Text,
    }
}

/// The columns of all the rows that it has been shown.
#[derive(Default)]
pub(crate) struct Columns(Mutex<Vec<(String, Kind)>>);

impl Columns {
    pub(crate) fn note(&self, row: &Row) {
        let mut known = lock(&self.0);
        for column in row.columns() {
            let kind = kind_of(row, column);
            match known.iter_mut().find(|(name, _)| name == column) {
                None => known.push((column.into(), kind)),
                Some((_, so_far @ Kind::Blank)) => *so_far = kind,
                Some((_, so_far)) if kind != Kind::Blank && kind != *so_far => *so_far = Kind::Text,
                Some(_) => {}
            }
        }
    }

    /// A JSON object, with null for a column that `row` lacks.
    pub(crate) fn json(&self, row: &Row) -> String {
        let cell = |name: &str, kind: Kind| match (row.untyped_cell(name), kind) {
            (Some(text), _) if text.trim().is_empty() => "null".into(),
            (Some(text), Kind::Number | Kind::Truth) => text.trim().to_lowercase(),
            (Some(text), Kind::Text) => json!(text).to_string(),
            _ => row.json(name).ok().flatten().unwrap_or_else(|| "null".into()),
        };
        let known = lock(&self.0);
        let fields =
            known.iter().map(|(name, kind)| format!("{}:{}", json!(name), cell(name, *kind)));
        format!("{{{}}}", Vec::from_iter(fields).join(","))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::data::read_file;

    fn given(name: &str, text: &str) -> Value {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(name), text).unwrap();
        let rows = read_file(&folder.path().join(name), name).unwrap();
        let columns = Columns::default();
        rows.iter().for_each(|row| columns.note(row));
        rows.iter().map(|row| serde_json::from_str::<Value>(&columns.json(row)).unwrap()).collect()
    }

    #[test]
    fn csv_and_json_lines_give_the_same_typed_rows() {
        let expected = json!([
            {"Zip": "007", "N": 1, "ok": true, "tags": ["a"], "mixed": "1"},
            {"Zip": "12", "N": null, "ok": false, "tags": [], "mixed": "x"},
        ]);
        assert_eq!(
            given("a.csv", "Zip,N,ok,tags,mixed\n007,1,True,['a'],1\n12,,False,[],x\n"),
            expected
        );
        let without_n = r#"{"Zip": "12", "ok": false, "tags": [], "mixed": "x"}"#;
        assert_eq!(given("a.jsonl", &format!("{}\n{without_n}\n", expected[0])), expected);
    }
}
