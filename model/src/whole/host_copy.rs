//! A worker's copy of the weights in main memory, where a version is put together while the device
//! goes on with the last.

use std::ops::Range;

use burn::tensor::DType;
use rollcage_kernels::Kernels;
use safetensors::SafeTensors;

use super::{Encoding, checksum, difference, manifest};
use crate::checkpoint::{floats, tensor_data};
use crate::{ModelTable, Transformer};

struct Block {
    range: Range<usize>,
    encoding: Encoding,
    bytes: Vec<u8>,
}

pub struct HostCopy {
    /// The small tensors, and then each matrix.
    blocks: Vec<Block>,
    pub is_bf16: bool,
}

impl HostCopy {
    /// All its values are zero at first.
    pub fn new(table: &ModelTable, is_bf16: bool) -> Self {
        let matrices = table.matrices().map(|range| (range, Encoding::of_matrices(is_bf16)));
        let blocks = [(table.small(), Encoding::F32)].into_iter().chain(matrices);
        let block = |(range, encoding): (Range<usize>, Encoding)| Block {
            bytes: vec![0; range.len() * encoding.width()],
            range,
            encoding,
        };
        Self { blocks: blocks.map(block).collect(), is_bf16 }
    }

    /// Takes in a part of a whole copy, or of a difference.
    pub fn apply(&mut self, part: &[u8]) -> Result<(), String> {
        let part = SafeTensors::deserialize(part).map_err(|error| error.to_string())?;
        for (name, tensor) in part.iter() {
            let mut place = || {
                let start: usize = name.parse().ok()?;
                let block = self.blocks.iter_mut().find(|block| block.range.contains(&start))?;
                let values =
                    &mut block.bytes[(start - block.range.start) * block.encoding.width()..];
                if tensor.dtype() == block.encoding.dtype() {
                    values.get_mut(..tensor.data().len())?.copy_from_slice(tensor.data());
                    return Some(());
                }
                let is_difference = tensor.dtype() == Encoding::Difference.dtype();
                (is_difference && block.encoding == Encoding::Bf16).then_some(())?;
                difference::apply(values, tensor.data())
            };
            place().ok_or(format!("the values from {name} on do not fit this model"))?;
        }
        Ok(())
    }

    /// That of the version which it holds now, if that is one of the model with this fingerprint.
    pub fn digest(&self, base: &str) -> String {
        let sums = self.blocks.iter().map(|it| checksum(it.range.start, &it.bytes, it.encoding));
        blake3::hash(&manifest(base, sums.fold(0, u128::wrapping_add))).to_string()
    }

    /// These weights on the device of `model`, which may be hollow.
    pub fn load<K: Kernels>(&self, model: &Transformer<K>) -> Transformer<K> {
        let (small, matrices) = self.blocks.split_first().expect("the small tensors come first");
        let mut loaded = model.with_small(floats(tensor_data(&small.bytes, DType::F32)));
        let dtype = if self.is_bf16 { DType::BF16 } else { DType::F32 };
        for (matrix, block) in matrices.iter().enumerate() {
            let mut left = &block.bytes[..];
            loaded.fill_from(matrix, |most| {
                let next = left.split_off(..left.len().min(most * dtype.size()));
                tensor_data(next.unwrap_or_default(), dtype)
            });
        }
        loaded
    }
}
