//! Picking rows out of a matrix, and the gradient of that.

use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::batch::Batch;
use super::buffer::{Dense, UNITS, cube, spread};
use super::values::wide;

#[cube(launch)]
fn gather_kernel<E: Float, N: Size>(
    table: &Array<Vector<E, N>>,
    words: &Array<u32>,
    out: &mut Array<Vector<E, N>>,
    ids: usize,
    len: usize,
    cols: usize,
    scale: f32,
    #[define(E)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < len {
        let row = words[ids + ABSOLUTE_POS / cols] as usize;
        let value = wide(table[row * cols + ABSOLUTE_POS % cols]);
        out[ABSOLUTE_POS] = Vector::cast_from(value * Vector::new(scale));
    }
}

/// The rows of `table` that are named by `count` of the `words`, from `ids` on, times `scale`.
pub(super) fn gather<R: CubeRuntime>(
    table: &Dense<R>,
    words: &Dense<R>,
    ids: usize,
    count: usize,
    scale: f32,
) -> Dense<R> {
    let out = table.beside([count, table.cols], table.dtype());
    let width = table.width(table.cols);
    let len = out.len() / width;
    gather_kernel::launch(
        table.client(),
        spread(len),
        cube(UNITS),
        width,
        table.arg(),
        words.arg(),
        out.arg(),
        ids,
        len,
        table.cols / width,
        scale,
        table.storage(),
    );
    out
}

pub(super) fn outputs<R: CubeRuntime>(x: Dense<R>, batch: &Batch<R>) -> Dense<R> {
    let Some(outputs) = batch.outputs else { return x };
    gather(&x, &batch.words, outputs.rows, outputs.count, 1.0)
}

/// Each row gets the sum of its outputs' gradients.
#[cube(launch)]
fn return_kernel<E: Float, N: Size>(
    grad: &Array<Vector<E, N>>,
    words: &Array<u32>,
    out: &mut Array<Vector<E, N>>,
    bounds: usize,
    len: usize,
    cols: usize,
    #[define(E)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < len {
        let row = ABSOLUTE_POS / cols;
        let mut sum = Vector::<f32, N>::new(0f32);
        for at in words[bounds + row] as usize..words[bounds + row + 1] as usize {
            sum += wide(grad[words[at] as usize * cols + ABSOLUTE_POS % cols]);
        }
        out[ABSOLUTE_POS] = Vector::cast_from(sum);
    }
}

pub(super) fn outputs_backward<R: CubeRuntime>(grad: Dense<R>, batch: &Batch<R>) -> Dense<R> {
    let Some(outputs) = batch.outputs else { return grad };
    let out = grad.beside([batch.rows, grad.cols], grad.dtype());
    let width = grad.width(grad.cols);
    let len = out.len() / width;
    return_kernel::launch(
        grad.client(),
        spread(len),
        cube(UNITS),
        width,
        grad.arg(),
        batch.words.arg(),
        out.arg(),
        outputs.bounds,
        len,
        grad.cols / width,
        grad.storage(),
    );
    out
}
