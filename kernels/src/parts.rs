//! The parts of a layer, as the kernels take them.

use std::ops::Range;

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

use crate::Matrix;

/// An RMSNorm.
#[derive(Clone, Debug)]
pub struct Norm<B: Backend> {
    pub weight: Tensor<B, 1>,
    pub epsilon: f32,
}

/// A table of rotary angles, each `[positions, head_dim / 2]`.
#[derive(Clone, Debug)]
pub struct Rotation<B: Backend> {
    pub cos: Matrix<B>,
    pub sin: Matrix<B>,
    /// Queries take the row this far past their position's. So a second half of the table can
    /// scale them by position, and with 0 they share the keys' rows.
    pub query_offset: usize,
}

impl<B: Backend> Rotation<B> {
    pub fn positions(&self) -> usize {
        self.cos.dims()[0] - self.query_offset
    }
}

/// What happens to each head of the queries and keys before attention.
#[derive(Clone, Debug)]
pub struct Rotary<B: Backend> {
    pub heads: Heads,
    /// Of queries and of keys. They come first. A norm with a head's length takes each head alone,
    /// and a longer one takes all of a token's queries, or all of its keys, together.
    pub norms: Option<[Norm<B>; 2]>,
    /// With norms of each head: whether the values have one too, without weights.
    pub normalizes_values: bool,
    /// Turns the head's two halves against each other.
    pub rotation: Rotation<B>,
}

/// The shape of grouped-query attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Heads {
    pub query: usize,
    pub key_value: usize,
    pub dim: usize,
}

impl Heads {
    /// The heads of a token's queries, keys and values, which lie in one row in that order.
    pub fn all(self) -> usize {
        self.query + 2 * self.key_value
    }

    /// Query heads for each key head.
    pub(crate) fn group(self) -> usize {
        self.query / self.key_value
    }

    /// Where the queries, the keys and the values are in their row.
    pub fn columns(self) -> [Range<usize>; 3] {
        let keys = self.query * self.dim;
        let values = keys + self.key_value * self.dim;
        [0..keys, keys..values, values..self.all() * self.dim]
    }
}

/// How one layer weighs the keys that a query may see.
#[derive(Clone, Debug)]
pub struct Attention<B: Backend> {
    pub heads: Heads,
    /// Multiplies the products of queries and keys.
    pub scale: f32,
    /// Whether a query sees only the keys in its batch's [window](crate::Rows::window).
    pub is_windowed: bool,
    /// For each query head, a score that takes its share of the softmax and has no value.
    pub sinks: Option<Tensor<B, 1>>,
}

/// What a gated layer does to its gate: `x · sigmoid(curve(x))`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Nonlinearity {
    /// The curve is `x` itself.
    Silu,
    /// GELU in its `tanh` form. The curve is `x · (GELU_LINEAR + GELU_CUBIC · x²)`.
    GeluTanh,
    /// `sigmoid(x)` alone.
    Sigmoid,
    Clamped(Clamp),
}

/// The gate is at most `limit`, and its curve is `steepness · x`. What it multiplies is kept within
/// `±limit`, and then raised by 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Clamp {
    /// These are the bits of floats, since a kernel is compiled for them.
    steepness: u32,
    limit: u32,
}

impl Clamp {
    pub fn new(steepness: f32, limit: f32) -> Self {
        Self { steepness: steepness.to_bits(), limit: limit.to_bits() }
    }

    pub fn steepness(self) -> f32 {
        f32::from_bits(self.steepness)
    }

    pub fn limit(self) -> f32 {
        f32::from_bits(self.limit)
    }
}

/// `2 · √(2 / π)`
pub(crate) const GELU_LINEAR: f32 = 1.595_769;
pub(crate) const GELU_CUBIC: f32 = 0.044_715 * GELU_LINEAR;
