//! Each operation in plain burn operations, differentiated by burn. Slow, and easy to believe.

use std::f32::consts::FRAC_2_PI;
use std::ops::Range;

use burn::tensor::activation::{log_softmax, silu, softmax};
use burn::tensor::backend::Backend;
use burn::tensor::{Int, Tensor, TensorData};

use crate::{AdapterLayout, Attention, Heads, Matrix, Nonlinearity, Part, Rotation, Run, Target};

const HIDDEN: f32 = -1e9;

/// An adapter has one site here, and comes with its flat vector as one row.
pub(crate) fn linear<B: Backend>(
    x: Matrix<B>,
    weight: Matrix<B>,
    bias: Option<Matrix<B>>,
    adapter: Option<(&AdapterLayout, Matrix<B>)>,
) -> Matrix<B> {
    let mut y = x.clone().matmul(weight.transpose());
    if let Some(bias) = bias {
        y = y + bias;
    }
    let Some((layout, flat)) = adapter else { return y };
    let factor = |range: &Range<usize>, rows: usize| {
        flat.clone().narrow(1, range.start, range.len()).reshape([rows, range.len() / rows])
    };
    let site = &layout.sites[0];
    for Part { outputs, a, b } in &site.parts {
        let term = x.clone().matmul(factor(a, site.inputs)).matmul(factor(b, layout.rank));
        y = y + term.pad((outputs.start, site.outputs - outputs.end, 0, 0), 0.0) * layout.scale;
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

/// `rotation` has a row for each token.
pub(crate) fn rope<B: Backend>(x: Matrix<B>, rotation: Rotation<B>) -> Matrix<B> {
    let ([tokens, cols], half) = (x.dims(), rotation.cos.dims()[1]);
    let heads = x.reshape([tokens, cols / (2 * half), 2 * half]);
    let (low, high) = (heads.clone().narrow(2, 0, half), heads.narrow(2, half, half));
    let [cos, sin] = [rotation.cos, rotation.sin].map(|angles| angles.unsqueeze_dim::<3>(1));
    let new_low = low.clone() * cos.clone() - high.clone() * sin.clone();
    Tensor::cat(vec![new_low, high * cos + low * sin], 2).reshape([tokens, cols])
}

pub(crate) fn gated<B: Backend>(gate_up: Matrix<B>, nonlinearity: Nonlinearity) -> Matrix<B> {
    let half = gate_up.dims()[1] / 2;
    let gate = gate_up.clone().narrow(1, 0, half);
    let opened = match nonlinearity {
        Nonlinearity::Silu => silu(gate),
        Nonlinearity::GeluTanh => {
            let cube = gate.clone() * gate.clone() * gate.clone();
            let angle = (gate.clone() + cube * 0.044_715) * FRAC_2_PI.sqrt();
            gate * (angle.tanh() + 1.0) * 0.5
        }
    };
    opened * gate_up.narrow(1, half, half)
}

/// Queries, keys and values.
pub(crate) fn split<B: Backend>(qkv: Matrix<B>, heads: Heads) -> [Matrix<B>; 3] {
    heads.columns().map(|columns| qkv.clone().narrow(1, columns.start, columns.len()))
}

/// With a square mask, built from the runs and not from their tiles.
pub(crate) fn attention<B: Backend>(
    qkv: Matrix<B>,
    heads: Heads,
    attention: &Attention<B>,
    window: usize,
    runs: &[Run],
) -> Matrix<B> {
    let [q, k, v] = split(qkv, heads);
    let tokens = q.dims()[0];
    let mut mask = Vec::new();
    for run in runs {
        let slots: Vec<usize> = run.context.iter().flat_map(|e| e.slot..e.slot + e.len).collect();
        for end in slots.len() - run.rows..slots.len() {
            let start = if attention.is_windowed { (end + 1).saturating_sub(window) } else { 0 };
            let seen = &slots[start..=end];
            mask.extend((0..tokens).map(|slot| if seen.contains(&slot) { 0.0 } else { HIDDEN }));
        }
    }
    let mask = Matrix::<B>::from_data(TensorData::new(mask, [tokens, tokens]), &q.device());
    let head_of = |x: &Matrix<B>, head: usize| x.clone().narrow(1, head * heads.dim, heads.dim);
    let outputs = (0..heads.query).map(|head| {
        let shared = head / (heads.query / heads.key_value);
        let scores = head_of(&q, head).matmul(head_of(&k, shared).transpose());
        let mut scores = scores * attention.scale + mask.clone();
        if let Some(sinks) = &attention.sinks {
            let sink = sinks.clone().narrow(0, head, 1).reshape([1, 1]).repeat_dim(0, tokens);
            scores = Tensor::cat(vec![scores, sink], 1);
        }
        softmax(scores, 1).narrow(1, 0, tokens).matmul(head_of(&v, shared))
    });
    Tensor::cat(outputs.collect(), 1)
}

/// What takes a logit out of its target's distribution when it is added, `[targets, vocab]`.
pub(crate) fn bans<B: Backend>(targets: &[Target], vocab: usize, device: &B::Device) -> Matrix<B> {
    let bans = targets.iter().flat_map(|target| {
        (0..vocab as u32).map(|token| match &target.allowed {
            Some(allowed) if allowed.binary_search(&token).is_err() => HIDDEN,
            _ => 0.0,
        })
    });
    Matrix::from_data(TensorData::new(bans.collect(), [targets.len(), vocab]), device)
}

/// `[targets, 1]`
pub(crate) fn temperatures<B: Backend>(targets: &[Target], device: &B::Device) -> Matrix<B> {
    let temperatures = targets.iter().map(|target| target.temperature).collect();
    Matrix::from_data(TensorData::new(temperatures, [targets.len(), 1]), device)
}

pub(crate) fn score<B: Backend>(
    hidden: Matrix<B>,
    head: Matrix<B>,
    targets: &[Target],
) -> Matrix<B> {
    let device = hidden.device();
    let bans = bans(targets, head.dims()[0], &device);
    let tokens = targets.iter().map(|target| target.token as i32).collect();
    let tokens = TensorData::new(tokens, [targets.len(), 1]);
    let tokens = Tensor::<B, 2, Int>::from_data(tokens, &device);

    let logits = hidden.matmul(head.transpose());
    let logprobs = log_softmax(logits / temperatures(targets, &device) + bans, 1);
    let entropy = -(logprobs.clone().exp() * logprobs.clone()).sum_dim(1);
    Tensor::cat(vec![logprobs.gather(1, tokens), entropy], 1)
}
