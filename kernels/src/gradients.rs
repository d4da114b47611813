//! The gradients of a model's own weights, in plain burn operations. They are the defaults of
//! [`Kernels`], which gives their shapes.

use burn::tensor::activation::log_softmax;
use burn::tensor::{DType, IndexingUpdateOp, Tensor, TensorData};

use crate::{Kernels, Matrix, Norm, Target, reference};

/// The rows whose logits exist at once.
const LOGIT_ROWS: usize = 96;

pub(crate) fn of_weight<K: Kernels>(grad: Matrix<K>, x: Matrix<K>) -> Matrix<K> {
    grad.cast(DType::F32).transpose().matmul(x.cast(DType::F32))
}

pub(crate) fn of_bias<K: Kernels>(grad: Matrix<K>) -> Matrix<K> {
    grad.cast(DType::F32).sum_dim(0)
}

pub(crate) fn of_norm<K: Kernels>(grad: Matrix<K>, x: Matrix<K>, norm: &Norm<K>) -> Matrix<K> {
    let [len] = norm.weight.dims();
    let [grad, x] = [grad, x].map(|rows| rows.cast(DType::F32).reshape([-1, len as i32]));
    let rms = (x.clone().square().mean_dim(1) + norm.epsilon).sqrt();
    (grad * x / rms).sum_dim(0)
}

pub(crate) fn of_embedding<K: Kernels>(
    grad: Matrix<K>,
    scale: f32,
    tokens: &[u32],
    vocab: usize,
) -> Matrix<K> {
    let device = grad.device();
    let zeros = Matrix::zeros([vocab, grad.dims()[1]], &device);
    let rows = Tensor::from_ints(tokens, &device);
    zeros.select_assign(0, rows, grad.cast(DType::F32) * scale, IndexingUpdateOp::Add)
}

pub(crate) fn of_head<K: Kernels>(
    grad: Matrix<K>,
    hidden: Matrix<K>,
    head: &K::Frozen,
    targets: &[Target],
) -> Matrix<K> {
    let of_chunk = |(index, targets): (usize, &[Target])| {
        let own_rows = |all: &Matrix<K>| all.clone().narrow(0, index * LOGIT_ROWS, targets.len());
        let hidden = own_rows(&hidden);
        let by_logits = by_logits(own_rows(&grad), K::logits(hidden.clone(), head), targets);
        K::weight_gradient(K::narrowed(by_logits), hidden)
    };
    let chunks = targets.chunks(LOGIT_ROWS).enumerate().map(of_chunk);
    chunks.reduce(Tensor::add).expect("a batch has a target")
}

/// Takes the gradient of each target's log-probability and entropy back to its logits.
fn by_logits<K: Kernels>(grad: Matrix<K>, logits: Matrix<K>, targets: &[Target]) -> Matrix<K> {
    let device = logits.device();
    let [rows, vocab] = logits.dims();
    let temperatures = reference::temperatures(targets, &device);
    let bans = reference::bans(targets, vocab, &device);
    let logprobs = log_softmax(logits / temperatures.clone() + bans, 1);
    let probabilities = logprobs.clone().exp();
    let entropy = -(probabilities.clone() * logprobs.clone()).sum_dim(1);

    let mut chosen = vec![0f32; rows * vocab];
    for (row, target) in targets.iter().enumerate() {
        chosen[row * vocab + target.token as usize] = 1.0;
    }
    let chosen = Matrix::from_data(TensorData::new(chosen, [rows, vocab]), &device);
    let of_logprob = (chosen - probabilities.clone()) * grad.clone().narrow(1, 0, 1);
    let of_entropy = -probabilities * (logprobs + entropy) * grad.narrow(1, 1, 1);
    (of_logprob + of_entropy) / temperatures
}
