//! Matrix products, by burn's kernels. They accumulate in f32, on tensor cores where there are any.
//!
//! - `kernel` lists and launches the kernels.
//! - `tuner` remembers which is best for which shapes, and `trial` finds that out.

mod kernel;
mod trial;
mod tuner;

use std::sync::{Mutex, MutexGuard, PoisonError};

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use burn_cubecl::tensor::CubeTensor;

use self::kernel::{Kernel, Operands};
pub use self::trial::is_trying;
use super::Mode;
use super::buffer::Dense;
use crate::device::device_failed;

/// Below this size on any side, a product is too quick to repay its tuning.
const TUNED_SIDE: usize = 256;

/// A kernel that a check has put in the tuner's place.
struct Forced {
    kernel: Kernel,
    has_run: bool,
}

fn forced() -> MutexGuard<'static, Option<Forced>> {
    static FORCED: Mutex<Option<Forced>> = Mutex::new(None);
    FORCED.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<R: CubeRuntime> Dense<R> {
    pub(super) fn plain(&self) -> CubeTensor<R> {
        self.tensor.clone()
    }

    pub(super) fn transposed(&self) -> CubeTensor<R> {
        burn_cubecl::ops::permute(self.plain(), &[1, 0])
    }
}

pub(super) fn product<R: CubeRuntime>(
    left: CubeTensor<R>,
    right: CubeTensor<R>,
    dtype: DType,
) -> Dense<R> {
    let shape = [left.meta.shape()[0], right.meta.shape()[1]];
    let out = Dense::empty(&left.device, shape, dtype);
    let operands = Operands { left, right, out: out.plain() };
    multiply(&operands).unwrap_or_else(|error| device_failed(&error));
    out
}

fn multiply<R: CubeRuntime>(operands: &Operands<R>) -> Result<(), String> {
    let mode = Mode::of::<R>();
    let is_large = operands.sides().iter().all(|&side| side >= TUNED_SIDE);
    if is_large && let Some(forced) = forced().as_mut() {
        if trial::try_launch(forced.kernel, operands).is_ok() {
            forced.has_run = true;
            return Ok(());
        }
        return Kernel::Naive.launch(operands);
    }
    if mode.is_software {
        return Kernel::Naive.launch(operands);
    }
    // The tuner's choice may refuse another shape of its bucket.
    if is_large && mode.tensor_cores && tuner::choice(operands).launch(operands).is_ok() {
        return Ok(());
    }
    Kernel::Wmma
        .launch(operands)
        .or_else(|_| Kernel::Unit.launch(operands))
        .or_else(|_| Kernel::Naive.launch(operands))
}

/// See [`crate::Kernels::with_each_product`].
pub(super) fn with_each<R: CubeRuntime>(
    device: &R::Device,
    work: &mut dyn FnMut() -> f32,
) -> Vec<(&'static str, f32)> {
    let client = R::client(device);
    let mut results = Vec::new();
    for kernel in Kernel::ALL.into_iter().filter(|kernel| kernel.suits(&client)) {
        *forced() = Some(Forced { kernel, has_run: false });
        let result = work();
        if forced().take().is_some_and(|forced| forced.has_run) {
            results.push((kernel.name(), result));
        }
    }
    results
}
