//! The GPU implementation: CubeCL kernels, which CUDA and wgpu share, and matrix products.
//!
//! Base weights, activations and the KV cache have the [`Precision`] of the device's [`Mode`].
//! Sums, logits, the adapter's gradient and all that a caller makes itself are f32. Sizes reach
//! the kernels at run time, so a new batch compiles nothing.
//!
//! - `backend` is the way in. `batch` and `adapter` put a pass's inputs on the device.
//! - `linear` takes `product` for many rows and `few_rows` for a decode step, which `replay` records.
//! - `norm`, `rotary`, `attention`, `recurrent`, `gated`, `experts`, `gather`, `columns` and `head`
//!   are the other operations. `gradients` and `adamw` are for weights that are trained.
//! - `tile`, `values`, `reduce` and `directive` are what their kernels share.

mod adamw;
mod adapter;
mod attention;
mod backend;
mod batch;
mod buffer;
mod cache;
mod codes;
mod columns;
#[cfg(feature = "cuda")]
pub mod cuda;
mod directive;
mod experts;
mod few_rows;
mod gated;
mod gather;
mod gradients;
mod head;
mod linear;
mod memory;
mod mode;
mod norm;
mod product;
mod recurrent;
mod reduce;
mod replay;
mod rotary;
mod runtime;
mod tile;
mod values;
mod weight;
#[cfg(feature = "wgpu")]
pub mod wgpu;

use std::sync::Once;

use burn_cubecl::CubeBackend;
use cubecl::config::cache::CacheConfig;
use cubecl::config::memory::PersistentMemory;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};

pub use self::mode::{Mode, Precision};
pub use self::product::{is_trying, pin_product};
use self::runtime::GpuRuntime;

/// A GPU back end, without burn's fusion, whose tensors no custom kernel accepts.
pub type Gpu<R> = CubeBackend<R, f32, i32, u8>;

/// A device that is ready for use.
#[derive(Clone, Debug)]
pub struct Card {
    pub name: String,
    /// Unknown where the API does not say.
    pub memory: Option<CardMemory>,
    pub max_buffer_bytes: u64,
    pub mode: Mode,
}

/// In bytes.
#[derive(Clone, Copy, Debug)]
pub struct CardMemory {
    pub free: u64,
    pub total: u64,
}

/// Why a device cannot be used, and what to do.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unavailable(String);

/// Has to come before any other use of CubeCL.
fn configure() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let mut config = CubeClRuntimeConfig::default();
        // On wgpu, each thread would otherwise get a stream, and each stream buffers of its own.
        config.streaming.max_streams = 1;
        // See `memory`.
        config.memory.persistent_memory = PersistentMemory::Enforced;
        config.compilation.cache = cache::folder().map(|folder| CacheConfig::File(folder.into()));
        CubeClRuntimeConfig::set(config);
    });
}
