//! Finding cuBLASLt, and its functions. cudarc would take the first file of that name on the
//! loader's path, which may be of an older CUDA that does not know the card.

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;

use cudarc::cublaslt::sys::{self, cublasStatus_t, cudaDataType};
use libloading::Library;

use crate::gpu::cuda::toolkit;

const FILE: &str = "libcublasLt.so.13";

pub(super) type Handle = sys::cublasLtHandle_t;
pub(super) type Description = sys::cublasLtMatmulDesc_t;
pub(super) type Layout = sys::cublasLtMatrixLayout_t;
type Preference = sys::cublasLtMatmulPreference_t;
type In = *const c_void;
type Out = *mut c_void;

macro_rules! functions {
    ($($field:ident = $symbol:ident($($argument:ty),*);)*) => {
        pub(super) struct Functions {
            pub(super) version: usize,
            $(pub(super) $field: unsafe extern "C" fn($($argument),*) -> cublasStatus_t,)*
            _library: Library,
        }

        /// # Safety
        /// `library` must be cuBLASLt.
        unsafe fn functions_of(library: Library) -> Option<Functions> {
            // SAFETY: each has the signature that NVIDIA's header gives it.
            unsafe {
                let version = library.get::<unsafe extern "C" fn() -> usize>("cublasLtGetVersion");
                Some(Functions {
                    version: version.ok()?(),
                    $($field: *library.get(stringify!($symbol)).ok()?,)*
                    _library: library,
                })
            }
        }
    };
}

functions! {
    create = cublasLtCreate(*mut Handle);
    create_layout = cublasLtMatrixLayoutCreate(*mut Layout, cudaDataType, u64, u64, i64);
    destroy_layout = cublasLtMatrixLayoutDestroy(Layout);
    create_description =
        cublasLtMatmulDescCreate(*mut Description, sys::cublasComputeType_t, cudaDataType);
    describe =
        cublasLtMatmulDescSetAttribute(Description, sys::cublasLtMatmulDescAttributes_t, In, usize);
    destroy_description = cublasLtMatmulDescDestroy(Description);
    create_preference = cublasLtMatmulPreferenceCreate(*mut Preference);
    prefer = cublasLtMatmulPreferenceSetAttribute(
        Preference, sys::cublasLtMatmulPreferenceAttributes_t, In, usize
    );
    destroy_preference = cublasLtMatmulPreferenceDestroy(Preference);
    choose = cublasLtMatmulAlgoGetHeuristic(
        Handle, Description, Layout, Layout, Layout, Layout, Preference,
        c_int, *mut sys::cublasLtMatmulHeuristicResult_t, *mut c_int
    );
    multiply = cublasLtMatmul(
        Handle, Description, In, In, Layout, In, Layout, In, In, Layout, Out, Layout,
        *const sys::cublasLtMatmulAlgo_t, Out, usize, sys::cudaStream_t
    );
}

/// From the loader's path, or else from where NVIDIA's other libraries are.
pub(super) fn installed() -> Option<&'static Functions> {
    static FUNCTIONS: LazyLock<Option<Functions>> = LazyLock::new(|| {
        let elsewhere = toolkit::library_folders().map(|folder| folder.join(FILE));
        let mut paths = std::iter::once(FILE.into()).chain(elsewhere);
        // SAFETY: this is NVIDIA's own library.
        paths.find_map(|path| unsafe { functions_of(Library::new(path).ok()?) })
    });
    FUNCTIONS.as_ref()
}
