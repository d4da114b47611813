//! Products that are large enough for a device to choose a kernel for them.

use std::slice::from_ref;

use super::bench::{Bench, constant, worst};
use super::linear::{adapted, layout};
use crate::{Derivatives, Kernels, Target, ops, reference};

/// No side fills whole tiles or equals another, and the rows are odd, as a batch's may be.
const ROWS: usize = 277;
const INPUTS: usize = 264;
const OUTPUTS: usize = 328;
const RANK: usize = 280;

/// The worst error in a linear layer and the head. Between them, their two passes multiply in
/// every layout and into every type that a model does.
pub(super) fn large<K: Kernels>(bench: &mut Bench<K>) -> f32 {
    // Scaled by a power of two, which keeps the values exact, so that logits are of order 1.
    let weight = bench.matrix([OUTPUTS, INPUTS]) / 4.0;
    let frozen = bench.freeze(&weight, None);
    // At this scale the update is about as large as the rest, so neither hides the other's errors.
    let layout = layout(&[(INPUTS, OUTPUTS, from_ref(&(0..OUTPUTS)))], RANK, 1.0 / 32.0);
    let linear = adapted(bench, ROWS, &weight, None, &layout);
    let target =
        |row| Target { token: (row * 7 % OUTPUTS) as u32, temperature: 1.0, allowed: None };
    let targets = Vec::from_iter((0..ROWS).map(target));
    let head = bench.compare(
        [[ROWS, INPUTS]],
        |[hidden]| ops::score(hidden, &frozen, &targets, Derivatives::LogprobAndEntropy),
        |[hidden]| reference::score(hidden, constant(&weight), None, &targets),
    );
    worst([linear, head])
}
