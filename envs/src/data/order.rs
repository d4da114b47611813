//! Which item a ticket's number means. It needs no saved state, so it survives any restart.

use std::sync::{Mutex, PoisonError};

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use rollcage_proto::derive_seed;

/// `0..len` in an order drawn from `seed`.
pub(crate) fn permutation(len: usize, seed: u64) -> Vec<usize> {
    shuffled((0..len).collect(), seed)
}

pub(super) fn shuffled<T>(mut order: Vec<T>, seed: u64) -> Vec<T> {
    order.shuffle(&mut ChaCha8Rng::seed_from_u64(seed));
    order
}

/// Each epoch visits every item once, in an order of its own.
pub(crate) struct Order {
    len: usize,
    /// `None` keeps the data's own order.
    seed: Option<u64>,
    /// Every epoch has the order of the first.
    repeats: bool,
    latest: Mutex<Option<(u64, Vec<u32>)>>,
}

impl Order {
    pub(crate) fn new(len: usize, seed: u64) -> Self {
        Self { len, seed: Some(seed), repeats: false, latest: Mutex::default() }
    }

    pub(super) fn as_given(len: usize) -> Self {
        Self { len, seed: None, repeats: false, latest: Mutex::default() }
    }

    pub(super) fn repeating(self, repeats: bool) -> Self {
        Self { repeats, ..self }
    }

    /// The epoch, and the item's index. `None` when there are no items.
    pub(crate) fn at(&self, number: u64) -> Option<(u64, usize)> {
        let epoch = number.checked_div(self.len as u64)?;
        let place = (number % self.len as u64) as usize;
        let Some(seed) = self.seed else { return Some((epoch, place)) };
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        let draw = if self.repeats { 0 } else { epoch };
        latest.take_if(|(known, _)| *known != draw);
        let (_, order) = latest.get_or_insert_with(|| {
            (draw, shuffled((0..self.len as u32).collect(), derive_seed("items", &[seed, draw])))
        });
        Some((epoch, order[place] as usize))
    }
}
