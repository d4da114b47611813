//! The choice of vector instructions, and the vector maths that kernels share.

use std::sync::OnceLock;

use pulp::Simd;

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub(super) enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(pulp::x86::V4),
    #[cfg(target_arch = "x86_64")]
    Avx2(pulp::x86::V3),
    #[cfg(target_arch = "aarch64")]
    Neon(pulp::aarch64::Neon),
    /// Plain arrays as wide as AVX-512, so that any machine can test those tile shapes.
    Portable(pulp::Scalar512b),
}

static CHOSEN: OnceLock<Isa> = OnceLock::new();

impl Isa {
    /// Fastest first.
    pub(super) fn available() -> impl Iterator<Item = Self> {
        [
            #[cfg(target_arch = "x86_64")]
            pulp::x86::V4::try_new().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            pulp::x86::V3::try_new().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            pulp::aarch64::Neon::try_new().map(Self::Neon),
            Some(Self::Portable(pulp::Scalar512b)),
        ]
        .into_iter()
        .flatten()
    }

    /// Fixed at first use, because packed weights depend on the vector width.
    #[inline]
    pub(super) fn current() -> Self {
        *CHOSEN.get_or_init(Self::unchosen)
    }

    /// For a program that never chooses, such as a test: the one in `ROLLCAGE_SIMD`, or the fastest.
    fn unchosen() -> Self {
        let named = std::env::var("ROLLCAGE_SIMD").ok().and_then(|name| Self::named(&name));
        named.or(Self::available().next()).expect("the portable set is always there")
    }

    pub(super) fn named(name: &str) -> Option<Self> {
        Self::available().find(|isa| isa.name().eq_ignore_ascii_case(name))
    }

    /// Has no effect after first use.
    pub(super) fn choose(self) {
        CHOSEN.get_or_init(|| self);
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
            Self::Portable(_) => "portable",
        }
    }
}

/// Compiles `$body` for each instruction set and runs the chosen one. All that the body calls
/// must be `#[inline(always)]`, or it is compiled without those instructions.
macro_rules! vectorize {
    (|$simd:ident| $body:expr) => {{
        use $crate::cpu::simd::{Isa, enabled};
        match Isa::current() {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512($simd) => enabled(
                $simd,
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2($simd) => enabled(
                $simd,
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon($simd) => enabled(
                $simd,
                #[inline(always)]
                || $body,
            ),
            Isa::Portable($simd) => enabled(
                $simd,
                #[inline(always)]
                || $body,
            ),
        }
    }};
}
pub(super) use vectorize;

/// The `FnOnce` bound matters: a closure that is inferred to be `Fn` gets called through a shim
/// that may not be inlined, and then runs fifty times slower.
#[inline(always)]
pub(super) fn enabled<S: Simd, T>(simd: S, body: impl FnOnce() -> T) -> T {
    simd.vectorize(body)
}

/// Floats in one vector.
#[inline(always)]
pub(super) fn lanes<S: Simd>(_: S) -> usize {
    S::F32_LANES
}

/// The vector at `values[at..]`, with `padding` past the end.
#[inline(always)]
pub(super) fn load<S: Simd>(simd: S, values: &[f32], at: usize, padding: f32) -> S::f32s {
    match values.get(at..at + S::F32_LANES) {
        Some(whole) => bytemuck::pod_read_unaligned(bytemuck::cast_slice(whole)),
        None => {
            let tail = &values[at..];
            let mask = simd.mask_between_m32s(0, tail.len() as u32).mask();
            simd.select_f32s(mask, simd.partial_load_f32s(tail), simd.splat_f32s(padding))
        }
    }
}

/// Stores as much of `vector` as fits in `values[at..]`.
#[inline(always)]
pub(super) fn store<S: Simd>(simd: S, values: &mut [f32], at: usize, vector: S::f32s) {
    match values.get_mut(at..at + S::F32_LANES) {
        Some(whole) => whole.copy_from_slice(bytemuck::cast_slice(&[vector])),
        None => simd.partial_store_f32s(&mut values[at..], vector),
    }
}

/// Inputs of [`exp`] below this give exactly 0, which keeps slow subnormals out of later products.
pub(super) const EXP_FLOOR: f32 = -70.0;

/// `eˣ` for `x ≤ 88`, within two units in the last place. NaN stays NaN.
#[inline(always)]
pub(super) fn exp<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    // Adding 1.5 × 2²³ rounds to an integer n; the extra 127 leaves 2ⁿ's exponent in the low bits.
    const ROUND: f32 = 12_582_912.0 + 127.0;
    // ln 2 in two parts, the first so short that its product with n is exact.
    const LN2_HIGH: f32 = 355.0 / 512.0;
    const LN2_LOW: f32 = (std::f64::consts::LN_2 - LN2_HIGH as f64) as f32;
    const FACTORIALS: [f32; 7] = [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0];

    let log2_e = simd.splat_f32s(std::f32::consts::LOG2_E);
    let rounded = simd.mul_add_e_f32s(x, log2_e, simd.splat_f32s(ROUND));
    let n = simd.sub_f32s(rounded, simd.splat_f32s(ROUND));
    let rest = simd.mul_add_e_f32s(n, simd.splat_f32s(-LN2_HIGH), x);
    let rest = simd.mul_add_e_f32s(n, simd.splat_f32s(-LN2_LOW), rest);
    let mut series = simd.splat_f32s(1.0 / 5040.0);
    for factorial in FACTORIALS {
        series = simd.mul_add_e_f32s(series, rest, simd.splat_f32s(1.0 / factorial));
    }
    let power = simd.wrapping_dyn_shl_u32s(simd.transmute_u32s_f32s(rounded), simd.splat_u32s(23));
    let value = simd.mul_f32s(series, simd.transmute_f32s_u32s(power));
    let tiny = simd.less_than_f32s(x, simd.splat_f32s(EXP_FLOOR));
    simd.select_f32s(tiny, simd.splat_f32s(0.0), value)
}

#[inline(always)]
pub(super) fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    let mut sum = simd.splat_f32s(0.0);
    for at in (0..a.len()).step_by(S::F32_LANES) {
        sum = simd.mul_add_e_f32s(load(simd, a, at, 0.0), load(simd, b, at, 0.0), sum);
    }
    simd.reduce_sum_f32s(sum)
}

#[inline(always)]
pub(super) fn max<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let mut best = simd.splat_f32s(f32::NEG_INFINITY);
    for at in (0..values.len()).step_by(S::F32_LANES) {
        best = simd.max_f32s(best, load(simd, values, at, f32::NEG_INFINITY));
    }
    simd.reduce_max_f32s(best)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exp_of(x: f32) -> f32 {
        vectorize!(|simd| {
            let mut out = [0.0];
            store(simd, &mut out, 0, exp(simd, load(simd, &[x], 0, 0.0)));
            out[0]
        })
    }

    #[test]
    fn exp_is_accurate_over_its_range() {
        for step in -6990..8800 {
            let x = step as f32 / 100.0;
            let error = f64::from(exp_of(x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 2.0 * f64::from(f32::EPSILON), "exp({x}) is off by {error}");
        }
        assert_eq!(exp_of(0.0), 1.0);
        assert_eq!(exp_of(f32::NEG_INFINITY), 0.0);
        assert!(exp_of(f32::NAN).is_nan());
    }
}
