//! Each operation in plain burn operations, differentiated by burn. Slow, and easy to believe.

use burn::tensor::activation::{log_softmax, silu, softmax};
use burn::tensor::backend::Backend;
use burn::tensor::{Int, Tensor, TensorData};

use crate::{Heads, Lora, Matrix, Rotation, Run, Target};

const HIDDEN: f32 = -1e9;

pub(crate) fn linear<B: Backend>(
    x: Matrix<B>,
    weight: Matrix<B>,
    bias: Option<Matrix<B>>,
    lora: Option<Lora<B>>,
) -> Matrix<B> {
    let mut y = x.clone().matmul(weight.transpose());
    if let Some(bias) = bias {
        y = y + bias;
    }
    if let Some(Lora { a, b, scale }) = lora {
        y = y + x.matmul(a).matmul(b) * scale;
    }
    y
}

/// `weight` is `[1, len]`.
pub(crate) fn rms_norm<B: Backend>(x: Matrix<B>, weight: Matrix<B>, epsilon: f32) -> Matrix<B> {
    let shape = x.dims();
    let runs = x.reshape([-1, weight.dims()[1] as i32]);
    let rms = ((runs.clone() * runs.clone()).mean_dim(1) + epsilon).sqrt();
    (runs / rms * weight).reshape(shape)
}

pub(crate) fn rope<B: Backend>(x: Matrix<B>, rotation: Rotation<B>) -> Matrix<B> {
    let ([tokens, cols], half) = (x.dims(), rotation.cos.dims()[1]);
    let heads = x.reshape([tokens, cols / (2 * half), 2 * half]);
    let (low, high) = (heads.clone().narrow(2, 0, half), heads.narrow(2, half, half));
    let [cos, sin] = [rotation.cos, rotation.sin].map(|angles| angles.unsqueeze_dim::<3>(1));
    let new_low = low.clone() * cos.clone() - high.clone() * sin.clone();
    Tensor::cat(vec![new_low, high * cos + low * sin], 2).reshape([tokens, cols])
}

pub(crate) fn swiglu<B: Backend>(gate: Matrix<B>, up: Matrix<B>) -> Matrix<B> {
    silu(gate) * up
}

/// With a square mask, built from the runs and not from their tiles.
pub(crate) fn attention<B: Backend>(
    [q, k, v]: [Matrix<B>; 3],
    heads: Heads,
    runs: &[Run],
) -> Matrix<B> {
    let tokens = q.dims()[0];
    let mut mask = Vec::new();
    for run in runs {
        let slots: Vec<usize> = run.context.iter().flat_map(|e| e.slot..e.slot + e.len).collect();
        for end in slots.len() - run.rows..slots.len() {
            mask.extend(
                (0..tokens).map(|slot| if slots[..=end].contains(&slot) { 0.0 } else { HIDDEN }),
            );
        }
    }
    let mask = Matrix::<B>::from_data(TensorData::new(mask, [tokens, tokens]), &q.device());
    let head_of = |x: &Matrix<B>, head: usize| x.clone().narrow(1, head * heads.dim, heads.dim);
    let outputs = (0..heads.query).map(|head| {
        let shared = head / (heads.query / heads.key_value);
        let scores = head_of(&q, head).matmul(head_of(&k, shared).transpose());
        softmax(scores / (heads.dim as f32).sqrt() + mask.clone(), 1).matmul(head_of(&v, shared))
    });
    Tensor::cat(outputs.collect(), 1)
}

pub(crate) fn score<B: Backend>(
    hidden: Matrix<B>,
    head: Matrix<B>,
    targets: &[Target],
) -> Matrix<B> {
    let (device, rows, vocab) = (hidden.device(), targets.len(), head.dims()[0]);
    let mask = targets.iter().flat_map(|target| {
        (0..vocab as u32).map(|token| match &target.allowed {
            Some(allowed) if !allowed.contains(&token) => HIDDEN,
            _ => 0.0,
        })
    });
    let mask = Matrix::<B>::from_data(TensorData::new(mask.collect(), [rows, vocab]), &device);
    let temperatures = targets.iter().map(|target| target.temperature).collect();
    let temperatures = Matrix::<B>::from_data(TensorData::new(temperatures, [rows, 1]), &device);
    let tokens = targets.iter().map(|target| target.token as i32).collect();
    let tokens = Tensor::<B, 2, Int>::from_data(TensorData::new(tokens, [rows, 1]), &device);

    let logprobs = log_softmax(hidden.matmul(head.transpose()) / temperatures + mask, 1);
    let entropy = -(logprobs.clone().exp() * logprobs.clone()).sum_dim(1);
    Tensor::cat(vec![logprobs.gather(1, tokens), entropy], 1)
}
