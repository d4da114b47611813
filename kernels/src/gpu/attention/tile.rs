//! Tiles in shared memory, and their products in registers.
//!
//! A *warp* is 32 units, whatever the device's planes are, and owns 16 rows of a result. The result
//! lies as `mma.m16n8k16` leaves it: of each 8 columns, a unit has 2 in each of two rows. The plain
//! path keeps that layout, so everything outside [`dot`] and [`blend`] is the same on both.

use burn_cubecl::CubeRuntime;
use cubecl::cmma::{MatrixIdent, MmaDefinition};
use cubecl::prelude::*;

use crate::Heads;
use crate::gpu::Mode;
use crate::gpu::buffer::Dense;

pub(super) const WARP: usize = 32;
pub(super) const WARP_ROWS: usize = 16;
/// The score of a key that a query may not see. Its exponential is 0 even beside [`FLOOR`].
pub(super) const MASKED: f32 = -1e30;
/// Where a running maximum starts.
const FLOOR: f32 = -1e20;

pub(super) type Pair<E> = Vector<E, Const<2>>;

/// What a kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tiling {
    pub(super) warps: usize,
    /// Rows of the tiles that stream past those that stay.
    pub(super) step: usize,
    /// Elements in a vector.
    pub(super) width: usize,
    pub(super) dim: usize,
    pub(super) heads: usize,
    /// Query heads for each key head.
    pub(super) group: usize,
    pub(super) tensor_cores: bool,
}

impl Tiling {
    /// The largest whose four tiles, as in the backward pass, fit in shared memory.
    pub(super) fn new<R: CubeRuntime>(q: &Dense<R>, heads: Heads) -> Self {
        let tensor_cores = Mode::of::<R>().tensor_cores && heads.dim.is_multiple_of(16);
        let (width, sizes) = match tensor_cores {
            true => (8, [(4, 32), (2, 32), (1, 32), (1, 16)]),
            false => (2, [(4, 16), (2, 16), (1, 16), (1, 8)]),
        };
        let (dim, group) = (heads.dim, heads.query / heads.key_value);
        let tilings = sizes.map(|(warps, step)| Self {
            warps,
            step,
            width,
            dim,
            heads: heads.query,
            group,
            tensor_cores,
        });
        let room = q.client().properties().hardware.max_shared_memory_size;
        let fits =
            |t: &Self| 2 * (t.rows() + t.step) * t.stride() * width * q.dtype().size() <= room;
        tilings.into_iter().find(fits).unwrap_or(tilings[3])
    }

    pub(super) fn rows(self) -> usize {
        self.warps * WARP_ROWS
    }

    /// A head's size in whole blocks of 8 columns.
    pub(super) fn padded(self) -> usize {
        self.dim.next_multiple_of(8)
    }

    /// Vectors in a head.
    pub(super) fn across(self) -> usize {
        self.dim / self.width
    }

    /// Vectors from one row of a tile to the next. The extra one spreads rows over the banks.
    fn stride(self) -> usize {
        self.padded() / self.width + 1
    }

    pub(super) fn key_heads(self) -> usize {
        self.heads / self.group
    }

    pub(super) fn scale(self) -> f32 {
        (self.dim as f32).sqrt().recip()
    }
}

/// The row, within its warp's, of this unit's element `i` of a result.
#[cube]
pub(super) fn warp_row(#[comptime] i: usize) -> usize {
    UNIT_POS as usize % WARP / 4 + comptime!(i % 4 / 2 * 8)
}

/// The same row, within the cube's.
#[cube]
pub(super) fn row(#[comptime] i: usize) -> usize {
    UNIT_POS as usize / WARP * WARP_ROWS + warp_row(i)
}

#[cube]
pub(super) fn column(#[comptime] i: usize) -> usize {
    UNIT_POS as usize % 4 * 2 + comptime!(i / 4 * 8 + i % 2)
}

/// Over the four units that share a row.
#[cube]
pub(super) fn row_sum(value: f32) -> f32 {
    let half = value + plane_shuffle_xor(value, 1);
    half + plane_shuffle_xor(half, 2)
}

#[cube(fast_math = FastMath::all())]
pub(super) fn quick_exp(x: f32) -> f32 {
    x.exp()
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
    #[comptime] t: Tiling,
) -> SharedMemory<Vector<E, N>> {
    SharedMemory::new_aligned(comptime!(rows * t.stride()), 16usize)
}

/// The cube fills `rows` rows of `tile`, from row `at` on, with one of the `heads` heads of
/// `source`'s rows `first..end`. Rows past those are zero.
#[cube]
pub(super) fn load<E: Float, N: Size>(
    tile: &mut SharedMemory<Vector<E, N>>,
    #[comptime] at: usize,
    #[comptime] rows: usize,
    source: &Array<Vector<E, N>>,
    first: usize,
    end: usize,
    head: usize,
    #[comptime] heads: usize,
    #[comptime] t: Tiling,
) {
    let (columns, units) = (comptime!(t.padded() / t.width), comptime!(t.warps * WARP));
    #[unroll(t.tensor_cores)]
    for turn in 0..comptime!((rows * t.padded() / t.width).div_ceil(t.warps * WARP)) {
        let i = turn * units + UNIT_POS as usize;
        let (row, column) = (i / columns, i % columns);
        if row < rows {
            let mut value = Vector::new(E::new(0.0));
            if first + row < end && column < comptime!(t.across()) {
                value = source[((first + row) * heads + head) * comptime!(t.across()) + column];
            }
            tile[(at + row) * comptime!(t.stride()) + column] = value;
        }
    }
}

/// Writes the unit's part of row `half` of a result to the `index`th head-sized run of `out`.
#[cube]
pub(super) fn store<O: Float>(
    out: &mut Array<Pair<O>>,
    index: usize,
    values: &Array<f32>,
    #[comptime] half: usize,
    scale: f32,
    #[comptime] t: Tiling,
) {
    #[unroll]
    for block in 0..comptime!(t.padded() / 8) {
        let i = comptime!(4 * block + 2 * half);
        if column(i) < t.dim {
            let mut pair = Pair::<O>::empty();
            pair[0] = O::cast_from(values[i] * scale);
            pair[1] = O::cast_from(values[i + 1] * scale);
            out[(index * t.dim + column(i)) / 2] = pair;
        }
    }
}

/// Adds the product of a 16 × 16 fragment `a` and the two 16 × 8 fragments in `b` to the two
/// blocks of `sums` that start at `at`.
#[cube]
fn multiply<E: Float>(
    mma: &MmaDefinition<E, E, f32>,
    a: &Array<Pair<E>>,
    b: &Array<Pair<E>>,
    sums: &mut Array<f32>,
    #[comptime] at: usize,
) {
    #[unroll]
    for block in 0..2usize {
        let mut right = Array::<Pair<E>>::new(2usize);
        let mut before = Array::<Pair<f32>>::new(2usize);
        #[unroll]
        for half in 0..2usize {
            let mut pair = Pair::<f32>::empty();
            pair[0] = sums[at + 4 * block + 2 * half];
            pair[1] = sums[at + 4 * block + 2 * half + 1];
            before[half] = pair;
            right[half] = b[2 * block + half];
        }
        let after = mma.execute(a, &right, &before);
        #[unroll]
        for half in 0..2usize {
            let pair = after[half];
            sums[at + 4 * block + 2 * half] = pair[0];
            sums[at + 4 * block + 2 * half + 1] = pair[1];
        }
    }
}

/// `ldmatrix`: four 8 × 8 blocks, whose rows the warp's units name in turn.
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

/// The warp's rows of `left`, times each row of `right`: `[16, step]`.
#[cube]
pub(super) fn dot<E: Float, N: Size>(
    left: &SharedMemory<Vector<E, N>>,
    right: &SharedMemory<Vector<E, N>>,
    #[comptime] t: Tiling,
) -> Array<f32> {
    let mut sums = filled(comptime!(t.step / 2), 0f32);
    let stride = comptime!(t.stride());
    if t.tensor_cores {
        let mma = MmaDefinition::<E, E, f32>::new(16usize, 8usize, 16usize);
        let (warp, lane) = (UNIT_POS as usize / WARP, UNIT_POS as usize % WARP);
        #[unroll]
        for k in 0..comptime!(t.dim / 16) {
            let at = (warp * WARP_ROWS + lane % 16) * stride + 2 * k + lane / 16;
            let a = fragment(&mma, left, at, MatrixIdent::A, false);
            #[unroll]
            for n in 0..comptime!(t.step / 16) {
                let at = (16 * n + lane / 16 * 8 + lane % 8) * stride + 2 * k + lane / 8 % 2;
                let b = fragment(&mma, right, at, MatrixIdent::B, false);
                multiply(&mma, &a, &b, &mut sums, comptime!(8 * n));
            }
        }
    } else {
        for k in 0..comptime!(t.across()) {
            #[unroll]
            for i in 0..comptime!(t.step / 2) {
                let a = Vector::<f32, N>::cast_from(left[row(i) * stride + k]);
                let b = Vector::<f32, N>::cast_from(right[column(i) * stride + k]);
                sums[i] += a[0] * b[0] + a[1] * b[1];
            }
        }
    }
    sums
}

/// Adds `weights · rows` to `sums`: `[16, step] · [step, dim]`.
#[cube]
pub(super) fn blend<E: Float, N: Size>(
    sums: &mut Array<f32>,
    weights: &Array<f32>,
    rows: &SharedMemory<Vector<E, N>>,
    #[comptime] t: Tiling,
) {
    let (stride, lane) = (comptime!(t.stride()), UNIT_POS as usize % WARP);
    if t.tensor_cores {
        let mma = MmaDefinition::<E, E, f32>::new(16usize, 8usize, 16usize);
        #[unroll]
        for k in 0..comptime!(t.step / 16) {
            // Two blocks of a result lie just as one left operand does.
            let mut a = Array::<Pair<E>>::new(4usize);
            #[unroll]
            for part in 0..4usize {
                let mut pair = Pair::<E>::empty();
                pair[0] = E::cast_from(weights[8 * k + 2 * part]);
                pair[1] = E::cast_from(weights[8 * k + 2 * part + 1]);
                a[part] = pair;
            }
            #[unroll]
            for n in 0..comptime!(t.dim / 16) {
                let at = (16 * k + lane % 16) * stride + 2 * n + lane / 16;
                let b = fragment(&mma, rows, at, MatrixIdent::B, true);
                multiply(&mma, &a, &b, sums, comptime!(8 * n));
            }
        }
    } else {
        // Each of a row's four units has its turn to lend its weights.
        for turn in 0..4u32 {
            let lender = (lane ^ turn as usize) % 4;
            #[unroll]
            for own in 0..comptime!(t.step / 4) {
                let i = comptime!(own / 2 * 4 + own % 2);
                let upper = plane_shuffle_xor(weights[i], turn);
                let lower = plane_shuffle_xor(weights[i + 2], turn);
                let start = (comptime!(own / 2 * 8 + own % 2) + 2 * lender) * stride + lane % 4;
                #[unroll]
                for block in 0..comptime!(t.padded() / 8) {
                    let pair = Vector::<f32, N>::cast_from(rows[start + 4 * block]);
                    sums[4 * block] += upper * pair[0];
                    sums[4 * block + 1] += upper * pair[1];
                    sums[4 * block + 2] += lower * pair[0];
                    sums[4 * block + 3] += lower * pair[1];
                }
            }
        }
    }
}

/// A softmax over keys that come a tile at a time, for the unit's two rows.
#[derive(CubeType)]
pub(super) struct Softmax {
    peaks: Array<f32>,
    /// Of this unit's columns alone.
    masses: Array<f32>,
    sums: Array<f32>,
}

#[cube]
impl Softmax {
    pub(super) fn new(#[comptime] t: Tiling) -> Softmax {
        Softmax {
            peaks: filled(2usize, f32::new(FLOOR)),
            masses: filled(2usize, 0f32),
            sums: filled(comptime!(t.padded() / 2), 0f32),
        }
    }

    pub(super) fn absorb<E: Float, N: Size>(
        &mut self,
        scores: &mut Array<f32>,
        values: &SharedMemory<Vector<E, N>>,
        #[comptime] t: Tiling,
    ) {
        #[unroll]
        for half in 0..2usize {
            let mut peak = self.peaks[half];
            #[unroll]
            for own in 0..comptime!(t.step / 4) {
                peak = peak.max(scores[comptime!(own / 2 * 4 + 2 * half + own % 2)]);
            }
            peak = peak.max(plane_shuffle_xor(peak, 1));
            peak = peak.max(plane_shuffle_xor(peak, 2));
            let fade = quick_exp(self.peaks[half] - peak);
            self.peaks[half] = peak;
            self.masses[half] *= fade;
            #[unroll]
            for own in 0..comptime!(t.step / 4) {
                let i = comptime!(own / 2 * 4 + 2 * half + own % 2);
                scores[i] = quick_exp(scores[i] - peak);
                self.masses[half] += scores[i];
            }
            #[unroll]
            for own in 0..comptime!(t.padded() / 4) {
                self.sums[comptime!(own / 2 * 4 + 2 * half + own % 2)] *= fade;
            }
        }
        blend(&mut self.sums, scores, values, t);
    }

    /// If `is_real`, writes row `half` to `out` and its log-denominator to `norms`, both at `index`.
    pub(super) fn finish<O: Float>(
        &self,
        out: &mut Array<Pair<O>>,
        norms: &mut Array<f32>,
        index: usize,
        is_real: bool,
        #[comptime] half: usize,
        #[comptime] t: Tiling,
    ) {
        let mass = row_sum(self.masses[half]).max(1e-30f32);
        if is_real {
            store(out, index, &self.sums, half, 1f32 / mass, t);
            if UNIT_POS.is_multiple_of(4) {
                norms[index] = self.peaks[half] + mass.ln();
            }
        }
    }
}
