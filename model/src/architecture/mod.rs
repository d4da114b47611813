//! The description of a model: what its layers do, with no word of devices.
//!
//! - `layer` has a layer's parts, and `linear` its matrices.
//! - `sizes` counts weights, caches and activations.

mod layer;
mod linear;
pub(crate) mod names;
mod sizes;

use rollcage_kernels::{Heads, RecurrentHeads, Routing};

pub(crate) use self::layer::{
    Attention, Dense, Experts, Feed, Mixer, Norms, Projections, QueryKeyNorms,
};
pub use self::layer::{Kept, Layer};
pub use self::linear::Module;
pub(crate) use self::linear::{Linear, Stored, distinct};
pub use self::sizes::Widths;
use crate::rope::Rope;

#[derive(Clone, Debug, PartialEq)]
pub struct Architecture {
    pub layers: Vec<Layer>,
    pub hidden_size: usize,
    /// Rows of the head, which can be more than the tokenizer has tokens.
    pub vocab_size: usize,
    pub context_length: usize,
    /// Of the layers that see all tokens.
    pub heads: Heads,
    /// In a windowed layer, a token sees this many of the latest tokens, itself included.
    pub window: Option<usize>,
    pub(crate) window_heads: Heads,
    /// If some layers are recurrent.
    pub recurrent_heads: Option<RecurrentHeads>,
    /// If some layers have experts.
    pub routing: Option<Routing>,
    /// Whether the checkpoint says that its weights are bf16.
    pub is_bf16: bool,
    /// Whether the layers' large matrices are shrunk as they load.
    pub is_nf4: bool,
    /// Whether the checkpoint holds it within a model that also sees or hears.
    pub is_wrapped: bool,
    /// The rows and columns of FP8 weights that share a scale, if the config says.
    pub(crate) fp8_block: Option<[usize; 2]>,
    pub(crate) embedding_scale: f32,
    /// Multiplies each branch's result.
    pub(crate) branch_scale: f32,
    pub(crate) logit_scale: f32,
    /// Logits are `cap · tanh(logit / cap)`.
    pub(crate) logit_cap: Option<f32>,
    /// Each layer has a third branch, which reads an embedding of this size that is the layer's own.
    pub(crate) layer_input_size: Option<usize>,
    /// Each layer ends by multiplying the stream by a stored number.
    pub(crate) has_layer_scales: bool,
    pub(crate) norm_epsilon: f32,
    /// Is added to the stored weights of every norm, but for a recurrent layer's own.
    pub(crate) norm_offset: f32,
    pub(crate) tied_head: bool,
    /// The linear layers that have a bias.
    pub(crate) biased: Vec<Module>,
    /// The layers choose among these.
    pub(crate) ropes: Vec<Rope>,
}

impl Architecture {
    pub(crate) fn heads_of(&self, attention: &Attention) -> Heads {
        if attention.is_windowed { self.window_heads } else { self.heads }
    }

    /// Of a layer that attends.
    pub(crate) fn attention(&self, layer: usize) -> Option<&Attention> {
        match &self.layers[layer].mixer {
            Mixer::Attention(attention) => Some(attention),
            Mixer::Recurrent { .. } => None,
        }
    }

    /// Each with its layer's index.
    pub(crate) fn attentions_mut(&mut self) -> impl Iterator<Item = (usize, &mut Attention)> {
        self.layers.iter_mut().enumerate().filter_map(|(index, layer)| match &mut layer.mixer {
            Mixer::Attention(attention) => Some((index, attention)),
            Mixer::Recurrent { .. } => None,
        })
    }

    /// The layer whose keys and values this one attends over. Mostly that is itself.
    pub(crate) fn key_source(&self, layer: usize) -> usize {
        match self.attention(layer).map(|attention| attention.projections) {
            Some(Projections::QueriesOnly { source }) => source,
            _ => layer,
        }
    }

    /// Whether a later layer attends over this one's keys and values.
    pub(crate) fn lends_keys(&self, layer: usize) -> bool {
        (layer + 1..self.layers.len()).any(|later| self.key_source(later) == layer)
    }

    /// The names of a layer's tensors other than its matrices and their biases.
    pub(crate) fn small_tensors(&self, index: usize) -> Vec<String> {
        let layer = &self.layers[index];
        let mut names = Vec::from_iter(layer.norm_names().map(|norm| format!("{norm}.weight")));
        let mut more = Vec::new();
        match &layer.mixer {
            Mixer::Attention(attention) => more.extend(attention.has_sinks.then_some(names::SINKS)),
            Mixer::Recurrent { .. } => {
                more.extend([names::TAPS, names::LOG_RATES, names::DECAY_BIASES]);
                names.push(format!("{}.weight", names::STATE_NORM));
            }
        }
        if self.layer_input_size.is_some() {
            names.push(format!("{}.weight", names::AFTER_LAYER_INPUT));
        }
        more.extend(self.has_layer_scales.then_some(names::LAYER_SCALE));
        names.into_iter().chain(more.into_iter().map(String::from)).collect()
    }
}
