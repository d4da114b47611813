//! The branches that treat each token alone.

use rollcage_kernels::ops::{self, Activation};
use rollcage_kernels::{Fused, Kernels, Matrix, Nonlinearity, Projection, Router};

use super::mixer::gate;
use super::{Pass, arranged};
use crate::architecture::{Experts, Linear};

impl<K: Kernels> Pass<'_, K> {
    pub(super) fn feed<B: Fused<Base = K>>(
        &self,
        index: usize,
        x: &Activation<B>,
    ) -> Projection<B> {
        let feed = &self.model.architecture().layers[index].feed;
        let dense = || {
            let gated = ops::gated(self.linear(index, Linear::GateUp, x), feed.nonlinearity);
            self.linear(index, Linear::Down, &gated)
        };
        let Some(experts) = feed.experts else { return dense() };
        let routed = self.experts(index, experts, x);
        let Some(columns) = &self.model.fixed(index).arrangement.shared_gate else {
            return routed.into();
        };
        let shared_gate = ops::pick(self.linear(index, Linear::SharedGate, x), columns);
        let shared = gate(shared_gate.into(), dense(), Nonlinearity::Sigmoid);
        ops::add(routed, shared.value.into()).into()
    }

    fn experts<B: Fused<Base = K>>(
        &self,
        index: usize,
        experts: Experts,
        x: &Activation<B>,
    ) -> Matrix<B> {
        let layers = &self.model.architecture().layers;
        let router = Router {
            layer: layers[..index].iter().filter(|layer| layer.feed.experts.is_some()).count(),
            renormalizes: experts.renormalizes,
            is_of_outputs: self.is_last(index),
        };
        let (choices, shares) =
            ops::route(self.linear(index, Linear::Router, x), router, self.batch);
        let product = |linear: Linear, x: &Activation<B>| {
            let matrix = self.model.table().matrix_of(index, linear);
            let update = self.update(index, linear);
            let output = ops::expert_linear(x, self.model.experts(matrix), &choices, update);
            match self.gradients {
                Some(gradients) => {
                    gradients.watch_product(matrix, x, output, Some(choices.clone()))
                }
                None => output,
            }
        };
        let gate_up = product(Linear::ExpertsGateUp, x);
        let gate_up = arranged(gate_up.into(), &self.model.fixed(index).arrangement.experts);
        let gated = ops::gated(gate_up, layers[index].feed.nonlinearity);
        ops::mix(product(Linear::ExpertsDown, &gated), shares)
    }

    /// The branch that reads the layer's own embedding, which is among the `inputs` of all layers.
    pub(super) fn layer_input<B: Fused<Base = K>>(
        &self,
        index: usize,
        residual: Matrix<B>,
        inputs: &Matrix<B>,
    ) -> Projection<B> {
        let columns = &self.model.fixed(index).arrangement.layer_input;
        let mut own = arranged(inputs.clone().into(), columns).values;
        if self.is_last(index) {
            own = ops::select_outputs(own, self.batch);
        }
        let opener = self.linear(index, Linear::InputGate, &Activation::kept(residual));
        let nonlinearity = self.model.architecture().layers[index].feed.nonlinearity;
        let gated = gate(opener, own.into(), nonlinearity);
        self.linear(index, Linear::InputProjection, &gated)
    }
}
