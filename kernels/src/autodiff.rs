//! Hooks hand-written backward functions into burn's autodiff.

use std::fmt;
use std::sync::Arc;

use burn::backend::Autodiff;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::tensor::backend::Backend;
use burn::tensor::{Tensor, TensorPrimitive};

use crate::{Kernels, Matrix};

/// A back end that can run [`crate::ops`]: a device itself, or autodiff over one.
pub trait Fused: Backend {
    type Base: Kernels<Device = Self::Device>;

    /// Whether a backward pass may follow.
    const TRACKS: bool;

    /// The same values, outside any graph.
    fn untracked(x: Matrix<Self>) -> Matrix<Self::Base>;

    /// The same values, as a leaf that needs no gradient.
    fn constant(x: Matrix<Self::Base>) -> Matrix<Self>;

    /// Records that `output` came from `parents`; `backward` maps its gradient to theirs.
    fn track<const N: usize>(
        parents: [Matrix<Self>; N],
        output: Matrix<Self::Base>,
        backward: impl Fn(Matrix<Self::Base>) -> [Matrix<Self::Base>; N] + Send + Sync + 'static,
    ) -> Matrix<Self>;
}

impl<B: Kernels> Fused for B {
    type Base = B;

    const TRACKS: bool = false;

    fn untracked(x: Matrix<B>) -> Matrix<B> {
        x
    }

    fn constant(x: Matrix<B>) -> Matrix<B> {
        x
    }

    fn track<const N: usize>(
        _parents: [Matrix<B>; N],
        output: Matrix<B>,
        _backward: impl Fn(Matrix<B>) -> [Matrix<B>; N] + Send + Sync + 'static,
    ) -> Matrix<B> {
        output
    }
}

impl<B: Kernels> Fused for Autodiff<B> {
    type Base = B;

    const TRACKS: bool = true;

    fn untracked(x: Matrix<Self>) -> Matrix<B> {
        x.inner()
    }

    fn constant(x: Matrix<B>) -> Matrix<Self> {
        Tensor::from_inner(x)
    }

    fn track<const N: usize>(
        parents: [Matrix<Self>; N],
        output: Matrix<B>,
        backward: impl Fn(Matrix<B>) -> [Matrix<B>; N] + Send + Sync + 'static,
    ) -> Matrix<Self> {
        // burn frees a graph that no tensor refers to, so the parents must outlive `finish`.
        let parents = parents.map(|parent| parent.into_primitive().tensor());
        let nodes = parents.each_ref().map(|parent| parent.node.clone());
        let output = output.into_primitive().tensor();
        let operation = FusedOperation.prepare::<NoCheckpointing>(nodes);
        let tracked = match operation.compute_bound().stateful() {
            OpsKind::Tracked(step) => step.finish(BackwardFn::<B, N>(Arc::new(backward)), output),
            OpsKind::UnTracked(step) => step.finish(output),
        };
        Tensor::from_primitive(TensorPrimitive::Float(tracked))
    }
}

#[derive(Debug)]
struct FusedOperation;

#[derive(Clone)]
struct BackwardFn<B: Backend, const N: usize>(
    Arc<dyn Fn(Matrix<B>) -> [Matrix<B>; N] + Send + Sync>,
);

impl<B: Backend, const N: usize> fmt::Debug for BackwardFn<B, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("BackwardFn")
    }
}

impl<B: Backend, const N: usize> Backward<B, N> for FusedOperation {
    type State = BackwardFn<B, N>;

    fn backward(self, ops: Ops<Self::State, N>, grads: &mut Gradients, _: &mut Checkpointer) {
        let grad = Tensor::from_primitive(TensorPrimitive::Float(grads.consume::<B>(&ops.node)));
        for (parent, grad) in ops.parents.into_iter().zip((ops.state.0)(grad)) {
            if let Some(parent) = parent {
                grads.register::<B>(parent.id, grad.into_primitive().tensor());
            }
        }
    }
}
