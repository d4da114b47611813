//! The sum of each token's pairs, each times its share.

use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use crate::gpu::buffer::{Dense, UNITS, cube, grid, spread};
use crate::gpu::directive::await_inputs;
use crate::gpu::reduce::cube_sum;
use crate::gpu::tile::WARP;
use crate::gpu::values::{total, wide};

#[cube(launch)]
fn mix_kernel<E: Float, N: Size>(
    pairs: &Array<Vector<E, N>>,
    shares: &Array<f32>,
    out: &mut Array<Vector<E, N>>,
    len: usize,
    #[comptime] cols: usize,
    #[comptime] chosen: usize,
    #[define(E)] _dtype: StorageType,
) {
    await_inputs();
    if ABSOLUTE_POS < len {
        let mut sum = Vector::<f32, N>::new(0f32);
        #[unroll]
        for own in 0..chosen {
            let pair = ABSOLUTE_POS / cols * chosen + own;
            sum += wide(pairs[pair * cols + ABSOLUTE_POS % cols]) * Vector::new(shares[pair]);
        }
        out[ABSOLUTE_POS] = Vector::cast_from(sum);
    }
}

pub(in crate::gpu) fn forward<R: CubeRuntime>(pairs: &Dense<R>, shares: &Dense<R>) -> Dense<R> {
    let out = pairs.beside([shares.rows, pairs.cols], pairs.dtype());
    let width = out.width(out.cols);
    let len = out.len() / width;
    mix_kernel::launch(
        out.client(),
        spread(len),
        cube(UNITS),
        width,
        pairs.arg(),
        shares.arg(),
        out.arg(),
        len,
        out.cols / width,
        shares.cols,
        out.storage(),
    );
    out
}

/// A cube for each pair.
#[cube(launch)]
fn mix_backward_kernel<E: Float, N: Size>(
    grad: &Array<Vector<E, N>>,
    pairs: &Array<Vector<E, N>>,
    shares: &Array<f32>,
    by_pairs: &mut Array<Vector<E, N>>,
    by_shares: &mut Array<f32>,
    count: usize,
    #[comptime] cols: usize,
    #[comptime] chosen: usize,
    #[define(E)] _dtype: StorageType,
) {
    if CUBE_POS >= count {
        terminate!();
    }
    let mut overlap = 0f32;
    for column in range_stepped(UNIT_POS as usize, cols, CUBE_DIM as usize) {
        let slope = wide(grad[CUBE_POS / chosen * cols + column]);
        let at = CUBE_POS * cols + column;
        overlap += total(slope * wide(pairs[at]));
        by_pairs[at] = Vector::cast_from(slope * Vector::new(shares[CUBE_POS]));
    }
    let sum = cube_sum(overlap);
    if UNIT_POS == 0 {
        by_shares[CUBE_POS] = sum;
    }
}

pub(in crate::gpu) fn backward<R: CubeRuntime>(
    grad: &Dense<R>,
    pairs: &Dense<R>,
    shares: &Dense<R>,
) -> [Dense<R>; 2] {
    let by_pairs = pairs.twin();
    let by_shares = shares.twin();
    let width = pairs.width(pairs.cols);
    let cols = pairs.cols / width;
    mix_backward_kernel::launch(
        grad.client(),
        grid(pairs.rows),
        cube(cols.next_multiple_of(WARP).min(UNITS)),
        width,
        grad.arg(),
        pairs.arg(),
        shares.arg(),
        by_pairs.arg(),
        by_shares.arg(),
        pairs.rows,
        cols,
        shares.cols,
        grad.storage(),
    );
    [by_pairs, by_shares]
}
