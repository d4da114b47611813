//! Scaling a matrix, joining two, and picking columns out of one.

use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::batch::Words;
use super::buffer::{Dense, UNITS, cube, spread};
use super::directive::await_inputs;
use super::values::{Terms, summed, summed_element};

#[cube(launch)]
fn scale_kernel<T: Float, E: Float, N: Size>(
    x: &Array<Vector<T, N>>,
    out: &mut Array<Vector<E, N>>,
    len: usize,
    factor: f32,
    #[comptime] terms: usize,
    #[define(T, E)] _dtypes: [StorageType; 2],
) {
    await_inputs();
    if ABSOLUTE_POS < len {
        let value = summed(x, ABSOLUTE_POS, len, terms);
        out[ABSOLUTE_POS] = Vector::cast_from(value * Vector::new(factor));
    }
}

pub(super) fn scaled<R: CubeRuntime>(x: &Terms<R>, factor: f32) -> Dense<R> {
    let out = x.output(x.values.cols);
    let width = x.values.width(out.cols);
    let len = out.len() / width;
    scale_kernel::launch(
        out.client(),
        spread(len),
        cube(UNITS),
        width,
        x.values.arg(),
        out.arg(),
        len,
        factor,
        x.count,
        [x.values.storage(), out.storage()],
    );
    out
}

/// One of two matrices that are joined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Side {
    /// In vectors.
    cols: usize,
    terms: usize,
}

#[cube(launch)]
fn join_kernel<L: Float, T: Float, E: Float, N: Size>(
    left: &Array<Vector<L, N>>,
    right: &Array<Vector<T, N>>,
    out: &mut Array<Vector<E, N>>,
    rows: usize,
    #[comptime] first: Side,
    #[comptime] second: Side,
    #[define(L, T, E)] _dtypes: [StorageType; 3],
) {
    await_inputs();
    let row = ABSOLUTE_POS / comptime!(first.cols + second.cols);
    let column = ABSOLUTE_POS % comptime!(first.cols + second.cols);
    if row < rows {
        if column < first.cols {
            let value = summed(left, row * first.cols + column, rows * first.cols, first.terms);
            out[ABSOLUTE_POS] = Vector::cast_from(value);
        } else {
            let at = row * second.cols + column - first.cols;
            let value = summed(right, at, rows * second.cols, second.terms);
            out[ABSOLUTE_POS] = Vector::cast_from(value);
        }
    }
}

pub(super) fn side_by_side<R: CubeRuntime>(left: &Terms<R>, right: &Terms<R>) -> Dense<R> {
    let out = left.output(left.values.cols + right.values.cols);
    let width = left.values.width(left.values.cols).min(right.values.width(right.values.cols));
    let side = |x: &Terms<R>| Side { cols: x.values.cols / width, terms: x.count };
    join_kernel::launch(
        out.client(),
        spread(out.len() / width),
        cube(UNITS),
        width,
        left.values.arg(),
        right.values.arg(),
        out.arg(),
        out.rows,
        side(left),
        side(right),
        [left.values.storage(), right.values.storage(), out.storage()],
    );
    out
}

/// For each column of a result, the columns of the input that it is the sum of.
#[derive(Clone)]
pub(super) struct Sums<R: CubeRuntime> {
    /// Where each list starts, then where the last ends, and then the lists.
    words: Dense<R>,
    cols: usize,
}

#[cube(launch)]
fn sum_columns_kernel<T: Float, E: Float>(
    x: &Array<T>,
    lists: &Array<u32>,
    out: &mut Array<E>,
    rows: usize,
    #[comptime] inputs: usize,
    #[comptime] outputs: usize,
    #[comptime] terms: usize,
    #[define(T, E)] _dtypes: [StorageType; 2],
) {
    let row = ABSOLUTE_POS / outputs;
    let start = lists[ABSOLUTE_POS % outputs] as usize;
    let end = lists[ABSOLUTE_POS % outputs + 1] as usize;
    await_inputs();
    if row < rows {
        let mut sum = 0f32;
        for at in start..end {
            sum += summed_element(x, row * inputs + lists[at] as usize, rows * inputs, terms);
        }
        out[ABSOLUTE_POS] = E::cast_from(sum);
    }
}

impl<R: CubeRuntime> Sums<R> {
    fn new(lists: &[Vec<usize>], device: &R::Device) -> Self {
        let mut words = Words::default();
        words.append_lists(lists);
        Self { words: Dense::words(device, &words.0), cols: lists.len() }
    }

    pub(super) fn of(&self, x: &Terms<R>) -> Dense<R> {
        let out = x.output(self.cols);
        sum_columns_kernel::launch(
            out.client(),
            spread(out.len()),
            cube(UNITS),
            x.values.arg(),
            self.words.arg(),
            out.arg(),
            out.rows,
            x.values.cols,
            out.cols,
            x.count,
            [x.values.storage(), out.storage()],
        );
        out
    }
}

#[derive(Clone)]
pub struct Columns<R: CubeRuntime> {
    pub(super) forward: Sums<R>,
    pub(super) backward: Sums<R>,
}

impl<R: CubeRuntime> Columns<R> {
    /// See [`crate::Kernels::columns`].
    pub(super) fn new(sources: &[usize], of: usize, device: &R::Device) -> Self {
        let mut readers = vec![Vec::new(); of];
        for (column, &source) in sources.iter().enumerate() {
            readers[source].push(column);
        }
        let alone = Vec::from_iter(sources.iter().map(|&source| vec![source]));
        Self { forward: Sums::new(&alone, device), backward: Sums::new(&readers, device) }
    }
}
