//! Matrix products by cuBLASLt.
//!
//! It has its matrices by columns, and ours are by rows. A matrix by rows is its transpose by
//! columns, so it is asked for `outᵀ = rightᵀ · leftᵀ`.

mod functions;

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::{
    self, cublasComputeType_t, cublasLtReductionScheme_t, cublasStatus_t, cudaDataType,
};

use self::functions::{Description, Functions, Handle, Layout, installed};
use super::stream::Stream;
use crate::gpu::product::{Operands, is_by_rows};

/// What NVIDIA advises from Hopper on.
const WORKSPACE_BYTES: usize = 32 << 20;
/// Every buffer starts at a multiple of this, and no kernel of the library asks for more.
const BEST_ALIGNMENT: u64 = 256;

/// `None` if it is not installed.
pub(super) fn version() -> Option<usize> {
    installed().map(|functions| functions.version)
}

/// All that the library's choice of a kernel depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    /// The result's rows and columns, and the terms in each sum.
    sides: [usize; 3],
    /// Of the left matrix and the right one.
    is_by_rows: [bool; 2],
    input: DType,
    output: DType,
    accumulates: bool,
    /// All three matrices start at a multiple of this many bytes.
    alignment: u32,
}

impl Shape {
    pub(super) fn of<R: CubeRuntime>(operands: &Operands<R>) -> Self {
        let Operands { left, right, out, accumulates } = operands;
        let offsets = [left, right, &out.tensor].map(|it| it.handle.offset_start.unwrap_or(0));
        let all_bits = offsets.into_iter().fold(BEST_ALIGNMENT, |bits, offset| bits | offset);
        Self {
            sides: operands.sides(),
            is_by_rows: [left, right].map(is_by_rows),
            input: left.dtype,
            output: out.dtype(),
            accumulates: *accumulates,
            alignment: 1 << all_bits.trailing_zeros(),
        }
    }
}

fn checked(status: cublasStatus_t) -> Result<(), String> {
    status.result().map_err(|_| format!("cuBLASLt says {status:?}"))
}

fn pointer<T>(value: &T) -> *const c_void {
    std::ptr::from_ref(value).cast()
}

/// The library on one card, with its workspace. They last as long as the process, and serve one
/// product at a time.
#[derive(Clone, Copy)]
pub(super) struct Library {
    functions: &'static Functions,
    handle: Handle,
    workspace: u64,
}

// SAFETY: the library lets any thread use a handle.
unsafe impl Send for Library {}

/// The library's description of a product, and its choice of a kernel for it.
pub(super) struct Plan {
    library: Library,
    description: Description,
    /// Of the left matrix, the right one and the result.
    layouts: [Layout; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
    accumulates: bool,
}

// SAFETY: the descriptions are plain memory that nothing changes.
unsafe impl Send for Plan {}
// SAFETY: as above.
unsafe impl Sync for Plan {}

impl Drop for Plan {
    fn drop(&mut self) {
        let functions = self.library.functions;
        // SAFETY: they are this plan's alone, and a launch keeps no pointer to them.
        unsafe {
            (functions.destroy_description)(self.description);
            for layout in self.layouts {
                (functions.destroy_layout)(layout);
            }
        }
    }
}

impl Library {
    pub(super) fn open(stream: Stream) -> Result<Self, String> {
        let functions = installed().ok_or("there is no cuBLASLt")?;
        let mut handle = null_mut();
        // SAFETY: the pointer is to a live handle.
        checked(unsafe { (functions.create)(&raw mut handle) })?;
        // SAFETY: the stream is alive, and only the library uses the memory.
        let workspace = unsafe { cudarc::driver::result::malloc_async(stream.0, WORKSPACE_BYTES) };
        Ok(Self { functions, handle, workspace: workspace.map_err(|error| error.to_string())? })
    }

    /// Of the transpose of a `[rows, cols]` matrix, or of the matrix itself if it is not by rows.
    fn layout(self, sides: [usize; 2], is_by_rows: bool, dtype: DType) -> Result<Layout, String> {
        let dtype = match dtype {
            DType::BF16 => cudaDataType::CUDA_R_16BF,
            DType::F16 => cudaDataType::CUDA_R_16F,
            _ => cudaDataType::CUDA_R_32F,
        };
        let [rows, cols] = sides.map(|side| side as u64);
        let [run, runs] = if is_by_rows { [cols, rows] } else { [rows, cols] };
        let create = self.functions.create_layout;
        let mut layout = null_mut();
        // SAFETY: the pointer is to a live handle.
        checked(unsafe { create(&raw mut layout, dtype, run, runs, run as i64) })?;
        Ok(layout)
    }

    fn description(self, shape: Shape) -> Result<Description, String> {
        let Functions { create_description, describe, .. } = *self.functions;
        let [is_left_by_rows, is_right_by_rows] = shape.is_by_rows;
        let transposes = [
            (CUBLASLT_MATMUL_DESC_TRANSA, i32::from(!is_right_by_rows)),
            (CUBLASLT_MATMUL_DESC_TRANSB, i32::from(!is_left_by_rows)),
        ];
        let in_f32 = cublasComputeType_t::CUBLAS_COMPUTE_32F;
        let mut description = null_mut();
        // SAFETY: the pointers are to live values, of the types that are documented.
        unsafe {
            checked(create_description(&raw mut description, in_f32, cudaDataType::CUDA_R_32F))?;
            for (name, value) in transposes {
                checked(describe(description, name, pointer(&value), size_of_val(&value)))?;
            }
        }
        Ok(description)
    }

    /// Has the library choose a kernel for `plan`.
    fn choose(self, plan: &mut Plan, alignment: u32) -> Result<(), String> {
        let Functions { create_preference, prefer, destroy_preference, choose, .. } =
            *self.functions;
        // Where a sum is cut into parts, those are added in f32 and in a fixed order.
        let reductions = cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        let wishes = [
            (CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reductions),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment),
        ];
        let room = WORKSPACE_BYTES as u64;
        let [left, right, out] = plan.layouts;
        let mut preference = null_mut();
        let mut found = 0;
        // SAFETY: the pointers are to live values, of the types that are documented. The library's
        // answer is plain numbers, so zeros are a valid one.
        unsafe {
            checked(create_preference(&raw mut preference))?;
            for (name, value) in wishes {
                checked(prefer(preference, name, pointer(&value), size_of_val(&value)))?;
            }
            let name = CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
            checked(prefer(preference, name, pointer(&room), size_of_val(&room)))?;
            let mut best: sys::cublasLtMatmulHeuristicResult_t = std::mem::zeroed();
            let status = choose(
                self.handle,
                plan.description,
                right,
                left,
                out,
                out,
                preference,
                1,
                &raw mut best,
                &raw mut found,
            );
            destroy_preference(preference);
            checked(status).and(checked(best.state))?;
            plan.algorithm = best.algo;
        }
        if found == 0 { Err("cuBLASLt has no kernel for this shape".into()) } else { Ok(()) }
    }

    pub(super) fn plan(self, shape: Shape) -> Result<Plan, String> {
        let [rows, columns, terms] = shape.sides;
        let [is_left_by_rows, is_right_by_rows] = shape.is_by_rows;
        let mut plan = Plan {
            library: self,
            description: self.description(shape)?,
            layouts: [
                self.layout([rows, terms], is_left_by_rows, shape.input)?,
                self.layout([terms, columns], is_right_by_rows, shape.input)?,
                self.layout([rows, columns], true, shape.output)?,
            ],
            algorithm: sys::cublasLtMatmulAlgo_t { data: Default::default() },
            accumulates: shape.accumulates,
        };
        self.choose(&mut plan, shape.alignment)?;
        Ok(plan)
    }
}

pub(super) struct Product {
    pub(super) plan: Arc<Plan>,
    /// Of the left matrix, the right one and the result.
    pub(super) addresses: [u64; 3],
}

impl Product {
    /// # Safety
    /// The matrices must be as the plan has them, and stay allocated for as long as it may run.
    pub(super) unsafe fn launch(&self, stream: Stream) -> Result<(), String> {
        let Plan { library, description, layouts, ref algorithm, accumulates } = *self.plan;
        let [left_layout, right_layout, out_layout] = layouts;
        let [left, right, out] = self.addresses.map(|address| address as *mut c_void);
        let kept = f32::from(accumulates);
        // SAFETY: the caller's promise.
        checked(unsafe {
            (library.functions.multiply)(
                library.handle,
                description,
                pointer(&1f32),
                right,
                right_layout,
                left,
                left_layout,
                pointer(&kept),
                out,
                out_layout,
                out,
                out_layout,
                algorithm,
                library.workspace as *mut c_void,
                WORKSPACE_BYTES,
                stream.0.cast(),
            )
        })
    }
}
