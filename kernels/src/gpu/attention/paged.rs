//! Attention over the paged KV cache.
//!
//! A cube takes one of the layout's tiles, with a warp for each query head that shares a key head,
//! so a group's prompt is read once for its members and for those heads. When tiles are few, their
//! pages are dealt among several cubes, whose results are merged.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::tile::{
    MASKED, Pair, Softmax, Tiling, WARP, WARP_ROWS, column, dot, load, tile, warp_row,
};
use crate::gpu::Mode;
use crate::gpu::buffer::{Dense, UNITS, cube, spread};
use crate::{Heads, Layout, PAGE_TOKENS};

/// Enough cubes to fill a large GPU.
const BUSY_CUBES: usize = 1024;
/// Fewer pages than this do not repay a cube.
const PAGES_PER_SPLIT: usize = 4;
/// Words of a tile: its first row, its end, and where its spans start and end.
const TILE: usize = 4;
/// Words of a span: its first row, its end, its first slot, its length and its position.
const SPAN: usize = 5;

/// One layer's keys and values, `[slots, heads * dim]`.
pub struct KvCache<R: CubeRuntime> {
    heads: Heads,
    keys: Dense<R>,
    values: Dense<R>,
}

/// Each row's slot, each row's position, the tiles, and the spans.
fn plan(layout: &Layout) -> Vec<u32> {
    let mut words = [&layout.slots, layout.positions()].concat();
    let mut at = words.len() + TILE * layout.tiles.len();
    for tile in &layout.tiles {
        words.extend([tile.rows.start, tile.rows.end, at, at + SPAN * tile.spans.len()]);
        at += SPAN * tile.spans.len();
    }
    for span in layout.tiles.iter().flat_map(|tile| &tile.spans) {
        words.extend([
            span.rows.start,
            span.rows.end,
            span.extent.slot,
            span.extent.len,
            span.position,
        ]);
    }
    words.into_iter().map(|word| word as u32).collect()
}

#[cube(launch)]
fn append_kernel<E: Float, N: Size>(
    k: &Array<Vector<E, N>>,
    v: &Array<Vector<E, N>>,
    plan: &Array<u32>,
    keys: &mut Array<Vector<E, N>>,
    values: &mut Array<Vector<E, N>>,
    len: usize,
    cols: usize,
    #[define(E)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < len {
        let at = plan[ABSOLUTE_POS / cols] as usize * cols + ABSOLUTE_POS % cols;
        keys[at] = k[ABSOLUTE_POS];
        values[at] = v[ABSOLUTE_POS];
    }
}

/// Cubes count tiles, then sets of heads, then splits. Results are `[splits, tokens, heads]`.
#[cube(launch)]
fn paged_kernel<E: Float, N: Size>(
    q: &Array<Vector<E, N>>,
    k: &Array<Vector<E, N>>,
    v: &Array<Vector<E, N>>,
    plan: &Array<u32>,
    parts: &mut Array<Pair<f32>>,
    norms: &mut Array<f32>,
    tokens: usize,
    #[comptime] t: Tiling,
    #[define(E)] _dtype: StorageType,
) {
    let (sets, key_heads) = (comptime!(t.group.div_ceil(t.warps)), comptime!(t.key_heads()));
    let (key_head, first_member) =
        (CUBE_POS_Y as usize / sets, CUBE_POS_Y as usize % sets * t.warps);
    let (at, split) = (2 * tokens + TILE * CUBE_POS_X as usize, CUBE_POS_Z as usize);
    let (first, end) = (plan[at] as usize, plan[at + 1] as usize);
    let mut queries = tile::<E, N>(comptime!(t.rows()), t);
    let mut keys = tile::<E, N>(t.step, t);
    let mut values = tile::<E, N>(t.step, t);
    #[unroll]
    for warp in 0..t.warps {
        let head = key_head * t.group + (first_member + warp).min(comptime!(t.group - 1));
        load(&mut queries, comptime!(warp * WARP_ROWS), WARP_ROWS, q, first, end, head, t.heads, t);
    }

    let mut softmax = Softmax::new(t);
    let own = plan[at + 2] as usize + SPAN * split;
    for span in range_stepped(own, plan[at + 3] as usize, SPAN * CUBE_COUNT_Z as usize) {
        let (slot, len) = (plan[span + 2] as usize, plan[span + 3] as usize);
        for start in range_stepped(0usize, len, t.step) {
            sync_cube();
            load(&mut keys, 0usize, t.step, k, slot + start, slot + len, key_head, key_heads, t);
            load(&mut values, 0usize, t.step, v, slot + start, slot + len, key_head, key_heads, t);
            sync_cube();
            let mut scores = dot(&queries, &keys, t);
            #[unroll]
            for i in 0..comptime!(t.step / 2) {
                let (query, key) = (first + warp_row(i), start + column(i));
                let position = plan[tokens + query.min(tokens - 1)] as usize;
                let is_visible = query >= plan[span] as usize
                    && query < plan[span + 1] as usize
                    && key < len
                    && plan[span + 4] as usize + key <= position;
                scores[i] = select(is_visible, scores[i] * comptime!(t.scale()), f32::new(MASKED));
            }
            softmax.absorb(&mut scores, &values, t);
        }
    }
    let member = first_member + UNIT_POS as usize / WARP;
    #[unroll]
    for half in 0..2usize {
        let query = first + warp_row(comptime!(2 * half));
        let index = (split * tokens + query) * t.heads + key_head * t.group + member;
        softmax.finish(parts, norms, index, query < end && member < t.group, half, t);
    }
}

/// Weighs each split's result by its share of the softmax.
#[cube(launch)]
fn merge_kernel<E: Float>(
    parts: &Array<f32>,
    norms: &Array<f32>,
    out: &mut Array<E>,
    len: usize,
    dim: usize,
    splits: usize,
    #[define(E)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < len {
        let mut peak = f32::new(MASKED);
        for split in 0..splits {
            peak = peak.max(norms[(split * len + ABSOLUTE_POS) / dim]);
        }
        let mut mass = 0f32;
        let mut sum = 0f32;
        for split in 0..splits {
            let weight = (norms[(split * len + ABSOLUTE_POS) / dim] - peak).exp();
            mass += weight;
            sum += weight * parts[split * len + ABSOLUTE_POS];
        }
        out[ABSOLUTE_POS] = E::cast_from(sum / mass);
    }
}

impl<R: CubeRuntime> KvCache<R> {
    pub(in crate::gpu) fn new(heads: Heads, pages: usize, device: &R::Device) -> Self {
        let shape = [pages.max(1) * PAGE_TOKENS, heads.key_value * heads.dim];
        let keys = Dense::empty(device, shape, Mode::of::<R>().precision.dtype());
        let values = keys.twin();
        Self { heads, keys, values }
    }

    pub(in crate::gpu) fn attend(
        &mut self,
        [q, k, v]: &[Dense<R>; 3],
        layout: &Layout,
    ) -> Dense<R> {
        let (heads, client) = (self.heads, q.client());
        let plan = layout.on_device("pages", || q.words(&plan(layout)));
        let width = k.width(k.cols);
        let len = k.len() / width;
        append_kernel::launch(
            client,
            spread(len),
            cube(UNITS),
            width,
            k.arg(),
            v.arg(),
            plan.arg(),
            self.keys.arg(),
            self.values.arg(),
            len,
            k.cols / width,
            k.storage(),
        );

        let widest = Tiling::new(q, heads);
        let t = Tiling { warps: widest.warps.min(widest.group), ..widest };
        let (tiles, sets) = (layout.tiles.len(), heads.key_value * t.group.div_ceil(t.warps));
        let longest = layout.tiles.iter().map(|tile| tile.spans.len()).max().unwrap_or(1);
        let splits = (BUSY_CUBES / (tiles * sets)).min(longest / PAGES_PER_SPLIT).max(1);
        let parts = q.beside([splits, q.len()], DType::F32);
        let norms = q.beside([splits, q.rows * heads.query], DType::F32);
        paged_kernel::launch(
            client,
            CubeCount::Static(tiles as u32, sets as u32, splits as u32),
            cube(t.warps * WARP),
            t.width,
            q.arg(),
            self.keys.arg(),
            self.values.arg(),
            plan.arg(),
            parts.arg(),
            norms.arg(),
            q.rows,
            t,
            q.storage(),
        );
        let out = q.twin();
        merge_kernel::launch(
            client,
            spread(out.len()),
            cube(UNITS),
            parts.arg(),
            norms.arg(),
            out.arg(),
            out.len(),
            heads.dim,
            splits,
            out.storage(),
        );
        out
    }
}
