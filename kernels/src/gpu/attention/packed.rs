//! Attention within a packed batch.
//!
//! Its rows are a depth-first walk of a tree, so the queries that see a key are one stretch of
//! rows, from the key itself to its *reach*. A tile of keys that no query of a tile sees is skipped.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::backward::{key_gradient_kernel, query_gradient_kernel};
use super::forward::attention_kernel;
use super::tile::{Tiling, WARP};
use crate::gpu::buffer::{Dense, cube};
use crate::{Heads, Layout};

/// Keys that are skipped together. Every [`Tiling::step`] divides it.
pub(super) const BLOCK: usize = 32;

/// The reach of each key, and then the furthest of each block.
fn reach<R: CubeRuntime>(layout: &Layout, beside: &Dense<R>) -> Dense<R> {
    layout.on_device("reach", || {
        let mut reach = vec![0; layout.positions().len()];
        for span in layout.tiles.iter().flat_map(|tile| &tile.spans) {
            let keys = &mut reach[span.extent.slot..][..span.extent.len];
            keys.iter_mut().for_each(|reach| *reach = (span.rows.end as u32).max(*reach));
        }
        let blocks =
            Vec::from_iter(reach.chunks(BLOCK).filter_map(|keys| keys.iter().max()).copied());
        beside.words(&[reach, blocks].concat())
    })
}

#[cube]
pub(super) fn sees(reach: &Array<u32>, tokens: usize, query: usize, key: usize) -> bool {
    key <= query && query < reach[key.min(tokens - 1)] as usize
}

/// Whether any query from `first` on sees a key of the block that holds `key`.
#[cube]
pub(super) fn is_seen(reach: &Array<u32>, tokens: usize, key: usize, first: usize) -> bool {
    reach[tokens + key / BLOCK] as usize > first
}

fn cubes(tokens: usize, heads: usize, t: Tiling) -> CubeCount {
    CubeCount::Static(tokens.div_ceil(t.rows()) as u32, heads as u32, 1)
}

pub(in crate::gpu) fn forward<R: CubeRuntime>(
    [q, k, v]: &[Dense<R>; 3],
    heads: Heads,
    layout: &Layout,
) -> [Dense<R>; 2] {
    let (t, out, norms) =
        (Tiling::new(q, heads), q.twin(), q.beside([q.rows, heads.query], DType::F32));
    attention_kernel::launch(
        q.client(),
        cubes(q.rows, heads.query, t),
        cube(t.warps * WARP),
        t.width,
        q.arg(),
        k.arg(),
        v.arg(),
        reach(layout, q).arg(),
        out.arg(),
        norms.arg(),
        q.rows,
        t,
        q.storage(),
    );
    [out, norms]
}

pub(in crate::gpu) fn backward<R: CubeRuntime>(
    grad: &Dense<R>,
    [q, k, v]: &[Dense<R>; 3],
    [out, norms]: &[Dense<R>; 2],
    heads: Heads,
    layout: &Layout,
) -> [Dense<R>; 3] {
    let (t, reach) = (Tiling::new(q, heads), reach(layout, q));
    let [by_q, by_k, by_v, overlaps] = [q, k, v, norms].map(Dense::twin);
    query_gradient_kernel::launch(
        q.client(),
        cubes(q.rows, heads.query, t),
        cube(t.warps * WARP),
        t.width,
        q.arg(),
        k.arg(),
        v.arg(),
        grad.arg(),
        out.arg(),
        norms.arg(),
        reach.arg(),
        overlaps.arg(),
        by_q.arg(),
        q.rows,
        t,
        q.storage(),
    );
    key_gradient_kernel::launch(
        q.client(),
        cubes(q.rows, heads.key_value, t),
        cube(t.warps * WARP),
        t.width,
        q.arg(),
        k.arg(),
        v.arg(),
        grad.arg(),
        norms.arg(),
        overlaps.arg(),
        reach.arg(),
        by_k.arg(),
        by_v.arg(),
        q.rows,
        t,
        q.storage(),
    );
    [by_q, by_k, by_v]
}
