//! Keeping what is held out from being trained on. Rows that ask the same thing are one item.

use std::collections::HashSet;

use super::{Row, RowSet, conversation, draw};
use crate::environment::Context;
use crate::{EnvironmentOptions, LoadError};

/// What the types call the text that a row asks; a preference row may have it in `chosen` alone.
const COLUMNS: [&str; 7] =
    ["prompt", "messages", "question", "problem", "text", "description", "chosen"];
const SHOWN: usize = 5;

/// In lower case, with each run of white space as one space.
pub(crate) fn normalised(text: &str) -> String {
    Vec::from_iter(text.to_lowercase().split_whitespace()).join(" ")
}

fn prompt_of(row: &Row) -> Option<String> {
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

/// A row with no prompt is the same only as a copy of itself.
fn asked(row: &Row) -> String {
    prompt_of(row).unwrap_or_else(|| row.to_item().to_string())
}

/// Takes a `share` of the prompts out of `all`, each with all its rows.
pub(super) fn split(all: &mut RowSet, share: f64, seed: u64) -> Result<RowSet, LoadError> {
    let (RowSet { source, rows }, mut seen) = (all, HashSet::new());
    let mut prompts =
        Vec::from_iter(rows.iter().map(asked).filter(|prompt| seen.insert(prompt.clone())));
    let count = (prompts.len() as f64 * share).round().max(1.0) as usize;
    if count >= prompts.len() {
        return Err(LoadError(format!(
            "eval_split leaves none of the {} different prompts of {source} to train on; lower it",
            prompts.len()
        )));
    }
    let drawn: HashSet<String> = draw(&mut prompts, count, seed).into_iter().collect();
    let rows = rows.extract_if(.., |row| drawn.contains(&asked(row))).collect();
    Ok(RowSet { source: source.clone(), rows })
}

/// The prompts that a recipe's environments hold out. None of them may train on any.
#[derive(Debug, Default)]
pub struct HeldOut {
    prompts: HashSet<String>,
    evaluates_only: bool,
}

impl HeldOut {
    /// Data that cannot be read here adds nothing. Its own environment says what is wrong with it.
    pub fn of<'a>(
        environments: impl IntoIterator<Item = &'a EnvironmentOptions>,
        seed: u64,
    ) -> Self {
        let data = environments.into_iter().filter_map(|options| options.blueprint.data());
        let rows =
            data.flat_map(|data| data.held_out_rows(Context::new(seed, 0)).unwrap_or_default());
        Self { prompts: rows.map(|row| asked(&row)).collect(), evaluates_only: false }
    }

    /// With no training, nothing has to be left out.
    pub fn without_training() -> Self {
        Self { evaluates_only: true, ..Self::default() }
    }

    /// Leaves these and an environment's `own` out of `training`, and says which rows they were.
    pub(super) fn exclude(
        &self,
        training: &mut RowSet,
        own: Option<&RowSet>,
    ) -> Result<Option<String>, LoadError> {
        let own: HashSet<String> = own.iter().flat_map(|set| &set.rows).map(asked).collect();
        if self.evaluates_only || (own.is_empty() && self.prompts.is_empty()) {
            return Ok(None);
        }
        let is_held_out = |prompt: String| own.contains(&prompt) || self.prompts.contains(&prompt);
        let left_out = Vec::from_iter(training.rows.extract_if(.., |row| is_held_out(asked(row))));
        let source = &training.source;
        if training.rows.is_empty() {
            return Err(LoadError(format!(
                "all {} items of {source} are also held out, which leaves none to train on; use eval_split in \
                 place of eval_dataset, or hold out other items",
                left_out.len()
            )));
        }
        let numbers =
            Vec::from_iter(left_out.iter().take(SHOWN).map(|row| (row.number + 1).to_string()))
                .join(", ");
        let (count, more) = (left_out.len(), if left_out.len() > SHOWN { " and more" } else { "" });
        let note = format!(
            "{count} items of {source} are also held out, and are left out of training: rows {numbers}{more}"
        );
        Ok((count > 0).then_some(note))
    }
}
