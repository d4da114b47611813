//! PPO's estimate of what is to come: a linear map of the last hidden state.

use burn::tensor::{DType, Tensor};
use rollcage_kernels::{Kernels, Matrix, read};

pub(super) struct ValueHead<K: Kernels> {
    /// `[1, hidden_size]`
    weight: Matrix<K>,
    /// `[1, 1]`
    bias: Matrix<K>,
}

impl<K: Kernels> ValueHead<K> {
    /// `values` are the weight's, and then the bias.
    pub(super) fn new(values: Tensor<K, 1>) -> Self {
        let hidden_size = values.dims()[0] - 1;
        let weight = values.clone().narrow(0, 0, hidden_size).unsqueeze();
        Self { weight, bias: values.narrow(0, hidden_size, 1).unsqueeze() }
    }

    /// One for each row.
    pub(super) fn values(&self, hidden: Matrix<K>) -> Vec<f32> {
        read((hidden.cast(DType::F32) * self.weight.clone()).sum_dim(1) + self.bias.clone())
    }

    /// The gradient of `hidden`, and the head's own as it lies in a table.
    pub(super) fn backward(
        &self,
        hidden: Matrix<K>,
        by_value: Tensor<K, 1>,
    ) -> (Matrix<K>, Tensor<K, 1>) {
        let column: Matrix<K> = by_value.clone().unsqueeze_dim(1);
        let of_weight = (hidden.cast(DType::F32) * column.clone()).sum_dim(0).flatten(0, 1);
        (K::narrowed(column * self.weight.clone()), Tensor::cat(vec![of_weight, by_value.sum()], 0))
    }
}
