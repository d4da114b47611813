//! What CUDA has and CubeCL cannot say. Each is written as a comment, which our CUDA runtime turns
//! into a statement and the other devices ignore.

use cubecl::frontend::cube_comment;
use cubecl::prelude::*;

/// What a comment starts with if the rest of its line is a statement.
pub(super) const MARK: &str = "cuda: ";
/// The statement of [`await_inputs`]. The runtime defines it for each kind of card.
pub(super) const AWAIT_INPUTS: &str = "AWAIT_INPUTS";

#[cube]
#[expect(unused_variables, reason = "only the expansion reads it")]
fn statement(#[comptime] text: String) {
    intrinsic!(|scope| cube_comment::expand(scope, &format!("{MARK}{text};")))
}

fn assembly(instruction: &str) -> String {
    format!("asm volatile(\"{instruction};\" ::: \"memory\")")
}

/// From Hopper on, a kernel that calls this may start while the kernels before it still run, and
/// waits here for their results. That hides the time of a launch, which is much of a decode step.
///
/// Before the call it may write nothing, and read only what no such kernel writes: weights, an
/// adapter, and the batch's words.
#[cube]
pub(super) fn await_inputs() {
    statement(comptime!(AWAIT_INPUTS.to_owned()));
}

/// Makes one group of the asynchronous copies that this unit has begun since the last call.
#[cube]
pub(super) fn commit_copies(#[comptime] are_asynchronous: bool) {
    if are_asynchronous {
        statement(comptime!(assembly("cp.async.commit_group")));
    }
}

/// Waits for all but the `latest` groups of this unit's copies, and then for the rest of the cube.
#[cube]
pub(super) fn await_copies(#[comptime] latest: usize, #[comptime] are_asynchronous: bool) {
    if are_asynchronous {
        statement(comptime!(assembly(&format!("cp.async.wait_group {latest}"))));
    }
    sync_cube();
}
