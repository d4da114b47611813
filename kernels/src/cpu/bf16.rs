//! Rounding to bf16, and products that take two steps of `k` in one instruction.

use pulp::Simd;

use super::buffer::{View, fill_rows};
use super::gemm::{self, Destination, Floats, Panel, Upcoming};
use super::simd::{Isa, vectorize};

const HIGH: u32 = 0xffff_0000;

/// The bits of the nearest bf16, in the high half. Ties go to even, and NaN stays NaN.
#[inline(always)]
pub(super) fn bits(value: f32) -> u32 {
    let bits = value.to_bits();
    let nearest = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    (if value.is_nan() { bits | 0x0040_0000 } else { nearest }) & HIGH
}

pub(super) fn round(out: &mut [f32], values: &[f32]) {
    vectorize!(|_simd| {
        for (out, &value) in out.iter_mut().zip(values) {
            *out = f32::from_bits(bits(value));
        }
    })
}

/// `x` with each two neighbours of a row in one word, the first in its low half.
pub(super) fn paired(x: View) -> Vec<f32> {
    let [rows, cols] = x.shape();
    let [words] = fill_rows([rows, cols.div_ceil(2)], |row, [out]| {
        let (pairs, odd) = x.row(row).as_chunks();
        vectorize!(|_simd| {
            for (out, &[first, second]) in out.iter_mut().zip(pairs) {
                *out = f32::from_bits(bits(first) >> 16 | bits(second));
            }
        });
        if let [last] = odd {
            out[pairs.len()] = f32::from_bits(bits(*last) >> 16);
        }
    });
    words
}

/// The portable set imitates the instruction, so that any machine can test what surrounds it.
pub(super) fn has_dot_products() -> bool {
    match Isa::current() {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512(_) => is_x86_feature_detected!("avx512bf16"),
        isa => matches!(isa, Isa::Portable(_)),
    }
}

/// [`gemm::multiply_panel`], where the words of both sides are pairs.
///
/// # Safety
/// As that function.
pub(super) unsafe fn multiply_panel(a: View, words: Floats, to: Destination, next: Upcoming) {
    #[cfg(target_arch = "x86_64")]
    if let Isa::Avx512(simd) = Isa::current()
        && has_dot_products()
    {
        // SAFETY: the processor has the instructions; the rest is the caller's promise.
        return unsafe { avx512::multiply_panel(simd, a, words, to, next) };
    }
    // SAFETY: the caller's promise.
    unsafe { gemm::multiply_panel(a, Imitated(words), to, next) }
}

#[derive(Clone, Copy)]
struct Imitated(Floats);

impl Panel for Imitated {
    #[inline(always)]
    unsafe fn row<S: Simd>(self, simd: S, k: usize) -> [S::f32s; 2] {
        // SAFETY: the caller's promise.
        unsafe { self.0.row(simd, k) }
    }

    #[inline(always)]
    fn multiply_add<S: Simd>(simd: S, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s {
        let a = gemm::widen(simd, simd.transmute_u32s_f32s(a));
        let b = gemm::widen(simd, simd.transmute_u32s_f32s(b));
        simd.mul_add_e_f32s(a[0], b[0], simd.mul_add_e_f32s(a[1], b[1], sum))
    }
}

#[cfg(target_arch = "x86_64")]
mod avx512 {
    use std::arch::x86_64::{__m512, _mm512_dpbf16_ps};
    use std::mem::transmute_copy;

    use pulp::x86::V4;

    use super::*;

    #[derive(Clone, Copy)]
    struct Native(Floats);

    impl Panel for Native {
        #[inline(always)]
        unsafe fn row<S: Simd>(self, simd: S, k: usize) -> [S::f32s; 2] {
            // SAFETY: the caller's promise.
            unsafe { self.0.row(simd, k) }
        }

        #[inline(always)]
        fn multiply_add<S: Simd>(_: S, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s {
            const { assert!(size_of::<S::f32s>() == size_of::<__m512>()) };
            // SAFETY: these are all plain vectors of one size, and the only caller is below.
            unsafe {
                let (a, b) = (transmute_copy(&a), transmute_copy(&b));
                transmute_copy(&_mm512_dpbf16_ps(transmute_copy(&sum), a, b))
            }
        }
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512bf16")]
    #[target_feature(enable = "bmi1,bmi2,lzcnt,popcnt")]
    pub(super) unsafe fn multiply_panel(
        simd: V4,
        a: View,
        words: Floats,
        to: Destination,
        next: Upcoming,
    ) {
        // SAFETY: the caller's promise.
        unsafe { gemm::multiply_tiles(simd, a, Native(words), to, next) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_goes_to_the_nearest_and_keeps_what_is_not_a_number() {
        let step = 1.0 / 128.0;
        let rounded = |value| f32::from_bits(bits(value));
        assert_eq!(
            [0.49, 0.5, 0.51, 1.5].map(|n| rounded(1.0 + n * step)),
            [0.0, 0.0, 1.0, 2.0].map(|n| 1.0 + n * step)
        );
        assert_eq!(rounded(f32::NEG_INFINITY), f32::NEG_INFINITY);
        assert!([0x7f80_0001, u32::MAX].iter().all(|&nan| rounded(f32::from_bits(nan)).is_nan()));
    }
}
