//! One micro-batch on its way through the model, and back.

use std::ops::Range;

use burn::backend::Autodiff;
use burn::tensor::Tensor;
use rollcage_kernels::{Fused, Kernels, Matrix, Rows, ops};
use rollcage_model::{Carried, Pass, Rotations, Stream, Transformer};

use crate::packing::MicroBatch;

type Tracked<K> = Matrix<Autodiff<K>>;

pub(super) struct TrainingPass<'a, K: Kernels> {
    model: &'a Transformer<K>,
    adapter: Option<K::Adapter>,
    batch: K::Batch,
    rotations: Rotations<K>,
}

fn run<B: Fused>(pass: &Pass<B::Base>, layers: Range<usize>, input: Carried<B>) -> Stream<B> {
    let stream = pass.enter(layers.start, input);
    layers.fold(stream, |stream, index| pass.packed_layer(index, stream))
}

/// Runs `layers` under autodiff, and back from the scalar that `loss` makes of their output.
/// Returns the gradient of their input, and leaves that of their updates in the adapter.
fn differentiate<K: Kernels>(
    pass: &Pass<K>,
    layers: Range<usize>,
    Carried { residual, lent }: Carried<K>,
    loss: impl FnOnce(Stream<Autodiff<K>>) -> Tracked<K>,
) -> Carried<K> {
    let track = |value| Tracked::<K>::from_inner(value).require_grad();
    let lent = lent.into_iter().map(|(lender, keys)| (lender, track(keys))).collect();
    let input = Carried { residual: track(residual), lent };
    let grads = loss(run(pass, layers, input.clone())).backward();
    // Lent keys that no later layer reads have no gradient.
    let lent = input.lent.iter().filter_map(|(lender, keys)| Some((*lender, keys.grad(&grads)?)));
    Carried {
        residual: input.residual.grad(&grads).expect("the input reaches the loss"),
        lent: lent.collect(),
    }
}

/// A scalar whose gradient by `output` is `upstream`.
fn seed<K: Kernels>(output: Carried<Autodiff<K>>, upstream: Carried<K>) -> Tracked<K> {
    let mut loss = ops::seed(output.residual, upstream.residual);
    for (lender, slope) in upstream.lent {
        let (_, keys) = output.lent.iter().find(|it| it.0 == lender).expect("they were lent");
        loss = loss + ops::seed(keys.clone(), slope);
    }
    loss
}

impl<'a, K: Kernels> TrainingPass<'a, K> {
    /// The rows take the experts that `routes` name.
    pub(super) fn new(
        model: &'a Transformer<K>,
        adapter: Option<K::Adapter>,
        batch: &MicroBatch,
        routes: &[u16],
    ) -> Self {
        let MicroBatch { tokens, layout, target_rows, .. } = batch;
        let rows = Rows { routes, ..model.rows(tokens, layout, target_rows) };
        let batch = K::packed_batch(rows, model.device());
        Self { model, adapter, batch, rotations: model.rotations(layout.longest()) }
    }

    fn pass(&self) -> Pass<'_, K> {
        Pass::new(self.model, self.adapter.as_ref(), &self.batch, &self.rotations)
    }

    /// Of the targets, as the head reads them.
    pub(super) fn hidden_states(&self) -> Matrix<K> {
        let pass = self.pass();
        run::<K>(&pass, 0..self.model.architecture().layers.len(), pass.embed().into()).normed.value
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
        let pass = self.pass();
        let layers = self.model.architecture().layers.len();
        let untracked = if recompute { layers - 1 } else { 0 };
        let mut hidden = Carried::from(pass.embed());
        let mut inputs = Vec::new();
        for index in 0..untracked {
            inputs.push(hidden.clone());
            hidden = run::<K>(&pass, index..index + 1, hidden).carried;
        }
        let mut upstream =
            differentiate(&pass, untracked..layers, hidden, |stream| loss(stream.normed.value));
        // The last layer's tensors have other sizes than those of the layers before it.
        K::release_idle_memory(self.model.device());
        while let Some(input) = inputs.pop() {
            let index = inputs.len();
            let loss = |stream: Stream<_>| seed(stream.carried, upstream);
            upstream = differentiate(&pass, index..index + 1, input, loss);
        }
        drop(pass);
        K::adapter_gradient(self.adapter.expect("only an adapter is trained"))
    }
}
