//! Keeping what is held out from being trained on.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::{DataOptions, Row, RowSet, asked, draw};
use crate::LoadError;
use crate::context::Context;

const SHOWN: usize = 5;

/// Stands for what a row asks, in far less room.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Digest(u64);

fn digest(text: &String) -> Digest {
    let mut hasher = DefaultHasher::new();
    text.hash(&mut hasher);
    Digest(hasher.finish())
}

fn question(row: Row) -> Digest {
    digest(&asked::question(&row))
}

fn answered(row: Row) -> Vec<Digest> {
    asked::answered(&row).iter().map(digest).collect()
}

/// Takes a `share` of the prompts out of `all`, each with all its rows.
pub(super) fn split(all: &mut RowSet, share: f64, seed: u64) -> Result<RowSet, LoadError> {
    let asked = Vec::from_iter(all.iter().map(question));
    // Each prompt's first row. A set of the prompts would take several times the room.
    let mut prompts = Vec::from_iter(0..all.len() as u32);
    prompts.sort_unstable_by_key(|&row| (asked[row as usize].0, row));
    prompts.dedup_by_key(|row| asked[*row as usize]);
    prompts.sort_unstable();
    let count = (prompts.len() as f64 * share).round().max(1.0) as usize;
    if count >= prompts.len() {
        return Err(LoadError(format!(
            "eval_split leaves none of the {} different prompts of {} to train on; lower it",
            prompts.len(),
            all.source
        )));
    }
    let drawn = draw(&mut prompts, count, seed);
    let drawn = HashSet::<_>::from_iter(drawn.into_iter().map(|row| asked[row as usize]));
    Ok(all.take_out(asked.iter().map(|prompt| drawn.contains(prompt)).collect()))
}

/// What the other environments of a run mean for one's data.
#[derive(Debug, Default)]
pub struct HeldOut {
    /// It may not train on these.
    prompts: HashSet<Digest>,
    /// It cannot hold these out, since it comes late and they are trained on already.
    trained: HashSet<Digest>,
    evaluates_only: bool,
}

impl HeldOut {
    pub(crate) fn of_data(data: &[&DataOptions], seed: u64) -> Self {
        let mut prompts = HashSet::new();
        for rows in data.iter().flat_map(|data| data.held_out_rows(Context::new(seed, 0))) {
            prompts.extend(rows.iter().map(question));
        }
        Self { prompts, ..Self::default() }
    }

    pub(crate) fn after_data(data: &[&DataOptions], seed: u64) -> Self {
        let held_out = Self::of_data(data, seed);
        let is_trained =
            |asked: &Vec<Digest>| !asked.iter().any(|one| held_out.prompts.contains(one));
        let mut trained = HashSet::new();
        for rows in data.iter().flat_map(|data| data.training_rows()) {
            trained.extend(rows.iter().map(answered).filter(is_trained).flatten());
        }
        Self { trained, ..held_out }
    }

    /// With no training, nothing has to be left out.
    pub fn without_training() -> Self {
        Self { evaluates_only: true, ..Self::default() }
    }

    /// Leaves these and an environment's `own` out of `training`, and says which rows they were.
    pub(super) fn exclude_from_training(
        &self,
        training: &mut RowSet,
        own: Option<&RowSet>,
    ) -> Result<Option<String>, LoadError> {
        let own: HashSet<Digest> = own.iter().flat_map(|set| set.iter()).map(question).collect();
        if self.evaluates_only || (own.is_empty() && self.prompts.is_empty()) {
            return Ok(None);
        }
        let is_held_out = |asked: &Digest| own.contains(asked) || self.prompts.contains(asked);
        let fix = "which leaves none to train on; use eval_split in place of eval_dataset, or hold out other items";
        leave_out(
            training,
            |row| answered(row).iter().any(is_held_out),
            ["are also held out", "training", fix],
        )
    }

    pub(super) fn exclude_trained(
        &self,
        held_out: &mut RowSet,
    ) -> Result<Option<String>, LoadError> {
        if self.trained.is_empty() {
            return Ok(None);
        }
        let words = [
            "are trained on in this run",
            "evaluation",
            "so none can be held out; hold out other items",
        ];
        leave_out(held_out, |row| self.trained.contains(&question(row)), words)
    }
}

/// Gives a note that counts the rows, or an error if no row is left.
fn leave_out(
    rows: &mut RowSet,
    goes: impl Fn(Row) -> bool,
    [why, purpose, fix]: [&str; 3],
) -> Result<Option<String>, LoadError> {
    let left_out = rows.take_out(rows.iter().map(goes).collect());
    let source = &rows.source;
    let count = left_out.len();
    if count > 0 && rows.is_empty() {
        return Err(LoadError(format!("all {count} items of {source} {why}, {fix}")));
    }
    let numbers =
        Vec::from_iter(left_out.iter().take(SHOWN).map(|row| (row.number + 1).to_string()))
            .join(", ");
    let more = if count > SHOWN { " and more" } else { "" };
    let note = format!(
        "{count} items of {source} {why}, and are left out of {purpose}: rows {numbers}{more}"
    );
    Ok((count > 0).then_some(note))
}
