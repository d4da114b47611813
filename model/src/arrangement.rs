//! Where a layer's products leave columns in another order than the next kernel reads them.

use rollcage_kernels::{Heads, Kernels, RecurrentHeads};

use crate::Architecture;
use crate::architecture::{Attention, Mixer, Projections};

/// The columns that each reader picks. `None` where it reads its input as it is, or there is no such
/// reader.
pub(crate) struct Arrangement<K: Kernels> {
    /// These two are picked from the mixer's first product.
    pub(crate) qkv: Option<K::Columns>,
    pub(crate) output_gate: Option<K::Columns>,
    pub(crate) recurrence_gates: Option<K::Columns>,
    /// The keys and values that later layers read, from `qkv`.
    pub(crate) lent: Option<K::Columns>,
    /// The experts' gates, and then what those multiply.
    pub(crate) experts: Option<K::Columns>,
    /// The shared expert's one gate, for each of the stream's columns.
    pub(crate) shared_gate: Option<K::Columns>,
    /// The layer's own embedding, from those of all layers.
    pub(crate) layer_input: Option<K::Columns>,
}

/// `order` of each of `count` heads, which lie `stride` apart from `first` on.
fn of_heads(first: usize, count: usize, stride: usize, order: &[usize]) -> Vec<usize> {
    (0..count).flat_map(|head| order.iter().map(move |at| first + head * stride + at)).collect()
}

/// For a product whose `parts` of these lengths repeat for each of `count` heads: each part's columns.
fn parts_of_heads<const N: usize>(count: usize, parts: [usize; N]) -> [Vec<usize>; N] {
    let stride = parts.iter().sum();
    let mut end = 0;
    parts.map(|len| {
        end += len;
        of_heads(end - len, count, stride, &Vec::from_iter(0..len))
    })
}

/// Makes lists of columns for a device.
struct Picker<'a, K: Kernels>(&'a K::Device);

impl<K: Kernels> Picker<'_, K> {
    fn pick(&self, sources: impl IntoIterator<Item = usize>, of: usize) -> Option<K::Columns> {
        let sources = Vec::from_iter(sources);
        (!sources.iter().copied().eq(0..of)).then(|| K::columns(&sources, of, self.0))
    }

    /// `turning` is the order of a head's dimensions for the rotation.
    fn attention(
        &self,
        into: &mut Arrangement<K>,
        attention: &Attention,
        heads: Heads,
        turning: &[usize],
    ) {
        let Heads { query, key_value, dim } = heads;
        let straight = Vec::from_iter(0..dim);
        let is_gated = attention.projections == Projections::Gated;
        let query_stride = if is_gated { 2 * dim } else { dim };
        let keys = query * query_stride;
        let has_values = attention.projections != Projections::KeysAsValues;
        let values = if has_values { keys + key_value * dim } else { keys };
        let outputs = values + key_value * dim;
        let qkv = [
            of_heads(0, query, query_stride, turning),
            of_heads(keys, key_value, dim, turning),
            of_heads(values, key_value, dim, &straight),
        ];
        into.qkv = self.pick(qkv.concat(), outputs);
        if is_gated {
            into.output_gate = self.pick(of_heads(dim, query, query_stride, &straight), outputs);
        }
    }

    fn fused_recurrence(&self, into: &mut Arrangement<K>, heads: RecurrentHeads) {
        let values = heads.group() * heads.value_dim;
        let [queries, keys, values, gates] =
            parts_of_heads(heads.key, [heads.key_dim, heads.key_dim, values, values]);
        let outputs = heads.channels() + heads.values();
        into.qkv = self.pick([queries, keys, values].concat(), outputs);
        into.output_gate = self.pick(gates, outputs);
        let gates = parts_of_heads(heads.key, [heads.group(); 2]);
        into.recurrence_gates = self.pick(gates.concat(), 2 * heads.value);
    }
}

impl<K: Kernels> Arrangement<K> {
    pub(crate) fn new(model: &Architecture, index: usize, device: &K::Device) -> Self {
        let picker = Picker::<K>(device);
        let layer = &model.layers[index];
        let interleaved = layer.feed.experts.filter(|experts| experts.is_interleaved);
        let has_shared_expert = layer.feed.experts.is_some() && layer.feed.dense.is_some();
        let own_input =
            |size| picker.pick(index * size..(index + 1) * size, model.layers.len() * size);
        let mut arrangement = Self {
            qkv: None,
            output_gate: None,
            recurrence_gates: None,
            lent: None,
            experts: interleaved
                .and_then(|it| picker.pick(parts_of_heads(it.size, [1, 1]).concat(), 2 * it.size)),
            shared_gate: has_shared_expert
                .then(|| K::columns(&vec![0; model.hidden_size], 1, device)),
            layer_input: model.layer_input_size.and_then(own_input),
        };
        match (&layer.mixer, model.recurrent_heads) {
            (Mixer::Attention(attention), _) => {
                let heads = model.heads_of(attention);
                let turning = model.ropes[attention.rope].order();
                let turning = turning.unwrap_or_else(|| (0..heads.dim).collect());
                picker.attention(&mut arrangement, attention, heads, &turning);
                if model.lends_keys(index) {
                    let [_, keys, values] = heads.columns();
                    arrangement.lent = picker.pick(keys.start..values.end, values.end);
                }
            }
            (Mixer::Recurrent { is_fused: true }, Some(heads)) => {
                picker.fused_recurrence(&mut arrangement, heads);
            }
            (Mixer::Recurrent { .. }, _) => {}
        }
        arrangement
    }
}
