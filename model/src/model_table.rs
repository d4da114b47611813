//! Every weight of a model as one [`Table`], in blocks. The first block has all the small tensors,
//! and each of the others is one matrix on a device. It follows from the architecture alone.

use std::ops::Range;

use rollcage_kernels::Freezing;

use crate::architecture::names::{self, EMBEDDING, HEAD};
use crate::architecture::{Linear, Mixer, QueryKeyNorms, Stored};
use crate::checkpoint::Checkpoint;
use crate::inventory::Piece;
use crate::{Architecture, Table};

/// A part of a pass, which reads some of the matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// From tokens to what the first layer reads.
    Entry,
    Layer(usize),
    Head,
}

/// One matrix on a device.
#[derive(Clone, Debug)]
pub(crate) struct Product {
    /// In the table.
    pub(crate) range: Range<usize>,
    /// Experts' matrices follow each other, and it has the rows of them all.
    pub(crate) shape: [usize; 2],
    /// The stored layers whose outputs it has. None if it is outside the layers.
    pub(crate) parts: Vec<Stored>,
    /// Where the bias of each part starts in the table, if it has one.
    pub(crate) biases: Vec<Option<usize>>,
    /// Its tensor, if it is outside the layers.
    name: String,
    stage: Stage,
    cap: Option<f32>,
}

impl Product {
    /// `None` unless it is the experts'.
    pub(crate) fn experts(&self) -> Option<usize> {
        self.parts.first().filter(|part| part.linear.is_of_experts()).map(|part| part.copies)
    }

    pub(crate) fn is_nf4(&self) -> bool {
        self.parts.first().is_some_and(|part| part.is_nf4)
    }

    /// The tensors that have its rows, in order.
    pub(crate) fn pieces(&self, checkpoint: &Checkpoint) -> Vec<Piece> {
        if self.parts.is_empty() {
            return vec![Piece { name: self.name.clone(), shape: self.shape.into() }];
        }
        self.parts.iter().flat_map(|part| part.pieces(checkpoint)).collect()
    }

    /// `small` is the table's first block.
    pub(crate) fn freezing(&self, small: &[f32]) -> Freezing {
        let mut bias = Vec::new();
        for (part, start) in self.parts.iter().zip(&self.biases) {
            let len = part.copies * part.shape[0];
            match start {
                Some(start) => bias.extend(&small[*start..][..len]),
                None => bias.resize(bias.len() + len, 0.0),
            }
        }
        let bias = bias.iter().any(|&value| value != 0.0).then_some(bias);
        Freezing { shape: self.shape, bias, is_nf4: false, cap: self.cap }
    }
}

#[derive(Clone, Debug)]
pub struct ModelTable {
    table: Table,
    /// The length of the first block.
    small: usize,
    /// The embedding comes first, and then any that make the layers' own embeddings.
    pub(crate) products: Vec<Product>,
    /// For each of an adapter's sites, its place among the `products`.
    sites: Vec<usize>,
    pub(crate) head: usize,
}

impl ModelTable {
    pub(crate) const EMBEDDING: usize = 0;
    pub(crate) const LAYER_EMBEDDING: usize = 1;
    pub(crate) const LAYER_PROJECTION: usize = 2;

    pub fn new(model: &Architecture) -> Self {
        let table = small_tensors(model);
        let sites = vec![usize::MAX; model.layers.len() * Linear::ALL.len()];
        let mut all = Self { small: table.values(), table, products: Vec::new(), sites, head: 0 };
        let vocabulary = [model.vocab_size, model.hidden_size];
        all.add_outside(EMBEDDING.into(), vocabulary, Stage::Entry, model.logit_cap);
        if let Some(size) = model.layer_input_size {
            let width = model.layers.len() * size;
            for (name, shape) in [
                (names::LAYER_EMBEDDING, [model.vocab_size, width]),
                (names::LAYER_PROJECTION, [width, model.hidden_size]),
            ] {
                all.add_outside(format!("{name}.weight"), shape, Stage::Entry, None);
            }
        }
        for layer in 0..model.layers.len() {
            for parts in model.matrices_of(layer).chunk_by(|a, b| a.linear == b.linear) {
                all.add_joined(parts);
            }
        }
        if !model.tied_head {
            all.head = all.products.len();
            all.add_outside(HEAD.into(), vocabulary, Stage::Head, model.logit_cap);
        }
        all
    }

    fn add_outside(&mut self, name: String, shape: [usize; 2], stage: Stage, cap: Option<f32>) {
        let start = self.table.values();
        self.table.push(name.clone(), shape.into());
        let range = start..self.table.values();
        let (parts, biases) = Default::default();
        self.products.push(Product { range, shape, parts, biases, name, stage, cap });
    }

    fn add_joined(&mut self, parts: &[Stored]) {
        let start = self.table.values();
        for Stored { name, shape, copies, linear, .. } in parts {
            match linear.is_of_experts() {
                true => self.table.push(name.clone(), vec![*copies, shape[0], shape[1]]),
                false => self.table.push(format!("{name}.weight"), shape.into()),
            }
        }
        let Stored { layer, linear, shape: [_, inputs], .. } = parts[0];
        let bias = |part: &Stored| part.is_biased.then(|| self.place_of(&part.bias().name).start);
        let range = start..self.table.values();
        let product = Product {
            shape: [range.len() / inputs, inputs],
            range,
            parts: parts.into(),
            biases: parts.iter().map(bias).collect(),
            name: String::new(),
            stage: Stage::Layer(layer),
            cap: None,
        };
        self.sites[linear.site(layer)] = self.products.len();
        self.products.push(product);
    }

    pub fn table(&self) -> &Table {
        &self.table
    }

    /// The first block.
    pub fn small(&self) -> Range<usize> {
        0..self.small
    }

    /// The other blocks. A matrix is known by its place among these.
    pub fn matrices(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        self.products.iter().map(|product| product.range.clone())
    }

    /// The matrices that a stage reads.
    pub fn read_by(&self, stage: Stage) -> Vec<usize> {
        if stage == Stage::Head {
            return vec![self.head];
        }
        (0..self.products.len()).filter(|&matrix| self.products[matrix].stage == stage).collect()
    }

    pub(crate) fn matrix_of(&self, layer: usize, linear: Linear) -> usize {
        self.sites[linear.site(layer)]
    }

    pub(crate) fn place_of(&self, name: &str) -> Range<usize> {
        self.table.get(name).expect("the table has every tensor of the model").range.clone()
    }

    /// Each tensor as `checkpoint` names it, with its place in the table. Biases may be absent there.
    pub(crate) fn pieces(&self, checkpoint: &Checkpoint) -> Vec<(Piece, Range<usize>)> {
        let small = self.table.entries().iter().take_while(|entry| entry.range.end <= self.small);
        let small = small.map(|it| Piece { name: it.name.clone(), shape: it.shape.clone() });
        let large = self.products.iter().flat_map(|product| product.pieces(checkpoint));
        let mut end = 0;
        let place = |piece: Piece| {
            let start = end;
            end += piece.shape.iter().product::<usize>();
            (piece, start..end)
        };
        small.chain(large).map(place).collect()
    }

    pub(crate) fn is_bias(&self, place: &Range<usize>) -> bool {
        self.products.iter().any(|product| product.biases.contains(&Some(place.start)))
    }
}

/// A layer's scale is not among them, since transformers does not train it either.
fn small_tensors(model: &Architecture) -> Table {
    let mut table = Table::default();
    let hidden = model.hidden_size;
    for (index, layer) in model.layers.iter().enumerate() {
        let mut norms = Vec::new();
        let mut others = Vec::new();
        for around in [layer.mixer_norms, layer.feed_norms] {
            norms.extend(around.before.into_iter().chain(around.after).map(|name| (name, hidden)));
        }
        norms.extend(model.layer_input_size.map(|_| (names::AFTER_LAYER_INPUT, hidden)));
        match &layer.mixer {
            Mixer::Attention(attention) => {
                let heads = model.heads_of(attention);
                // A layer that reads another's keys has that one's norm for them.
                let own = if model.key_source(index) == index { 2 } else { 1 };
                let lengths = attention.query_key_norms.map(|kind| kind.lengths(heads));
                norms.extend(
                    QueryKeyNorms::NAMES.into_iter().zip(lengths.into_iter().flatten()).take(own),
                );
                others.extend(attention.has_sinks.then(|| (names::SINKS, vec![heads.query])));
            }
            Mixer::Recurrent { .. } => {
                let heads = model.recurrent_heads.expect("a recurrent layer has heads");
                norms.push((names::STATE_NORM, heads.value_dim));
                others.push((names::TAPS, vec![heads.channels(), 1, heads.convolution]));
                others.extend(
                    [names::LOG_RATES, names::DECAY_BIASES].map(|it| (it, vec![heads.value])),
                );
            }
        }
        for (name, len) in norms {
            table.push(format!("{}.weight", names::in_layer(index, name)), vec![len]);
        }
        for (name, shape) in others {
            table.push(names::in_layer(index, name), shape);
        }
        for stored in model.matrices_of(index).iter().filter(|stored| stored.is_biased) {
            let Piece { name, shape } = stored.bias();
            table.push(name, shape);
        }
    }
    if let Some(size) = model.layer_input_size {
        table.push(format!("{}.weight", names::LAYER_PROJECTION_NORM), vec![size]);
    }
    table.push(format!("{}.weight", names::NORM), vec![hidden]);
    table
}
