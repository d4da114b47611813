//! The gradients of a few small weights, in plain burn operations on what the kernels have found.
//! Each is one row of f32.

use burn::tensor::activation::sigmoid;
use burn::tensor::{DType, Tensor};

use crate::{Heads, Kernels, Matrix, Recurrence};

/// Below this, a softplus is as good as its own slope, and neither can be told from rounding.
const LEAST_GATE: f32 = -10.0;

/// A sink that rises takes its share from the rest of the softmax, and so from the `output`.
pub(crate) fn of_sinks<K: Kernels>(
    grad: Matrix<K>,
    output: Matrix<K>,
    shares: Matrix<K>,
    heads: Heads,
) -> Matrix<K> {
    let rows = grad.dims()[0];
    let products = grad.cast(DType::F32) * output.cast(DType::F32);
    let overlaps = products.reshape([rows * heads.query, heads.dim]).sum_dim(1);
    -K::bias_gradient(overlaps.reshape([rows, heads.query]) * shares)
}

/// Of the logarithms of a recurrent layer's rates, and of its biases.
pub(crate) fn of_decay<K: Kernels>(
    by_gates: Matrix<K>,
    gates: Matrix<K>,
    layer: &Recurrence<K>,
) -> [Matrix<K>; 2] {
    let heads = layer.heads.value;
    let [by_a, a] = [by_gates, gates].map(|both| both.narrow(1, heads, heads).cast(DType::F32));
    let a: Tensor<K, 2> = (a + layer.decay.clone().narrow(0, 1, 1)).clamp_min(LEAST_GATE);
    let softplus = a.clone().clamp_min(0.0) + (-a.clone().abs()).exp().log1p();
    [by_a.clone() * softplus / sigmoid(a), by_a].map(K::bias_gradient)
}
