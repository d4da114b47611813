//! The few operations that take a transformer's time, as an extension of burn.
//!
//! - [`Kernels`] is what a device implements: a forward and a backward for each operation.
//! - [`ops`] wraps them for any back end, with or without autodiff. Models call these.
//! - [`Layout`] says which keys each token attends to, in a packed batch or a paged cache.
//! - [`cpu`] is the vectorised, threaded implementation, and `gpu` the CubeCL one.
//! - [`check`] compares an implementation with the same maths in plain burn operations.
//! - [`peak`] measures what a device can do at best.

mod autodiff;
pub mod check;
pub mod cpu;
mod device;
#[cfg(feature = "gpu")]
pub mod gpu;
mod layout;
pub mod ops;
pub mod peak;
mod reference;

pub use autodiff::Fused;
pub use burn::tensor::Device as DeviceOf;
pub use device::{
    Cut, DEVICE_FAILURE, Derivatives, Draw, Drawn, Heads, Kernels, LinearGrads, Lora, Matrix,
    MemoryPeaks, Ranking, Rotation, Scores, Target, gpu_logit_rows, read,
};
pub use layout::{Extent, Layout, PAGE_TOKENS, Run};
