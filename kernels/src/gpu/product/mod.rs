//! Matrix products, by cuBLASLt or CubeCL's kernels. They accumulate in f32, on tensor cores where there are any.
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
use cubecl::prelude::*;

use self::kernel::Kernel;
pub(super) use self::kernel::Operands;
#[cfg(feature = "cuda")]
pub(super) use self::kernel::is_by_rows;
pub use self::trial::is_trying;
pub(super) use self::tuner::check_pin;
pub use self::tuner::pin_product;
use super::buffer::{Dense, UNITS, cube, spread};
use super::values::wide;
use super::{GpuRuntime, Mode};
use crate::device::device_failed;

/// Below this size on any side, a product is too quick to repay a race between kernels.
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

/// `out += term`, where `term` repeats after `period` vectors.
#[cube(launch)]
fn add_kernel<E: Float, T: Float, N: Size>(
    out: &mut Array<Vector<E, N>>,
    term: &Array<Vector<T, N>>,
    len: usize,
    period: usize,
    #[define(E, T)] _dtypes: [StorageType; 2],
) {
    if ABSOLUTE_POS < len {
        let sum = wide(out[ABSOLUTE_POS]) + wide(term[ABSOLUTE_POS % period]);
        out[ABSOLUTE_POS] = Vector::cast_from(sum);
    }
}

/// `term` is a matrix like `out`, or a row to add to each.
pub(super) fn add<R: CubeRuntime>(out: &Dense<R>, term: &Dense<R>) {
    let width = out.width(out.cols).min(term.width(out.cols));
    let len = out.len() / width;
    add_kernel::launch(
        out.client(),
        spread(len),
        cube(UNITS),
        width,
        out.arg(),
        term.arg(),
        len,
        term.len() / width,
        [out.storage(), term.storage()],
    );
}

pub(super) fn product<R: GpuRuntime>(
    left: CubeTensor<R>,
    right: CubeTensor<R>,
    dtype: DType,
) -> Dense<R> {
    let shape = [left.meta.shape()[0], right.meta.shape()[1]];
    let out = Dense::empty(&left.device, shape, dtype);
    write_product(&out, left, right);
    out
}

pub(super) fn write_product<R: GpuRuntime>(
    out: &Dense<R>,
    left: CubeTensor<R>,
    right: CubeTensor<R>,
) {
    let operands = Operands { left, right, out: out.clone(), accumulates: false };
    multiply(&operands).unwrap_or_else(|error| device_failed(&error));
}

pub(super) fn add_product<R: GpuRuntime>(
    out: &Dense<R>,
    left: CubeTensor<R>,
    right: CubeTensor<R>,
) {
    let operands = Operands { left, right, out: out.clone(), accumulates: true };
    multiply(&operands).unwrap_or_else(|error| device_failed(&error));
}

fn multiply<R: GpuRuntime>(operands: &Operands<R>) -> Result<(), String> {
    let mode = Mode::of::<R>();
    let is_large = operands.sides().iter().all(|&side| side >= TUNED_SIDE);
    if is_large && let Some(forced) = forced().as_mut() {
        if trial::try_launch(forced.kernel, operands).is_ok() {
            forced.has_run = true;
            return Ok(());
        }
        return Kernel::Naive.launch(operands);
    }
    // The tuner's choice may refuse another shape of its bucket.
    if tuner::choice(operands, is_large).is_some_and(|kernel| kernel.launch(operands).is_ok()) {
        return Ok(());
    }
    if mode.is_software {
        return Kernel::Naive.launch(operands);
    }
    Kernel::Wmma
        .launch(operands)
        .or_else(|_| Kernel::Unit.launch(operands))
        .or_else(|_| Kernel::Naive.launch(operands))
}

/// See [`crate::Kernels::with_each_product`].
pub(super) fn with_each<R: GpuRuntime>(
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
