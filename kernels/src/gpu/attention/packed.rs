//! Attention within a packed batch.
//!
//! Its rows are a depth-first walk of a tree, so the queries that see a key are one stretch of
//! rows, from the key itself to its *reach*. A tile of keys that no query of a tile sees is skipped,
//! and one that all of them see needs no mask.
//!
//! In a windowed layer the reach ends with the last query whose window holds the key. Some queries
//! before that one may be too far from the key, so there every tile is masked by position as well.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::backward::{key_gradient_kernel, query_gradient_kernel};
use super::forward::attention_kernel;
use super::softmax::{MASKED, sinks};
use super::tiling::{Pass, Tiling};
use crate::gpu::Gpu;
use crate::gpu::batch::{Batch, Words};
use crate::gpu::buffer::{Dense, cube};
use crate::gpu::directive::commit_copies;
use crate::gpu::tile::{Window, column, element, filled, load, row, warp};
use crate::{Attention, Layout};

/// Keys that are skipped together. Every [`Tiling::step`] divides it.
const RUN: usize = 64;
/// Words of a run of keys: their furthest reach, their nearest, and the first key that its own rows
/// or later ones see.
const RUN_WORDS: usize = 3;

/// Appends the reach of each key, and then the words of each run. Returns where they start.
pub(in crate::gpu) fn write_reach(words: &mut Words, layout: &Layout) -> usize {
    let mut reach = vec![0; layout.positions().len()];
    for span in layout.tiles.iter().flat_map(|tile| &tile.spans) {
        let keys = &mut reach[span.extent.slot..][..span.extent.len];
        keys.iter_mut().for_each(|reach| *reach = span.rows.end.max(*reach));
    }
    let start = words.append(reach.iter().copied());
    let mut first_seen = 0;
    for (run, keys) in reach.chunks(RUN).enumerate() {
        while reach[first_seen] <= run * RUN {
            first_seen += 1;
        }
        let furthest = keys.iter().copied().fold(0, usize::max);
        let nearest = keys.iter().copied().fold(usize::MAX, usize::min);
        words.append([furthest, nearest, first_seen]);
    }
    start
}

/// Where a batch's words are, and how many tokens it has.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Tree {
    pub(super) reach: usize,
    pub(super) positions: usize,
    pub(super) tokens: usize,
}

#[cube]
fn run_word(words: &Array<u32>, tree: Tree, key: usize, which: usize) -> usize {
    words[tree.reach + tree.tokens + key / RUN * RUN_WORDS + which] as usize
}

#[cube]
pub(super) fn reach_of(words: &Array<u32>, tree: Tree, key: usize) -> usize {
    words[tree.reach + key.min(tree.tokens - 1)] as usize
}

/// `reach` is the key's.
#[cube]
pub(super) fn sees(
    words: &Array<u32>,
    tree: Tree,
    query: usize,
    key: usize,
    reach: usize,
    #[comptime] t: Tiling,
) -> bool {
    let mut is_seen = key <= query && query < reach;
    if comptime!(t.window > 0) {
        let query_position = words[tree.positions + query.min(tree.tokens - 1)] as usize;
        let key_position = words[tree.positions + key.min(tree.tokens - 1)] as usize;
        is_seen = is_seen && query_position < key_position + t.window;
    }
    is_seen
}

/// Of any key in the run that holds `key`.
#[cube]
pub(super) fn furthest_reach(words: &Array<u32>, tree: Tree, key: usize) -> usize {
    run_word(words, tree, key, 0usize)
}

/// The first query of this cube. Late queries have the most keys, so they start first.
#[cube]
pub(super) fn first_query(tree: Tree, #[comptime] t: Tiling) -> usize {
    let rows = comptime!(t.rows());
    ((tree.tokens - 1) / rows - CUBE_POS_Y as usize) * rows
}

/// The first tile of keys that this cube's queries need.
#[cube]
pub(super) fn first_keys(words: &Array<u32>, tree: Tree, #[comptime] t: Tiling) -> usize {
    run_word(words, tree, first_query(tree, t), 2usize) / t.step * t.step
}

/// The next such tile after the one at `start`. Their own keys are always seen, so it ends there.
#[cube]
pub(super) fn next_keys(
    words: &Array<u32>,
    tree: Tree,
    start: usize,
    #[comptime] t: Tiling,
) -> usize {
    let first = first_query(tree, t);
    let mut next = start + t.step;
    while next < first && furthest_reach(words, tree, next.min(first)) <= first {
        next += t.step;
    }
    next
}

/// One head of the rows from `first` on, in a matrix with `heads` heads in a row.
#[cube]
pub(super) fn head_window(
    tree: Tree,
    first: usize,
    head: usize,
    #[comptime] heads: usize,
    #[comptime] t: Tiling,
) -> Window {
    let across = comptime!(t.tiles.across());
    Window {
        start: (first * heads + head) * across,
        stride: comptime!(heads * across).runtime(),
        rows: tree.tokens - first,
    }
}

/// Starts to copy the keys from `start` on, and after them their values, to a stage of `streamed`.
#[cube]
pub(super) fn fetch_keys<E: Float, N: Size>(
    streamed: &mut SharedMemory<Vector<E, N>>,
    stage: usize,
    qkv: &Array<Vector<E, N>>,
    tree: Tree,
    start: usize,
    #[comptime] t: Tiling,
) {
    if start < (first_query(tree, t) + comptime!(t.rows())).min(tree.tokens) {
        let all = comptime!(t.heads.all());
        let head = t.heads.query + CUBE_POS_X as usize / comptime!(t.heads.group());
        let keys = head_window(tree, start, head, all, t);
        let values = head_window(tree, start, head + t.heads.key_value, all, t);
        load(streamed, 2 * stage * t.step, t.step, qkv, keys, t.tiles);
        load(streamed, (2 * stage + 1) * t.step, t.step, qkv, values, t.tiles);
    }
    commit_copies(t.tiles.tensor_cores);
}

/// What the scores of the keys from `start` on are added to: 0, or a mask where a query may not see.
#[cube]
pub(super) fn key_mask(
    words: &Array<u32>,
    tree: Tree,
    start: usize,
    #[comptime] t: Tiling,
) -> Array<f32> {
    let mut scores = filled(comptime!(t.scores()), 0f32);
    let first = first_query(tree, t);
    let end = (first + comptime!(t.rows())).min(tree.tokens);
    if comptime!(t.window > 0)
        || start + t.step > first
        || run_word(words, tree, start, 1usize) < end
    {
        #[unroll]
        for own in 0..comptime!(t.step / 4) {
            let key = start + column(own);
            let reach = reach_of(words, tree, key);
            #[unroll]
            for line in 0..comptime!(t.lines()) {
                let query = first + warp() * comptime!(t.warp_rows()) + row(line);
                let i = comptime!(element(line, own, t.step));
                scores[i] = select(sees(words, tree, query, key, reach, t), 0f32, f32::new(MASKED));
            }
        }
    }
    scores
}

fn cubes(tokens: usize, heads: usize, t: Tiling) -> CubeCount {
    CubeCount::Static(heads as u32, tokens.div_ceil(t.rows()) as u32, 1)
}

/// The output, and the logarithm of each softmax's denominator.
pub(in crate::gpu) fn forward<R: CubeRuntime>(
    qkv: &Dense<R>,
    layer: &Attention<Gpu<R>>,
    batch: &Batch<R>,
) -> [Dense<R>; 2] {
    let heads = layer.heads;
    let t = Tiling::of_layer(Pass::Forward, layer, batch);
    let out = qkv.beside([qkv.rows, heads.query * heads.dim], qkv.dtype());
    let norms = qkv.beside([qkv.rows, heads.query], DType::F32);
    attention_kernel::launch(
        qkv.client(),
        cubes(qkv.rows, heads.query, t),
        cube(t.tiles.units()),
        t.tiles.width(),
        qkv.arg(),
        batch.words.arg(),
        sinks(layer, qkv),
        out.arg(),
        norms.arg(),
        batch.reach(layer.is_windowed),
        batch.positions,
        qkv.rows,
        t,
        qkv.storage(),
    );
    [out, norms]
}

pub(in crate::gpu) fn backward<R: CubeRuntime>(
    grad: &Dense<R>,
    qkv: &Dense<R>,
    [out, norms]: &[Dense<R>; 2],
    layer: &Attention<Gpu<R>>,
    batch: &Batch<R>,
) -> Dense<R> {
    let heads = layer.heads;
    let by_qkv = qkv.twin();
    let summaries = qkv.beside([heads.query, 2 * qkv.rows.next_multiple_of(2)], DType::F32);
    let t = Tiling::of_layer(Pass::QueryGradient, layer, batch);
    query_gradient_kernel::launch(
        qkv.client(),
        cubes(qkv.rows, heads.query, t),
        cube(t.tiles.units()),
        t.tiles.width(),
        qkv.arg(),
        grad.arg(),
        out.arg(),
        norms.arg(),
        batch.words.arg(),
        summaries.arg(),
        by_qkv.arg(),
        batch.reach(layer.is_windowed),
        batch.positions,
        qkv.rows,
        t,
        qkv.storage(),
    );
    let t = Tiling::of_layer(Pass::KeyGradient, layer, batch);
    key_gradient_kernel::launch(
        qkv.client(),
        cubes(qkv.rows, heads.key_value, t),
        cube(t.tiles.units()),
        t.tiles.width(),
        qkv.arg(),
        grad.arg(),
        summaries.arg(),
        batch.words.arg(),
        by_qkv.arg(),
        batch.reach(layer.is_windowed),
        batch.positions,
        qkv.rows,
        t,
        qkv.storage(),
    );
    by_qkv
}
