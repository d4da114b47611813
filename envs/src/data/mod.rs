//! The one reader of items, for every environment.
//!
//! - `source` finds the files, here or on the hub; `formats` turns one into `row`s, within the `limits`.
//! - `numbers`, `decimal_comma` and `literal` read what a cell means. `row_set` holds the rows, and `items` reads them for a type.
//! - `conversation` finds what a row shows the policy, and `columns` what Python is given of it.
//! - `order` is the seeded order in which training visits them; `overlap` keeps what is held out apart,
//!   by what each row has `asked`.

mod asked;
mod columns;
mod conversation;
mod decimal_comma;
mod formats;
mod items;
mod limits;
mod literal;
mod numbers;
mod order;
mod overlap;
mod row;
mod row_set;
mod source;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::Path;

pub(crate) use asked::normalised;
pub(crate) use columns::Columns;
pub(crate) use conversation::{Conversation, ConversationReader, Said, shared_turns};
pub(crate) use items::{ItemList, Items};
pub(crate) use order::{Order, permutation};
pub use overlap::HeldOut;
use rollcage_proto::derive_seed;
pub(crate) use row::{Row, field};
pub(crate) use row_set::RowSet;
use serde_json::Value;

use self::conversation::SHOWN_COLUMNS;
use self::formats::{DataFile, Reading};
use crate::LoadError;
use crate::context::Context;
use crate::options::{OptionsError, Reader, section};

/// The name of a type's generated demonstration items.
pub(crate) const BUILT_IN: &str = "builtin:easy";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Training,
    Evaluation,
}

impl Purpose {
    pub(crate) fn adjective(self) -> &'static str {
        if self == Self::Training { "training" } else { "held-out" }
    }
}

/// Generated rows, of which the first few are held out.
pub(crate) struct BuiltIn {
    pub(crate) rows: Vec<Value>,
    pub(crate) held_out: usize,
}

/// A type's generated sets, by name.
pub(crate) type BuiltIns<'a> = &'a [(&'a str, &'a dyn Fn() -> BuiltIn)];

section! {
    pub(crate) struct DataOptions {
        /// A file, a folder, a pattern with `*`, `hf://datasets/OWNER/NAME`, or `builtin:easy`
        pub(crate) train_dataset: Option<String> = None,
        /// The held-out items, in the same forms. Without any there is no evaluation
        pub(crate) eval_dataset: Option<String> = None,
        /// In place of eval_dataset, hold out this share of train_dataset's prompts
        eval_split: Option<f64> = None,
        /// Evaluate on a fixed random sample of this many items
        max_eval_items: Option<NonZeroUsize> = None,
        /// The data's own name for a column, as in `{ answer = "reward_model.ground_truth" }`
        columns: BTreeMap<String, String> = BTreeMap::new(),
        /// Columns to keep from the policy, out of system, history, context, input, tools and chat_template_kwargs
        hidden_columns: Vec<String> = Vec::new(),
        /// Whether a cell such as `1.250,5` has a decimal comma. Unless set, CSV that leaves a doubt is refused
        decimal_comma: Option<bool> = None,
        /// Visit the items in a new random order each epoch
        pub(crate) shuffle: bool = true,
        /// End the phase after this many passes over the items; 0 is no limit
        pub(crate) epochs: u64 = 0,
        /// Drives shuffling and splits; the run's seed unless set
        pub(crate) seed: Option<u64> = None,
        /// Steps between evaluations. The untrained model and the last step are evaluated too
        pub(crate) steps_per_eval: NonZeroU64 = const { NonZeroU64::new(25).unwrap() },
        @
        /// Rows are the same item only if all their columns agree, since a prompt is not the whole task.
        pub(crate) compares_whole_rows: bool,
    }
}

/// An environment's rows. A set that was not asked for is `None`.
pub(crate) struct Rows {
    pub(crate) training: Option<RowSet>,
    pub(crate) held_out: Option<RowSet>,
    pub(crate) notes: Vec<String>,
}

/// The rows of one file, with no `columns` applied. Messages call it `label`.
pub(crate) fn read_rows(
    path: &Path,
    label: &str,
    data: Option<&DataOptions>,
) -> Result<RowSet, LoadError> {
    let reading = data.map(DataOptions::reading).unwrap_or_default();
    RowSet::read(label.into(), &[DataFile::new(path.into(), label.into())?], &reading)
}

#[cfg(test)]
pub(crate) fn read_file(path: &Path, label: &str) -> Result<Vec<Row>, LoadError> {
    Ok(read_rows(path, label, None)?.iter().collect())
}

impl DataOptions {
    /// `columns` are those that the environment reads; `None` is any.
    pub(crate) fn read(
        reader: &mut Reader,
        columns: Option<&[&str]>,
    ) -> Result<Self, OptionsError> {
        Self::read_with(reader, columns, |_| ())
    }

    /// For a type with other defaults.
    pub(crate) fn read_with(
        reader: &mut Reader,
        columns: Option<&[&str]>,
        change: impl FnOnce(&mut Self),
    ) -> Result<Self, OptionsError> {
        let mut defaults = Self::default();
        change(&mut defaults);
        let options = reader.read_over(defaults)?;
        if let Some(share) = options.eval_split {
            reader.require("eval_split", share > 0.0 && share < 1.0, "be above 0 and below 1");
            reader.require(
                "eval_split",
                options.train_dataset.is_some() && options.eval_dataset.is_none(),
                "be set with train_dataset and without eval_dataset",
            );
        }
        for (name, known) in options.columns.keys().filter_map(|name| Some((name, columns?))) {
            let known = [known, &SHOWN_COLUMNS].concat();
            let rule = format!("be a column that this type reads: {}", known.join(", "));
            reader.require(&format!("columns.{name}"), known.contains(&&name[..]), &rule);
        }
        reader.require(
            "hidden_columns",
            options.hidden_columns.iter().all(|name| SHOWN_COLUMNS.contains(&&name[..])),
            &format!("be out of those that the policy is shown: {}", SHOWN_COLUMNS.join(", ")),
        );
        Ok(options)
    }

    pub(crate) fn conversation<'a>(
        &'a self,
        row: &'a Row,
    ) -> Result<ConversationReader<'a>, LoadError> {
        ConversationReader::new(row, &self.hidden_columns)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.train_dataset.is_none() && self.eval_dataset.is_none()
    }

    pub(crate) fn steps_per_eval(&self) -> Option<u64> {
        (self.eval_dataset.is_some() || self.eval_split.is_some())
            .then_some(self.steps_per_eval.get())
    }

    pub(crate) fn seed(&self, context: Context) -> u64 {
        self.seed.unwrap_or(context.seed)
    }

    pub(crate) fn order(&self, len: usize, context: Context) -> Order {
        match self.shuffle {
            true => Order::new(len, self.seed(context)).repeating(context.rests_items),
            false => Order::as_given(len),
        }
    }

    /// No training row asks what a held-out row does, here or `elsewhere`.
    pub(crate) fn load(
        &self,
        context: Context,
        elsewhere: &HeldOut,
        built_in: BuiltIns,
    ) -> Result<Rows, LoadError> {
        let (mut training, mut held_out) = self.split(context, built_in)?;
        let mut notes = Vec::new();
        if let Some(training) = &mut training {
            notes.extend(elsewhere.exclude_from_training(training, held_out.as_ref())?);
        }
        if let Some(held_out) = &mut held_out {
            notes.extend(elsewhere.exclude_trained(held_out)?);
        }
        Ok(Rows { training, held_out, notes })
    }

    /// For other environments to leave out. Generated items belong to one type, so they are not given.
    pub(crate) fn held_out_rows(&self, context: Context) -> Result<RowSet, LoadError> {
        let held_out = match (&self.eval_dataset, self.eval_split) {
            (Some(source), _) => Some(self.rows(source, Purpose::Evaluation, &[])?),
            (None, Some(_)) => self.split(context, &[])?.1,
            (None, None) => None,
        };
        Ok(held_out.unwrap_or_default())
    }

    /// The same of the training rows, among which the held-out ones may still be.
    pub(crate) fn training_rows(&self) -> Result<RowSet, LoadError> {
        let read = |source: &String| self.rows(source, Purpose::Training, &[]);
        self.train_dataset.as_ref().map_or(Ok(RowSet::default()), read)
    }

    /// The rows for training, and those that are held out.
    fn split(
        &self,
        context: Context,
        built_in: BuiltIns,
    ) -> Result<(Option<RowSet>, Option<RowSet>), LoadError> {
        let read = |source: &Option<String>, purpose| {
            source.as_ref().map(|source| self.rows(source, purpose, built_in)).transpose()
        };
        let mut training = read(&self.train_dataset, Purpose::Training)?;
        let held_out = match (&mut training, self.eval_split) {
            (Some(all), Some(share)) => {
                Some(overlap::split(all, share, derive_seed("split", &[self.seed(context)]))?)
            }
            _ => read(&self.eval_dataset, Purpose::Evaluation)?,
        };
        Ok((training, held_out))
    }

    /// Applies `max_eval_items`.
    pub(crate) fn limit_held_out<T>(&self, items: &mut ItemList<T>, seed: u64) {
        if let Some(count) = self.max_eval_items {
            items.rows.sample(count.get(), derive_seed("held-out sample", &[seed]));
        }
    }

    /// Applies `columns`.
    pub(crate) fn map_columns(&self, row: &mut Row) {
        row.alias(&self.columns);
    }

    fn reading(&self) -> Reading<'_> {
        let paths = self.columns.values().map(String::as_str);
        let outer_columns = paths.clone().filter_map(|path| Some(path.split_once('.')?.0));
        Reading { decimal_comma: self.decimal_comma, columns: paths.chain(outer_columns).collect() }
    }

    fn rows(
        &self,
        source: &str,
        purpose: Purpose,
        built_in: BuiltIns,
    ) -> Result<RowSet, LoadError> {
        if source.starts_with("builtin:") {
            let Some((_, make)) = built_in.iter().find(|(name, _)| *name == source) else {
                let names = Vec::from_iter(built_in.iter().map(|(name, _)| *name)).join(" or ");
                return Err(LoadError(format!(
                    "this type has no items called {source}; use {names}"
                )));
            };
            let BuiltIn { rows, held_out } = make();
            let mut rows = RowSet::listed(source, &rows)?
                .compared(self.compares_whole_rows)
                .with_aliases(self.columns.clone())?;
            let is_other = |number| (number < held_out) == (purpose == Purpose::Training);
            rows.take_out((0..rows.len()).map(is_other).collect());
            return Ok(rows);
        }
        let files = source::files(source, purpose)?;
        let description = match &files[..] {
            [] => source.to_owned(),
            [only] => only.label.clone(),
            [first, rest @ ..] => format!("{} and {} more", first.label, rest.len()),
        };
        let rows = RowSet::read(description, &files, &self.reading())?;
        if rows.is_empty() {
            return Err(LoadError(format!("{} has no rows", rows.source)));
        }
        rows.compared(self.compares_whole_rows).with_aliases(self.columns.clone())
    }
}

/// Takes `count` items out at random. Both parts keep their order.
fn draw<T>(items: &mut Vec<T>, count: usize, seed: u64) -> Vec<T> {
    let mut ranks = order::shuffled((0..items.len() as u32).collect(), seed).into_iter();
    items.extract_if(.., |_| ranks.next().is_some_and(|rank| (rank as usize) < count)).collect()
}
