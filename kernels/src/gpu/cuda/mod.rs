//! Opening a CUDA device. cudarc and CubeCL panic when a library or a header is missing, so
//! everything that they will need is looked for first.
//!
//! - `runtime` and `server` are what CubeCL calls. `compiler` makes its kernels into functions.
//! - A `command` is one launch of such a function, or of a product by `cublaslt`.
//! - `graph` replays recorded commands. `pools` has the memory, and `stream` the waits.
#![expect(unsafe_code, reason = "NVIDIA's libraries are called through raw handles")]

mod command;
mod compiler;
mod cublaslt;
mod graph;
mod pools;
mod runtime;
mod server;
mod stream;
mod toolkit;

use std::collections::BTreeSet;
use std::ffi::{OsString, c_void};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::Duration;

pub use burn_cuda::CudaDevice;
use cubecl::Runtime;
use cudarc::driver::{CudaContext, DriverError, result, sys};

pub use self::command::launches;
use self::runtime::OwnRuntime;
use self::toolkit::Version;
use super::{Card, CardMemory, Gpu, Mode, Precision, Unavailable};

/// The CUDA back end.
pub type Cuda = Gpu<OwnRuntime>;

/// What cudarc is built for. An older driver lacks some of its functions.
const OLDEST_DRIVER: Version = Version { major: 13, minor: 0 };
/// The compute capability of Ampere, the first to multiply bf16.
const AMPERE: i32 = 8;

/// How long the end of the process waits for work that is under way.
const HALT_PATIENCE: Duration = Duration::from_secs(20);

static OPENED: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());

fn broken(error: DriverError) -> Unavailable {
    Unavailable(format!("the NVIDIA driver says {:?}; check it with nvidia-smi", error.0))
}

/// The newest CUDA that the driver knows. Asking does not start the driver.
fn driver() -> Result<Version, Unavailable> {
    // SAFETY: this loads NVIDIA's own library, which is about to be loaded in any case.
    if !unsafe { sys::is_culib_present() } {
        return Err(Unavailable("there is no NVIDIA driver (libcuda.so.1); install one".into()));
    }
    let mut number = 0;
    // SAFETY: the library is there, and the pointer is to a live integer.
    unsafe { sys::cuDriverGetVersion(&raw mut number) }.result().map_err(broken)?;
    let version = Version { major: number / 1000, minor: number % 1000 / 10 };
    if version < OLDEST_DRIVER {
        return Err(Unavailable(format!(
            "the NVIDIA driver is for CUDA {version}; install version 580 or later"
        )));
    }
    Ok(version)
}

/// The number of visible GPUs, which is at least 1.
pub fn count() -> Result<u16, Unavailable> {
    driver()?;
    match CudaContext::device_count().map_err(broken)? {
        0 => Err(Unavailable("no GPU is visible; check CUDA_VISIBLE_DEVICES".into())),
        count => Ok(count as u16),
    }
}

/// Kernels are compiled while the program runs, which needs more than the driver. Says with what.
pub fn compiler() -> Result<String, Unavailable> {
    let driver = driver()?;
    let nvrtc = toolkit::check(driver)?;
    let headers = cubecl::cuda::install::include_path();
    Ok(format!("NVRTC {nvrtc} with {}, on a driver for CUDA {driver}", headers.display()))
}

/// If there is a driver, and a [`compiler`] that this process cannot reach: the variables with
/// which a new process would reach it.
pub fn compiler_variables() -> Option<[(&'static str, OsString); 2]> {
    toolkit::better_variables(driver().ok()?)
}

/// All that a compiled kernel or a tuner's choice depends on, for each kind of visible card.
pub(super) fn kinds_of_card() -> Vec<String> {
    let kind = |index: u16| {
        let name = result::device::get(index.into()).and_then(result::device::get_name).ok()?;
        let name = name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
        let driver = driver().ok()?;
        Some(format!("{name}-driver-{driver}-nvrtc-{}", toolkit::in_use(driver).ok()?))
    };
    Vec::from_iter(BTreeSet::from_iter((0..count().unwrap_or(0)).filter_map(kind)))
}

/// The card's primary context, which CubeCL shares. It ends when nobody holds it.
fn context(index: u16) -> Result<Arc<CudaContext>, Unavailable> {
    let visible = count()?;
    if index >= visible {
        let last = visible - 1;
        return Err(Unavailable(format!(
            "there is no GPU {index}; choose from cuda:0 to cuda:{last}"
        )));
    }
    CudaContext::new(index.into()).map_err(broken)
}

/// Describes a card as it is now, and takes none of its memory for good.
pub fn survey(index: u16) -> Result<Card, Unavailable> {
    let context = context(index)?;
    let (free, total) = context.mem_get_info().map_err(broken)?;
    let tensor_cores = context.compute_capability().map_err(broken)?.0 >= AMPERE;
    let precision = if tensor_cores { Precision::Bf16 } else { Precision::F32 };
    Ok(Card {
        name: context.name().map_err(broken)?,
        memory: Some(CardMemory { free: free as u64, total: total as u64 }),
        // Our kernels count a buffer's elements in 32 bits.
        max_buffer_bytes: u64::from(u32::MAX) * precision.bytes() as u64,
        mode: Mode { precision, tensor_cores, is_software: false },
    })
}

/// Opens `CudaDevice::new(index)`.
pub fn open(index: u16) -> Result<Card, Unavailable> {
    let context = context(index)?;
    compiler()?;
    let card = survey(index)?;
    keep_freed_memory(&context);
    if cublaslt::version().is_none() {
        let command = toolkit::install_command();
        tracing::warn!("there is no cuBLASLt, so large products are slow; run `{command}`");
    }
    super::configure();
    let client = OwnRuntime::client(&CudaDevice::new(index.into()));
    OPENED.lock().unwrap_or_else(PoisonError::into_inner).insert(index);
    super::product::check_pin(&client).map_err(Unavailable)?;
    card.mode.choose::<OwnRuntime>();
    Ok(card)
}

/// Stops each device's thread for good. NVIDIA's libraries free their state as the process ends,
/// and crash a thread that is still in one of them.
pub fn halt() {
    let opened = std::mem::take(&mut *OPENED.lock().unwrap_or_else(PoisonError::into_inner));
    for index in opened {
        let (halted, wait) = mpsc::channel();
        let halt = move |server: &mut server::Server| {
            // Graphs are replayed from other threads, which stop at this lock.
            let _no_more_replays = graph::lock(&server.player);
            halted.send(()).ok();
            loop {
                std::thread::park();
            }
        };
        let server = runtime::server(&CudaDevice::new(index.into()));
        std::thread::spawn(move || server.submit_blocking::<(), _>(halt).ok());
        wait.recv_timeout(HALT_PATIENCE).ok();
    }
}

/// Buffers come from the driver's pool, which by default gives its unused memory up at every wait.
/// Each pass would then map its memory anew. This is only a hint, so a driver may ignore it.
fn keep_freed_memory(context: &CudaContext) -> Option<()> {
    let mut threshold = u64::MAX;
    let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: the functions are there, the device is open, and the attribute's type is u64.
    unsafe {
        sys::culib().get::<*const c_void>("cuMemPoolSetAttribute").ok()?;
        let pool = result::device::get_default_mem_pool(context.cu_device()).ok()?;
        result::mem_pool::set_attribute(pool, attribute, (&raw mut threshold).cast()).ok()
    }
}
