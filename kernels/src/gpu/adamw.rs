//! A step of AdamW, in one trip through memory.

use burn::tensor::Tensor;
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::Gpu;
use super::buffer::{Dense, UNITS, cube, spread};
use crate::{AdamW, Optimized};

/// The exponent of a float that is not finite.
const EXPONENT: u32 = 0x7f80_0000;

#[cube(launch)]
fn adamw_kernel(
    parameters: &mut Array<f32>,
    first: &mut Array<f32>,
    second: &mut Array<f32>,
    gradient: &Array<f32>,
    len: usize,
    clipping: f32,
    first_forgetting: f32,
    second_forgetting: f32,
    decay: f32,
    step_size: f32,
    root_correction: f32,
    epsilon: f32,
) {
    if ABSOLUTE_POS < len {
        let slope = gradient[ABSOLUTE_POS] * clipping;
        let mean = first[ABSOLUTE_POS] + first_forgetting * (slope - first[ABSOLUTE_POS]);
        let square =
            second[ABSOLUTE_POS] + second_forgetting * (slope * slope - second[ABSOLUTE_POS]);
        let old = parameters[ABSOLUTE_POS];
        let new =
            old - (decay * old + step_size * mean / (root_correction * square.sqrt() + epsilon));
        first[ABSOLUTE_POS] = mean;
        second[ABSOLUTE_POS] = square;
        if u32::reinterpret(new) & EXPONENT != EXPONENT {
            parameters[ABSOLUTE_POS] = new;
        }
    }
}

pub(super) fn step<R: CubeRuntime>(
    state: Optimized<Gpu<R>>,
    gradient: Tensor<Gpu<R>, 1>,
    step: AdamW,
) -> Optimized<Gpu<R>> {
    let parameters = Dense::new(state.parameters);
    let moments = state.moments.map(Dense::new);
    adamw_kernel::launch(
        parameters.client(),
        spread(parameters.len()),
        cube(UNITS),
        parameters.arg(),
        moments[0].arg(),
        moments[1].arg(),
        Dense::new(gradient).arg(),
        parameters.len(),
        step.clipping,
        step.forgetting[0],
        step.forgetting[1],
        step.decay,
        step.step_size,
        step.root_correction,
        step.epsilon,
    );
    Optimized { parameters: parameters.vector(), moments: moments.map(Dense::vector) }
}
