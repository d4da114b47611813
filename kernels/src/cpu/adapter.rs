//! An adapter on the CPU, whose matrices are read where they lie in the flat vector.

use std::sync::{Arc, Mutex, PoisonError};

use super::buffer::View;
use super::dense::Dense;
use super::linear::{LowRank, update_grads};
use crate::{AdapterLayout, Part};

#[derive(Clone)]
pub struct Adapter {
    layout: Arc<AdapterLayout>,
    pub(super) values: Dense,
    /// Empty until a backward pass.
    gradient: Arc<Mutex<Vec<f32>>>,
}

impl Adapter {
    pub(super) fn new(layout: Arc<AdapterLayout>, values: Dense) -> Self {
        Self { layout, values, gradient: Arc::default() }
    }

    pub(super) fn updates(&self, site: usize) -> Vec<LowRank<'_>> {
        let site = &self.layout.sites[site];
        let values = self.values.values();
        let update = |part: &Part| LowRank {
            inputs: 0..site.inputs,
            outputs: part.outputs.clone(),
            a: View::new(&values[part.a.clone()], self.layout.rank),
            b: View::new(&values[part.b.clone()], part.outputs.len()),
            scale: self.layout.scale,
        };
        site.parts.iter().map(update).collect()
    }

    /// Each direction gives its input, and then its reduced input.
    pub(super) fn keep_gradient(&self, site: usize, forward: [View; 2], backward: [View; 2]) {
        let [x, reduced_x] = forward;
        let [grad, reduced_grad] = backward;
        let rank = self.layout.rank;
        for (index, part) in self.layout.sites[site].parts.iter().enumerate() {
            let own = index * rank..(index + 1) * rank;
            let grad = grad.cols(part.outputs.clone());
            let grads = update_grads(x, reduced_x.cols(own.clone()), grad, reduced_grad.cols(own));
            self.keep_part(site, index, grads);
        }
    }

    /// Keeps the gradients of one part's `a` and `b`. Those of a part that has none are zero.
    pub(super) fn keep_part(&self, site: usize, index: usize, [a, b]: [Vec<f32>; 2]) {
        let part = &self.layout.sites[site].parts[index];
        let mut gradient = self.gradient.lock().unwrap_or_else(PoisonError::into_inner);
        if gradient.is_empty() {
            *gradient = vec![0.0; self.layout.parameters()];
        }
        gradient[part.a.clone()].copy_from_slice(&a);
        gradient[part.b.clone()].copy_from_slice(&b);
    }

    pub(super) fn take_gradient(&self) -> Vec<f32> {
        std::mem::take(&mut self.gradient.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
