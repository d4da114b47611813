//! AdamW after clipping by the global norm, on a table's flat vector.

use std::ops::Range;

use burn::optim::{AdamWConfig, AdamWState, AdaptiveMomentumState, SimpleOptimizer};
use burn::tensor::Tensor;
use rollcage_kernels::Kernels;

use crate::OptimizerSettings;

/// A table's values on the device, with the optimizer's state for each.
#[derive(Clone)]
pub(super) struct Optimized<K: Kernels> {
    pub(super) parameters: Tensor<K, 1>,
    pub(super) moments: [Tensor<K, 1>; 2],
    pub(super) updates: u64,
}

/// How far an update goes.
pub(super) struct Rates {
    pub(super) usual: f64,
    /// These values go at a multiple of that.
    pub(super) exceptions: Vec<(Range<usize>, f64)>,
}

impl<K: Kernels> Optimized<K> {
    /// Applies `gradient`, whose norm is `length`. Changes nothing, and returns false, if a new
    /// value would not be finite.
    pub(super) fn update(
        &mut self,
        gradient: Tensor<K, 1>,
        length: f64,
        settings: &OptimizerSettings,
        rates: Rates,
    ) -> bool {
        let clipped = gradient * (settings.max_grad_norm / (length + 1e-6)).min(1.0);
        let adamw = AdamWConfig::new()
            .with_beta_1(settings.betas[0] as f32)
            .with_beta_2(settings.betas[1] as f32)
            .with_epsilon(settings.epsilon as f32)
            .with_weight_decay(settings.weight_decay as f32)
            .build();
        let [first, second] = self.moments.clone();
        let state =
            AdamWState::new(AdaptiveMomentumState::new(self.updates as usize, first, second));
        let (mut parameters, state) =
            adamw.step(rates.usual, self.parameters.clone(), clipped, Some(state));
        // An AdamW step is linear in its rate.
        for (range, multiple) in rates.exceptions {
            let old = self.parameters.clone().slice([range.clone()]);
            let new = parameters.clone().slice([range.clone()]);
            parameters = parameters.slice_assign([range], (new - old.clone()) * multiple + old);
        }
        if !K::norm(parameters.clone()).is_finite() {
            return false;
        }
        let momentum = state.expect("AdamW keeps a state").momentum;
        self.parameters = parameters;
        self.moments = [momentum.moment_1, momentum.moment_2];
        self.updates += 1;
        true
    }
}
