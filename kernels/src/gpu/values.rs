//! What kernels do with vectors, and with a linear layer's output.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::buffer::Dense;
use super::{Gpu, Mode};
use crate::Projection;

#[cube]
pub(super) fn wide<E: Float, N: Size>(value: Vector<E, N>) -> Vector<f32, N> {
    Vector::cast_from(value)
}

#[cube]
pub(super) fn total<N: Size>(value: Vector<f32, N>) -> f32 {
    let mut sum = 0f32;
    #[unroll]
    for i in 0..N::value() {
        sum += value[i];
    }
    sum
}

#[cube(fast_math = FastMath::all())]
pub(super) fn quick_exp(x: f32) -> f32 {
    x.exp()
}

/// The vector `at` of a matrix that is the sum of `count` terms, each of `len` vectors.
#[cube]
pub(super) fn summed<T: Float, N: Size>(
    terms: &Array<Vector<T, N>>,
    at: usize,
    len: usize,
    #[comptime] count: usize,
) -> Vector<f32, N> {
    let mut sum = wide(terms[at]);
    #[unroll]
    for term in 1..count {
        sum += wide(terms[term * len + at]);
    }
    sum
}

/// The same for one element.
#[cube]
pub(super) fn summed_element<T: Float>(
    terms: &Array<T>,
    at: usize,
    len: usize,
    #[comptime] count: usize,
) -> f32 {
    let mut sum = 0f32;
    #[unroll]
    for term in 0..count {
        sum += f32::cast_from(terms[term * len + at]);
    }
    sum
}

#[cube]
pub(super) fn logistic(x: f32) -> f32 {
    1f32 / (1f32 + (-x).min(80f32).exp())
}

/// A [`Projection`], as the kernels take it.
#[derive(Clone)]
pub(super) struct Terms<R: CubeRuntime> {
    pub(super) values: Dense<R>,
    pub(super) count: usize,
}

impl<R: CubeRuntime> Terms<R> {
    pub(super) fn new(projection: Projection<Gpu<R>>) -> Self {
        Self { values: Dense::new(projection.values), count: projection.terms }
    }

    /// Of their sum.
    pub(super) fn rows(&self) -> usize {
        self.values.rows / self.count
    }

    /// An empty matrix of activations, with the rows of their sum.
    pub(super) fn output(&self, cols: usize) -> Dense<R> {
        let dtype: DType = Mode::of::<R>().precision.dtype();
        self.values.beside([self.rows(), cols], dtype)
    }
}
