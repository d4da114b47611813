//! The driver's handles for a stream of work, and for reading its results.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::result::stream::StreamKind;
use cudarc::driver::{CudaContext, DriverError, result, sys};

/// It lasts as long as the process.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stream(pub(super) sys::CUstream);

// SAFETY: the driver lets any thread use a stream.
unsafe impl Send for Stream {}

impl Stream {
    pub(super) fn new() -> Result<Self, DriverError> {
        result::stream::create(StreamKind::NonBlocking).map(Self)
    }

    /// The driver has taken `bytes` by the time this returns, since they are not pinned.
    ///
    /// # Safety
    /// `to` must have room for them.
    pub(super) unsafe fn upload(self, to: u64, bytes: &[u8]) -> Result<(), DriverError> {
        if bytes.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { result::memcpy_htod_async(to, bytes, self.0) }
    }
}

/// An event that happens once a stream has done its work so far.
pub(super) struct Mark(pub(super) sys::CUevent);

// SAFETY: the driver lets any thread use an event.
unsafe impl Send for Mark {}

impl Mark {
    pub(super) fn new(stream: Stream) -> Result<Self, DriverError> {
        let mark = Self(result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)?);
        // SAFETY: the event was just made, and the stream is never destroyed.
        unsafe { result::event::record(mark.0, stream.0) }.map(|()| mark)
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        // SAFETY: the event is not used again, and the driver keeps it for the waits that are queued.
        unsafe { result::event::destroy(self.0) }.ok();
    }
}

/// Waits for a stream's work so far, and not for what other threads add to it meanwhile.
pub(super) struct Reader {
    pub(super) context: Arc<CudaContext>,
    pub(super) stream: Stream,
    done: sys::CUevent,
    /// [`Self::STAGING_BYTES`] of pinned memory, which a card writes to by itself.
    staging: *mut c_void,
}

// SAFETY: the staging memory is this reader's alone, and the driver lets any thread use an event.
unsafe impl Send for Reader {}

impl Reader {
    const STAGING_BYTES: usize = 8 << 20;

    /// It lasts as long as the process.
    pub(super) fn new(context: Arc<CudaContext>, stream: Stream) -> Result<Self, DriverError> {
        let done = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
        // SAFETY: nothing reads the memory before a copy has filled it.
        let staging = unsafe { result::malloc_host(Self::STAGING_BYTES, 0)? };
        Ok(Self { context, stream, done, staging })
    }

    pub(super) fn wait(&mut self) -> Result<(), DriverError> {
        // SAFETY: the event and the stream are never destroyed.
        unsafe {
            result::event::record(self.done, self.stream.0)?;
            result::event::synchronize(self.done)
        }
    }

    /// The last word is filled up with zeros.
    ///
    /// # Safety
    /// `len` bytes at `from` must be allocated.
    pub(super) unsafe fn read(&mut self, from: u64, len: usize) -> Result<Vec<u32>, DriverError> {
        let mut words = Vec::with_capacity(len.div_ceil(size_of::<u32>()));
        for start in (0..len).step_by(Self::STAGING_BYTES) {
            let piece = Self::STAGING_BYTES.min(len - start);
            let count = piece.div_ceil(size_of::<u32>());
            let staging = self.staging.cast::<u32>();
            // SAFETY: the caller's promise. The piece fits the staging, and is read after the wait.
            unsafe {
                staging.add(count - 1).write(0);
                let source = from + start as u64;
                sys::cuMemcpyDtoHAsync_v2(self.staging, source, piece, self.stream.0).result()?;
                self.wait()?;
                words.extend_from_slice(std::slice::from_raw_parts(staging, count));
            }
        }
        Ok(words)
    }
}
