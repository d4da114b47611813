//! Each operation in plain burn operations, differentiated by burn. Slow, and easy to believe.

use std::f32::consts::FRAC_2_PI;
use std::ops::Range;

use burn::tensor::activation::{log_softmax, sigmoid, silu, softmax};
use burn::tensor::backend::Backend;
use burn::tensor::{Int, Tensor, TensorData};

use crate::recurrence::LENGTH_EPSILON;
use crate::{AdapterLayout, Attention, Heads, Matrix, Nonlinearity, Part, Recurrence, Run, Target};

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

/// `angles` has a row for each token.
pub(crate) fn rope<B: Backend>(x: Matrix<B>, angles: Matrix<B>) -> Matrix<B> {
    let ([tokens, cols], half) = (x.dims(), angles.dims()[1]);
    let heads = x.reshape([tokens, cols / (2 * half), 2 * half]);
    let (low, high) = (heads.clone().narrow(2, 0, half), heads.narrow(2, half, half));
    let [cos, sin] = [angles.clone().cos(), angles.sin()].map(|wave| wave.unsqueeze_dim::<3>(1));
    let new_low = low.clone() * cos.clone() - high.clone() * sin.clone();
    Tensor::cat(vec![new_low, high * cos + low * sin], 2).reshape([tokens, cols])
}

pub(crate) fn gated<B: Backend>(gate_up: Matrix<B>, nonlinearity: Nonlinearity) -> Matrix<B> {
    let half = gate_up.dims()[1] / 2;
    let gate = gate_up.clone().narrow(1, 0, half);
    let mut up = gate_up.narrow(1, half, half);
    let opened = match nonlinearity {
        Nonlinearity::Silu => silu(gate),
        Nonlinearity::GeluTanh => {
            let cube = gate.clone() * gate.clone() * gate.clone();
            let angle = (gate.clone() + cube * 0.044_715) * FRAC_2_PI.sqrt();
            gate * (angle.tanh() + 1.0) * 0.5
        }
        Nonlinearity::Sigmoid => sigmoid(gate),
        Nonlinearity::Clamped(clamp) => {
            up = up.clamp(-clamp.limit(), clamp.limit()) + 1.0;
            let gate = gate.clamp_max(clamp.limit());
            gate.clone() * sigmoid(gate * clamp.steepness())
        }
    };
    opened * up
}

pub(crate) fn pick<B: Backend>(x: Matrix<B>, sources: &[usize]) -> Matrix<B> {
    Tensor::cat(sources.iter().map(|&column| x.clone().narrow(1, column, 1)).collect(), 1)
}

/// Each row's shares of the experts that `choices` names for it.
pub(crate) fn shares<B: Backend>(
    logits: Matrix<B>,
    choices: &[Vec<usize>],
    renormalizes: bool,
) -> Matrix<B> {
    let of_row = |(row, chosen): (usize, &Vec<usize>)| {
        let logits = logits.clone().narrow(0, row, 1);
        match renormalizes {
            true => softmax(pick(logits, chosen), 1),
            false => pick(softmax(logits, 1), chosen),
        }
    };
    Tensor::cat(choices.iter().enumerate().map(of_row).collect(), 0)
}

/// Every expert takes every row, and the results that were not chosen are dropped. `x` has a row
/// for each pair, or for each token.
pub(crate) fn expert_linear<B: Backend>(
    x: Matrix<B>,
    choices: &[Vec<usize>],
    experts: usize,
    linear: impl Fn(usize, Matrix<B>) -> Matrix<B>,
) -> Matrix<B> {
    let choices = choices.concat();
    let rows = x.dims()[0];
    let results = Tensor::cat((0..experts).map(|expert| linear(expert, x.clone())).collect(), 0);
    let place = |(pair, expert): (usize, &usize)| expert * rows + pair * rows / choices.len();
    let places = Vec::from_iter(choices.iter().enumerate().map(place).map(|at| at as i32));
    results.select(0, Tensor::from_ints(&places[..], &x.device()))
}

pub(crate) fn mix<B: Backend>(pairs: Matrix<B>, shares: Matrix<B>) -> Matrix<B> {
    let [rows, chosen] = shares.dims();
    let cols = pairs.dims()[1];
    let weighted = pairs.reshape([rows, chosen, cols]) * shares.unsqueeze_dim::<3>(2);
    weighted.sum_dim(1).reshape([rows, cols])
}

/// Token by token. `previous` has the row before each row.
pub(crate) fn recur<B: Backend>(
    qkv: Matrix<B>,
    gates: Matrix<B>,
    layer: &Recurrence<B>,
    previous: &[Option<usize>],
) -> Matrix<B> {
    let heads = layer.heads;
    let line = |matrix: &Matrix<B>, row: usize| matrix.clone().narrow(0, row, 1);
    // `[value heads, 1, key_dim]`
    let unit_heads = |x: Matrix<B>| {
        let x = x.reshape([heads.key, 1, heads.key_dim]);
        let length = ((x.clone() * x.clone()).sum_dim(2) + LENGTH_EPSILON).sqrt();
        Tensor::cat(vec![x / length; heads.group()], 1).reshape([heads.value, 1, heads.key_dim])
    };
    let zeros = Tensor::zeros([heads.value, heads.key_dim, heads.value_dim], &qkv.device());
    let mut states: Vec<Tensor<B, 3>> = Vec::new();
    let mut outputs = Vec::new();
    for (row, before) in previous.iter().enumerate() {
        let lineage = std::iter::successors(Some(row), |&row| previous[row]);
        let terms = (0..heads.convolution).zip(lineage);
        let terms = terms.map(|(tap, source)| line(&layer.taps, tap) * line(&qkv, source));
        let opened = silu(terms.reduce(Tensor::add).expect("there is a tap"));
        let query = unit_heads(opened.clone().narrow(1, 0, heads.keys())) * heads.query_length();
        let key = unit_heads(opened.clone().narrow(1, heads.keys(), heads.keys()));
        let value = opened.narrow(1, 2 * heads.keys(), heads.values());
        let value = value.reshape([heads.value, 1, heads.value_dim]);

        let [b, a] = [0, heads.value].map(|first| line(&gates, row).narrow(1, first, heads.value));
        let softplus = (a + line(&layer.decay, 1)).exp().log1p();
        let decay = (-line(&layer.decay, 0) * softplus).exp().reshape([heads.value, 1, 1]);
        let strength = sigmoid(b).reshape([heads.value, 1, 1]);

        let state = before.map_or(&zeros, |before| &states[before]).clone() * decay;
        let written = (value - key.clone().matmul(state.clone())) * strength;
        let state = state + key.transpose().matmul(written);
        outputs.push(query.matmul(state.clone()).reshape([1, heads.values()]));
        states.push(state);
    }
    Tensor::cat(outputs, 0)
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
fn bans<B: Backend>(targets: &[Target], vocab: usize, device: &B::Device) -> Matrix<B> {
    let bans = targets.iter().flat_map(|target| {
        (0..vocab as u32).map(|token| match &target.allowed {
            Some(allowed) if allowed.binary_search(&token).is_err() => HIDDEN,
            _ => 0.0,
        })
    });
    Matrix::from_data(TensorData::new(bans.collect(), [targets.len(), vocab]), device)
}

/// `[targets, 1]`
fn temperatures<B: Backend>(targets: &[Target], device: &B::Device) -> Matrix<B> {
    let temperatures = targets.iter().map(|target| target.temperature).collect();
    Matrix::from_data(TensorData::new(temperatures, [targets.len(), 1]), device)
}

pub(crate) fn score<B: Backend>(
    hidden: Matrix<B>,
    head: Matrix<B>,
    cap: Option<f32>,
    targets: &[Target],
) -> Matrix<B> {
    let device = hidden.device();
    let bans = bans(targets, head.dims()[0], &device);
    let tokens = targets.iter().map(|target| target.token as i32).collect();
    let tokens = TensorData::new(tokens, [targets.len(), 1]);
    let tokens = Tensor::<B, 2, Int>::from_data(tokens, &device);

    let mut logits = hidden.matmul(head.transpose());
    if let Some(cap) = cap {
        logits = (logits / cap).tanh() * cap;
    }
    let logprobs = log_softmax(logits / temperatures(targets, &device) + bans, 1);
    let entropy = -(logprobs.clone().exp() * logprobs.clone()).sum_dim(1);
    Tensor::cat(vec![logprobs.gather(1, tokens), entropy], 1)
}
