//! Frozen weights, which reach the device a block at a time.

use burn::tensor::DType;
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

/// Narrows `block` into `out`, from the vector `start` on.
#[cube(launch)]
fn place_kernel<E: Float, N: Size>(
    block: &Array<Vector<f32, N>>,
    out: &mut Array<Vector<E, N>>,
    start: usize,
    len: usize,
    #[define(E)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < len {
        out[start + ABSOLUTE_POS] = Vector::cast_from(block[ABSOLUTE_POS]);
    }
}

impl<R: CubeRuntime> Weight<R> {
    /// See [`crate::Kernels::freeze_from`].
    pub(super) fn read<Error>(
        mut next: impl FnMut(usize) -> Result<Vec<f32>, Error>,
        shape: [usize; 2],
        bias: Option<Vec<f32>>,
        device: &R::Device,
    ) -> Result<Self, Error> {
        let upload = |values: Vec<f32>| {
            Dense::upload(device, bytemuck::cast_slice(&values), [1, values.len()], DType::F32)
        };
        let matrix = Dense::empty(device, shape, Mode::of::<R>().precision.dtype());
        for start in (0..matrix.len()).step_by(BLOCK_VALUES) {
            let block = upload(next(BLOCK_VALUES.min(matrix.len() - start))?);
            let width = block.width(matrix.len());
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
                matrix.storage(),
            );
        }
        Ok(Self { matrix, bias: bias.map(upload) })
    }
}
