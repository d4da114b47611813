//! A recurrent layer, by the formulas of [`crate::recurrence`]. All that passes between its kernels
//! is f32.
//!
//! - In training, `convolution` readies the queries, keys and values; `pairs` finds each chunk's
//!   small matrices; `sweep` takes the states through the chunks, and their gradients back; and
//!   `slopes` finishes each chunk's gradients.
//! - `carried` does it all token by token, for sampling.

mod carried;
mod chunks;
mod convolution;
mod pairs;
mod slopes;
mod sweep;

use burn::tensor::{DType, Tensor};
use burn_cubecl::CubeRuntime;

pub(super) use self::carried::Carries;
pub(super) use self::carried::States;
pub(super) use self::chunks::Chunks;
use super::Gpu;
use super::batch::Batch;
use super::buffer::Dense;
use crate::{Recurrence, RecurrentHeads, RecurrentSlopes};

/// A layer's inputs in a packed batch.
pub(super) struct Packed<R: CubeRuntime> {
    heads: RecurrentHeads,
    qkv: Dense<R>,
    gates: Dense<R>,
    taps: Dense<R>,
    decay: Dense<R>,
    words: Dense<R>,
    chunks: Chunks,
}

/// What a forward pass has found.
struct Swept<R: CubeRuntime> {
    /// Queries, keys and values, as the recurrence reads them.
    ready: Dense<R>,
    /// What each query and key was multiplied by, to have its length.
    factors: Dense<R>,
    /// See `pairs`.
    figures: Dense<R>,
    /// See `sweep`.
    states: Dense<R>,
    /// `U`
    written: Dense<R>,
    output: Dense<R>,
}

impl<R: CubeRuntime> Packed<R> {
    pub(super) fn new(
        qkv: Dense<R>,
        gates: Dense<R>,
        layer: &Recurrence<Gpu<R>>,
        batch: &Batch<R>,
    ) -> Self {
        Self {
            heads: layer.heads,
            qkv,
            gates,
            taps: Dense::new(layer.taps.clone()),
            decay: Dense::new(layer.decay.clone()),
            words: batch.words.clone(),
            chunks: batch.chunks.expect("the batch is packed, for a recurrent model"),
        }
    }

    /// An empty f32 matrix with the batch's rows.
    fn floats(&self, cols: usize) -> Dense<R> {
        self.qkv.beside([self.qkv.rows, cols], DType::F32)
    }

    fn solve(&self, output: DType) -> Swept<R> {
        let [ready, factors] = self.ready();
        let swept = Swept {
            figures: self.figures(&ready),
            ready,
            factors,
            states: self.empty_states(),
            written: self.floats(self.heads.values()),
            output: self.qkv.beside([self.qkv.rows, self.heads.values()], output),
        };
        self.sweep(&swept);
        swept
    }

    pub(super) fn forward(&self) -> Dense<R> {
        self.solve(self.qkv.dtype()).output
    }

    pub(super) fn backward(&self, grad: &Dense<R>, wants_taps: bool) -> RecurrentSlopes<Gpu<R>> {
        let swept = self.solve(DType::F32);
        let returned = self.sweep_back(grad, &swept);
        let [by_ready, by_gates] = self.slopes(grad, &swept, &returned);
        let by_qkv = self.ready_backward(&by_ready, &swept);
        let rows = || self.taps_backward(&by_ready).into_iter().map(Dense::matrix).collect();
        RecurrentSlopes {
            qkv: by_qkv.matrix(),
            gates: by_gates.matrix(),
            taps: wants_taps.then(|| Tensor::cat(rows(), 0)),
        }
    }
}
