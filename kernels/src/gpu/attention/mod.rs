//! Tiled attention with an online softmax, so that no square matrix of scores exists.
//!
//! `tile` has the products that all the kernels share; only those know of tensor cores. `packed`
//! launches the kernels of training, `forward` and `backward`; `paged` has those of sampling.

mod backward;
mod forward;
pub(super) mod packed;
mod paged;
mod tile;

pub(super) use self::paged::KvCache;
