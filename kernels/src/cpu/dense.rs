//! Hands burn's tensors to the CPU kernels and back, without copies.

use burn::backend::flex::FlexTensor;
use burn::tensor::{Tensor, TensorData, TensorPrimitive};

use super::Cpu;
use super::buffer::{View, fill_rows};
use crate::Matrix;

/// A tensor's floats, contiguous. A vector counts as one row.
#[derive(Clone)]
pub(super) struct Dense {
    tensor: FlexTensor,
    pub(super) cols: usize,
}

impl Dense {
    pub(super) fn new<const D: usize>(tensor: Tensor<Cpu, D>) -> Self {
        let cols = tensor.dims()[D - 1];
        let tensor = tensor.into_primitive().tensor();
        Self { tensor: if tensor.is_contiguous() { tensor } else { tensor.to_contiguous() }, cols }
    }

    pub(super) fn values(&self) -> &[f32] {
        self.tensor.as_slice().expect("the tensor is contiguous f32")
    }

    pub(super) fn view(&self) -> View<'_> {
        View::new(self.values(), self.cols)
    }

    pub(super) fn shape(&self) -> [usize; 2] {
        self.view().shape()
    }

    /// They are copied first if another tensor shares them.
    pub(super) fn values_mut(&mut self) -> &mut [f32] {
        let (start, end) = self.tensor.layout().contiguous_offsets().expect("it is contiguous");
        &mut self.tensor.storage_mut()[start..end]
    }

    pub(super) fn into_tensor<const D: usize>(self) -> Tensor<Cpu, D> {
        Tensor::from_primitive(TensorPrimitive::Float(self.tensor))
    }

    /// A function from a row's number to its floats.
    pub(super) fn rows<'a>(&'a self) -> impl Fn(usize) -> &'a [f32] + Sync {
        let (values, cols) = (self.values(), self.cols);
        move |row| &values[row * cols..][..cols]
    }
}

pub(super) fn matrix(values: Vec<f32>, cols: usize) -> Matrix<Cpu> {
    let shape = [values.len() / cols, cols];
    let tensor = FlexTensor::from_data(TensorData::new(values, shape));
    Tensor::from_primitive(TensorPrimitive::Float(tensor))
}

pub(super) fn map_rows(shape: [usize; 2], fill: impl Fn(usize, &mut [f32]) + Sync) -> Matrix<Cpu> {
    let [values] = fill_rows(shape, |row, [out]| fill(row, out));
    matrix(values, shape[1])
}
