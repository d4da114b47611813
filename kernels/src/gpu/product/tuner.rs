//! The choice of a kernel for each bucket of shapes, kept in memory and in the cache's folder.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex, PoisonError};

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::device::{Device, DeviceId};

use super::kernel::{Kernel, Operands, is_by_rows};
use super::trial::{self, Failure};
use crate::device::device_failed;
use crate::gpu::{cache, memory};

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
    input: DType,
    output: DType,
}

impl Bucket {
    fn of<R: CubeRuntime>(operands: &Operands<R>) -> Self {
        let Operands { left, right, out } = operands;
        let is_aligned = [left, right, out].iter().all(|matrix| {
            let strides = matrix.meta.strides();
            (strides[0].max(strides[1]) * matrix.dtype.size()).is_multiple_of(16)
        });
        Self {
            device: out.device.to_id(),
            magnitudes: operands.sides().map(|side| side.ilog2() / 2),
            is_by_rows: [is_by_rows(left), is_by_rows(right)],
            is_aligned,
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
        format!("{types}-{rows}x{columns}x{terms}-{left}{right}-{alignment}")
    }
}

fn file(name: &str) -> Option<PathBuf> {
    cache::folder().map(|folder| folder.join(format!("product-{name}")))
}

/// With nowhere to write, the next run only tunes again.
fn keep(name: &str, text: &str) {
    if let Some(path) = file(name) {
        fs::write(path, text).ok();
    }
}

fn recall(name: &str) -> Option<String> {
    fs::read_to_string(file(name)?).ok()
}

fn ban_name(kernel: Kernel) -> String {
    format!("faulty-{}", kernel.name())
}

/// The fastest kernel that is right for operands like these.
pub(super) fn choice<R: CubeRuntime>(operands: &Operands<R>) -> Kernel {
    static CHOICES: LazyLock<Mutex<HashMap<Bucket, Kernel>>> = LazyLock::new(Mutex::default);
    let bucket = Bucket::of(operands);
    let mut choices = CHOICES.lock().unwrap_or_else(PoisonError::into_inner);
    *choices.entry(bucket).or_insert_with(|| {
        let name = bucket.name();
        let kept = recall(&name).unwrap_or_default();
        let known = Kernel::ALL.into_iter().find(|kernel| kernel.name() == kept);
        known.unwrap_or_else(|| tune(&name, operands))
    })
}

fn tune<R: CubeRuntime>(bucket: &str, operands: &Operands<R>) -> Kernel {
    let candidates = Vec::from_iter(Kernel::ALL.into_iter().filter(|&kernel| {
        kernel.uses_tensor_cores()
            && kernel.suits(&operands.out.client)
            && recall(&ban_name(kernel)).is_none()
    }));
    let mut timed = Vec::new();
    for (kernel, outcome) in trial::race(&candidates, operands) {
        let name = kernel.name();
        match outcome {
            Ok(time) => timed.push((time, kernel)),
            Err(Failure::Refused) => {}
            Err(Failure::Wrong) => {
                tracing::warn!("the product `{name}` gives wrong results, and is passed over");
            }
            Err(Failure::Failed(cause)) => {
                tracing::warn!("the product `{name}` is passed over, since it fails: {cause:.300}");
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
    memory::release::<R>(&operands.out.device);
    let Some(&(_, fastest)) = timed.iter().min_by_key(|(time, _)| *time) else {
        return Kernel::Naive;
    };
    tracing::debug!("products of the kind {bucket} take `{}`", fastest.name());
    keep(bucket, fastest.name());
    fastest
}
