//! The fused operations, differentiable wherever the back end is.

use std::sync::Arc;

use burn::tensor::{IndexingUpdateOp, Tensor};

use crate::{Derivatives, Fused, Heads, Kernels, Layout, Lora, Matrix, Rotation, Target};

type Frozen<B> = <<B as Fused>::Base as Kernels>::Frozen;

/// The input of a linear layer, which the backward pass of a low-rank update needs again. The
/// results of RMSNorm and SwiGLU are cheap to compute twice, and keeping them would take half as
/// much memory again.
pub struct Activation<B: Fused> {
    pub value: Matrix<B>,
    again: Arc<dyn Fn() -> Matrix<B::Base> + Send + Sync>,
}

impl<B: Fused> Activation<B> {
    /// Holds on to `value` until the backward pass.
    pub fn kept(value: Matrix<B>) -> Self {
        let kept = B::untracked(value.clone());
        Self { value, again: Arc::new(move || kept.clone()) }
    }
}

/// `x · Wᵀ + bias`, plus the low-rank update. The merged weight is never formed.
pub fn linear<B: Fused>(
    x: &Activation<B>,
    weight: &Frozen<B>,
    lora: Option<&Lora<B>>,
) -> Matrix<B> {
    let (x, again) = (x.value.clone(), x.again.clone());
    let input = B::untracked(x.clone());
    let weight = weight.clone();
    let Some(lora) = lora else {
        let (output, _) = B::Base::linear(input, &weight, None);
        return B::track([x], output, move |grad| {
            [B::Base::linear_backward(grad, &weight, None).input]
        });
    };
    let update = Lora {
        a: B::untracked(lora.a.clone()),
        b: B::untracked(lora.b.clone()),
        scale: lora.scale,
    };
    let (output, reduced) = B::Base::linear(input, &weight, Some(&update));
    let reduced = reduced.expect("an update yields its reduced input");
    B::track([x, lora.a.clone(), lora.b.clone()], output, move |grad| {
        let saved = (&update, again(), reduced.clone());
        let grads = B::Base::linear_backward(grad, &weight, Some(saved));
        let [a, b] = grads.lora.expect("an update yields its gradients");
        [grads.input, a, b]
    })
}

/// See [`Kernels::rms_norm`].
pub fn rms_norm<B: Fused>(
    x: Matrix<B>,
    weight: &Tensor<B::Base, 1>,
    epsilon: f32,
) -> Activation<B> {
    let saved = (B::untracked(x.clone()), weight.clone());
    let (input, weight) = saved.clone();
    let forward = move || B::Base::rms_norm(input.clone(), weight.clone(), epsilon);
    let value = B::track([x], forward(), move |grad| {
        [B::Base::rms_norm_backward(grad, saved.0.clone(), saved.1.clone(), epsilon)]
    });
    Activation { value, again: Arc::new(forward) }
}

/// See [`Kernels::select_rows`].
pub fn select_rows<B: Fused>(x: Matrix<B>, rows: &[u32]) -> Matrix<B> {
    let (shape, output) = (x.dims(), B::Base::select_rows(B::untracked(x.clone()), rows));
    let rows = rows.to_vec();
    B::track([x], output, move |grad| {
        let device = grad.device();
        let zeros = Matrix::zeros(shape, (&device, grad.dtype()));
        [zeros.select_assign(0, Tensor::from_ints(&rows[..], &device), grad, IndexingUpdateOp::Add)]
    })
}

/// See [`Kernels::rope`].
pub fn rope<B: Fused>(x: Matrix<B>, rotation: &Rotation<B::Base>) -> Matrix<B> {
    let rotation = rotation.clone();
    let output = B::Base::rope(B::untracked(x.clone()), &rotation);
    B::track([x], output, move |grad| [B::Base::rope_backward(grad, &rotation)])
}

/// See [`Kernels::swiglu`].
pub fn swiglu<B: Fused>(gate: Matrix<B>, up: Matrix<B>) -> Activation<B> {
    let saved = (B::untracked(gate.clone()), B::untracked(up.clone()));
    let inputs = saved.clone();
    let forward = move || B::Base::swiglu(inputs.0.clone(), inputs.1.clone());
    let value = B::track([gate, up], forward(), move |grad| {
        B::Base::swiglu_backward(grad, saved.0.clone(), saved.1.clone())
    });
    Activation { value, again: Arc::new(forward) }
}

/// See [`Kernels::attention`].
pub fn attention<B: Fused>(qkv: [Matrix<B>; 3], heads: Heads, layout: &Arc<Layout>) -> Matrix<B> {
    let (saved, layout) = (qkv.clone().map(B::untracked), layout.clone());
    let (output, attended) = B::Base::attention(saved.clone(), heads, &layout);
    B::track(qkv, output, move |grad| {
        B::Base::attention_backward(grad, saved.clone(), &attended, heads, &layout)
    })
}

/// Log-probability and entropy of each target, `[targets, 2]`. Gradients flow only through the
/// columns that `derivatives` names.
pub fn score<B: Fused>(
    hidden: Matrix<B>,
    head: &Frozen<B>,
    targets: &[Target],
    derivatives: Derivatives,
) -> Matrix<B> {
    let scores = B::Base::score(B::untracked(hidden.clone()), head, targets, derivatives);
    if derivatives == Derivatives::None {
        return B::constant(scores.values);
    }
    let columns = scores.derivatives;
    B::track([hidden], scores.values, move |grad| {
        let terms = columns
            .iter()
            .enumerate()
            .map(|(column, derivative)| derivative.clone() * grad.clone().narrow(1, column, 1));
        [B::Base::narrowed(terms.reduce(Tensor::add).expect("a derivative was requested"))]
    })
}

/// A scalar of no meaning, whose gradient by `x` is `slope`: where a backward pass starts.
pub fn seed<B: Fused>(x: Matrix<B>, slope: Matrix<B::Base>) -> Matrix<B> {
    let scalar = Tensor::zeros([1, 1], &slope.device());
    B::track([x], scalar, move |_| [slope.clone()])
}
