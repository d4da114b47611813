//! Frozen weights, which reach the device a block at a time.

use burn::tensor::{DType, TensorData};
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::buffer::{Dense, UNITS, cube, spread};
use super::{Mode, codes};
use crate::Freezing;

/// The values that are read and sent together. The host holds only a few such blocks.
pub(super) const BLOCK_VALUES: usize = 1 << 20;

/// A weight matrix on the device, `[outputs, inputs]`. Both passes read the one copy.
#[derive(Clone, Debug)]
pub struct Weight<R: CubeRuntime> {
    /// In NF4, the words of its [`codes`].
    pub(super) matrix: Dense<R>,
    /// Only in NF4.
    pub(super) scales: Option<Dense<R>>,
    pub(super) bias: Option<Dense<R>>,
    /// See [`Freezing::cap`].
    pub(super) cap: Option<f32>,
}

impl<R: CubeRuntime> From<Dense<R>> for Weight<R> {
    fn from(matrix: Dense<R>) -> Self {
        Self { matrix, scales: None, bias: None, cap: None }
    }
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

/// Copies `block` into `out`, from its element `start` on.
fn place<R: CubeRuntime>(block: &Dense<R>, out: &Dense<R>, start: usize) {
    let run = start | block.len() | out.len();
    let width = block.width(run).min(out.width(run));
    let len = block.len() / width;
    place_kernel::launch(
        out.client(),
        spread(len),
        cube(UNITS),
        width,
        block.arg(),
        out.arg(),
        start / width,
        len,
        [block.storage(), out.storage()],
    );
}

/// See [`crate::Kernels::stored`].
pub(super) fn stored<R: CubeRuntime>(values: &Dense<R>) -> Dense<R> {
    let out = values.beside([values.rows, values.cols], Mode::of::<R>().precision.dtype());
    place(values, &out, 0);
    out
}

fn read_plain<R: CubeRuntime, Error>(
    mut next: impl FnMut(usize) -> Result<TensorData, Error>,
    shape: [usize; 2],
    device: &R::Device,
) -> Result<Dense<R>, Error> {
    let matrix = Dense::empty(device, shape, Mode::of::<R>().precision.dtype());
    let mut start = 0;
    while start < matrix.len() {
        let mut values = next(BLOCK_VALUES.min(matrix.len() - start))?;
        // A device may lack every narrow type but its own, and uploads are of whole words.
        if values.dtype != matrix.dtype() || !values.bytes.len().is_multiple_of(4) {
            values = values.convert::<f32>();
        }
        let block = Dense::upload(device, &values.bytes, [1, values.num_elements()], values.dtype);
        place(&block, &matrix, start);
        start += block.len();
    }
    Ok(matrix)
}

impl<R: CubeRuntime> Weight<R> {
    /// See [`crate::Kernels::freeze`].
    pub(super) fn read<Error>(
        next: impl FnMut(usize) -> Result<TensorData, Error>,
        Freezing { shape, bias, is_nf4, cap }: Freezing,
        device: &R::Device,
    ) -> Result<Self, Error> {
        let weight = match is_nf4 {
            true => codes::read(next, shape, device)?,
            false => read_plain(next, shape, device)?.into(),
        };
        Ok(weight.completed(bias, cap))
    }

    /// See [`crate::Kernels::frozen`].
    pub(super) fn of_stored(
        values: &Dense<R>,
        Freezing { shape, bias, cap, .. }: Freezing,
    ) -> Self {
        Self::from(values.part(0, shape)).completed(bias, cap)
    }

    fn completed(self, bias: Option<Vec<f32>>, cap: Option<f32>) -> Self {
        let device = self.matrix.device();
        let upload = |values: Vec<f32>| {
            Dense::upload(device, bytemuck::cast_slice(&values), [1, values.len()], DType::F32)
        };
        Self { bias: bias.map(upload), cap, ..self }
    }

    /// In the type of activations. Codes are widened into a passing buffer.
    pub(super) fn widened(&self) -> Dense<R> {
        match &self.scales {
            Some(scales) => codes::widen(&self.matrix, scales),
            None => self.matrix.clone(),
        }
    }
}
