//! The parts of a checkpoint. It has up to three *columns*, each a flat vector of one table: the
//! parameters, and the optimizer's two moments. A *place* counts through all three.
//!
//! A part has any stretches of those. A whole tensor is called `COLUMN/NAME`, and some of one's
//! values are `COLUMN/NAME[START..END]`. In format 1, each column was one tensor.

use std::collections::HashMap;
use std::ops::Range;

use bytes::Bytes;
use safetensors::Dtype;
use safetensors::tensor::{TensorInfo, TensorView};

use crate::manifest::serialize;
use crate::{Entry, Table};

pub const COLUMNS: [&str; 3] = ["parameters", "moment_1", "moment_2"];
pub const EXTENSION: &str = ".safetensors";
/// Comes between the stem of a manifest's name and the number of its part.
pub const PART: &str = ".part-";

/// The places that each of a checkpoint's parts has, so that a reader need not open them all.
pub type Contents = Vec<Vec<Range<usize>>>;

pub fn part_name(manifest: &str, index: usize) -> String {
    format!("{}{PART}{}{EXTENSION}", manifest.trim_end_matches(EXTENSION), index + 1)
}

/// Each stretch has its places, within one column, and its values' bytes.
pub fn write_part(table: &Table, stretches: &[(Range<usize>, Vec<u8>)]) -> Bytes {
    let entries = table.entries();
    let mut tensors = Vec::new();
    for (places, bytes) in stretches {
        let column = COLUMNS[places.start / table.values()];
        let first = places.start % table.values();
        let from = entries.partition_point(|entry| entry.range.end <= first);
        for Entry { name, shape, range } in &entries[from..] {
            let own = range.start.max(first)..range.end.min(first + places.len());
            if own.is_empty() {
                break;
            }
            let (name, shape) = match own == *range {
                true => (format!("{column}/{name}"), shape.clone()),
                false => {
                    let [start, end] = [own.start, own.end].map(|at| at - range.start);
                    (format!("{column}/{name}[{start}..{end}]"), vec![own.len()])
                }
            };
            let bytes =
                &bytes[(own.start - first) * size_of::<f32>()..][..own.len() * size_of::<f32>()];
            tensors
                .push((name, TensorView::new(Dtype::F32, shape, bytes).expect("the shape fits")));
        }
    }
    serialize(&tensors, None)
}

/// Finds where the tensors of a part belong.
pub struct Locator<'a> {
    entries: HashMap<&'a str, &'a Entry>,
    values: usize,
}

impl<'a> Locator<'a> {
    pub fn new(table: &'a Table) -> Self {
        let entries = table.entries().iter().map(|entry| (&entry.name[..], entry));
        Self { entries: entries.collect(), values: table.values() }
    }

    /// Within its column, with the shape that it must have.
    fn range_of(&self, name: Option<&str>) -> Option<(Range<usize>, Vec<usize>)> {
        let Some(name) = name else { return Some((0..self.values, vec![self.values])) };
        let Some((name, bounds)) = name.strip_suffix(']').and_then(|rest| rest.split_once('['))
        else {
            return self.entries.get(name).map(|entry| (entry.range.clone(), entry.shape.clone()));
        };
        let whole = &self.entries.get(name)?.range;
        let (start, end) = bounds.split_once("..")?;
        let own: Range<usize> = start.parse().ok()?..end.parse().ok()?;
        let fits = own.start < own.end && own.end <= whole.len();
        fits.then(|| (whole.start + own.start..whole.start + own.end, vec![own.len()]))
    }

    pub fn places(&self, name: &str, info: &TensorInfo) -> Result<Range<usize>, String> {
        let (column, own_name) = name.split_once('/').map_or((name, None), |(a, b)| (a, Some(b)));
        let found = COLUMNS.iter().position(|known| *known == column).zip(self.range_of(own_name));
        let (column, (range, shape)) = found.ok_or(format!("tensor `{name}` has no place"))?;
        if info.dtype != Dtype::F32 || info.shape != shape {
            return Err(format!("`{name}` is not f32 of the shape {shape:?}"));
        }
        Ok(column * self.values + range.start..column * self.values + range.end)
    }
}

#[cfg(test)]
mod tests {
    use safetensors::SafeTensors;

    use super::*;

    #[test]
    fn any_stretch_comes_back_in_its_places() {
        let mut table = Table::default();
        for (name, shape) in [("b", vec![2, 3]), ("a", vec![5]), ("c", vec![1])] {
            table.push(name.into(), shape);
        }
        let locator = Locator::new(&table);
        for start in 12..24 {
            for end in start + 1..=24 {
                let values = Vec::from_iter((start..end).map(|place| place as f32));
                let part =
                    write_part(&table, &[(start..end, bytemuck::cast_slice(&values).into())]);
                let (_, header) = SafeTensors::read_metadata(&part).unwrap();
                let mut found = Vec::new();
                for (name, view) in SafeTensors::deserialize(&part).unwrap().tensors() {
                    let places = locator.places(&name, header.info(&name).unwrap()).unwrap();
                    let values: Vec<f32> = bytemuck::pod_collect_to_vec(view.data());
                    assert!(places.clone().map(|place| place as f32).eq(values), "{name}");
                    found.extend(places);
                }
                found.sort_unstable();
                assert_eq!(found, Vec::from_iter(start..end));
            }
        }
    }
}
