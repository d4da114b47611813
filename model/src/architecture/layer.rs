//! The parts of a layer.

use rollcage_kernels::{Heads, Nonlinearity};

/// Two branches, each of which adds its result to the residual stream.
#[derive(Clone, Debug, PartialEq)]
pub struct Layer {
    pub(crate) mixer: Mixer,
    pub(crate) mixer_norms: Norms,
    pub(crate) feed: Feed,
    pub(crate) feed_norms: Norms,
}

/// The branch that lets tokens see each other.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Mixer {
    Attention(Attention),
    Recurrent {
        /// One matrix makes the queries, keys, values and output gates, a key head at a time, and
        /// another both gates of the recurrence likewise.
        is_fused: bool,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Attention {
    pub(crate) projections: Projections,
    pub(crate) query_key_norms: Option<QueryKeyNorms>,
    /// Each head of the values has a norm too, without weights.
    pub(crate) normalizes_values: bool,
    /// An index into [`super::Architecture::ropes`].
    pub(crate) rope: usize,
    /// Multiplies the products of queries and keys.
    pub(crate) scale: f32,
    pub(crate) is_windowed: bool,
    /// See [`rollcage_kernels::Attention::sinks`].
    pub(crate) has_sinks: bool,
}

/// Where an attention's queries, keys and values come from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Projections {
    /// A matrix each.
    Apart,
    /// One matrix.
    Fused,
    /// As `Apart`, but each query head is followed by a gate for that head's result.
    Gated,
    /// The keys' matrix also makes the values.
    KeysAsValues,
    /// The keys and values are those of an earlier layer.
    QueriesOnly { source: usize },
}

/// The branch that treats each token alone. Beside experts, the dense part is a shared expert, and
/// has a gate of its own.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Feed {
    pub(crate) nonlinearity: Nonlinearity,
    pub(crate) dense: Option<Dense>,
    pub(crate) experts: Option<Experts>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Dense {
    pub(crate) size: usize,
    /// One matrix makes both the gate and what that multiplies.
    pub(crate) is_fused: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Experts {
    /// Of each.
    pub(crate) size: usize,
    /// See [`rollcage_kernels::Router::renormalizes`].
    pub(crate) renormalizes: bool,
    /// Their names within a layer of a checkpoint, and the router's.
    pub(crate) name: &'static str,
    pub(crate) router: &'static str,
    /// Of the router too.
    pub(crate) has_biases: bool,
    /// Gates alternate with what they multiply, and files of floats have each matrix transposed.
    pub(crate) is_interleaved: bool,
}

/// The norms of a branch's input and of its result, by their names within a layer of a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Norms {
    pub(crate) before: Option<&'static str>,
    pub(crate) after: Option<&'static str>,
}

/// What the norm of queries, and that of keys, takes together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum QueryKeyNorms {
    EachHead,
    AllHeads,
}

impl QueryKeyNorms {
    pub(crate) const NAMES: [&str; 2] = ["self_attn.q_norm", "self_attn.k_norm"];

    pub(crate) fn lengths(self, heads: Heads) -> [usize; 2] {
        match self {
            Self::EachHead => [heads.dim; 2],
            Self::AllHeads => [heads.query * heads.dim, heads.key_value * heads.dim],
        }
    }
}

/// What a layer has to keep of a sequence, to go on with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kept {
    /// The keys and values of every token.
    All,
    /// Those of the tokens in the model's [window](super::Architecture::window).
    Window,
    /// A state, whose size does not grow.
    State,
    /// It reads what another layer keeps.
    Nothing,
}

impl Layer {
    pub fn kept(&self) -> Kept {
        match &self.mixer {
            Mixer::Recurrent { .. } => Kept::State,
            Mixer::Attention(attention) => match attention.projections {
                Projections::QueriesOnly { .. } => Kept::Nothing,
                _ if attention.is_windowed => Kept::Window,
                _ => Kept::All,
            },
        }
    }

    /// Those around its branches, and those of queries and keys.
    pub(crate) fn norm_names(&self) -> impl Iterator<Item = &'static str> {
        let around = [self.mixer_norms, self.feed_norms].map(|norms| [norms.before, norms.after]);
        let inside = match &self.mixer {
            Mixer::Attention(attention) => attention.query_key_norms.map(|_| QueryKeyNorms::NAMES),
            Mixer::Recurrent { .. } => None,
        };
        around.into_iter().flatten().flatten().chain(inside.into_iter().flatten())
    }
}
