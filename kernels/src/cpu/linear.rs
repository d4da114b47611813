//! A frozen linear layer with its low-rank updates.

use std::fmt;
use std::ops::Range;
use std::sync::OnceLock;

use burn::tensor::TensorData;
use rayon::prelude::*;

use super::buffer::{Output, View, share};
use super::codes::Codes;
use super::panels::{Format, Packed, Panels, Transposed};
use super::{bf16, gemm, is_bf16};
use crate::Freezing;

/// Rows of the input that stay in the second-level cache while panels pass over them.
const BLOCK_ROWS: usize = 96;
const TASKS_PER_THREAD: usize = 12;

/// A weight matrix packed for the CPU.
pub struct Weight {
    /// `Wᵀ`
    forward: Box<dyn Packed>,
    /// `W`, for the head alone. It is packed when first needed, so a process that only samples
    /// never pays.
    backward: OnceLock<Panels>,
    bias: Option<Vec<f32>>,
    /// See [`Freezing::cap`].
    pub(super) cap: Option<f32>,
}

impl fmt::Debug for Weight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Weight({} x {})", self.outputs(), self.inputs())
    }
}

/// Adds `scale * x · a · b`, from some columns of the input to some of the output. All the updates
/// of one product have the same rank.
#[derive(Clone)]
pub(super) struct LowRank<'a> {
    pub(super) inputs: Range<usize>,
    pub(super) outputs: Range<usize>,
    pub(super) a: View<'a>,
    pub(super) b: View<'a>,
    pub(super) scale: f32,
}

/// The narrowest format that suits these values.
fn format_of(values: &[f32]) -> Format {
    let low_bits = |run: &[f32]| run.iter().fold(0, |bits, value| bits | value.to_bits()) & 0xffff;
    let is_exact = || values.chunks(4096).all(|run| low_bits(run) == 0);
    if is_bf16() && bf16::has_dot_products() {
        Format::Pairs
    } else if is_bf16() || is_exact() {
        Format::Halves
    } else {
        Format::Floats
    }
}

impl Weight {
    /// See [`crate::Kernels::freeze`].
    pub(super) fn read<Error>(
        mut next: impl FnMut(usize) -> Result<TensorData, Error>,
        freezing: Freezing,
    ) -> Result<Self, Error> {
        const BLOCK_VALUES: usize = 1 << 16;
        let len = freezing.shape[0] * freezing.shape[1];
        let mut values = Vec::with_capacity(len);
        while values.len() < len {
            let block = next(BLOCK_VALUES.min(len - values.len()))?.convert::<f32>();
            values.extend_from_slice(block.as_slice().expect("it was just converted"));
        }
        Ok(Self::new(&values, freezing))
    }

    pub(super) fn new(values: &[f32], freezing: Freezing) -> Self {
        let Freezing { shape: [outputs, inputs], bias, is_nf4, cap } = freezing;
        assert_eq!(values.len(), outputs * inputs);
        let forward: Box<dyn Packed> = if is_nf4 {
            Box::new(Codes::new(values, [inputs, outputs]))
        } else {
            let format = format_of(values);
            let source = Transposed { values: View::new(values, inputs), format };
            Box::new(Panels::new([inputs, outputs], format, &source))
        };
        Self { forward, backward: OnceLock::new(), bias, cap }
    }

    pub(super) fn inputs(&self) -> usize {
        self.forward.shape()[0]
    }

    pub(super) fn outputs(&self) -> usize {
        self.forward.shape()[1]
    }

    pub(super) fn copy_row(&self, row: u32, out: &mut [f32]) {
        assert!((row as usize) < self.outputs(), "token {row} is outside the vocabulary");
        self.forward.copy_column(row as usize, out);
    }

    /// The output, and each update's `scale * x · a` side by side.
    pub(super) fn apply(&self, x: View, updates: &[LowRank]) -> (Vec<f32>, Vec<f32>) {
        multiply(&*self.forward, x, self.bias.as_deref(), updates)
    }

    /// `grad · W`, for a caller that comes back often with few rows.
    pub(super) fn pull_back(&self, grad: View) -> Vec<f32> {
        // Packing runs pool tasks, which must not happen while the cell is locked: this thread
        // could pick up other work that needs the same cell.
        let panels = self.backward.get().unwrap_or_else(|| {
            let packed = self.forward.transposed();
            self.backward.get_or_init(|| packed)
        });
        multiply(panels, grad, None, &[]).0
    }

    /// The input's gradient, and each update's `scale * grad · bᵀ` side by side.
    pub(super) fn apply_transposed(&self, grad: View, updates: &[LowRank]) -> (Vec<f32>, Vec<f32>) {
        // This costs as much as a few more rows, where keeping it would double the model's memory.
        let panels = &self.forward.transposed();
        let turned =
            Vec::from_iter(updates.iter().map(|update| {
                [update.b.turned(update.rank()), update.a.turned(update.inputs.len())]
            }));
        let reversed = updates.iter().zip(&turned).map(|(update, [down, up])| LowRank {
            inputs: update.outputs.clone(),
            outputs: update.inputs.clone(),
            a: View::new(down, update.rank()),
            b: View::new(up, update.inputs.len()),
            scale: update.scale,
        });
        multiply(panels, grad, None, &Vec::from_iter(reversed))
    }
}

impl LowRank<'_> {
    pub(super) fn rank(&self) -> usize {
        self.a.shape()[1]
    }

    /// `scale * x · a`, on this thread.
    fn reduce(&self, x: View) -> Vec<f32> {
        let mut reduced = vec![0.0; x.shape()[0] * self.rank()];
        gemm::multiply_into(&mut reduced, self.rank(), x.cols(self.inputs.clone()), self.a, false);
        reduced.iter_mut().for_each(|value| *value *= self.scale);
        reduced
    }
}

/// `bias + x · panels` and the updates, on all threads. Also returns each update's `scale * x · a`.
fn multiply(
    panels: &dyn Packed,
    x: View,
    bias: Option<&[f32]>,
    updates: &[LowRank],
) -> (Vec<f32>, Vec<f32>) {
    let ([rows, inputs], [depth, cols]) = (x.shape(), panels.shape());
    assert!(inputs == depth && inputs > 0);
    let words = panels.words_of(x);
    let words = words.as_deref().map_or(x, |words| View::new(words, inputs.div_ceil(2)));
    let row_parts = rows.div_ceil(BLOCK_ROWS);
    // Many tasks, so that threads of unequal speed finish together, but none too small to pay.
    let wanted = (TASKS_PER_THREAD * rayon::current_num_threads()).div_ceil(row_parts.max(1));
    let width = gemm::panel_width();
    let count = cols.div_ceil(width);
    let col_parts = wanted.max(count / 64).min(count.div_ceil(3));
    // For each block of rows, a cell for each update.
    let cells = vec![vec![OnceLock::new(); updates.len()]; row_parts];
    let mut output = Output::new([rows, cols]);
    let out = output.cursor();
    (0..row_parts * col_parts).into_par_iter().with_max_len(1).for_each(|task| {
        let row_part = task / col_parts;
        let rows = share(rows, row_parts, row_part);
        let own = share(count, col_parts, task % col_parts);
        let cols = own.start * width..cols.min(own.end * width);
        let reduced = |index: usize| {
            let update = &updates[index];
            let values = cells[row_part][index].get_or_init(|| update.reduce(x.rows(rows.clone())));
            View::new(values, update.rank())
        };
        // Other threads start on the frozen weights meanwhile, so they seldom wait for this.
        for (index, update) in updates.iter().enumerate() {
            if cols.contains(&update.outputs.start) {
                reduced(index);
            }
        }
        let out = out.at(rows.start, 0);
        // SAFETY: the tasks' blocks are disjoint and in bounds, and each is written before
        // anything is added to it.
        unsafe {
            if let Some(bias) = bias {
                for row in 0..rows.len() {
                    out.at(row, cols.start).write(&bias[cols.clone()]);
                }
            }
            panels.multiply_at(out, words.rows(rows.clone()), own, bias.is_some());
            for (index, LowRank { outputs, b, .. }) in updates.iter().enumerate() {
                let start = cols.start.max(outputs.start);
                let end = cols.end.min(outputs.end);
                if start < end {
                    let b = b.cols(start - outputs.start..end - outputs.start);
                    gemm::multiply_at(out.at(0, start), reduced(index), b, true);
                }
            }
        }
    });
    let mut reduced = Vec::with_capacity(rows * updates.iter().map(LowRank::rank).sum::<usize>());
    for (row_part, cells) in cells.iter().enumerate() {
        for row in 0..share(rows, row_parts, row_part).len() {
            for (update, values) in updates.iter().zip(cells.iter().filter_map(OnceLock::get)) {
                reduced.extend_from_slice(&values[row * update.rank()..][..update.rank()]);
            }
        }
    }
    // SAFETY: the blocks cover the output.
    (unsafe { output.finish() }, reduced)
}

/// The gradients of `a` and `b`, from each direction's input and reduced input.
pub(super) fn update_grads(
    x: View,
    reduced_x: View,
    grad: View,
    reduced_grad: View,
) -> [Vec<f32>; 2] {
    // Taken transposed, so that the long side is the one that is vectorised.
    let a = || {
        let transposed = gemm::multiply(reduced_grad.transposed(), x);
        View::new(&transposed, x.shape()[1]).turned(reduced_x.shape()[1])
    };
    rayon::join(a, || gemm::multiply(reduced_x.transposed(), grad)).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Small whole numbers, so that every sum is exact. Pairs use the instruction if there is one.
    #[test]
    fn every_format_gives_the_exact_product_in_both_directions() {
        let value = |k: usize, col: usize| ((k * 7 + col * 3) % 11) as f32 - 5.0;
        let table = |rows, cols, value: &dyn Fn(usize, usize) -> f32| {
            Vec::from_iter((0..rows * cols).map(|i| value(i / cols, i % cols)))
        };
        for format in [Format::Floats, Format::Halves, Format::Pairs] {
            for [rows, inputs, cols] in [[1, 1, 1], [99, 33, 170], [20, 1571, 17], [2, 17, 1571]] {
                let x = table(rows, inputs, &|row, k| value(row + 1, k));
                let sum = |row, col| (0..inputs).map(|k| value(row + 1, k) * value(k, col)).sum();
                let pack = |values: Vec<f32>, shape: [usize; 2]| {
                    let source = Transposed { values: View::new(&values, shape[0]), format };
                    Panels::new(shape, format, &source)
                };
                let direct = pack(table(cols, inputs, &|col, k| value(k, col)), [inputs, cols]);
                let turned = pack(table(inputs, cols, &value), [cols, inputs]).transposed();
                for panels in [direct, turned] {
                    let (product, _) = multiply(&panels, View::new(&x, inputs), None, &[]);
                    assert_eq!(product, table(rows, cols, &sum), "{format:?}, {inputs} inputs");
                }
            }
        }
    }
}
