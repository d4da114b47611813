//! The backward pass over a packed batch. One kernel owns queries and the other keys, and each
//! computes the scores again, so that no sum needs atomics and results repeat.
//!
//! The first leaves the second a *summary* of each query: its softmax's log-denominator, and
//! `grad · out`. They are `[heads, tokens, 2]`, with the tokens made an even number.

use cubecl::prelude::*;

use super::packed::{
    Tree, fetch_keys, first_keys, first_query, furthest_reach, head_window, key_mask, next_keys,
    reach_of, sees,
};
use super::softmax::MASKED;
use super::tiling::Tiling;
use crate::gpu::directive::{await_copies, commit_copies};
use crate::gpu::tile::{
    Pair, blend, column, copy, dot, element, filled, load, row, row_sum, store, tile, warp,
};
use crate::gpu::values::{quick_exp, total, wide};

/// The summaries of two queries.
type Summaries = Vector<f32, Const<4>>;

/// A cube for each head and each tile of queries.
#[cube(launch)]
pub(super) fn query_gradient_kernel<E: Float, N: Size>(
    qkv: &Array<Vector<E, N>>,
    grad: &Array<Vector<E, N>>,
    out: &Array<Vector<E, N>>,
    norms: &Array<f32>,
    words: &Array<u32>,
    summaries: &mut Array<f32>,
    by_qkv: &mut Array<Pair<E>>,
    reach: usize,
    positions: usize,
    tokens: usize,
    #[comptime] t: Tiling,
    #[define(E)] _dtype: StorageType,
) {
    let tree = Tree { reach, positions, tokens };
    let head = CUBE_POS_X as usize;
    let first = first_query(tree, t);
    let rows = comptime!(t.rows());
    let all = comptime!(t.heads.all());
    let scale = comptime!(t.scale());
    let own_row = warp() * comptime!(t.warp_rows());
    let mut queries = tile::<E, N>(rows, t.tiles);
    let mut grads = tile::<E, N>(rows, t.tiles);
    let mut streamed = tile::<E, N>(comptime!(t.streamed_rows()), t.tiles);
    load(&mut queries, 0usize, rows, qkv, head_window(tree, first, head, all, t), t.tiles);
    load(&mut grads, 0usize, rows, grad, head_window(tree, first, head, t.heads.query, t), t.tiles);
    let mut stage = 0usize;
    let mut start = first_keys(words, tree, t);
    fetch_keys(&mut streamed, stage, qkv, tree, start, t);

    let across = comptime!(t.tiles.across());
    let even_tokens = tokens + tokens % 2;
    let mut norm = filled(comptime!(t.lines()), 0f32);
    let mut overlap = filled(comptime!(t.lines()), 0f32);
    #[unroll]
    for line in 0..comptime!(t.lines()) {
        let query = first + own_row + row(line);
        let index = query.min(tokens - 1) * t.heads.query + head;
        let mut sum = 0f32;
        for i in range_stepped(UNIT_POS_X as usize % 4, across, 4usize) {
            sum += total(wide(grad[index * across + i]) * wide(out[index * across + i]));
        }
        norm[line] = norms[index];
        overlap[line] = row_sum(sum);
        if query < even_tokens && UNIT_POS_X.is_multiple_of(4) {
            summaries[2 * (head * even_tokens + query)] = norm[line];
            summaries[2 * (head * even_tokens + query) + 1] = overlap[line];
        }
    }

    let mut sums = filled(comptime!(t.sums()), 0f32);
    while start < (first + rows).min(tokens) {
        let next = next_keys(words, tree, start, t);
        await_copies(0usize, t.tiles.tensor_cores);
        if comptime!(t.stages() == 2) {
            fetch_keys(&mut streamed, 1 - stage, qkv, tree, next, t);
        }
        let keys = 2 * stage * t.step;
        let mut slopes = key_mask(words, tree, start, t);
        dot(&mut slopes, &queries, own_row, t.blocks, &streamed, keys, t.step, t.tiles);
        let mut by_weight = filled(comptime!(t.scores()), 0f32);
        dot(&mut by_weight, &grads, own_row, t.blocks, &streamed, keys + t.step, t.step, t.tiles);
        #[unroll]
        for line in 0..comptime!(t.lines()) {
            #[unroll]
            for own in 0..comptime!(t.step / 4) {
                let i = comptime!(element(line, own, t.step));
                let weight = quick_exp(slopes[i] * scale - norm[line]);
                slopes[i] = weight * (by_weight[i] - overlap[line]);
            }
        }
        blend(&mut sums, &slopes, t.blocks, &streamed, keys, t.step, t.tiles);
        if comptime!(t.stages() == 2) {
            stage = 1 - stage;
        } else {
            sync_cube();
            fetch_keys(&mut streamed, stage, qkv, tree, next, t);
        }
        start = next;
    }
    #[unroll]
    for line in 0..comptime!(t.lines()) {
        let query = first + own_row + row(line);
        if query < tokens {
            let at = (query * all + head) * comptime!(t.heads.dim / 2);
            store(by_qkv, at, &sums, line, f32::new(scale), t.tiles);
        }
    }
}

/// The query head and the first query of a tile, which is the `turn`th that streams past the keys
/// from `first` on. All the heads of a tile come before the next tile.
#[cube]
fn queries_of(turn: usize, first: usize, #[comptime] t: Tiling) -> (usize, usize) {
    let group = comptime!(t.heads.group());
    (CUBE_POS_X as usize * group + turn % group, first + turn / group * t.step)
}

/// Starts to copy a tile of queries, after them their gradients, and their summaries to a stage.
#[cube]
fn fetch_queries<E: Float, N: Size>(
    streamed: &mut SharedMemory<Vector<E, N>>,
    streamed_summaries: &mut SharedMemory<Summaries>,
    qkv: &Array<Vector<E, N>>,
    grad: &Array<Vector<E, N>>,
    summaries: &Array<Summaries>,
    tree: Tree,
    turn: usize,
    first: usize,
    #[comptime] t: Tiling,
) {
    let (head, start) = queries_of(turn, first, t);
    let stage = turn % comptime!(t.stages());
    let queries = head_window(tree, start, head, comptime!(t.heads.all()), t);
    let grads = head_window(tree, start, head, t.heads.query, t);
    load(streamed, 2 * stage * t.step, t.step, qkv, queries, t.tiles);
    load(streamed, (2 * stage + 1) * t.step, t.step, grad, grads, t.tiles);
    let unit = UNIT_POS_X as usize;
    let pairs = comptime!(t.step / 2);
    if unit < pairs {
        let all_pairs = tree.tokens.div_ceil(2);
        let from = head * all_pairs + (start / 2 + unit).min(all_pairs - 1);
        copy(streamed_summaries, stage * pairs + unit, summaries, from, 4usize, t.tiles);
    }
    commit_copies(t.tiles.tensor_cores);
}

/// A cube for each key head and each tile of keys. Its results have a row for each key.
#[cube(launch)]
pub(super) fn key_gradient_kernel<E: Float, N: Size>(
    qkv: &Array<Vector<E, N>>,
    grad: &Array<Vector<E, N>>,
    summaries: &Array<Summaries>,
    words: &Array<u32>,
    by_qkv: &mut Array<Pair<E>>,
    reach: usize,
    positions: usize,
    tokens: usize,
    #[comptime] t: Tiling,
    #[define(E)] _dtype: StorageType,
) {
    let tree = Tree { reach, positions, tokens };
    let rows = comptime!(t.rows());
    let all = comptime!(t.heads.all());
    let scale = comptime!(t.scale());
    let first = CUBE_POS_Y as usize * rows;
    let key_head = t.heads.query + CUBE_POS_X as usize;
    let value_head = key_head + t.heads.key_value;
    let own_row = warp() * comptime!(t.warp_rows());
    let mut keys = tile::<E, N>(rows, t.tiles);
    let mut values = tile::<E, N>(rows, t.tiles);
    let mut streamed = tile::<E, N>(comptime!(t.streamed_rows()), t.tiles);
    let mut known = SharedMemory::<Summaries>::new(comptime!(t.stages() * t.step / 2));
    load(&mut keys, 0usize, rows, qkv, head_window(tree, first, key_head, all, t), t.tiles);
    load(&mut values, 0usize, rows, qkv, head_window(tree, first, value_head, all, t), t.tiles);
    fetch_queries(&mut streamed, &mut known, qkv, grad, summaries, tree, 0usize, first, t);

    // A tile lies in at most two runs.
    let last = (first + rows).min(tokens) - 1;
    let end = furthest_reach(words, tree, first).max(furthest_reach(words, tree, last));
    let turns = (end - first).div_ceil(t.step) * comptime!(t.heads.group());
    let mut nearest = tokens;
    #[unroll]
    for line in 0..comptime!(t.lines()) {
        nearest = nearest.min(reach_of(words, tree, first + own_row + row(line)));
    }

    let mut key_sums = filled(comptime!(t.sums()), 0f32);
    let mut value_sums = filled(comptime!(t.sums()), 0f32);
    for turn in 0..turns {
        await_copies(0usize, t.tiles.tensor_cores);
        if comptime!(t.stages() == 2) && turn + 1 < turns {
            fetch_queries(
                &mut streamed,
                &mut known,
                qkv,
                grad,
                summaries,
                tree,
                turn + 1,
                first,
                t,
            );
        }
        let (_, start) = queries_of(turn, first, t);
        let stage = turn % comptime!(t.stages());
        let queries = 2 * stage * t.step;
        let grads = queries + t.step;
        let mut weights = filled(comptime!(t.scores()), 0f32);
        if comptime!(t.window > 0) || start < first + rows || start + t.step > nearest {
            #[unroll]
            for line in 0..comptime!(t.lines()) {
                let key = first + own_row + row(line);
                let reach = reach_of(words, tree, key);
                #[unroll]
                for own in 0..comptime!(t.step / 4) {
                    let query = start + column(own);
                    let i = comptime!(element(line, own, t.step));
                    weights[i] =
                        select(sees(words, tree, query, key, reach, t), 0f32, f32::new(MASKED));
                }
            }
        }
        dot(&mut weights, &keys, own_row, t.blocks, &streamed, queries, t.step, t.tiles);
        let mut slopes = filled(comptime!(t.scores()), 0f32);
        dot(&mut slopes, &values, own_row, t.blocks, &streamed, grads, t.step, t.tiles);
        #[unroll]
        for run in 0..comptime!(t.step / 8) {
            let two = known[(stage * t.step + column(comptime!(2 * run))) / 2];
            #[unroll]
            for line in 0..comptime!(t.lines()) {
                #[unroll]
                for which in 0..2usize {
                    let i = comptime!(element(line, 2 * run + which, t.step));
                    weights[i] = quick_exp(weights[i] * scale - two[2 * which]);
                    slopes[i] = weights[i] * (slopes[i] - two[2 * which + 1]);
                }
            }
        }
        blend(&mut value_sums, &weights, t.blocks, &streamed, grads, t.step, t.tiles);
        blend(&mut key_sums, &slopes, t.blocks, &streamed, queries, t.step, t.tiles);
        if comptime!(t.stages() == 1) && turn + 1 < turns {
            sync_cube();
            fetch_queries(
                &mut streamed,
                &mut known,
                qkv,
                grad,
                summaries,
                tree,
                turn + 1,
                first,
                t,
            );
        }
    }
    let pairs = comptime!(t.heads.dim / 2);
    #[unroll]
    for line in 0..comptime!(t.lines()) {
        let key = first + own_row + row(line);
        if key < tokens {
            store(
                by_qkv,
                (key * all + key_head) * pairs,
                &key_sums,
                line,
                f32::new(scale),
                t.tiles,
            );
            store(by_qkv, (key * all + value_head) * pairs, &value_sums, line, 1f32, t.tiles);
        }
    }
}
