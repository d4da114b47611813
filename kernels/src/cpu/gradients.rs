//! The gradients of a model's own weights.

use rayon::prelude::*;

use super::buffer::{Cursor, Output, View, share};
use super::dense::{Dense, matrix};
use super::panels::{Packed, Panels};
use super::{Cpu, gemm, rowwise};
use crate::Matrix;

/// Rows of the result whose factors stay in the second-level cache while panels pass over them.
const BLOCK_ROWS: usize = 96;
const TASKS_PER_THREAD: usize = 4;
/// The rows that one task adds up.
const TASK_ROWS: usize = 64;

/// `gradᵀ · x`, on all threads.
///
/// # Safety
/// As [`gemm::multiply_at`].
unsafe fn product_at(out: Cursor, grad: View, x: View, accumulate: bool) {
    let [rows, outputs] = grad.shape();
    let panels = Panels::upright(x);
    let count = x.shape()[1].div_ceil(gemm::panel_width());
    let row_parts = outputs.div_ceil(BLOCK_ROWS);
    let wanted = (TASKS_PER_THREAD * rayon::current_num_threads()).div_ceil(row_parts);
    let col_parts = wanted.min(count.div_ceil(4));
    (0..row_parts * col_parts).into_par_iter().with_max_len(1).for_each(|task| {
        let first = task / col_parts * BLOCK_ROWS;
        let turned = grad.cols(first..outputs.min(first + BLOCK_ROWS)).turned(rows);
        let own = share(count, col_parts, task % col_parts);
        // SAFETY: the tasks' blocks are disjoint; the rest is the caller's promise.
        unsafe { panels.multiply_at(out.at(first, 0), View::new(&turned, rows), own, accumulate) }
    });
}

/// `sum += gradᵀ · x`
pub(super) fn add_product(sum: &mut [f32], grad: View, x: View) {
    let stride = x.shape()[1];
    assert_eq!(sum.len(), grad.shape()[1] * stride);
    // SAFETY: the product has just the size of `sum`, which is initialised and ours alone.
    unsafe { product_at(Cursor { ptr: sum.as_mut_ptr(), stride }, grad, x, true) }
}

pub(super) fn of_weight(grad: View, x: View, sum: Option<Matrix<Cpu>>) -> Matrix<Cpu> {
    if let Some(sum) = sum {
        let mut sum = Dense::new(sum);
        add_product(sum.values_mut(), grad, x);
        return sum.into_tensor();
    }
    let inputs = x.shape()[1];
    let mut output = Output::new([grad.shape()[1], inputs]);
    // SAFETY: the product has just the size of the output, and writes all of it.
    unsafe {
        product_at(output.cursor(), grad, x, false);
        matrix(output.finish(), inputs)
    }
}

/// `rows` has one for each of `tokens`.
pub(super) fn add_rows(sum: &mut [f32], tokens: &[u32], scale: f32, rows: View) {
    let cols = rows.shape()[1];
    for (row, &token) in tokens.iter().enumerate() {
        rowwise::add_multiple(&mut sum[token as usize * cols..][..cols], scale, rows.row(row));
    }
}

/// One row of `cols` sums, to which `add` has added each of `rows` terms.
pub(super) fn summed(
    rows: usize,
    cols: usize,
    add: impl Fn(usize, &mut [f32]) + Sync,
) -> Matrix<Cpu> {
    let of_task = |task: usize| {
        let mut sums = vec![0.0; cols];
        for row in task * TASK_ROWS..rows.min((task + 1) * TASK_ROWS) {
            add(row, &mut sums);
        }
        sums
    };
    let parts: Vec<_> = (0..rows.div_ceil(TASK_ROWS)).into_par_iter().map(of_task).collect();
    let mut sums = vec![0.0; cols];
    for part in &parts {
        rowwise::add_multiple(&mut sums, 1.0, part);
    }
    matrix(sums, cols)
}
