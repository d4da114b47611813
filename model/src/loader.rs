//! Reads a model's weights onto a device.
//!
//! Checkpoints store a fingerprint of all that is read here, in this order. In it, any stored bias
//! comes straight after its own weight.

use burn::tensor::{Tensor, TensorData};
use rollcage_kernels::{Kernels, Norm};

use crate::architecture::{Layer, Linear, QueryKeyNorms};
use crate::checkpoint::Checkpoint;
use crate::{Architecture, Error};

/// The weights of one layer.
pub(crate) struct LayerWeights<K: Kernels> {
    /// In the order of [`Linear::ALL`].
    pub(crate) linears: Vec<K::Frozen>,
    pub(crate) before_mixer: Option<Norm<K>>,
    pub(crate) before_feed: Option<Norm<K>>,
    pub(crate) query_key_norms: Option<[Norm<K>; 2]>,
    pub(crate) after_mixer: Option<Norm<K>>,
    pub(crate) after_feed: Option<Norm<K>>,
}

/// A linear layer as the files have it.
struct Stored {
    name: String,
    shape: [usize; 2],
    /// A bias that the files lack is zero, and one that the architecture lacks is left out.
    is_biased: bool,
}

impl Stored {
    fn bias(&self, checkpoint: &mut Checkpoint) -> Result<Option<Vec<f32>>, Error> {
        let name = format!("{}.bias", self.name);
        checkpoint.contains(&name).then(|| checkpoint.read(&name, &self.shape[..1])).transpose()
    }
}

/// One matrix with the outputs of all the `parts`, which have the same inputs.
fn joined<K: Kernels>(
    checkpoint: &mut Checkpoint,
    parts: &[Stored],
    device: &K::Device,
) -> Result<K::Frozen, Error> {
    let mut biases = Vec::new();
    for part in parts {
        let stored = match part.is_biased {
            true => checkpoint.unhashed(|checkpoint| part.bias(checkpoint))?,
            false => None,
        };
        biases.push(stored);
    }
    let bias = biases.iter().any(Option::is_some).then(|| {
        let or_zeros =
            |(bias, part): (Option<_>, &Stored)| bias.unwrap_or(vec![0.0; part.shape[0]]);
        biases.into_iter().zip(parts).flat_map(or_zeros).collect()
    });

    let mut unread = parts.iter();
    // The part that is being read, its tensor, and how many values are left of that.
    let mut current = None;
    let next = |count: usize| {
        let mut values = Vec::new();
        while values.len() < count {
            let (part, mut tensor, left) = match current.take() {
                Some(current) => current,
                None => {
                    let part: &Stored =
                        unread.next().expect("a device asks for no more than there is");
                    let tensor =
                        checkpoint.tensor(&format!("{}.weight", part.name), &part.shape)?;
                    (part, tensor, part.shape[0] * part.shape[1])
                }
            };
            let wanted = left.min(count - values.len());
            let read = checkpoint.read_next(&mut tensor, wanted)?;
            if values.is_empty() {
                values = read;
            } else {
                values.extend(read);
            }
            if wanted < left {
                current = Some((part, tensor, left - wanted));
            } else {
                part.bias(checkpoint)?;
            }
        }
        Ok(values)
    };
    let outputs = parts.iter().map(|part| part.shape[0]).sum();
    K::freeze_from(next, [outputs, parts[0].shape[1]], bias, device)
}

/// The embedding or the head.
pub(crate) fn table<K: Kernels>(
    checkpoint: &mut Checkpoint,
    name: &str,
    model: &Architecture,
    device: &K::Device,
) -> Result<K::Frozen, Error> {
    let shape = [model.vocab_size, model.hidden_size];
    joined::<K>(checkpoint, &[Stored { name: name.into(), shape, is_biased: false }], device)
}

pub(crate) struct Loader<'a, K: Kernels> {
    pub(crate) checkpoint: Checkpoint,
    pub(crate) architecture: &'a Architecture,
    pub(crate) device: &'a K::Device,
}

impl<K: Kernels> Loader<'_, K> {
    pub(crate) fn norm(&mut self, name: &str, len: usize) -> Result<Norm<K>, Error> {
        let mut values = self.checkpoint.read(&format!("{name}.weight"), &[len])?;
        values.iter_mut().for_each(|value| *value += self.architecture.norm_offset);
        let weight = Tensor::from_data(TensorData::new(values, [len]), self.device);
        Ok(Norm { weight, epsilon: self.architecture.norm_epsilon })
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
            joined::<K>(&mut self.checkpoint, &Vec::from_iter(parts), self.device)
        });
        let linears = linears.collect::<Result<_, _>>()?;

        let Layer { mixer, feed } = &architecture.layers[index];
        let mut norm =
            |part: Option<&str>, len| part.map(|part| self.norm(&name(part), len)).transpose();
        let hidden = architecture.hidden_size;
        let before_mixer = norm(mixer.norms.before, hidden)?;
        let before_feed = norm(feed.norms.before, hidden)?;
        let mut query_key_norms = None;
        if let Some(kind) = mixer.query_key_norms {
            let [query_name, key_name] = QueryKeyNorms::NAMES.map(Some);
            let [queries, keys] = kind.lengths(architecture.heads);
            query_key_norms = norm(query_name, queries)?.zip(norm(key_name, keys)?).map(Into::into);
        }
        Ok(LayerWeights {
            linears,
            before_mixer,
            before_feed,
            query_key_norms,
            after_mixer: norm(mixer.norms.after, hidden)?,
            after_feed: norm(feed.norms.after, hidden)?,
        })
    }
}
