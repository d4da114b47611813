//! Products in which each pair takes its own expert's matrix. A cube has a tile of one expert's
//! pairs, and some columns of the result.

use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::Choices;
use super::sorting::{self, Group, TILE_PAIRS, of_expert, of_tile};
use crate::gpu::Mode;
use crate::gpu::buffer::{Dense, UNITS, cube};
use crate::gpu::codes::{Stored, load_weights};
use crate::gpu::directive::{await_copies, await_inputs, commit_copies};
use crate::gpu::tile::{
    BLOCK_ROWS, Pair, Tiles, Window, blend, column, copy, dot, element, filled, row, tile, warp,
};
use crate::gpu::weight::Weight;
use crate::nf4::WORD_CODES;

/// Of the result, in a cube.
const COLUMNS: usize = 64;
/// A unit of [`outer_kernel`] has this many rows of a result. Ranks are padded to a multiple of it.
const OUTER_ROWS: usize = 16;

/// What a kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Shape {
    /// Their columns are a *chunk* of each sum's terms.
    tiles: Tiles,
    experts: usize,
    /// The columns of the input, and of the result.
    depth: usize,
    cols: usize,
    /// That read one row of the input.
    pairs_per_row: usize,
    is_nf4: bool,
    has_bias: bool,
    accumulates: bool,
}

impl Shape {
    fn chunks(self) -> usize {
        self.depth.div_ceil(self.tiles.dim)
    }

    fn result_tiles(self) -> Tiles {
        Tiles { dim: COLUMNS, ..self.tiles }
    }
}

/// The row of the input for one of the group's pairs. Past its end, that of the last.
#[cube]
fn input_row(sorted: &Array<u32>, group: Group, index: usize, #[comptime] s: Shape) -> usize {
    sorted[group.first + index.min(group.len - 1)] as usize / s.pairs_per_row
}

#[cube]
fn write_result<E: Float>(
    out: &mut Array<Pair<E>>,
    sums: &Array<f32>,
    bias: &Array<f32>,
    sorted: &Array<u32>,
    group: Group,
    #[comptime] s: Shape,
) {
    #[unroll]
    for line in 0..2usize {
        let index = warp() * BLOCK_ROWS + row(line);
        if index < group.len {
            let start = sorted[group.first + index] as usize * s.cols;
            #[unroll]
            for run in 0..comptime!(COLUMNS / 8) {
                let first = CUBE_POS_Y as usize * COLUMNS + column(comptime!(2 * run));
                if first < s.cols {
                    let mut pair = Pair::<f32>::empty();
                    #[unroll]
                    for half in 0..2usize {
                        let mut value = sums[comptime!(element(line, 2 * run + half, COLUMNS))];
                        if s.has_bias {
                            value += bias[group.expert * s.cols + first + half];
                        }
                        pair[half] = value;
                    }
                    if s.accumulates {
                        pair += Pair::<f32>::cast_from(out[(start + first) / 2]);
                    }
                    out[(start + first) / 2] = Pair::<E>::cast_from(pair);
                }
            }
        }
    }
}

/// Starts to copy a chunk of the group's inputs. Blocks of rows that are all past its end are left.
#[cube]
fn load_inputs<E: Float, N: Size>(
    inputs: &mut SharedMemory<Vector<E, N>>,
    x: &Array<Vector<E, N>>,
    sorted: &Array<u32>,
    group: Group,
    chunk: usize,
    #[comptime] s: Shape,
) {
    let across = comptime!(s.tiles.across());
    let units = comptime!(s.tiles.units());
    let vectors = comptime!(s.depth / s.tiles.width());
    #[unroll(s.tiles.tensor_cores)]
    for turn in 0..comptime!(TILE_PAIRS * across / units) {
        let index = (turn * units + UNIT_POS_X as usize) / across;
        let column = (turn * units + UNIT_POS_X as usize) % across;
        let to = index * comptime!(s.tiles.stride()) + column;
        if index / BLOCK_ROWS * BLOCK_ROWS < group.len {
            if chunk * across + column < vectors {
                let from = input_row(sorted, group, index, s) * vectors + chunk * across + column;
                copy(inputs, to, x, from, comptime!(s.tiles.width()), s.tiles);
            } else {
                inputs[to] = Vector::new(E::new(0.0));
            }
        }
    }
}

/// `x · Wᵀ`, where each expert's `W` is `[cols, depth]`.
#[cube(launch)]
fn grouped_transposed_kernel<E: Float, N: Size>(
    x: &Array<Vector<E, N>>,
    weight: &Stored<E, N>,
    bias: &Array<f32>,
    sorted: &Array<u32>,
    out: &mut Array<Pair<E>>,
    pairs: usize,
    #[comptime] s: Shape,
    #[define(E)] _dtype: StorageType,
) {
    await_inputs();
    let group = of_tile(sorted, pairs, CUBE_POS_X as usize, s.experts);
    if group.len == 0 {
        terminate!();
    }
    let vectors = comptime!(s.depth / s.tiles.width());
    let first_column = CUBE_POS_Y as usize * COLUMNS;
    let own_row = warp() * BLOCK_ROWS;
    let mut inputs = tile::<E, N>(TILE_PAIRS, s.tiles);
    let mut weights = tile::<E, N>(COLUMNS, s.tiles);
    let mut sums = filled(comptime!(COLUMNS / 2), 0f32);
    for chunk in 0..comptime!(s.chunks()) {
        let skipped = chunk * comptime!(s.tiles.across());
        let window = Window {
            start: (group.expert * s.cols + first_column) * vectors + skipped,
            stride: vectors.runtime(),
            rows: s.cols - first_column,
        };
        let left = vectors - skipped;
        load_weights(&mut weights, 0usize, COLUMNS, weight, window, left, s.is_nf4, s.tiles);
        load_inputs(&mut inputs, x, sorted, group, chunk, s);
        commit_copies(s.tiles.tensor_cores);
        await_copies(0usize, s.tiles.tensor_cores);
        if own_row < group.len {
            dot(&mut sums, &inputs, own_row, 1usize, &weights, 0usize, COLUMNS, s.tiles);
        }
        sync_cube();
    }
    write_result(out, &sums, bias, sorted, group, s);
}

/// A chunk of this unit's lines of the inputs, laid out as a result is.
#[cube]
fn read_inputs<E: Float>(
    x: &Array<Pair<E>>,
    sorted: &Array<u32>,
    group: Group,
    chunk: usize,
    #[comptime] s: Shape,
) -> Array<f32> {
    let dim = comptime!(s.tiles.dim);
    let mut values = filled(comptime!(dim / 2), 0f32);
    #[unroll]
    for line in 0..2usize {
        let start = input_row(sorted, group, warp() * BLOCK_ROWS + row(line), s) * s.depth;
        #[unroll]
        for run in 0..comptime!(dim / 8) {
            let first = chunk * dim + column(comptime!(2 * run));
            if first < s.depth {
                let pair = Pair::<f32>::cast_from(x[(start + first) / 2]);
                values[comptime!(element(line, 2 * run, dim))] = pair[0];
                values[comptime!(element(line, 2 * run + 1, dim))] = pair[1];
            }
        }
    }
    values
}

/// `x · W`, where each expert's `W` is `[depth, cols]`.
#[cube(launch)]
fn grouped_plain_kernel<E: Float, N: Size>(
    x: &Array<Pair<E>>,
    weight: &Stored<E, N>,
    bias: &Array<f32>,
    sorted: &Array<u32>,
    out: &mut Array<Pair<E>>,
    pairs: usize,
    #[comptime] s: Shape,
    #[define(E)] _dtype: StorageType,
) {
    await_inputs();
    let group = of_tile(sorted, pairs, CUBE_POS_X as usize, s.experts);
    if group.len == 0 {
        terminate!();
    }
    let dim = comptime!(s.tiles.dim);
    let t = comptime!(s.result_tiles());
    let vectors = comptime!(s.cols / t.width());
    let skipped = CUBE_POS_Y as usize * comptime!(t.across());
    let mut weights = tile::<E, N>(dim, t);
    let mut sums = filled(comptime!(COLUMNS / 2), 0f32);
    for chunk in 0..comptime!(s.chunks()) {
        let window = Window {
            start: (group.expert * s.depth + chunk * dim) * vectors + skipped,
            stride: vectors.runtime(),
            rows: s.depth - chunk * dim,
        };
        load_weights(&mut weights, 0usize, dim, weight, window, vectors - skipped, s.is_nf4, t);
        commit_copies(t.tensor_cores);
        let inputs = read_inputs(x, sorted, group, chunk, s);
        await_copies(0usize, t.tensor_cores);
        if warp() * BLOCK_ROWS < group.len {
            blend(&mut sums, &inputs, 1usize, &weights, 0usize, dim, t);
        }
        sync_cube();
    }
    write_result(out, &sums, bias, sorted, group, s);
}

/// `x` has a row for each pair, or one for all of a token's. `weight` has each expert's rows in turn.
/// All their sides are multiples of 8.
pub(super) struct Product<'a, R: CubeRuntime> {
    pub(super) x: &'a Dense<R>,
    pub(super) weight: &'a Weight<R>,
    pub(super) choices: &'a Choices<R>,
}

impl<R: CubeRuntime> Product<'_, R> {
    fn pairs(&self) -> usize {
        self.choices.experts.len()
    }

    fn shape(&self, cols: usize) -> Shape {
        let tensor_cores = Mode::of::<R>().tensor_cores;
        let dim = if tensor_cores { 64 } else { 16 };
        Shape {
            tiles: Tiles { warps: TILE_PAIRS / BLOCK_ROWS, dim, tensor_cores },
            experts: self.choices.routing.experts,
            depth: self.x.cols,
            cols,
            pairs_per_row: self.pairs() / self.x.rows,
            is_nf4: self.weight.scales.is_some(),
            has_bias: false,
            accumulates: false,
        }
    }

    fn cubes(&self, s: Shape) -> CubeCount {
        let tiles = sorting::tiles(self.pairs(), s.experts);
        CubeCount::Static(tiles as u32, s.cols.div_ceil(COLUMNS) as u32, 1)
    }

    /// `x · Wᵀ + bias`
    pub(super) fn transposed(self) -> Dense<R> {
        let Self { x, weight, choices } = self;
        let cols = weight.matrix.rows / choices.routing.experts;
        let s = Shape { has_bias: weight.bias.is_some(), ..self.shape(cols) };
        let out = x.beside([self.pairs(), cols], x.dtype());
        grouped_transposed_kernel::launch(
            out.client(),
            self.cubes(s),
            cube(s.tiles.units()),
            s.tiles.width(),
            x.arg(),
            weight.stored(),
            // What is missing is never read.
            weight.bias.as_ref().unwrap_or(x).arg(),
            choices.sorted.arg(),
            out.arg(),
            out.rows,
            s,
            out.storage(),
        );
        out
    }

    /// `x · W`
    pub(super) fn plain(self) -> Dense<R> {
        let Weight { matrix, scales, .. } = self.weight;
        let cols = matrix.cols * if scales.is_some() { WORD_CODES } else { 1 };
        let out = self.x.beside([self.pairs(), cols], self.x.dtype());
        self.write_plain(&out, self.shape(cols));
        out
    }

    /// `out += x · W`
    pub(super) fn add_plain(self, out: &Dense<R>) {
        self.write_plain(out, Shape { accumulates: true, ..self.shape(out.cols) });
    }

    fn write_plain(&self, out: &Dense<R>, s: Shape) {
        grouped_plain_kernel::launch(
            out.client(),
            self.cubes(s),
            cube(s.tiles.units()),
            s.tiles.width(),
            self.x.arg(),
            self.weight.stored(),
            self.x.arg(),
            self.choices.sorted.arg(),
            out.arg(),
            out.rows,
            s,
            out.storage(),
        );
    }
}

/// Cubes count stretches of columns, then experts, then blocks of the rank.
#[cube(launch)]
fn outer_kernel<E: Float>(
    narrow: &Array<E>,
    wide: &Array<E>,
    sorted: &Array<u32>,
    out: &mut Array<f32>,
    pairs: usize,
    pairs_per_row: usize,
    #[comptime] rank: usize,
    #[comptime] cols: usize,
    #[define(E)] _dtype: StorageType,
) {
    let column = CUBE_POS_X as usize * UNITS + UNIT_POS as usize;
    let group = of_expert(sorted, pairs, CUBE_POS_Y as usize);
    let first_row = CUBE_POS_Z as usize * OUTER_ROWS;
    if column < cols {
        let mut sums = filled(OUTER_ROWS, 0f32);
        for at in group.first..group.first + group.len {
            let pair = sorted[at] as usize;
            let value = f32::cast_from(wide[pair / pairs_per_row * cols + column]);
            #[unroll]
            for own in 0..OUTER_ROWS {
                sums[own] += value * f32::cast_from(narrow[pair * rank + first_row + own]);
            }
        }
        #[unroll]
        for own in 0..OUTER_ROWS {
            out[(group.expert * rank + first_row + own) * cols + column] = sums[own];
        }
    }
}

/// Writes `narrowᵀ · wide` over each expert's pairs to that expert's rows of `out`, which is f32.
pub(super) fn outer_product<R: CubeRuntime>(
    out: &Dense<R>,
    narrow: &Dense<R>,
    wide: &Dense<R>,
    choices: &Choices<R>,
) {
    let counts = [wide.cols.div_ceil(UNITS), choices.routing.experts, narrow.cols / OUTER_ROWS];
    let [stretches, experts, blocks] = counts.map(|count| count as u32);
    outer_kernel::launch(
        out.client(),
        CubeCount::Static(stretches, experts, blocks),
        cube(UNITS),
        narrow.arg(),
        wide.arg(),
        choices.sorted.arg(),
        out.arg(),
        narrow.rows,
        narrow.rows / wide.rows,
        narrow.cols,
        wide.cols,
        narrow.storage(),
    );
}
