//! A recurrent layer (Gated DeltaNet), as the kernels take it.
//!
//! Queries, keys and values pass a short causal convolution and SiLU, and the first two are scaled
//! to a fixed length. Each value head has a state `S`, `[key_dim, value_dim]`. A token with the
//! log-decay `g` and the strength `β` does this:
//!
//! ```text
//! S ← exp(g) S        u = β (v − Sᵀk)        S ← S + k uᵀ        o = Sᵀq
//! ```
//!
//! Training takes a [`Chunk`] of tokens at once. With `G` the running sum of `g` in the chunk,
//! `γ = exp(G)`, `D[i, j] = exp(G[i] − G[j])` for `j ≤ i`, and `e` the last row of `D`:
//!
//! ```text
//! T = (I + β D ∘ KKᵀ below the diagonal)⁻¹        P = D ∘ QKᵀ
//! U = T β (V − γ K S)        O = γ Q S + P U        S' = γ[last] S + (e K)ᵀ U
//! ```
//!
//! Going backward, `dS'` is the sum of the `dS` of the chunks that go on from it:
//!
//! ```text
//! dU = Tᵀ (Pᵀ dO + e K dS')        dV = β dU        dS = γ[last] dS' + (γ Q)ᵀ dO − (γ K)ᵀ dV
//! X = D ∘ dO Uᵀ        Y = −D ∘ dV Uᵀ below the diagonal
//! dQ = γ dO Sᵀ + X K        dK = −γ dV Sᵀ + e U dS'ᵀ + (Y + Yᵀ) K + Xᵀ Q
//! dg[i] = ⟨dS', S'⟩ + Σ over t ≥ i of (dO[t]·O[t] − dV[t]·V[t])        β dβ = dU·U
//! ```

use std::ops::Range;

use burn::tensor::backend::Backend;

use crate::{Layout, Matrix};

/// The most tokens in a chunk.
pub(crate) const CHUNK_TOKENS: usize = 32;
/// Is added to the squared length of a query or a key.
pub(crate) const LENGTH_EPSILON: f32 = 1e-6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RecurrentHeads {
    /// Of queries too.
    pub key: usize,
    pub value: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// The tokens that the convolution takes.
    pub convolution: usize,
}

impl RecurrentHeads {
    /// A token's queries, keys and values, which lie in one row in that order.
    pub fn channels(self) -> usize {
        2 * self.keys() + self.values()
    }

    /// The elements of a token's keys, or of its queries.
    pub fn keys(self) -> usize {
        self.key * self.key_dim
    }

    pub fn values(self) -> usize {
        self.value * self.value_dim
    }

    /// Value heads for each key head.
    pub fn group(self) -> usize {
        self.value / self.key
    }

    /// The floats that a layer keeps of a sequence: its heads' states, and the convolution's inputs.
    pub fn state_floats(self) -> usize {
        self.key_dim * self.values() + (self.convolution - 1) * self.channels()
    }

    /// The length that queries are scaled to. That of keys is 1.
    pub(crate) fn query_length(self) -> f32 {
        (self.key_dim as f32).sqrt().recip()
    }
}

/// One layer. Its *gates* have two numbers for each value head in a row: first each `b`, with
/// `β = sigmoid(b)`, and then each `a`, with `g = −rate · softplus(a + bias)`.
#[derive(Clone, Debug)]
pub struct Recurrence<B: Backend> {
    pub heads: RecurrentHeads,
    /// `[convolution, channels]`. The first row multiplies the token itself, and the next the one
    /// before it.
    pub taps: Matrix<B>,
    /// `[2, value heads]`: the rates, and the biases.
    pub decay: Matrix<B>,
}

/// The gradients that a layer's backward pass finds.
pub struct RecurrentSlopes<B: Backend> {
    pub qkv: Matrix<B>,
    pub gates: Matrix<B>,
    /// In f32, if they were wanted.
    pub taps: Option<Matrix<B>>,
}

/// What a run of a paged batch does with the cache's states. No run reads a slot that another writes.
#[derive(Clone, Debug)]
pub struct Carry {
    pub rows: usize,
    /// The slot that it goes on from. `None` at the start of a sequence.
    pub from: Option<usize>,
    /// In order. The last is after all its rows, and only that one may be to `from`.
    pub saves: Vec<Save>,
}

#[derive(Clone, Copy, Debug)]
pub struct Save {
    /// This many of the run's rows.
    pub after: usize,
    pub slot: usize,
}

/// Consecutive rows of a packed batch, among which nothing branches.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Chunk {
    pub(crate) rows: Range<usize>,
    /// The earlier chunk that it goes on from.
    pub(crate) parent: Option<usize>,
    pub(crate) has_children: bool,
}

impl Layout {
    /// Of a packed batch.
    pub(crate) fn chunks(&self) -> Vec<Chunk> {
        let mut followers = vec![0; self.previous.len()];
        for &row in self.previous.iter().flatten() {
            followers[row] += 1;
        }
        let mut chunks: Vec<Chunk> = Vec::new();
        for (row, &previous) in self.previous.iter().enumerate() {
            let is_straight = previous.is_some_and(|it| it + 1 == row && followers[it] == 1);
            match chunks.last_mut() {
                Some(last) if is_straight && last.rows.len() < CHUNK_TOKENS => last.rows.end += 1,
                _ => {
                    let ending_at = |end| chunks.partition_point(|chunk| chunk.rows.end <= end);
                    let parent = previous.map(ending_at);
                    if let Some(parent) = parent {
                        chunks[parent].has_children = true;
                    }
                    chunks.push(Chunk { rows: row..row + 1, parent, has_children: false });
                }
            }
        }
        chunks
    }

    /// A row of a packed batch, and then the rows before it in its sequence, the latest first.
    pub(crate) fn lineage(&self, row: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(row), |&row| self.previous[row])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Extent, Run};

    #[test]
    fn a_chunk_ends_where_it_is_full_and_where_a_later_run_branches_off() {
        let trunk = Run { rows: 40, context: vec![Extent { slot: 0, len: 40 }] };
        let context = vec![Extent { slot: 0, len: 35 }, Extent { slot: 40, len: 2 }];
        let chunks = Layout::new(&[trunk, Run { rows: 2, context }]).chunks();
        let expected = [
            Chunk { rows: 0..32, parent: None, has_children: true },
            Chunk { rows: 32..35, parent: Some(0), has_children: true },
            Chunk { rows: 35..40, parent: Some(1), has_children: false },
            Chunk { rows: 40..42, parent: Some(1), has_children: false },
        ];
        assert_eq!(chunks, expected);
    }
}
