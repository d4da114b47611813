//! Attention over packed trees and over pages.

use std::sync::Arc;

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

use super::bench::{Bench, Tracked, constant, differentiate, error, watched};
use super::layers::{Normed, Turning};
use crate::cpu::Cpu;
use crate::{Attention, Extent, Heads, Kernels, Layout, PAGE_TOKENS, Rows, Run, ops, reference};

const HEAD_SHAPES: [Heads; 5] = [
    Heads { query: 1, key_value: 1, dim: 10 },
    Heads { query: 4, key_value: 4, dim: 16 },
    Heads { query: 7, key_value: 1, dim: 32 },
    Heads { query: 9, key_value: 3, dim: 64 },
    Heads { query: 2, key_value: 1, dim: 128 },
];

/// Forests of (parent, length), parents first.
const TREES: [&[(Option<usize>, usize)]; 4] = [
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
    &[(None, 260), (Some(0), 1), (Some(0), 1), (Some(0), 3)],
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

pub(super) fn packed_runs(tree: &[(Option<usize>, usize)], heads: Heads) -> (Vec<Run>, [usize; 2]) {
    let mut tokens = 0;
    let runs = runs(tree, |len| {
        tokens += len;
        vec![Extent { slot: tokens - len, len }]
    });
    (runs, [tokens, heads.all() * heads.dim])
}

/// A layer's heads, and what else sets it apart.
#[derive(Clone, Copy)]
struct Layer {
    heads: Heads,
    window: Option<usize>,
    has_sinks: bool,
}

impl Layer {
    fn on<B: Backend>(self, device: &B::Device) -> Attention<B> {
        let sinks = Vec::from_iter((0..self.heads.query).map(|head| 2.0 - head as f32));
        Attention {
            heads: self.heads,
            scale: 0.9 / (self.heads.dim as f32).sqrt(),
            is_windowed: self.window.is_some(),
            sinks: self.has_sinks.then(|| Tensor::from_floats(&sinks[..], device)),
        }
    }

    fn plain<B: Backend>(self, qkv: Tensor<B, 2>, runs: &[Run]) -> Tensor<B, 2> {
        let attention = self.on(&qkv.device());
        reference::attention(qkv, self.heads, &attention, self.window.unwrap_or(0), runs)
    }
}

fn attention_cases() -> impl Iterator<Item = (&'static [(Option<usize>, usize)], Layer)> {
    let plain = HEAD_SHAPES.map(|heads| Layer { heads, window: None, has_sinks: false });
    // One window is shorter than a tile, and one longer than two pages.
    let windowed = [
        Layer { heads: HEAD_SHAPES[1], window: Some(3), has_sinks: false },
        Layer {
            heads: Heads { query: 4, key_value: 2, dim: 32 },
            window: Some(70),
            has_sinks: true,
        },
    ];
    let layers = plain.into_iter().chain(windowed);
    TREES.into_iter().flat_map(move |tree| layers.clone().map(move |layer| (tree, layer)))
}

pub(super) fn packed<K: Kernels>(bench: &mut Bench<K>) -> Vec<f32> {
    let case = |(tree, layer): (_, Layer)| {
        let Layer { heads, window, .. } = layer;
        let attention = layer.on(&bench.device);
        let (runs, [tokens, _]) = packed_runs(tree, heads);
        let layout = &Arc::new(Layout::new(&runs));
        let ids = vec![0; tokens];
        let rows = Rows { window, ..Rows::new(&ids, layout, &[0], heads) };
        let batch = K::packed_batch(rows, &bench.device);
        bench.compare(
            heads.columns().map(|columns| [tokens, columns.len()]),
            |[q, k, v]| {
                ops::attention(Tensor::cat(vec![q * 4.0, k, v], 1), &attention, &batch, None)
            },
            |[q, k, v]| layer.plain(Tensor::cat(vec![q * 4.0, k, v], 1), &runs),
        )
    };
    attention_cases().map(case).collect()
}

pub(super) fn sinks<K: Kernels>(bench: &mut Bench<K>) -> Vec<f32> {
    let heads = Heads { query: 4, key_value: 2, dim: 32 };
    let layer = Layer { heads, window: Some(70), has_sinks: true };
    let (runs, shape) = packed_runs(TREES[1], heads);
    let layout = &Arc::new(Layout::new(&runs));
    let ids = vec![0; shape[0]];
    let rows = Rows { window: layer.window, ..Rows::new(&ids, layout, &[0], heads) };
    let batch = K::packed_batch(rows, &bench.device);
    let qkv = bench.matrix(shape);
    let upstream = bench.matrix([shape[0], heads.query * heads.dim]);

    let actual = watched(|watcher| {
        let attend =
            |[qkv]: [_; 1]| ops::attention(qkv, &layer.on(&bench.device), &batch, Some(watcher));
        differentiate([bench.activation(&qkv)], attend, |_| bench.activation(&upstream));
    });
    let sinks = layer.on::<Cpu>(&Default::default()).sinks.expect("the layer has sinks");
    let plain = |[sinks]: [Tracked<Cpu>; 1]| {
        let attention =
            Attention { sinks: Some(sinks.flatten(0, 1)), ..layer.on(&Default::default()) };
        reference::attention(constant(&qkv), heads, &attention, 70, &runs)
    };
    vec![error(actual, differentiate([sinks.unsqueeze()], plain, |_| upstream).remove(0))]
}

/// Feeds the cache a few segments at a time, with pages handed out backwards. A windowed layer has
/// other pages in their place.
pub(super) fn paged<K: Kernels>(bench: &mut Bench<K>) -> Vec<f32> {
    const PAGES: usize = 24;
    let case = |(tree, layer): (_, Layer)| {
        let Layer { heads, window, .. } = layer;
        let attention = layer.on(&bench.device);
        let (packed, shape) = packed_runs(tree, heads);
        let qkv = bench.matrix(shape);
        let normed = match heads.query {
            7 => Normed::AllHeads,
            2 | 4 => Normed::EachHead,
            _ => Normed::Nothing,
        };
        let turning = Turning::new(bench, heads, shape[0], normed);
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
        let mut cache = K::kv_cache(heads, PAGES, &bench.device);
        let others = Vec::from_iter((0..PAGES).map(|page| page * 7 % PAGES));
        let window_pages = Some(&others[..]);
        let mut done = 0;
        // Siblings go together, as a group's members do.
        let outputs = paged.chunk_by(|a, b| a.context.len() == b.context.len()).map(|runs| {
            let layout = &Arc::new(Layout::new(runs));
            let len = layout.positions().len();
            let own = bench.projection(&qkv.clone().narrow(0, done, len));
            done += len;
            let ids = vec![0; len];
            let rows = Rows { window, window_pages, ..Rows::new(&ids, layout, &[0], heads) };
            let batch = K::paged_batch(rows, &bench.device);
            K::paged_attention(own, &turning.rotary, &attention, &mut cache, &batch)
        });
        let output = Tensor::cat(outputs.collect(), 0);
        let rotated = turning.plain(constant(&qkv), Layout::new(&packed).positions());
        error(output, layer.plain(rotated.inner(), &packed))
    };
    attention_cases().map(case).collect()
}
