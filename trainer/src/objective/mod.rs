//! Objectives: pure functions from log-probabilities and entropies to their gradients.

mod advantage;
mod grpo;
mod settings;

use rollcage_kernels::Derivatives;
use rollcage_proto::ValidGroup;
use rollcage_proto::v1::Trajectory;

pub use settings::GrpoSettings;

/// A trajectory with all that depends on the rest of its batch already worked out. Micro-batches
/// therefore only add gradients, and any split gives the same sum.
pub(crate) struct Example<'a> {
    pub(crate) group: &'a ValidGroup,
    pub(crate) trajectory: &'a Trajectory,
    /// The positions that carry loss, in order; never empty.
    pub(crate) positions: Vec<usize>,
    pub(crate) advantage: f64,
    /// Of each token's loss.
    pub(crate) weight: f64,
    /// Of each token's entropy, which is subtracted.
    pub(crate) entropy_weight: f64,
}

/// What is known about one trained token.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Token {
    pub(crate) logprob: f64,
    pub(crate) entropy: f64,
    pub(crate) sampler: f64,
    /// Equals `logprob` unless the objective needs a reference.
    pub(crate) reference: f64,
}

/// One token's part in the loss.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Term {
    pub(crate) loss: f64,
    pub(crate) by_logprob: f64,
    pub(crate) by_entropy: f64,
    pub(crate) clipped: bool,
}

pub(crate) trait Objective: Sync {
    /// The trajectories that can move the weights.
    fn examples<'a>(&self, groups: &'a [ValidGroup]) -> Vec<Example<'a>>;
    fn derivatives(&self) -> Derivatives;
    fn needs_reference(&self) -> bool;
    /// One term for each of the example's tokens.
    fn terms(&self, example: &Example, tokens: &[Token]) -> Vec<Term>;
}

/// `exp(d) - d - 1`, which estimates a KL divergence from a log-ratio and is never negative.
pub(crate) fn k3(log_ratio: f64) -> f64 {
    let d = bounded(log_ratio);
    d.exp_m1() - d
}

/// Keeps exponentials from overflowing.
fn bounded(log_ratio: f64) -> f64 {
    log_ratio.clamp(-20.0, 20.0)
}
