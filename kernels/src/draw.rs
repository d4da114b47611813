//! What is asked of the output head, and what it answers.

use std::sync::Arc;

use burn::tensor::backend::Backend;

use crate::Matrix;

/// A token to score, and the distribution to score it under.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub token: u32,
    pub temperature: f32,
    /// The sorted set that the token was drawn from; `None` is the whole vocabulary.
    pub allowed: Option<Arc<[u32]>>,
}

/// Which scores will be differentiated. Each costs one more product with the head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Derivatives {
    None,
    Logprob,
    LogprobAndEntropy,
}

/// The head's output. Derivatives are taken while the logits are at hand, so the backward pass
/// neither keeps nor recomputes them.
pub struct Scores<B: Backend> {
    /// `[targets, 2]`: log-probability and entropy. These and the derivatives are f32.
    pub values: Matrix<B>,
    /// Each requested column's derivative by its own hidden row, `[targets, hidden]`.
    pub derivatives: Vec<Matrix<B>>,
}

/// Limits a draw to the likeliest tokens: first top-k, then top-p over what is left.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cut {
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    /// No more are kept, whatever their probability.
    pub max_kept: usize,
}

impl Cut {
    /// The most tokens that can survive.
    pub(crate) fn limit(self) -> usize {
        self.top_k.unwrap_or(usize::MAX).min(self.max_kept).max(1)
    }
}

/// How to sample one token.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Draw {
    /// 0 is greedy, and reports the log-probability at temperature 1.
    pub temperature: f32,
    pub cut: Option<Cut>,
    /// Sorted; `None` is the whole vocabulary.
    pub allowed: Option<Arc<[u32]>>,
    /// The random number, in `[0, 1)`.
    pub uniform: f64,
    /// Take this token, which must be allowed, instead of drawing one.
    pub forced: Option<u32>,
    /// Also report a [`Ranking`] with this many tokens.
    pub ranks: Option<usize>,
}

/// A sampled token. Its log-probability is NaN when the logits were not finite.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Drawn {
    pub token: u32,
    pub logprob: f32,
    /// The sorted survivors of a top-k or top-p cut, over which `logprob` is normalised.
    pub kept: Option<Vec<u32>>,
    pub ranking: Option<Ranking>,
}

/// Log-probabilities as they were before any cut.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ranking {
    /// Of the drawn token.
    pub logprob: f32,
    /// The likeliest tokens, best first.
    pub best: Vec<(u32, f32)>,
}
