//! Reads a model's tensors one at a time, or in pieces, so that no whole file is ever in memory.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::inventory::{EMBEDDING, HEAD};
use crate::random::{RANDOM_WEIGHTS, RandomValues};
use crate::{Error, ModelFiles, files};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub(crate) struct Checkpoint {
    folder: PathBuf,
    /// Each tensor's file, the offset of that file's data, and its place in the data.
    tensors: HashMap<String, (PathBuf, u64, TensorInfo)>,
    hasher: blake3::Hasher,
    /// There are no weight files, and each tensor is made up from its name.
    is_random: bool,
}

/// A tensor that is being read.
pub(crate) enum OpenTensor {
    Stored(StoredTensor),
    Random(RandomValues),
}

pub(crate) struct StoredTensor {
    name: String,
    path: PathBuf,
    file: File,
    dtype: Dtype,
}

impl StoredTensor {
    /// Those of the next `count` values.
    fn next_bytes(&mut self, count: usize) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; count * self.dtype.bitsize() / 8];
        self.file.read_exact(&mut bytes).map_err(|error| Error::file(&self.path, error))?;
        Ok(bytes)
    }

    fn values(&self, bytes: &[u8]) -> Result<Vec<f32>, Error> {
        widen(&self.name, self.dtype, bytes).map_err(|problem| Error::file(&self.path, problem))
    }
}

impl Checkpoint {
    pub(crate) fn open(model: &ModelFiles) -> Result<Self, Error> {
        let folder = &model.folder;
        let mut tensors = HashMap::new();
        let is_random = folder.join(RANDOM_WEIGHTS).exists();
        for shard in files::shards(folder)?.into_iter().filter(|_| !is_random) {
            let path = folder.join(shard);
            let (start, header) = read_header(&path).map_err(|cause| {
                Error::file(&path, format!("{cause}; a model needs complete safetensors weights"))
            })?;
            for (name, info) in header.tensors() {
                tensors.insert(name, (path.clone(), start, info.clone()));
            }
        }
        // Of two tied tensors, either may be the one that was saved.
        if model.claims_tied_head
            && !tensors.contains_key(EMBEDDING)
            && let Some(table) = tensors.remove(HEAD)
        {
            tensors.insert(EMBEDDING.into(), table);
        }
        Ok(Self { folder: folder.to_owned(), tensors, hasher: blake3::Hasher::new(), is_random })
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// Every tensor's shape, by name.
    pub(crate) fn shapes(&self) -> BTreeMap<String, Vec<usize>> {
        self.tensors.iter().map(|(name, (.., info))| (name.clone(), info.shape.clone())).collect()
    }

    pub(crate) fn read(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>, Error> {
        let mut tensor = self.tensor(name, shape)?;
        self.read_next(&mut tensor, shape.iter().product())
    }

    /// What `read` reads does not count towards the fingerprint.
    pub(crate) fn unhashed<T>(&mut self, read: impl FnOnce(&mut Self) -> T) -> T {
        let before = self.hasher.clone();
        let result = read(self);
        self.hasher = before;
        result
    }

    /// Whether two tensors of one shape hold the same values.
    pub(crate) fn are_equal(&mut self, names: [&str; 2], shape: &[usize]) -> Result<bool, Error> {
        const PIECE: usize = 1 << 16;
        let opened = (self.tensor(names[0], shape)?, self.tensor(names[1], shape)?);
        let (OpenTensor::Stored(mut first), OpenTensor::Stored(mut second)) = opened else {
            return Ok(false);
        };
        let total: usize = shape.iter().product();
        for start in (0..total).step_by(PIECE) {
            let count = PIECE.min(total - start);
            let ours = first.next_bytes(count)?;
            let theirs = second.next_bytes(count)?;
            let is_copy = first.dtype == second.dtype && ours == theirs;
            if !is_copy && first.values(&ours)? != second.values(&theirs)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Starts on a tensor, for [`Self::read_next`].
    pub(crate) fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<OpenTensor, Error> {
        if self.is_random {
            self.hasher.update(name.as_bytes());
            return Ok(OpenTensor::Random(RandomValues::new(name, shape)));
        }
        let Some((path, start, info)) = self.tensors.get(name) else {
            return Err(Error::file(&self.folder, format!("the weights have no tensor `{name}`")));
        };
        if info.shape != shape {
            let problem =
                format!("`{name}` has shape {:?}, but config.json implies {shape:?}", info.shape);
            return Err(Error::file(path, problem));
        }
        let mut file = File::open(path).map_err(|error| Error::file(path, error))?;
        let offset = start + info.data_offsets.0 as u64;
        file.seek(SeekFrom::Start(offset)).map_err(|error| Error::file(path, error))?;
        let stored =
            StoredTensor { name: name.into(), path: path.clone(), file, dtype: info.dtype };
        Ok(OpenTensor::Stored(stored))
    }

    /// The tensor's next `count` values.
    pub(crate) fn read_next(
        &mut self,
        tensor: &mut OpenTensor,
        count: usize,
    ) -> Result<Vec<f32>, Error> {
        match tensor {
            OpenTensor::Random(values) => Ok(values.take(count)),
            OpenTensor::Stored(stored) => {
                let bytes = stored.next_bytes(count)?;
                self.hasher.update(&bytes);
                stored.values(&bytes)
            }
        }
    }

    /// A digest of the first values of each weight, which any training changes. It is the same
    /// however the weights are sharded, and after they are widened.
    pub(crate) fn sample(mut self) -> Result<String, Error> {
        const VALUES: usize = 4096;
        let mut hasher = blake3::Hasher::new();
        // A tied head may be stored or not.
        let mut shapes = self.shapes();
        shapes.retain(|name, _| name.starts_with("model.") && name.ends_with(".weight"));
        for (name, shape) in shapes {
            let mut tensor = self.tensor(&name, &shape)?;
            let values = self.read_next(&mut tensor, VALUES.min(shape.iter().product()))?;
            hasher.update(bytemuck::cast_slice(&values));
        }
        Ok(hasher.finalize().to_hex()[..32].to_owned())
    }

    /// Identifies all that has been read.
    pub(crate) fn fingerprint(&self) -> String {
        self.hasher.finalize().to_hex()[..32].to_owned()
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

pub(crate) fn widen(name: &str, dtype: Dtype, bytes: &[u8]) -> Result<Vec<f32>, String> {
    let pairs = bytes.as_chunks().0.iter().copied();
    Ok(match dtype {
        Dtype::F32 => bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
        Dtype::F16 => pairs.map(|pair| f16::from_le_bytes(pair).to_f32()).collect(),
        Dtype::BF16 => pairs.map(|pair| bf16::from_le_bytes(pair).to_f32()).collect(),
        other => {
            return Err(format!("`{name}` is {other:?}; only f32, f16 and bf16 are supported"));
        }
    })
}
