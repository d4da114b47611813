//! What comes before the recurrence in a packed batch: the convolution, SiLU and the lengths.

use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::{Packed, Swept};
use crate::RecurrentHeads;
use crate::gpu::attention::pages::NONE;
use crate::gpu::buffer::{Dense, UNITS, cube, spread};
use crate::gpu::gradients;
use crate::gpu::values::logistic;
use crate::recurrence::LENGTH_EPSILON;

/// Writes the SiLU of the convolution, or if `is_back` multiplies `out` by the SiLU's slope.
#[cube(launch)]
fn convolve_kernel<E: Float>(
    raw: &Array<E>,
    taps: &Array<f32>,
    words: &Array<u32>,
    out: &mut Array<f32>,
    previous: usize,
    len: usize,
    #[comptime] h: RecurrentHeads,
    #[comptime] is_back: bool,
    #[define(E)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < len {
        let channels = comptime!(h.channels());
        let channel = ABSOLUTE_POS % channels;
        let mut row = (ABSOLUTE_POS / channels) as u32;
        let mut sum = 0f32;
        #[unroll]
        for tap in 0..h.convolution {
            if row != NONE {
                let input = f32::cast_from(raw[row as usize * channels + channel]);
                sum += taps[tap * channels + channel] * input;
                row = words[previous + row as usize];
            }
        }
        let share = logistic(sum);
        if is_back {
            out[ABSOLUTE_POS] *= share * (1f32 + sum * (1f32 - share));
        } else {
            out[ABSOLUTE_POS] = sum * share;
        }
    }
}

/// Where this unit's head starts. There is a unit for each row's query heads, and then its key heads.
#[cube]
fn own_head(#[comptime] h: RecurrentHeads) -> usize {
    let heads = comptime!(2 * h.key);
    ABSOLUTE_POS / heads * comptime!(h.channels()) + ABSOLUTE_POS % heads * h.key_dim
}

/// The length that this unit's head is scaled to.
#[cube]
fn own_length(#[comptime] h: RecurrentHeads) -> f32 {
    let is_query = ABSOLUTE_POS % comptime!(2 * h.key) < h.key;
    select(is_query, f32::new(comptime!(h.query_length())), 1f32)
}

#[cube(launch)]
fn lengths_kernel(
    ready: &mut Array<f32>,
    factors: &mut Array<f32>,
    len: usize,
    #[comptime] h: RecurrentHeads,
) {
    if ABSOLUTE_POS < len {
        let start = own_head(h);
        let mut squares = f32::new(LENGTH_EPSILON);
        for at in start..start + h.key_dim {
            squares += ready[at] * ready[at];
        }
        let factor = own_length(h) / squares.sqrt();
        factors[ABSOLUTE_POS] = factor;
        for at in start..start + h.key_dim {
            ready[at] *= factor;
        }
    }
}

#[cube(launch)]
fn lengths_backward_kernel(
    ready: &Array<f32>,
    factors: &Array<f32>,
    grad: &mut Array<f32>,
    len: usize,
    #[comptime] h: RecurrentHeads,
) {
    if ABSOLUTE_POS < len {
        let start = own_head(h);
        let mut overlap = 0f32;
        for at in start..start + h.key_dim {
            overlap += ready[at] * grad[at];
        }
        let along = overlap / (own_length(h) * own_length(h));
        for at in start..start + h.key_dim {
            grad[at] = (grad[at] - along * ready[at]) * factors[ABSOLUTE_POS];
        }
    }
}

#[cube(launch)]
fn convolve_backward_kernel<E: Float>(
    grad: &Array<f32>,
    taps: &Array<f32>,
    words: &Array<u32>,
    out: &mut Array<E>,
    readers: usize,
    len: usize,
    #[comptime] h: RecurrentHeads,
    #[define(E)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < len {
        let channels = comptime!(h.channels());
        let channel = ABSOLUTE_POS % channels;
        let bounds = readers + ABSOLUTE_POS / channels;
        let mut sum = 0f32;
        for at in words[bounds] as usize..words[bounds + 1] as usize {
            let row = words[at] as usize / h.convolution;
            let tap = words[at] as usize % h.convolution;
            sum += taps[tap * channels + channel] * grad[row * channels + channel];
        }
        out[ABSOLUTE_POS] = E::cast_from(sum);
    }
}

/// What each row adds to the gradient of one tap.
#[cube(launch)]
fn tap_terms_kernel<E: Float>(
    grad: &Array<f32>,
    raw: &Array<E>,
    words: &Array<u32>,
    out: &mut Array<f32>,
    previous: usize,
    tap: usize,
    len: usize,
    channels: usize,
    #[define(E)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < len {
        let mut row = (ABSOLUTE_POS / channels) as u32;
        for _ in 0..tap {
            if row != NONE {
                row = words[previous + row as usize];
            }
        }
        let mut input = 0f32;
        if row != NONE {
            input = f32::cast_from(raw[row as usize * channels + ABSOLUTE_POS % channels]);
        }
        out[ABSOLUTE_POS] = grad[ABSOLUTE_POS] * input;
    }
}

impl<R: CubeRuntime> Packed<R> {
    fn convolve(&self, out: &Dense<R>, is_back: bool) {
        convolve_kernel::launch(
            out.client(),
            spread(out.len()),
            cube(UNITS),
            self.qkv.arg(),
            self.taps.arg(),
            self.words.arg(),
            out.arg(),
            self.chunks.previous,
            out.len(),
            self.heads,
            is_back,
            self.qkv.storage(),
        );
    }

    /// [`Swept::ready`] and [`Swept::factors`].
    pub(super) fn ready(&self) -> [Dense<R>; 2] {
        let ready = self.floats(self.heads.channels());
        let factors = self.floats(2 * self.heads.key);
        self.convolve(&ready, false);
        lengths_kernel::launch(
            ready.client(),
            spread(factors.len()),
            cube(UNITS),
            ready.arg(),
            factors.arg(),
            factors.len(),
            self.heads,
        );
        [ready, factors]
    }

    /// One row for each tap, from the gradient of the convolution.
    pub(super) fn taps_backward(&self, grad: &Dense<R>) -> Vec<Dense<R>> {
        let terms = grad.twin();
        let of_tap = |tap| {
            tap_terms_kernel::launch(
                terms.client(),
                spread(terms.len()),
                cube(UNITS),
                grad.arg(),
                self.qkv.arg(),
                self.words.arg(),
                terms.arg(),
                self.chunks.previous,
                tap,
                terms.len(),
                terms.cols,
                self.qkv.storage(),
            );
            gradients::of_bias(&terms)
        };
        (0..self.heads.convolution).map(of_tap).collect()
    }

    /// It turns `grad` into the gradient of the convolution.
    pub(super) fn ready_backward(&self, grad: &Dense<R>, swept: &Swept<R>) -> Dense<R> {
        lengths_backward_kernel::launch(
            grad.client(),
            spread(swept.factors.len()),
            cube(UNITS),
            swept.ready.arg(),
            swept.factors.arg(),
            grad.arg(),
            swept.factors.len(),
            self.heads,
        );
        self.convolve(grad, true);
        let out = self.qkv.twin();
        convolve_backward_kernel::launch(
            out.client(),
            spread(out.len()),
            cube(UNITS),
            grad.arg(),
            self.taps.arg(),
            self.words.arg(),
            out.arg(),
            self.chunks.readers,
            out.len(),
            self.heads,
            out.storage(),
        );
        out
    }
}
