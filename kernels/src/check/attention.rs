//! Attention over packed trees and over pages.

use std::sync::Arc;

use burn::tensor::Tensor;

use super::bench::{Bench, error};
use crate::{Extent, Heads, Kernels, Layout, PAGE_TOKENS, Run, ops, reference};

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

pub(super) fn packed<K: Kernels>(bench: &mut Bench<K>) -> Vec<f32> {
    let case = |(tree, heads)| {
        let (runs, shapes) = packed_runs(tree, heads);
        let layout = Arc::new(Layout::new(&runs));
        bench.compare(
            shapes,
            |[q, k, v]| ops::attention([q * 4.0, k, v], heads, &layout),
            |[q, k, v]| reference::attention([q * 4.0, k, v], heads, &runs),
        )
    };
    attention_cases().map(case).collect()
}

/// Feeds the cache a few segments at a time, with pages handed out backwards.
pub(super) fn paged<K: Kernels>(bench: &mut Bench<K>) -> Vec<f32> {
    const PAGES: usize = 24;
    let case = |(tree, heads)| {
        let (packed, shapes) = packed_runs(tree, heads);
        let qkv = shapes.map(|shape| bench.matrix(shape));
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
        let mut done = 0;
        // Siblings go together, as a group's members do.
        let outputs = paged.chunk_by(|a, b| a.context.len() == b.context.len()).map(|runs| {
            let (layout, start) = (Layout::new(runs), done);
            done += layout.positions().len();
            let rows = qkv.clone().map(|x| bench.activation(&x.narrow(0, start, done - start)));
            K::paged_attention(rows, &mut cache, &layout)
        });
        let output = Tensor::cat(outputs.collect(), 0);
        error(output, reference::attention(qkv, heads, &packed))
    };
    attention_cases().map(case).collect()
}
