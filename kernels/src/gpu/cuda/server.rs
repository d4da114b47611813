//! What CubeCL's clients talk to: one card, and its one stream.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use cubecl::backtrace::BackTrace;
use cubecl::bytes::Bytes;
use cubecl::cuda::CudaRuntime;
use cubecl::device::{DeviceId, DeviceService, ServerUtilitiesHandle};
use cubecl::future::DynFut;
use cubecl::prelude::*;
use cubecl::profile::ProfileDuration;
use cubecl::server::{
    Binding, ComputeServer, CopyDescriptor, Handle, KernelArguments, ProfileError, ProfilingToken,
    ServerCommunication, ServerError, ServerUtilities,
};
use cubecl::stream_id::StreamId;
use cubecl::{MemoryAllocationMode, MemoryUsage};
use cubecl_runtime::allocator::ContiguousMemoryLayoutPolicy;
use cubecl_runtime::logging::ServerLogger;
use cubecl_runtime::memory_management::ManagedMemoryHandle;
use cubecl_runtime::storage::ManagedResource;
use cudarc::driver::{CudaContext, DriverError};

use super::command::{Command, Kernel, Launcher, count_launch};
use super::compiler::{Compiler, Task};
use super::cublaslt::{Library, Plan, Product, Shape};
use super::graph::{Graph, Place, Player, Tape};
use super::pools::{Pools, RECORDING, Storage};
use super::stream::{Mark, Reader, Stream};
use crate::Loan;
use crate::device::device_failed;

/// Batches have many sizes, so the shapes on the card are forgotten when there are this many.
const MOST_SHAPES: usize = 256;

pub struct Server {
    utilities: Arc<ServerUtilities<Self>>,
    pools: Pools,
    compiler: Compiler,
    /// Opened by the first product that takes it.
    library: Option<Library>,
    launcher: Launcher,
    reader: Reader,
    /// The shapes and strides that burn's kernels read from a buffer, by their values.
    shapes: HashMap<Vec<u64>, Binding>,
    tape: Tape,
    for_capture: Stream,
    pub(super) player: Player,
    /// Nothing has gone to the stream since the last wait.
    is_idle: bool,
    /// The first thing that has gone wrong since then.
    failure: Option<String>,
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the CUDA server")
    }
}

fn server_error(reason: impl ToString) -> ServerError {
    ServerError::Generic { reason: reason.to_string(), backtrace: BackTrace::capture() }
}

impl Server {
    fn open(device: DeviceId) -> Result<Self, DriverError> {
        // CubeCL's own server knows what each card can do.
        let theirs = <CudaRuntime as Runtime>::Server::init(device);
        let properties = ComputeServer::utilities(&theirs).properties.clone();
        let logger = theirs.logger();
        let context = CudaContext::new(device.index_id.into())?;
        let stream = Stream::new()?;
        let pools = Pools::new(stream, &properties.memory, &logger);
        let layout = ContiguousMemoryLayoutPolicy::new(properties.memory.alignment as usize);
        Ok(Self {
            utilities: Arc::new(ServerUtilities::new(properties, logger, (), layout)),
            pools,
            compiler: Compiler::new(context.compute_capability()?),
            library: None,
            launcher: Launcher::new(stream),
            reader: Reader::new(context.clone(), stream)?,
            shapes: HashMap::new(),
            tape: Tape::default(),
            for_capture: Stream::new()?,
            player: Arc::new(Mutex::new(Reader::new(context, stream)?)),
            is_idle: true,
            failure: None,
        })
    }

    /// Keeps a failure for the next wait to report.
    fn note(&mut self, outcome: Result<(), String>) {
        self.failure = self.failure.take().or(outcome.err());
    }

    fn take_failure(&mut self) -> Result<(), ServerError> {
        self.failure.take().map_or(Ok(()), |reason| Err(server_error(reason)))
    }

    fn upload(&mut self, to: &Binding, bytes: &[u8]) {
        assert!(bytes.len() as u64 <= to.size_in_used() && to.stream != RECORDING);
        self.is_idle = false;
        // SAFETY: the length was just checked.
        let sent = unsafe { self.launcher.stream.upload(self.pools.address(to), bytes) };
        self.note(sent.map_err(|error| error.to_string()));
    }

    fn buffer_with(&mut self, shapes: &[u64]) -> Binding {
        if let Some(known) = self.shapes.get(shapes) {
            return known.clone();
        }
        if self.shapes.len() == MOST_SHAPES {
            self.shapes.clear();
        }
        let handle = Handle::new(StreamId { value: 0 }, size_of_val(shapes) as u64);
        self.pools.allocate(handle.memory.clone(), handle.size(), handle.stream);
        let buffer = handle.binding();
        self.upload(&buffer, bytemuck::cast_slice(shapes));
        self.shapes.insert(shapes.to_vec(), buffer.clone());
        buffer
    }

    /// Launches a command, or records it if that is what its thread does.
    fn issue(&mut self, command: Result<Command, String>, buffers: Vec<Binding>) {
        let outcome = command.and_then(|command| {
            if StreamId::current() == RECORDING {
                self.tape.commands.push(command);
                self.tape.held.extend(buffers.into_iter().filter(|it| it.stream != RECORDING));
                return Ok(());
            }
            self.is_idle = false;
            count_launch();
            // SAFETY: the buffers are alive now, and are reused or freed in the stream's order.
            unsafe { self.launcher.launch(&command) }
        });
        self.note(outcome);
    }

    pub(super) fn plan(&mut self, shape: Shape) -> Result<Plan, String> {
        let library = self.library.map_or_else(|| Library::open(self.launcher.stream), Ok)?;
        self.library.insert(library).plan(shape)
    }

    /// `buffers` are the left matrix, the right one and the result.
    pub(super) fn multiply(&mut self, plan: Arc<Plan>, buffers: [Binding; 3]) {
        let addresses = buffers.each_ref().map(|buffer| self.pools.address(buffer));
        self.issue(Ok(Command::Product(Product { plan, addresses })), buffers.into());
    }

    /// See [`crate::Kernels::lend`].
    pub(super) fn lend(&mut self, buffers: [Binding; 2]) -> Result<Loan, String> {
        self.failure.take().map_or(Ok(()), Err)?;
        let [source, target] = buffers.each_ref().map(|buffer| self.pools.address(buffer));
        let mark = Mark::new(self.launcher.stream).map_err(|error| error.to_string())?;
        Ok(Loan { source, target, ready: mark.0 as usize, held: Box::new((mark, buffers)) })
    }

    /// Of all that has been recorded. `buffers` are its inputs and its outputs.
    pub(super) fn make_graph(&mut self, buffers: [Binding; 2]) -> Result<Graph, String> {
        let tape = std::mem::take(&mut self.tape);
        self.failure.take().map_or(Ok(()), Err)?;
        let places = buffers.map(|buffer| Place {
            address: self.pools.address(&buffer),
            len: buffer.size_in_used() as usize,
        });
        Graph::capture(tape, self.for_capture, self.player.clone(), places)
    }

    fn download(&mut self, copy: CopyDescriptor) -> Result<Bytes, ServerError> {
        let len = copy.shape.iter().product::<usize>() * copy.elem_size;
        assert!(len as u64 <= copy.handle.size_in_used());
        // SAFETY: the length was just checked.
        let words = unsafe { self.reader.read(self.pools.address(&copy.handle), len) };
        let words = words.map_err(server_error)?;
        self.is_idle |= len > 0;
        // Whole words become a vector of floats with no further copy.
        Ok(match len.is_multiple_of(size_of::<u32>()) {
            true => Bytes::from_elems(words),
            false => Bytes::from_bytes_vec(bytemuck::cast_slice(&words)[..len].to_vec()),
        })
    }

    fn wait(&mut self) -> Result<(), ServerError> {
        self.take_failure()?;
        if !self.is_idle {
            self.reader.wait().map_err(server_error)?;
            self.is_idle = true;
        }
        Ok(())
    }
}

impl DeviceService for Server {
    fn init(device: DeviceId) -> Self {
        Self::open(device).unwrap_or_else(|error| device_failed(&error))
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        self.utilities.clone()
    }
}

impl ServerCommunication for Server {
    const SERVER_COMM_ENABLED: bool = false;
}

impl ComputeServer for Server {
    type Kernel = Task;
    type Info = ();
    type MemoryLayoutPolicy = ContiguousMemoryLayoutPolicy;
    type Storage = Storage;

    fn logger(&self) -> Arc<ServerLogger> {
        self.utilities.logger.clone()
    }

    fn utilities(&self) -> Arc<ServerUtilities<Self>> {
        self.utilities.clone()
    }

    fn initialize_memory(&mut self, memory: ManagedMemoryHandle, size: u64, owner: StreamId) {
        self.pools.allocate(memory, size, owner);
    }

    fn read(
        &mut self,
        copies: Vec<CopyDescriptor>,
        _: StreamId,
    ) -> DynFut<Result<Vec<Bytes>, ServerError>> {
        let failure = self.take_failure();
        let download = |()| copies.into_iter().map(|copy| self.download(copy)).collect();
        Box::pin(std::future::ready(failure.and_then(download)))
    }

    fn write(&mut self, copies: Vec<(CopyDescriptor, Bytes)>, _: StreamId) {
        for (copy, bytes) in copies {
            self.upload(&copy.handle, &bytes);
        }
    }

    fn sync(&mut self, _: StreamId) -> DynFut<Result<(), ServerError>> {
        Box::pin(std::future::ready(self.wait()))
    }

    fn get_resource(
        &mut self,
        buffer: Binding,
        _: StreamId,
    ) -> Result<ManagedResource<u64>, ServerError> {
        let address = self.pools.address(&buffer);
        Ok(ManagedResource::new(buffer.memory, address))
    }

    unsafe fn launch(
        &mut self,
        task: Task,
        count: CubeCount,
        arguments: KernelArguments,
        mode: ExecutionMode,
        _: StreamId,
    ) {
        let KernelArguments { mut buffers, info, tensor_maps } = arguments;
        let (CubeCount::Static(x, y, z), []) = (count, &tensor_maps[..]) else {
            return self
                .note(Err(format!("{} is a kind of kernel that we never use", task.name())));
        };
        let cubes = [x, y, z];
        if cubes.contains(&0) {
            return;
        }
        if info.dynamic_metadata_offset < info.data.len() {
            buffers.push(self.buffer_with(&info.data[info.dynamic_metadata_offset..]));
        }
        let addresses = buffers.iter().map(|buffer| self.pools.address(buffer)).collect();
        let kernel = |function| Kernel { function, cubes, addresses, constants: info.data };
        let command = self.compiler.function(&task, mode).map(kernel).map(Command::Kernel);
        self.issue(command, buffers);
    }

    fn flush(&mut self, _: StreamId) -> Result<(), ServerError> {
        self.take_failure()
    }

    fn memory_usage(&mut self, _: StreamId) -> Result<MemoryUsage, ServerError> {
        Ok(self.pools.usage())
    }

    fn memory_cleanup(&mut self, _: StreamId) {
        self.pools.release_idle();
    }

    fn start_profile(&mut self, _: StreamId) -> Result<ProfilingToken, ServerError> {
        Err(server_error("this runtime has no profiler; use NVIDIA's"))
    }

    fn end_profile(
        &mut self,
        _: StreamId,
        _: ProfilingToken,
    ) -> Result<ProfileDuration, ProfileError> {
        Err(ProfileError::NotRegistered { backtrace: BackTrace::capture() })
    }

    fn allocation_mode(&mut self, _: MemoryAllocationMode, _: StreamId) {}
}
