//! The few operations that take a transformer's time, as an extension of burn.
//!
//! - [`Kernels`] is what a device implements: a forward and a backward for each operation.
//! - [`ops`] wraps them for any back end, with or without autodiff. Models call these.
//! - [`Layout`] says which keys each token attends to, in a packed batch or a paged cache.
//! - [`cpu`] is the vectorised, threaded implementation.
//! - [`check`] compares an implementation with the same maths in plain burn operations.

mod autodiff;
pub mod check;
pub mod cpu;
mod device;
mod layout;
pub mod ops;
mod reference;

pub use autodiff::Fused;
pub use device::{
    Cut, Derivatives, Draw, Drawn, Heads, Kernels, LinearGrads, Lora, Matrix, Ranking, Rotation,
    Scores, Target,
};
pub use layout::{Extent, Layout, PAGE_TOKENS, Run};
