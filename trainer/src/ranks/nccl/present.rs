//! A communicator of NCCL's, in a build with CUDA.
#![expect(unsafe_code, reason = "NCCL is called through raw handles")]

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use burn::tensor::TensorData;
use cudarc::driver::sys::CUevent;
use cudarc::driver::sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
use cudarc::driver::{CudaContext, CudaStream, DriverError, result};
use cudarc::nccl::sys::ncclDataType_t::ncclFloat32;
use cudarc::nccl::sys::ncclRedOp_t::ncclSum;
use cudarc::nccl::sys::{ncclComm_t, ncclUniqueId};
use rollcage_kernels::Loan;

use super::advice::advice;
use super::functions::{Code, Functions, installed};
use crate::ranks::Membership;
use crate::ranks::alarm::Alarm;
use crate::ranks::library::{Buffers, Communicator, Opened, Operation};

const POLL: Duration = Duration::from_micros(50);
const LEAD: i32 = 0;

struct Nccl {
    functions: &'static Functions,
    comm: ncclComm_t,
    stream: Arc<CudaStream>,
    ranks: usize,
    /// Of the collectives that have not ended. Their memory is freed only after the abort.
    loans: Vec<Loan>,
    alarm: Alarm,
}

impl Functions {
    /// A code gives only the class of a failure. NCCL keeps its last warning, which gives the cause.
    fn outcome(&self, code: Code) -> Result<(), String> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: NCCL ignores the communicator, and returns a static buffer that ends in a zero.
        let warning = unsafe { CStr::from_ptr((self.last_warning)(null_mut())) };
        Err(match warning.to_string_lossy().trim() {
            "" => format!("NCCL failed with code {code}; {}", advice("")),
            warning => format!("NCCL failed with code {code} ({warning}); {}", advice(warning)),
        })
    }
}

fn of_cuda(error: DriverError) -> String {
    format!("CUDA failed in a collective: {:?}", error.0)
}

/// cudarc panics at the first call into a driver that is not there.
pub(crate) fn check() -> Result<(), String> {
    // SAFETY: this runs the initialisers of NVIDIA's library, as any call into it would.
    if !unsafe { cudarc::driver::sys::is_culib_present() } {
        return Err("NCCL needs NVIDIA's driver, and libcuda.so is not found".into());
    }
    installed().map(drop)
}

pub(crate) fn unique_id() -> Result<Vec<u8>, String> {
    let functions = installed()?;
    let mut id = ncclUniqueId { internal: [0; _] };
    // SAFETY: the pointer is to a live id.
    functions.outcome(unsafe { (functions.unique_id)(&raw mut id) })?;
    Ok(bytemuck::cast_slice(&id.internal).into())
}

/// Returns once every rank has called it.
pub(in crate::ranks) fn open(
    membership: &Membership,
    gpu: u16,
    id: &[u8],
    alarm: Alarm,
) -> Opened<()> {
    let functions = installed()?;
    let internal = bytemuck::cast_slice(id).try_into().map_err(|_| "the lead sent no NCCL id")?;
    // This makes the GPU the thread's current one, which is how NCCL learns of it.
    let stream = CudaContext::new(gpu.into()).and_then(|context| context.new_stream());
    let stream = stream.map_err(|error| format!("cannot use cuda:{gpu}: {:?}", error.0))?;
    let [rank, size] = [membership.rank, membership.size].map(u32::cast_signed);
    let mut comm = null_mut();
    // SAFETY: the pointer is to a live handle.
    let code = unsafe { (functions.join)(&raw mut comm, size, ncclUniqueId { internal }, rank) };
    functions.outcome(code)?;
    Ok((
        Box::new(Nccl { functions, comm, stream, ranks: size as usize, loans: Vec::new(), alarm }),
        (),
    ))
}

impl Nccl {
    /// A failure of the network shows only here. The collective itself would wait for ever.
    fn check_health(&self) -> Result<(), String> {
        self.alarm.check().map_err(|error| error.to_string())?;
        let mut failure = 0;
        // SAFETY: the communicator lives as long as `self`.
        let code = unsafe { (self.functions.async_error)(self.comm, &raw mut failure) };
        self.functions.outcome(code)?;
        self.functions.outcome(failure)
    }

    /// Queues the collective on this stream, after the work that makes its source.
    fn queue(&self, operation: Operation, loan: &Loan, words: usize) -> Result<(), String> {
        let Loan { source, target, ready, .. } = *loan;
        let Self { functions, comm, .. } = *self;
        let stream = self.stream.cu_stream();
        let share = words / self.ranks;
        // SAFETY: the loan keeps the event, and both buffers in the sizes that the operation needs.
        let code = unsafe {
            result::stream::wait_event(stream, ready as CUevent, CU_EVENT_WAIT_DEFAULT)
                .map_err(of_cuda)?;
            match operation {
                Operation::Broadcast => {
                    (functions.broadcast)(source, target, words, ncclFloat32, LEAD, comm, stream)
                }
                Operation::Sum => (functions.all_reduce)(
                    source,
                    target,
                    words,
                    ncclFloat32,
                    ncclSum,
                    comm,
                    stream,
                ),
                Operation::Scatter => (functions.reduce_scatter)(
                    source,
                    target,
                    share,
                    ncclFloat32,
                    ncclSum,
                    comm,
                    stream,
                ),
                Operation::Gather => {
                    (functions.all_gather)(source, target, words, ncclFloat32, comm, stream)
                }
            }
        };
        functions.outcome(code)
    }

    fn wait(&self) -> Result<(), String> {
        let done = self.stream.record_event(None).map_err(of_cuda)?;
        while !done.try_is_complete().map_err(of_cuda)? {
            self.check_health()?;
            std::thread::sleep(POLL);
        }
        Ok(())
    }
}

impl Communicator for Nccl {
    fn is_on_device(&self) -> bool {
        true
    }

    fn run(
        &mut self,
        operation: Operation,
        buffers: Buffers,
    ) -> Result<Option<TensorData>, String> {
        let Buffers::Device { loan, words } = buffers else {
            unreachable!("NCCL is on the device")
        };
        self.check_health()?;
        let outcome = self.queue(operation, &loan, words).and_then(|()| self.wait());
        if outcome.is_err() {
            self.loans.push(loan);
        }
        outcome.map(|()| None)
    }
}

impl Drop for Nccl {
    /// Unlike a destruction, an abort does not wait for the other ranks.
    fn drop(&mut self) {
        // SAFETY: the communicator is not used again.
        unsafe { (self.functions.abort)(self.comm) };
    }
}
