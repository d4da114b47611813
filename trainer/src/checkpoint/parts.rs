//! One rank's shards on their way to a checkpoint's parts, and back from parts that any number of
//! ranks have written. One part is in memory at a time.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use rollcage_model::manifest::{Manifest, PART_BYTES, in_parts};
use rollcage_model::saved::{Locator, part_name, write_part};
use rollcage_proto::weights::digest;
use safetensors::SafeTensors;
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

use super::{Checkpoints, Extent};
use crate::Error;
use crate::learner::Learner;

const PART_VALUES: usize = PART_BYTES / size_of::<f32>();

/// Is given all the values of a share at once, after its column and its place among the shares.
type Sink<'a> = dyn FnMut(usize, usize, Vec<f32>) + Send + 'a;

#[derive(Serialize, Deserialize)]
pub(crate) struct Part {
    pub(super) digest: String,
    pub(super) places: Vec<Range<usize>>,
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// A share in one column, whose values are still coming.
struct Wanted {
    column: usize,
    share: usize,
    places: Range<usize>,
    values: Vec<f32>,
    missing: usize,
}

/// By their first places.
struct Assembly(BTreeMap<usize, Wanted>);

impl Assembly {
    fn wants(&self, places: &Range<usize>) -> bool {
        self.0.range(..places.end).next_back().is_some_and(|(_, it)| it.places.end > places.start)
    }

    fn take_in(&mut self, part: &[u8], locator: &Locator, sink: &mut Sink) -> Result<(), String> {
        let (header_len, header) =
            SafeTensors::read_metadata(part).map_err(|error| error.to_string())?;
        let data = &part[size_of::<u64>() + header_len..];
        for (name, info) in BTreeMap::from_iter(header.tensors()) {
            let places = locator.places(&name, info)?;
            let bytes = &data[info.data_offsets.0..info.data_offsets.1];
            let mut complete = Vec::new();
            let before_the_end = self.0.range_mut(..places.end).rev();
            for (&start, wanted) in
                before_the_end.take_while(|(_, it)| it.places.end > places.start)
            {
                let common = overlap(&places, &wanted.places);
                wanted.values.resize(wanted.places.len(), 0.0);
                let target: &mut [u8] = bytemuck::cast_slice_mut(
                    &mut wanted.values[common.start - start..][..common.len()],
                );
                target.copy_from_slice(
                    &bytes[(common.start - places.start) * size_of::<f32>()..][..target.len()],
                );
                wanted.missing = wanted.missing.saturating_sub(common.len());
                complete.extend((wanted.missing == 0).then_some(start));
            }
            for wanted in complete.iter().filter_map(|start| self.0.remove(start)) {
                sink(wanted.column, wanted.share, wanted.values);
            }
        }
        Ok(())
    }
}

impl Checkpoints<'_> {
    /// Each share in each column, with its places.
    fn places_of(
        &self,
        shares: &[Range<usize>],
        extent: Extent,
    ) -> Vec<(usize, usize, Range<usize>)> {
        let mut all = Vec::new();
        for column in extent.columns() {
            let first = column * self.trainee.table.values();
            for (index, share) in shares.iter().enumerate().filter(|(_, share)| !share.is_empty()) {
                all.push((column, index, first + share.start..first + share.end));
            }
        }
        all
    }

    /// The places that each of the learner's parts has.
    fn deal(&self, learner: &dyn Learner, extent: Extent) -> Vec<Vec<Range<usize>>> {
        let stretches =
            self.places_of(&learner.shares(), extent).into_iter().flat_map(|(_, _, places)| {
                places
                    .clone()
                    .step_by(PART_VALUES)
                    .map(move |start| start..places.end.min(start + PART_VALUES))
            });
        in_parts(stretches, PART_VALUES, Range::len)
    }

    fn part(&self, learner: &dyn Learner, places: &[Range<usize>]) -> Bytes {
        let table = &self.trainee.table;
        let with_bytes = |places: &Range<usize>| {
            let first = places.start % table.values();
            (
                places.clone(),
                learner.saved(places.start / table.values(), first..first + places.len()),
            )
        };
        block_in_place(|| write_part(table, &Vec::from_iter(places.iter().map(with_bytes))))
    }

    /// Parts are named by their manifest, which lists their digests. So each is made twice.
    pub(crate) fn describe(&self, learner: &dyn Learner, extent: Extent) -> Vec<Part> {
        let describe =
            |places: Vec<_>| Part { digest: digest(&self.part(learner, &places)), places };
        self.deal(learner, extent).into_iter().map(describe).collect()
    }

    /// Writes those that [`Self::describe`] gave, which the manifest lists from `first` on.
    pub(crate) async fn write(
        &self,
        name: &str,
        first: usize,
        learner: &dyn Learner,
        extent: Extent,
    ) -> Result<(), Error> {
        for (index, places) in (first..).zip(self.deal(learner, extent)) {
            self.shelf.put(&part_name(name, index), self.part(learner, &places)).await?;
        }
        Ok(())
    }

    /// Reads only the parts that have some of `shares`.
    pub(crate) async fn read(
        &self,
        name: &str,
        extent: Extent,
        shares: &[Range<usize>],
        sink: &mut Sink<'_>,
    ) -> Result<(), Error> {
        let misfit = |why: String| {
            let fix = "restore those, or choose a new --out";
            self.shelf.failure(
                name,
                format!("the run had other phases or another objective ({why}); {fix}"),
            )
        };
        let wanted = |(column, share, places): (usize, usize, Range<usize>)| {
            (
                places.start,
                Wanted { column, share, missing: places.len(), places, values: Vec::new() },
            )
        };
        let mut assembly =
            Assembly(self.places_of(shares, extent).into_iter().map(wanted).collect());
        let table = &self.trainee.table;
        let locator = Locator::new(table);
        let (Manifest { header, parts, .. }, manifest) = self.open(name).await?;
        // In format 1 the manifest had the tensors.
        assembly.take_in(&manifest, &locator, sink).map_err(misfit)?;

        // In the order of their places, so that few shares are incomplete at a time.
        let mut order = Vec::from_iter(0..parts.len());
        order.sort_by_key(|&index| {
            header.contents.get(index).and_then(|all| Some(all.first()?.start))
        });
        for index in order {
            if header
                .contents
                .get(index)
                .is_none_or(|all| all.iter().any(|places| assembly.wants(places)))
            {
                let part = self.shelf.read_part(name, index, &parts[index]).await?;
                block_in_place(|| assembly.take_in(&part, &locator, sink)).map_err(misfit)?;
            }
        }
        let Some(absent) = assembly.0.values().next() else { return Ok(()) };
        let last = (absent.places.end - 1) % table.values();
        let entry = table.entries().iter().find(|entry| entry.range.contains(&last));
        Err(misfit(format!("tensor `{}` is missing", entry.map_or("", |entry| &entry.name))))
    }
}
