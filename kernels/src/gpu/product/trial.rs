//! Trying kernels that may be wrong, or fail, or panic, with no harm to the work in hand.
//!
//! A trial runs on the device's own thread and has it to itself. So its times are its own, and
//! so are the errors that the device reports.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::TUNED_SIDE;
use super::kernel::{Kernel, Operands, is_by_rows};
use crate::device::device_failed;
use crate::gpu::GpuRuntime;
use crate::gpu::buffer::{Dense, UNITS, cube, spread};

/// The longest sides of a trial: enough to fill a large card, in at most 200 MB.
const LONGEST_SIDES: [usize; 3] = [4096, 4096, 2048];
/// A kernel is timed this often, or until this time is spent.
const TIMED_RUNS: usize = 10;
const TIMING_BUDGET: Duration = Duration::from_millis(30);
/// For what a result holds before the product is written or added.
const EARLIER_SEED: u32 = 3 << 30;

#[derive(Debug, PartialEq)]
pub(super) enum Failure {
    /// It does not take such shapes.
    Refused,
    /// Its results are not the plain kernel's.
    Wrong,
    Failed(String),
    /// After a fault such as a bad address, CUDA does nothing more for this process.
    BrokeTheDevice(String),
}

thread_local! {
    static IS_TRYING: Cell<bool> = const { Cell::new(false) };
}

/// Whether a panic on this thread will be caught and dealt with, so that a hook should let it be.
pub fn is_trying() -> bool {
    IS_TRYING.get()
}

/// Turns a panic into a failure.
fn attempt<T>(work: impl FnOnce() -> Result<T, Failure>) -> Result<T, Failure> {
    IS_TRYING.set(true);
    let outcome = catch_unwind(AssertUnwindSafe(work));
    IS_TRYING.set(false);
    outcome.unwrap_or_else(|panic| {
        let formatted = panic.downcast_ref::<String>().map(String::as_str);
        let message = formatted.or(panic.downcast_ref::<&str>().copied());
        Err(Failure::Failed(format!("a panic: {}", message.unwrap_or_default())))
    })
}

fn wait<R: Runtime>(client: &ComputeClient<R>) -> Result<(), Failure> {
    cubecl::future::block_on(client.sync()).map_err(|error| Failure::Failed(error.to_string()))
}

/// Runs `work` on the device's thread, once all earlier work has proved sound.
fn alone<R: Runtime, T: Send + 'static>(
    client: &ComputeClient<R>,
    work: impl FnOnce() -> T + Send,
) -> T {
    let outcome = client.exclusive(|| cubecl::future::block_on(client.sync()).map(|()| work()));
    outcome.flatten().unwrap_or_else(|error| device_failed(&error))
}

/// An [`attempt`] that leaves no error behind on the device.
fn contained<R: Runtime, T>(
    client: &ComputeClient<R>,
    work: impl FnOnce() -> Result<T, Failure>,
) -> Result<T, Failure> {
    let outcome = attempt(work);
    let Err(Failure::Failed(cause)) = outcome else { return outcome };
    // The first wait takes the errors that are still queued. Only a broken device fails another.
    match attempt(|| wait(client)).or_else(|_| attempt(|| wait(client))) {
        Ok(()) => Err(Failure::Failed(cause)),
        Err(_) => Err(Failure::BrokeTheDevice(cause)),
    }
}

fn run<R: GpuRuntime>(kernel: Kernel, operands: &Operands<R>) -> Result<(), Failure> {
    kernel.launch(operands).map_err(|_| Failure::Refused)?;
    wait(operands.out.client())
}

/// Runs `kernel` to its end, and does not judge its results.
pub(super) fn try_launch<R: GpuRuntime>(
    kernel: Kernel,
    operands: &Operands<R>,
) -> Result<(), Failure> {
    let client = operands.out.client();
    alone(client, || contained(client, || run(kernel, operands)))
}

/// Scattered eighths from -1 to 1. Sums of their products are exact in f32, in any order.
#[cube(launch)]
fn scatter_kernel<E: Float>(
    out: &mut Array<E>,
    len: usize,
    seed: u32,
    #[define(E)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < len {
        let spread = (ABSOLUTE_POS as u32 ^ seed) * 0x9e37_79b1u32;
        let mixed = (spread ^ (spread >> 15)) * 0x85eb_ca6bu32;
        out[ABSOLUTE_POS] = E::cast_from(f32::cast_from((mixed >> 16) % 17) / 8f32 - 1f32);
    }
}

fn scatter<R: CubeRuntime>(out: &Dense<R>, seed: u32) {
    let len = out.len();
    let dtype = out.storage();
    scatter_kernel::launch(out.client(), spread(len), cube(UNITS), out.arg(), len, seed, dtype);
}

/// Sets `wrong` if any value is NaN, or is further off than one rounding to bf16 explains.
#[cube(launch)]
fn differs_kernel<E: Float>(
    actual: &Array<E>,
    expected: &Array<f32>,
    wrong: &mut Array<u32>,
    len: usize,
    #[define(E)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < len {
        let error = (f32::cast_from(actual[ABSOLUTE_POS]) - expected[ABSOLUTE_POS]).abs();
        let is_near = error <= expected[ABSOLUTE_POS].abs() / 128f32;
        if !is_near {
            wrong[0] = 1u32;
        }
    }
}

/// A product like a real one, with values of its own: the real ones could be all zeros.
struct Problem<R: CubeRuntime> {
    operands: Operands<R>,
    expected: Dense<R>,
}

impl<R: GpuRuntime> Problem<R> {
    fn like(real: &Operands<R>, accumulates: bool) -> Result<Self, Failure> {
        // A shortened side keeps its remainder, which decides the loads and the checks of bounds.
        let [rows, columns, terms] = std::array::from_fn(|axis| {
            let side = real.sides()[axis];
            side.min(LONGEST_SIDES[axis] - TUNED_SIDE + side % TUNED_SIDE)
        });
        let device = real.out.device();
        let filled = |real: &CubeTensor<R>, [rows, columns]: [usize; 2], seed| {
            let stored = if is_by_rows(real) { [rows, columns] } else { [columns, rows] };
            let matrix = Dense::empty(device, stored, real.dtype);
            scatter(&matrix, seed);
            if is_by_rows(real) { matrix.plain() } else { matrix.transposed() }
        };
        let expected = Dense::empty(device, [rows, columns], DType::F32);
        let mut operands = Operands {
            left: filled(&real.left, [rows, terms], 1 << 30),
            right: filled(&real.right, [terms, columns], 2 << 30),
            out: expected.clone(),
            accumulates,
        };
        scatter(&expected, EARLIER_SEED);
        run(Kernel::Naive, &operands)?;
        operands.out = Dense::empty(device, [rows, columns], real.out.dtype());
        Ok(Self { operands, expected })
    }

    fn check(&self, kernel: Kernel) -> Result<(), Failure> {
        let Self { operands, expected } = self;
        let out = &operands.out;
        // Else a kernel that writes nothing would pass with the last one's results.
        scatter(out, EARLIER_SEED);
        run(kernel, operands)?;
        let wrong = Dense::words(out.device(), &[0]);
        differs_kernel::launch(
            out.client(),
            spread(out.len()),
            cube(UNITS),
            out.arg(),
            expected.arg(),
            wrong.arg(),
            out.len(),
            out.storage(),
        );
        if wrong.read_words() == [0] { Ok(()) } else { Err(Failure::Wrong) }
    }

    fn best_time(&self, kernel: Kernel) -> Result<Duration, Failure> {
        let began = Instant::now();
        let mut best = Duration::MAX;
        for _ in 0..TIMED_RUNS {
            let start = Instant::now();
            run(kernel, &self.operands)?;
            best = best.min(start.elapsed());
            if began.elapsed() > TIMING_BUDGET {
                break;
            }
        }
        Ok(best)
    }
}

/// Each candidate's time on a product like `real`, if it equals the plain kernel there. A lone
/// candidate is only checked.
pub(super) fn race<R: GpuRuntime>(
    candidates: &[Kernel],
    real: &Operands<R>,
) -> Vec<(Kernel, Result<Duration, Failure>)> {
    let client = real.out.client();
    let outcomes = alone(client, || {
        // Only the library adds by itself. The others leave that to a kernel of ours.
        let problem = Problem::like(real, real.accumulates && candidates == [Kernel::Library])?;
        let time = |kernel| {
            problem.check(kernel)?;
            if candidates.len() == 1 { Ok(Duration::ZERO) } else { problem.best_time(kernel) }
        };
        let outcomes =
            candidates.iter().map(|&kernel| (kernel, contained(client, || time(kernel))));
        Ok::<_, Failure>(Vec::from_iter(outcomes))
    });
    outcomes.unwrap_or_else(|failure| device_failed(&format!("the plain product: {failure:?}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_a_failure_and_hooks_are_told_only_while_it_is_tried() {
        let outcome = attempt::<()>(|| panic!("trying: {}", is_trying()));
        assert_eq!(outcome, Err(Failure::Failed("a panic: trying: true".into())));
        assert!(!is_trying());
    }
}
