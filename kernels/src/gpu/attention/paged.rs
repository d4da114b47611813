//! Attention over the paged KV cache. `pages` explains its tasks.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::pages::{NONE, PIECE_WORDS, TASK_WORDS};
use super::softmax::{FLOOR, MASKED, Softmax, sinks};
use super::tiling::{Pass, Tiling};
use crate::gpu::batch::Batch;
use crate::gpu::buffer::{Dense, UNITS, cube, spread};
use crate::gpu::directive::{await_copies, await_inputs, commit_copies};
use crate::gpu::tile::{
    BLOCK_ROWS, Pair, Window, column, dot, element, filled, load, row, tile, warp,
};
use crate::gpu::values::{Terms, quick_exp};
use crate::gpu::{Gpu, Mode, rotary};
use crate::{Attention, Heads, PAGE_TOKENS, Rotary};

/// The partial results that a unit asks memory for at once.
const MERGED_TOGETHER: usize = 8;

/// One layer's keys and values, `[slots, heads * dim]`.
pub struct KvCache<R: CubeRuntime> {
    keys: Dense<R>,
    values: Dense<R>,
}

/// Starts to copy the keys of a piece, and after them its values, to a stage.
#[cube]
fn fetch_piece<E: Float, N: Size>(
    streamed: &mut SharedMemory<Vector<E, N>>,
    stage: usize,
    keys: &Array<Vector<E, N>>,
    values: &Array<Vector<E, N>>,
    window: Window,
    #[comptime] t: Tiling,
) {
    load(streamed, 2 * stage * t.step, t.step, keys, window, t.tiles);
    load(streamed, (2 * stage + 1) * t.step, t.step, values, window, t.tiles);
    commit_copies(t.tiles.tensor_cores);
}

/// Where in the cache one head of the piece at `piece` is.
#[cube]
fn piece_window(words: &Array<u32>, piece: usize, head: usize, #[comptime] t: Tiling) -> Window {
    let across = comptime!(t.tiles.across());
    Window {
        start: (words[piece + 2] as usize * t.heads.key_value + head) * across,
        stride: comptime!(t.heads.key_value * across).runtime(),
        rows: words[piece + 3] as usize,
    }
}

/// A cube for each set of heads and each task, with a warp for each query head of the set.
#[cube(launch)]
fn paged_kernel<E: Float, N: Size>(
    q: &Array<Vector<E, N>>,
    keys: &Array<Vector<E, N>>,
    values: &Array<Vector<E, N>>,
    words: &Array<u32>,
    partials: &mut Array<Pair<f32>>,
    norms: &mut Array<f32>,
    positions: usize,
    tasks: usize,
    tokens: usize,
    #[comptime] t: Tiling,
    #[define(E)] _dtype: StorageType,
) {
    let task = tasks + CUBE_POS_Y as usize * TASK_WORDS;
    let start = words[task] as usize;
    let end = words[task + 1] as usize;
    if start == end {
        terminate!();
    }
    let group = comptime!(t.heads.group());
    let sets = comptime!(t.head_sets() / t.heads.key_value);
    let key_head = CUBE_POS_X as usize / sets;
    let first_member = CUBE_POS_X as usize % sets * t.tiles.warps;
    let first = words[task + 2] as usize;
    let mut own_positions = Array::<usize>::new(2usize);
    #[unroll]
    for line in 0..2usize {
        own_positions[line] = words[positions + (first + row(line)).min(tokens - 1)] as usize;
    }
    let first_window = piece_window(words, start, key_head, t);
    await_inputs();

    let across = comptime!(t.tiles.across());
    let mut queries = tile::<E, N>(comptime!(t.rows()), t.tiles);
    let mut streamed = tile::<E, N>(comptime!(t.streamed_rows()), t.tiles);
    #[unroll]
    for member in 0..t.tiles.warps {
        let head = key_head * group + (first_member + member).min(group - 1);
        let window = Window {
            start: (first * t.heads.query + head) * across,
            stride: comptime!(t.heads.query * across).runtime(),
            rows: tokens - first,
        };
        load(&mut queries, member * BLOCK_ROWS, BLOCK_ROWS, q, window, t.tiles);
    }
    fetch_piece(&mut streamed, 0usize, keys, values, first_window, t);

    let mut softmax = Softmax::new(t);
    let mut stage = 0usize;
    for piece in range_stepped(start, end, PIECE_WORDS) {
        let next = (piece + PIECE_WORDS).min(end - PIECE_WORDS);
        let next_window = piece_window(words, next, key_head, t);
        let first_seer = words[piece] as usize;
        let seers_end = words[piece + 1] as usize;
        let len = words[piece + 3] as usize;
        let position = words[piece + 4] as usize;
        await_copies(0usize, t.tiles.tensor_cores);
        if comptime!(t.stages() == 2) && next > piece {
            fetch_piece(&mut streamed, 1 - stage, keys, values, next_window, t);
        }
        let at = 2 * stage * t.step;
        let mut scores = filled(comptime!(t.scores()), 0f32);
        dot(&mut scores, &queries, warp() * BLOCK_ROWS, 1usize, &streamed, at, t.step, t.tiles);
        #[unroll]
        for line in 0..2usize {
            let query = first + row(line);
            let is_seer = first_seer <= query && query < seers_end;
            #[unroll]
            for own in 0..comptime!(t.step / 4) {
                let key = column(own);
                let mut is_visible = is_seer && key < len && position + key <= own_positions[line];
                if comptime!(t.window > 0) {
                    is_visible = is_visible && own_positions[line] < position + key + t.window;
                }
                let i = comptime!(element(line, own, t.step));
                scores[i] = select(is_visible, scores[i], f32::new(MASKED));
            }
        }
        softmax.absorb(&mut scores, &streamed, at + t.step, t);
        if comptime!(t.stages() == 2) {
            stage = 1 - stage;
        } else if next > piece {
            sync_cube();
            fetch_piece(&mut streamed, stage, keys, values, next_window, t);
        }
    }
    softmax.close(t);
    let member = first_member + warp();
    #[unroll]
    for line in 0..2usize {
        let partial = words[task + 3 + row(line)];
        if partial != NONE && member < group {
            let index = partial as usize * t.heads.query + key_head * group + member;
            softmax.write(partials, norms, index, line, t);
        }
    }
}

/// Weighs each of a row's partial results by its share of the softmax. A row with none gets zeros.
#[cube(launch)]
fn merge_kernel<E: Float, N: Size>(
    partials: &Array<Vector<f32, N>>,
    norms: &Array<f32>,
    sinks: &Array<f32>,
    words: &Array<u32>,
    out: &mut Array<Vector<E, N>>,
    bounds: usize,
    len: usize,
    #[comptime] cols: usize,
    #[comptime] head_cols: usize,
    #[comptime] has_sinks: bool,
    #[define(E)] _dtype: StorageType,
) {
    let row = ABSOLUTE_POS.min(len - 1) / cols;
    let start = words[bounds + row] as usize;
    let end = words[bounds + row + 1] as usize;
    await_inputs();
    let mut peak = f32::new(FLOOR);
    let mut mass = 0f32;
    if has_sinks {
        peak = sinks[ABSOLUTE_POS % cols / head_cols];
        mass = 1f32;
    }
    let mut sum = Vector::<f32, N>::new(0f32);
    for first in range_stepped(start, end, MERGED_TOGETHER) {
        #[unroll]
        for later in 0..MERGED_TOGETHER {
            let at = (first + later).min(end - 1) * cols + ABSOLUTE_POS % cols;
            let norm = select(first + later < end, norms[at / head_cols], f32::new(MASKED));
            let new_peak = peak.max(norm);
            let fade = quick_exp(peak - new_peak);
            let weight = quick_exp(norm - new_peak);
            peak = new_peak;
            mass = mass * fade + weight;
            sum = sum * Vector::new(fade) + partials[at] * Vector::new(weight);
        }
    }
    if ABSOLUTE_POS < len {
        out[ABSOLUTE_POS] = Vector::cast_from(sum * Vector::new(1f32 / mass.max(1e-30f32)));
    }
}

impl<R: CubeRuntime> KvCache<R> {
    pub(in crate::gpu) fn new(heads: Heads, pages: usize, device: &R::Device) -> Self {
        let shape = [pages.max(1) * PAGE_TOKENS, heads.key_value * heads.dim];
        let keys = Dense::empty(device, shape, Mode::of::<R>().precision.dtype());
        let values = keys.twin();
        Self { keys, values }
    }

    pub(in crate::gpu) fn attend(
        &mut self,
        qkv: &Terms<R>,
        rotary: &Rotary<Gpu<R>>,
        layer: &Attention<Gpu<R>>,
        batch: &Batch<R>,
    ) -> Dense<R> {
        let heads = layer.heads;
        let pages = batch.pages(layer.is_windowed);
        let q = rotary::append(qkv, rotary, batch, pages.slots, &self.keys, &self.values);
        let t = Tiling::of_layer(Pass::Paged, layer, batch);
        let partials = q.beside([pages.partial_count, q.cols], DType::F32);
        let norms = q.beside([pages.partial_count, heads.query], DType::F32);
        paged_kernel::launch(
            q.client(),
            CubeCount::Static(t.head_sets() as u32, pages.task_count as u32, 1),
            cube(t.tiles.units()),
            t.tiles.width(),
            q.arg(),
            self.keys.arg(),
            self.values.arg(),
            batch.words.arg(),
            partials.arg(),
            norms.arg(),
            batch.positions,
            pages.tasks,
            q.rows,
            t,
            q.storage(),
        );
        let out = q.twin();
        let width = partials.width(heads.dim);
        let len = out.len() / width;
        merge_kernel::launch(
            q.client(),
            spread(len),
            cube(UNITS),
            width,
            partials.arg(),
            norms.arg(),
            sinks(layer, &q),
            batch.words.arg(),
            out.arg(),
            pages.bounds,
            len,
            out.cols / width,
            heads.dim / width,
            t.has_sinks,
            out.storage(),
        );
        out
    }
}
