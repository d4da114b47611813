//! AdamW after clipping by the global norm.

use rollcage_kernels::{AdamW, Kernels};

use super::DeviceLearner;
use crate::ranks::Peers;
use crate::{Error, OptimizerSettings};

/// The step that is `number` in line, from 1, for a gradient with this `norm`.
fn adamw(settings: &OptimizerSettings, number: u64, rate: f64, norm: f64) -> AdamW {
    let [first_weight, second_weight] = settings.betas.map(|beta| 1.0 - beta.powf(number as f64));
    AdamW {
        clipping: (settings.max_grad_norm / (norm + 1e-6)).min(1.0) as f32,
        forgetting: settings.betas.map(|beta| (1.0 - beta) as f32),
        decay: (rate * settings.weight_decay) as f32,
        step_size: (rate / first_weight) as f32,
        root_correction: second_weight.sqrt().recip() as f32,
        epsilon: settings.epsilon as f32,
    }
}

impl<K: Kernels> DeviceLearner<K> {
    /// `None` if there is no gradient.
    fn gradient_norm(&self, peers: &mut Peers) -> Result<Option<f64>, Error> {
        let gradients = self.all_blocks().filter_map(|block| block.gradient.clone());
        let squares = gradients.map(|gradient| K::norm(gradient).powi(2));
        let Some(own) = squares.reduce(|sum, more| sum + more) else { return Ok(None) };
        let mut squares = [own];
        match self.split.is_whole() {
            // A GPU adds in no fixed order, and ranks that clipped by norms of their own would drift apart.
            true => peers.combine(&mut squares, |lead, _| lead)?,
            false => peers.combine(&mut squares, |sum, more| sum + more)?,
        }
        Ok(Some(squares[0].sqrt()))
    }

    /// Each value moves by about the rate. A step in place cannot be taken back, so this comes first.
    fn would_overflow(&self, rate: f64) -> bool {
        let values: usize = self.all_blocks().map(|block| block.range.len()).sum();
        (rate * (1.0 + self.settings.weight_decay)).powi(2) * values as f64 > f32::MAX.into()
    }

    /// See [`super::Learner::update`].
    pub(super) fn step(&mut self, rate: f64, peers: &mut Peers) -> Result<Option<f64>, Error> {
        K::release_idle_memory(self.model.device());
        let norm = self.gradient_norm(peers)?;
        let Some(norm) = norm.filter(|norm| norm.is_finite() && !self.would_overflow(rate)) else {
            return Ok(None);
        };
        // It may share the parameters' memory.
        self.current = None;
        self.updates += 1;
        let step = |rate| adamw(&self.settings, self.updates, rate, norm);
        let usual = step(rate);
        let of_head = step(rate * self.value_rate_multiple);
        let blocks = std::mem::take(&mut self.blocks).into_iter();
        self.blocks = blocks.map(|block| block.stepped(usual)).collect();
        self.value_head = self.value_head.take().map(|block| block.stepped(of_head));
        self.renew_policy(peers)?;
        Ok(Some(norm))
    }
}
