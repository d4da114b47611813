//! Opening a CUDA device. cudarc and CubeCL panic when a library or a header is missing, so
//! everything that they will need is looked for first.

use std::path::Path;

pub use burn_cuda::CudaDevice;
use cubecl::Runtime;
use cubecl::cuda::{CudaRuntime, install};
use cudarc::driver::{CudaContext, DriverError};

use super::{Card, Gpu, Mode, Unavailable};

/// The CUDA back end.
pub type Cuda = Gpu<CudaRuntime>;

/// What cudarc is built for. An older driver lacks some of its functions.
const DRIVER_VERSION: i32 = 13_000;
const HEADERS: [&str; 4] = ["cuda_bf16.h", "cuda_runtime.h", "crt/mma.h", "cccl/cuda/barrier"];

/// The number of visible GPUs, which is at least 1.
#[expect(unsafe_code, reason = "cudarc has no safe way to look for its libraries")]
pub fn count() -> Result<u16, Unavailable> {
    // SAFETY: this loads NVIDIA's own library, which is about to be loaded in any case.
    if !unsafe { cudarc::driver::sys::is_culib_present() } {
        return Err(Unavailable("there is no NVIDIA driver (libcuda.so.1); install one".into()));
    }
    let mut version = 0;
    // SAFETY: the library is there, and the pointer is to a live integer.
    unsafe { cudarc::driver::sys::cuDriverGetVersion(&raw mut version) }
        .result()
        .map_err(broken)?;
    if version < DRIVER_VERSION {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Err(Unavailable(format!(
            "the NVIDIA driver is for CUDA {major}.{minor}; install version 580 or later"
        )));
    }
    match CudaContext::device_count().map_err(broken)? {
        0 => Err(Unavailable("no GPU is visible; check CUDA_VISIBLE_DEVICES".into())),
        count => Ok(count as u16),
    }
}

fn broken(error: DriverError) -> Unavailable {
    Unavailable(format!("the NVIDIA driver says {:?}; check it with nvidia-smi", error.0))
}

/// Kernels are compiled while the program runs, which needs more than the driver.
pub fn check_compiler() -> Result<(), Unavailable> {
    check_toolkit(install::cuda_path().as_deref())
}

#[expect(unsafe_code, reason = "cudarc has no safe way to look for its libraries")]
fn check_toolkit(toolkit: Option<&Path>) -> Result<(), Unavailable> {
    let has =
        |header: &&str| toolkit.is_some_and(|root| root.join("include").join(header).exists());
    if let Some(header) = HEADERS.into_iter().find(|header| !has(header)) {
        return Err(Unavailable(format!(
            "CUDA's header {header} is missing; install the CUDA 13 toolkit, and set CUDA_PATH to its folder"
        )));
    }
    // SAFETY: as for the driver.
    if !unsafe { cudarc::nvrtc::sys::is_culib_present() } {
        return Err(Unavailable(
            "there is no NVRTC (libnvrtc.so.13); add the CUDA toolkit's library folder to LD_LIBRARY_PATH".into(),
        ));
    }
    Ok(())
}

/// Opens `CudaDevice::new(index)`.
pub fn open(index: u16) -> Result<Card, Unavailable> {
    let visible = count()?;
    if index >= visible {
        return Err(Unavailable(format!(
            "there is no GPU {index}; choose from cuda:0 to cuda:{}",
            visible - 1
        )));
    }
    check_compiler()?;
    super::configure();
    // The primary context, which CubeCL then shares. Dropping this only releases one reference.
    let context = CudaContext::new(index.into()).map_err(broken)?;
    let (name, (free, _)) =
        (context.name().map_err(broken)?, context.mem_get_info().map_err(broken)?);
    let client = CudaRuntime::client(&CudaDevice::new(index.into()));
    let mode = Mode::best(&client, false);
    mode.choose::<CudaRuntime>();
    let max_buffer_bytes = client.properties().memory.max_page_size;
    Ok(Card { name, free_bytes: Some(free as u64), max_buffer_bytes, mode })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_headers_are_named_with_their_fix() {
        for toolkit in [None, Some(Path::new(env!("CARGO_MANIFEST_DIR")))] {
            let message = check_toolkit(toolkit).unwrap_err().to_string();
            assert!(message.contains("cuda_bf16.h") && message.contains("CUDA_PATH"), "{message}");
        }
    }
}
