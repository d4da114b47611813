//! Reads a model's weights onto a device.

use burn::tensor::{Tensor, TensorData};
use rollcage_kernels::{Kernels, Norm};

use crate::architecture::{Layer, Linear, QueryKeyNorms};
use crate::checkpoint::Checkpoint;
use crate::{Architecture, Error};

/// A linear layer as the files have it.
#[derive(Clone)]
pub(crate) struct Stored {
    /// Its tensors add `.weight` and `.bias` to this.
    pub(crate) name: String,
    pub(crate) shape: [usize; 2],
    /// A bias that the files lack is zero, and one that the architecture lacks is left out.
    pub(crate) is_biased: bool,
}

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

/// The weights of one layer.
pub(crate) struct LayerWeights<K: Kernels> {
    /// In the order of [`Linear::ALL`].
    pub(crate) linears: Vec<Joined<K>>,
    pub(crate) before_mixer: Option<NamedNorm<K>>,
    pub(crate) before_feed: Option<NamedNorm<K>>,
    pub(crate) query_key_norms: Option<[NamedNorm<K>; 2]>,
    pub(crate) after_mixer: Option<NamedNorm<K>>,
    pub(crate) after_feed: Option<NamedNorm<K>>,
}

pub(crate) struct Loader<'a, K: Kernels> {
    pub(crate) checkpoint: Checkpoint,
    pub(crate) architecture: &'a Architecture,
    pub(crate) device: &'a K::Device,
}

impl<K: Kernels> Loader<'_, K> {
    /// `None` if no part has one.
    fn bias(&mut self, parts: &[Stored]) -> Result<Option<Vec<f32>>, Error> {
        let mut joined = Vec::new();
        let mut is_biased = false;
        for part in parts {
            let name = format!("{}.bias", part.name);
            if part.is_biased && self.checkpoint.contains(&name) {
                joined.extend(self.checkpoint.read(&name, &part.shape[..1])?);
                is_biased = true;
            } else {
                joined.resize(joined.len() + part.shape[0], 0.0);
            }
        }
        Ok(is_biased.then_some(joined))
    }

    fn joined(&mut self, parts: Vec<Stored>) -> Result<Joined<K>, Error> {
        let bias = self.bias(&parts)?;
        let open =
            |part: &Stored| self.checkpoint.tensor(&format!("{}.weight", part.name), &part.shape);
        let mut tensors = parts.iter().map(open).collect::<Result<Vec<_>, _>>()?;
        let next = |most: usize| {
            let unfinished = tensors.iter_mut().find(|tensor| tensor.left > 0);
            let tensor = unfinished.expect("a device asks for no more than there is");
            self.checkpoint.read_next(tensor, most)
        };
        let outputs = parts.iter().map(|part| part.shape[0]).sum();
        let frozen = K::freeze(next, [outputs, parts[0].shape[1]], bias, self.device)?;
        Ok(Joined { parts, frozen })
    }

    /// The embedding or the head.
    pub(crate) fn table(&mut self, name: &str) -> Result<K::Frozen, Error> {
        let shape = [self.architecture.vocab_size, self.architecture.hidden_size];
        Ok(self.joined(vec![Stored { name: name.into(), shape, is_biased: false }])?.frozen)
    }

    pub(crate) fn norm(&mut self, name: &str, len: usize) -> Result<NamedNorm<K>, Error> {
        let name = format!("{name}.weight");
        let mut values = self.checkpoint.read(&name, &[len])?;
        values.iter_mut().for_each(|value| *value += self.architecture.norm_offset);
        let weight = Tensor::from_data(TensorData::new(values, [len]), self.device);
        Ok(NamedNorm { name, norm: Norm { weight, epsilon: self.architecture.norm_epsilon } })
    }

    pub(crate) fn layer(&mut self, index: usize) -> Result<LayerWeights<K>, Error> {
        let architecture = self.architecture;
        let name = |part: &str| format!("model.layers.{index}.{part}");
        let linears = Linear::ALL.iter().map(|linear| {
            let parts = linear.modules().iter().map(|module| Stored {
                name: name(module.path()),
                shape: module.shape(architecture),
                is_biased: architecture.biased.contains(module),
            });
            self.joined(parts.collect())
        });
        let linears = linears.collect::<Result<_, _>>()?;

        let Layer { mixer, feed } = &architecture.layers[index];
        let mut norm =
            |part: Option<&str>, len| part.map(|part| self.norm(&name(part), len)).transpose();
        let mut query_key_norms = None;
        if let Some(kind) = mixer.query_key_norms {
            let [query_name, key_name] = QueryKeyNorms::NAMES.map(Some);
            let [queries, keys] = kind.lengths(architecture.heads);
            query_key_norms = norm(query_name, queries)?.zip(norm(key_name, keys)?).map(Into::into);
        }
        let hidden = architecture.hidden_size;
        Ok(LayerWeights {
            linears,
            before_mixer: norm(mixer.norms.before, hidden)?,
            before_feed: norm(feed.norms.before, hidden)?,
            query_key_norms,
            after_mixer: norm(mixer.norms.after, hidden)?,
            after_feed: norm(feed.norms.after, hidden)?,
        })
    }
}
