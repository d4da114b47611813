//! A layer's linear modules, and the products that they are joined in.

use serde::{Deserialize, Serialize};

use super::Architecture;

/// The linear layers of a transformer block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub enum Module {
    #[serde(rename = "q_proj")]
    Query,
    #[serde(rename = "k_proj")]
    Key,
    #[serde(rename = "v_proj")]
    Value,
    #[serde(rename = "o_proj")]
    Output,
    #[serde(rename = "gate_proj")]
    Gate,
    #[serde(rename = "up_proj")]
    Up,
    #[serde(rename = "down_proj")]
    Down,
}

impl Module {
    pub(crate) const ALL: [Self; 7] =
        [Self::Query, Self::Key, Self::Value, Self::Output, Self::Gate, Self::Up, Self::Down];
    pub(crate) const ATTENTION: [Self; 4] = [Self::Query, Self::Key, Self::Value, Self::Output];
    pub(crate) const FEED_FORWARD: [Self; 3] = [Self::Gate, Self::Up, Self::Down];

    /// Its name within a layer of a checkpoint.
    pub(crate) fn path(self) -> &'static str {
        match self {
            Self::Query => "self_attn.q_proj",
            Self::Key => "self_attn.k_proj",
            Self::Value => "self_attn.v_proj",
            Self::Output => "self_attn.o_proj",
            Self::Gate => "mlp.gate_proj",
            Self::Up => "mlp.up_proj",
            Self::Down => "mlp.down_proj",
        }
    }

    /// `[outputs, inputs]`
    pub(crate) fn shape(self, model: &Architecture) -> [usize; 2] {
        let hidden = model.hidden_size;
        let heads = model.heads;
        match self {
            Self::Query => [heads.query * heads.dim, hidden],
            Self::Key | Self::Value => [heads.key_value * heads.dim, hidden],
            Self::Output => [hidden, heads.query * heads.dim],
            Self::Gate | Self::Up => [model.intermediate_size, hidden],
            Self::Down => [hidden, model.intermediate_size],
        }
    }
}

/// The products of a transformer block. Modules that read the same input are joined in one.
#[derive(Clone, Copy)]
pub(crate) enum Linear {
    Qkv,
    Output,
    GateUp,
    Down,
}

impl Linear {
    pub(crate) const ALL: [Self; 4] = [Self::Qkv, Self::Output, Self::GateUp, Self::Down];

    /// In the order of their outputs.
    pub(crate) fn modules(self) -> &'static [Module] {
        match self {
            Self::Qkv => &[Module::Query, Module::Key, Module::Value],
            Self::Output => &[Module::Output],
            Self::GateUp => &[Module::Gate, Module::Up],
            Self::Down => &[Module::Down],
        }
    }

    /// `[outputs, inputs]`
    pub(crate) fn shape(self, model: &Architecture) -> [usize; 2] {
        let shapes = self.modules().iter().map(|module| module.shape(model));
        shapes.fold([0, 0], |[all, _], [outputs, inputs]| [all + outputs, inputs])
    }

    /// Its place among the sites of an adapter's layout.
    pub(crate) fn site(self, layer: usize) -> usize {
        layer * Self::ALL.len() + self as usize
    }
}
