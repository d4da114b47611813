//! The choice of a kernel for each bucket of shapes, kept in memory and in the cache's folder.

use std::collections::{BTreeSet, HashMap};
use std::sync::{LazyLock, Mutex, OnceLock, PoisonError};

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::client::ComputeClient;
use cubecl::device::{Device, DeviceId};

use super::kernel::{Kernel, Operands, is_by_rows};
use super::trial::{self, Failure};
use crate::device::device_failed;
use crate::gpu::cache::{keep, recall};
use crate::gpu::{GpuRuntime, Mode, memory};

static PINNED: OnceLock<Kernel> = OnceLock::new();

/// Has all large products take the kernel with this one of [`crate::PRODUCTS`] as its name.
pub fn pin_product(name: &str) {
    if let Some(kernel) = Kernel::ALL.into_iter().find(|kernel| kernel.name() == name) {
        PINNED.get_or_init(|| kernel);
    }
}

/// Says why, if the pinned kernel is one that the device lacks.
pub(in crate::gpu) fn check_pin<R: GpuRuntime>(client: &ComputeClient<R>) -> Result<(), String> {
    let lacking = PINNED.get().filter(|kernel| !kernel.suits(client));
    lacking.map_or(Ok(()), |kernel| {
        Err(format!("it does not have the product `{}`; leave out --product", kernel.name()))
    })
}

/// Shapes that share a choice.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Bucket {
    device: DeviceId,
    /// Each side, counted by powers of four, so that batches of many sizes share a choice.
    magnitudes: [u32; 3],
    /// Of the left matrix and the right one.
    is_by_rows: [bool; 2],
    /// Whether all rows in memory start at a multiple of 16 bytes, as the widest loads need.
    is_aligned: bool,
    accumulates: bool,
    input: DType,
    output: DType,
}

impl Bucket {
    fn of<R: CubeRuntime>(operands: &Operands<R>) -> Self {
        let Operands { left, right, out, accumulates } = operands;
        let out = &out.tensor;
        let is_aligned = [left, right, out].iter().all(|matrix| {
            let strides = matrix.meta.strides();
            (strides[0].max(strides[1]) * matrix.dtype.size()).is_multiple_of(16)
        });
        Self {
            device: out.device.to_id(),
            magnitudes: operands.sides().map(|side| side.ilog2() / 2),
            is_by_rows: [is_by_rows(left), is_by_rows(right)],
            is_aligned,
            accumulates: *accumulates,
            input: left.dtype,
            output: out.dtype,
        }
    }

    /// It leaves out the device, since only cards of one kind share a folder.
    fn name(&self) -> String {
        let [rows, columns, terms] = self.magnitudes;
        let [left, right] = self.is_by_rows.map(|is_by_rows| if is_by_rows { 'r' } else { 'c' });
        let alignment = if self.is_aligned { "aligned" } else { "unaligned" };
        let types = format!("{}-{}", self.input.name(), self.output.name());
        let result = if self.accumulates { "added" } else { "written" };
        format!("{types}-{rows}x{columns}x{terms}-{left}{right}-{alignment}-{result}")
    }
}

/// A kernel that is at fault in one bucket usually is in all.
fn warn_once(kernel: &'static str, fault: &str) {
    static TOLD: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    if TOLD.lock().unwrap_or_else(PoisonError::into_inner).insert(kernel) {
        tracing::warn!("the product `{kernel}` {fault}");
    }
}

fn ban_name(kernel: Kernel) -> String {
    format!("product-faulty-{}", kernel.name())
}

/// The kernels to try, in rounds. A later round runs only if none of the earlier is right.
fn rounds<R: GpuRuntime>(is_large: bool) -> Vec<Vec<Kernel>> {
    let pinned = PINNED.get().copied();
    if let Some(pinned) = pinned.filter(|_| is_large) {
        return vec![vec![pinned]];
    }
    let mut rounds = Vec::new();
    // Compiling the others would take seconds for each bucket, and they lose to it.
    if R::library_version().is_some() && pinned.is_none_or(|pinned| pinned == Kernel::Library) {
        rounds.push(vec![Kernel::Library]);
    }
    if is_large && Mode::of::<R>().tensor_cores {
        rounds.push(vec![Kernel::Simple, Kernel::Ordered, Kernel::Double, Kernel::Wmma]);
        rounds.push(vec![Kernel::Naive]);
    }
    rounds
}

/// The fastest kernel that is right for operands like these. `None` if they need no choice.
pub(super) fn choice<R: GpuRuntime>(operands: &Operands<R>, is_large: bool) -> Option<Kernel> {
    static CHOICES: LazyLock<Mutex<HashMap<Bucket, Option<Kernel>>>> =
        LazyLock::new(Mutex::default);
    let choices = || CHOICES.lock().unwrap_or_else(PoisonError::into_inner);
    let bucket = Bucket::of(operands);
    if let Some(&known) = choices().get(&bucket) {
        return known;
    }
    // A trial waits for the device's thread, which may want the choices meanwhile.
    let chosen = choose(&bucket.name(), operands, is_large);
    *choices().entry(bucket).or_insert(chosen)
}

fn choose<R: GpuRuntime>(bucket: &str, operands: &Operands<R>, is_large: bool) -> Option<Kernel> {
    for round in rounds::<R>(is_large) {
        let library = R::library_version().unwrap_or(0);
        let name = format!("product-{bucket}-{}-of-{}-{library}", round[0].name(), round.len());
        let kept = recall(&name).unwrap_or_default();
        let known = round.iter().copied().find(|kernel| kernel.name() == kept);
        if let Some(kernel) = known.or_else(|| tune(&name, round, operands)) {
            return Some(kernel);
        }
    }
    if let Some(pinned) = PINNED.get().filter(|_| is_large) {
        let name = pinned.name();
        device_failed(&format!("it cannot do the product `{name}`, so leave out --product"));
    }
    None
}

fn tune<R: GpuRuntime>(
    bucket: &str,
    mut candidates: Vec<Kernel>,
    operands: &Operands<R>,
) -> Option<Kernel> {
    let client = operands.out.client();
    candidates.retain(|&kernel| kernel.suits(client) && recall(&ban_name(kernel)).is_none());
    if candidates.is_empty() {
        return None;
    }
    let mut timed = Vec::new();
    for (kernel, outcome) in trial::race(&candidates, operands) {
        let name = kernel.name();
        match outcome {
            Ok(time) => timed.push((time, kernel)),
            Err(Failure::Refused) => {}
            Err(Failure::Wrong) => warn_once(name, "gives wrong results, and is passed over"),
            Err(Failure::Failed(cause)) => {
                warn_once(name, &format!("is passed over, since it fails: {cause:.300}"));
            }
            Err(Failure::BrokeTheDevice(cause)) => {
                keep(&ban_name(kernel), &cause);
                device_failed(&format!(
                    "the product `{name}` has faulted, and the next run will pass over it: {cause}"
                ));
            }
        }
    }
    // The memory plan has room for one trial at a time.
    memory::release::<R>(operands.out.device());
    let &(_, fastest) = timed.iter().min_by_key(|(time, _)| *time)?;
    tracing::debug!("products of the kind {bucket} take `{}`", fastest.name());
    keep(bucket, fastest.name());
    Some(fastest)
}
