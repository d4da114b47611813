//! The choice of experts, their products, and the sum of their results.

use std::sync::Arc;

use burn::tensor::{Tensor, TensorData};
use rand::seq::index;

use super::bench::{
    Bench, ONE_HEAD, Tracked, constant, differentiate, error, in_nf4, pieces, worst,
};
use super::linear::layout;
use crate::cpu::Cpu;
use crate::ops::Activation;
use crate::{
    AdapterLayout, Extent, Freezing, Kernels, Layout, Matrix, Router, Routing, Rows, Run, Site,
    UNROUTED, Update, ops, read, reference,
};

/// Calls `work` with the rows of one sequence.
fn with_rows<T>(count: usize, outputs: &[usize], work: impl FnOnce(Rows) -> T) -> T {
    let run = Run { rows: count, context: vec![Extent { slot: 0, len: count }] };
    work(Rows::new(&vec![0; count], &Arc::new(Layout::new(&[run])), outputs, ONE_HEAD))
}

/// Logits of which no two in a row are near each other, and each row's experts from the best down.
fn ranked<K: Kernels>(
    bench: &mut Bench<K>,
    rows: usize,
    experts: usize,
) -> (Matrix<Cpu>, Vec<Vec<usize>>) {
    let order = |_| index::sample(&mut bench.random, experts, experts).into_vec();
    let orders = Vec::from_iter((0..rows).map(order));
    let mut logits = vec![0.0; rows * experts];
    for (row, order) in orders.iter().enumerate() {
        for (rank, expert) in order.iter().enumerate() {
            logits[row * experts + expert] = 1.0 - rank.min(100) as f32 / 8.0;
        }
    }
    (Tensor::from_data(TensorData::new(logits, [rows, experts]), &Default::default()), orders)
}

/// Every other row of a packed batch is told to pass over its best expert.
fn shares<K: Kernels>(bench: &mut Bench<K>, routing: Routing, router: Router) -> f32 {
    let outputs = [4, 0, 5, 2, 7];
    let (logits, orders) = ranked(bench, outputs.len(), routing.experts);
    let mut routes = vec![UNROUTED; 8 * routing.per_row()];
    let mut choices = Vec::new();
    for (index, (row, order)) in outputs.iter().zip(&orders).enumerate() {
        let chosen = &order[index % 2..][..routing.chosen];
        if index % 2 == 1 {
            let place = &mut routes[row * routing.per_row() + router.layer * routing.chosen..];
            place.iter_mut().zip(chosen).for_each(|(place, &expert)| *place = expert as u16);
        }
        choices.push(chosen.to_vec());
    }
    let batch = with_rows(8, &outputs, |rows| {
        K::packed_batch(Rows { routing: Some(routing), routes: &routes, ..rows }, &bench.device)
    });
    let upstream = bench.matrix([outputs.len(), routing.chosen]) * 8.0;
    let plain = |[logits]: [_; 1]| reference::shares(logits, &choices, router.renormalizes);
    let expected = differentiate([logits.clone()], plain, |_| upstream.clone());
    let fused = |[logits]: [Tracked<K>; 1]| ops::route(logits.into(), router, &batch).1;
    let actual = differentiate([bench.activation(&logits)], fused, |_| bench.upload(&upstream));
    worst(actual.into_iter().zip(expected).map(|(actual, expected)| error(actual, expected)))
}

/// Infinite unless a paged batch tells its outputs' best experts, and nothing else.
fn recorded<K: Kernels>(bench: &mut Bench<K>, routing: Routing, router: Router) -> f32 {
    let outputs = [2, 0];
    let (logits, orders) = ranked(bench, outputs.len(), routing.experts);
    let batch = with_rows(3, &outputs, |rows| {
        K::paged_batch(Rows { routing: Some(routing), ..rows }, &bench.device)
    });
    K::route(bench.projection(&logits), router, &batch);
    let mut expected = vec![UNROUTED; 3 * routing.per_row()];
    for (row, order) in outputs.iter().zip(&orders) {
        let place = &mut expected[row * routing.per_row() + router.layer * routing.chosen..];
        for (place, &expert) in place.iter_mut().zip(&order[..routing.chosen]) {
            *place = expert as u16;
        }
    }
    if K::routes_taken(&batch) == expected { 0.0 } else { f32::INFINITY }
}

fn mixed<K: Kernels>(bench: &mut Bench<K>, [rows, chosen, cols]: [usize; 3]) -> f32 {
    let pairs = bench.matrix([rows * chosen, cols]);
    let shares = bench.matrix([rows, chosen]);
    let upstream = bench.matrix([rows, cols]);
    let inputs = [bench.activation(&pairs), bench.upload(&shares)];
    let actual = differentiate(inputs, |[a, b]| ops::mix(a, b), |_| bench.activation(&upstream));
    let expected = differentiate([pairs, shares], |[a, b]| reference::mix(a, b), |_| upstream);
    worst(actual.into_iter().zip(expected).map(|(actual, expected)| error(actual, expected)))
}

pub(super) fn routing<K: Kernels>(bench: &mut Bench<K>) -> Vec<f32> {
    let mut errors = vec![mixed(bench, [1, 1, 3]), mixed(bench, [9, 3, 328])];
    for (experts, chosen, renormalizes) in [(5, 2, true), (300, 10, false)] {
        let routing = Routing { layers: 3, experts, chosen };
        let router = Router { layer: 1, renormalizes, is_of_outputs: true };
        errors.extend([shares(bench, routing, router), recorded(bench, routing, router)]);
    }
    errors
}

struct Case {
    rows: usize,
    routing: Routing,
    inputs: usize,
    outputs: usize,
    /// Whether the input has a row for each pair.
    is_of_pairs: bool,
    is_nf4: bool,
}

impl Case {
    /// The last expert is never chosen, and the first so often that it fills more than a tile.
    fn choose<K: Kernels>(&self, bench: &mut Bench<K>) -> (Vec<Vec<usize>>, K::Choices) {
        let Routing { experts, chosen, .. } = self.routing;
        let of_row = |_| {
            let others = index::sample(&mut bench.random, experts - 2, chosen - 1).into_iter();
            Vec::from_iter(others.map(|other| other + 1).chain([0]))
        };
        let choices = Vec::from_iter((0..self.rows).map(of_row));
        let routes = Vec::from_iter(choices.iter().flatten().map(|&expert| expert as u16));
        let batch = with_rows(self.rows, &[0], |rows| {
            let rows = Rows { routing: Some(self.routing), routes: &routes, ..rows };
            K::packed_batch(rows, &bench.device)
        });
        let logits = bench.matrix([self.rows, experts]);
        let router = Router { layer: 0, renormalizes: true, is_of_outputs: false };
        (choices, K::route(bench.activation(&logits).into(), router, &batch).0)
    }

    /// The worst error in the output and in each gradient.
    fn run<K: Kernels>(&self, bench: &mut Bench<K>) -> f32 {
        let Self { rows, inputs, outputs, is_nf4, .. } = *self;
        let Routing { experts, chosen, .. } = self.routing;
        let (choices, on_device) = self.choose(bench);
        let mut weight = bench.matrix([experts * outputs, inputs]);
        let bias = bench.matrix([experts, outputs]);
        let freezing = Freezing { bias: Some(read(bias.clone())), is_nf4, ..weight.dims().into() };
        let Ok(frozen) = K::freeze_experts(pieces(&weight), experts, freezing, &bench.device);
        if is_nf4 {
            weight = in_nf4(&weight);
        }
        let layout = layout(&[(inputs, outputs, &vec![0..outputs; experts])], 5, 0.3);
        let x = bench.matrix([if self.is_of_pairs { rows * chosen } else { rows }, inputs]);
        let flat = bench.matrix([1, layout.parameters()]);
        let upstream = bench.matrix([rows * chosen, outputs]);

        let plain = |[x, flat, weight]: [Tracked<Cpu>; 3]| {
            reference::expert_linear(x, &choices, experts, |expert, x| {
                let own = weight.clone().narrow(0, expert * outputs, outputs);
                let bias = constant(&bias.clone().narrow(0, expert, 1));
                let parts = vec![layout.sites[0].parts[expert].clone()];
                let alone =
                    AdapterLayout { sites: vec![Site { inputs, outputs, parts }], ..*layout };
                reference::linear(x, own, Some(bias), Some((&alone, flat.clone())))
            })
        };
        let leaves = [x.clone(), flat.clone(), weight.clone()];
        let expected = differentiate(leaves, plain, |_| upstream.clone());
        let [grad, input] = [&upstream, &x].map(|it| bench.activation(it));
        let of_weight = K::expert_gradient(grad, input, &on_device, bench.upload(&weight));
        let adapter = K::adapter(&layout, bench.upload(&flat).flatten(0, 1));
        let update = Update { adapter: adapter.clone(), site: 0 };
        let fused = |[x]: [_; 1]| {
            ops::expert_linear(&Activation::kept(x), &frozen, &on_device, Some(update.clone()))
        };
        let actual = differentiate([bench.activation(&x)], fused, |_| bench.activation(&upstream));
        worst([
            error(actual[0].clone(), expected[0].clone()),
            error(K::adapter_gradient(adapter).unsqueeze(), expected[1].clone()),
            error(of_weight, expected[2].clone() + weight),
            error(actual[1].clone(), expected[3].clone()),
        ])
    }
}

pub(super) fn grouped<K: Kernels>(bench: &mut Bench<K>) -> Vec<f32> {
    let routing = |experts, chosen| Routing { layers: 1, experts, chosen };
    let plain = Case {
        rows: 1,
        routing: routing(3, 1),
        inputs: 8,
        outputs: 8,
        is_of_pairs: false,
        is_nf4: false,
    };
    let cases = [
        Case { rows: 70, routing: routing(6, 2), inputs: 72, outputs: 80, ..plain },
        Case {
            rows: 9,
            routing: routing(5, 3),
            inputs: 96,
            is_of_pairs: true,
            is_nf4: true,
            ..plain
        },
        plain,
    ];
    cases.iter().map(|case| case.run(bench)).collect()
}
