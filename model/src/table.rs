//! Named tensors, one after another in a flat vector of f32. An adapter is such a table, and so is
//! all that a trainer updates. The optimizer and the collectives work on the whole vector at once.

use std::ops::Range;

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub name: String,
    pub shape: Vec<usize>,
    /// Its place in the flat vector.
    pub range: Range<usize>,
}

/// Says where each tensor is. The vector itself may be on any device.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Table {
    entries: Vec<Entry>,
}

impl Table {
    /// Puts a tensor at the end.
    pub fn push(&mut self, name: String, shape: Vec<usize>) {
        let start = self.values();
        let range = start..start + shape.iter().product::<usize>();
        self.entries.push(Entry { name, shape, range });
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn get(&self, name: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.name == name)
    }

    /// The length of the flat vector.
    pub fn values(&self) -> usize {
        self.entries.last().map_or(0, |entry| entry.range.end)
    }
}
