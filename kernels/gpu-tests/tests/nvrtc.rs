//! Compiles our kernels for CUDA with no device. A stand-in for CubeCL's CUDA server takes the very
//! launches that a GPU would get, and turns each into source; NVRTC then compiles that.
#![expect(unsafe_code, reason = "a method of CubeCL's server trait is unsafe")]

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use burn::tensor::{DType, Tensor};
use cubecl::bytes::Bytes;
use cubecl::cuda::{CudaCompiler, CudaDevice, CudaRuntime, install};
use cubecl::device::{DeviceId, DeviceService, ServerUtilitiesHandle};
use cubecl::future::DynFut;
use cubecl::ir::{
    DeviceProperties, HardwareProperties, MemoryDeviceProperties, TargetProperties, features::Plane,
};
use cubecl::prelude::*;
use cubecl::profile::{ProfileDuration, TimingMethod};
use cubecl::server::*;
use cubecl::stream_id::StreamId;
use cubecl::zspace::{Shape, Strides};
use cubecl::{CubeTask, MemoryAllocationMode, MemoryUsage};
use cubecl_cpp::DialectWmmaCompiler;
use cubecl_cpp::cuda::arch::CudaArchitecture;
use cubecl_cpp::cuda::mma::CudaWmmaCompiler;
use cubecl_cpp::shared::{self, CompilationOptions};
use cubecl_runtime::allocator::PitchedMemoryLayoutPolicy;
use cubecl_runtime::logging::ServerLogger;
use cubecl_runtime::memory_management::ManagedMemoryHandle;
use cubecl_runtime::storage::{BytesResource, BytesStorage, ManagedResource};
use cudarc::nvrtc::{CompileOptions, compile_ptx_with_opts};
use rollcage_kernels::gpu::{self, Gpu, Mode, Precision};
use rollcage_kernels::{
    Cut, Derivatives, Draw, Extent, Heads, Kernels, Layout, Lora, Rotation, Run, Target,
};

/// Each kernel's name and source, by its id.
static SOURCES: Mutex<BTreeMap<String, (String, String)>> = Mutex::new(BTreeMap::new());

#[derive(Debug)]
struct Transcriber(Arc<ServerUtilities<Self>>);

#[derive(Clone, Debug)]
struct Dry;

/// An A100's, as far as the kernels ask.
fn properties() -> DeviceProperties {
    let hardware = HardwareProperties {
        load_width: 128,
        plane_size_min: 32,
        plane_size_max: 32,
        max_bindings: 1024,
        max_shared_memory_size: 163 << 10,
        max_cube_count: CudaRuntime::max_cube_count(),
        max_units_per_cube: 1024,
        max_cube_dim: (1024, 1024, 64),
        num_streaming_multiprocessors: Some(108),
        num_tensor_cores: Some(4),
        min_tensor_cores_dim: Some(8),
        num_cpu_cores: None,
        max_vector_size: VectorSize::MAX,
    };
    let memory = MemoryDeviceProperties { max_page_size: 20 << 30, alignment: 512 };
    let mut card =
        DeviceProperties::new(Default::default(), memory, hardware, TimingMethod::System);
    let arch = CudaArchitecture { version: 80 };
    cubecl_cpp::register_supported_types(&mut card);
    shared::register_wmma_features(CudaWmmaCompiler::supported_wmma_combinations(&arch), &mut card);
    shared::register_mma_features(CudaWmmaCompiler::supported_mma_combinations(&arch), &mut card);
    card.features.matmul.ldmatrix.insert(DType::BF16.into());
    card.features.plane.extend([Plane::Ops, Plane::Sync, Plane::NonUniformControlFlow]);
    (card.features.alignment, card.features.memory_reinterpret) = (true, true);
    card
}

impl DeviceService for Transcriber {
    fn init(_: DeviceId) -> Self {
        Self(Arc::new(ServerUtilities::new(
            properties(),
            Arc::default(),
            (),
            PitchedMemoryLayoutPolicy::new(512),
        )))
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        self.0.clone()
    }
}

impl ServerCommunication for Transcriber {
    const SERVER_COMM_ENABLED: bool = false;
}

impl ComputeServer for Transcriber {
    type Kernel = Box<dyn CubeTask<CudaCompiler>>;
    type Info = ();
    type MemoryLayoutPolicy = PitchedMemoryLayoutPolicy;
    type Storage = BytesStorage;

    unsafe fn launch(
        &mut self,
        kernel: Self::Kernel,
        _: CubeCount,
        _: KernelArguments,
        mode: ExecutionMode,
        _: StreamId,
    ) {
        let mut options = CompilationOptions::default();
        (options.supports_features.fast_math, options.supports_features.grid_constants) =
            (true, true);
        let id = kernel.id().to_string();
        if !SOURCES.lock().unwrap().contains_key(&id) {
            // A panic here is swallowed, so a kernel that fails to translate leaves no source.
            SOURCES
                .lock()
                .unwrap()
                .insert(id.clone(), (kernel.name().into(), "#error untranslated".into()));
            let compiled =
                kernel.compile(&mut Default::default(), &options, mode, kernel.address_type());
            SOURCES.lock().unwrap().insert(id, (kernel.name().into(), compiled.unwrap().source));
        }
    }

    fn read(
        &mut self,
        wanted: Vec<CopyDescriptor>,
        _: StreamId,
    ) -> DynFut<Result<Vec<Bytes>, ServerError>> {
        let zeros = |copy: &CopyDescriptor| {
            Bytes::from_elems(vec![0u32; copy.shape.iter().product::<usize>() * copy.elem_size / 4])
        };
        Box::pin(std::future::ready(Ok(wanted.iter().map(zeros).collect())))
    }

    fn sync(&mut self, _: StreamId) -> DynFut<Result<(), ServerError>> {
        Box::pin(std::future::ready(Ok(())))
    }

    fn logger(&self) -> Arc<ServerLogger> {
        self.0.logger.clone()
    }

    fn utilities(&self) -> Arc<ServerUtilities<Self>> {
        self.0.clone()
    }

    fn flush(&mut self, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn initialize_memory(&mut self, _: ManagedMemoryHandle, _: u64, _: StreamId) {}
    fn write(&mut self, _: Vec<(CopyDescriptor, Bytes)>, _: StreamId) {}
    fn memory_cleanup(&mut self, _: StreamId) {}
    fn allocation_mode(&mut self, _: MemoryAllocationMode, _: StreamId) {}

    fn get_resource(
        &mut self,
        _: Binding,
        _: StreamId,
    ) -> Result<ManagedResource<BytesResource>, ServerError> {
        unreachable!("no kernel asks for a pointer")
    }

    fn memory_usage(&mut self, _: StreamId) -> Result<MemoryUsage, ServerError> {
        unreachable!("no kernel asks for the memory in use")
    }

    fn start_profile(&mut self, _: StreamId) -> Result<ProfilingToken, ServerError> {
        unreachable!("no product here is large enough to be tuned")
    }

    fn end_profile(
        &mut self,
        _: StreamId,
        _: ProfilingToken,
    ) -> Result<ProfileDuration, ProfileError> {
        unreachable!("no profile starts")
    }
}

impl Runtime for Dry {
    type Compiler = CudaCompiler;
    type Server = Transcriber;
    type Device = CudaDevice;

    fn client(device: &CudaDevice) -> ComputeClient<Self> {
        ComputeClient::load(device)
    }

    fn name(_: &ComputeClient<Self>) -> &'static str {
        "dry"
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

    fn enumerate_devices(_: u16, _: &()) -> Vec<DeviceId> {
        Vec::new()
    }
}

type K = Gpu<Dry>;

fn matrix(shape: [usize; 2]) -> Tensor<K, 2> {
    K::narrowed(Tensor::empty(shape, &Default::default()))
}

fn launch_attention(heads: Heads) {
    let layout = Layout::new(&[Run { rows: 20, context: vec![Extent { slot: 0, len: 20 }] }]);
    let qkv = [heads.query, heads.key_value, heads.key_value].map(|n| matrix([20, n * heads.dim]));
    let (out, attended) = <K as Kernels>::attention(qkv.clone(), heads, &layout);
    K::attention_backward(out, qkv.clone(), &attended, heads, &layout);
    K::paged_attention(qkv, &mut K::kv_cache(heads, 1, &Default::default()), &layout);
}

fn launch_the_rest() {
    let (device, x) = (Default::default(), || matrix([64, 64]));
    let weight = K::freeze(&[0.0; 64 * 64], [64, 64], Some(vec![0.0; 64]), &device);
    let lora = Lora { a: matrix([64, 16]), b: matrix([16, 64]), scale: 2.0 };
    let (out, reduced) = <K as Kernels>::linear(K::embed(&weight, &[0; 64]), &weight, Some(&lora));
    K::linear_backward(out, &weight, Some((&lora, x(), reduced.unwrap())));
    let scales = Tensor::empty([64], &device);
    K::rms_norm_backward(K::rms_norm(x(), scales.clone(), 0.1), x(), scales, 0.1);
    let angles = Tensor::empty([64, 32], &device);
    K::rope(x(), &Rotation { cos: angles.clone(), sin: angles });
    K::swiglu_backward(K::swiglu(x(), x()), x(), x());
    let targets = vec![Target { token: 0, temperature: 1.0, allowed: None }; 64];
    K::score(x(), &weight, &targets, Derivatives::LogprobAndEntropy);
    let cut = Some(Cut { top_k: Some(4), top_p: None, max_kept: 4 });
    K::sample(x(), &weight, &vec![Draw { temperature: 1.0, cut, ..Default::default() }; 64]);
}

#[test]
fn every_kernel_compiles_in_bf16_for_ampere_and_hopper() {
    gpu::cuda::check_compiler().expect("run the tests with scripts/test");
    gpu::configure();
    let client = Dry::client(&Default::default());
    let best = Mode::best(&client, false);
    assert!(best.tensor_cores && best.precision == Precision::Bf16);
    best.choose::<Dry>();
    launch_the_rest();
    launch_attention(Heads { query: 9, key_value: 3, dim: 64 });
    launch_attention(Heads { query: 16, key_value: 8, dim: 128 });
    Mode { tensor_cores: false, ..best }.choose::<Dry>();
    launch_attention(Heads { query: 9, key_value: 3, dim: 64 });
    cubecl::future::block_on(client.sync()).unwrap();

    let sources = SOURCES.lock().unwrap();
    let ours = [
        "rms_norm",
        "rope",
        "swiglu",
        "swiglu_backward",
        "gather",
        "add",
        "normalise",
        "slope",
        "draw",
        "likeliest",
        "attention",
        "query_gradient",
        "key_gradient",
        "append",
        "paged",
        "merge",
    ];
    for kernel in ours {
        assert!(
            sources.values().any(|(name, _)| name.contains(&format!("::{kernel}_kernel"))),
            "{kernel}"
        );
    }
    let include_paths = [install::include_path(), install::cccl_include_path()]
        .map(|path| path.display().to_string());
    let mut on_tensor_cores = 0;
    for (index, (name, source)) in sources.values().enumerate() {
        if let Some(folder) = std::env::var_os("TEST_CUDA_SOURCES") {
            std::fs::write(std::path::Path::new(&folder).join(format!("{index}.cu")), source)
                .unwrap();
        }
        for arch in ["sm_80", "sm_90a"] {
            let options = CompileOptions {
                arch: Some(arch),
                include_paths: include_paths.to_vec(),
                ..Default::default()
            };
            let ptx = compile_ptx_with_opts(source, options)
                .unwrap_or_else(|error| panic!("{name}, {arch}: {error}"));
            on_tensor_cores += usize::from(
                ptx.to_src().contains("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"),
            );
        }
    }
    assert_eq!(
        on_tensor_cores,
        4 * 2 * 2,
        "four attention kernels, for two head sizes and two cards"
    );
}
