//! The forward pass over a packed batch.

use cubecl::prelude::*;

use super::packed::{Tree, fetch_keys, first_keys, first_query, head_window, key_mask, next_keys};
use super::softmax::Softmax;
use super::tiling::Tiling;
use crate::gpu::directive::await_copies;
use crate::gpu::tile::{Pair, dot, load, row, tile, warp};

/// A cube for each head and each tile of queries.
#[cube(launch)]
pub(super) fn attention_kernel<E: Float, N: Size>(
    qkv: &Array<Vector<E, N>>,
    words: &Array<u32>,
    sinks: &Array<f32>,
    out: &mut Array<Pair<E>>,
    norms: &mut Array<f32>,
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
    let own_row = warp() * comptime!(t.warp_rows());
    let mut queries = tile::<E, N>(rows, t.tiles);
    let mut streamed = tile::<E, N>(comptime!(t.streamed_rows()), t.tiles);
    let window = head_window(tree, first, head, comptime!(t.heads.all()), t);
    load(&mut queries, 0usize, rows, qkv, window, t.tiles);

    let mut softmax = Softmax::new(t);
    if t.has_sinks {
        softmax.start_with_sink(sinks[head], t);
    }
    let mut stage = 0usize;
    let mut start = first_keys(words, tree, t);
    fetch_keys(&mut streamed, stage, qkv, tree, start, t);
    while start < (first + rows).min(tokens) {
        let next = next_keys(words, tree, start, t);
        await_copies(0usize, t.tiles.tensor_cores);
        if comptime!(t.stages() == 2) {
            fetch_keys(&mut streamed, 1 - stage, qkv, tree, next, t);
        }
        let keys = 2 * stage * t.step;
        let mut scores = key_mask(words, tree, start, t);
        dot(&mut scores, &queries, own_row, t.blocks, &streamed, keys, t.step, t.tiles);
        softmax.absorb(&mut scores, &streamed, keys + t.step, t);
        if comptime!(t.stages() == 2) {
            stage = 1 - stage;
        } else {
            sync_cube();
            fetch_keys(&mut streamed, stage, qkv, tree, next, t);
        }
        start = next;
    }
    softmax.close(t);
    #[unroll]
    for line in 0..comptime!(t.lines()) {
        let query = first + own_row + row(line);
        if query < tokens {
            softmax.write(out, norms, query * t.heads.query + head, line, t);
        }
    }
}
