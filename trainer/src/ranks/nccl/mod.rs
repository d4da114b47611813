//! Collectives through NCCL, which is loaded at run time. Vectors go by way of the host's memory.

#[cfg(not(feature = "cuda"))]
pub(super) use self::absent::{check, open, unique_id};
#[cfg(feature = "cuda")]
pub(super) use self::present::{check, open, unique_id};

#[cfg(not(feature = "cuda"))]
mod absent {
    use crate::ranks::Membership;
    use crate::ranks::alarm::Alarm;
    use crate::ranks::library::Opened;

    const ABSENT: &str = "this build has no NCCL; build it with `--features cuda`";

    pub(crate) fn check() -> Result<(), String> {
        Err(ABSENT.into())
    }

    pub(crate) fn unique_id() -> Result<Vec<u8>, String> {
        Err(ABSENT.into())
    }

    pub(in crate::ranks) fn open(_: &Membership, _: u16, _: &[u8], _: Alarm) -> Opened<()> {
        Err(ABSENT.into())
    }
}

#[cfg(feature = "cuda")]
mod present {
    use std::ffi::CStr;
    use std::time::Duration;

    use cudarc::driver::{CudaContext, CudaSlice, DriverError};
    use cudarc::nccl::result::{NcclError, NcclStatus};
    use cudarc::nccl::{Comm, Id, ReduceOp};

    use crate::ranks::Membership;
    use crate::ranks::alarm::Alarm;
    use crate::ranks::library::{Communicator, Opened};
    use crate::ranks::nccl_advice::advice;

    const POLL: Duration = Duration::from_micros(200);

    struct Nccl {
        /// Dropped first, which aborts any collective that still uses the buffer.
        comm: Comm,
        buffer: Option<CudaSlice<f32>>,
        alarm: Alarm,
    }

    /// The code gives only the class of a failure. NCCL keeps its last warning, which gives the cause.
    #[expect(unsafe_code, reason = "cudarc has no safe way to read the warning")]
    fn of_nccl(NcclError(code): NcclError) -> String {
        // SAFETY: NCCL ignores the communicator, and returns a static buffer that ends in a zero.
        let warning =
            unsafe { CStr::from_ptr(cudarc::nccl::sys::ncclGetLastError(std::ptr::null_mut())) };
        match warning.to_string_lossy().trim() {
            "" => format!("NCCL failed with {code:?}; {}", advice("")),
            warning => format!("NCCL failed with {code:?} ({warning}); {}", advice(warning)),
        }
    }

    fn of_cuda(error: DriverError) -> String {
        format!("CUDA failed in a collective: {error}")
    }

    /// cudarc panics at the first call into a library that is not there.
    #[expect(unsafe_code, reason = "cudarc has no safe way to look for a library")]
    pub(crate) fn check() -> Result<(), String> {
        // SAFETY: this runs the initialisers of NVIDIA's libraries, as any call into them would.
        let [driver, nccl] = unsafe {
            [cudarc::driver::sys::is_culib_present(), cudarc::nccl::sys::is_culib_present()]
        };
        match (driver, nccl) {
            (false, _) => Err("NCCL needs NVIDIA's driver, and libcuda.so is not found".into()),
            (_, false) => {
                Err("libnccl.so is not found; install NCCL, with that name as a link to \
                 libnccl.so.2 on LD_LIBRARY_PATH, or pass --collective grpc"
                    .into())
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn unique_id() -> Result<Vec<u8>, String> {
        Ok(bytemuck::cast_slice(Id::new().map_err(of_nccl)?.internal()).into())
    }

    /// Returns once every rank has called it.
    pub(in crate::ranks) fn open(
        membership: &Membership,
        gpu: u16,
        id: &[u8],
        alarm: Alarm,
    ) -> Opened<()> {
        let id = bytemuck::cast_slice(id).try_into().map_err(|_| "the lead sent no NCCL id")?;
        // This makes the GPU the thread's current one, which is how NCCL learns of it.
        let stream = CudaContext::new(gpu.into()).and_then(|context| context.new_stream());
        let stream = stream.map_err(|error| format!("cannot use cuda:{gpu}: {error}"))?;
        let (rank, size) = (membership.rank as usize, membership.size as usize);
        let comm = Comm::from_rank(stream, rank, size, Id::uninit(id)).map_err(of_nccl)?;
        Ok((Box::new(Nccl { comm, buffer: None, alarm }), ()))
    }

    impl Nccl {
        fn in_place(
            &mut self,
            values: &mut [f32],
            collective: fn(&Comm, &mut CudaSlice<f32>) -> Result<NcclStatus, NcclError>,
        ) -> Result<(), String> {
            let stream = self.comm.stream();
            let buffer = self.buffer.insert(stream.clone_htod(&*values).map_err(of_cuda)?);
            collective(&self.comm, buffer).map_err(of_nccl)?;
            // To wait on the stream would be to wait for ever, should a rank have died.
            let done = stream.record_event(None).map_err(of_cuda)?;
            while !done.try_is_complete().map_err(of_cuda)? {
                self.alarm.check().map_err(|error| error.to_string())?;
                std::thread::sleep(POLL);
            }
            stream.memcpy_dtoh(&*buffer, values).map_err(of_cuda)?;
            self.buffer = None;
            stream.synchronize().map_err(of_cuda)
        }
    }

    impl Communicator for Nccl {
        fn broadcast(&mut self, values: &mut [f32]) -> Result<(), String> {
            self.in_place(values, |comm, buffer| comm.broadcast_in_place(buffer, 0))
        }

        fn sum(&mut self, values: &mut [f32]) -> Result<(), String> {
            self.in_place(values, |comm, buffer| comm.all_reduce_in_place(buffer, &ReduceOp::Sum))
        }
    }
}
