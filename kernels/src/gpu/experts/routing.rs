//! The choice of each row's experts, and their shares.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::{Choices, sorting};
use crate::gpu::batch::Batch;
use crate::gpu::buffer::{Dense, UNITS, cube, grid, spread};
use crate::gpu::directive::await_inputs;
use crate::gpu::tile::WARP;
use crate::gpu::values::{Terms, summed_element};
use crate::{Router, Routing, UNROUTED};

const LEAST_LOGIT: f32 = -1e30;
const NOT_GIVEN: u32 = UNROUTED as u32;

/// What the kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Shape {
    routing: Routing,
    terms: usize,
    renormalizes: bool,
    is_of_outputs: bool,
    /// The batch has routes to follow.
    follows: bool,
    /// The batch records the routes that are taken.
    records: bool,
}

/// NaN counts as the least, so that even then every rank has exactly one expert.
#[cube]
fn comparable(logit: f32) -> f32 {
    select(logit > f32::new(LEAST_LOGIT), logit, f32::new(LEAST_LOGIT))
}

/// How many experts come before this one. Of equal logits the earlier wins.
#[cube]
fn rank(logits: &SharedMemory<f32>, expert: usize, #[comptime] s: Shape) -> usize {
    let own = comparable(logits[expert]);
    let mut before = 0usize;
    for other in 0..s.routing.experts {
        let logit = comparable(logits[other]);
        before += usize::cast_from(logit > own || (logit == own && other < expert));
    }
    before
}

/// The logit of one of the experts that have a part in the softmax.
#[cube]
fn member(
    logits: &SharedMemory<f32>,
    chosen: &SharedMemory<u32>,
    index: usize,
    #[comptime] s: Shape,
) -> f32 {
    let mut expert = index;
    if s.renormalizes {
        expert = chosen[index] as usize;
    }
    logits[expert]
}

#[cube]
fn log_denominator(
    logits: &SharedMemory<f32>,
    chosen: &SharedMemory<u32>,
    #[comptime] s: Shape,
) -> f32 {
    let members = comptime!(if s.renormalizes { s.routing.chosen } else { s.routing.experts });
    let mut peak = f32::new(LEAST_LOGIT);
    for index in 0..members {
        peak = peak.max(member(logits, chosen, index, s));
    }
    let mut total = 0f32;
    for index in 0..members {
        total += (member(logits, chosen, index, s) - peak).exp();
    }
    peak + total.ln()
}

/// A cube for each row. `outputs` and `given` are places in the batch's words.
#[cube(launch)]
fn route_kernel<T: Float>(
    terms: &Array<T>,
    words: &Array<u32>,
    taken: &mut Array<u32>,
    choices: &mut Array<u32>,
    shares: &mut Array<f32>,
    norms: &mut Array<f32>,
    rows: usize,
    outputs: usize,
    given: usize,
    layer: usize,
    #[comptime] s: Shape,
    #[define(T)] _dtype: StorageType,
) {
    if CUBE_POS >= rows {
        terminate!();
    }
    let experts = comptime!(s.routing.experts);
    let count = comptime!(s.routing.chosen);
    let unit = UNIT_POS as usize;
    let mut row = CUBE_POS;
    if s.is_of_outputs {
        row = words[outputs + CUBE_POS] as usize;
    }
    let place = (row * s.routing.layers + layer) * count;
    let mut first_given = NOT_GIVEN.runtime();
    if s.follows {
        first_given = words[given + place];
    }
    await_inputs();

    // The compiler reads four at a time, also at the end.
    let mut logits = SharedMemory::<f32>::new(comptime!(experts.next_multiple_of(4)));
    let mut chosen = SharedMemory::<u32>::new(comptime!(count.next_multiple_of(4)));
    for expert in range_stepped(unit, experts, CUBE_DIM as usize) {
        logits[expert] =
            summed_element(terms, CUBE_POS * experts + expert, rows * experts, s.terms);
    }
    sync_cube();
    if first_given == NOT_GIVEN {
        for expert in range_stepped(unit, experts, CUBE_DIM as usize) {
            let own = rank(&logits, expert, s);
            if own < count {
                chosen[own] = expert as u32;
            }
        }
    } else if unit < count {
        chosen[unit] = words[given + place + unit];
    }
    sync_cube();
    if unit < count {
        let norm = log_denominator(&logits, &chosen, s);
        choices[CUBE_POS * count + unit] = chosen[unit];
        shares[CUBE_POS * count + unit] = (logits[chosen[unit] as usize] - norm).exp();
        if s.records {
            taken[place + unit] = chosen[unit];
        }
        if unit == 0 {
            norms[CUBE_POS] = norm;
        }
    }
}

/// Also returns the shares.
pub(in crate::gpu) fn forward<R: CubeRuntime>(
    logits: &Terms<R>,
    router: Router,
    batch: &Batch<R>,
) -> (Choices<R>, Dense<R>) {
    let routing = batch.routing.expect("the model has experts");
    let rows = logits.rows();
    let outputs = batch.outputs.filter(|_| router.is_of_outputs);
    let shape = Shape {
        routing,
        terms: logits.count,
        renormalizes: router.renormalizes,
        is_of_outputs: outputs.is_some(),
        follows: batch.routes.is_some(),
        records: batch.routes_taken.is_some(),
    };
    let experts = logits.values.beside([rows, routing.chosen], DType::U32);
    let shares = experts.beside([rows, routing.chosen], DType::F32);
    let norms = experts.beside([1, rows], DType::F32);
    let taken = batch.routes_taken.clone().unwrap_or_else(|| experts.beside([1, 1], DType::U32));
    route_kernel::launch(
        experts.client(),
        grid(rows),
        cube(routing.experts.next_multiple_of(WARP).min(UNITS)),
        logits.values.arg(),
        batch.words.arg(),
        taken.arg(),
        experts.arg(),
        shares.arg(),
        norms.arg(),
        rows,
        outputs.map_or(0, |outputs| outputs.rows),
        batch.routes.unwrap_or(0),
        router.layer,
        shape,
        logits.values.storage(),
    );
    let sorted = sorting::sort(&experts, routing.experts);
    (Choices { routing, experts, norms, sorted }, shares)
}

#[cube(launch)]
fn route_backward_kernel<E: Float>(
    grad: &Array<f32>,
    logits: &Array<E>,
    choices: &Array<u32>,
    norms: &Array<f32>,
    out: &mut Array<E>,
    len: usize,
    #[comptime] routing: Routing,
    #[comptime] renormalizes: bool,
    #[define(E)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < len {
        let row = ABSOLUTE_POS / routing.experts;
        let mut mean = 0f32;
        let mut own = 0f32;
        let mut is_chosen = false;
        for pair in row * routing.chosen..(row + 1) * routing.chosen {
            let at = row * routing.experts + choices[pair] as usize;
            mean += grad[pair] * (f32::cast_from(logits[at]) - norms[row]).exp();
            if at == ABSOLUTE_POS {
                own = grad[pair];
                is_chosen = true;
            }
        }
        let mut slope = (f32::cast_from(logits[ABSOLUTE_POS]) - norms[row]).exp() * (own - mean);
        if renormalizes {
            slope = select(is_chosen, slope, 0f32);
        }
        out[ABSOLUTE_POS] = E::cast_from(slope);
    }
}

pub(in crate::gpu) fn backward<R: CubeRuntime>(
    grad: &Dense<R>,
    logits: &Dense<R>,
    router: Router,
    choices: &Choices<R>,
) -> Dense<R> {
    let out = logits.twin();
    route_backward_kernel::launch(
        out.client(),
        spread(out.len()),
        cube(UNITS),
        grad.arg(),
        logits.arg(),
        choices.experts.arg(),
        choices.norms.arg(),
        out.arg(),
        out.len(),
        choices.routing,
        router.renormalizes,
        out.storage(),
    );
    out
}
