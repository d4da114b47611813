//! One rank's share of a batch, and its way to know about the rest.

use std::ops::Range;

use rollcage_proto::ValidGroup;

use crate::Error;

/// Some of a batch's groups, each of them whole.
pub(crate) struct Share {
    pub(crate) groups: Vec<ValidGroup>,
    /// The place of each in the batch, in rising order.
    pub(crate) places: Vec<usize>,
    /// How many the whole batch has.
    pub(crate) batch_groups: usize,
}

impl Share {
    /// Those of its groups that have these places.
    pub(super) fn within(&self, places: Range<usize>) -> &[ValidGroup] {
        let index = |place: usize| self.places.partition_point(|&own| own < place);
        &self.groups[index(places.start)..index(places.end)]
    }
}

/// `0..len` in up to `parts` nearly equal parts.
pub(crate) fn split(len: usize, parts: usize) -> impl Iterator<Item = Range<usize>> {
    let parts = parts.min(len);
    (0..parts).map(move |part| part * len / parts..(part + 1) * len / parts)
}

/// Sums over all shares. Every rank has to ask for the same ones in the same order, also if its own
/// share is empty.
pub(crate) trait Totals {
    /// Replaces each of this share's numbers with the whole batch's.
    fn add_up(&mut self, numbers: &mut [f64]) -> Result<(), Error>;
}

/// For groups that are a whole batch.
pub(crate) struct Alone;

impl Totals for Alone {
    fn add_up(&mut self, _: &mut [f64]) -> Result<(), Error> {
        Ok(())
    }
}

pub(crate) fn total<const N: usize>(
    totals: &mut dyn Totals,
    mut own: [f64; N],
) -> Result<[f64; N], Error> {
    totals.add_up(&mut own).map(|()| own)
}

/// Of some values over the whole batch.
pub(super) struct Spread {
    pub(super) count: f64,
    pub(super) mean: f64,
    /// With `n - 1`.
    pub(super) variance: f64,
}

impl Spread {
    /// The mean is taken first, so that small differences between large values survive.
    pub(super) fn of(own: &[f64], totals: &mut dyn Totals) -> Result<Self, Error> {
        let [count, sum] = total(totals, [own.len() as f64, own.iter().sum()])?;
        let mean = sum / count;
        let [squares] = total(totals, [own.iter().map(|value| (value - mean).powi(2)).sum()])?;
        Ok(Self { count, mean, variance: squares / (count - 1.0) })
    }
}
