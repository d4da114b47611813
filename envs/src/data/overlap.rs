//! Training rows whose prompt is also held out.

use std::collections::HashSet;

use super::{Row, RowSet, conversation};
use crate::LoadError;

/// What the types call the text that a row asks; a preference row may have it in `chosen` alone.
const COLUMNS: [&str; 7] =
    ["prompt", "messages", "question", "problem", "text", "description", "chosen"];
const SHOWN: usize = 5;

/// In lower case, with each run of white space as one space.
pub(crate) fn normalised(text: &str) -> String {
    Vec::from_iter(text.to_lowercase().split_whitespace()).join(" ")
}

fn asked(row: &Row) -> Option<String> {
    let value = COLUMNS.iter().find_map(|column| row.structured(column).ok()?)?;
    let text = match conversation(&value) {
        Some(turns) => String::from_iter(
            turns.iter().filter(|t| t.role == "user").flat_map(|t| [&t.content, "\n"]),
        ),
        None => value.as_str().map_or_else(|| value.to_string(), str::to_owned),
    };
    // Proof problems may share a prompt and differ in their opening code.
    Some(normalised(&(text + &row.text(&["preamble"]).ok()?.unwrap_or_default())))
}

/// Leaves them out, and says which they were.
pub(super) fn exclude(
    training: &mut RowSet,
    held_out: &RowSet,
) -> Result<Option<String>, LoadError> {
    let held_out: HashSet<String> = held_out.rows.iter().filter_map(asked).collect();
    let is_held_out = |row: &mut Row| asked(row).is_some_and(|prompt| held_out.contains(&prompt));
    let (left_out, source) =
        (Vec::from_iter(training.rows.extract_if(.., is_held_out)), &training.source);
    if training.rows.is_empty() {
        return Err(LoadError(format!(
            "every item of {source} is also held out, so the gate leaves none to train on; use eval_split, or other items"
        )));
    }
    let numbers =
        Vec::from_iter(left_out.iter().take(SHOWN).map(|row| (row.number + 1).to_string()))
            .join(", ");
    let (count, more) = (left_out.len(), if left_out.len() > SHOWN { " and more" } else { "" });
    Ok((count > 0).then(|| format!("{count} items of {source} are also held out, and are left out of training: rows {numbers}{more}")))
}
