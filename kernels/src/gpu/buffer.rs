//! Row-major matrices on the device, as the kernels take them.

use std::ops::Range;

use burn::tensor::{DType, Tensor, TensorMetadata, TensorPrimitive};
use burn_cubecl::CubeRuntime;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::Gpu;

/// Units in a cube, for kernels that give each unit one piece of work.
pub(super) const UNITS: usize = 256;

/// A matrix with no padding between its rows, which burn's own results have on CUDA.
#[derive(Clone, Debug)]
pub struct Dense<R: CubeRuntime> {
    pub(super) tensor: CubeTensor<R>,
    pub(super) rows: usize,
    pub(super) cols: usize,
}

impl<R: CubeRuntime> Dense<R> {
    /// A vector becomes one row.
    pub(super) fn new<const D: usize>(tensor: Tensor<Gpu<R>, D>) -> Self {
        let tensor = into_contiguous(tensor.into_primitive().tensor());
        let (shape, handle) = (tensor.shape(), tensor.handle);
        let size = [shape.num_elements() / shape[D - 1], shape[D - 1]];
        Self::wrap(tensor.client, &tensor.device, handle, size, tensor.dtype)
    }

    fn wrap(
        client: ComputeClient<R>,
        device: &R::Device,
        handle: cubecl::server::Handle,
        [rows, cols]: [usize; 2],
        dtype: DType,
    ) -> Self {
        let shape = [rows, cols].into();
        let tensor = CubeTensor::new_contiguous(client, device.clone(), shape, handle, dtype);
        Self { tensor, rows, cols }
    }

    pub(super) fn empty(device: &R::Device, shape: [usize; 2], dtype: DType) -> Self {
        let client = R::client(device);
        let handle = client.empty((shape[0] * shape[1] * dtype.size()).next_multiple_of(4));
        Self::wrap(client, device, handle, shape, dtype)
    }

    pub(super) fn upload(
        device: &R::Device,
        bytes: &[u8],
        shape: [usize; 2],
        dtype: DType,
    ) -> Self {
        let client = R::client(device);
        let handle = client.create_from_slice(bytes);
        Self::wrap(client, device, handle, shape, dtype)
    }

    /// Ids and other whole numbers.
    pub(super) fn words(device: &R::Device, words: &[u32]) -> Self {
        Self::upload(device, bytemuck::cast_slice(words), [1, words.len()], DType::U32)
    }

    /// The same memory from the element `start` on, which has to be aligned as a buffer is.
    pub(super) fn part(&self, start: usize, shape: [usize; 2]) -> Self {
        let size = self.dtype().size();
        let handle = self.tensor.handle.clone().offset_start((start * size) as u64);
        let spare = handle.size_in_used() - (shape[0] * shape[1] * size).next_multiple_of(4) as u64;
        let handle = handle.offset_end(spare);
        Self::wrap(self.client().clone(), self.device(), handle, shape, self.dtype())
    }

    /// See [`Self::part`].
    pub(super) fn some_rows(&self, rows: Range<usize>) -> Self {
        self.part(rows.start * self.cols, [rows.len(), self.cols])
    }

    /// The same elements, in rows of `cols`.
    pub(super) fn in_rows_of(&self, cols: usize) -> Self {
        let handle = self.tensor.handle.clone();
        let shape = [self.len() / cols, cols];
        Self::wrap(self.client().clone(), self.device(), handle, shape, self.dtype())
    }

    /// An empty matrix on the same device.
    pub(super) fn beside(&self, shape: [usize; 2], dtype: DType) -> Self {
        let client = self.client().clone();
        let handle = client.empty((shape[0] * shape[1] * dtype.size()).next_multiple_of(4));
        Self::wrap(client, self.device(), handle, shape, dtype)
    }

    /// An empty matrix of the same shape and type.
    pub(super) fn twin(&self) -> Self {
        self.beside([self.rows, self.cols], self.dtype())
    }

    /// Waits for the device, and reads back a matrix of whole numbers.
    pub(super) fn read_words(&self) -> Vec<u32> {
        let bytes = self.client().read_one(self.tensor.handle.clone());
        // After a failed allocation a read succeeds, with zeros; only this says so.
        let synced = cubecl::future::block_on(self.client().sync());
        let bytes = synced.and(bytes).unwrap_or_else(|error| crate::device::device_failed(&error));
        bytes.as_chunks().0[..self.len()].iter().copied().map(u32::from_ne_bytes).collect()
    }

    pub(super) fn matrix(self) -> Tensor<Gpu<R>, 2> {
        Tensor::from_primitive(TensorPrimitive::Float(self.tensor))
    }

    /// Of a matrix with one row.
    pub(super) fn vector(self) -> Tensor<Gpu<R>, 1> {
        self.matrix().flatten(0, 1)
    }

    pub(super) fn arg(&self) -> ArrayArg<R> {
        self.tensor.clone().into_array_arg()
    }

    pub(super) fn client(&self) -> &ComputeClient<R> {
        &self.tensor.client
    }

    pub(super) fn device(&self) -> &R::Device {
        &self.tensor.device
    }

    pub(super) fn dtype(&self) -> DType {
        self.tensor.dtype
    }

    pub(super) fn storage(&self) -> StorageType {
        self.dtype().into()
    }

    pub(super) fn len(&self) -> usize {
        self.rows * self.cols
    }

    /// The widest load that divides `run` elements.
    pub(super) fn width(&self, run: usize) -> usize {
        let widest = self.client().properties().hardware.max_vector_size;
        widest.min(16 / self.dtype().size()).min(1 << run.trailing_zeros())
    }
}

#[cube(launch)]
fn place_words_kernel(words: &Array<u32>, out: &mut Array<u32>, start: usize, len: usize) {
    if ABSOLUTE_POS < len {
        out[start + ABSOLUTE_POS] = words[ABSOLUTE_POS];
    }
}

/// Copies whole numbers into `out`, from its element `start` on.
pub(super) fn place_words<R: CubeRuntime>(words: &Dense<R>, out: &Dense<R>, start: usize) {
    let len = words.len();
    let cubes = spread(len);
    place_words_kernel::launch(
        out.client(),
        cubes,
        cube(UNITS),
        words.arg(),
        out.arg(),
        start,
        len,
    );
}

/// At least `cubes` cubes, within the limit of an axis. Kernels ignore those that are too many.
pub(super) fn grid(cubes: usize) -> CubeCount {
    let rows = cubes.div_ceil(u16::MAX.into());
    CubeCount::Static(cubes.div_ceil(rows) as u32, rows as u32, 1)
}

/// A unit for each of `items`.
pub(super) fn spread(items: usize) -> CubeCount {
    grid(items.div_ceil(UNITS))
}

pub(super) fn cube(units: usize) -> CubeDim {
    CubeDim::new_1d(units as u32)
}
