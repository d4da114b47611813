//! Reads a model's tensors one at a time, or in pieces, so that no whole file is ever in memory.
//!
//! Callers see floats, under the names and in the shapes of a plain language model. `catalog` finds
//! what the files have for each of those, and `decoding` reads what is not stored just so. An
//! `overlay` puts trained weights in their place.

mod catalog;
mod decoding;
mod overlay;
mod random_values;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use burn::tensor::{DType, TensorData};
use bytemuck::pod_collect_to_vec;
use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

pub(crate) use self::catalog::{Entry, plain_name};
use self::decoding::Decoding;
pub(crate) use self::overlay::{Overlay, Segment};
use self::random_values::RandomValues;
use crate::architecture::names::{EMBEDDING, HEAD};
use crate::{Architecture, Error};

/// By each tensor's name. Together they make a model's fingerprint.
pub type TensorDigests = BTreeMap<String, [u8; 32]>;

/// A model's folder that has this file has no weights of its own.
pub(crate) const RANDOM_WEIGHTS: &str = "random-weights";
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub(crate) struct Checkpoint {
    folder: PathBuf,
    tensors: BTreeMap<String, Entry>,
    /// Of each tensor that has been read to its end.
    digests: TensorDigests,
    /// The tensors that have been trained, each with its start in the overlay.
    trained: BTreeMap<String, (Arc<Overlay>, usize)>,
    /// There are no weight files, and each tensor is made up from its name.
    is_random: bool,
}

/// Where a tensor's bytes are.
#[derive(Clone)]
pub(crate) struct Place {
    path: PathBuf,
    /// Of the file's data.
    start: u64,
    pub(crate) info: TensorInfo,
}

/// A tensor's bytes, from its start on.
struct Bytes {
    path: PathBuf,
    file: File,
}

impl Place {
    fn open(&self) -> Result<Bytes, Error> {
        let failed = |error| Error::file(&self.path, error);
        let mut file = File::open(&self.path).map_err(failed)?;
        file.seek(SeekFrom::Start(self.start + self.info.data_offsets.0 as u64)).map_err(failed)?;
        Ok(Bytes { path: self.path.clone(), file })
    }

    pub(crate) fn bytes(&self) -> Result<Vec<u8>, Error> {
        self.open()?.take(self.info.data_offsets.1 - self.info.data_offsets.0)
    }
}

impl Bytes {
    fn take(&mut self, count: usize) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; count];
        self.file.read_exact(&mut bytes).map_err(|error| Error::file(&self.path, error))?;
        Ok(bytes)
    }
}

/// A tensor that is being read.
pub(crate) struct OpenTensor {
    name: String,
    source: Source,
    /// The values that have not been read yet.
    pub(crate) left: usize,
    hasher: blake3::Hasher,
}

enum Source {
    Stored { bytes: Bytes, dtype: DType },
    Decoded(Decoding),
    Random(RandomValues),
    Trained { overlay: Arc<Overlay>, at: usize },
}

impl OpenTensor {
    /// Up to `most` more values, in the type that they are stored in.
    pub(crate) fn next(&mut self, most: usize) -> Result<TensorData, Error> {
        let count = most.min(self.left);
        self.left -= count;
        match &mut self.source {
            Source::Random(values) => Ok(TensorData::new(values.take(count), [count])),
            Source::Stored { bytes, dtype } => {
                Ok(tensor_data(&bytes.take(count * dtype.size())?, *dtype))
            }
            Source::Decoded(decoding) => Ok(TensorData::new(decoding.take(count)?, [count])),
            Source::Trained { overlay, at } => {
                *at += count;
                Ok(tensor_data(&overlay.read(*at - count..*at)?, DType::F32))
            }
        }
    }

    /// Passes over values, without reading them where the files allow that.
    pub(crate) fn skip(&mut self, count: usize) -> Result<(), Error> {
        const PIECE: usize = 1 << 20;
        let left = self.left - count;
        if let Source::Stored { bytes: Bytes { path, file }, dtype } = &mut self.source {
            let distance = (count * dtype.size()) as i64;
            file.seek_relative(distance).map_err(|error| Error::file(path, error))?;
            self.left = left;
        }
        while self.left > left {
            self.next(PIECE.min(self.left - left))?;
        }
        Ok(())
    }
}

impl Checkpoint {
    /// `shards` are the names of the weight files in `folder`.
    pub(crate) fn open(
        folder: &Path,
        shards: BTreeSet<String>,
        model: &Architecture,
        claims_tied_head: bool,
    ) -> Result<Self, Error> {
        let mut places = BTreeMap::new();
        let is_random = folder.join(RANDOM_WEIGHTS).exists();
        for shard in shards.into_iter().filter(|_| !is_random) {
            let path = folder.join(shard);
            let (start, header) = read_header(&path).map_err(|cause| {
                Error::file(&path, format!("{cause}; a model needs complete safetensors weights"))
            })?;
            for (name, info) in header.tensors() {
                places.insert(name, Place { path: path.clone(), start, info: info.clone() });
            }
        }
        let mut tensors = catalog::entries(places, model)?;
        // Of two tied tensors, either may be the one that was saved.
        if claims_tied_head
            && !tensors.contains_key(EMBEDDING)
            && let Some(mut table) = tensors.remove(HEAD)
        {
            if table.stored_name == HEAD && !model.is_wrapped {
                table.stored_name = EMBEDDING.into();
            }
            tensors.insert(EMBEDDING.into(), table);
        }
        let (digests, trained) = Default::default();
        Ok(Self { folder: folder.to_owned(), tensors, digests, trained, is_random })
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// From now on the tensor is read from `overlay`, where it has the values from `start` on. A bias
    /// that the files lack is named as its matrix is.
    pub(crate) fn replace(
        &mut self,
        name: &str,
        shape: &[usize],
        overlay: Arc<Overlay>,
        start: usize,
    ) {
        let matrix = name.strip_suffix(".bias").map(|stem| format!("{stem}.weight"));
        let matrix = matrix.as_deref().or(name.strip_suffix("_bias"));
        if let Some(matrix) = matrix.filter(|_| !self.contains(name))
            && let Some(entry) = self.tensors.get(matrix)
        {
            let stem = entry.stored_name.trim_end_matches(".weight");
            let stored_name = format!("{stem}{}", &name[name.len() - "_bias".len()..]);
            let entry =
                Entry { stored_name, shape: shape.into(), is_transposed: false, ..entry.clone() };
            self.tensors.insert(name.into(), entry);
        }
        self.trained.insert(name.into(), (overlay, start));
    }

    /// Every tensor, by name.
    pub(crate) fn entries(&self) -> &BTreeMap<String, Entry> {
        &self.tensors
    }

    pub(crate) fn read(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>, Error> {
        let mut tensor = self.tensor(name, shape)?;
        self.read_next(&mut tensor, usize::MAX).map(floats)
    }

    /// Whether two tensors of one shape hold the same values.
    pub(crate) fn are_equal(&self, names: [&str; 2], shape: &[usize]) -> Result<bool, Error> {
        const PIECE: usize = 1 << 16;
        let mut first = self.tensor(names[0], shape)?;
        let mut second = self.tensor(names[1], shape)?;
        while first.left > 0 {
            let ours = first.next(PIECE)?;
            let theirs = second.next(PIECE)?;
            let is_copy = ours.dtype == theirs.dtype && ours.as_bytes() == theirs.as_bytes();
            if !is_copy && floats(ours) != floats(theirs) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub(crate) fn tensor(&self, name: &str, shape: &[usize]) -> Result<OpenTensor, Error> {
        let source = match self.trained.get(name).cloned() {
            Some((overlay, at)) => Source::Trained { overlay, at },
            None if self.is_random => Source::Random(RandomValues::new(name, shape)),
            None => self.stored(name, shape)?,
        };
        let left = shape.iter().product();
        Ok(OpenTensor { name: name.into(), source, left, hasher: blake3::Hasher::new() })
    }

    fn stored(&self, name: &str, shape: &[usize]) -> Result<Source, Error> {
        let Some(entry) = self.tensors.get(name) else {
            return Err(Error::file(&self.folder, format!("the weights have no tensor `{name}`")));
        };
        let Entry { stored_name: name, place, .. } = entry;
        if entry.shape != shape {
            let problem =
                format!("`{name}` has shape {:?}, but config.json implies {shape:?}", entry.shape);
            return Err(Error::file(&place.path, problem));
        }
        if let Some(decoding) = Decoding::of(entry)? {
            return Ok(Source::Decoded(decoding));
        }
        let dtype = float_type(name, place.info.dtype);
        let dtype = dtype.map_err(|problem| Error::file(&place.path, problem))?;
        Ok(Source::Stored { bytes: place.open()?, dtype })
    }

    /// As [`OpenTensor::next`], and the values count towards [`Self::digests`].
    pub(crate) fn read_next(
        &mut self,
        tensor: &mut OpenTensor,
        most: usize,
    ) -> Result<TensorData, Error> {
        let values = tensor.next(most)?;
        tensor.hasher.update(values.as_bytes());
        if tensor.left == 0 {
            tensor.hasher.update(values.dtype.name().as_bytes());
            self.digests.insert(tensor.name.clone(), tensor.hasher.finalize().into());
        }
        Ok(values)
    }

    /// Of each tensor that has been read, by name.
    pub(crate) fn digests(self) -> TensorDigests {
        self.digests
    }

    /// A digest of the first values of each weight, which any training changes. It is the same
    /// however the weights are sharded, and after they are widened.
    pub(crate) fn sample(&self) -> Result<String, Error> {
        const VALUES: usize = 4096;
        let mut hasher = blake3::Hasher::new();
        // A tied head may be stored or not.
        let is_weight = |name: &str| name.starts_with("model.") && name.ends_with(".weight");
        for (name, entry) in
            self.tensors.iter().filter(|(name, it)| is_weight(name) && !it.is_outside)
        {
            let values = floats(self.tensor(name, &entry.shape)?.next(VALUES)?);
            hasher.update(bytemuck::cast_slice(&values));
        }
        Ok(hasher.finalize().to_hex()[..32].to_owned())
    }
}

pub(crate) fn read_header(path: &Path) -> Result<(u64, Metadata), Box<dyn std::error::Error>> {
    let mut file = File::open(path)?;
    let mut length = [0; 8];
    file.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES {
        return Err("this is not a safetensors file".into());
    }
    let mut header = vec![0; length as usize];
    file.read_exact(&mut header)?;
    let header: Metadata = serde_json::from_slice(&header)?;
    if file.metadata()?.len() < 8 + length + header.data_len() as u64 {
        return Err("the file is cut short".into());
    }
    Ok((8 + length, header))
}

fn float_type(name: &str, dtype: Dtype) -> Result<DType, String> {
    match dtype {
        Dtype::F32 => Ok(DType::F32),
        Dtype::F16 => Ok(DType::F16),
        Dtype::BF16 => Ok(DType::BF16),
        other => Err(format!(
            "`{name}` is {other:?}; only f32, f16 and bf16 are supported, and FP8 or MXFP4 with their scales"
        )),
    }
}

/// `bytes` need not be aligned.
pub(crate) fn tensor_data(bytes: &[u8], dtype: DType) -> TensorData {
    let shape = [bytes.len() / dtype.size()];
    match dtype {
        DType::F16 => TensorData::new(pod_collect_to_vec::<_, f16>(bytes), shape),
        DType::BF16 => TensorData::new(pod_collect_to_vec::<_, bf16>(bytes), shape),
        _ => TensorData::new(pod_collect_to_vec::<_, f32>(bytes), shape),
    }
}

pub(crate) fn floats(values: TensorData) -> Vec<f32> {
    values.convert::<f32>().into_vec().expect("the values were just converted")
}

pub(crate) fn widen(name: &str, dtype: Dtype, bytes: &[u8]) -> Result<Vec<f32>, String> {
    Ok(floats(tensor_data(bytes, float_type(name, dtype)?)))
}
