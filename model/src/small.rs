//! A model's small tensors on a device, as the kernels read them: norms, sinks, taps and decays.

use std::sync::Arc;

use burn::tensor::{Tensor, TensorData};
use rollcage_kernels::{Kernels, Norm, Recurrence, RecurrentHeads};

use crate::architecture::{Attention, Mixer, QueryKeyNorms, names};
use crate::arrangement::Arrangement;
use crate::{Architecture, ModelTable};

/// Where the values that a kernel reads are in the table, and so where their gradient belongs.
#[derive(Clone)]
pub(crate) struct Places {
    pub(crate) start: usize,
    /// Counted from the start. `None` if they are read as they are stored.
    order: Option<Arc<[usize]>>,
}

impl Places {
    pub(crate) fn straight(start: usize) -> Self {
        Self { start, order: None }
    }

    pub(crate) fn of(&self, index: usize) -> usize {
        self.start + self.order.as_ref().map_or(index, |order| order[index])
    }
}

pub(crate) struct PlacedNorm<K: Kernels> {
    pub(crate) places: Places,
    pub(crate) norm: Norm<K>,
}

/// What a mixer has besides its matrices.
pub(crate) enum MixerWeights<K: Kernels> {
    Attention {
        norms: Option<[PlacedNorm<K>; 2]>,
        sinks: Option<(Tensor<K, 1>, Places)>,
    },
    Recurrent {
        recurrence: Recurrence<K>,
        /// Of the taps, the logarithms of the rates, and the biases.
        places: [Places; 3],
        norm: PlacedNorm<K>,
    },
}

/// What a layer has that no training changes.
pub(crate) struct Fixed<K: Kernels> {
    /// Multiplies the stream as it leaves the layer.
    pub(crate) scale: f32,
    pub(crate) arrangement: Arrangement<K>,
}

pub(crate) struct LayerWeights<K: Kernels> {
    pub(crate) mixer: MixerWeights<K>,
    pub(crate) before_mixer: Option<PlacedNorm<K>>,
    pub(crate) before_feed: Option<PlacedNorm<K>>,
    pub(crate) after_mixer: Option<PlacedNorm<K>>,
    pub(crate) after_feed: Option<PlacedNorm<K>>,
    pub(crate) after_layer_input: Option<PlacedNorm<K>>,
}

pub(crate) struct Small<K: Kernels> {
    /// The table's first block. The matrices' biases are taken from here.
    pub(crate) values: Vec<f32>,
    pub(crate) layers: Vec<LayerWeights<K>>,
    /// Of the projection that goes into the layers' own embeddings.
    pub(crate) layer_input_norm: Option<PlacedNorm<K>>,
    pub(crate) norm: PlacedNorm<K>,
}

impl<K: Kernels> Small<K> {
    pub(crate) fn new(
        values: Vec<f32>,
        model: &Architecture,
        table: &ModelTable,
        device: &K::Device,
    ) -> Self {
        let maker = Maker::<K> { values: &values, model, table, device };
        let layers = (0..model.layers.len()).map(|index| maker.layer(index)).collect();
        let layer_input_norm =
            model.layer_input_size.map(|_| maker.norm(names::LAYER_PROJECTION_NORM, None));
        let norm = maker.norm(names::NORM, None);
        Self { values, layers, layer_input_norm, norm }
    }
}

struct Maker<'a, K: Kernels> {
    values: &'a [f32],
    model: &'a Architecture,
    table: &'a ModelTable,
    device: &'a K::Device,
}

impl<K: Kernels> Maker<'_, K> {
    fn read(&self, name: &str, order: Option<Vec<usize>>) -> (Vec<f32>, Places) {
        let range = self.table.place_of(name);
        let places = Places { start: range.start, order: order.map(Into::into) };
        ((0..range.len()).map(|index| self.values[places.of(index)]).collect(), places)
    }

    fn upload<const D: usize>(&self, values: Vec<f32>, shape: [usize; D]) -> Tensor<K, D> {
        Tensor::from_data(TensorData::new(values, shape), self.device)
    }

    fn norm_with_offset(
        &self,
        name: &str,
        order: Option<Vec<usize>>,
        offset: f32,
    ) -> PlacedNorm<K> {
        let (stored, places) = self.read(&format!("{name}.weight"), order);
        let weight =
            self.upload(stored.iter().map(|value| value + offset).collect(), [stored.len()]);
        PlacedNorm { places, norm: Norm { weight, epsilon: self.model.norm_epsilon } }
    }

    /// `order` is that of the norm's inputs, if it is not the stored one.
    fn norm(&self, name: &str, order: Option<Vec<usize>>) -> PlacedNorm<K> {
        self.norm_with_offset(name, order, self.model.norm_offset)
    }

    fn attention(&self, index: usize, attention: &Attention) -> MixerWeights<K> {
        let [query_name, key_name] = QueryKeyNorms::NAMES;
        let owners = [(index, query_name), (self.model.key_source(index), key_name)];
        let order = self.model.ropes[attention.rope].order();
        let norm = |(layer, name)| self.norm(&names::in_layer(layer, name), order.clone());
        let sinks = || {
            let (values, places) = self.read(&names::in_layer(index, names::SINKS), None);
            let len = values.len();
            (self.upload(values, [len]), places)
        };
        MixerWeights::Attention {
            norms: attention.query_key_norms.map(|_| owners.map(norm)),
            sinks: attention.has_sinks.then(sinks),
        }
    }

    fn recurrent(&self, index: usize, heads: RecurrentHeads) -> MixerWeights<K> {
        let name = |part: &str| names::in_layer(index, part);
        // The files have each channel's taps together, with the token's own last.
        let of_tap =
            |tap| (0..heads.channels()).map(move |it| (it + 1) * heads.convolution - 1 - tap);
        let order = (0..heads.convolution).flat_map(of_tap).collect();
        let (taps, of_taps) = self.read(&name(names::TAPS), Some(order));
        let (log_rates, of_rates) = self.read(&name(names::LOG_RATES), None);
        let (biases, of_biases) = self.read(&name(names::DECAY_BIASES), None);
        let decay = log_rates.into_iter().map(f32::exp).chain(biases).collect();
        MixerWeights::Recurrent {
            recurrence: Recurrence {
                heads,
                taps: self.upload(taps, [heads.convolution, heads.channels()]),
                decay: self.upload(decay, [2, heads.value]),
            },
            places: [of_taps, of_rates, of_biases],
            norm: self.norm_with_offset(&name(names::STATE_NORM), None, 0.0),
        }
    }

    fn layer(&self, index: usize) -> LayerWeights<K> {
        let model = self.model;
        let layer = &model.layers[index];
        let norm =
            |part: Option<&str>| part.map(|part| self.norm(&names::in_layer(index, part), None));
        LayerWeights {
            mixer: match &layer.mixer {
                Mixer::Attention(attention) => self.attention(index, attention),
                Mixer::Recurrent { .. } => self
                    .recurrent(index, model.recurrent_heads.expect("a recurrent layer has heads")),
            },
            before_mixer: norm(layer.mixer_norms.before),
            before_feed: norm(layer.feed_norms.before),
            after_mixer: norm(layer.mixer_norms.after),
            after_feed: norm(layer.feed_norms.after),
            after_layer_input: norm(model.layer_input_size.map(|_| names::AFTER_LAYER_INPUT)),
        }
    }
}
