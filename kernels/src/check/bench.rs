//! Seeded inputs, and the comparison of an operation on a device with one on the CPU.

use std::convert::Infallible;
use std::sync::Arc;

use burn::backend::Autodiff;
use burn::tensor::backend::Backend;
use burn::tensor::{DType, Tensor, TensorData};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::cpu::Cpu;
use crate::{
    Extent, Freezing, Heads, Kernels, Layout, Matrix, Norm, Projection, Rows, Run, nf4, ops, read,
};

pub(super) type Tracked<B> = Matrix<Autodiff<B>>;

/// Keeps the bits that bf16 has.
pub(super) const HALF: u32 = 0xffff_0000;

pub(super) const EPSILON: f32 = 1e-3;
/// For a batch that attention never sees.
pub(super) const ONE_HEAD: Heads = Heads { query: 1, key_value: 1, dim: 2 };

pub(super) struct Bench<K: Kernels> {
    pub(super) random: ChaCha8Rng,
    pub(super) device: K::Device,
}

/// NaN counts as the worst.
pub(super) fn worst(errors: impl IntoIterator<Item = f32>) -> f32 {
    errors.into_iter().map(f32::abs).max_by(f32::total_cmp).unwrap_or(f32::NAN)
}

pub(super) fn error<B: Backend>(actual: Matrix<B>, expected: Matrix<Cpu>) -> f32 {
    if actual.dims() != expected.dims() {
        return f32::INFINITY;
    }
    let (actual, expected) = (read(actual), read(expected));
    // Inputs are of order 1, so a result that should vanish is judged on that scale.
    worst(actual.iter().zip(&expected).map(|(a, b)| a - b)) / worst(expected).max(1.0)
}

pub(super) fn constant(x: &Matrix<Cpu>) -> Tracked<Cpu> {
    Tensor::from_inner(x.clone())
}

/// A reader for [`Kernels::freeze`]. The values go in two pieces, and in bf16 where that holds them
/// exactly.
pub(super) fn pieces(weight: &Matrix<Cpu>) -> impl FnMut(usize) -> Result<TensorData, Infallible> {
    let values = read(weight.clone());
    let is_narrow = values.iter().all(|value| value.to_bits() & !HALF == 0);
    let dtype = if is_narrow { DType::BF16 } else { DType::F32 };
    let mut start = 0;
    move |most: usize| {
        let piece = &values[start..][..most.min(values.len().div_ceil(2))];
        start += piece.len();
        Ok(TensorData::from(piece).convert_dtype(dtype))
    }
}

pub(super) fn freeze<K: Kernels>(
    weight: &Matrix<Cpu>,
    freezing: Freezing,
    device: &K::Device,
) -> K::Frozen {
    let Ok(frozen) = K::freeze(pieces(weight), freezing, device);
    frozen
}

/// The numbers that a weight in NF4 stands for.
pub(super) fn in_nf4(weight: &Matrix<Cpu>) -> Matrix<Cpu> {
    let mut values = read(weight.clone());
    nf4::round(&mut values);
    Tensor::from_data(TensorData::new(values, weight.dims()), &Default::default())
}

pub(super) fn summed<K: Kernels>(Projection { values, terms }: Projection<K>) -> Matrix<K> {
    values.chunk(terms, 0).into_iter().reduce(Matrix::add).expect("there is a term")
}

/// Each input's gradient, and then the output.
pub(super) fn differentiate<B: Kernels, const N: usize>(
    inputs: [Matrix<B>; N],
    operation: impl FnOnce([Tracked<B>; N]) -> Tracked<B>,
    upstream: impl FnOnce(&Matrix<B>) -> Matrix<B>,
) -> Vec<Matrix<B>> {
    let leaves = inputs.map(|input| Tracked::<B>::from_inner(input).require_grad());
    let output = operation(leaves.clone());
    let grads = ops::seed(output.clone(), upstream(&output.clone().inner())).backward();
    let grads = leaves.map(|leaf| leaf.grad(&grads).expect("every input has a gradient"));
    grads.into_iter().chain([output.inner()]).collect()
}

/// What a backward pass shows to the watcher that `run` is given.
pub(super) fn watched<T: Send + 'static>(run: impl FnOnce(ops::Watcher<T>)) -> T {
    let (sender, seen) = std::sync::mpsc::channel();
    run(Box::new(move |gradients| drop(sender.send(gradients))));
    seen.try_recv().expect("the watcher was called")
}

impl<K: Kernels> Bench<K> {
    pub(super) fn new(device: &K::Device) -> Self {
        Self { random: ChaCha8Rng::seed_from_u64(0), device: device.clone() }
    }

    /// For a narrow type, twice the gap between 1 and the next number.
    pub(super) fn tolerance(&self) -> f32 {
        match K::narrowed(Tensor::<K, 1>::zeros([1], &self.device)).dtype() {
            DType::F16 => 2.0 / 1024.0,
            _ if K::stored_bytes() == 2 => 2.0 / 128.0,
            _ => 2e-5,
        }
    }

    /// Values that the device can hold exactly.
    pub(super) fn matrix(&mut self, shape: [usize; 2]) -> Matrix<Cpu> {
        self.rounded(shape, u32::MAX)
    }

    /// The same, with only the bits of `mask`.
    pub(super) fn rounded(&mut self, shape: [usize; 2], mask: u32) -> Matrix<Cpu> {
        let mask = if K::stored_bytes() < size_of::<f32>() { mask & HALF } else { mask };
        let draw = |_| f32::from_bits(self.random.random_range(-1.0..1.0f32).to_bits() & mask);
        let values: Vec<f32> = (0..shape[0] * shape[1]).map(draw).collect();
        Tensor::from_data(TensorData::new(values, shape), &Default::default())
    }

    /// In f32.
    pub(super) fn upload(&self, x: &Matrix<Cpu>) -> Matrix<K> {
        Tensor::from_data(x.to_data(), &self.device)
    }

    pub(super) fn activation(&self, x: &Matrix<Cpu>) -> Matrix<K> {
        K::narrowed(self.upload(x))
    }

    pub(super) fn freeze(&self, weight: &Matrix<Cpu>, bias: Option<Matrix<Cpu>>) -> K::Frozen {
        let freezing = Freezing { bias: bias.map(read), ..weight.dims().into() };
        freeze::<K>(weight, freezing, &self.device)
    }

    /// A norm on the device, and its weights as one row.
    pub(super) fn norm(&mut self, len: usize) -> (Norm<K>, Matrix<Cpu>) {
        let weight = self.matrix([1, len]);
        (Norm { weight: self.upload(&weight).reshape([len]), epsilon: EPSILON }, weight)
    }

    /// `x` as a linear layer might leave it: in several terms, if the device ever does that.
    pub(super) fn projection(&mut self, x: &Matrix<Cpu>) -> Projection<K> {
        if K::memory_peaks(&self.device).is_none() {
            return self.activation(x).into();
        }
        let first = self.matrix(x.dims());
        let second = self.matrix(x.dims());
        let rest = x.clone() - first.clone() - second.clone();
        Projection { values: self.upload(&Tensor::cat(vec![first, second, rest], 0)), terms: 3 }
    }

    /// A packed batch of one sequence.
    pub(super) fn sequence(&self, tokens: &[u32], outputs: &[usize], heads: Heads) -> K::Batch {
        let run = Run { rows: tokens.len(), context: vec![Extent { slot: 0, len: tokens.len() }] };
        let layout = &Arc::new(Layout::new(&[run]));
        K::packed_batch(Rows::new(tokens, layout, outputs, heads), &self.device)
    }

    /// The worst error in the output and in each input's gradient.
    pub(super) fn compare<const N: usize>(
        &mut self,
        shapes: [[usize; 2]; N],
        fused: impl Fn([Tracked<K>; N]) -> Tracked<K>,
        plain: impl Fn([Tracked<Cpu>; N]) -> Tracked<Cpu>,
    ) -> f32 {
        let (inputs, mut upstream) = (shapes.map(|shape| self.matrix(shape)), None);
        let expected = differentiate(inputs.clone(), plain, |output| {
            upstream.insert(self.matrix(output.dims())).clone()
        });
        let upstream = self.upload(&upstream.expect("it was just drawn"));
        let inputs = inputs.each_ref().map(|input| self.activation(input));
        let actual = differentiate(inputs, fused, |output| upstream.cast(output.dtype()));
        worst(actual.into_iter().zip(expected).map(|(actual, expected)| error(actual, expected)))
    }
}
