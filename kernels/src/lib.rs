//! The few operations that take a transformer's time, as an extension of burn.
//!
//! - [`Kernels`] is what a device implements: a forward and a backward for each operation.
//! - [`ops`] wraps them for any back end, with or without autodiff. Models call these.
//! - [`AdapterLayout`] says where a LoRA adapter's matrices are in its flat vector.
//! - [`Layout`] says which keys each token attends to, in a packed batch or a paged cache.
//! - [`Router`] and [`Recurrence`] describe a mixture of experts and a recurrent layer.
//! - [`nf4`] is the format of weights in four bits.
//! - [`cpu`] is the vectorised, threaded implementation, and `gpu` the CubeCL one.
//! - [`check`] compares an implementation with the same maths in plain burn operations.
//! - [`peak`] measures what a device can do at best.

mod adamw;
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
pub mod nf4;
pub mod ops;
mod parts;
pub mod peak;
mod recurrence;
mod reference;
mod routing;
mod rows;

pub use adamw::{AdamW, Optimized};
pub use adapter::{AdapterLayout, Part, Site};
pub use autodiff::Fused;
pub use burn::tensor::Device as DeviceOf;
pub use device::{
    DEVICE_FAILURE, Decoded, Freezing, Kernels, Loan, Matrix, MemoryPeaks, PRODUCTS, Projection,
    REPLAYED_ROWS, Update, gpu_logit_rows, read, read_data,
};
pub use draw::{Cut, Derivatives, Draw, Drawn, Ranking, Scores, Target};
pub use layout::{Extent, Layout, PAGE_TOKENS, Run};
pub use parts::{Attention, Clamp, Heads, Nonlinearity, Norm, Rotary, Rotation};
pub use recurrence::{Carry, Recurrence, RecurrentHeads, RecurrentSlopes, Save};
pub use routing::{Router, Routing, UNROUTED};
pub use rows::Rows;
