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
        let Some(columns) = &self.model.layers[index].arrangement.shared_gate else {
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
        let weights = &self.model.layers[index];
        let router = Router {
            layer: layers[..index].iter().filter(|layer| layer.feed.experts.is_some()).count(),
            renormalizes: experts.renormalizes,
            is_of_outputs: self.is_last(index),
        };
        let (choices, shares) =
            ops::route(self.linear(index, Linear::Router, x), router, self.batch);
        let update = self.update(index, Linear::ExpertsGateUp);
        let gate_up = ops::expert_linear(x, &weights.experts[0], &choices, update);
        let gate_up = arranged(gate_up.into(), &weights.arrangement.experts);
        let gated = ops::gated(gate_up, layers[index].feed.nonlinearity);
        let update = self.update(index, Linear::ExpertsDown);
        ops::mix(ops::expert_linear(&gated, &weights.experts[1], &choices, update), shares)
    }

    /// The branch that reads the layer's own embedding, which is among the `inputs` of all layers.
    pub(super) fn layer_input<B: Fused<Base = K>>(
        &self,
        index: usize,
        residual: Matrix<B>,
        inputs: &Matrix<K>,
    ) -> Projection<B> {
        let columns = &self.model.layers[index].arrangement.layer_input;
        let mut own = arranged::<K>(inputs.clone().into(), columns).values;
        if self.is_last(index) {
            own = K::select_outputs(own, self.batch);
        }
        let opener = self.linear(index, Linear::InputGate, &Activation::kept(residual));
        let nonlinearity = self.model.architecture().layers[index].feed.nonlinearity;
        let gated = gate(opener, B::constant(own).into(), nonlinearity);
        self.linear(index, Linear::InputProjection, &gated)
    }
}
