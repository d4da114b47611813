//! A linear layer for the few rows of a decode step, in one kernel that reads each weight once.
//!
//! Such a step takes as long as its weights take to arrive, so all multiprocessors have to fetch
//! them. A cube therefore has only some of the outputs and a slice of the inputs, and leaves one
//! term of the result. It multiplies by the adapter's `a` along with the weights, and then by `b`:
//! the update is linear, so each slice can add its own share.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::adapter::Factors;
use super::buffer::{Dense, cube};
use super::codes::{Stored, load_weights};
use super::directive::{await_copies, await_inputs, commit_copies};
use super::tile::{
    BLOCK_ROWS, Pair, Tiles, Window, blend, column, dot, element, filled, load, row, store, tile,
    warp,
};
use super::weight::Weight;
use super::{Gpu, GpuRuntime, Mode};
use crate::{Projection, Update};

/// Of a cube.
const OUTPUTS: usize = 64;
const WARPS: usize = 4;
const TOKENS: usize = WARPS * BLOCK_ROWS;
/// Past one tile of tokens, the tuned products are faster unless the layer is small.
const MOST_ROWS: usize = 256;
const MOST_MULTIPLICATIONS: usize = 1 << 31;
const MOST_RANK: usize = 64;
/// More terms would cost more to add up than they save.
const MOST_TERMS: usize = 8;
const MOST_STAGES: usize = 5;
const CUBES_PER_MULTIPROCESSOR: usize = 2;

/// What the kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Shape {
    /// Their columns are a *chunk* of the inputs.
    tiles: Tiles,
    tokens: usize,
    /// 0 with no update.
    rank: usize,
    /// The chunks that are in shared memory, or on their way.
    stages: usize,
    has_bias: bool,
    is_nf4: bool,
}

impl Shape {
    /// The rows of the weights, and then those of `down`.
    fn weight_rows(self) -> usize {
        OUTPUTS + self.rank
    }

    /// For `up`, and for the result.
    fn output_tiles(self) -> Tiles {
        Tiles { dim: OUTPUTS, ..self.tiles }
    }
}

/// `rows` rows from `first` on, in a matrix with `cols` vectors in a row, and one chunk of each.
#[cube]
fn chunk_of(first: usize, rows: usize, cols: usize, chunk: usize, #[comptime] s: Shape) -> Window {
    Window { start: first * cols + chunk * comptime!(s.tiles.across()), stride: cols, rows }
}

/// Starts to copy a chunk of this cube's weights, and of `down` from `down_row` on, to a stage.
#[cube]
fn fetch_weights<E: Float, N: Size>(
    weights: &mut SharedMemory<Vector<E, N>>,
    stage: usize,
    weight: &Stored<E, N>,
    down: &Array<Vector<E, N>>,
    down_row: usize,
    cols: usize,
    chunk: usize,
    #[comptime] s: Shape,
) {
    let at = stage * comptime!(s.weight_rows());
    let own = chunk_of(CUBE_POS_Y as usize * OUTPUTS, OUTPUTS, cols, chunk, s);
    if s.is_nf4 {
        load_weights(weights, at, OUTPUTS, weight, own, cols, true, s.tiles);
    } else {
        load(weights, at, OUTPUTS, &weight.values, own, s.tiles);
    }
    if comptime!(s.rank > 0) {
        let own = chunk_of(down_row, s.rank, cols, chunk, s);
        load(weights, at + OUTPUTS, s.rank, down, own, s.tiles);
    }
}

/// Cubes count tiles of tokens, then of outputs, then slices. The adapter's second part starts at
/// the output `second`, and its third at `third`.
#[cube(launch)]
fn few_rows_kernel<E: Float, N: Size>(
    x: &Array<Vector<E, N>>,
    weight: &Stored<E, N>,
    down: &Array<Vector<E, N>>,
    up: &Array<Vector<E, N>>,
    bias: &Array<f32>,
    out: &mut Array<Pair<f32>>,
    rows: usize,
    chunks: usize,
    outputs: usize,
    second: usize,
    third: usize,
    #[comptime] s: Shape,
    #[define(E)] _dtype: StorageType,
) {
    let first_token = CUBE_POS_X as usize * TOKENS;
    let first_output = CUBE_POS_Y as usize * OUTPUTS;
    let slice = CUBE_POS_Z as usize;
    let first_chunk = slice * chunks / CUBE_COUNT_Z as usize;
    let end_chunk = (slice + 1) * chunks / CUBE_COUNT_Z as usize;
    let cols = chunks * comptime!(s.tiles.across());
    let part = usize::cast_from(first_output >= second) + usize::cast_from(first_output >= third);
    let down_row = part * s.rank;
    let weight_rows = comptime!(s.weight_rows());
    let output_tiles = comptime!(s.output_tiles());
    let mut weights = tile::<E, N>(comptime!(s.stages * weight_rows), s.tiles);
    let mut tokens = tile::<E, N>(comptime!(s.stages * s.tokens), s.tiles);
    let mut ups = tile::<E, N>(comptime!(s.rank.max(1)), output_tiles);

    // Weights depend on no earlier kernel, so they are on their way before this one's turn.
    let early = (end_chunk - first_chunk).min(s.stages);
    for stage in 0..early {
        fetch_weights(&mut weights, stage, weight, down, down_row, cols, first_chunk + stage, s);
    }
    if comptime!(s.rank > 0) {
        let stride = outputs / comptime!(s.tiles.width());
        let start = down_row * stride + first_output / comptime!(s.tiles.width());
        load(
            &mut ups,
            0usize,
            s.rank,
            up,
            Window { start, stride, rows: s.rank.runtime() },
            output_tiles,
        );
    }
    await_inputs();
    for stage in 0..s.stages {
        if stage < early {
            let own = chunk_of(first_token, rows - first_token, cols, first_chunk + stage, s);
            load(&mut tokens, stage * s.tokens, s.tokens, x, own, s.tiles);
        }
        commit_copies(s.tiles.tensor_cores);
    }

    let own_row = warp() * BLOCK_ROWS;
    let mut sums = filled(comptime!(weight_rows / 2), 0f32);
    for chunk in first_chunk..end_chunk {
        let stage = (chunk - first_chunk) % s.stages;
        await_copies(comptime!(s.stages - 1), s.tiles.tensor_cores);
        if own_row < s.tokens {
            let left = stage * s.tokens + own_row;
            let right = stage * weight_rows;
            dot(&mut sums, &tokens, left, 1usize, &weights, right, weight_rows, s.tiles);
        }
        let next = chunk + s.stages;
        if next < end_chunk {
            sync_cube();
            fetch_weights(&mut weights, stage, weight, down, down_row, cols, next, s);
            let own = chunk_of(first_token, rows - first_token, cols, next, s);
            load(&mut tokens, stage * s.tokens, s.tokens, x, own, s.tiles);
        }
        commit_copies(s.tiles.tensor_cores);
    }
    if comptime!(s.rank > 0) {
        let mut reduced = filled(comptime!(s.rank / 2), 0f32);
        #[unroll]
        for i in 0..comptime!(s.rank / 2) {
            reduced[i] = sums[comptime!(OUTPUTS / 2 + i)];
        }
        blend(&mut sums, &reduced, 1usize, &ups, 0usize, s.rank, output_tiles);
    }
    #[unroll]
    for line in 0..2usize {
        if s.has_bias && slice == 0 {
            #[unroll]
            for own in 0..comptime!(OUTPUTS / 4) {
                sums[comptime!(element(line, own, OUTPUTS))] += bias[first_output + column(own)];
            }
        }
        let token = first_token + own_row + row(line);
        if token < rows {
            let start = ((slice * rows + token) * outputs + first_output) / 2;
            store(out, start, &sums, line, 1f32, output_tiles);
        }
    }
}

/// A product that the kernel suits.
pub(super) struct FewRows<'a, R: CubeRuntime> {
    x: &'a Dense<R>,
    weight: &'a Weight<R>,
    factors: Option<Factors<R>>,
    /// The first outputs of the adapter's second part and of its third.
    later_parts: [usize; 2],
    shape: Shape,
}

impl<'a, R: GpuRuntime> FewRows<'a, R> {
    pub(super) fn new(
        x: &'a Dense<R>,
        weight: &'a Weight<R>,
        update: Option<&Update<Gpu<R>>>,
    ) -> Option<Self> {
        let outputs = weight.matrix.rows;
        let tensor_cores = Mode::of::<R>().tensor_cores;
        let tiles = Tiles { warps: WARPS, dim: if tensor_cores { 64 } else { 16 }, tensor_cores };
        let parts =
            update.map_or(&[][..], |update| &update.adapter.layout().sites[update.site].parts);
        let rank = match update {
            Some(update) if !parts.is_empty() => update.adapter.layout().padded_rank(),
            _ => 0,
        };
        let is_small = x.len() * outputs <= MOST_MULTIPLICATIONS;
        let are_few = x.rows <= TOKENS || (x.rows <= MOST_ROWS && is_small);
        let fills_tiles = x.cols.is_multiple_of(tiles.dim)
            && outputs.is_multiple_of(OUTPUTS)
            && parts.iter().all(|part| part.outputs.start.is_multiple_of(OUTPUTS));
        if !are_few || !fills_tiles || rank > MOST_RANK || parts.len() > 3 {
            return None;
        }

        let tokens = x.rows.next_power_of_two().clamp(BLOCK_ROWS, TOKENS);
        let has_bias = weight.bias.is_some();
        let is_nf4 = weight.scales.is_some();
        let mut shape = Shape { tiles, tokens, rank, stages: 1, has_bias, is_nf4 };
        if tensor_cores {
            let room = x.client().properties().hardware.max_shared_memory_size;
            let elements = room / CUBES_PER_MULTIPROCESSOR / x.dtype().size();
            let for_stages = elements - shape.output_tiles().elements(rank);
            let stage = tiles.elements(shape.weight_rows() + tokens);
            shape.stages = (for_stages / stage).clamp(2, MOST_STAGES);
        }
        let later_parts =
            [1, 2].map(|part| parts.get(part).map_or(outputs, |part| part.outputs.start));
        let factors = update.and_then(|update| update.adapter.factors(update.site));
        Some(Self { x, weight, factors, later_parts, shape })
    }

    fn tiles(&self) -> [usize; 2] {
        [self.x.rows.div_ceil(TOKENS), self.weight.matrix.rows / OUTPUTS]
    }

    fn chunks(&self) -> usize {
        self.x.cols / self.shape.tiles.dim
    }

    /// As many terms as it takes to fill the device.
    pub(super) fn in_terms(self) -> Projection<Gpu<R>> {
        let hardware = &self.x.client().properties().hardware;
        let multiprocessors = hardware.num_streaming_multiprocessors.unwrap_or(32) as usize;
        let room = multiprocessors * CUBES_PER_MULTIPROCESSOR;
        let terms = (room / self.tiles().iter().product::<usize>()).min(self.chunks());
        let terms = terms.clamp(1, MOST_TERMS);
        let out = self.x.beside([terms * self.x.rows, self.weight.matrix.rows], DType::F32);
        self.write(&out);
        Projection { values: out.matrix(), terms }
    }

    /// `out` is f32, and its rows say how many terms it has.
    pub(super) fn write(self, out: &Dense<R>) {
        let [token_tiles, output_tiles] = self.tiles().map(|count| count as u32);
        let matrix = &self.weight.matrix;
        // What is missing is never read.
        let (down, up) = self.factors.as_ref().map_or((matrix, matrix), |it| (&it.down, &it.up));
        let [second, third] = self.later_parts;
        few_rows_kernel::launch(
            out.client(),
            CubeCount::Static(token_tiles, output_tiles, (out.rows / self.x.rows) as u32),
            cube(self.shape.tiles.units()),
            self.shape.tiles.width(),
            self.x.arg(),
            self.weight.stored(),
            down.arg(),
            up.arg(),
            self.weight.bias.as_ref().unwrap_or(matrix).arg(),
            out.arg(),
            self.x.rows,
            self.chunks(),
            matrix.rows,
            second,
            third,
            self.shape,
            self.x.storage(),
        );
    }
}
