//! The gradients of a model's own weights.

use burn::tensor::Tensor;

use super::bench::{Bench, EPSILON, Tracked, constant, differentiate, error};
use super::head::targets;
use crate::cpu::Cpu;
use crate::{Kernels, Matrix, reference};

/// What burn makes of the gradient of `weight`, given that of the operation's output.
fn expected(
    weight: &Matrix<Cpu>,
    upstream: &Matrix<Cpu>,
    plain: impl Fn(Tracked<Cpu>) -> Tracked<Cpu>,
) -> Matrix<Cpu> {
    differentiate([weight.clone()], |[weight]| plain(weight), |_| upstream.clone()).remove(0)
}

pub(super) fn of_weights<K: Kernels>(bench: &mut Bench<K>) -> Vec<f32> {
    let shapes = [[1, 4, 3], [101, 24, 130]];
    shapes.into_iter().flat_map(|shape| of_each_kind(bench, shape)).collect()
}

fn of_each_kind<K: Kernels>(bench: &mut Bench<K>, [rows, hidden, vocab]: [usize; 3]) -> [f32; 5] {
    let x = bench.matrix([rows, hidden]);
    let weight = bench.matrix([vocab, hidden]);
    let bias = bench.matrix([1, vocab]);
    let linear = |weight, bias| reference::linear(constant(&x), weight, Some(bias), None);
    let by_output = bench.matrix([rows, vocab]);
    let of_weight = error(
        K::weight_gradient(bench.activation(&by_output), bench.activation(&x)),
        expected(&weight, &by_output, |weight| linear(weight, constant(&bias))),
    );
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

    let targets = targets(bench, rows, vocab);
    let tokens = Vec::from_iter(targets.iter().map(|target| target.token));
    let embed = |table: Tracked<Cpu>| {
        let rows = tokens.iter().map(|&token| table.clone().narrow(0, token as usize, 1));
        Tensor::cat(rows.collect(), 0) * 1.5
    };
    let of_embedding = error(
        K::embedding_gradient(bench.activation(&by_hidden), 1.5, &tokens, vocab),
        expected(&weight, &by_hidden, embed),
    );

    let head = bench.freeze(&weight, None);
    let by_scores = bench.matrix([rows, 2]);
    let of_head = error(
        K::head_gradient(bench.upload(&by_scores), bench.activation(&x), &head, &targets),
        expected(&weight, &by_scores, |head| reference::score(constant(&x), head, None, &targets)),
    );
    [of_weight, of_bias, of_norm, of_embedding, of_head]
}
