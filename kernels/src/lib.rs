//! The few operations that take a transformer's time, as an extension of burn.
//!
//! - [`Kernels`] is what a device implements: a forward and a backward for each operation.
//! - [`ops`] wraps them for any back end, with or without autodiff. Models call these.
//! - [`AdapterLayout`] says where a LoRA adapter's matrices are in its flat vector.
//! - [`Layout`] says which keys each token attends to, in a packed batch or a paged cache.
//! - [`cpu`] is the vectorised, threaded implementation, and `gpu` the CubeCL one.
//! - [`check`] compares an implementation with the same maths in plain burn operations.
//! - [`peak`] measures what a device can do at best.

mod adapter;
mod autodiff;
pub mod check;
pub mod cpu;
mod device;
mod draw;
#[cfg(feature = "gpu")]
pub mod gpu;
mod gradients;
mod layout;
pub mod ops;
mod parts;
pub mod peak;
mod reference;

pub use adapter::{AdapterLayout, Part, Site};
pub use autodiff::Fused;
pub use burn::tensor::Device as DeviceOf;
pub use device::{
    DEVICE_FAILURE, Kernels, Matrix, MemoryPeaks, PRODUCTS, Projection, REPLAYED_ROWS, Rows,
    Update, gpu_logit_rows, read,
};
pub use draw::{Cut, Derivatives, Draw, Drawn, Ranking, Scores, Target};
pub use layout::{Extent, Layout, PAGE_TOKENS, Run};
pub use parts::{Attention, Heads, Nonlinearity, Norm, Rotary, Rotation};
