//! CubeCL's CUDA runtime, with a count of its launches. All else is passed straight on.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cubecl::bytes::Bytes;
use cubecl::cuda::{CudaCompiler, CudaDevice, CudaRuntime};
use cubecl::device::{DeviceId, DeviceService, ServerUtilitiesHandle};
use cubecl::future::DynFut;
use cubecl::ir::TargetProperties;
use cubecl::prelude::*;
use cubecl::profile::ProfileDuration;
use cubecl::server::{
    Binding, ComputeServer, CopyDescriptor, KernelArguments, ProfileError, ProfilingToken,
    ServerCommunication, ServerError, ServerUtilities,
};
use cubecl::stream_id::StreamId;
use cubecl::zspace::{Shape, Strides};
use cubecl::{CubeTask, MemoryAllocationMode, MemoryUsage};
use cubecl_runtime::allocator::PitchedMemoryLayoutPolicy;
use cubecl_runtime::logging::ServerLogger;
use cubecl_runtime::memory_management::ManagedMemoryHandle;
use cubecl_runtime::storage::{ComputeStorage, ManagedResource};

type CudaServer = <CudaRuntime as Runtime>::Server;

static LAUNCHES: AtomicU64 = AtomicU64::new(0);

/// The kernels that this process has launched so far, on all its cards.
pub fn launches() -> u64 {
    LAUNCHES.load(Ordering::Relaxed)
}

#[derive(Clone, Debug)]
pub struct Counted;

#[derive(Debug)]
pub struct Server {
    inner: CudaServer,
    utilities: Arc<ServerUtilities<Self>>,
}

impl Runtime for Counted {
    type Compiler = CudaCompiler;
    type Server = Server;
    type Device = CudaDevice;

    fn client(device: &CudaDevice) -> ComputeClient<Self> {
        ComputeClient::load(device)
    }

    fn name(_: &ComputeClient<Self>) -> &'static str {
        "cuda"
    }

    fn require_array_lengths() -> bool {
        CudaRuntime::require_array_lengths()
    }

    fn max_cube_count() -> (u32, u32, u32) {
        CudaRuntime::max_cube_count()
    }

    fn can_read_tensor(shape: &Shape, strides: &Strides) -> bool {
        CudaRuntime::can_read_tensor(shape, strides)
    }

    fn target_properties() -> TargetProperties {
        CudaRuntime::target_properties()
    }

    fn enumerate_devices(type_id: u16, info: &()) -> Vec<DeviceId> {
        CudaRuntime::enumerate_devices(type_id, info)
    }
}

impl DeviceService for Server {
    fn init(device: DeviceId) -> Self {
        let inner = CudaServer::init(device);
        let properties = ComputeServer::utilities(&inner).properties.clone();
        let layout = PitchedMemoryLayoutPolicy::new(properties.memory.alignment as usize);
        let utilities = Arc::new(ServerUtilities::new(properties, inner.logger(), (), layout));
        Self { inner, utilities }
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        self.utilities.clone()
    }
}

impl ServerCommunication for Server {
    const SERVER_COMM_ENABLED: bool = false;
}

macro_rules! pass_on {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        $(fn $name(&mut self, $($argument: $type),*) $(-> $result)? {
            self.inner.$name($($argument),*)
        })*
    };
}

type Resource =
    ManagedResource<<<CudaServer as ComputeServer>::Storage as ComputeStorage>::Resource>;

impl ComputeServer for Server {
    type Kernel = Box<dyn CubeTask<CudaCompiler>>;
    type Info = ();
    type MemoryLayoutPolicy = PitchedMemoryLayoutPolicy;
    type Storage = <CudaServer as ComputeServer>::Storage;

    #[expect(unsafe_code, reason = "the trait's method is unsafe")]
    unsafe fn launch(
        &mut self,
        kernel: Self::Kernel,
        count: CubeCount,
        arguments: KernelArguments,
        mode: ExecutionMode,
        stream: StreamId,
    ) {
        LAUNCHES.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller has promised what the same method of the inner server asks.
        unsafe { self.inner.launch(kernel, count, arguments, mode, stream) }
    }

    fn logger(&self) -> Arc<ServerLogger> {
        self.inner.logger()
    }

    fn utilities(&self) -> Arc<ServerUtilities<Self>> {
        self.utilities.clone()
    }

    pass_on! {
        fn initialize_memory(memory: ManagedMemoryHandle, size: u64, stream: StreamId);
        fn staging(sizes: &[usize], stream: StreamId) -> Result<Vec<Bytes>, ServerError>;
        fn read(copies: Vec<CopyDescriptor>, stream: StreamId) -> DynFut<Result<Vec<Bytes>, ServerError>>;
        fn write(copies: Vec<(CopyDescriptor, Bytes)>, stream: StreamId);
        fn sync(stream: StreamId) -> DynFut<Result<(), ServerError>>;
        fn get_resource(binding: Binding, stream: StreamId) -> Result<Resource, ServerError>;
        fn flush(stream: StreamId) -> Result<(), ServerError>;
        fn memory_usage(stream: StreamId) -> Result<MemoryUsage, ServerError>;
        fn memory_cleanup(stream: StreamId);
        fn start_profile(stream: StreamId) -> Result<ProfilingToken, ServerError>;
        fn end_profile(stream: StreamId, token: ProfilingToken) -> Result<ProfileDuration, ProfileError>;
        fn allocation_mode(mode: MemoryAllocationMode, stream: StreamId);
    }
}
