//! The GPU implementation: CubeCL kernels, which CUDA and wgpu share, and burn's matrix products.
//!
//! Base weights, activations and the KV cache have the [`Precision`] of the device's [`Mode`].
//! Sums, logits, the adapter's gradient and all that a caller makes itself are f32. Sizes reach
//! the kernels at run time, so a new batch compiles nothing.

mod attention;
mod backend;
mod buffer;
#[cfg(feature = "cuda")]
pub mod cuda;
mod head;
mod linear;
mod mode;
mod product;
mod reduce;
mod rowwise;
mod sampling;
#[cfg(feature = "wgpu")]
pub mod wgpu;

use std::path::PathBuf;
use std::sync::Once;

use burn_cubecl::CubeBackend;
use cubecl::config::cache::CacheConfig;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};

pub use self::mode::{Mode, Precision};

/// A GPU back end, without burn's fusion, whose tensors no custom kernel accepts.
pub type Gpu<R> = CubeBackend<R, f32, i32, u8>;

/// A device that is ready for use.
#[derive(Clone, Debug)]
pub struct Card {
    pub name: String,
    /// Unknown where the API does not say.
    pub free_bytes: Option<u64>,
    pub max_buffer_bytes: u64,
    pub mode: Mode,
}

/// Why a device cannot be used, and what to do.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unavailable(String);

/// CubeCL names a compiled kernel by its arguments and not by its code, so each build of the
/// program has a folder of its own. `None` if there is nowhere to write.
fn cache_folder() -> Option<PathBuf> {
    let root = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let root = root.or_else(|| Some(std::env::home_dir()?.join(".cache")))?;
    let built = std::env::current_exe().and_then(std::fs::metadata).ok()?;
    let seconds = built.modified().ok()?.duration_since(std::time::UNIX_EPOCH).ok()?.as_secs();
    let folder = root.join(format!("rollcage/kernels/{seconds}-{}", built.len()));
    std::fs::create_dir_all(&folder).ok().map(|()| folder)
}

/// Has to come before any other use of CubeCL.
#[doc(hidden)]
pub fn configure() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let mut config = CubeClRuntimeConfig::default();
        // Each thread would otherwise get a stream, and each stream a memory pool of its own.
        config.streaming.max_streams = 1;
        let folder = cache_folder();
        config.compilation.cache = folder.clone().map(CacheConfig::File);
        config.autotune.cache = CacheConfig::File(folder.unwrap_or_else(std::env::temp_dir));
        CubeClRuntimeConfig::set(config);
    });
}
