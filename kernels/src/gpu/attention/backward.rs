//! The backward pass over a packed batch. One kernel owns queries and the other keys, and each
//! computes the scores again, so that no sum needs atomics and results repeat.

use cubecl::prelude::*;

use super::forward::first_query;
use super::packed::{BLOCK, is_seen, sees};
use super::tile::{
    Pair, Tiling, blend, column, dot, filled, load, quick_exp, row, row_sum, store, tile,
};
use crate::gpu::rowwise::wide;

/// A cube for each tile of queries and each head. It also leaves `grad · out` in `overlaps`.
#[cube(launch)]
pub(super) fn query_gradient_kernel<E: Float, N: Size>(
    q: &Array<Vector<E, N>>,
    k: &Array<Vector<E, N>>,
    v: &Array<Vector<E, N>>,
    grad: &Array<Vector<E, N>>,
    out: &Array<Vector<E, N>>,
    norms: &Array<f32>,
    reach: &Array<u32>,
    overlaps: &mut Array<f32>,
    by_q: &mut Array<Pair<E>>,
    tokens: usize,
    #[comptime] t: Tiling,
    #[define(E)] _dtype: StorageType,
) {
    let (first, head) = (first_query(t), CUBE_POS_Y as usize);
    let (rows, key_heads, across) =
        (comptime!(t.rows()), comptime!(t.key_heads()), comptime!(t.across()));
    let mut queries = tile::<E, N>(rows, t);
    let mut grads = tile::<E, N>(rows, t);
    let mut keys = tile::<E, N>(t.step, t);
    let mut values = tile::<E, N>(t.step, t);
    load(&mut queries, 0usize, rows, q, first, tokens, head, t.heads, t);
    load(&mut grads, 0usize, rows, grad, first, tokens, head, t.heads, t);

    let mut norm = filled(2usize, 0f32);
    let mut overlap = filled(2usize, 0f32);
    #[unroll]
    for half in 0..2usize {
        let index = (first + row(comptime!(2 * half))).min(tokens - 1) * t.heads + head;
        let mut sum = 0f32;
        for i in range_stepped(UNIT_POS as usize % 4, across, 4usize) {
            let terms = wide(grad[index * across + i]) * wide(out[index * across + i]);
            #[unroll]
            for lane in 0..t.width {
                sum += terms[lane];
            }
        }
        norm[half] = norms[index];
        overlap[half] = row_sum(sum);
    }

    let mut sums = filled(comptime!(t.padded() / 2), 0f32);
    for start in range_stepped(0usize, (first + rows).min(tokens), t.step) {
        if is_seen(reach, tokens, start, first) {
            sync_cube();
            load(&mut keys, 0usize, t.step, k, start, tokens, head / t.group, key_heads, t);
            load(&mut values, 0usize, t.step, v, start, tokens, head / t.group, key_heads, t);
            sync_cube();
            let mut slopes = dot(&queries, &keys, t);
            let by_weight = dot(&grads, &values, t);
            #[unroll]
            for i in 0..comptime!(t.step / 2) {
                let half = comptime!(i % 4 / 2);
                let weight = quick_exp(slopes[i] * comptime!(t.scale()) - norm[half]);
                let is_visible = sees(reach, tokens, first + row(i), start + column(i));
                slopes[i] = select(is_visible, weight * (by_weight[i] - overlap[half]), 0f32);
            }
            blend(&mut sums, &slopes, &keys, t);
        }
    }
    #[unroll]
    for half in 0..2usize {
        let query = first + row(comptime!(2 * half));
        if query < tokens {
            store(by_q, query * t.heads + head, &sums, half, f32::new(comptime!(t.scale())), t);
            if UNIT_POS.is_multiple_of(4) {
                overlaps[query * t.heads + head] = overlap[half];
            }
        }
    }
}

/// A cube for each tile of keys and each key head. Its results have a row for each key.
#[cube(launch)]
pub(super) fn key_gradient_kernel<E: Float, N: Size>(
    q: &Array<Vector<E, N>>,
    k: &Array<Vector<E, N>>,
    v: &Array<Vector<E, N>>,
    grad: &Array<Vector<E, N>>,
    norms: &Array<f32>,
    overlaps: &Array<f32>,
    reach: &Array<u32>,
    by_k: &mut Array<Pair<E>>,
    by_v: &mut Array<Pair<E>>,
    tokens: usize,
    #[comptime] t: Tiling,
    #[define(E)] _dtype: StorageType,
) {
    let (rows, key_heads) = (comptime!(t.rows()), comptime!(t.key_heads()));
    let (first, key_head) = (CUBE_POS_X as usize * rows, CUBE_POS_Y as usize);
    let mut keys = tile::<E, N>(rows, t);
    let mut values = tile::<E, N>(rows, t);
    let mut queries = tile::<E, N>(t.step, t);
    let mut grads = tile::<E, N>(t.step, t);
    load(&mut keys, 0usize, rows, k, first, tokens, key_head, key_heads, t);
    load(&mut values, 0usize, rows, v, first, tokens, key_head, key_heads, t);
    let last = (first + rows).min(tokens) - 1;
    // A tile lies in at most two blocks.
    let end = reach[tokens + first / BLOCK].max(reach[tokens + last / BLOCK]) as usize;

    let mut key_sums = filled(comptime!(t.padded() / 2), 0f32);
    let mut value_sums = filled(comptime!(t.padded() / 2), 0f32);
    for head in key_head * t.group..(key_head + 1) * t.group {
        for start in range_stepped(first, end, t.step) {
            sync_cube();
            load(&mut queries, 0usize, t.step, q, start, tokens, head, t.heads, t);
            load(&mut grads, 0usize, t.step, grad, start, tokens, head, t.heads, t);
            sync_cube();
            let mut weights = dot(&keys, &queries, t);
            let mut slopes = dot(&values, &grads, t);
            #[unroll]
            for i in 0..comptime!(t.step / 2) {
                let query = start + column(i);
                let index = query.min(tokens - 1) * t.heads + head;
                let weight = quick_exp(weights[i] * comptime!(t.scale()) - norms[index]);
                weights[i] = select(sees(reach, tokens, query, first + row(i)), weight, 0f32);
                slopes[i] = weights[i] * (slopes[i] - overlaps[index]);
            }
            blend(&mut value_sums, &weights, &grads, t);
            blend(&mut key_sums, &slopes, &queries, t);
        }
    }
    #[unroll]
    for half in 0..2usize {
        let key = first + row(comptime!(2 * half));
        if key < tokens {
            let index = key * key_heads + key_head;
            store(by_k, index, &key_sums, half, f32::new(comptime!(t.scale())), t);
            store(by_v, index, &value_sums, half, 1f32, t);
        }
    }
}
