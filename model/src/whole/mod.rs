//! The form in which all of a model's weights travel from the trainer to the workers.
//!
//! A version's manifest holds only a [`checksum`] of its values, so its digest is the same however
//! the trainer is sharded, and however a worker has come by it. An [`Index`] lists the files that lead
//! to it: a whole copy, and the `difference` that each later version makes. A worker applies those to
//! its [`HostCopy`]. Within one process, a [`Handover`] takes the place of all that.

mod difference;
mod host_copy;

use std::any::Any;
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde::{Deserialize, Serialize};
use serde_json::json;
use xxhash_rust::xxh3::xxh3_128_with_seed;

pub use self::difference::catch_up;
pub use self::host_copy::HostCopy;
use crate::manifest::{Manifest, serialize};

/// A checksum has a term for each run of this many values of a block, so shards are multiples of it.
pub const GRAIN: usize = 256;

/// What the bytes of some values are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    F32,
    Bf16,
    /// From [`catch_up`], of values in bf16.
    Difference,
}

impl Encoding {
    /// That of a version's matrices. Its small tensors are always f32.
    pub fn of_matrices(is_bf16: bool) -> Self {
        if is_bf16 { Self::Bf16 } else { Self::F32 }
    }

    fn dtype(self) -> Dtype {
        match self {
            Self::F32 => Dtype::F32,
            Self::Bf16 => Dtype::BF16,
            Self::Difference => Dtype::U8,
        }
    }

    /// The bytes of one element.
    pub fn width(self) -> usize {
        self.dtype().bitsize() / 8
    }
}

/// Of the values from `start` on in the table. Those of stretches add up, with wrapping.
pub fn checksum(start: usize, bytes: &[u8], encoding: Encoding) -> u128 {
    let grains = bytes.chunks(GRAIN * encoding.width()).zip((start..).step_by(GRAIN));
    grains.fold(0, |sum, (grain, place)| sum.wrapping_add(xxh3_128_with_seed(grain, place as u64)))
}

/// `base` is the fingerprint of the untrained model.
pub fn manifest(base: &str, checksum: u128) -> Bytes {
    Manifest::write(json!({"base": base, "checksum": format!("{checksum:032x}")}), Vec::new())
}

/// Consecutive values of one block.
pub struct Stretch {
    /// In the table.
    pub start: usize,
    pub encoding: Encoding,
    pub bytes: Vec<u8>,
}

/// A safetensors file, whose tensors are named by their starts.
pub fn write_part(stretches: &[Stretch]) -> Bytes {
    let tensors = stretches.iter().map(|Stretch { start, encoding, bytes }| {
        let view = TensorView::new(encoding.dtype(), vec![bytes.len() / encoding.width()], bytes);
        (start.to_string(), view.expect("the shape fits"))
    });
    serialize(&Vec::from_iter(tensors), None)
}

/// The files that give one version.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Delivery {
    /// The digest of the version that they are a difference from. `None` for a whole copy.
    pub from: Option<String>,
    /// The version's, by which the rollout server knows them.
    pub step: u64,
    pub digest: String,
    pub parts: Vec<String>,
    pub bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Index {
    /// The fingerprint of the untrained model.
    pub base: String,
    pub is_bf16: bool,
    pub whole: Delivery,
    /// Each leads on from the one before. The first may lead up to the whole copy, for the workers
    /// that have the version before it.
    pub differences: Vec<Delivery>,
}

impl Index {
    /// That of the version which it leads to.
    pub fn digest(&self) -> &str {
        &self.differences.last().unwrap_or(&self.whole).digest
    }

    /// What to apply, in order, to a copy that `has` the version with this digest.
    pub fn way_from(&self, has: Option<&str>) -> Vec<&Delivery> {
        let after = |digest: &str| {
            if digest == self.digest() {
                return Some(&self.differences[..0]);
            }
            let next = self.differences.iter().rposition(|it| it.from.as_deref() == Some(digest));
            next.map(|next| &self.differences[next..])
        };
        match has.and_then(after) {
            Some(differences) => differences.iter().collect(),
            None => [&self.whole]
                .into_iter()
                .chain(after(&self.whole.digest).unwrap_or_default())
                .collect(),
        }
    }
}

/// A `Transformer` on some device.
pub type Shared = Arc<dyn Any + Send + Sync>;

/// The newest version, from a trainer to a worker on its own device. They share its memory.
#[derive(Clone, Default)]
pub struct Handover(Arc<Mutex<Option<(String, Shared)>>>);

impl Handover {
    pub fn offer(&self, digest: String, weights: Shared) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some((digest, weights));
    }

    pub fn get(&self, digest: &str) -> Option<Shared> {
        let newest = self.0.lock().unwrap_or_else(PoisonError::into_inner).clone();
        newest.filter(|(own, _)| own == digest).map(|(_, weights)| weights)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_takes_the_shortest_way_and_a_newcomer_the_whole() {
        let delivery = |from: Option<&str>, digest: &str| Delivery {
            from: from.map(Into::into),
            step: 0,
            digest: digest.into(),
            parts: Vec::new(),
            bytes: 0,
        };
        // The gate has taken `c` back.
        let chain = [("a", "b"), ("b", "c"), ("c", "b"), ("b", "d"), ("d", "e")];
        let differences = chain.map(|(from, to)| delivery(Some(from), to)).into();
        let index =
            Index { base: String::new(), is_bf16: true, whole: delivery(None, "b"), differences };
        let way = |has| {
            let name =
                |it: &&Delivery| format!("{}>{}", it.from.as_deref().unwrap_or(""), it.digest);
            Vec::from_iter(index.way_from(has).iter().map(name)).join(" ")
        };
        assert_eq!(way(Some("e")), "");
        assert_eq!(way(Some("b")), "b>d d>e");
        assert_eq!(way(Some("a")), "a>b b>c c>b b>d d>e");
        assert_eq!(way(Some("older")), ">b b>d d>e");
        assert_eq!(way(None), ">b b>d d>e");
    }

    #[test]
    fn a_checksum_is_the_sum_of_its_shards_and_knows_their_order() {
        let bytes = Vec::from_iter((0..2100).map(|at| (at % 251) as u8));
        let (first, second) = bytes.split_at(4 * GRAIN);
        let of = |start, bytes| checksum(start, bytes, Encoding::Bf16);
        assert_eq!(of(7, &bytes), of(7, first).wrapping_add(of(7 + 2 * GRAIN, second)));
        assert_ne!(of(7, first), of(7 + GRAIN, first));
    }
}
