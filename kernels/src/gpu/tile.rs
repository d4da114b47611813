//! Tiles in shared memory, and their products in registers.
//!
//! A *warp* is 32 units, whatever the device's planes are, and owns one or more blocks of 16 rows of
//! a result. The result lies as `mma.m16n8k16` leaves it: a unit has two *lines* of each block, and
//! in each of those 2 of every 8 columns. The plain path keeps that layout, so everything outside
//! this file is the same on both.

use cubecl::cmma::{MatrixIdent, MmaDefinition};
use cubecl::frontend::barrier::copy_async;
use cubecl::prelude::*;

pub(super) const WARP: usize = 32;
pub(super) const BLOCK_ROWS: usize = 16;

pub(super) type Pair<E> = Vector<E, Const<2>>;

/// The tiles of a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tiles {
    pub(super) warps: usize,
    /// Columns in a tile.
    pub(super) dim: usize,
    /// With them, copies are asynchronous too.
    pub(super) tensor_cores: bool,
}

impl Tiles {
    /// Elements in a vector.
    pub(super) fn width(self) -> usize {
        if self.tensor_cores { 8 } else { 2 }
    }

    pub(super) fn units(self) -> usize {
        self.warps * WARP
    }

    /// The columns, in whole runs of 8.
    pub(super) fn padded(self) -> usize {
        self.dim.next_multiple_of(8)
    }

    /// Vectors in a row.
    pub(super) fn across(self) -> usize {
        self.dim / self.width()
    }

    /// Vectors from one row of a tile to the next. The extra one spreads rows over the banks.
    pub(super) fn stride(self) -> usize {
        self.padded() / self.width() + 1
    }

    /// The shared memory that `rows` rows take, in elements.
    pub(super) fn elements(self, rows: usize) -> usize {
        rows * self.stride() * self.width()
    }
}

/// Where a unit keeps the `own`th of its `columns / 4` values in a line of a result.
pub(super) fn element(line: usize, own: usize, columns: usize) -> usize {
    line / 2 * (columns / 2) + own / 2 * 4 + line % 2 * 2 + own % 2
}

/// An index into shared memory, unchanged. Once the compiler knows that adding to it cannot
/// overflow, constant offsets become part of the instructions that use it.
#[cube]
fn small(index: usize) -> usize {
    index % (1usize << 16)
}

#[cube]
pub(super) fn warp() -> usize {
    UNIT_POS_X as usize / WARP
}

/// The row of one of this unit's lines, among its warp's rows.
#[cube]
pub(super) fn row(#[comptime] line: usize) -> usize {
    UNIT_POS_X as usize % WARP / 4 + comptime!(line * 8)
}

/// The column of this unit's `own`th value in any line.
#[cube]
pub(super) fn column(#[comptime] own: usize) -> usize {
    UNIT_POS_X as usize % 4 * 2 + comptime!(own / 2 * 8 + own % 2)
}

/// Over the four units that share a row.
#[cube]
pub(super) fn row_sum(value: f32) -> f32 {
    let half = value + plane_shuffle_xor(value, 1);
    half + plane_shuffle_xor(half, 2)
}

#[cube]
pub(super) fn filled(#[comptime] len: usize, value: f32) -> Array<f32> {
    let mut values = Array::<f32>::new(len);
    #[unroll]
    for i in 0..len {
        values[i] = value;
    }
    values
}

#[cube]
pub(super) fn tile<E: Float, N: Size>(
    #[comptime] rows: usize,
    #[comptime] t: Tiles,
) -> SharedMemory<Vector<E, N>> {
    SharedMemory::new_aligned(comptime!(rows * t.stride()), 16usize)
}

/// Copies one vector of `elements` elements. On tensor cores it is 16 bytes, and arrives later.
#[cube]
pub(super) fn copy<E: Float, N: Size>(
    tile: &mut SharedMemory<Vector<E, N>>,
    to: usize,
    source: &Array<Vector<E, N>>,
    from: usize,
    #[comptime] elements: usize,
    #[comptime] t: Tiles,
) {
    if t.tensor_cores {
        let elements = comptime!(elements as u32);
        copy_async(&source.slice(from, from + 1), &mut tile.slice_mut(to, to + 1), elements);
    } else {
        tile[to] = source[from];
    }
}

/// Some rows of a matrix, counted in vectors.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Window {
    pub(super) start: usize,
    pub(super) stride: usize,
    /// A tile with more rows than this repeats the last, so that all its values are finite.
    pub(super) rows: usize,
}

/// The cube fills `rows` rows of `tile`, from row `at` on.
#[cube]
pub(super) fn load<E: Float, N: Size>(
    tile: &mut SharedMemory<Vector<E, N>>,
    at: usize,
    #[comptime] rows: usize,
    source: &Array<Vector<E, N>>,
    window: Window,
    #[comptime] t: Tiles,
) {
    let columns = comptime!(t.padded() / t.width());
    let units = comptime!(t.units());
    // The remainder changes nothing, but it lets the compiler work out most of what follows.
    let unit = UNIT_POS_X as usize % units;
    #[unroll(t.tensor_cores)]
    for turn in 0..comptime!((rows * columns).div_ceil(units)) {
        let row = (turn * units + unit) / columns;
        let column = (turn * units + unit) % columns;
        let to = (small(at) + row) * comptime!(t.stride()) + column;
        if row < rows {
            if column < comptime!(t.across()) {
                let from = window.start + row.min(window.rows - 1) * window.stride + column;
                copy(tile, to, source, from, comptime!(t.width()), t);
            } else {
                tile[to] = Vector::new(E::new(0.0));
            }
        }
    }
}

/// Writes the unit's part of a line of a result to the row of `out` that begins at pair `start`.
#[cube]
pub(super) fn store<O: Float>(
    out: &mut Array<Pair<O>>,
    start: usize,
    values: &Array<f32>,
    #[comptime] line: usize,
    scale: f32,
    #[comptime] t: Tiles,
) {
    #[unroll]
    for run in 0..comptime!(t.padded() / 8) {
        let i = comptime!(element(line, 2 * run, t.padded()));
        let first = column(comptime!(2 * run));
        if first < t.dim {
            let mut pair = Pair::<O>::empty();
            pair[0] = O::cast_from(values[i] * scale);
            pair[1] = O::cast_from(values[i + 1] * scale);
            out[start + first / 2] = pair;
        }
    }
}

/// Adds the product of the 16 × 16 fragment `block` of `a` and the two 16 × 8 fragments in `b` to
/// the 8 values of `sums` that start at `at`.
#[cube]
fn multiply<E: Float>(
    mma: &MmaDefinition<E, E, f32>,
    a: &Array<Pair<E>>,
    #[comptime] block: usize,
    b: &Array<Pair<E>>,
    sums: &mut Array<f32>,
    #[comptime] at: usize,
) {
    let mut left = Array::<Pair<E>>::new(4usize);
    #[unroll]
    for part in 0..4usize {
        left[part] = a[4 * block + part];
    }
    #[unroll]
    for run in 0..2usize {
        let mut right = Array::<Pair<E>>::new(2usize);
        let mut before = Array::<Pair<f32>>::new(2usize);
        #[unroll]
        for half in 0..2usize {
            let mut pair = Pair::<f32>::empty();
            pair[0] = sums[at + 4 * run + 2 * half];
            pair[1] = sums[at + 4 * run + 2 * half + 1];
            before[half] = pair;
            right[half] = b[2 * run + half];
        }
        let after = mma.execute(&left, &right, &before);
        #[unroll]
        for half in 0..2usize {
            let pair = after[half];
            sums[at + 4 * run + 2 * half] = pair[0];
            sums[at + 4 * run + 2 * half + 1] = pair[1];
        }
    }
}

/// `ldmatrix`: four 8 × 8 squares, whose rows the warp's units name in turn.
#[cube]
fn fragment<E: Float, N: Size>(
    mma: &MmaDefinition<E, E, f32>,
    tile: &SharedMemory<Vector<E, N>>,
    at: usize,
    #[comptime] role: MatrixIdent,
    #[comptime] transpose: bool,
) -> Array<Pair<E>> {
    mma.load_matrix::<Vector<E, N>, Const<2>>(&tile.slice(at, at + 1), role, 4usize, transpose)
}

/// Adds to `sums`, `[16 * blocks, step]`, the products of that many rows of `left` and of `right`.
#[cube]
pub(super) fn dot<E: Float, N: Size>(
    sums: &mut Array<f32>,
    left: &SharedMemory<Vector<E, N>>,
    left_row: usize,
    #[comptime] blocks: usize,
    right: &SharedMemory<Vector<E, N>>,
    right_row: usize,
    #[comptime] step: usize,
    #[comptime] t: Tiles,
) {
    let stride = comptime!(t.stride());
    if t.tensor_cores {
        let mma = MmaDefinition::<E, E, f32>::new(16usize, 8usize, 16usize);
        let lane = UNIT_POS_X as usize % WARP;
        let left_start = small((left_row + lane % 16) * stride + lane / 16);
        let right_start = small((right_row + lane / 16 * 8 + lane % 8) * stride + lane / 8 % 2);
        #[unroll]
        for k in 0..comptime!(t.dim / 16) {
            let mut a = Array::<Pair<E>>::new(comptime!(4 * blocks));
            #[unroll]
            for block in 0..blocks {
                let at = left_start + comptime!(16 * block * stride + 2 * k);
                let loaded = fragment(&mma, left, at, MatrixIdent::A, false);
                #[unroll]
                for part in 0..4usize {
                    a[4 * block + part] = loaded[part];
                }
            }
            #[unroll]
            for n in 0..comptime!(step / 16) {
                let at = right_start + comptime!(16 * n * stride + 2 * k);
                let b = fragment(&mma, right, at, MatrixIdent::B, false);
                #[unroll]
                for block in 0..blocks {
                    multiply(&mma, &a, block, &b, sums, comptime!(element(2 * block, 4 * n, step)));
                }
            }
        }
    } else {
        for k in 0..comptime!(t.across()) {
            #[unroll]
            for line in 0..comptime!(2 * blocks) {
                let a = Vector::<f32, N>::cast_from(left[(left_row + row(line)) * stride + k]);
                #[unroll]
                for own in 0..comptime!(step / 4) {
                    let at = (right_row + column(own)) * stride + k;
                    let b = Vector::<f32, N>::cast_from(right[at]);
                    sums[comptime!(element(line, own, step))] += a[0] * b[0] + a[1] * b[1];
                }
            }
        }
    }
}

/// Adds to `sums` the product of `weights`, `[16 * blocks, step]`, and `step` rows of `rows`.
#[cube]
pub(super) fn blend<E: Float, N: Size>(
    sums: &mut Array<f32>,
    weights: &Array<f32>,
    #[comptime] blocks: usize,
    rows: &SharedMemory<Vector<E, N>>,
    first_row: usize,
    #[comptime] step: usize,
    #[comptime] t: Tiles,
) {
    let stride = comptime!(t.stride());
    let lane = UNIT_POS_X as usize % WARP;
    if t.tensor_cores {
        let mma = MmaDefinition::<E, E, f32>::new(16usize, 8usize, 16usize);
        let start = small((first_row + lane % 16) * stride + lane / 16);
        #[unroll]
        for k in 0..comptime!(step / 16) {
            // Sixteen columns of a result lie just as a left operand does.
            let mut a = Array::<Pair<E>>::new(comptime!(4 * blocks));
            #[unroll]
            for part in 0..comptime!(4 * blocks) {
                let i = comptime!(element(part / 4 * 2, 4 * k, step) + part % 4 * 2);
                let mut pair = Pair::<E>::empty();
                pair[0] = E::cast_from(weights[i]);
                pair[1] = E::cast_from(weights[i + 1]);
                a[part] = pair;
            }
            #[unroll]
            for n in 0..comptime!(t.dim / 16) {
                let at = start + comptime!(16 * k * stride + 2 * n);
                let b = fragment(&mma, rows, at, MatrixIdent::B, true);
                #[unroll]
                for block in 0..blocks {
                    let at = comptime!(element(2 * block, 4 * n, t.dim));
                    multiply(&mma, &a, block, &b, sums, at);
                }
            }
        }
    } else {
        // Each of a row's four units has its turn to lend its weights.
        for turn in 0..4u32 {
            let lender = (lane ^ turn as usize) % 4;
            #[unroll]
            for own in 0..comptime!(step / 4) {
                let lent_row = first_row + comptime!(own / 2 * 8 + own % 2) + 2 * lender;
                #[unroll]
                for line in 0..comptime!(2 * blocks) {
                    let weight =
                        plane_shuffle_xor(weights[comptime!(element(line, own, step))], turn);
                    #[unroll]
                    for run in 0..comptime!(t.padded() / 8) {
                        let at = lent_row * stride + lane % 4 + 4 * run;
                        let pair = Vector::<f32, N>::cast_from(rows[at]);
                        let i = comptime!(element(line, 2 * run, t.padded()));
                        sums[i] += weight * pair[0];
                        sums[i + 1] += weight * pair[1];
                    }
                }
            }
        }
    }
}
