//! Finding and opening a device.

use std::collections::HashMap;
use std::fmt;
use std::sync::{LazyLock, Mutex, PoisonError};

use anyhow::{Result, anyhow};
#[cfg(any(feature = "cuda", feature = "wgpu"))]
use rollcage_kernels::gpu;
use rollcage_kernels::{Kernels, MemoryPeaks, cpu, gpu_logit_rows};
use rollcage_model::{Architecture, Device};
use rollcage_telemetry::memory;

use crate::machine;

/// A device that is open.
#[derive(Clone, Debug)]
pub(crate) struct Place {
    /// Never `Auto`.
    pub(crate) device: Device,
    pub(crate) name: String,
    /// When it was opened. Unknown on wgpu, and on the CPU outside Linux.
    pub(crate) memory: Option<Memory>,
    pub(crate) max_buffer_bytes: u64,
    /// The size of one activation.
    pub(crate) element_bytes: usize,
    /// The size of one number in the KV cache.
    pub(crate) stored_bytes: usize,
    /// A CPU that poses as a GPU.
    pub(crate) is_software: bool,
}

/// In bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Memory {
    /// The device's, or on a CPU what a container or a job allows.
    pub(crate) total: u64,
    pub(crate) free: u64,
    /// What a plan may count on. On a GPU that is what is free. On a CPU it is all there is, since
    /// the KV cache takes memory only as it fills, and other programs can give way.
    pub(crate) usable: u64,
}

/// Evaluates `$body` with `$K` as the back end of `$place`, and `$device` as burn's name for it.
macro_rules! on {
    ($place:expr, |$K:ident, $device:pat_param| $body:expr) => {
        match $place.device {
            #[cfg(feature = "cuda")]
            rollcage_model::Device::Cuda(index) => {
                type $K = rollcage_kernels::gpu::cuda::Cuda;
                let $device = &rollcage_kernels::gpu::cuda::CudaDevice::new(index.into());
                $body
            }
            #[cfg(feature = "wgpu")]
            rollcage_model::Device::Wgpu => {
                type $K = rollcage_kernels::gpu::wgpu::Wgpu;
                let $device = &rollcage_kernels::DeviceOf::<$K>::default();
                $body
            }
            _ => {
                type $K = rollcage_kernels::cpu::Cpu;
                let $device = &rollcage_kernels::DeviceOf::<$K>::default();
                $body
            }
        }
    };
}
pub(crate) use on;

/// The NVIDIA GPUs that this build can use.
pub(crate) fn cuda_devices() -> u16 {
    #[cfg(feature = "cuda")]
    if let Ok(count) = gpu::cuda::count() {
        return count;
    }
    0
}

/// What `device` means on this machine. It is never `Auto`, and opens no CUDA device.
pub(crate) fn resolve(device: Device) -> Result<Device> {
    static AUTO: LazyLock<Device> = LazyLock::new(best);
    Ok(if device == Device::Auto { *AUTO } else { device })
}

fn best() -> Device {
    let reasons: [Result<Device, String>; _] = [
        #[cfg(feature = "cuda")]
        gpu::cuda::count()
            .and_then(|_| gpu::cuda::compiler())
            .map(|_| Device::Cuda(0))
            .map_err(|why| why.to_string()),
        #[cfg(feature = "wgpu")]
        match gpu::wgpu::has_hardware() {
            true => Ok(Device::Wgpu),
            false => Err("there is no Vulkan or Metal GPU".to_owned()),
        },
    ];
    let found = reasons.iter().flatten().copied().next();
    if let (None, Some(Err(why))) = (found, reasons.first()) {
        tracing::info!("the device `auto` takes the CPU: {why}");
    }
    found.unwrap_or(Device::Cpu)
}

impl Place {
    pub(crate) fn open(device: Device) -> Result<Self> {
        static OPEN: LazyLock<Mutex<HashMap<String, Place>>> = LazyLock::new(Mutex::default);
        let device = resolve(device)?;
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(place) = open.get(&device.to_string()) {
            return Ok(place.clone());
        }
        let place = match device {
            Device::Cpu => Self::of_cpu(),
            #[cfg(feature = "cuda")]
            Device::Cuda(index) => Self::of_card(device, || gpu::cuda::open(index))?,
            #[cfg(feature = "wgpu")]
            Device::Wgpu => Self::of_card(device, gpu::wgpu::open)?,
            _ => {
                let feature = if device == Device::Wgpu { "wgpu" } else { "cuda" };
                let why = format!("this build has no {feature}; build with `--features {feature}`");
                return Err(unusable(device, why));
            }
        };
        Ok(open.entry(device.to_string()).or_insert(place).clone())
    }

    /// Describes a device that this process will not compute on, if that needs no opening.
    pub(super) fn survey(device: Device) -> Result<Option<Self>> {
        match device {
            Device::Cpu => Ok(Some(Self::of_cpu())),
            #[cfg(feature = "cuda")]
            Device::Cuda(index) => Self::of_card(device, || gpu::cuda::survey(index)).map(Some),
            _ => Ok(None),
        }
    }

    fn of_cpu() -> Self {
        let memory = memory::total().zip(memory::available()).map(|(total, free)| {
            let total = total.min(machine::memory_limit().unwrap_or(u64::MAX));
            Memory { total, free, usable: total }
        });
        let precision = if cpu::is_bf16() { ", bf16" } else { "" };
        Self {
            device: Device::Cpu,
            name: format!("{} threads, {}{precision}", cpu::threads(), cpu::instructions()),
            memory,
            max_buffer_bytes: u64::MAX,
            element_bytes: cpu::Cpu::element_bytes(),
            stored_bytes: cpu::Cpu::stored_bytes(),
            is_software: false,
        }
    }

    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    fn of_card(
        device: Device,
        open: impl FnOnce() -> Result<gpu::Card, gpu::Unavailable>,
    ) -> Result<Self> {
        super::failure::report_device_failures();
        let card = open().map_err(|why| unusable(device, why))?;
        let memory = |gpu::CardMemory { free, total }| Memory { total, free, usable: free };
        Ok(Self {
            device,
            name: format!("{}; {}", card.name, card.mode),
            memory: card.memory.map(memory),
            max_buffer_bytes: card.max_buffer_bytes,
            element_bytes: card.mode.precision.bytes(),
            stored_bytes: card.mode.precision.bytes(),
            is_software: card.mode.is_software,
        })
    }

    /// The CPU keeps weights that are bf16 as such, whatever its arithmetic.
    pub(crate) fn weight_bytes(&self, model: &Architecture) -> usize {
        if self.device == Device::Cpu && model.is_bf16 { 2 } else { self.stored_bytes }
    }

    /// The rows whose logits exist at once.
    pub(super) fn logit_rows(&self, model: &Architecture) -> usize {
        if self.device == Device::Cpu { cpu::LOGIT_ROWS } else { gpu_logit_rows(model.vocab_size) }
    }

    pub(crate) fn memory_peaks(&self) -> Option<MemoryPeaks> {
        on!(self, |K, device| K::memory_peaks(device))
    }

    /// The most that this process has held there.
    pub(crate) fn peak_bytes(&self) -> Option<u64> {
        self.memory_peaks().map(|peaks| peaks.held).or_else(memory::peak)
    }

    /// On CUDA: how much less is free than at the start, which counts the driver's own needs too.
    pub(crate) fn taken_bytes(&self) -> Option<u64> {
        let now = Self::survey(self.device).ok()?.filter(|_| self.device != Device::Cpu)?;
        Some(self.memory?.free.saturating_sub(now.memory?.free))
    }

    /// On CUDA: the kernels that this process has launched so far.
    pub(crate) fn launches(&self) -> Option<u64> {
        match self.device {
            #[cfg(feature = "cuda")]
            Device::Cuda(_) => Some(gpu::cuda::launches()),
            _ => None,
        }
    }

    /// On CUDA: what compiles the kernels.
    pub(crate) fn compiler(&self) -> Option<String> {
        match self.device {
            #[cfg(feature = "cuda")]
            Device::Cuda(_) => gpu::cuda::compiler().ok(),
            _ => None,
        }
    }
}

fn unusable(device: Device, why: impl fmt::Display) -> anyhow::Error {
    anyhow!("cannot use the device `{device}`: {why}, or use `cpu`")
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.device, self.name)
    }
}
