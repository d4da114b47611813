//! The gradient of the experts' own matrices: an ordinary product for each that has pairs.

use cubecl::prelude::*;

use super::Choices;
use crate::gpu::GpuRuntime;
use crate::gpu::buffer::{Dense, UNITS, cube, spread};
use crate::gpu::product::add_product;

/// An expert's pairs are filled up with zeros to a multiple of this, so that few products are planned.
const GRAIN: usize = 64;

/// The rows of `x` for `count` of the sorted pairs from `first` on, and then zeros.
#[cube(launch)]
fn own_rows_kernel<E: Float, N: Size>(
    x: &Array<Vector<E, N>>,
    sorted: &Array<u32>,
    out: &mut Array<Vector<E, N>>,
    first: usize,
    count: usize,
    pairs_per_row: usize,
    len: usize,
    cols: usize,
    #[define(E)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < len {
        let index = ABSOLUTE_POS / cols;
        if index < count {
            let row = sorted[first + index] as usize / pairs_per_row;
            out[ABSOLUTE_POS] = x[row * cols + ABSOLUTE_POS % cols];
        } else {
            out[ABSOLUTE_POS] = Vector::new(E::new(0.0));
        }
    }
}

/// See [`crate::Kernels::expert_gradient`]. It waits for the device, to learn each expert's count.
pub(in crate::gpu) fn add<R: GpuRuntime>(
    sum: &Dense<R>,
    grad: &Dense<R>,
    x: &Dense<R>,
    choices: &Choices<R>,
) {
    let pairs = choices.experts.len();
    let sorted = choices.sorted.read_words();
    let bounds = &sorted[pairs..].as_chunks::<2>().0[..choices.routing.experts];
    let most = bounds.iter().map(|[first, end]| (end - first) as usize).max().unwrap_or(0);
    // Of one size for most layers, so that they all use the same buffers.
    let room = most.next_power_of_two().max(GRAIN);
    let buffers = [grad, x].map(|all| (all, all.beside([room, all.cols], all.dtype())));
    for (expert, &[first, end]) in bounds.iter().enumerate().filter(|(_, [first, end])| first < end)
    {
        let count = (end - first) as usize;
        let [own_grad, own_x] = buffers.each_ref().map(|(all, buffer)| {
            let own = buffer.some_rows(0..count.next_multiple_of(GRAIN));
            let width = all.width(all.cols);
            let len = own.len() / width;
            own_rows_kernel::launch(
                own.client(),
                spread(len),
                cube(UNITS),
                width,
                all.arg(),
                choices.sorted.arg(),
                own.arg(),
                first as usize,
                count,
                pairs / all.rows,
                len,
                all.cols / width,
                all.storage(),
            );
            own
        });
        let own_sum = sum.some_rows(expert * grad.cols..(expert + 1) * grad.cols);
        add_product(&own_sum, own_grad.transposed(), own_x.plain());
    }
}
