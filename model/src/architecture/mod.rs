//! The description of a model: what its layers do, with no word of devices.

mod linear;

use rollcage_kernels::{Heads, Nonlinearity};

pub(crate) use self::linear::Linear;
pub use self::linear::Module;
use crate::rope::Rope;

#[derive(Clone, Debug, PartialEq)]
pub struct Architecture {
    pub layers: Vec<Layer>,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    /// Rows of the head, which can be more than the tokenizer has tokens.
    pub vocab_size: usize,
    pub context_length: usize,
    pub heads: Heads,
    /// In a windowed layer, a token sees this many of the latest tokens, itself included.
    pub window: Option<usize>,
    /// Whether the checkpoint says that its weights are bf16.
    pub is_bf16: bool,
    pub(crate) embedding_scale: f32,
    pub(crate) norm_epsilon: f32,
    /// Is added to the stored weights of every norm.
    pub(crate) norm_offset: f32,
    pub(crate) tied_head: bool,
    /// The linear layers that have a bias.
    pub(crate) biased: Vec<Module>,
    /// The layers choose among these.
    pub(crate) ropes: Vec<Rope>,
}

/// Two branches, each of which adds its result to the residual stream.
#[derive(Clone, Debug, PartialEq)]
pub struct Layer {
    pub(crate) mixer: Mixer,
    pub(crate) feed: Feed,
}

/// The branch that lets tokens see each other.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Mixer {
    pub(crate) norms: Norms,
    pub(crate) query_key_norms: Option<QueryKeyNorms>,
    /// An index into [`Architecture::ropes`].
    pub(crate) rope: usize,
    /// Multiplies the products of queries and keys.
    pub(crate) scale: f32,
    pub(crate) is_windowed: bool,
}

/// The branch that treats each token alone.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Feed {
    pub(crate) norms: Norms,
    pub(crate) nonlinearity: Nonlinearity,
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
    /// Those of the tokens in the model's [window](Architecture::window).
    Window,
}

impl Layer {
    pub fn kept(&self) -> Kept {
        if self.mixer.is_windowed { Kept::Window } else { Kept::All }
    }

    pub(crate) fn norm_names(&self) -> impl Iterator<Item = &'static str> {
        let around = [self.mixer.norms, self.feed.norms].map(|norms| [norms.before, norms.after]);
        let inside = self.mixer.query_key_norms.map(|_| QueryKeyNorms::NAMES);
        around.into_iter().flatten().flatten().chain(inside.into_iter().flatten())
    }
}

impl Architecture {
    /// The keys' and values' elements of one token, over all layers.
    pub fn kv_numbers_per_token(&self) -> usize {
        self.layers.len() * 2 * self.heads.key_value * self.heads.dim
    }

    pub fn layers_that_keep(&self, kept: Kept) -> usize {
        self.layers.iter().filter(|layer| layer.kept() == kept).count()
    }

    /// The cosines and sines of one position, over all tables of angles.
    pub fn angles_per_token(&self) -> usize {
        self.ropes.len() * self.heads.dim
    }

    /// The most elements that a layer's optional norms read for one token: those of queries and
    /// keys, and those of a branch's result.
    pub fn extra_norm_inputs(&self) -> usize {
        let of_layer = |Layer { mixer, feed }: &Layer| {
            let qkv = mixer.query_key_norms.map_or(0, |_| self.heads.all() * self.heads.dim);
            let results = mixer.norms.after.iter().chain(&feed.norms.after).count();
            qkv + results * self.hidden_size
        };
        self.layers.iter().map(of_layer).max().unwrap_or(0)
    }

    /// The weights of the blocks' linear layers, and those of the head.
    pub fn matrix_parameters(&self) -> [usize; 2] {
        let block: usize =
            Module::ALL.iter().map(|m| m.shape(self).iter().product::<usize>()).sum();
        [self.layers.len() * block, self.vocab_size * self.hidden_size]
    }

    /// All weights but the norms' and the biases.
    pub fn parameters(&self) -> usize {
        let [blocks, head] = self.matrix_parameters();
        blocks + head * if self.tied_head { 1 } else { 2 }
    }
}
