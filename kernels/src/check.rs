//! Compares the CPU kernels, forward and backward, with their plain burn versions on seeded
//! shapes that include single rows and sizes that fit no tile.

use std::sync::Arc;

use burn::backend::Autodiff;
use burn::tensor::{Tensor, TensorData};
use rand::seq::index;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::cpu::Cpu;
use crate::ops::Activation;
use crate::{
    Cut, Derivatives, Draw, Extent, Heads, Kernels, Layout, Lora, Matrix, PAGE_TOKENS, Rotation,
    Run, Target, ops, reference,
};

/// The largest error allowed, as a share of the largest reference value.
pub const TOLERANCE: f32 = 2e-5;

type Tracked = Matrix<Autodiff<Cpu>>;

/// The worst error of one operation over all its shapes, outputs and gradients.
#[derive(Clone, Debug)]
pub struct Check {
    pub operation: &'static str,
    pub error: f32,
}

impl Check {
    pub fn passed(&self) -> bool {
        self.error <= TOLERANCE
    }
}

/// Checks every kernel with the instruction set in use.
pub fn cpu_kernels() -> Vec<Check> {
    type Case = fn(&mut Inputs) -> Vec<f32>;
    let cases: [(&str, Case); 8] = [
        ("linear + LoRA", linear),
        ("RMSNorm", rms_norm),
        ("RoPE", rope),
        ("SwiGLU", swiglu),
        ("packed attention", attention),
        ("paged attention", paged_attention),
        ("head + log-softmax", score),
        ("embedding + sampling", embed_and_sample),
    ];
    let mut inputs = Inputs(ChaCha8Rng::seed_from_u64(0));
    Vec::from(cases.map(|(operation, case)| Check { operation, error: worst(case(&mut inputs)) }))
}

/// NaN counts as the worst.
fn worst(errors: impl IntoIterator<Item = f32>) -> f32 {
    errors.into_iter().map(f32::abs).max_by(f32::total_cmp).unwrap_or(f32::NAN)
}

fn values(x: Matrix<Cpu>) -> Vec<f32> {
    x.into_data().iter().collect()
}

fn error(actual: Matrix<Cpu>, expected: Matrix<Cpu>) -> f32 {
    if actual.dims() != expected.dims() {
        return f32::INFINITY;
    }
    // Inputs are of order 1, so a result that should vanish is judged on that scale.
    worst(values(actual - expected.clone())) / worst(values(expected)).max(1.0)
}

fn freeze(weight: &Matrix<Cpu>, bias: Option<Matrix<Cpu>>) -> <Cpu as Kernels>::Frozen {
    Cpu::freeze(&values(weight.clone()), weight.dims(), bias.map(values), &weight.device())
}

fn constant(x: &Matrix<Cpu>) -> Tracked {
    Tensor::from_inner(x.clone())
}

struct Inputs(ChaCha8Rng);

impl Inputs {
    fn matrix(&mut self, shape: [usize; 2]) -> Matrix<Cpu> {
        self.rounded(shape, u32::MAX)
    }

    /// Keeps only the bits of `mask`.
    fn rounded(&mut self, shape: [usize; 2], mask: u32) -> Matrix<Cpu> {
        let draw = |_| f32::from_bits(self.0.random_range(-1.0..1.0f32).to_bits() & mask);
        let values: Vec<f32> = (0..shape[0] * shape[1]).map(draw).collect();
        Tensor::from_data(TensorData::new(values, shape), &Default::default())
    }

    /// The worst error in the output and in each input's gradient.
    fn compare<const N: usize>(
        &mut self,
        shapes: [[usize; 2]; N],
        fused: impl Fn([Tracked; N]) -> Tracked,
        plain: impl Fn([Tracked; N]) -> Tracked,
    ) -> f32 {
        let inputs = shapes.map(|shape| self.matrix(shape));
        let mut upstream = None;
        let mut run = |operation: &dyn Fn([Tracked; N]) -> Tracked| {
            let leaves = inputs.each_ref().map(|input| constant(input).require_grad());
            let output = operation(leaves.clone());
            let upstream = upstream.get_or_insert_with(|| self.matrix(output.dims()));
            let grads = (output.clone() * constant(upstream)).sum().backward();
            let grads = leaves.map(|leaf| leaf.grad(&grads).expect("every input has a gradient"));
            grads.into_iter().chain([output.inner()])
        };
        let (actual, expected) = (run(&fused), run(&plain));
        worst(actual.zip(expected).map(|(actual, expected)| error(actual, expected)))
    }

    fn targets(&mut self, rows: usize, vocab: usize) -> Vec<Target> {
        let target = |row: usize| {
            let size = [vocab, 1, 4, vocab, 100, vocab][row % 6].min(vocab);
            let mut set: Vec<u32> =
                index::sample(&mut self.0, vocab, size).iter().map(|i| i as u32).collect();
            let token = set[0];
            set.sort_unstable();
            let temperature = [1.0, 0.7, 1.3, 2.0][row % 4];
            Target { token, temperature, allowed: (size < vocab).then(|| set.into()) }
        };
        (0..rows).map(target).collect()
    }
}

fn linear(inputs: &mut Inputs) -> Vec<f32> {
    let mut errors = Vec::new();
    let shapes =
        [[1, 1, 1, 1], [7, 33, 19, 4], [13, 64, 96, 16], [205, 401, 133, 37], [16, 90, 790, 8]];
    for (case, [rows, from, to, rank]) in shapes.into_iter().enumerate() {
        for mask in [u32::MAX, 0xffff_0000] {
            let weight = inputs.rounded([to, from], mask);
            let bias = (case % 2 == 1).then(|| inputs.matrix([1, to]));
            let frozen = freeze(&weight, bias.clone());
            let plain = |x, lora| {
                reference::linear(x, constant(&weight), bias.as_ref().map(constant), lora)
            };
            errors.push(inputs.compare(
                [[rows, from], [from, rank], [rank, to]],
                |[x, a, b]| {
                    ops::linear(&Activation::kept(x), &frozen, Some(&Lora { a, b, scale: 0.3 }))
                },
                |[x, a, b]| plain(x, Some(Lora { a, b, scale: 0.3 })),
            ));
            let fused = |[x]: [Tracked; 1]| ops::linear(&Activation::kept(x), &frozen, None);
            errors.push(inputs.compare([[rows, from]], fused, |[x]| plain(x, None)));
        }
    }
    errors
}

fn rms_norm(inputs: &mut Inputs) -> Vec<f32> {
    Vec::from([[1, 5, 5], [9, 96, 32], [70, 577, 577]].map(|[rows, cols, len]| {
        let weight = inputs.matrix([1, len]);
        inputs.compare(
            [[rows, cols]],
            |[x]| ops::rms_norm(x, &weight.clone().reshape([len]), 1e-3).value,
            |[x]| reference::rms_norm(x, constant(&weight), 1e-3),
        )
    }))
}

fn rope(inputs: &mut Inputs) -> Vec<f32> {
    Vec::from([[1, 1, 1], [5, 3, 10], [90, 4, 64]].map(|[rows, heads, half]| {
        let angles = inputs.matrix([rows, half]) * 3.0;
        let (cos, sin) = (angles.clone().cos(), angles.sin());
        inputs.compare(
            [[rows, heads * 2 * half]],
            |[x]| ops::rope(x, &Rotation { cos: cos.clone(), sin: sin.clone() }),
            |[x]| reference::rope(x, Rotation { cos: constant(&cos), sin: constant(&sin) }),
        )
    }))
}

fn swiglu(inputs: &mut Inputs) -> Vec<f32> {
    Vec::from([([1, 1], 1.0), ([3, 37], 120.0), ([60, 768], 6.0)].map(|(shape, spread)| {
        inputs.compare(
            [shape, shape],
            |[gate, up]| ops::swiglu(gate * spread, up).value,
            |[gate, up]| reference::swiglu(gate * spread, up),
        )
    }))
}

const HEAD_SHAPES: [Heads; 4] = [
    Heads { query: 1, key_value: 1, dim: 10 },
    Heads { query: 4, key_value: 4, dim: 16 },
    Heads { query: 9, key_value: 3, dim: 64 },
    Heads { query: 2, key_value: 1, dim: 128 },
];

/// Forests of (parent, length), parents first.
const TREES: [&[(Option<usize>, usize)]; 3] = [
    &[(None, 1)],
    &[(None, 3), (Some(0), 1), (Some(1), 2), (Some(1), 1), (Some(0), 5), (None, 2), (Some(5), 1)],
    &[
        (None, 137),
        (Some(0), 15),
        (Some(0), 1),
        (Some(0), 40),
        (Some(3), 17),
        (Some(3), 2),
        (None, 33),
    ],
];

/// A tree's runs, where `place` gives the slots of a segment of a given length.
fn runs(tree: &[(Option<usize>, usize)], mut place: impl FnMut(usize) -> Vec<Extent>) -> Vec<Run> {
    let mut runs: Vec<Run> = Vec::new();
    for &(parent, rows) in tree {
        let mut context = parent.map_or(Vec::new(), |parent| runs[parent].context.clone());
        context.extend(place(rows));
        runs.push(Run { rows, context });
    }
    runs
}

fn packed_runs(tree: &[(Option<usize>, usize)], heads: Heads) -> (Vec<Run>, [[usize; 2]; 3]) {
    let mut tokens = 0;
    let runs = runs(tree, |len| {
        tokens += len;
        vec![Extent { slot: tokens - len, len }]
    });
    (runs, [heads.query, heads.key_value, heads.key_value].map(|count| [tokens, count * heads.dim]))
}

fn attention_cases() -> impl Iterator<Item = (&'static [(Option<usize>, usize)], Heads)> {
    TREES.into_iter().flat_map(|tree| HEAD_SHAPES.map(|heads| (tree, heads)))
}

fn attention(inputs: &mut Inputs) -> Vec<f32> {
    let case = |(tree, heads)| {
        let (runs, shapes) = packed_runs(tree, heads);
        let layout = Arc::new(Layout::new(&runs));
        inputs.compare(
            shapes,
            |[q, k, v]| ops::attention([q * 4.0, k, v], heads, &layout),
            |[q, k, v]| reference::attention([q * 4.0, k, v], heads, &runs),
        )
    };
    attention_cases().map(case).collect()
}

/// Feeds the cache one segment at a time, with pages handed out backwards.
fn paged_attention(inputs: &mut Inputs) -> Vec<f32> {
    const PAGES: usize = 16;
    let case = |(tree, heads)| {
        let (packed, shapes) = packed_runs(tree, heads);
        let qkv = shapes.map(|shape| inputs.matrix(shape));
        let mut free = (0..PAGES).rev();
        let paged = runs(tree, |len| {
            let pages = (0..len).step_by(PAGE_TOKENS).zip(&mut free);
            pages
                .map(|(at, page)| Extent {
                    slot: page * PAGE_TOKENS,
                    len: PAGE_TOKENS.min(len - at),
                })
                .collect()
        });
        let mut cache = Cpu::kv_cache(heads, PAGES, &Default::default());
        let mut done = 0;
        let outputs = paged.into_iter().map(|run| {
            let rows = qkv.clone().map(|x| x.narrow(0, done, run.rows));
            done += run.rows;
            Cpu::paged_attention(rows, &mut cache, &Layout::new(&[run]))
        });
        let output = Tensor::cat(outputs.collect(), 0);
        error(output, reference::attention(qkv, heads, &packed))
    };
    attention_cases().map(case).collect()
}

fn score(inputs: &mut Inputs) -> Vec<f32> {
    Vec::from([[1, 3, 2], [13, 40, 321], [170, 24, 2100]].map(|[rows, size, vocab]| {
        let (head, targets) = (inputs.matrix([vocab, size]), inputs.targets(rows, vocab));
        let frozen = freeze(&head, None);
        inputs.compare(
            [[rows, size]],
            |[hidden]| ops::score(hidden, &frozen, &targets, Derivatives::LogprobAndEntropy),
            |[hidden]| reference::score(hidden, constant(&head), &targets),
        )
    }))
}

/// A sampled token's log-probability must be what the reference gives it over the same set.
fn embed_and_sample(inputs: &mut Inputs) -> Vec<f32> {
    let (rows, vocab) = (30, 333);
    let table = inputs.rounded([vocab, 21], 0xffff_0000);
    let frozen = freeze(&table, None);
    let mut targets = inputs.targets(rows, vocab);
    let ids: Vec<u32> = targets.iter().map(|target| target.token).collect();
    let expected = ids.iter().map(|&id| table.clone().narrow(0, id as usize, 1)).collect();
    let embedding_error = error(Cpu::embed(&frozen, &ids), Tensor::cat(expected, 0));

    let draw = |(row, target): (usize, &Target)| Draw {
        temperature: target.temperature,
        cut: (row % 5 < 2).then_some(Cut {
            top_k: (row % 5 == 0).then_some(20),
            top_p: Some(0.9),
            max_kept: 99,
        }),
        allowed: target.allowed.clone(),
        uniform: row as f64 / rows as f64,
        ..Default::default()
    };
    let draws: Vec<Draw> = targets.iter().enumerate().map(draw).collect();
    let hidden = inputs.matrix([rows, 21]);
    let mut logprobs = Vec::new();
    for (target, drawn) in targets.iter_mut().zip(Cpu::sample(hidden.clone(), &frozen, &draws)) {
        target.token = drawn.token;
        target.allowed = drawn.kept.map(Arc::from).or(target.allowed.take());
        logprobs.push(drawn.logprob);
    }
    let logprobs = Tensor::from_data(TensorData::new(logprobs, [rows, 1]), &table.device());
    vec![
        embedding_error,
        error(logprobs, reference::score(hidden, table, &targets).narrow(1, 0, 1)),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_equals_its_plain_version() {
        let checks = cpu_kernels();
        assert!(checks.iter().all(Check::passed), "{checks:#?}");
    }

    #[test]
    fn a_wrong_gradient_or_a_nan_fails_the_check() {
        let mut inputs = Inputs(ChaCha8Rng::seed_from_u64(0));
        let same_value = |[x]: [Tracked; 1]| x.clone() * 0.999 + x.detach() * 0.001;
        assert!(inputs.compare([[4, 4]], same_value, |[x]| x * 1.0) > TOLERANCE);
        assert!(!Check { operation: "", error: worst([0.0, f32::NAN, 0.0]) }.passed());
    }
}
