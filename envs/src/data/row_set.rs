//! A data set's rows. They are held as JSON, which takes a tenth of the room of parsed values.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::formats::{self, DataFile, Reading, Sink};
use super::limits::{MAX_ROWS, MAX_SET_BYTES, SET_TOO_LARGE, TOO_MANY_ROWS};
use super::row::{Origin, Place, Row};
use super::{decimal_comma, draw};
use crate::LoadError;

const BLOCK_BYTES: usize = 1 << 20;
/// Data past either of these is only measured at first, so that refusing it takes little memory.
const UNMEASURED_BYTES: usize = 512 << 20;
const UNMEASURED_ROWS: usize = 1 << 20;

/// Some of a data set's rows, in their order.
#[derive(Clone, Default)]
pub(crate) struct RowSet {
    /// Where they came from, for messages.
    pub(crate) source: String,
    store: Arc<Store>,
    numbers: Vec<u32>,
    compares_whole_rows: bool,
}

#[derive(Default)]
struct Store {
    blocks: Vec<Block>,
    len: usize,
    /// The `columns` option.
    aliases: BTreeMap<String, String>,
}

/// Rows that follow each other in one file.
struct Block {
    first_row: usize,
    origin: Arc<Origin>,
    unit: &'static str,
    json: Vec<u8>,
    entries: Vec<Entry>,
}

struct Entry {
    /// Of its JSON in the block.
    end: u32,
    /// Its line or item in the file.
    place: u32,
}

impl Store {
    fn push(&mut self, origin: &Arc<Origin>, place: Place, row: &Value) -> Result<(), LoadError> {
        if !row.is_object() {
            return Err(origin.error(place, "a row must be a JSON object"));
        }
        let is_open =
            |block: &Block| block.json.len() < BLOCK_BYTES && Arc::ptr_eq(&block.origin, origin);
        if !self.blocks.last().is_some_and(is_open) {
            if let Some(full) = self.blocks.last_mut() {
                full.json = full.json.as_slice().into();
                full.entries.shrink_to_fit();
            }
            self.blocks.push(Block {
                first_row: self.len,
                origin: origin.clone(),
                unit: place.0,
                json: Vec::new(),
                entries: Vec::new(),
            });
        }
        let block = self.blocks.last_mut().expect("one is open");
        serde_json::to_writer(&mut block.json, row).map_err(|error| origin.error(place, error))?;
        block.entries.push(Entry { end: block.json.len() as u32, place: place.1 as u32 });
        self.len += 1;
        Ok(())
    }

    fn row(&self, number: usize) -> Row {
        let block =
            &self.blocks[self.blocks.partition_point(|block| block.first_row <= number) - 1];
        let index = number - block.first_row;
        let start = index.checked_sub(1).map_or(0, |before| block.entries[before].end);
        let Entry { end, place } = block.entries[index];
        let json = str::from_utf8(&block.json[start as usize..end as usize]).expect("JSON is text");
        let mut row = Row::from_held(json, &block.origin, (block.unit, place as usize));
        row.number = number as u64;
        row
    }
}

/// Takes rows from files into a store, within the limits.
struct Filling {
    store: Store,
    has_decimal_commas: bool,
    is_measured: bool,
    rows: usize,
    bytes: usize,
}

impl Sink for Filling {
    fn take(
        &mut self,
        origin: &Arc<Origin>,
        place: Place,
        bytes: usize,
        parse: &mut dyn FnMut() -> Result<Value, LoadError>,
    ) -> Result<(), LoadError> {
        self.rows += 1;
        self.bytes += bytes;
        if self.rows > MAX_ROWS {
            return Err(origin.file_error(TOO_MANY_ROWS));
        }
        if self.bytes as u64 > MAX_SET_BYTES {
            return Err(origin.file_error(SET_TOO_LARGE));
        }
        if !self.is_measured && (self.rows > UNMEASURED_ROWS || self.bytes > UNMEASURED_BYTES) {
            return Ok(());
        }
        let mut row = parse()?;
        // Other formats have numbers of their own, and may come from elsewhere.
        if self.has_decimal_commas && origin.all_text {
            decimal_comma::convert(&mut row);
        }
        self.store.push(origin, place, &row)
    }
}

impl RowSet {
    fn new(source: String, store: Store) -> Self {
        Self {
            source,
            numbers: (0..store.len as u32).collect(),
            store: Arc::new(store),
            compares_whole_rows: false,
        }
    }

    pub(super) fn read(
        source: String,
        files: &[DataFile],
        reading: &Reading,
    ) -> Result<Self, LoadError> {
        let fill = |is_measured| {
            let mut filling = Filling {
                store: Store::default(),
                has_decimal_commas: reading.decimal_comma == Some(true),
                is_measured,
                rows: 0,
                bytes: 0,
            };
            files.iter().try_for_each(|file| formats::read(file, reading, &mut filling))?;
            Ok::<_, LoadError>((filling.store.len == filling.rows).then_some(filling.store))
        };
        let store = match fill(false)? {
            Some(store) => store,
            None => fill(true)?.unwrap_or_default(),
        };
        Ok(Self::new(source, store))
    }

    /// Rows from no file. Messages call them `source`.
    pub(crate) fn listed(source: &str, rows: &[Value]) -> Result<Self, LoadError> {
        let origin = Origin::new(source, false);
        let mut store = Store::default();
        for (row, number) in rows.iter().zip(1..) {
            store.push(&origin, ("item", number), row)?;
        }
        Ok(Self::new(source.into(), store))
    }

    pub(super) fn compared(self, whole_rows: bool) -> Self {
        Self { compares_whole_rows: whole_rows, ..self }
    }

    /// Gives each row the columns that `aliases` name. Some row must have each of them.
    pub(super) fn with_aliases(self, aliases: BTreeMap<String, String>) -> Result<Self, LoadError> {
        for (name, path) in &aliases {
            let mut found = self.iter().filter_map(|row| row.at_path(path).transpose());
            if found.next().transpose()?.is_none() {
                return Err(LoadError(format!(
                    "no row of {} has the column `{path}`; set columns.{name} to one of: {}",
                    self.source,
                    self.store.row(0).column_names()
                )));
            }
        }
        let store = Arc::into_inner(self.store).expect("it is not shared yet");
        Ok(Self { store: Arc::new(Store { aliases, ..store }), ..self })
    }

    pub(crate) fn len(&self) -> usize {
        self.numbers.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.numbers.is_empty()
    }

    pub(crate) fn get(&self, index: usize) -> Option<Row> {
        let mut row = self.store.row(*self.numbers.get(index)? as usize);
        row.alias(&self.store.aliases);
        row.is_compared_whole = self.compares_whole_rows;
        Some(row)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Row> {
        (0..self.len()).filter_map(|index| self.get(index))
    }

    /// How many rows the data set has, of which these may be a part.
    pub(super) fn whole_len(&self) -> usize {
        self.store.len
    }

    /// Takes out each row that has `true` in its place in `goes`, and gives them.
    pub(super) fn take_out(&mut self, goes: Vec<bool>) -> Self {
        let mut goes = goes.into_iter();
        let numbers = self.numbers.extract_if(.., |_| goes.next() == Some(true)).collect();
        Self { source: self.source.clone(), store: self.store.clone(), numbers, ..*self }
    }

    /// Keeps `count` rows, drawn at random.
    pub(super) fn sample(&mut self, count: usize, seed: u64) {
        self.numbers = draw(&mut self.numbers, count, seed);
    }
}
