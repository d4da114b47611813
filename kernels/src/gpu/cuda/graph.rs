//! Recorded launches as a CUDA graph.
//!
//! A replay goes to the driver from its caller's thread: the device's own sleeps between steps, and
//! waking it would add a tenth to each.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cubecl::cuda::CudaDevice;
use cubecl::server::Binding;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
use cudarc::driver::{DriverError, result, sys};

use super::command::{Command, Launcher, count_launch};
use super::pools::RECORDING;
use super::runtime::server;
use super::stream::{Reader, Stream};
use crate::device::device_failed;
use crate::gpu::runtime::{Recording, Work};

/// The launches that have been recorded and not yet made a graph.
#[derive(Default)]
pub(super) struct Tape {
    pub(super) commands: Vec<Command>,
    /// The buffers that they use from outside the graphs' own pool.
    pub(super) held: Vec<Binding>,
}

/// What all the graphs of a device share. It is locked for a whole replay, as they share memory.
pub(super) type Player = Arc<Mutex<Reader>>;

pub(super) fn lock(player: &Player) -> MutexGuard<'_, Reader> {
    player.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Where a buffer is, and its bytes.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) address: u64,
    pub(super) len: usize,
}

pub(super) struct Graph {
    raw: sys::CUgraphExec,
    player: Player,
    inputs: Place,
    outputs: Place,
    _held: Vec<Binding>,
}

// SAFETY: the driver lets any thread use a graph, one at a time.
unsafe impl Send for Graph {}

impl Graph {
    /// Has the driver watch while the tape's commands go to `idle`, a stream that runs nothing.
    pub(super) fn capture(
        tape: Tape,
        idle: Stream,
        player: Player,
        [inputs, outputs]: [Place; 2],
    ) -> Result<Self, String> {
        let explain = |error: DriverError| format!("cannot capture a graph: {error}");
        let mut launcher = Launcher::new(idle);
        // SAFETY: the graph holds each buffer that the graphs' pool does not.
        let raw = unsafe {
            result::stream::begin_capture(idle.0, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
                .map_err(explain)?;
            let launched = tape.commands.iter().try_for_each(|command| launcher.launch(command));
            let captured = result::stream::end_capture(idle.0);
            launched?;
            let captured = captured.map_err(explain)?;
            let raw = result::graph::instantiate(captured, sys::CUgraphInstantiate_flags(0));
            result::graph::destroy(captured).and(raw).map_err(explain)?
        };
        Ok(Self { raw, player, inputs, outputs, _held: tape.held })
    }

    fn run(&self, inputs: &[u8], outputs: usize) -> Result<Vec<u32>, DriverError> {
        assert!(inputs.len() <= self.inputs.len && outputs <= self.outputs.len);
        let mut reader = lock(&self.player);
        reader.context.bind_to_thread()?;
        count_launch();
        // SAFETY: the lengths were just checked, and all the graph's buffers are alive.
        unsafe {
            reader.stream.upload(self.inputs.address, inputs)?;
            result::graph::launch(self.raw, reader.stream.0)?;
            reader.read(self.outputs.address, outputs)
        }
    }
}

impl Recording for Graph {
    fn replay(&self, inputs: &[u32], outputs: usize) -> Vec<u32> {
        let words = self.run(bytemuck::cast_slice(inputs), outputs * size_of::<u32>());
        words.unwrap_or_else(|error| device_failed(&error))
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let _turn = lock(&self.player);
        // SAFETY: it is this graph's alone, and every replay has been waited for.
        unsafe { result::graph::exec_destroy(self.raw) }.ok();
    }
}

/// See [`crate::gpu::runtime::Record`].
pub(super) fn record(device: &CudaDevice, work: &mut Work) -> Box<dyn Recording> {
    let server = server(device);
    // There is one tape, so nothing else may reach the server meanwhile.
    let graph = server.exclusive(|| {
        let buffers = RECORDING.executes(work).map(|handle| handle.binding());
        server.submit_blocking(|server| server.make_graph(buffers))
    });
    let graph = graph.flatten().unwrap_or_else(|error| Err(format!("{error:?}")));
    Box::new(graph.unwrap_or_else(|error| device_failed(&error)))
}
