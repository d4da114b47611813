//! Writing a model with an adapter folded into its weights, as a folder that transformers loads.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use half::bf16;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};

use crate::adapter::Site;
use crate::files::{self, CONFIG, STATED_WEIGHTS, WEIGHTS, WEIGHTS_INDEX};
use crate::{Adapter, Error, ModelFiles};

/// One shard is in memory at a time.
const SHARD_BYTES: usize = 1 << 30;

/// The number format of merged weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    F32,
    /// Half the size, but a change below 1/256 of a weight can be rounded away.
    Bf16,
}

impl Precision {
    /// As safetensors and as PyTorch call it.
    fn names(self) -> (Dtype, &'static str) {
        match self {
            Self::F32 => (Dtype::F32, "float32"),
            Self::Bf16 => (Dtype::BF16, "bfloat16"),
        }
    }

    fn encode(self, values: &[f32]) -> Vec<u8> {
        match self {
            Self::F32 => values.iter().flat_map(|value| value.to_le_bytes()).collect(),
            Self::Bf16 => values.iter().flat_map(|&x| bf16::from_f32(x).to_le_bytes()).collect(),
        }
    }
}

type Shard = Vec<(String, Vec<usize>)>;

/// Each shard's file and tensors. Only a tensor that is alone exceeds `limit` values.
fn divide(shapes: BTreeMap<String, Vec<usize>>, limit: usize) -> Vec<(String, Shard)> {
    let (mut shards, mut filled) = (Vec::<Shard>::new(), 0);
    for (name, shape) in shapes {
        let size: usize = shape.iter().product();
        match shards.last_mut() {
            Some(shard) if filled + size <= limit => shard.push((name, shape)),
            _ => {
                shards.push(vec![(name, shape)]);
                filled = 0;
            }
        }
        filled += size;
    }
    let count = shards.len();
    let file = |number| match count {
        1 => WEIGHTS.to_owned(),
        _ => format!("model-{number:05}-of-{count:05}.safetensors"),
    };
    (1..).map(file).zip(shards).collect()
}

fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<(), Error> {
    fs::write(path, contents).map_err(|error| Error::file(path, error))
}

impl Adapter {
    /// Writes `base`, with this adapter's update added, into the existing `folder`.
    pub fn merge(
        &self,
        base: &ModelFiles,
        folder: &Path,
        precision: Precision,
    ) -> Result<(), Error> {
        self.merge_in_shards(base, folder, precision, SHARD_BYTES)
    }

    fn merge_in_shards(
        &self,
        base: &ModelFiles,
        folder: &Path,
        precision: Precision,
        shard_bytes: usize,
    ) -> Result<(), Error> {
        let (mut checkpoint, (dtype, torch_dtype)) = (base.weights()?, precision.names());
        let mut sites = BTreeMap::from_iter(self.shape.sites.iter().map(|site| {
            (format!("model.layers.{}.{}.weight", site.layer, site.module.path()), site)
        }));
        let (mut places, mut total) = (Map::new(), 0);
        let shards = divide(checkpoint.shapes(), 8 * shard_bytes / dtype.bitsize());
        for (file, shard) in &shards {
            let mut tensors = Vec::new();
            for (name, shape) in shard {
                let values = match sites.remove(name) {
                    Some(site) => {
                        let expected = site.module.shape(&base.architecture);
                        self.updated(site, checkpoint.read(name, &expected)?)
                    }
                    None => checkpoint.read(name, shape)?,
                };
                tensors.push(precision.encode(&values));
                places.insert(name.clone(), file.as_str().into());
            }
            total += tensors.iter().map(Vec::len).sum::<usize>();
            let views = shard.iter().zip(&tensors).map(|((name, shape), bytes)| {
                (name, TensorView::new(dtype, shape.clone(), bytes).expect("the shape was read"))
            });
            let (metadata, path) = ([("format".into(), "pt".into())].into(), folder.join(file));
            // Not `serialize_to_file`, whose files only their owner can read.
            let bytes = safetensors::serialize(views, Some(metadata));
            write(&path, bytes.map_err(|error| Error::file(&path, error))?)?;
        }
        if let Some(name) = sites.keys().next() {
            return Err(Error::file(&base.folder, format!("the weights have no tensor `{name}`")));
        }
        if shards.len() > 1 {
            let index = json!({"metadata": {"total_size": total}, "weight_map": places});
            write(&folder.join(WEIGHTS_INDEX), format!("{index:#}\n"))?;
        }

        let mut config: Map<String, Value> = files::read_json(&base.folder.join(CONFIG))?;
        // transformers 5 renamed the key.
        for key in ["torch_dtype", "dtype"] {
            config.insert(key.into(), torch_dtype.into());
        }
        config.insert("tie_word_embeddings".into(), base.architecture.tied_head.into());
        config.shift_remove(STATED_WEIGHTS);
        write(&folder.join(CONFIG), format!("{:#}\n", json!(config)))
    }

    /// `weight` is `[outputs, inputs]`, and the factors are `[inputs, rank]` and `[rank, outputs]`.
    fn updated(&self, site: &Site, mut weight: Vec<f32>) -> Vec<f32> {
        let [a, b] = site.factors.each_ref().map(|factor| &self.values[factor.range.clone()]);
        let ([inputs, rank], [_, outputs]) = (site.factors[0].shape, site.factors[1].shape);
        let (mut rows_of_a, mut update) = (vec![0.0; a.len()], vec![0.0; inputs]);
        crate::peft::transpose(a, rank, &mut rows_of_a);
        let scale = self.shape.settings.scale();
        for (output, row) in weight.chunks_exact_mut(inputs).enumerate() {
            update.fill(0.0);
            for (a, b) in rows_of_a.chunks_exact(inputs).zip(b[output..].iter().step_by(outputs)) {
                update.iter_mut().zip(a).for_each(|(sum, a)| *sum += a * b);
            }
            row.iter_mut().zip(&update).for_each(|(value, sum)| *value += scale * sum);
        }
        weight
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{fingerprint, original};

    #[test]
    #[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
    fn small_shards_hold_the_same_model_as_one_file() {
        let base = original("llama-biased");
        let adapter = Adapter::load(&base.folder.join("adapter"), &base.architecture).unwrap();
        let [whole, split] = [SHARD_BYTES, 50_000].map(|shard_bytes| {
            let folder = tempfile::tempdir().unwrap();
            let folder = folder.path();
            adapter.merge_in_shards(&base, folder, Precision::F32, shard_bytes).unwrap();
            base.copy_tokenizer(folder).unwrap();
            (fingerprint(&ModelFiles::open(folder).unwrap()), files::shards(folder).unwrap().len())
        });
        assert!(whole.0 == split.0 && whole.1 == 1 && split.1 > 3, "{whole:?} {split:?}");
    }
}
