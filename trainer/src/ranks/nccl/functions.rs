//! Finding NCCL, and its functions. cudarc does not look for the name that NVIDIA ships it under.
#![expect(unsafe_code, reason = "NCCL is called through raw handles")]

use std::ffi::{c_char, c_int};
use std::sync::LazyLock;

use cudarc::driver::sys::{CUdeviceptr, CUstream};
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};
use libloading::Library;

const FILES: [&str; 2] = ["libnccl.so.2", "libnccl.so"];

/// An `ncclResult_t`. It is no enum here, since later versions add codes.
pub(super) type Code = c_int;

/// The source, the target, the count and the type; then what is the collective's own.
type Collective<Own> = unsafe extern "C" fn(
    CUdeviceptr,
    CUdeviceptr,
    usize,
    ncclDataType_t,
    Own,
    ncclComm_t,
    CUstream,
) -> Code;

pub(super) struct Functions {
    pub(super) unique_id: unsafe extern "C" fn(*mut ncclUniqueId) -> Code,
    pub(super) join: unsafe extern "C" fn(*mut ncclComm_t, c_int, ncclUniqueId, c_int) -> Code,
    pub(super) abort: unsafe extern "C" fn(ncclComm_t) -> Code,
    pub(super) async_error: unsafe extern "C" fn(ncclComm_t, *mut Code) -> Code,
    pub(super) last_warning: unsafe extern "C" fn(ncclComm_t) -> *const c_char,
    pub(super) all_reduce: Collective<ncclRedOp_t>,
    pub(super) reduce_scatter: Collective<ncclRedOp_t>,
    pub(super) broadcast: Collective<c_int>,
    pub(super) all_gather: unsafe extern "C" fn(
        CUdeviceptr,
        CUdeviceptr,
        usize,
        ncclDataType_t,
        ncclComm_t,
        CUstream,
    ) -> Code,
    _library: Library,
}

fn load(file: &str) -> Option<Functions> {
    // SAFETY: this is NVIDIA's own library, and each function has the signature that its header gives.
    unsafe {
        let library = Library::new(file).ok()?;
        Some(Functions {
            unique_id: *library.get("ncclGetUniqueId").ok()?,
            join: *library.get("ncclCommInitRank").ok()?,
            abort: *library.get("ncclCommAbort").ok()?,
            async_error: *library.get("ncclCommGetAsyncError").ok()?,
            last_warning: *library.get("ncclGetLastError").ok()?,
            all_reduce: *library.get("ncclAllReduce").ok()?,
            broadcast: *library.get("ncclBroadcast").ok()?,
            reduce_scatter: *library.get("ncclReduceScatter").ok()?,
            all_gather: *library.get("ncclAllGather").ok()?,
            _library: library,
        })
    }
}

pub(super) fn installed() -> Result<&'static Functions, String> {
    const MISSING: &str = "NCCL 2.13 or later is not found; install it, with the folder of \
                           libnccl.so.2 on LD_LIBRARY_PATH, or pass --collective grpc";
    static FUNCTIONS: LazyLock<Option<Functions>> =
        LazyLock::new(|| FILES.into_iter().find_map(load));
    FUNCTIONS.as_ref().ok_or_else(|| MISSING.into())
}
