//! One micro-batch on its way through the model, and back.

use std::ops::Range;

use burn::backend::Autodiff;
use burn::tensor::Tensor;
use rollcage_kernels::{Fused, Kernels, Matrix, ops};
use rollcage_model::{Pass, Rotations, Stream, Transformer};

use crate::packing::MicroBatch;

type Tracked<K> = Matrix<Autodiff<K>>;

pub(super) struct TrainingPass<'a, K: Kernels> {
    model: &'a Transformer<K>,
    adapter: Option<K::Adapter>,
    batch: K::Batch,
    rotations: Rotations<K>,
}

impl<'a, K: Kernels> TrainingPass<'a, K> {
    pub(super) fn new(
        model: &'a Transformer<K>,
        adapter: Option<K::Adapter>,
        batch: &MicroBatch,
    ) -> Self {
        let MicroBatch { tokens, layout, target_rows, .. } = batch;
        let batch = K::packed_batch(model.rows(tokens, layout, target_rows), model.device());
        Self { model, adapter, batch, rotations: model.rotations(layout.longest()) }
    }

    fn pass(&self) -> Pass<'_, K> {
        let Self { model, adapter, batch, rotations } = self;
        Pass { model, adapter: adapter.as_ref(), batch, rotations, gradients: None }
    }

    fn run<B: Fused<Base = K>>(&self, layers: Range<usize>, input: Matrix<B>) -> Stream<B> {
        let pass = self.pass();
        let stream = pass.enter(layers.start, input);
        layers.fold(stream, |stream, index| pass.packed_layer(index, stream))
    }

    /// Of the targets, as the head reads them.
    pub(super) fn hidden_states(&self) -> Matrix<K> {
        self.run::<K>(0..self.model.architecture().layers.len(), self.pass().embed()).normed.value
    }

    /// Runs `layers` under autodiff, and back from the scalar that `loss` makes of their output.
    /// Returns the gradient of their input, and leaves that of their updates in the adapter.
    fn differentiate(
        &self,
        layers: Range<usize>,
        input: Matrix<K>,
        loss: impl FnOnce(Stream<Autodiff<K>>) -> Tracked<K>,
    ) -> Matrix<K> {
        let input = Tracked::<K>::from_inner(input).require_grad();
        let grads = loss(self.run(layers, input.clone())).backward();
        input.grad(&grads).expect("the input reaches the loss")
    }

    /// The adapter's gradient, of the scalar that `loss` makes of the targets' hidden states.
    ///
    /// With `recompute`, only one layer's graph exists at a time: burn cannot start a backward pass
    /// inside another, so the layers are chained from outside.
    pub(super) fn gradient(
        self,
        recompute: bool,
        loss: impl FnOnce(Tracked<K>) -> Tracked<K>,
    ) -> Tensor<K, 1> {
        let layers = self.model.architecture().layers.len();
        let untracked = if recompute { layers - 1 } else { 0 };
        let mut hidden = self.pass().embed();
        let mut inputs = Vec::new();
        for index in 0..untracked {
            inputs.push(hidden.clone());
            hidden = self.run::<K>(index..index + 1, hidden).residual;
        }
        let mut upstream =
            self.differentiate(untracked..layers, hidden, |stream| loss(stream.normed.value));
        // The last layer's tensors have other sizes than those of the layers before it.
        K::release_idle_memory(self.model.device());
        while let Some(input) = inputs.pop() {
            let index = inputs.len();
            let loss = |stream: Stream<_>| ops::seed(stream.residual, upstream);
            upstream = self.differentiate(index..index + 1, input, loss);
        }
        K::adapter_gradient(self.adapter.expect("only an adapter is trained"))
    }
}
