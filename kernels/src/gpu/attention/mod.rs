//! Tiled attention with an online softmax, so that no square matrix of scores exists.
//!
//! - `tiling` chooses the sizes of each kernel, and `softmax` is what those of a forward pass share.
//! - `packed` launches the kernels of training, `forward` and `backward`.
//! - `paged` has those of sampling, and `pages` deals the cache's pages among their cubes.

mod backward;
mod forward;
pub(super) mod packed;
mod paged;
pub(super) mod pages;
mod softmax;
mod tiling;

pub(super) use self::paged::KvCache;
