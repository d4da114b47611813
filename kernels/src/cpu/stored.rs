//! Flat vectors of weights, in f32 or bf16. burn's own casts go through f64, on one thread.

use std::borrow::Cow;

use burn::backend::flex::FlexTensor;
use burn::tensor::{DType, Tensor, TensorData, TensorPrimitive};
use rayon::prelude::*;

use super::simd::vectorize;
use super::{Cpu, bf16};

const TASK_VALUES: usize = 1 << 15;

pub(super) struct Stored(FlexTensor);

impl Stored {
    pub(super) fn new(values: Tensor<Cpu, 1>) -> Self {
        let tensor = values.into_primitive().tensor();
        Self(if tensor.is_contiguous() { tensor } else { tensor.to_contiguous() })
    }

    pub(super) fn bytes(&self) -> &[u8] {
        match self.0.as_slice::<f32>() {
            Some(floats) => bytemuck::cast_slice(floats),
            None => bytemuck::cast_slice(self.halves()),
        }
    }

    fn halves(&self) -> &[u16] {
        bytemuck::cast_slice(self.0.as_slice::<burn::tensor::bf16>().expect("it is f32 or bf16"))
    }

    /// `len` of the values, from `start` on.
    pub(super) fn floats(&self, start: usize, len: usize) -> Cow<'_, [f32]> {
        if let Some(floats) = self.0.as_slice::<f32>() {
            return floats[start..][..len].into();
        }
        let halves = self.halves()[start..][..len].par_iter().with_min_len(TASK_VALUES);
        Cow::Owned(halves.map(|&half| f32::from_bits(u32::from(half) << 16)).collect())
    }
}

pub(super) fn in_bf16(values: Tensor<Cpu, 1>) -> Tensor<Cpu, 1> {
    if values.dtype() == DType::BF16 {
        return values;
    }
    let [len] = values.dims();
    let values = Stored::new(values);
    let mut halves = vec![0u16; len];
    let floats = values.floats(0, len);
    halves.par_chunks_mut(TASK_VALUES).zip(floats.par_chunks(TASK_VALUES)).for_each(
        |(out, floats)| {
            vectorize!(|_simd| {
                for i in 0..out.len().min(floats.len()) {
                    out[i] = (bf16::bits(floats[i]) >> 16) as u16;
                }
            })
        },
    );
    let data = TensorData { dtype: DType::BF16, ..TensorData::new(halves, [len]) };
    Tensor::from_primitive(TensorPrimitive::Float(FlexTensor::from_data(data)))
}
