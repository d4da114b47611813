//! A device's memory. Each tensor has a buffer of its own size, which tensors of just that size use
//! again. Sizes change with every batch, so a pass begins by giving the idle buffers back.
//!
//! CubeCL's usual pools would instead grow by pages of up to a quarter of the card, and any one
//! small tensor keeps its whole page. No plan can foresee that.

use std::any::TypeId;
use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, PoisonError};

use burn_cubecl::CubeRuntime;
use cubecl::device::{Device, DeviceId};

use crate::MemoryPeaks;

/// Brings the device's peaks up to date, and returns them.
pub(super) fn peaks<R: CubeRuntime>(device: &R::Device) -> MemoryPeaks {
    type Peaks = HashMap<(TypeId, DeviceId), MemoryPeaks>;
    static PEAKS: LazyLock<Mutex<Peaks>> = LazyLock::new(Mutex::default);
    // An error stays on the device, for the next read to report.
    let usage = R::client(device).memory_usage();
    let mut all = PEAKS.lock().unwrap_or_else(PoisonError::into_inner);
    let peaks = all.entry((TypeId::of::<R>(), device.to_id())).or_default();
    if let Ok(usage) = usage {
        peaks.held = peaks.held.max(usage.bytes_reserved);
        peaks.in_use = peaks.in_use.max(usage.bytes_in_use);
    }
    *peaks
}

/// See [`crate::Kernels::release_idle_memory`].
pub(super) fn release<R: CubeRuntime>(device: &R::Device) {
    // What is held shrinks only here, so no peak is missed.
    peaks::<R>(device);
    R::client(device).memory_cleanup();
}
