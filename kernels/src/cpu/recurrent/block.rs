//! A small matrix that one thread works on.

use crate::cpu::buffer::View;
use crate::cpu::{gemm, rowwise};

#[derive(Clone)]
pub(super) struct Block {
    pub(super) values: Vec<f32>,
    pub(super) cols: usize,
}

impl Block {
    pub(super) fn zeros(rows: usize, cols: usize) -> Self {
        Self { values: vec![0.0; rows * cols], cols }
    }

    /// With no rows yet.
    pub(super) fn empty(cols: usize) -> Self {
        Self::zeros(0, cols)
    }

    pub(super) fn product(left: View, right: View) -> Self {
        let mut product = Self::zeros(left.shape()[0], right.shape()[1]);
        gemm::multiply_into(&mut product.values, product.cols, left, right, false);
        product
    }

    pub(super) fn transpose_of(matrix: View) -> Self {
        let rows = matrix.shape()[0];
        Self { values: matrix.turned(rows), cols: rows }
    }

    /// `matrix`, with each row times its factor.
    pub(super) fn scaled(matrix: View, factor: impl Fn(usize) -> f32) -> Self {
        let [rows, cols] = matrix.shape();
        let mut scaled = Self::zeros(rows, cols);
        for row in 0..rows {
            rowwise::add_multiple(scaled.row_mut(row), factor(row), matrix.row(row));
        }
        scaled
    }

    pub(super) fn rows(&self) -> usize {
        self.values.len() / self.cols
    }

    pub(super) fn view(&self) -> View<'_> {
        View::new(&self.values, self.cols)
    }

    pub(super) fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.cols..][..self.cols]
    }

    pub(super) fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.cols..][..self.cols]
    }

    pub(super) fn add_product(&mut self, left: View, right: View) {
        gemm::multiply_into(&mut self.values, self.cols, left, right, true);
    }

    /// Adds `other` to the columns from `first` on.
    pub(super) fn add_at(&mut self, first: usize, other: &Self) {
        for row in 0..self.rows() {
            rowwise::add_multiple(&mut self.row_mut(row)[first..], 1.0, other.row(row));
        }
    }

    /// Overwrites the rows from `first` on.
    pub(super) fn set_rows(&mut self, first: usize, other: &Self) {
        self.values[first * self.cols..][..other.values.len()].copy_from_slice(&other.values);
    }

    /// Each element times a factor, by its row and its column.
    pub(super) fn weighted(mut self, factor: impl Fn(usize, usize) -> f32) -> Self {
        for (row, values) in self.values.chunks_exact_mut(self.cols).enumerate() {
            for (col, value) in values.iter_mut().enumerate() {
                *value *= factor(row, col);
            }
        }
        self
    }
}
