//! From a CubeCL kernel to a function that the driver can launch, by way of NVRTC and the cache.

use std::collections::HashMap;
use std::ffi::CString;

use cubecl::CubeTask;
use cubecl::cuda::{CudaCompiler, install};
use cubecl::prelude::*;
use cudarc::driver::sys::CUfunction_attribute::*;
use cudarc::driver::{result, sys};
use cudarc::nvrtc::{CompileError, CompileOptions, compile_ptx_with_opts};

use crate::gpu::cache;
use crate::gpu::directive::{AWAIT_INPUTS, MARK};

/// The compute capability from which a kernel can start before the last one has ended.
const HOPPER: i32 = 9;
const AWAIT_INSTRUCTION: &str = "griddepcontrol.wait";
/// CubeCL's code for asynchronous copies names a barrier even where a kernel has none. The real
/// header would double the time to compile.
const BARRIER_NAMES: &str = "namespace cuda {
enum thread_scope { thread_scope_block };
template <thread_scope> class barrier;
namespace device { __device__ unsigned long long* barrier_native_handle(barrier<thread_scope_block>&); }
}
";

pub(super) type Task = Box<dyn CubeTask<CudaCompiler>>;

/// A loaded kernel. It lasts as long as the process.
#[derive(Clone, Copy)]
pub(super) struct Function {
    pub(super) raw: sys::CUfunction,
    pub(super) cube: CubeDim,
    pub(super) shared_bytes: u32,
    /// See [`crate::gpu::directive::await_inputs`].
    pub(super) awaits_inputs: bool,
}

// SAFETY: the driver lets any thread use a function.
unsafe impl Send for Function {}

/// What the cache keeps of a kernel: the first two on a line each, and then the third.
struct Compiled {
    name: String,
    shared_bytes: u32,
    ptx: String,
}

impl Compiled {
    fn parse(text: &str) -> Option<Self> {
        let (name, rest) = text.split_once('\n')?;
        let (shared_bytes, ptx) = rest.split_once('\n')?;
        Some(Self { name: name.into(), shared_bytes: shared_bytes.parse().ok()?, ptx: ptx.into() })
    }
}

pub(super) struct Compiler {
    capability: (i32, i32),
    loaded: HashMap<KernelId, Function>,
}

impl Compiler {
    pub(super) fn new(capability: (i32, i32)) -> Self {
        Self { capability, loaded: HashMap::new() }
    }

    pub(super) fn function(
        &mut self,
        task: &Task,
        mode: ExecutionMode,
    ) -> Result<Function, String> {
        let mut id = task.id();
        id.mode(mode);
        if let Some(&function) = self.loaded.get(&id) {
            return Ok(function);
        }
        let file = format!("{:032x}.ptx", id.stable_hash());
        let compiled = match cache::recall(&file).as_deref().and_then(Compiled::parse) {
            Some(compiled) => compiled,
            None => {
                let compiled = self.compile(task, mode)?;
                let Compiled { name, shared_bytes, ptx } = &compiled;
                cache::keep(&file, &format!("{name}\n{shared_bytes}\n{ptx}"));
                compiled
            }
        };
        let function = load(compiled, id.cube_dim)?;
        self.loaded.insert(id, function);
        Ok(function)
    }

    fn compile(&self, task: &Task, mode: ExecutionMode) -> Result<Compiled, String> {
        let mut options = <CudaCompiler as cubecl::Compiler>::CompilationOptions::default();
        options.supports_features.grid_constants = true;
        options.supports_features.fast_math = true;
        let kernel = task.compile(&mut Default::default(), &options, mode, task.address_type());
        let kernel = kernel.map_err(|error| error.to_string())?;
        let (major, minor) = self.capability;
        let folders = [install::include_path(), install::cccl_include_path()];
        let options = CompileOptions {
            // Subnormal numbers would make each exponential several instructions longer.
            ftz: Some(true),
            options: vec![format!("--gpu-architecture=sm_{major}{minor}")],
            include_paths: folders.map(|folder| folder.display().to_string()).into(),
            ..Default::default()
        };
        let ptx = compile_ptx_with_opts(self.with_directives(&kernel.source), options);
        let ptx = ptx.map_err(|error| match error {
            CompileError::CompileError { log, .. } => log.to_string_lossy().into_owned(),
            other => other.to_string(),
        })?;
        let shared_bytes = kernel.repr.map_or(0, |repr| repr.shared_memory_size() as u32);
        Ok(Compiled { name: kernel.entrypoint_name, shared_bytes, ptx: ptx.to_src() })
    }

    /// Turns the comments of [`crate::gpu::directive`] into statements.
    fn with_directives(&self, source: &str) -> String {
        let mut source = source.replace(&format!("// {MARK}"), "");
        if !source.contains("<cuda/barrier>") {
            source.insert_str(0, BARRIER_NAMES);
        }
        if self.capability.0 < HOPPER || !source.contains(AWAIT_INPUTS) {
            return source.replace(AWAIT_INPUTS, "");
        }
        let instructions = format!("griddepcontrol.launch_dependents; {AWAIT_INSTRUCTION};");
        let statement = format!("asm volatile(\"{instructions}\" ::: \"memory\")");
        // The compiler would take a restricted input for a constant, and might read it too early.
        source.replace(AWAIT_INPUTS, &statement).replace("__restrict__", "")
    }
}

fn load(compiled: Compiled, cube: CubeDim) -> Result<Function, String> {
    let Compiled { name, shared_bytes, ptx } = compiled;
    let awaits_inputs = ptx.contains(AWAIT_INSTRUCTION);
    let text = |text: String| CString::new(text).map_err(|error| error.to_string());
    let ptx = text(ptx)?;
    let entry = text(name.clone())?;
    let shared = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    // SAFETY: the text ends in a zero, and the module is never unloaded.
    let raw = unsafe {
        result::module::load_data(ptx.as_ptr().cast())
            .and_then(|module| result::module::get_function(module, entry))
            .and_then(|raw| {
                result::function::set_function_attribute(raw, shared, shared_bytes as i32)?;
                if awaits_inputs {
                    // Kernels can share a multiprocessor only if they divide its memory alike.
                    let share = CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
                    result::function::set_function_attribute(raw, share, 100)?;
                }
                Ok(raw)
            })
    };
    let raw = raw.map_err(|error| format!("cannot load the kernel {name}: {error}"))?;
    Ok(Function { raw, cube, shared_bytes, awaits_inputs })
}
