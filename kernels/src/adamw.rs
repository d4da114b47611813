//! One step of AdamW, as the kernels take it.

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

/// Values in f32 with the optimizer's state for each. No two of the tensors share memory.
pub struct Optimized<B: Backend> {
    pub parameters: Tensor<B, 1>,
    pub moments: [Tensor<B, 1>; 2],
}

/// With `g` the gradient times `clipping`:
///
/// ```text
/// m ← m + forgetting[0] (g − m)        v ← v + forgetting[1] (g² − v)
/// p ← p − decay p − step_size m / (root_correction √v + epsilon)
/// ```
#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    pub clipping: f32,
    /// `1 − β`
    pub forgetting: [f32; 2],
    pub decay: f32,
    pub step_size: f32,
    pub root_correction: f32,
    pub epsilon: f32,
}
