//! Finding and opening a device.

use std::collections::HashMap;
use std::fmt;
use std::sync::{LazyLock, Mutex, PoisonError};

use anyhow::{Result, anyhow};
#[cfg(any(feature = "cuda", feature = "wgpu"))]
use rollcage_kernels::gpu;
use rollcage_kernels::{Kernels, cpu};
use rollcage_model::{Architecture, Device};

use crate::machine;

/// A device that is open.
#[derive(Clone, Debug)]
pub(crate) struct Place {
    /// Never `Auto`.
    pub(crate) device: Device,
    pub(crate) name: String,
    /// When it was opened. Unknown on wgpu, and on the CPU outside Linux.
    pub(crate) free_bytes: Option<u64>,
    pub(crate) max_buffer_bytes: Option<u64>,
    /// A CPU that poses as a GPU.
    pub(crate) is_software: bool,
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
            .and_then(|_| gpu::cuda::check_compiler())
            .map(|()| Device::Cuda(0))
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
        let (device, mut open) =
            (resolve(device)?, OPEN.lock().unwrap_or_else(PoisonError::into_inner));
        if let Some(place) = open.get(&device.to_string()) {
            return Ok(place.clone());
        }
        let place = match device {
            Device::Cpu => Ok(Self {
                device,
                name: format!(
                    "{} threads, {}{}",
                    cpu::threads(),
                    cpu::instructions(),
                    if cpu::is_bf16() { ", bf16" } else { "" }
                ),
                free_bytes: machine::free_memory(),
                max_buffer_bytes: None,
                is_software: false,
            }),
            #[cfg(feature = "cuda")]
            Device::Cuda(index) => Self::of_card(device, || gpu::cuda::open(index)),
            #[cfg(feature = "wgpu")]
            Device::Wgpu => Self::of_card(device, gpu::wgpu::open),
            _ => {
                let feature = if device == Device::Wgpu { "wgpu" } else { "cuda" };
                Err(format!("this build has no {feature}; build with `--features {feature}`"))
            }
        };
        let place = place
            .map_err(|why| anyhow!("cannot use the device `{device}`: {why}, or use `cpu`"))?;
        Ok(open.entry(device.to_string()).or_insert(place).clone())
    }

    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    fn of_card(
        device: Device,
        open: impl FnOnce() -> Result<gpu::Card, gpu::Unavailable>,
    ) -> Result<Self, String> {
        report_device_failures();
        let card = open().map_err(|why| why.to_string())?;
        if card.mode.is_software {
            tracing::warn!(
                "{} is no GPU. It cuts long loops short without a word, so use it only to test tiny models",
                card.name
            );
        }
        Ok(Self {
            device,
            name: format!("{}; {}", card.name, card.mode),
            free_bytes: card.free_bytes,
            max_buffer_bytes: Some(card.max_buffer_bytes),
            is_software: card.mode.is_software,
        })
    }

    /// The size of one activation.
    pub(crate) fn element_bytes(&self) -> usize {
        on!(self, |K, _| K::element_bytes())
    }

    /// The size of one number in the KV cache.
    pub(crate) fn stored_bytes(&self) -> usize {
        on!(self, |K, _| K::stored_bytes())
    }

    /// The CPU keeps weights that are bf16 as such, whatever its arithmetic.
    pub(crate) fn weight_bytes(&self, model: &Architecture) -> usize {
        if self.device == Device::Cpu && model.is_bf16 { 2 } else { self.stored_bytes() }
    }

    /// The most that this process has held there.
    pub(crate) fn peak_bytes(&self) -> Option<u64> {
        on!(self, |K, device| K::peak_bytes(device)).or_else(machine::peak_memory)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.device, self.name)
    }
}

/// CubeCL panics on its own thread when memory runs out, and would then go on with zeros.
#[cfg(any(feature = "cuda", feature = "wgpu"))]
fn report_device_failures() {
    use rollcage_kernels::DEVICE_FAILURE;
    let other = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        let message = panic.payload_as_str().unwrap_or_default();
        let is_device_thread =
            std::thread::current().name().is_some_and(|name| name.starts_with("DS"));
        if !is_device_thread && !message.starts_with(DEVICE_FAILURE) {
            return other(panic);
        }
        let cause = message.trim_start_matches(DEVICE_FAILURE).trim_start_matches(": ");
        let cause =
            String::from_iter(Vec::from_iter(cause.split_whitespace()).join(" ").chars().take(600));
        eprintln!(
            "error: {DEVICE_FAILURE}: {cause}; if its memory ran out, lower train.micro_batch_tokens \
             or worker.kv_cache_mib, and else run `rollcage doctor`. A run resumes from its last checkpoint."
        );
        std::process::exit(1);
    }));
}
