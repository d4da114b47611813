//! A CubeCL runtime of our own. CubeCL's keeps its stream to itself, and graphs and cuBLASLt need
//! the stream on which the kernels run. CubeCL still turns each kernel into CUDA C++.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use cubecl::cuda::{CudaCompiler, CudaDevice, CudaRuntime};
use cubecl::device::{Device, DeviceId};
use cubecl::device_handle::DeviceHandle;
use cubecl::ir::TargetProperties;
use cubecl::prelude::*;
use cubecl::server::Handle;
use cubecl::zspace::striding::has_contiguous_row_major_strides;
use cubecl::zspace::{Shape, Strides};

use super::server::Server;
use super::{cublaslt, graph};
use crate::Loan;
use crate::device::device_failed;
use crate::gpu::GpuRuntime;
use crate::gpu::product::Operands;
use crate::gpu::runtime::Record;

/// Batches have many sizes, so cuBLASLt's plans are forgotten when there are this many.
const MOST_PLANS: usize = 4096;

type Planned = Result<Arc<cublaslt::Plan>, String>;

#[derive(Clone, Debug)]
pub struct OwnRuntime;

/// The way to a device's server, which lives on a thread of its own.
pub(super) fn server(device: &CudaDevice) -> DeviceHandle<Server> {
    DeviceHandle::new(device.to_id())
}

impl Runtime for OwnRuntime {
    type Compiler = CudaCompiler;
    type Server = Server;
    type Device = CudaDevice;

    fn client(device: &CudaDevice) -> ComputeClient<Self> {
        ComputeClient::load(device)
    }

    fn name(_: &ComputeClient<Self>) -> &'static str {
        "cuda"
    }

    fn require_array_lengths() -> bool {
        CudaRuntime::require_array_lengths()
    }

    fn max_cube_count() -> (u32, u32, u32) {
        CudaRuntime::max_cube_count()
    }

    fn can_read_tensor(shape: &Shape, strides: &Strides) -> bool {
        has_contiguous_row_major_strides(shape, strides)
    }

    fn target_properties() -> TargetProperties {
        CudaRuntime::target_properties()
    }

    fn enumerate_devices(type_id: u16, info: &()) -> Vec<DeviceId> {
        CudaRuntime::enumerate_devices(type_id, info)
    }
}

impl GpuRuntime for OwnRuntime {
    const RECORD: Option<Record<CudaDevice>> = Some(graph::record);

    fn lend(device: &CudaDevice, buffers: [Handle; 2]) -> Option<Loan> {
        let buffers = buffers.map(Handle::binding);
        let loan = server(device).submit_blocking(|server| server.lend(buffers));
        let loan = loan.unwrap_or_else(|error| Err(format!("{error:?}")));
        Some(loan.unwrap_or_else(|error| device_failed(&error)))
    }

    fn library_version() -> Option<usize> {
        cublaslt::version()
    }

    fn library_product(operands: &Operands<Self>) -> Result<(), String> {
        let device = operands.out.device();
        let plan = plan(device, cublaslt::Shape::of(operands))?;
        let tensors = [&operands.left, &operands.right, &operands.out.tensor];
        let buffers = tensors.map(|tensor| tensor.handle.clone().binding());
        server(device).submit(move |server| server.multiply(plan, buffers));
        Ok(())
    }
}

/// cuBLASLt's plan for a shape, or its refusal. Only a new shape waits for the server.
fn plan(device: &CudaDevice, shape: cublaslt::Shape) -> Planned {
    type Plans = HashMap<(DeviceId, cublaslt::Shape), Planned>;
    static PLANS: LazyLock<Mutex<Plans>> = LazyLock::new(Mutex::default);
    let plans = || PLANS.lock().unwrap_or_else(PoisonError::into_inner);
    let key = (device.to_id(), shape);
    if let Some(known) = plans().get(&key) {
        return known.clone();
    }
    let planned = server(device).submit_blocking(|server| server.plan(shape).map(Arc::new));
    let planned = planned.unwrap_or_else(|error| Err(format!("{error:?}")));
    let mut plans = plans();
    if plans.len() >= MOST_PLANS {
        plans.clear();
    }
    plans.insert(key, planned.clone());
    planned
}
