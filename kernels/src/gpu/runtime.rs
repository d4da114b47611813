//! What a runtime may offer beyond CubeCL.

use burn_cubecl::CubeRuntime;
use cubecl::server::Handle;

use super::product::Operands;
use crate::Loan;

/// Launches that can be repeated. It keeps alive all the buffers that they use.
pub trait Recording: Send {
    /// Writes `inputs`, repeats the launches, and reads this many words of the outputs.
    fn replay(&self, inputs: &[u32], outputs: usize) -> Vec<u32>;
}

/// Launches kernels, and returns the buffers of its inputs and of its outputs. It may neither
/// upload nor read, and nothing that it allocates may outlive it.
pub(super) type Work<'a> = dyn FnMut() -> [Handle; 2] + Send + 'a;

/// Records the launches of some work, and runs none of them.
pub(super) type Record<Device> = fn(&Device, &mut Work) -> Box<dyn Recording>;

pub trait GpuRuntime: CubeRuntime {
    const RECORD: Option<Record<Self::Device>> = None;

    /// See [`crate::Kernels::lend`].
    fn lend(_device: &Self::Device, _buffers: [Handle; 2]) -> Option<Loan> {
        None
    }

    /// Of the device maker's library of products, if that is installed.
    fn library_version() -> Option<usize> {
        None
    }

    /// Launches the library's product. An error means that it refuses these shapes.
    fn library_product(_operands: &Operands<Self>) -> Result<(), String> {
        Err("there is no library".into())
    }
}
