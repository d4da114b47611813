//! PPO's estimate of what is to come: a linear map of the last hidden state.

use burn::tensor::{DType, Tensor};
use rollcage_kernels::{Kernels, Matrix, read};
use rollcage_model::{Entry, Table};

const WEIGHT: &str = "value_head.weight";
const BIAS: &str = "value_head.bias";

pub(super) fn add_to(table: &mut Table, hidden_size: usize) {
    table.push(WEIGHT.into(), vec![1, hidden_size]);
    table.push(BIAS.into(), vec![1]);
}

/// `None` if the table has no value head.
pub(super) fn entries(table: &Table) -> Option<[&Entry; 2]> {
    Some([table.get(WEIGHT)?, table.get(BIAS)?])
}

pub(super) struct ValueHead<K: Kernels> {
    /// `[1, hidden_size]`
    weight: Matrix<K>,
    /// `[1, 1]`
    bias: Matrix<K>,
}

impl<K: Kernels> ValueHead<K> {
    pub(super) fn of(table: &Table, values: &Tensor<K, 1>) -> Option<Self> {
        let [weight, bias] =
            entries(table)?.map(|entry| values.clone().slice([entry.range.clone()]).unsqueeze());
        Some(Self { weight, bias })
    }

    /// One for each row.
    pub(super) fn values(&self, hidden: Matrix<K>) -> Vec<f32> {
        read((hidden.cast(DType::F32) * self.weight.clone()).sum_dim(1) + self.bias.clone())
    }

    /// The gradient of `hidden`, and the head's own as it lies in a table.
    pub(super) fn backward(
        self,
        hidden: Matrix<K>,
        by_value: Tensor<K, 1>,
    ) -> (Matrix<K>, Tensor<K, 1>) {
        let column: Matrix<K> = by_value.clone().unsqueeze_dim(1);
        let of_weight = (hidden.cast(DType::F32) * column.clone()).sum_dim(0).flatten(0, 1);
        (K::narrowed(column * self.weight), Tensor::cat(vec![of_weight, by_value.sum()], 0))
    }
}
