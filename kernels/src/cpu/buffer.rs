//! Views of row-major floats, and outputs that threads fill together.

use std::mem::MaybeUninit;
use std::ops::Range;

use rayon::prelude::*;

use super::transpose::transpose;

/// Below this many floats, waking another thread costs more than it saves.
const TASK_FLOATS: usize = 16 * 1024;

/// A strided matrix. Every element lies within `data`, and one of the strides is 1.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    data: &'a [f32],
    rows: usize,
    cols: usize,
    row_stride: usize,
    col_stride: usize,
}

impl<'a> View<'a> {
    pub(super) fn new(data: &'a [f32], cols: usize) -> Self {
        Self { data, rows: data.len() / cols, cols, row_stride: cols, col_stride: 1 }
    }

    pub(super) fn shape(self) -> [usize; 2] {
        [self.rows, self.cols]
    }

    pub(super) fn strides(self) -> [usize; 2] {
        [self.row_stride, self.col_stride]
    }

    pub(super) fn as_ptr(self) -> *const f32 {
        self.data.as_ptr()
    }

    pub(super) fn transposed(self) -> Self {
        Self {
            data: self.data,
            rows: self.cols,
            cols: self.rows,
            row_stride: self.col_stride,
            col_stride: self.row_stride,
        }
    }

    #[inline]
    pub(super) fn rows(self, range: Range<usize>) -> Self {
        assert!(range.start < range.end && range.end <= self.rows);
        Self { data: &self.data[range.start * self.row_stride..], rows: range.len(), ..self }
    }

    #[inline]
    pub(super) fn cols(self, range: Range<usize>) -> Self {
        self.transposed().rows(range).transposed()
    }

    #[inline]
    pub(super) fn row(self, row: usize) -> &'a [f32] {
        assert!(self.col_stride == 1 || self.cols == 1);
        &self.data[row * self.row_stride..][..self.cols]
    }

    /// The transpose of a row-major matrix, with its rows `stride` apart.
    pub(super) fn turned(self, stride: usize) -> Vec<f32> {
        /// A cache line of each row of the copy.
        const BLOCK_ROWS: usize = 16;
        assert_eq!(self.col_stride, 1);
        let mut copy = vec![0.0; self.cols * stride];
        for first in (0..self.rows).step_by(BLOCK_ROWS) {
            let block = self.rows(first..self.rows.min(first + BLOCK_ROWS));
            transpose((&mut copy[first..], stride), (block.data, self.row_stride), block.shape());
        }
        copy
    }
}

/// Builds `N` matrices of one shape, calling `fill(row, outputs)` for each row, in parallel.
pub(super) fn fill_rows<const N: usize>(
    [rows, cols]: [usize; 2],
    fill: impl Fn(usize, [&mut [f32]; N]) + Sync,
) -> [Vec<f32>; N] {
    let mut outputs = [(); N].map(|()| Output::new([rows, cols]));
    let cursors = outputs.each_mut().map(Output::cursor);
    let task_rows = TASK_FLOATS.div_ceil(cols);
    (0..rows).into_par_iter().with_min_len(task_rows).with_max_len(4 * task_rows).for_each(|row| {
        // SAFETY: the row is in bounds, and only this call touches it.
        fill(row, cursors.map(|cursor| unsafe { cursor.at(row, 0).zeroed(cols) }));
    });
    // SAFETY: every row was zeroed.
    outputs.map(|output| unsafe { output.finish() })
}

/// An uninitialised matrix. Zeroing it first would cross memory twice, on one thread.
pub(super) struct Output {
    values: Box<[MaybeUninit<f32>]>,
    cols: usize,
}

impl Output {
    pub(super) fn new([rows, cols]: [usize; 2]) -> Self {
        Self { values: Box::new_uninit_slice(rows * cols), cols }
    }

    pub(super) fn cursor(&mut self) -> Cursor {
        Cursor { ptr: self.values.as_mut_ptr().cast(), stride: self.cols }
    }

    /// # Safety
    /// Every element must have been written.
    pub(super) unsafe fn finish(self) -> Vec<f32> {
        // SAFETY: the caller's promise.
        unsafe { self.values.assume_init() }.into_vec()
    }
}

/// A place in a matrix that threads write to, each in a block of its own.
#[derive(Clone, Copy)]
pub(super) struct Cursor {
    pub(super) ptr: *mut f32,
    pub(super) stride: usize,
}

// SAFETY: every access through a cursor is unsafe, and requires that blocks do not overlap.
unsafe impl Send for Cursor {}
// SAFETY: as above.
unsafe impl Sync for Cursor {}

impl Cursor {
    #[inline(always)]
    pub(super) fn at(self, row: usize, col: usize) -> Self {
        Self { ptr: self.ptr.wrapping_add(row * self.stride + col), ..self }
    }

    /// # Safety
    /// The next `values.len()` floats must be in bounds and not in use elsewhere.
    pub(super) unsafe fn write(self, values: &[f32]) {
        // SAFETY: the caller's promise.
        unsafe { self.ptr.copy_from_nonoverlapping(values.as_ptr(), values.len()) }
    }

    /// # Safety
    /// The next `len` floats must be in bounds, and not in use elsewhere during `'a`.
    pub(super) unsafe fn zeroed<'a>(self, len: usize) -> &'a mut [f32] {
        // SAFETY: the caller's promise; zero bits are a valid float.
        unsafe {
            self.ptr.write_bytes(0, len);
            std::slice::from_raw_parts_mut(self.ptr, len)
        }
    }
}

/// `0..len` cut into `parts` ranges whose lengths differ by at most one; this is number `index`.
#[inline(always)]
pub(super) fn share(len: usize, parts: usize, index: usize) -> Range<usize> {
    len * index / parts..len * (index + 1) / parts
}
