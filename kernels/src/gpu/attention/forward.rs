//! The forward pass over a packed batch.

use cubecl::prelude::*;

use super::packed::{is_seen, sees};
use super::tile::{MASKED, Pair, Softmax, Tiling, column, dot, load, row, tile};

/// The first query of this cube. Late queries have the most keys, so they start first.
#[cube]
#[allow(arithmetic_overflow, reason = "on the host, the two built-ins are placeholders")]
pub(super) fn first_query(#[comptime] t: Tiling) -> usize {
    (CUBE_COUNT_X - 1 - CUBE_POS_X) as usize * comptime!(t.rows())
}

/// A cube for each tile of queries and each head.
#[cube(launch)]
pub(super) fn attention_kernel<E: Float, N: Size>(
    q: &Array<Vector<E, N>>,
    k: &Array<Vector<E, N>>,
    v: &Array<Vector<E, N>>,
    reach: &Array<u32>,
    out: &mut Array<Pair<E>>,
    norms: &mut Array<f32>,
    tokens: usize,
    #[comptime] t: Tiling,
    #[define(E)] _dtype: StorageType,
) {
    let (first, head) = (first_query(t), CUBE_POS_Y as usize);
    let (rows, key_heads) = (comptime!(t.rows()), comptime!(t.key_heads()));
    let mut queries = tile::<E, N>(rows, t);
    let mut keys = tile::<E, N>(t.step, t);
    let mut values = tile::<E, N>(t.step, t);
    load(&mut queries, 0usize, rows, q, first, tokens, head, t.heads, t);
    let mut softmax = Softmax::new(t);
    for start in range_stepped(0usize, (first + rows).min(tokens), t.step) {
        if is_seen(reach, tokens, start, first) {
            sync_cube();
            load(&mut keys, 0usize, t.step, k, start, tokens, head / t.group, key_heads, t);
            load(&mut values, 0usize, t.step, v, start, tokens, head / t.group, key_heads, t);
            sync_cube();
            let mut scores = dot(&queries, &keys, t);
            #[unroll]
            for i in 0..comptime!(t.step / 2) {
                let is_visible = sees(reach, tokens, first + row(i), start + column(i));
                scores[i] = select(is_visible, scores[i] * comptime!(t.scale()), f32::new(MASKED));
            }
            softmax.absorb(&mut scores, &values, t);
        }
    }
    #[unroll]
    for half in 0..2usize {
        let query = first + row(comptime!(2 * half));
        softmax.finish(out, norms, query * t.heads + head, query < tokens, half, t);
    }
}
