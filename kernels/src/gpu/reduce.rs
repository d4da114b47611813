//! Sums and maxima over a cube. Every unit has to call them, and every unit gets a result.

use cubecl::prelude::*;

use super::buffer::UNITS;

/// A cube of 256 units in planes of 4.
const MAX_PLANES: usize = 64;

#[cube]
fn across_planes(value: f32, #[comptime] is_max: bool) -> f32 {
    let mut planes = SharedMemory::<f32>::new(MAX_PLANES);
    // In a loop, the last call's readers may still be at work.
    sync_cube();
    if UNIT_POS.is_multiple_of(PLANE_DIM) {
        planes[(UNIT_POS / PLANE_DIM) as usize] = value;
    }
    sync_cube();
    let mut total = planes[0];
    for plane in 1..CUBE_DIM.div_ceil(PLANE_DIM) {
        let other = planes[plane as usize];
        total = if is_max { total.max(other) } else { total + other };
    }
    total
}

#[cube]
pub(super) fn cube_sum(value: f32) -> f32 {
    across_planes(plane_sum(value), false)
}

#[cube]
pub(super) fn cube_max(value: f32) -> f32 {
    across_planes(plane_max(value), true)
}

/// The sum over the units before this one.
#[cube]
pub(super) fn sum_before(value: f32) -> f32 {
    let mut values = SharedMemory::<f32>::new(UNITS);
    sync_cube();
    values[UNIT_POS as usize] = value;
    sync_cube();
    let mut sum = 0f32;
    for unit in 0..UNIT_POS as usize {
        sum += values[unit];
    }
    sum
}
