//! The gradients of weights that are no product: of norms, of biases, and of a table's rows.

use std::collections::BTreeMap;

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::batch::Words;
use super::buffer::{Dense, UNITS, cube, grid, spread};
use super::reduce::cube_sum;

/// The rows that one unit adds up. More take several rounds.
const UNIT_ROWS: usize = 64;

/// A cube for each row: what a norm multiplies it by, besides its weights.
#[cube(launch)]
fn scales_kernel<E: Float>(
    x: &Array<E>,
    scales: &mut Array<f32>,
    rows: usize,
    cols: usize,
    epsilon: f32,
    #[define(E)] _dtype: StorageType,
) {
    let row = CUBE_POS.min(rows - 1);
    let mut squares = 0f32;
    for col in range_stepped(UNIT_POS as usize, cols, CUBE_DIM as usize) {
        let value = f32::cast_from(x[row * cols + col]);
        squares += value * value;
    }
    let mean = cube_sum(squares) / f32::cast_from(cols);
    if UNIT_POS == 0 && CUBE_POS < rows {
        scales[row] = 1f32 / (mean + epsilon).sqrt();
    }
}

/// Adds up each column of `terms`, [`UNIT_ROWS`] rows at a time. For a norm, each term is first
/// multiplied by its own `x` and by its row's scale.
#[cube(launch)]
fn columns_kernel<E: Float>(
    terms: &Array<E>,
    x: &Array<E>,
    scales: &Array<f32>,
    out: &mut Array<f32>,
    len: usize,
    rows: usize,
    cols: usize,
    #[comptime] is_of_norm: bool,
    #[define(E)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < len {
        let first = ABSOLUTE_POS / cols * UNIT_ROWS;
        let mut sum = 0f32;
        for row in first..rows.min(first + UNIT_ROWS) {
            let at = row * cols + ABSOLUTE_POS % cols;
            let mut term = f32::cast_from(terms[at]);
            if is_of_norm {
                term *= f32::cast_from(x[at]) * scales[row];
            }
            sum += term;
        }
        out[ABSOLUTE_POS] = sum;
    }
}

/// One row of f32. A norm comes with its input and its scales.
fn column_sums<R: CubeRuntime>(terms: &Dense<R>, norm: Option<[&Dense<R>; 2]>) -> Dense<R> {
    let out = terms.beside([terms.rows.div_ceil(UNIT_ROWS), terms.cols], DType::F32);
    // What is missing is never read.
    let [x, scales] = norm.unwrap_or([terms; 2]);
    columns_kernel::launch(
        out.client(),
        spread(out.len()),
        cube(UNITS),
        terms.arg(),
        x.arg(),
        scales.arg(),
        out.arg(),
        out.len(),
        terms.rows,
        terms.cols,
        norm.is_some(),
        terms.storage(),
    );
    if out.rows == 1 { out } else { column_sums(&out, None) }
}

pub(super) fn of_bias<R: CubeRuntime>(grad: &Dense<R>) -> Dense<R> {
    column_sums(grad, None)
}

/// Each row is one run of the norm's.
pub(super) fn of_norm<R: CubeRuntime>(grad: &Dense<R>, x: &Dense<R>, epsilon: f32) -> Dense<R> {
    let scales = x.beside([x.rows, 1], DType::F32);
    scales_kernel::launch(
        x.client(),
        grid(x.rows),
        cube(x.cols.next_power_of_two().clamp(64, UNITS)),
        x.arg(),
        scales.arg(),
        x.rows,
        x.cols,
        epsilon,
        x.storage(),
    );
    column_sums(grad, Some([x, &scales]))
}

/// A unit for each column of each token that occurs. The words start with those tokens.
#[cube(launch)]
fn add_rows_kernel<E: Float>(
    rows: &Array<E>,
    words: &Array<u32>,
    sum: &mut Array<f32>,
    bounds: usize,
    len: usize,
    cols: usize,
    scale: f32,
    #[define(E)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < len {
        let index = ABSOLUTE_POS / cols;
        let col = ABSOLUTE_POS % cols;
        let mut total = 0f32;
        for at in words[bounds + index] as usize..words[bounds + index + 1] as usize {
            total += f32::cast_from(rows[words[at] as usize * cols + col]);
        }
        let place = words[index] as usize * cols + col;
        sum[place] += scale * total;
    }
}

/// Adds the first `rows`, times `scale`, to the rows of `sum` that `tokens` name.
pub(super) fn add_rows<R: CubeRuntime>(
    sum: &Dense<R>,
    tokens: &[u32],
    scale: f32,
    rows: &Dense<R>,
) {
    let mut places = BTreeMap::<usize, Vec<usize>>::new();
    for (row, &token) in tokens.iter().enumerate() {
        places.entry(token as usize).or_default().push(row);
    }
    let len = places.len() * rows.cols;
    let mut words = Words::default();
    words.append(places.keys().copied());
    let bounds = words.append_lists(&Vec::from_iter(places.into_values()));
    add_rows_kernel::launch(
        sum.client(),
        spread(len),
        cube(UNITS),
        rows.arg(),
        Dense::<R>::words(sum.device(), &words.0).arg(),
        sum.arg(),
        bounds,
        len,
        rows.cols,
        scale,
        rows.storage(),
    );
}
