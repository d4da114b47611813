//! How much a model has of weights, of cache, and of activations. Memory plans are made from these.

use rollcage_kernels::nf4;

use super::{Architecture, Kept, Layer, Mixer, Projections, Stored, distinct};

/// Training keeps a state for every so many tokens, where replies are short and branch often.
const TOKENS_PER_STATE: usize = 16;
/// What a GPU finds out about a token for each recurrent head, in floats.
const RECURRENT_FIGURES: usize = 100;

/// The elements that one token has in a layer.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Widths {
    /// The mixer's input, and its result.
    pub qkv: usize,
    pub mixed: usize,
    /// The gated values of the feed-forward branch, over the experts that a token takes.
    pub inner: usize,
    /// What a backward pass needs besides those and the stream.
    pub more_kept: usize,
    /// What lives only while the layer is at work, likewise.
    pub more_passing: usize,
    /// The same in f32, for a pass that is trained.
    pub training_floats: usize,
    /// The products with an adapter's first matrices, each of its rank.
    pub low_rank_products: usize,
}

impl Architecture {
    /// The elements of one token's keys and values, in each layer that keeps them so.
    pub fn kv_numbers_in_layer(&self, kept: Kept) -> usize {
        let heads = match kept {
            Kept::All => self.heads,
            Kept::Window => self.window_heads,
            Kept::State | Kept::Nothing => return 0,
        };
        2 * heads.key_value * heads.dim
    }

    /// The same over all such layers.
    pub fn kv_numbers(&self, kept: Kept) -> usize {
        self.layers_that_keep(kept) * self.kv_numbers_in_layer(kept)
    }

    /// The same over all layers.
    pub fn kv_numbers_per_token(&self) -> usize {
        self.kv_numbers(Kept::All) + self.kv_numbers(Kept::Window)
    }

    /// What the recurrent layers keep of a sequence. It is f32 on every device.
    pub fn state_bytes(&self) -> usize {
        let floats = self.recurrent_heads.map_or(0, |heads| heads.state_floats());
        self.layers_that_keep(Kept::State) * floats * size_of::<f32>()
    }

    fn layers_that_keep(&self, kept: Kept) -> usize {
        self.layers.iter().filter(|layer| layer.kept() == kept).count()
    }

    /// The cosines and sines of one position, over all tables of angles.
    pub fn angles_per_token(&self) -> usize {
        self.ropes.iter().map(|rope| rope.angles_per_token()).sum()
    }

    /// What a token has beside the stream for a whole pass: its layers' own embeddings with what
    /// those are made of, and the keys and values that layers share.
    pub fn carried_width(&self) -> usize {
        let embeddings = 5 * self.layers.len() * self.layer_input_size.unwrap_or(0);
        let lenders = (0..self.layers.len()).filter(|&layer| self.lends_keys(layer));
        let lent = lenders.map(|layer| self.kv_numbers_in_layer(self.layers[layer].kept()));
        embeddings + 3 * lent.sum::<usize>()
    }

    fn mixer_widths(&self, layer: &Layer) -> Widths {
        match &layer.mixer {
            Mixer::Attention(attention) => {
                let heads = self.heads_of(attention);
                let qkv = heads.all() * heads.dim;
                let mixed = heads.query * heads.dim;
                let is_gated = attention.projections == Projections::Gated;
                let gated = if is_gated { 2 * mixed } else { 0 };
                let is_as_made =
                    matches!(attention.projections, Projections::Apart | Projections::Fused)
                        && self.ropes[attention.rope].order().is_none();
                let rearranged = if is_as_made { 0 } else { 3 * (qkv + mixed) };
                Widths {
                    qkv,
                    mixed,
                    more_kept: attention.query_key_norms.map_or(0, |_| qkv) + gated,
                    more_passing: rearranged + gated,
                    ..Widths::default()
                }
            }
            Mixer::Recurrent { is_fused } => {
                let heads = self.recurrent_heads.expect("a recurrent layer has heads");
                let qkv = heads.channels();
                let mixed = heads.values();
                let states = 2 * heads.state_floats() / TOKENS_PER_STATE;
                Widths {
                    qkv,
                    mixed,
                    more_kept: 2 * mixed + 2 * heads.value,
                    more_passing: 4 * mixed + if *is_fused { 3 * (qkv + mixed) } else { 0 },
                    training_floats: 2 * qkv + 3 * mixed + RECURRENT_FIGURES * heads.value + states,
                    ..Widths::default()
                }
            }
        }
    }

    /// Of each layer.
    pub fn widths(&self) -> Vec<Widths> {
        let hidden = self.hidden_size;
        let chosen = self.routing.map_or(0, |routing| routing.chosen);
        let of_layer = |(index, layer): (usize, &Layer)| {
            let mut widths = self.mixer_widths(layer);
            let results = layer.mixer_norms.after.iter().chain(&layer.feed_norms.after).count();
            widths.more_kept += results * hidden;
            widths.inner = layer.feed.dense.map_or(0, |dense| dense.size);
            if let Some((experts, routing)) = layer.feed.experts.zip(self.routing) {
                widths.more_kept += chosen * hidden + routing.experts + 8 * chosen;
                widths.more_passing += chosen * hidden + routing.experts;
                if layer.feed.dense.is_some() {
                    widths.more_kept += 2 * hidden;
                    widths.more_passing += 2 * hidden;
                }
                if experts.is_interleaved {
                    widths.more_passing += 2 * chosen * experts.size;
                }
                widths.inner += chosen * experts.size;
            }
            if let Some(size) = self.layer_input_size {
                widths.more_kept += 2 * hidden + 2 * size;
            }
            let uses = |stored: Stored| if stored.copies > 1 { chosen } else { 1 };
            widths.low_rank_products = self.matrices_of(index).into_iter().map(uses).sum();
            widths
        };
        self.layers.iter().enumerate().map(of_layer).collect()
    }

    /// Of each kind of layer. A pass has idle buffers for each.
    pub fn distinct_widths(&self) -> Vec<Widths> {
        distinct(self.widths())
    }

    /// The weights of the blocks' linear layers that a token goes through, and those of the head.
    pub fn matrix_parameters(&self) -> [usize; 2] {
        let chosen = self.routing.map_or(1, |routing| routing.chosen);
        let used = |stored: Stored| stored.values() / stored.copies * stored.copies.min(chosen);
        [self.matrices().map(used).sum(), self.vocab_size * self.hidden_size]
    }

    /// The weights outside the layers.
    fn tables(&self) -> usize {
        let heads = if self.tied_head { 1 } else { 2 };
        let layer_inputs = self.layers.len() * self.layer_input_size.unwrap_or(0);
        heads * self.vocab_size * self.hidden_size
            + layer_inputs * (self.vocab_size + self.hidden_size)
    }

    /// All weights but the norms' and the biases.
    pub fn parameters(&self) -> usize {
        self.tables() + self.matrices().map(|stored| stored.values()).sum::<usize>()
    }

    /// What those take on a device that gives a weight `each` bytes, unless it is in NF4.
    pub fn weight_bytes(&self, each: usize) -> usize {
        let bytes = |stored: Stored| match stored.is_nf4 {
            true => nf4::bytes(stored.values()),
            false => stored.values() * each,
        };
        self.tables() * each + self.matrices().map(bytes).sum::<usize>()
    }

    /// The weights that a GPU widens for its products with many rows: a matrix of each size.
    pub fn widened_weights(&self) -> usize {
        let matrices = Vec::from_iter(self.matrices().filter(|it| it.is_nf4 && it.copies == 1));
        let products = matrices.chunk_by(|a, b| (a.layer, a.linear) == (b.layer, b.linear));
        let sizes = products.map(|parts| parts.iter().map(Stored::values).sum::<usize>());
        distinct(sizes).iter().sum()
    }

    /// The weights of the largest matrix, where all of a layer's experts count as one.
    pub fn largest_matrix(&self) -> usize {
        let layer_inputs = self.layers.len() * self.layer_input_size.unwrap_or(0);
        let table = self.vocab_size * self.hidden_size.max(layer_inputs);
        self.matrices().map(|stored| stored.values()).fold(table, usize::max)
    }
}
