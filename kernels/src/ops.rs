//! The fused operations, differentiable wherever the back end is.

use std::sync::Arc;

use burn::tensor::Tensor;

use crate::{
    Attention, Derivatives, Fused, Kernels, Matrix, Nonlinearity, Norm, Projection, Recurrence,
    Rotary, Router, Target, Update, gradients,
};

type Frozen<B> = <<B as Fused>::Base as Kernels>::Frozen;
type Batch<B> = <<B as Fused>::Base as Kernels>::Batch;
type Columns<B> = <<B as Fused>::Base as Kernels>::Columns;
type Experts<B> = <<B as Fused>::Base as Kernels>::Experts;
type Choices<B> = <<B as Fused>::Base as Kernels>::Choices;

/// The input of a linear layer, which the backward pass of a low-rank update needs again. The
/// results of RMSNorm and of a gate are cheap to compute twice, and keeping them would take half as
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

    /// Gives the value once more, in a backward pass.
    pub fn again(&self) -> Arc<dyn Fn() -> Matrix<B::Base> + Send + Sync> {
        self.again.clone()
    }
}

fn untracked<B: Fused>(projection: &Projection<B>) -> Projection<B::Base> {
    Projection { values: B::untracked(projection.values.clone()), terms: projection.terms }
}

/// `x · Wᵀ + bias`, plus the low-rank update. The merged weight is never formed. A backward pass
/// leaves the update's gradient in its adapter.
pub fn linear<B: Fused>(
    x: &Activation<B>,
    weight: &Frozen<B>,
    update: Option<Update<B::Base>>,
) -> Projection<B> {
    let input = B::untracked(x.value.clone());
    if !B::TRACKS {
        let Projection { values, terms } = B::Base::project(input, weight, update.as_ref());
        return Projection { values: B::constant(values), terms };
    }
    let (output, reduced) = B::Base::linear(input, weight, update.as_ref());
    let weight = weight.clone();
    let saved = update.zip(reduced).map(|(update, reduced)| (update, x.again.clone(), reduced));
    let tracked = B::track([x.value.clone()], output, move |grad| {
        let update =
            saved.as_ref().map(|(update, input, reduced)| (update, [input(), reduced.clone()]));
        [B::Base::linear_backward(grad, &weight, update)]
    });
    tracked.into()
}

/// Records that `normed` is the RMSNorm of `x`.
fn track_norm<B: Fused>(
    x: Projection<B>,
    normed: Matrix<B::Base>,
    norm: &Norm<B::Base>,
) -> Activation<B> {
    let saved = Arc::new((untracked(&x), norm.clone()));
    let for_backward = saved.clone();
    let value = B::track([x.values], normed, move |grad| {
        let (input, norm) = &*for_backward;
        [B::Base::rms_norm_backward(grad, input.values.clone(), norm)]
    });
    let again = move || {
        let (input, norm) = &*saved;
        B::Base::rms_norm(input.clone(), norm)
    };
    Activation { value, again: Arc::new(again) }
}

/// See [`Kernels::rms_norm`].
pub fn rms_norm<B: Fused>(x: Projection<B>, norm: &Norm<B::Base>) -> Activation<B> {
    let normed = B::Base::rms_norm(untracked(&x), norm);
    track_norm(x, normed, norm)
}

/// See [`Kernels::add`].
pub fn add<B: Fused>(residual: Matrix<B>, branch: Projection<B>) -> Matrix<B> {
    let sum = B::Base::add(B::untracked(residual.clone()), untracked(&branch));
    B::track([residual, branch.values], sum, |grad| [grad.clone(), grad])
}

/// See [`Kernels::add_and_norm`].
pub fn add_and_norm<B: Fused>(
    residual: Matrix<B>,
    branch: Projection<B>,
    norm: &Norm<B::Base>,
) -> (Matrix<B>, Activation<B>) {
    let [sum, normed] =
        B::Base::add_and_norm(B::untracked(residual.clone()), untracked(&branch), norm);
    let sum = B::track([residual, branch.values], sum, |grad| [grad.clone(), grad]);
    (sum.clone(), track_norm(sum.into(), normed, norm))
}

/// See [`Kernels::scaled`].
pub fn scaled<B: Fused>(x: Projection<B>, factor: f32) -> Matrix<B> {
    let output = B::Base::scaled(untracked(&x), factor);
    B::track([x.values], output, move |grad| [B::Base::scaled(grad.into(), factor)])
}

/// See [`Kernels::side_by_side`].
pub fn side_by_side<B: Fused>(left: Projection<B>, right: Projection<B>) -> Matrix<B> {
    let output = B::Base::side_by_side(untracked(&left), untracked(&right));
    let [first, second] = [&left, &right].map(|part| part.values.dims()[1]);
    B::track([left.values, right.values], output, move |grad| {
        [grad.clone().narrow(1, 0, first), grad.narrow(1, first, second)]
    })
}

/// See [`Kernels::pick`].
pub fn pick<B: Fused>(x: Projection<B>, columns: &Columns<B>) -> Matrix<B> {
    let output = B::Base::pick(untracked(&x), columns);
    let columns = columns.clone();
    B::track([x.values], output, move |grad| [B::Base::pick_backward(grad, &columns)])
}

/// See [`Kernels::select_outputs`].
pub fn select_outputs<B: Fused>(x: Matrix<B>, batch: &Batch<B>) -> Matrix<B> {
    let output = B::Base::select_outputs(B::untracked(x.clone()), batch);
    let batch = batch.clone();
    B::track([x], output, move |grad| [B::Base::select_outputs_backward(grad, &batch)])
}

/// See [`Kernels::rotate`].
pub fn rotate<B: Fused>(
    qkv: Projection<B>,
    rotary: &Rotary<B::Base>,
    batch: &Batch<B>,
) -> Matrix<B> {
    let input = untracked(&qkv);
    let saved = rotary.norms.is_some().then(|| input.values.clone());
    let output = B::Base::rotate(input, rotary, batch);
    let rotary = rotary.clone();
    let batch = batch.clone();
    B::track([qkv.values], output, move |grad| {
        [B::Base::rotate_backward(grad, saved.clone(), &rotary, &batch)]
    })
}

/// See [`Kernels::gated`].
pub fn gated<B: Fused>(gate_up: Projection<B>, nonlinearity: Nonlinearity) -> Activation<B> {
    let input = untracked(&gate_up);
    let saved = input.values.clone();
    let forward = move || B::Base::gated(input.clone(), nonlinearity);
    let value = B::track([gate_up.values], forward(), move |grad| {
        [B::Base::gated_backward(grad, saved.clone(), nonlinearity)]
    });
    Activation { value, again: Arc::new(forward) }
}

/// Is shown the gradients of an operation's own weights, in a backward pass.
pub type Watcher<T> = Box<dyn Fn(T) + Send + Sync>;

/// See [`Kernels::attention`].
pub fn attention<B: Fused>(
    qkv: Matrix<B>,
    attention: &Attention<B::Base>,
    batch: &Batch<B>,
    of_sinks: Option<Watcher<Matrix<B::Base>>>,
) -> Matrix<B> {
    let saved = B::untracked(qkv.clone());
    let (output, attended) = <B::Base as Kernels>::attention(saved.clone(), attention, batch);
    let of_sinks = of_sinks.map(|watcher| (watcher, output.clone()));
    let attention = attention.clone();
    let batch = batch.clone();
    B::track([qkv], output, move |grad| {
        if let Some((watcher, output)) = &of_sinks {
            let shares = B::Base::sink_shares(saved.clone(), &attended, &attention, &batch);
            watcher(gradients::of_sinks(grad.clone(), output.clone(), shares, attention.heads));
        }
        [B::Base::attention_backward(grad, saved.clone(), &attended, &attention, &batch)]
    })
}

/// See [`Kernels::recur`]. The watcher gets the gradients of the taps, of the logarithms of the
/// rates, and of the biases.
pub fn recur<B: Fused>(
    qkv: Matrix<B>,
    gates: Matrix<B>,
    layer: &Recurrence<B::Base>,
    batch: &Batch<B>,
    watcher: Option<Watcher<[Matrix<B::Base>; 3]>>,
) -> Matrix<B> {
    let saved = [&qkv, &gates].map(|input| B::untracked(input.clone()));
    let output = B::Base::recur(saved[0].clone(), saved[1].clone(), layer, batch);
    let layer = layer.clone();
    let batch = batch.clone();
    B::track([qkv, gates], output, move |grad| {
        let [qkv, gates] = saved.clone();
        let slopes =
            B::Base::recur_backward(grad, qkv, gates.clone(), &layer, &batch, watcher.is_some());
        if let Some((watcher, taps)) = watcher.as_ref().zip(slopes.taps) {
            let [rates, biases] = gradients::of_decay(slopes.gates.clone(), gates, &layer);
            watcher([taps, rates, biases]);
        }
        [slopes.qkv, slopes.gates]
    })
}

/// See [`Kernels::route`].
pub fn route<B: Fused>(
    logits: Projection<B>,
    router: Router,
    batch: &Batch<B>,
) -> (Choices<B>, Matrix<B>) {
    let input = untracked(&logits);
    let saved = input.values.clone();
    let (choices, shares) = B::Base::route(input, router, batch);
    let made = choices.clone();
    let shares = B::track([logits.values], shares, move |grad| {
        [B::Base::route_backward(grad, saved.clone(), router, &made)]
    });
    (choices, shares)
}

/// See [`Kernels::expert_linear`].
pub fn expert_linear<B: Fused>(
    x: &Activation<B>,
    experts: &Experts<B>,
    choices: &Choices<B>,
    update: Option<Update<B::Base>>,
) -> Matrix<B> {
    let input = B::untracked(x.value.clone());
    let rows = input.dims()[0];
    let (output, reduced) = B::Base::expert_linear(input, experts, choices, update.as_ref());
    let pairs_per_row = output.dims()[0] / rows;
    let experts = experts.clone();
    let choices = choices.clone();
    let saved = update.zip(reduced).map(|(update, reduced)| (update, x.again.clone(), reduced));
    B::track([x.value.clone()], output, move |grad| {
        let update =
            saved.as_ref().map(|(update, input, reduced)| (update, [input(), reduced.clone()]));
        let by_pairs = B::Base::expert_linear_backward(grad, &experts, &choices, update);
        if pairs_per_row == 1 {
            return [by_pairs];
        }
        let ones = Tensor::ones([rows, pairs_per_row], &by_pairs.device());
        [B::Base::mix(by_pairs, ones)]
    })
}

/// See [`Kernels::mix`].
pub fn mix<B: Fused>(pairs: Matrix<B>, shares: Matrix<B>) -> Matrix<B> {
    let saved_pairs = B::untracked(pairs.clone());
    let saved_shares = B::untracked(shares.clone());
    let output = B::Base::mix(saved_pairs.clone(), saved_shares.clone());
    B::track([pairs, shares], output, move |grad| {
        B::Base::mix_backward(grad, saved_pairs.clone(), saved_shares.clone())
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

/// `x` itself. A backward pass shows its gradient to `watcher` on the way.
pub fn watch<B: Fused>(
    x: Matrix<B>,
    watcher: impl Fn(Matrix<B::Base>) + Send + Sync + 'static,
) -> Matrix<B> {
    let value = B::untracked(x.clone());
    B::track([x], value, move |grad| {
        watcher(grad.clone());
        [grad]
    })
}

/// A scalar of no meaning, whose gradient by `x` is `slope`: where a backward pass starts.
pub fn seed<B: Fused>(x: Matrix<B>, slope: Matrix<B::Base>) -> Matrix<B> {
    let scalar = Tensor::zeros([1, 1], &slope.device());
    B::track([x], scalar, move |_| [slope.clone()])
}
