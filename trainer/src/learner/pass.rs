//! One micro-batch on its way through the model, and back.

use std::ops::Range;

use burn::backend::Autodiff;
use burn::tensor::Tensor;
use rollcage_kernels::{Derivatives, Fused, Kernels, Matrix, Rows, ops};
use rollcage_model::{Carried, Pass, Rotations, Stage, Stream, Transformer, WeightGradients};

use super::weights::Weights;
use crate::Error;
use crate::packing::MicroBatch;
use crate::ranks::Peers;

pub(super) type Tracked<K> = Matrix<Autodiff<K>>;

pub(super) struct TrainingPass<'a, K: Kernels> {
    weights: &'a Weights<K>,
    adapter: Option<K::Adapter>,
    /// If the weights themselves are trained.
    pub(super) gradients: Option<&'a WeightGradients<K>>,
    micro_batch: &'a MicroBatch,
    batch: K::Batch,
    rotations: Rotations<K>,
}

fn run<B: Fused>(pass: &Pass<B::Base>, layers: Range<usize>, input: Carried<B>) -> Stream<B> {
    let stream = pass.enter(layers.start, input);
    layers.fold(stream, |stream, index| pass.packed_layer(index, stream))
}

/// Runs `layers` under autodiff, and back from the scalar that `loss` makes of their output.
/// Returns the gradient of their input. That of what is trained is left where the pass keeps it.
fn differentiate<K: Kernels>(
    pass: &Pass<K>,
    layers: Range<usize>,
    Carried { residual, lent, layer_inputs }: Carried<K>,
    loss: impl FnOnce(Stream<Autodiff<K>>) -> Tracked<K>,
) -> Carried<K> {
    let track = |value| Tracked::<K>::from_inner(value).require_grad();
    let input = Carried {
        residual: track(residual),
        lent: lent.into_iter().map(|(lender, keys)| (lender, track(keys))).collect(),
        layer_inputs: match pass.gradients {
            Some(_) => layer_inputs.map(track),
            None => layer_inputs.map(Tracked::<K>::from_inner),
        },
    };
    let grads = loss(run(pass, layers, input.clone())).backward();
    // Lent keys that no later layer reads have no gradient.
    let lent = input.lent.iter().filter_map(|(lender, keys)| Some((*lender, keys.grad(&grads)?)));
    Carried {
        residual: input.residual.grad(&grads).expect("the input reaches the loss"),
        lent: lent.collect(),
        layer_inputs: input.layer_inputs.and_then(|inputs| inputs.grad(&grads)),
    }
}

/// A scalar whose gradient by `output` is `upstream`.
fn seed<K: Kernels>(output: Carried<Autodiff<K>>, upstream: Carried<K>) -> Tracked<K> {
    let mut loss = ops::seed(output.residual, upstream.residual);
    for (lender, slope) in upstream.lent {
        let (_, keys) = output.lent.iter().find(|it| it.0 == lender).expect("they were lent");
        loss = loss + ops::seed(keys.clone(), slope);
    }
    if let Some((inputs, slope)) = output.layer_inputs.zip(upstream.layer_inputs) {
        loss = loss + ops::seed(inputs, slope);
    }
    loss
}

fn each_layer(layers: impl Iterator<Item = usize>) -> impl Iterator<Item = Vec<Stage>> {
    layers.map(|index| vec![Stage::Layer(index)])
}

impl<'a, K: Kernels> TrainingPass<'a, K> {
    /// The rows take the experts that `routes` name.
    pub(super) fn new(
        weights: &'a Weights<K>,
        adapter: Option<K::Adapter>,
        micro_batch: &'a MicroBatch,
        routes: &[u16],
    ) -> Self {
        let model = &weights.model;
        let MicroBatch { tokens, layout, target_rows, .. } = micro_batch;
        let rows = Rows { routes, ..model.rows(tokens, layout, target_rows) };
        let batch = K::packed_batch(rows, model.device());
        let rotations = model.rotations(layout.longest());
        Self { weights, adapter, gradients: None, micro_batch, batch, rotations }
    }

    fn through<'b>(&'b self, model: &'b Transformer<K>) -> Pass<'b, K> {
        let mut pass = Pass::new(model, self.adapter.as_ref(), &self.batch, &self.rotations);
        pass.gradients = self.gradients;
        pass
    }

    fn layers(&self) -> usize {
        self.weights.model.architecture().layers.len()
    }

    /// The targets' scores, and the hidden states that the head has made them of.
    pub(super) fn scores(&self, peers: &mut Peers) -> Result<[Matrix<K>; 2], Error> {
        let mut way = vec![vec![Stage::Entry]];
        way.extend(each_layer(0..self.layers()));
        way.push(vec![Stage::Head]);
        let mut legs = self.weights.along(way, peers)?;

        let embedded = self.through(&*legs.next(peers)?).embed();
        let mut stream = self.through(&self.weights.model).enter::<K>(0, embedded);
        for index in 0..self.layers() {
            stream = self.through(&*legs.next(peers)?).packed_layer(index, stream);
        }
        let hidden = stream.normed.value;
        let targets = &self.micro_batch.targets;
        let model = legs.next(peers)?;
        Ok([ops::score::<K>(hidden.clone(), model.head(), targets, Derivatives::None), hidden])
    }

    /// The legs of [`Self::gradient`], in which the first layers are `untracked` on the way there.
    fn way_there_and_back(&self, untracked: usize) -> Vec<Vec<Stage>> {
        let mut way = vec![vec![Stage::Entry]];
        way.extend(each_layer(0..untracked));
        way.push((untracked..self.layers()).map(Stage::Layer).chain([Stage::Head]).collect());
        way.extend(each_layer((0..untracked).rev()));
        let has_layer_inputs = self.weights.model.table().read_by(Stage::Entry).len() > 1;
        way.extend((has_layer_inputs && self.gradients.is_some()).then(|| vec![Stage::Entry]));
        way
    }

    /// Goes back from the scalar that `loss` makes of the targets' hidden states, and calls
    /// `after_leg` whenever more of the weights' gradients are complete. Returns an adapter's.
    ///
    /// With `recompute`, only one layer's graph exists at a time: burn cannot start a backward pass
    /// inside another, so the layers are chained from outside.
    pub(super) fn gradient(
        self,
        recompute: bool,
        peers: &mut Peers,
        loss: impl FnOnce(&Transformer<K>, Tracked<K>) -> Tracked<K>,
        mut after_leg: impl FnMut(&mut Peers) -> Result<(), Error>,
    ) -> Result<Option<Tensor<K, 1>>, Error> {
        let layers = self.layers();
        let untracked = if recompute { layers - 1 } else { 0 };
        let mut legs = self.weights.along(self.way_there_and_back(untracked), peers)?;
        let mut hidden = self.through(&*legs.next(peers)?).embed();
        let mut inputs = Vec::new();
        for index in 0..untracked {
            inputs.push(hidden.clone());
            hidden = run::<K>(&self.through(&*legs.next(peers)?), index..index + 1, hidden).carried;
        }

        let model = legs.next(peers)?;
        let loss = |stream: Stream<_>| loss(&model, stream.normed.value);
        let mut upstream = differentiate(&self.through(&model), untracked..layers, hidden, loss);
        drop(model);
        // The last layer's tensors have other sizes than those of the layers before it.
        K::release_idle_memory(self.weights.model.device());
        after_leg(peers)?;
        while let Some(input) = inputs.pop() {
            let index = inputs.len();
            let loss = |stream: Stream<_>| seed(stream.carried, upstream);
            upstream =
                differentiate(&self.through(&*legs.next(peers)?), index..index + 1, input, loss);
            after_leg(peers)?;
        }
        if let Some(gradients) = self.gradients {
            let tokens = &self.micro_batch.tokens;
            self.through(&*legs.next(peers)?).embed_backward(upstream, tokens, gradients);
            after_leg(peers)?;
        }
        Ok(self.adapter.map(K::adapter_gradient))
    }
}
