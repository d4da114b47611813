//! One launch, with all its arguments worked out, so that it can go to a stream now or later.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
use cudarc::driver::{DriverError, sys};

use super::compiler::Function;
use super::cublaslt::Product;
use super::stream::Stream;

static LAUNCHES: AtomicU64 = AtomicU64::new(0);

/// The kernels, products and graphs that this process has launched so far, on all its cards.
pub fn launches() -> u64 {
    LAUNCHES.load(Ordering::Relaxed)
}

pub(super) fn count_launch() {
    LAUNCHES.fetch_add(1, Ordering::Relaxed);
}

pub(super) struct Kernel {
    pub(super) function: Function,
    pub(super) cubes: [u32; 3],
    pub(super) addresses: Vec<u64>,
    /// The scalars and the buffers' lengths, as the one struct that is the kernel's last argument.
    pub(super) constants: Vec<u64>,
}

pub(super) enum Command {
    Kernel(Kernel),
    Product(Product),
}

/// Puts commands in a stream.
pub(super) struct Launcher {
    pub(super) stream: Stream,
    last_awaited_inputs: bool,
}

impl Launcher {
    pub(super) fn new(stream: Stream) -> Self {
        Self { stream, last_awaited_inputs: false }
    }

    /// # Safety
    /// The command's buffers must stay allocated for as long as it may run.
    pub(super) unsafe fn launch(&mut self, command: &Command) -> Result<(), String> {
        let awaits_inputs = matches!(command, Command::Kernel(it) if it.function.awaits_inputs);
        // What a kernel reads early must be whole, so it never overtakes one of the other kind.
        let starts_early = awaits_inputs && self.last_awaited_inputs;
        self.last_awaited_inputs = awaits_inputs;
        // SAFETY: the caller's promise.
        unsafe {
            match command {
                Command::Kernel(kernel) => {
                    kernel.launch(self.stream, starts_early).map_err(|error| error.to_string())
                }
                Command::Product(product) => product.launch(self.stream),
            }
        }
    }
}

impl Kernel {
    unsafe fn launch(&self, stream: Stream, starts_early: bool) -> Result<(), DriverError> {
        let mut attribute = sys::CUlaunchAttribute {
            id: CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: Default::default(),
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let Function { raw, cube, shared_bytes, .. } = self.function;
        let config = sys::CUlaunchConfig {
            gridDimX: self.cubes[0],
            gridDimY: self.cubes[1],
            gridDimZ: self.cubes[2],
            blockDimX: cube.x,
            blockDimY: cube.y,
            blockDimZ: cube.z,
            sharedMemBytes: shared_bytes,
            hStream: stream.0,
            attrs: &raw mut attribute,
            numAttrs: starts_early.into(),
        };
        let arguments =
            self.addresses.iter().map(std::ptr::from_ref).chain([self.constants.as_ptr()]);
        let mut arguments = Vec::from_iter(arguments.map(|argument| argument as *mut c_void));
        let no_extra = std::ptr::null_mut();
        // SAFETY: CubeCL made the arguments for this function, and the driver only reads them.
        unsafe { sys::cuLaunchKernelEx(&raw const config, raw, arguments.as_mut_ptr(), no_extra) }
            .result()
    }
}
