//! A type's training and held-out items, made from its rows.

use super::{BuiltIns, DataOptions, HeldOut, Order, Purpose, Row, RowSet, Rows};
use crate::LoadError;
use crate::environment::Context;

pub(crate) struct Items<T> {
    pub(crate) training: Vec<T>,
    pub(crate) held_out: Vec<T>,
    pub(crate) notes: Vec<String>,
    order: Order,
}

impl<T> Items<T> {
    /// `read` gives `None` for a row that is skipped and counted.
    pub(crate) fn load(
        data: &DataOptions,
        context: Context,
        held_out: &HeldOut,
        built_in: BuiltIns,
        mut read: impl FnMut(Row) -> Result<Option<T>, LoadError>,
    ) -> Result<Self, LoadError> {
        let Rows { training, held_out, mut notes } = data.load(context, held_out, built_in)?;
        let mut items = |set: Option<RowSet>, purpose: Purpose| {
            let Some(RowSet { source, rows }) = set else { return Ok(Vec::new()) };
            let all = rows.len();
            let mut items = rows
                .into_iter()
                .filter_map(|row| read(row).transpose())
                .collect::<Result<Vec<_>, _>>()?;
            let skipped = match all - items.len() {
                0 => String::new(),
                _ if items.is_empty() => {
                    return Err(LoadError(format!(
                        "no row of {source} has a prompt; set columns.prompt to the column that holds it"
                    )));
                }
                count => format!(" ({count} with no prompt skipped)"),
            };
            if purpose == Purpose::Evaluation {
                data.limit_held_out(&mut items, data.seed(context));
            }
            notes.push(format!(
                "{} {} items from {source}{skipped}",
                items.len(),
                purpose.adjective()
            ));
            Ok(items)
        };
        let (training, held_out) =
            (items(training, Purpose::Training)?, items(held_out, Purpose::Evaluation)?);
        Ok(Self { order: data.order(training.len(), context), training, held_out, notes })
    }

    /// The item that a ticket's number means.
    pub(crate) fn get(&self, purpose: Purpose, number: u64) -> Option<&T> {
        match purpose {
            Purpose::Training => self.training.get(self.order.at(number)?.1),
            Purpose::Evaluation => self.held_out.get(number as usize),
        }
    }

    pub(crate) fn counts(&self) -> [usize; 2] {
        [self.training.len(), self.held_out.len()]
    }
}
