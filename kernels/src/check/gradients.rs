//! The gradients of a model's own weights, and the optimizer.

use burn::tensor::Tensor;

use super::bench::{Bench, EPSILON, Tracked, constant, differentiate, error};
use super::head::targets;
use crate::cpu::Cpu;
use crate::{AdamW, Derivatives, Freezing, Kernels, Matrix, Optimized, reference};

/// What burn makes of the gradient of `weight`, given that of the operation's output.
fn expected(
    weight: &Matrix<Cpu>,
    upstream: &Matrix<Cpu>,
    plain: impl Fn(Tracked<Cpu>) -> Tracked<Cpu>,
) -> Matrix<Cpu> {
    differentiate([weight.clone()], |[weight]| plain(weight), |_| upstream.clone()).remove(0)
}

pub(super) fn of_weights<K: Kernels>(bench: &mut Bench<K>) -> Vec<f32> {
    let shapes = [[1, 4, 3], [101, 24, 130], [9, 40, 2100]];
    shapes.into_iter().flat_map(|shape| of_each_kind(bench, shape)).collect()
}

fn of_each_kind<K: Kernels>(bench: &mut Bench<K>, [rows, hidden, vocab]: [usize; 3]) -> [f32; 6] {
    let x = bench.matrix([rows, hidden]);
    let weight = bench.matrix([vocab, hidden]);
    let earlier = bench.matrix([vocab, hidden]);
    let bias = bench.matrix([1, vocab]);
    let linear = |weight, bias| reference::linear(constant(&x), weight, Some(bias), None);
    let by_output = bench.matrix([rows, vocab]);
    let by_weight = expected(&weight, &by_output, |weight| linear(weight, constant(&bias)));
    let of_weight =
        |sum| K::weight_gradient(bench.activation(&by_output), bench.activation(&x), sum);
    let written = error(of_weight(None), by_weight.clone());
    let added = error(of_weight(Some(bench.upload(&earlier))), by_weight + earlier.clone());
    let of_bias = error(
        K::bias_gradient(bench.activation(&by_output)),
        expected(&bias, &by_output, |bias| linear(constant(&weight), bias)),
    );

    // As for queries, a row has several runs of the norm's length.
    let (norm, scales) = bench.norm(hidden / 2);
    let by_hidden = bench.matrix([rows, hidden]);
    let of_norm = error(
        K::norm_gradient(bench.activation(&by_hidden), bench.activation(&x), &norm),
        expected(&scales, &by_hidden, |scales| reference::rms_norm(constant(&x), scales, EPSILON)),
    );

    // With a large vocabulary, all the targets together allow only a few tokens.
    let mut targets = targets(bench, 6 * rows, vocab);
    targets
        .retain(|target| vocab < 1000 || target.allowed.as_ref().is_some_and(|set| set.len() < 5));
    targets.truncate(rows);
    let tokens = Vec::from_iter(targets.iter().map(|target| target.token));
    let embed = |table: Tracked<Cpu>| {
        let rows = tokens.iter().map(|&token| table.clone().narrow(0, token as usize, 1));
        Tensor::cat(rows.collect(), 0) * 1.5
    };
    let of_embedding = error(
        K::embedding_gradient(bench.activation(&by_hidden), 1.5, &tokens, bench.upload(&earlier)),
        expected(&weight, &by_hidden, embed) + earlier.clone(),
    );

    let cap = (rows > 1).then_some(1.5);
    let stored = K::stored(bench.upload(&weight).flatten(0, 1));
    let head = K::frozen(stored, Freezing { cap, ..weight.dims().into() });
    let by_scores = bench.matrix([rows, 2]);
    let score = |head| reference::score(constant(&x), head, cap, &targets);
    let of_head = error(
        K::head_gradient(
            bench.upload(&by_scores),
            bench.activation(&x),
            &head,
            &targets,
            Derivatives::LogprobAndEntropy,
            bench.upload(&earlier),
        ),
        expected(&weight, &by_scores, score) + earlier,
    );
    [written, added, of_bias, of_norm, of_embedding, of_head]
}

/// A step against its formulas, and one that would overflow.
pub(super) fn adamw<K: Kernels>(bench: &mut Bench<K>) -> Vec<f32> {
    let step = AdamW {
        clipping: 0.7,
        forgetting: [0.1, 0.3],
        decay: 0.2,
        step_size: 0.5,
        root_correction: 1.5,
        epsilon: 0.25,
    };
    let [parameters, first, root, gradient] = [(); 4].map(|()| bench.matrix([1, 1003]));
    let second = root.square();
    let take = |step| {
        let [parameters, first, second, gradient] =
            [&parameters, &first, &second, &gradient].map(|it| bench.upload(it).flatten(0, 1));
        let Optimized { parameters, moments: [first, second] } =
            K::adamw(Optimized { parameters, moments: [first, second] }, gradient, step);
        [parameters, first, second].map(Tensor::unsqueeze)
    };
    let clipped = gradient.clone() * 0.7;
    let new_first = first.clone() * 0.9 + clipped.clone() * 0.1;
    let new_second = second.clone() * 0.7 + clipped.square() * 0.3;
    let change = new_first.clone() * 0.5 / (new_second.clone().sqrt() * 1.5 + 0.25);
    let expected = [parameters.clone() * 0.8 - change, new_first, new_second];
    let mut errors = Vec::from_iter(take(step).into_iter().zip(expected).map(|(a, b)| error(a, b)));
    let [unmoved, ..] = take(AdamW { step_size: f32::INFINITY, ..step });
    errors.push(error(unmoved, parameters));
    errors
}
