//! Reads a model's weights onto a device.

use burn::tensor::{Tensor, TensorData};
use rollcage_kernels::{Freezing, Kernels, Norm, Recurrence, RecurrentHeads};

use crate::architecture::{Attention, Linear, Mixer, QueryKeyNorms, Stored, names};
use crate::arrangement::Arrangement;
use crate::checkpoint::{Checkpoint, OpenTensor};
use crate::inventory::Piece;
use crate::transpose::transpose;
use crate::{Architecture, Error};

/// One matrix on the device, with the outputs of several stored layers that have the same inputs.
pub(crate) struct Joined<K: Kernels> {
    pub(crate) parts: Vec<Stored>,
    pub(crate) frozen: K::Frozen,
}

pub(crate) struct NamedNorm<K: Kernels> {
    /// Of its tensor.
    pub(crate) name: String,
    pub(crate) norm: Norm<K>,
}

/// What a mixer has besides its matrices.
pub(crate) enum MixerWeights<K: Kernels> {
    Attention { norms: Option<[NamedNorm<K>; 2]>, sinks: Option<Tensor<K, 1>> },
    Recurrent { recurrence: Recurrence<K>, norm: NamedNorm<K> },
}

/// The weights of one layer.
pub(crate) struct LayerWeights<K: Kernels> {
    linears: Vec<Joined<K>>,
    /// In the order of [`Linear::ALL`], if it has any.
    pub(crate) experts: Vec<K::Experts>,
    pub(crate) mixer: MixerWeights<K>,
    pub(crate) before_mixer: Option<NamedNorm<K>>,
    pub(crate) before_feed: Option<NamedNorm<K>>,
    pub(crate) after_mixer: Option<NamedNorm<K>>,
    pub(crate) after_feed: Option<NamedNorm<K>>,
    pub(crate) after_layer_input: Option<NamedNorm<K>>,
    /// Multiplies the stream as it leaves the layer.
    pub(crate) scale: f32,
    pub(crate) arrangement: Arrangement<K>,
}

impl<K: Kernels> LayerWeights<K> {
    pub(crate) fn linear(&self, linear: Linear) -> &Joined<K> {
        let found = self.linears.iter().find(|joined| joined.parts[0].linear == linear);
        found.expect("a layer has the products that its description needs")
    }
}

/// What makes each layer's own embedding of a token.
pub(crate) struct LayerInputs<K: Kernels> {
    pub(crate) size: usize,
    pub(crate) table: K::Frozen,
    pub(crate) projection: K::Frozen,
    pub(crate) norm: Norm<K>,
}

pub(crate) struct Loader<'a, K: Kernels> {
    pub(crate) checkpoint: Checkpoint,
    pub(crate) architecture: &'a Architecture,
    pub(crate) device: &'a K::Device,
}

/// A reader for [`Kernels::freeze`]. It has one file open at a time, however many experts there are.
fn reader(
    checkpoint: &mut Checkpoint,
    pieces: Vec<Piece>,
) -> impl FnMut(usize) -> Result<TensorData, Error> {
    let mut pieces = pieces.into_iter();
    let mut open: Option<OpenTensor> = None;
    move |most| {
        let mut tensor = match open.take().filter(|tensor| tensor.left > 0) {
            Some(unfinished) => unfinished,
            None => {
                let piece = pieces.next().expect("a device asks for no more than there is");
                checkpoint.tensor(&piece.name, &piece.shape)?
            }
        };
        let values = checkpoint.read_next(&mut tensor, most);
        open = Some(tensor);
        values
    }
}

impl<K: Kernels> Loader<'_, K> {
    /// `None` if no part has one.
    fn bias(&mut self, parts: &[Stored]) -> Result<Option<Vec<f32>>, Error> {
        let mut joined = Vec::new();
        let mut is_biased = false;
        for part in parts {
            let Piece { name, shape } = part.bias();
            if part.is_biased && self.checkpoint.contains(&name) {
                joined.extend(self.checkpoint.read(&name, &shape)?);
                is_biased = true;
            } else {
                joined.resize(joined.len() + part.copies * part.shape[0], 0.0);
            }
        }
        Ok(is_biased.then_some(joined))
    }

    /// How the parts of one product are kept, and the tensors that have their rows.
    fn product(&mut self, parts: &[Stored]) -> Result<(Freezing, Vec<Piece>), Error> {
        let outputs = parts.iter().map(|part| part.copies * part.shape[0]).sum();
        let freezing = Freezing {
            shape: [outputs, parts[0].shape[1]],
            bias: self.bias(parts)?,
            is_nf4: parts[0].is_nf4,
            cap: None,
        };
        Ok((freezing, parts.iter().flat_map(|part| part.pieces(&self.checkpoint)).collect()))
    }

    /// One that is outside the layers.
    fn matrix(&mut self, name: &str, freezing: Freezing) -> Result<K::Frozen, Error> {
        let piece = Piece { name: format!("{name}.weight"), shape: freezing.shape.into() };
        K::freeze(reader(&mut self.checkpoint, vec![piece]), freezing, self.device)
    }

    /// The embedding or the head.
    pub(crate) fn table(&mut self, name: &str) -> Result<K::Frozen, Error> {
        let Architecture { vocab_size, hidden_size, logit_cap: cap, .. } = *self.architecture;
        self.matrix(name, Freezing { cap, ..[vocab_size, hidden_size].into() })
    }

    pub(crate) fn layer_inputs(&mut self) -> Result<Option<LayerInputs<K>>, Error> {
        let model = self.architecture;
        let Some(size) = model.layer_input_size else { return Ok(None) };
        let all = model.layers.len() * size;
        Ok(Some(LayerInputs {
            size,
            table: self.matrix(names::LAYER_EMBEDDING, [model.vocab_size, all].into())?,
            projection: self.matrix(names::LAYER_PROJECTION, [all, model.hidden_size].into())?,
            norm: self.norm(names::LAYER_PROJECTION_NORM, size)?.norm,
        }))
    }

    fn upload<const D: usize>(&self, values: Vec<f32>, shape: [usize; D]) -> Tensor<K, D> {
        Tensor::from_data(TensorData::new(values, shape), self.device)
    }

    /// `change` makes the weights that are used of those that are stored.
    fn changed_norm(
        &mut self,
        name: &str,
        len: usize,
        change: impl FnOnce(Vec<f32>) -> Vec<f32>,
    ) -> Result<NamedNorm<K>, Error> {
        let name = format!("{name}.weight");
        let values = change(self.checkpoint.read(&name, &[len])?);
        let weight = self.upload(values, [len]);
        Ok(NamedNorm { name, norm: Norm { weight, epsilon: self.architecture.norm_epsilon } })
    }

    /// `order` is that of the norm's inputs, if it is not the stored one.
    fn ordered_norm(
        &mut self,
        name: &str,
        len: usize,
        order: Option<Vec<usize>>,
    ) -> Result<NamedNorm<K>, Error> {
        let offset = self.architecture.norm_offset;
        let order = order.unwrap_or_else(|| (0..len).collect());
        self.changed_norm(name, len, |stored| order.iter().map(|&at| stored[at] + offset).collect())
    }

    pub(crate) fn norm(&mut self, name: &str, len: usize) -> Result<NamedNorm<K>, Error> {
        self.ordered_norm(name, len, None)
    }

    fn attention(&mut self, index: usize, attention: &Attention) -> Result<MixerWeights<K>, Error> {
        let model = self.architecture;
        let heads = model.heads_of(attention);
        let mut norms = None;
        if let Some(kind) = attention.query_key_norms {
            let [query_name, key_name] = QueryKeyNorms::NAMES;
            let [queries, keys] = kind.lengths(heads);
            let order = model.ropes[attention.rope].order();
            let key_name = names::in_layer(model.key_source(index), key_name);
            norms = Some([
                self.ordered_norm(&names::in_layer(index, query_name), queries, order.clone())?,
                self.ordered_norm(&key_name, keys, order)?,
            ]);
        }
        let mut sinks = None;
        if attention.has_sinks {
            let values =
                self.checkpoint.read(&names::in_layer(index, names::SINKS), &[heads.query])?;
            sinks = Some(self.upload(values, [heads.query]));
        }
        Ok(MixerWeights::Attention { norms, sinks })
    }

    fn recurrent(&mut self, index: usize, heads: RecurrentHeads) -> Result<MixerWeights<K>, Error> {
        let name = |part: &str| names::in_layer(index, part);
        // The files have each channel's taps together, with the token's own last.
        let shape = [heads.channels(), 1, heads.convolution];
        let mut stored = self.checkpoint.read(&name(names::TAPS), &shape)?;
        stored.chunks_exact_mut(heads.convolution).for_each(<[f32]>::reverse);
        let mut taps = vec![0.0; stored.len()];
        transpose(&stored, heads.convolution, &mut taps);

        let log_rates = self.checkpoint.read(&name(names::LOG_RATES), &[heads.value])?;
        let biases = self.checkpoint.read(&name(names::DECAY_BIASES), &[heads.value])?;
        let decay = log_rates.into_iter().map(f32::exp).chain(biases).collect();
        let recurrence = Recurrence {
            heads,
            taps: self.upload(taps, [heads.convolution, heads.channels()]),
            decay: self.upload(decay, [2, heads.value]),
        };
        let norm = self.changed_norm(&name(names::STATE_NORM), heads.value_dim, |stored| stored)?;
        Ok(MixerWeights::Recurrent { recurrence, norm })
    }

    pub(crate) fn layer(&mut self, index: usize) -> Result<LayerWeights<K>, Error> {
        let model = self.architecture;
        let mut linears = Vec::new();
        let mut experts = Vec::new();
        for parts in model.matrices_of(index).chunk_by(|a, b| a.linear == b.linear) {
            let (freezing, pieces) = self.product(parts)?;
            let next = reader(&mut self.checkpoint, pieces);
            if parts[0].linear.is_of_experts() {
                experts.push(K::freeze_experts(next, parts[0].copies, freezing, self.device)?);
            } else {
                let frozen = K::freeze(next, freezing, self.device)?;
                linears.push(Joined { parts: parts.to_vec(), frozen });
            }
        }

        let layer = &model.layers[index];
        let mixer = match &layer.mixer {
            Mixer::Attention(attention) => self.attention(index, attention)?,
            Mixer::Recurrent { .. } => {
                self.recurrent(index, model.recurrent_heads.expect("a recurrent layer has heads"))?
            }
        };
        let mut scale = 1.0;
        if model.has_layer_scales {
            scale = self.checkpoint.read(&names::in_layer(index, names::LAYER_SCALE), &[1])?[0];
        }
        let mut norm = |part: Option<&str>| {
            part.map(|part| self.norm(&names::in_layer(index, part), model.hidden_size)).transpose()
        };
        Ok(LayerWeights {
            linears,
            experts,
            mixer,
            before_mixer: norm(layer.mixer_norms.before)?,
            before_feed: norm(layer.feed_norms.before)?,
            after_mixer: norm(layer.mixer_norms.after)?,
            after_feed: norm(layer.feed_norms.after)?,
            after_layer_input: norm(model.layer_input_size.map(|_| names::AFTER_LAYER_INPUT))?,
            scale,
            arrangement: Arrangement::new(model, index, self.device),
        })
    }
}
