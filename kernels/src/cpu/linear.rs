//! A frozen linear layer with an optional low-rank update.

use std::fmt;
use std::sync::OnceLock;

use super::buffer::View;
use super::panels::{Format, Panels};
use super::{bf16, gemm, is_bf16};

/// A weight matrix packed for the CPU.
pub struct Weight {
    /// `Wᵀ`
    forward: Panels,
    /// `W`, packed by the first backward pass, so that a process that only samples never pays.
    backward: OnceLock<Panels>,
    bias: Option<Vec<f32>>,
}

impl fmt::Debug for Weight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Weight({} x {})", self.outputs(), self.inputs())
    }
}

/// A view of [`crate::Lora`].
#[derive(Clone, Copy)]
pub(super) struct Update<'a> {
    pub(super) a: View<'a>,
    pub(super) b: View<'a>,
    pub(super) scale: f32,
}

impl Weight {
    pub(super) fn new(
        values: &[f32],
        [outputs, inputs]: [usize; 2],
        bias: Option<Vec<f32>>,
    ) -> Self {
        assert_eq!(values.len(), outputs * inputs);
        let is_exact = || values.iter().fold(0, |bits, value| bits | value.to_bits()) & 0xffff == 0;
        let format = if is_bf16() && bf16::has_dot_products() {
            Format::Pairs
        } else if is_bf16() || is_exact() {
            Format::Halves
        } else {
            Format::Floats
        };
        let forward = Panels::new([inputs, outputs], format, |k, col| values[col * inputs + k]);
        Self { forward, backward: OnceLock::new(), bias }
    }

    pub(super) fn inputs(&self) -> usize {
        self.forward.shape()[0]
    }

    pub(super) fn outputs(&self) -> usize {
        self.forward.shape()[1]
    }

    pub(super) fn copy_row(&self, row: u32, out: &mut [f32]) {
        assert!((row as usize) < self.outputs(), "token {row} is outside the vocabulary");
        for (k, value) in out.iter_mut().enumerate() {
            *value = self.forward.get(k, row as usize);
        }
    }

    /// The output and, with an update, `scale * x · a`.
    pub(super) fn apply(&self, x: View, update: Option<Update>) -> (Vec<f32>, Option<Vec<f32>>) {
        multiply(&self.forward, x, self.bias.as_deref(), update)
    }

    /// The input's gradient and, with an update, `scale * grad · bᵀ`.
    pub(super) fn apply_transposed(
        &self,
        grad: View,
        update: Option<Update>,
    ) -> (Vec<f32>, Option<Vec<f32>>) {
        // Packing runs pool tasks, which must not happen while the cell is locked: this thread
        // could pick up other work that needs the same cell.
        let panels = self.backward.get().unwrap_or_else(|| {
            let packed = self.forward.transposed();
            self.backward.get_or_init(|| packed)
        });
        let Some(Update { a, b, scale }) = update else {
            return multiply(panels, grad, None, None);
        };
        let [inputs, rank] = a.shape();
        let (down, up) = (b.transposed().copied(rank), a.transposed().copied(inputs));
        let update = Update { a: View::new(&down, rank), b: View::new(&up, inputs), scale };
        multiply(panels, grad, None, Some(update))
    }
}

fn multiply(
    panels: &Panels,
    x: View,
    bias: Option<&[f32]>,
    update: Option<Update>,
) -> (Vec<f32>, Option<Vec<f32>>) {
    let Some(Update { a, b, scale }) = update else {
        return (panels.multiply(x, bias, None), None);
    };
    let mut reduced = gemm::multiply(x, a);
    reduced.iter_mut().for_each(|value| *value *= scale);
    let output = panels.multiply(x, bias, Some((View::new(&reduced, a.shape()[1]), b)));
    (output, Some(reduced))
}

/// The gradients of `a` and `b`, from each direction's input and reduced input.
pub(super) fn update_grads(
    x: View,
    reduced_x: View,
    grad: View,
    reduced_grad: View,
) -> [Vec<f32>; 2] {
    // Taken transposed, so that the long side is the one that is vectorised.
    let a_transposed = gemm::multiply(reduced_grad.transposed(), x);
    let a = View::new(&a_transposed, x.shape()[1]).transposed().copied(reduced_x.shape()[1]);
    [a, gemm::multiply(reduced_x.transposed(), grad)]
}
