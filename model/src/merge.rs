//! Writing a model with an adapter folded into its weights, as a folder that transformers loads.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use half::bf16;
use rollcage_kernels::nf4;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};

use crate::adapter::Site;
use crate::checkpoint::{Checkpoint, Entry};
use crate::family::{QUANTIZATION, TEXT_CONFIG};
use crate::files::{self, CONFIG, PROCESSOR_FILES, STATED_WEIGHTS, WEIGHTS, WEIGHTS_INDEX};
use crate::inventory::Piece;
use crate::transpose::transpose;
use crate::{Adapter, AdapterShape, Error, ModelFiles};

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

type Shard = Vec<(String, Entry)>;

/// Each shard's file and tensors. Only a tensor that is alone exceeds `limit` values.
fn divide(entries: BTreeMap<String, Entry>, limit: usize) -> Vec<(String, Shard)> {
    let (mut shards, mut filled) = (Vec::<Shard>::new(), 0);
    for (name, entry) in entries {
        let size: usize = entry.shape.iter().product();
        match shards.last_mut() {
            Some(shard) if filled + size <= limit => shard.push((name, entry)),
            _ => {
                shards.push(vec![(name, entry)]);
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

/// A tensor that holds rows of one of the layers' matrices.
struct Rows<'a> {
    shape: Vec<usize>,
    /// Among those of the whole matrix, or of all the experts'.
    first: usize,
    is_nf4: bool,
    site: Option<&'a Site>,
}

/// A tensor, ready to be written.
struct Encoded {
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

fn write_config(base: &ModelFiles, folder: &Path, torch_dtype: &str) -> Result<(), Error> {
    let describe = |config: &mut Map<String, Value>| {
        // transformers 5 renamed the key.
        for key in ["torch_dtype", "dtype"] {
            config.insert(key.into(), torch_dtype.into());
        }
        config.insert("tie_word_embeddings".into(), base.architecture.tied_head.into());
        config.shift_remove(STATED_WEIGHTS);
        config.shift_remove(QUANTIZATION);
    };
    let mut config: Map<String, Value> = files::read_json(&base.folder.join(CONFIG))?;
    describe(&mut config);
    if let Some(Value::Object(text)) = config.get_mut(TEXT_CONFIG) {
        describe(text);
    }
    for name in PROCESSOR_FILES.into_iter().filter(|name| base.folder.join(name).exists()) {
        write(&folder.join(name), files::read_text(&base.folder.join(name))?)?;
    }
    write(&folder.join(CONFIG), format!("{:#}\n", json!(config)))
}

impl ModelFiles {
    /// Writes the model as it loads, with any trained weights, into the existing `folder`.
    pub fn save(&self, folder: &Path, precision: Precision) -> Result<(), Error> {
        let shape = AdapterShape::with_sites(&self.architecture, &Default::default(), |_| false);
        Adapter { shape, values: Vec::new() }.merge(self, folder, precision)
    }
}

impl Adapter {
    /// Writes `base`, with this adapter's update added, into the existing `folder`. Weights that are
    /// stored or loaded in few bits are written as the numbers that those stand for.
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
        let mut checkpoint = base.weights()?;
        let (dtype, torch_dtype) = precision.names();
        let mut matrices = self.matrices(base, &checkpoint);
        let mut places = Map::new();
        let mut total = 0;
        let shards = divide(checkpoint.entries().clone(), 8 * shard_bytes / dtype.bitsize());
        for (file, shard) in &shards {
            let mut tensors = Vec::new();
            for (name, entry) in shard {
                let rows = matrices.remove(name);
                let tensor = self.merged(&mut checkpoint, name, entry, rows, precision)?;
                total += tensor.bytes.len();
                places.insert(entry.stored_name.clone(), file.as_str().into());
                tensors.push((&entry.stored_name, tensor));
            }
            let views = tensors.iter().map(|(name, Encoded { dtype, shape, bytes })| {
                (*name, TensorView::new(*dtype, shape.clone(), bytes).expect("the shape was read"))
            });
            let path = folder.join(file);
            // Not `serialize_to_file`, whose files only their owner can read.
            let bytes =
                safetensors::serialize(views, Some([("format".into(), "pt".into())].into()));
            write(&path, bytes.map_err(|error| Error::file(&path, error))?)?;
        }
        if let Some(name) = matrices.keys().next() {
            return Err(Error::file(&base.folder, format!("the weights have no tensor `{name}`")));
        }
        if shards.len() > 1 {
            let index = json!({"metadata": {"total_size": total}, "weight_map": places});
            write(&folder.join(WEIGHTS_INDEX), format!("{index:#}\n"))?;
        }
        write_config(base, folder, torch_dtype)
    }

    /// By the names of their tensors.
    fn matrices(&self, base: &ModelFiles, checkpoint: &Checkpoint) -> BTreeMap<String, Rows<'_>> {
        let mut matrices = BTreeMap::new();
        for stored in base.architecture.matrices() {
            let site = self.shape.sites.iter().find(|site| site.stored.name == stored.name);
            let mut first = 0;
            for Piece { name, shape } in stored.pieces(checkpoint) {
                let rows = shape.iter().product::<usize>() / stored.shape[1];
                matrices.insert(name, Rows { shape, first, is_nf4: stored.is_nf4, site });
                first += rows;
            }
        }
        matrices
    }

    fn merged(
        &self,
        checkpoint: &mut Checkpoint,
        name: &str,
        entry: &Entry,
        rows: Option<Rows>,
        precision: Precision,
    ) -> Result<Encoded, Error> {
        let mut shape = rows.as_ref().map_or(&entry.shape, |rows| &rows.shape).clone();
        if rows.is_none() && !entry.is_of_floats() {
            return Ok(Encoded {
                dtype: entry.place.info.dtype,
                shape,
                bytes: entry.place.bytes()?,
            });
        }
        let mut values = checkpoint.read(name, &shape)?;
        if let Some(Rows { first, is_nf4, site, .. }) = rows {
            if is_nf4 {
                nf4::round(&mut values);
            }
            if let Some(site) = site {
                self.add_update(site, first, &mut values);
            }
        }
        if entry.is_transposed {
            for matrix in values.chunks_exact_mut(shape[1] * shape[2]) {
                let upright = matrix.to_vec();
                transpose(&upright, shape[2], matrix);
            }
            shape.swap(1, 2);
        }
        Ok(Encoded { dtype: precision.names().0, shape, bytes: precision.encode(&values) })
    }

    /// `weights` are the site's rows from `first` on. Each copy's factors are `[inputs, rank]` and
    /// `[rank, outputs]`.
    fn add_update(&self, site: &Site, first: usize, weights: &mut [f32]) {
        let [outputs, inputs] = site.stored.shape;
        let rank = self.shape.settings.rank.get();
        let scale = self.shape.settings.scale();
        let mut rows_of_a = vec![0.0; inputs * rank];
        let mut update = vec![0.0; inputs];
        for (index, row) in (first..).zip(weights.chunks_exact_mut(inputs)) {
            let [a, b] = site.ranges_of(index / outputs).map(|range| &self.values[range]);
            let output = index % outputs;
            if index == first || output == 0 {
                transpose(a, rank, &mut rows_of_a);
            }
            update.fill(0.0);
            for (a, b) in rows_of_a.chunks_exact(inputs).zip(b[output..].iter().step_by(outputs)) {
                update.iter_mut().zip(a).for_each(|(sum, a)| *sum += a * b);
            }
            row.iter_mut().zip(&update).for_each(|(value, sum)| *value += scale * sum);
        }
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
