//! The processor's own limits, on all threads, by loops that do nothing else.

use std::hint::black_box;
use std::time::Instant;

use pulp::Simd;
use rayon::prelude::*;

use super::simd::{lanes, max, vectorize};

fn least_seconds(rounds: usize, work: impl Fn()) -> f64 {
    let round = |_| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64()
    };
    (0..rounds).map(round).fold(f64::INFINITY, f64::min)
}

/// Of f32 multiply-adds on registers.
pub fn peak_flops_per_second() -> f64 {
    /// Enough to hide the latency of two or four units.
    const CHAINS: usize = if cfg!(target_arch = "aarch64") { 24 } else { 12 };
    const TURNS: usize = 1 << 23;

    #[inline(always)]
    fn run<S: Simd>(simd: S) {
        let [a, b] = black_box([simd.splat_f32s(0.7310586), simd.splat_f32s(1e-3)]);
        let start = black_box([a; CHAINS]);
        let mut sums = start;
        for _ in 0..TURNS {
            for sum in &mut sums {
                *sum = simd.mul_add_e_f32s(a, b, *sum);
            }
        }
        let mut total = a;
        for sum in sums {
            total = simd.add_f32s(total, sum);
        }
        black_box(total);
    }
    // Many rounds, since on a shared machine few find every core free, and a low peak would flatter.
    let seconds = least_seconds(50, || drop(rayon::broadcast(|_| vectorize!(|simd| run(simd)))));
    (2 * CHAINS * TURNS * vectorize!(|simd| lanes(simd)) * super::threads()) as f64 / seconds
}

/// Of reading more than any cache holds.
pub fn peak_bytes_per_second() -> f64 {
    const STREAMS: usize = 4;
    const RUN: usize = 64;
    let values = vec![1.0f32; 128 << 20];
    // Several places at once, since one stream leaves the prefetchers short of work.
    let read = |part: &[f32]| {
        let stride = part.len() / STREAMS;
        vectorize!(|simd| {
            for at in (0..stride).step_by(RUN) {
                for stream in 0..STREAMS {
                    black_box(max(simd, &part[stream * stride + at..][..RUN]));
                }
            }
        })
    };
    size_of_val(&values[..]) as f64
        / least_seconds(10, || values.par_chunks(1 << 20).for_each(read))
}
