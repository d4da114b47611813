//! A type's training and held-out items. Each is made from its row when it is wanted.

use std::sync::Arc;

use super::{BuiltIns, DataOptions, HeldOut, Order, Purpose, Row, RowSet, Rows};
use crate::LoadError;
use crate::context::Context;

/// One row in so many may be unusable. With more, the fault is likely the recipe's.
const ROWS_PER_SKIP: usize = 5;
const NAMED_SKIPS: usize = 3;

type Read<T> = Arc<dyn Fn(Row) -> Result<T, LoadError> + Send + Sync>;

/// The items for one purpose.
pub(crate) struct ItemList<T> {
    pub(crate) rows: RowSet,
    read: Read<T>,
    /// Says which rows were skipped.
    pub(crate) note: Option<String>,
}

impl<T> ItemList<T> {
    /// A row is skipped and counted if `read` gives its [error](Row::error). `read` must always treat a row the same.
    pub(crate) fn new(
        mut rows: RowSet,
        read: impl Fn(Row) -> Result<T, LoadError> + Send + Sync + 'static,
    ) -> Result<Self, LoadError> {
        // `eval_split` may draw more than its share of the unusable rows into the smaller part.
        let whole = rows.whole_len();
        let allowed = (whole / ROWS_PER_SKIP).max(1);
        let all = rows.len();
        let mut causes = Vec::new();
        let mut skipped = 0;
        let mut unusable = Vec::with_capacity(all);
        for (index, row) in rows.iter().enumerate() {
            let fault = read(row).err();
            unusable.push(fault.is_some());
            let Some(LoadError(cause)) = fault else { continue };
            // A fault of the machine, such as a missing compiler, would give each replica other items.
            if !rows.get(index).is_some_and(|row| cause.contains(&row.error("").0)) {
                return Err(LoadError(cause));
            }
            skipped += 1;
            if skipped <= NAMED_SKIPS {
                causes.push(cause);
            }
            if skipped > allowed {
                let first = &causes[0];
                let problem =
                    format!("over a fifth of the {whole} rows are unusable, starting with {first}");
                return Err(LoadError(problem));
            }
            if skipped == all {
                return Err(LoadError(causes.swap_remove(0)));
            }
        }
        rows.take_out(unusable);
        let note = (skipped > 0).then(|| {
            let more = if skipped > NAMED_SKIPS { ", starting with" } else { "" };
            let source = &rows.source;
            let causes = causes.join("\n  ");
            format!(
                "skipped {skipped} of the {all} rows of {source} as unusable{more}:\n  {causes}"
            )
        });
        Ok(Self { rows, read: Arc::new(read), note })
    }

    pub(crate) fn len(&self) -> usize {
        self.rows.len()
    }

    pub(crate) fn get(&self, index: usize) -> Option<T> {
        let item = (self.read)(self.rows.get(index)?);
        item.inspect_err(|error| tracing::warn!("{error}")).ok()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = T> {
        (0..self.len()).filter_map(|index| self.get(index))
    }

    pub(crate) fn retain(&mut self, mut stays: impl FnMut(&T) -> bool) {
        let goes = |row| !(self.read)(row).is_ok_and(|item| stays(&item));
        self.rows.take_out(self.rows.iter().map(goes).collect());
    }
}

pub(crate) struct Items<T> {
    pub(crate) training: ItemList<T>,
    pub(crate) held_out: ItemList<T>,
    pub(crate) notes: Vec<String>,
    order: Order,
}

impl<T: 'static> Items<T> {
    /// `read` is as for [`ItemList::new`].
    pub(crate) fn load(
        data: &DataOptions,
        context: Context,
        held_out: &HeldOut,
        built_in: BuiltIns,
        read: impl Fn(Row) -> Result<T, LoadError> + Send + Sync + 'static,
    ) -> Result<Self, LoadError> {
        let Rows { training, held_out, mut notes } = data.load(context, held_out, built_in)?;
        let read = Arc::new(read);
        let mut list = |rows: Option<RowSet>, purpose: Purpose| {
            let read = read.clone();
            let mut items = ItemList::new(rows.unwrap_or_default(), move |row| read(row))?;
            if purpose == Purpose::Evaluation {
                data.limit_held_out(&mut items, data.seed(context));
            }
            if !items.rows.is_empty() {
                let source = &items.rows.source;
                notes.push(format!("{} {} items from {source}", items.len(), purpose.adjective()));
            }
            notes.extend(items.note.clone());
            Ok::<_, LoadError>(items)
        };
        let training = list(training, Purpose::Training)?;
        let held_out = list(held_out, Purpose::Evaluation)?;
        Ok(Self { order: data.order(training.len(), context), training, held_out, notes })
    }

    /// The item that a ticket's number means.
    pub(crate) fn get(&self, purpose: Purpose, number: u64) -> Option<T> {
        match purpose {
            Purpose::Training => self.training.get(self.order.at(number)?.1),
            Purpose::Evaluation => self.held_out.get(number as usize),
        }
    }

    pub(crate) fn counts(&self) -> [usize; 2] {
        [self.training.len(), self.held_out.len()]
    }
}
