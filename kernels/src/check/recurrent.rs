//! A recurrent layer over packed trees, and from kept states.

use std::sync::Arc;

use burn::tensor::Tensor;

use super::attention::packed_runs;
use super::bench::{Bench, ONE_HEAD, Tracked, constant, differentiate, error, watched};
use crate::cpu::Cpu;
use crate::{
    Carry, Extent, Kernels, Layout, Matrix, Recurrence, RecurrentHeads, Rows, Run, Save, ops,
    reference,
};

type Tree = &'static [(Option<usize>, usize)];

/// Forests of (parent, length), parents first. One branches within the convolution's reach.
const CASES: [(Tree, RecurrentHeads); 3] = [
    (&[(None, 1)], RecurrentHeads { key: 1, value: 1, key_dim: 3, value_dim: 5, convolution: 2 }),
    (
        &[(None, 35), (Some(0), 1), (Some(1), 2), (Some(1), 4), (Some(0), 33), (None, 2)],
        RecurrentHeads { key: 2, value: 4, key_dim: 16, value_dim: 24, convolution: 4 },
    ),
    (
        &[(None, 3), (Some(0), 2), (Some(0), 1)],
        RecurrentHeads { key: 1, value: 1, key_dim: 128, value_dim: 128, convolution: 4 },
    ),
];

/// Its decays range from almost none to almost all.
fn layer<K: Kernels>(
    bench: &mut Bench<K>,
    heads: RecurrentHeads,
) -> (Recurrence<K>, [Matrix<Cpu>; 2]) {
    let taps = bench.matrix([heads.convolution, heads.channels()]);
    let rates = Vec::from_iter((0..heads.value).map(|head| 0.02 * 7f32.powi(head as i32)));
    let rates = Tensor::<Cpu, 1>::from_floats(&rates[..], &Default::default()).unsqueeze();
    let decay = Tensor::cat(vec![rates, bench.matrix([1, heads.value])], 0);
    (Recurrence { heads, taps: bench.upload(&taps), decay: bench.upload(&decay) }, [taps, decay])
}

pub(super) fn packed<K: Kernels>(bench: &mut Bench<K>) -> Vec<f32> {
    Vec::from(CASES.map(|(tree, heads)| {
        let (on_device, [taps, decay]) = layer(bench, heads);
        let plain = Recurrence { heads, taps: constant(&taps), decay: constant(&decay) };
        let (runs, [tokens, _]) = packed_runs(tree, ONE_HEAD);
        let layout = &Arc::new(Layout::new(&runs));
        let ids = vec![0; tokens];
        let convolution = Some(heads.convolution);
        let rows = Rows { convolution, ..Rows::new(&ids, layout, &[0], ONE_HEAD) };
        let batch = K::packed_batch(rows, &bench.device);
        // Outputs and gradients are judged on a scale of at least 1, so they are made that large.
        bench.compare(
            [[tokens, heads.channels()], [tokens, 2 * heads.value]],
            |[qkv, gates]| ops::recur(qkv * 2.0, gates * 4.0, &on_device, &batch, None) * 16.0,
            |[qkv, gates]| {
                reference::recur(qkv * 2.0, gates * 4.0, &plain, &layout.previous) * 16.0
            },
        )
    }))
}

/// The gradients of the taps, the rates and the biases.
pub(super) fn weights<K: Kernels>(bench: &mut Bench<K>) -> Vec<f32> {
    let (tree, heads) = CASES[1];
    let (on_device, [taps, decay]) = layer(bench, heads);
    let (runs, [tokens, _]) = packed_runs(tree, ONE_HEAD);
    let layout = &Arc::new(Layout::new(&runs));
    let ids = vec![0; tokens];
    let convolution = Some(heads.convolution);
    let rows = Rows { convolution, ..Rows::new(&ids, layout, &[0], ONE_HEAD) };
    let batch = K::packed_batch(rows, &bench.device);
    let qkv = bench.matrix([tokens, heads.channels()]) * 2.0;
    let gates = bench.matrix([tokens, 2 * heads.value]) * 4.0;
    let upstream = bench.matrix([tokens, heads.values()]) * 4.0;

    let actual = watched(|watcher| {
        let recur =
            |[qkv, gates]: [_; 2]| ops::recur(qkv, gates, &on_device, &batch, Some(watcher));
        let inputs = [&qkv, &gates].map(|input| bench.activation(input));
        differentiate(inputs, recur, |_| bench.activation(&upstream));
    });
    let plain = |[taps, log_rates, biases]: [Tracked<Cpu>; 3]| {
        let layer =
            Recurrence { heads, taps, decay: Tensor::cat(vec![log_rates.exp(), biases], 0) };
        reference::recur(constant(&qkv), constant(&gates), &layer, &layout.previous)
    };
    let weights = [taps, decay.clone().narrow(0, 0, 1).log(), decay.narrow(0, 1, 1)];
    let expected = differentiate(weights, plain, |_| upstream);
    actual.into_iter().zip(expected).map(|(actual, expected)| error(actual, expected)).collect()
}

/// The first half of a segment goes from its parent's slot to its own, and the rest in place.
/// Children go on from a second slot, to which that run saves before it takes one more token.
pub(super) fn carried<K: Kernels>(bench: &mut Bench<K>) -> Vec<f32> {
    Vec::from(CASES.map(|(tree, heads)| {
        let (on_device, [taps, decay]) = layer(bench, heads);
        let (runs, [tokens, _]) = packed_runs(tree, ONE_HEAD);
        let qkv = bench.matrix([tokens + 1, heads.channels()]) * 2.0;
        let gates = bench.matrix([tokens + 1, 2 * heads.value]) * 4.0;
        let mut states = K::states(heads, 2 * tree.len(), &bench.device);
        let mut step = |first: usize, carry: Carry| {
            let [qkv, gates] = [&qkv, &gates].map(|all| all.clone().narrow(0, first, carry.rows));
            let context = vec![Extent { slot: 0, len: carry.rows }];
            let layout = &Arc::new(Layout::new(&[Run { rows: carry.rows, context }]));
            let ids = vec![0; carry.rows];
            let rows = Rows {
                convolution: Some(heads.convolution),
                carries: &[carry],
                ..Rows::new(&ids, layout, &[0], ONE_HEAD)
            };
            let batch = K::paged_batch(rows, &bench.device);
            let [qkv, gates] = [qkv, gates].map(|x| bench.projection(&x));
            K::carried_recur(qkv, gates, &on_device, &mut states, &batch)
        };

        let mut outputs = Vec::new();
        let mut first = 0;
        for (index, &(parent, len)) in tree.iter().enumerate() {
            let slot = 2 * index;
            let mut from = parent.map(|parent| 2 * parent + 1);
            let half = len / 2;
            if half > 0 {
                let saves = vec![Save { after: half, slot }];
                outputs.push(step(first, Carry { rows: half, from, saves }));
                from = Some(slot);
            }
            let rest = len - half;
            let saves = vec![Save { after: rest, slot: slot + 1 }, Save { after: rest + 1, slot }];
            outputs
                .push(step(first + half, Carry { rows: rest + 1, from, saves }).narrow(0, 0, rest));
            first += len;
        }
        let plain = Recurrence { heads, taps, decay };
        let expected = reference::recur(qkv, gates, &plain, &Layout::new(&runs).previous);
        error(Tensor::cat(outputs, 0) * 16.0, expected * 16.0)
    }))
}
