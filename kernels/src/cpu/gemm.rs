//! The one matrix-product loop that every kernel uses.
//!
//! Each output of a token is a single chain of multiply-adds in order of `k`. Tile sizes, threads and
//! neighbouring rows cannot change that chain, so they cannot change a result.

use pulp::Simd;
use rayon::prelude::*;

use super::buffer::{Cursor, View, share};
use super::simd::{lanes, vectorize};

/// Columns in a panel: two vectors.
pub(super) fn panel_width() -> usize {
    2 * vectorize!(|simd| lanes(simd))
}

/// A panel of the right-hand matrix, read one row at a time.
pub(super) trait Panel: Copy {
    /// With 1, the second vector of a row is never multiplied.
    const VECTORS: usize = 2;

    /// # Safety
    /// Row `k` must lie within the panel's allocation.
    unsafe fn row<S: Simd>(self, simd: S, k: usize) -> [S::f32s; 2];

    #[inline(always)]
    fn multiply_add<S: Simd>(simd: S, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s {
        simd.mul_add_e_f32s(a, b, sum)
    }
}

/// Whole rows of floats, `stride` apart.
#[derive(Clone, Copy)]
pub(super) struct Floats {
    pub(super) ptr: *const f32,
    pub(super) stride: usize,
}

impl Panel for Floats {
    #[inline(always)]
    unsafe fn row<S: Simd>(self, _: S, k: usize) -> [S::f32s; 2] {
        // SAFETY: the caller's promise.
        unsafe { self.ptr.add(k * self.stride).cast::<[S::f32s; 2]>().read_unaligned() }
    }
}

/// The last panel of a matrix, with fewer columns than the others.
#[derive(Clone, Copy)]
struct Narrow {
    floats: Floats,
    cols: usize,
}

impl Panel for Narrow {
    #[inline(always)]
    unsafe fn row<S: Simd>(self, simd: S, k: usize) -> [S::f32s; 2] {
        // SAFETY: the caller's promise, for the first `cols` floats.
        let row = unsafe {
            std::slice::from_raw_parts(self.floats.ptr.add(k * self.floats.stride), self.cols)
        };
        let (low, high) = row.split_at(self.cols.min(S::F32_LANES));
        [simd.partial_load_f32s(low), simd.partial_load_f32s(high)]
    }
}

/// A panel of exactly one vector's columns, as a low-rank product often is.
#[derive(Clone, Copy)]
struct Single(Floats);

impl Panel for Single {
    const VECTORS: usize = 1;

    #[inline(always)]
    unsafe fn row<S: Simd>(self, _: S, k: usize) -> [S::f32s; 2] {
        // SAFETY: the caller's promise.
        [unsafe { self.0.ptr.add(k * self.0.stride).cast::<S::f32s>().read_unaligned() }; 2]
    }
}

/// Rows of bf16 pairs: a word's low half is in the first vector, its high half in the second.
#[derive(Clone, Copy)]
pub(super) struct Halves(pub(super) *const u32);

impl Panel for Halves {
    #[inline(always)]
    unsafe fn row<S: Simd>(self, simd: S, k: usize) -> [S::f32s; 2] {
        // SAFETY: the caller's promise.
        widen(simd, unsafe { self.0.cast::<S::u32s>().add(k).read_unaligned() })
    }
}

/// The words' low halves and their high halves, each a bf16.
#[inline(always)]
pub(super) fn widen<S: Simd>(simd: S, words: S::u32s) -> [S::f32s; 2] {
    let low = simd.wrapping_dyn_shl_u32s(words, simd.splat_u32s(16));
    let high = simd.and_u32s(words, simd.splat_u32s(0xffff_0000));
    [simd.transmute_f32s_u32s(low), simd.transmute_f32s_u32s(high)]
}

/// Where a product goes: `cols` columns at `out`, added to what is there or replacing it.
#[derive(Clone, Copy)]
pub(super) struct Destination {
    pub(super) out: Cursor,
    pub(super) cols: usize,
    pub(super) accumulate: bool,
}

/// Memory to pull into the cache meanwhile: a row for each `k`. It need not be valid.
#[derive(Clone, Copy)]
pub(super) struct Upcoming {
    pub(super) ptr: *const u8,
    pub(super) bytes_per_k: usize,
}

impl Upcoming {
    /// What one of the tiles that pass over a panel fetches.
    #[inline(always)]
    fn share(self, lanes: usize, depth: usize, tiles: usize, index: usize) -> Self {
        const LONGEST_ROW: usize = 128;
        let (skipped, bytes_per_k) = if self.bytes_per_k <= LONGEST_ROW {
            // Rows without gaps are fetched at an even pace, which memory can keep up with.
            let bytes_per_k = self.bytes_per_k.div_ceil(tiles);
            (index * depth * bytes_per_k, bytes_per_k)
        } else {
            // A turn fetches every other row with narrow vectors, and half of each with wide ones.
            (index % 2 * if lanes == 16 { 64 } else { self.bytes_per_k }, self.bytes_per_k)
        };
        Self { ptr: self.ptr.wrapping_add(skipped), bytes_per_k }
    }
}

#[inline(always)]
pub(super) fn prefetch(_ptr: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(_ptr.cast());
    }
}

/// Starts to pull a small matrix into the cache.
pub(super) fn prefetch_all(view: View) {
    const LINE_FLOATS: usize = 16;
    let ([rows, cols], [stride, _]) = (view.shape(), view.strides());
    for row in 0..rows {
        for col in (0..cols).step_by(LINE_FLOATS) {
            prefetch(view.as_ptr().wrapping_add(row * stride + col).cast());
        }
    }
}

/// `a · panel`
///
/// # Safety
/// `panel` must have as many rows as `a` has columns. The destination must have as many rows as
/// `a`, be in use nowhere else, and be initialised if it accumulates.
#[inline(never)]
pub(super) unsafe fn multiply_panel<P: Panel>(a: View, panel: P, to: Destination, next: Upcoming) {
    // SAFETY: the caller's promise.
    vectorize!(|simd| unsafe { multiply_tiles(simd, a, panel, to, next) })
}

#[inline(always)]
pub(super) unsafe fn multiply_tiles<S: Simd, P: Panel>(
    simd: S,
    a: View,
    panel: P,
    to: Destination,
    next: Upcoming,
) {
    let rows = a.shape()[0];
    // Two accumulators a row, and four registers for the operands.
    let tall = S::F32_LANES != 8;
    let tiles = rows.div_ceil(if tall { 8 } else { 6 });
    let (height, taller) = (rows / tiles, rows % tiles);
    let mut first = 0;
    for index in 0..tiles {
        let height = height + usize::from(index < taller);
        let a = a.rows(first..first + height);
        let to = Destination { out: to.out.at(first, 0), ..to };
        let next = next.share(S::F32_LANES, a.shape()[1], tiles, index);
        // SAFETY: the caller's promise, for this tile's rows.
        unsafe {
            match height {
                1 => tile::<S, P, 1>(simd, a, panel, to, next),
                2 => tile::<S, P, 2>(simd, a, panel, to, next),
                3 => tile::<S, P, 3>(simd, a, panel, to, next),
                4 => tile::<S, P, 4>(simd, a, panel, to, next),
                5 => tile::<S, P, 5>(simd, a, panel, to, next),
                7 if tall => tile::<S, P, 7>(simd, a, panel, to, next),
                8 if tall => tile::<S, P, 8>(simd, a, panel, to, next),
                _ => tile::<S, P, 6>(simd, a, panel, to, next),
            }
        }
        first += height;
    }
}

/// As [`multiply_panel`], for an `a` of exactly `ROWS` rows.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
unsafe fn tile<S: Simd, P: Panel, const ROWS: usize>(
    simd: S,
    a: View,
    panel: P,
    to: Destination,
    next: Upcoming,
) {
    let whole = to.cols == 2 * S::F32_LANES;
    let existing = Floats { ptr: to.out.ptr, stride: to.out.stride };
    let mut sums = [[simd.splat_f32s(0.0); 2]; ROWS];
    // SAFETY: a view's elements are in bounds; the rest is the caller's promise.
    unsafe {
        for row in 0..ROWS {
            if !to.accumulate {
                prefetch(to.out.at(row, 0).ptr.cast());
                prefetch(to.out.at(row, to.cols - 1).ptr.cast());
            } else if P::VECTORS == 1 {
                sums[row] = Single(existing).row(simd, row);
            } else if whole {
                sums[row] = existing.row(simd, row);
            } else {
                sums[row] = Narrow { floats: existing, cols: to.cols }.row(simd, row);
            }
        }
        // One of a view's strides is 1. As a constant, it becomes part of the instructions.
        match a.strides() {
            [stride, 1] => sweep(simd, &mut sums, a, [stride, 1], panel, next),
            [_, stride] => sweep(simd, &mut sums, a, [1, stride], panel, next),
        }
        if P::VECTORS == 1 {
            for row in 0..ROWS {
                to.out.at(row, 0).ptr.cast::<S::f32s>().write_unaligned(sums[row][0]);
            }
        } else if whole {
            for row in 0..ROWS {
                to.out.at(row, 0).ptr.cast::<[S::f32s; 2]>().write_unaligned(sums[row]);
            }
        } else {
            let spilled = std::hint::black_box(sums);
            for row in 0..ROWS {
                to.out.at(row, 0).write(&bytemuck::cast_slice(&spilled[row])[..to.cols]);
            }
        }
    }
}

/// Adds `a · panel` to `sums`.
#[inline(always)]
unsafe fn sweep<S: Simd, P: Panel, const ROWS: usize>(
    simd: S,
    sums: &mut [[S::f32s; 2]; ROWS],
    a: View,
    [row_stride, col_stride]: [usize; 2],
    panel: P,
    next: Upcoming,
) {
    let depth = a.shape()[1];
    // A closure might not be inlined, and would then lose the vector instructions.
    macro_rules! step {
        ($k:expr) => {
            // SAFETY: a view's elements are in bounds; the panel is the caller's promise.
            unsafe {
                let [low, high] = panel.row(simd, $k);
                for (row, sums) in sums.iter_mut().enumerate() {
                    let value =
                        simd.splat_f32s(*a.as_ptr().add(row * row_stride).add($k * col_stride));
                    sums[0] = P::multiply_add(simd, value, low, sums[0]);
                    if P::VECTORS == 2 {
                        sums[1] = P::multiply_add(simd, value, high, sums[1]);
                    }
                }
            }
        };
    }
    // When the core is shared with another thread, a loop of narrow vectors is limited by its number
    // of instructions. With wide ones, a longer turn would only run out of registers.
    let steps = if S::F32_LANES == 16 { 2 } else { 4 };
    for turn in 0..depth / steps {
        let k = turn * steps;
        prefetch(next.ptr.wrapping_add(k * next.bytes_per_k));
        step!(k);
        if steps == 4 {
            step!(k + 1);
        }
        prefetch(next.ptr.wrapping_add((k + steps / 2) * next.bytes_per_k));
        step!(k + steps / 2);
        if steps == 4 {
            step!(k + 3);
        }
    }
    for k in depth - depth % steps..depth {
        step!(k);
    }
}

/// `a · b` for any width of `b`, on this thread.
///
/// # Safety
/// `out` must have room for the product, be in use nowhere else, and be initialised if it
/// accumulates.
pub(super) unsafe fn multiply_at(out: Cursor, a: View, b: View, accumulate: bool) {
    let ([depth, cols], [stride, col_stride]) = (b.shape(), b.strides());
    assert!(a.shape()[1] == depth && col_stride == 1);
    let width = panel_width();
    // Rows that are far apart crowd into few cache sets, so fewer of them stay there at once.
    let block_depth = if stride > 64 { 64 } else { 256 };
    for start in (0..depth).step_by(block_depth) {
        let block = start..depth.min(start + block_depth);
        let (a, b) = (a.cols(block.clone()), b.rows(block));
        for col in (0..cols).step_by(width) {
            let floats = Floats { ptr: b.as_ptr().wrapping_add(col), stride };
            let to = Destination {
                out: out.at(0, col),
                cols: width.min(cols - col),
                accumulate: accumulate || start > 0,
            };
            // Rows without gaps are fetched a block ahead, in the order of memory.
            let (ahead, floats_per_k) = match cols == stride {
                true => (block_depth * (stride + col), to.cols),
                false => (col + 2 * width, stride),
            };
            let next = Upcoming {
                ptr: b.as_ptr().wrapping_add(ahead).cast(),
                bytes_per_k: 4 * floats_per_k,
            };
            // SAFETY: the panel lies within `b`; the rest is the caller's promise.
            unsafe {
                if to.cols == width {
                    multiply_panel(a, floats, to, next);
                } else if 2 * to.cols == width {
                    multiply_panel(a, Single(floats), to, next);
                } else {
                    multiply_panel(a, Narrow { floats, cols: to.cols }, to, next);
                }
            }
        }
    }
}

/// Writes or adds `a · b` to rows of `out` that are `stride` apart, on this thread.
pub(super) fn multiply_into(out: &mut [f32], stride: usize, a: View, b: View, accumulate: bool) {
    let (rows, cols) = (a.shape()[0], b.shape()[1]);
    assert!(cols <= stride && (rows - 1) * stride + cols <= out.len());
    // SAFETY: the product fits in `out`, which is initialised and ours alone.
    unsafe { multiply_at(Cursor { ptr: out.as_mut_ptr(), stride }, a, b, accumulate) }
}

/// A small right-hand matrix.
pub(super) trait Operand: Copy {
    fn prefetch(self);
    /// As [`multiply_into`].
    fn multiply_into(self, out: &mut [f32], stride: usize, a: View, accumulate: bool);
}

impl Operand for View<'_> {
    fn prefetch(self) {
        prefetch_all(self);
    }

    fn multiply_into(self, out: &mut [f32], stride: usize, a: View, accumulate: bool) {
        multiply_into(out, stride, a, self, accumulate);
    }
}

/// `a · b` on all threads, where the product is small and its sums may be long. They are cut into
/// parts of a fixed length, so that each thread reads whole rows of `b`.
pub(super) fn multiply(a: View, b: View) -> Vec<f32> {
    const PART_DEPTH: usize = 256;
    /// A chain's rounding grows with its length and depends on how tokens were packed. AdamW
    /// magnifies it wherever a gradient is nearly zero.
    const CHAIN: usize = 32;
    let (rows, [depth, cols]) = (a.shape()[0], b.shape());
    let parts = depth.div_ceil(PART_DEPTH);
    let product = |index| {
        let part = share(depth, parts, index);
        let (mut sums, mut terms) = (vec![0.0; rows * cols], vec![0.0; rows * cols]);
        for start in part.clone().step_by(CHAIN) {
            let chain = start..part.end.min(start + CHAIN);
            multiply_into(&mut terms, cols, a.cols(chain.clone()), b.rows(chain), false);
            add(&mut sums, &terms);
        }
        sums
    };
    let mut products: Vec<_> = (0..parts).into_par_iter().with_max_len(1).map(product).collect();
    let mut sums = products.pop().expect("there is something to sum");
    products.iter().for_each(|terms| add(&mut sums, terms));
    sums
}

fn add(sums: &mut [f32], terms: &[f32]) {
    vectorize!(|_simd| {
        for (sum, term) in sums.iter_mut().zip(terms) {
            *sum += term;
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_sum_is_rounded_far_less_than_one_chain() {
        let (ones, tenths) = ([1.0; 256], [0.1; 256]);
        let error = |sum: f32| (sum - 256.0 * tenths[0]).abs();
        let sum = multiply(View::new(&ones, 256), View::new(&tenths, 1))[0];
        assert!(4.0 * error(sum) < error(tenths.iter().sum()), "{sum}");
    }
}
