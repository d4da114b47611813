//! A layer's linear modules, and the products that they are joined in.

use rollcage_kernels::nf4;
use serde::{Deserialize, Serialize};

use super::{Architecture, Attention, Feed, Mixer, Projections, names};

/// The linear layers of a block that an adapter can change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub enum Module {
    #[serde(rename = "q_proj")]
    Query,
    #[serde(rename = "k_proj")]
    Key,
    #[serde(rename = "v_proj")]
    Value,
    #[serde(rename = "qkv_proj")]
    Qkv,
    #[serde(rename = "o_proj")]
    Output,
    #[serde(rename = "in_proj_qkv")]
    RecurrentQkv,
    #[serde(rename = "in_proj_z")]
    RecurrentGate,
    #[serde(rename = "in_proj_qkvz")]
    RecurrentQkvAndGate,
    #[serde(rename = "in_proj_b")]
    Strength,
    #[serde(rename = "in_proj_a")]
    Decay,
    #[serde(rename = "in_proj_ba")]
    StrengthAndDecay,
    #[serde(rename = "out_proj")]
    RecurrentOutput,
    #[serde(rename = "gate_proj")]
    Gate,
    #[serde(rename = "up_proj")]
    Up,
    #[serde(rename = "gate_up_proj")]
    GateUp,
    #[serde(rename = "down_proj")]
    Down,
    #[serde(rename = "shared_expert_gate")]
    SharedGate,
    #[serde(rename = "per_layer_input_gate")]
    InputGate,
    #[serde(rename = "per_layer_projection")]
    InputProjection,
}

impl Module {
    pub(crate) const ATTENTION: [Self; 4] = [Self::Query, Self::Key, Self::Value, Self::Output];
    pub(crate) const FEED_FORWARD: [Self; 3] = [Self::Gate, Self::Up, Self::Down];

    /// The last part of its name in a checkpoint.
    pub fn name(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().into()
    }
}

/// The products of a block. Modules that read the same input are mostly joined in one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Linear {
    Qkv,
    /// These two are a recurrent layer's.
    OutputGate,
    RecurrenceGates,
    Output,
    GateUp,
    Down,
    SharedGate,
    Router,
    ExpertsGateUp,
    ExpertsDown,
    /// These two are the branch of a layer's own embedding.
    InputGate,
    InputProjection,
}

impl Linear {
    pub(crate) const ALL: [Self; 12] = [
        Self::Qkv,
        Self::OutputGate,
        Self::RecurrenceGates,
        Self::Output,
        Self::GateUp,
        Self::Down,
        Self::SharedGate,
        Self::Router,
        Self::ExpertsGateUp,
        Self::ExpertsDown,
        Self::InputGate,
        Self::InputProjection,
    ];

    pub(crate) fn is_of_experts(self) -> bool {
        matches!(self, Self::ExpertsGateUp | Self::ExpertsDown)
    }

    /// The others are tiny, and their errors would reach far.
    fn is_worth_shrinking(self) -> bool {
        self.is_of_experts()
            || matches!(
                self,
                Self::Qkv | Self::OutputGate | Self::Output | Self::GateUp | Self::Down
            )
    }

    /// Its place among the sites of an adapter's layout.
    pub(crate) fn site(self, layer: usize) -> usize {
        layer * Self::ALL.len() + self as usize
    }
}

/// A linear layer as the files have it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Stored {
    pub(crate) layer: usize,
    pub(crate) linear: Linear,
    /// `None` for a router and for experts.
    pub(crate) module: Option<Module>,
    /// The start of its tensors' names.
    pub(crate) name: String,
    /// `[outputs, inputs]`, of each copy.
    pub(crate) shape: [usize; 2],
    /// One for each expert, or else just one.
    pub(crate) copies: usize,
    /// A bias that the files lack is zero, and one that the architecture lacks is left out.
    pub(crate) is_biased: bool,
    pub(crate) is_nf4: bool,
}

impl Stored {
    pub(crate) fn values(&self) -> usize {
        self.copies * self.shape[0] * self.shape[1]
    }
}

/// Collects the matrices of one layer.
struct List<'a> {
    model: &'a Architecture,
    layer: usize,
    all: Vec<Stored>,
}

impl List<'_> {
    fn add_named(&mut self, linear: Linear, name: &str, shape: [usize; 2]) -> &mut Stored {
        let fills_blocks = shape[1].is_multiple_of(nf4::BLOCK);
        self.all.push(Stored {
            layer: self.layer,
            linear,
            module: None,
            name: names::in_layer(self.layer, name),
            shape,
            copies: 1,
            is_biased: false,
            is_nf4: self.model.is_nf4 && linear.is_worth_shrinking() && fills_blocks,
        });
        self.all.last_mut().expect("it was just added")
    }

    /// `within` is what comes before the module's own name.
    fn add(&mut self, linear: Linear, within: &str, module: Module, shape: [usize; 2]) {
        let is_biased = self.model.biased.contains(&module);
        let stored = self.add_named(linear, &format!("{within}{}", module.name()), shape);
        stored.module = Some(module);
        stored.is_biased = is_biased;
    }

    fn attention(&mut self, attention: &Attention) {
        let hidden = self.model.hidden_size;
        let heads = self.model.heads_of(attention);
        let [queries, keys, _] = heads.columns().map(|columns| columns.len());
        let query = (Module::Query, queries);
        let [key, value] = [Module::Key, Module::Value].map(|module| (module, keys));
        let modules = match attention.projections {
            Projections::Apart => vec![query, key, value],
            Projections::Fused => vec![(Module::Qkv, queries + 2 * keys)],
            Projections::Gated => vec![(Module::Query, 2 * queries), key, value],
            Projections::KeysAsValues => vec![query, key],
            Projections::QueriesOnly { .. } => vec![query],
        };
        for (module, outputs) in modules {
            self.add(Linear::Qkv, "self_attn.", module, [outputs, hidden]);
        }
        self.add(Linear::Output, "self_attn.", Module::Output, [hidden, queries]);
    }

    fn recurrent(&mut self, is_fused: bool) {
        let hidden = self.model.hidden_size;
        let heads = self.model.recurrent_heads.expect("a recurrent layer has heads");
        let modules = match is_fused {
            true => vec![
                (Linear::Qkv, Module::RecurrentQkvAndGate, heads.channels() + heads.values()),
                (Linear::RecurrenceGates, Module::StrengthAndDecay, 2 * heads.value),
            ],
            false => vec![
                (Linear::Qkv, Module::RecurrentQkv, heads.channels()),
                (Linear::OutputGate, Module::RecurrentGate, heads.values()),
                (Linear::RecurrenceGates, Module::Strength, heads.value),
                (Linear::RecurrenceGates, Module::Decay, heads.value),
            ],
        };
        for (linear, module, outputs) in modules {
            self.add(linear, "linear_attn.", module, [outputs, hidden]);
        }
        self.add(Linear::Output, "linear_attn.", Module::RecurrentOutput, [hidden, heads.values()]);
    }

    fn feed(&mut self, Feed { dense, experts, .. }: &Feed) {
        let hidden = self.model.hidden_size;
        if let Some(dense) = dense {
            let within = if experts.is_some() { "mlp.shared_expert." } else { "mlp." };
            if dense.is_fused {
                self.add(Linear::GateUp, within, Module::GateUp, [2 * dense.size, hidden]);
            } else {
                self.add(Linear::GateUp, within, Module::Gate, [dense.size, hidden]);
                self.add(Linear::GateUp, within, Module::Up, [dense.size, hidden]);
            }
            self.add(Linear::Down, within, Module::Down, [hidden, dense.size]);
        }
        let Some((experts, routing)) = experts.zip(self.model.routing) else { return };
        if dense.is_some() {
            self.add(Linear::SharedGate, "mlp.", Module::SharedGate, [1, hidden]);
        }
        let router = self.add_named(Linear::Router, experts.router, [routing.experts, hidden]);
        router.is_biased = experts.has_biases;
        for (linear, name, shape) in [
            (Linear::ExpertsGateUp, "gate_up_proj", [2 * experts.size, hidden]),
            (Linear::ExpertsDown, "down_proj", [hidden, experts.size]),
        ] {
            let stored = self.add_named(linear, &format!("{}.{name}", experts.name), shape);
            stored.copies = routing.experts;
            stored.is_biased = experts.has_biases;
        }
    }
}

impl Architecture {
    /// In the order of [`Linear::ALL`], and within a product in that of their outputs.
    pub(crate) fn matrices_of(&self, layer: usize) -> Vec<Stored> {
        let mut list = List { model: self, layer, all: Vec::new() };
        match &self.layers[layer].mixer {
            Mixer::Attention(attention) => list.attention(attention),
            Mixer::Recurrent { is_fused } => list.recurrent(*is_fused),
        }
        list.feed(&self.layers[layer].feed);
        if let Some(size) = self.layer_input_size {
            list.add(Linear::InputGate, "", Module::InputGate, [size, self.hidden_size]);
            list.add(
                Linear::InputProjection,
                "",
                Module::InputProjection,
                [self.hidden_size, size],
            );
        }
        list.all
    }

    /// Of all layers, in their order.
    pub(crate) fn matrices(&self) -> impl Iterator<Item = Stored> {
        (0..self.layers.len()).flat_map(|layer| self.matrices_of(layer))
    }

    /// Those that it has, each once.
    pub fn modules(&self) -> Vec<Module> {
        distinct(self.matrices().filter_map(|stored| stored.module))
    }
}

/// In the order in which they first come.
pub(crate) fn distinct<T: PartialEq>(all: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut distinct = Vec::new();
    for item in all {
        if !distinct.contains(&item) {
            distinct.push(item);
        }
    }
    distinct
}
