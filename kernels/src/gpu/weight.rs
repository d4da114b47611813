//! Frozen weights, which reach the device a block at a time.

use burn::tensor::{DType, TensorData};
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::Mode;
use super::buffer::{Dense, UNITS, cube, spread};

/// The values that are read and sent together. The host holds only a few such blocks.
const BLOCK_VALUES: usize = 1 << 20;

/// A weight matrix on the device, `[outputs, inputs]`. Both passes read the one copy.
#[derive(Clone, Debug)]
pub struct Weight<R: CubeRuntime> {
    pub(super) matrix: Dense<R>,
    pub(super) bias: Option<Dense<R>>,
}

/// Copies `block` into `out`, in the type of that, from the vector `start` on.
#[cube(launch)]
fn place_kernel<S: Float, E: Float, N: Size>(
    block: &Array<Vector<S, N>>,
    out: &mut Array<Vector<E, N>>,
    start: usize,
    len: usize,
    #[define(S, E)] _dtypes: [StorageType; 2],
) {
    if ABSOLUTE_POS < len {
        out[start + ABSOLUTE_POS] = Vector::cast_from(block[ABSOLUTE_POS]);
    }
}

impl<R: CubeRuntime> Weight<R> {
    /// See [`crate::Kernels::freeze`].
    pub(super) fn read<Error>(
        mut next: impl FnMut(usize) -> Result<TensorData, Error>,
        shape: [usize; 2],
        bias: Option<Vec<f32>>,
        device: &R::Device,
    ) -> Result<Self, Error> {
        let matrix = Dense::empty(device, shape, Mode::of::<R>().precision.dtype());
        let mut start = 0;
        while start < matrix.len() {
            let mut values = next(BLOCK_VALUES.min(matrix.len() - start))?;
            // A device may lack every narrow type but its own, and uploads are of whole words.
            if values.dtype != matrix.dtype() || !values.bytes.len().is_multiple_of(4) {
                values = values.convert::<f32>();
            }
            let block =
                Dense::upload(device, &values.bytes, [1, values.num_elements()], values.dtype);
            let width = block.width(start | block.len() | matrix.len());
            let len = block.len() / width;
            place_kernel::launch(
                matrix.client(),
                spread(len),
                cube(UNITS),
                width,
                block.arg(),
                matrix.arg(),
                start / width,
                len,
                [block.storage(), matrix.storage()],
            );
            start += block.len();
        }
        let upload = |values: Vec<f32>| {
            Dense::upload(device, bytemuck::cast_slice(&values), [1, values.len()], DType::F32)
        };
        Ok(Self { matrix, bias: bias.map(upload) })
    }
}
