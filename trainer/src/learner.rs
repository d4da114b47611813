//! The adapter and its optimizer, on the device. Nothing past this file is generic over the back end.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use burn::backend::Autodiff;
use burn::optim::{AdamW, AdamWConfig, AdamWState, AdaptiveMomentumState, SimpleOptimizer};
use burn::tensor::{Tensor, TensorData};
use rollcage_kernels::{Derivatives, Fused, Kernels, Matrix, Rotation, ops};
use rollcage_model::{AdapterShape, LayerLora, Transformer};

use crate::OptimizerSettings;
use crate::packing::MicroBatch;

/// All that an update changes, as flat vectors of one length.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LearnerState {
    pub(crate) parameters: Vec<f32>,
    pub(crate) moments: [Vec<f32>; 2],
    pub(crate) updates: u64,
}

impl LearnerState {
    pub(crate) fn new(parameters: Vec<f32>) -> Self {
        Self { moments: [(); 2].map(|()| vec![0.0; parameters.len()]), parameters, updates: 0 }
    }
}

/// From each target's log-probability and entropy to the loss's derivatives by them.
pub(crate) type Slopes<'a> = dyn FnMut(&[[f32; 2]]) -> Vec<[f32; 2]> + Send + 'a;

pub(crate) trait Learner: Send {
    /// Each target's log-probability and entropy under the base model.
    fn reference_scores(&self, batch: &MicroBatch) -> Vec<[f32; 2]>;
    /// Adds a micro-batch's gradient to the pending one.
    fn accumulate(
        &mut self,
        batch: &MicroBatch,
        derivatives: Derivatives,
        recompute: bool,
        slopes: &mut Slopes,
    );
    /// Forgets the pending gradient, and returns it.
    fn take_gradient(&mut self) -> Option<Vec<f32>>;
    /// Clips and applies the pending gradient, and returns its norm before clipping. Changes
    /// nothing, and returns `None`, if the gradient or the new weights are not finite.
    fn update(&mut self, rate: f64) -> Option<f64>;
    fn updates(&self) -> u64;
    fn parameters(&self) -> Vec<f32>;
    fn state(&self) -> LearnerState;
    fn restore(&mut self, state: LearnerState);
}

pub(crate) struct DeviceLearner<K: Kernels> {
    model: Arc<Transformer<K>>,
    shape: AdapterShape,
    optimizer: AdamW,
    max_grad_norm: f64,
    parameters: Tensor<K, 1>,
    momentum: AdaptiveMomentumState<K, 1>,
    gradient: Option<Tensor<K, 1>>,
}

fn vector<K: Kernels>(values: Vec<f32>, device: &K::Device) -> Tensor<K, 1> {
    let len = values.len();
    Tensor::from_data(TensorData::new(values, [len]), device)
}

fn floats<K: Kernels, const D: usize>(tensor: Tensor<K, D>) -> Vec<f32> {
    tensor.into_data().convert::<f32>().into_vec().expect("the data was converted to f32")
}

fn pairs<K: Kernels>(scores: Matrix<K>) -> Vec<[f32; 2]> {
    floats(scores).as_chunks().0.to_vec()
}

fn norm<K: Kernels>(vector: &Tensor<K, 1>) -> f64 {
    f64::from(floats(vector.clone().square().sum())[0]).sqrt()
}

/// One micro-batch on its way through the model.
struct Pass<'a, K: Kernels> {
    model: &'a Transformer<K>,
    batch: &'a MicroBatch,
    rotation: Rotation<K>,
}

impl<'a, K: Kernels> Pass<'a, K> {
    fn new(model: &'a Transformer<K>, batch: &'a MicroBatch) -> Self {
        Self { model, batch, rotation: model.rotation(batch.layout.positions()) }
    }

    fn layer<B: Fused<Base = K, Device = K::Device>>(
        &self,
        index: usize,
        hidden: Matrix<B>,
        lora: &LayerLora<B>,
    ) -> Matrix<B> {
        let attend = |qkv| ops::attention(qkv, self.model.architecture().heads, &self.batch.layout);
        self.model.layer(index, hidden, lora, &self.rotation, &self.batch.target_rows, attend)
    }

    /// Runs `layers` under autodiff, and back from the scalar that `loss` makes of their output.
    /// Returns the gradients of their input and of their adapter matrices.
    fn differentiate(
        &self,
        layers: Range<usize>,
        input: Matrix<K>,
        loras: &[LayerLora<K>],
        loss: impl FnOnce(Matrix<Autodiff<K>>) -> Tensor<Autodiff<K>, 1>,
    ) -> (Matrix<K>, Vec<Tensor<K, 1>>) {
        let leaf = |matrix: Matrix<K>| Matrix::<Autodiff<K>>::from_inner(matrix).require_grad();
        let input = leaf(input);
        let leaves: Vec<_> = loras[layers.clone()].iter().map(|lora| lora.map(leaf)).collect();
        let output = layers
            .zip(&leaves)
            .fold(input.clone(), |hidden, (index, lora)| self.layer(index, hidden, lora));
        let grads = loss(output).backward();
        let grad =
            |leaf: &Matrix<Autodiff<K>>| leaf.grad(&grads).expect("every leaf reaches the loss");
        (
            grad(&input),
            leaves
                .iter()
                .flat_map(LayerLora::matrices)
                .map(|leaf| grad(leaf).flatten(0, 1))
                .collect(),
        )
    }
}

impl<K: Kernels> DeviceLearner<K> {
    /// Holds no values until [`Learner::restore`].
    pub(crate) fn new(
        model: Arc<Transformer<K>>,
        shape: AdapterShape,
        settings: &OptimizerSettings,
    ) -> Self {
        let optimizer = AdamWConfig::new()
            .with_beta_1(settings.betas[0] as f32)
            .with_beta_2(settings.betas[1] as f32)
            .with_epsilon(settings.epsilon as f32)
            .with_weight_decay(settings.weight_decay as f32)
            .build();
        let parameters = Tensor::zeros([1], model.device());
        let momentum = AdaptiveMomentumState::new(0, parameters.clone(), parameters.clone());
        Self {
            model,
            shape,
            optimizer,
            max_grad_norm: settings.max_grad_norm,
            parameters,
            momentum,
            gradient: None,
        }
    }

    /// With `recompute`, only one layer's graph exists at a time: burn cannot start a backward pass
    /// inside another, so the layers are chained from outside.
    fn gradient_of(
        &self,
        batch: &MicroBatch,
        derivatives: Derivatives,
        recompute: bool,
        slopes: &mut Slopes,
    ) -> Tensor<K, 1> {
        let (pass, loras) = (Pass::new(&self.model, batch), self.shape.unflatten(&self.parameters));
        let untracked = if recompute { loras.len() - 1 } else { 0 };
        let (mut hidden, mut inputs) = (self.model.embed(&batch.tokens), Vec::new());
        for (index, lora) in loras[..untracked].iter().enumerate() {
            inputs.push(hidden.clone());
            hidden = pass.layer::<K>(index, hidden, lora);
        }
        let (mut upstream, last) =
            pass.differentiate(untracked..loras.len(), hidden, &loras, |hidden| {
                let scores = ops::score(hidden, self.model.head(), &batch.targets, derivatives);
                let slopes = slopes(&pairs(scores.clone().inner())).into_flattened();
                let slopes = vector::<K>(slopes, self.model.device()).reshape(scores.dims());
                (scores * Tensor::from_inner(slopes)).sum()
            });
        let mut parts = vec![last];
        while let Some(input) = inputs.pop() {
            let (index, seed) = (inputs.len(), Tensor::from_inner(upstream));
            let (below, grads) =
                pass.differentiate(index..index + 1, input, &loras, |output| (output * seed).sum());
            upstream = below;
            parts.push(grads);
        }
        Tensor::cat(parts.into_iter().rev().flatten().collect(), 0)
    }
}

impl<K: Kernels> Learner for DeviceLearner<K> {
    fn reference_scores(&self, batch: &MicroBatch) -> Vec<[f32; 2]> {
        K::enter(|| {
            let (pass, base) = (Pass::new(&self.model, batch), LayerLora::default());
            let layers = 0..self.model.architecture().layers;
            let hidden = layers.fold(self.model.embed(&batch.tokens), |hidden, index| {
                pass.layer::<K>(index, hidden, &base)
            });
            pairs(ops::score::<K>(hidden, self.model.head(), &batch.targets, Derivatives::None))
        })
    }

    fn accumulate(
        &mut self,
        batch: &MicroBatch,
        derivatives: Derivatives,
        recompute: bool,
        slopes: &mut Slopes,
    ) {
        // burn holds a global lock during a backward pass. A pool thread that waits inside one
        // picks up other work, which therefore must never be a second learner's pass.
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
        let gradient = K::enter(|| self.gradient_of(batch, derivatives, recompute, slopes));
        self.gradient = Some(match self.gradient.take() {
            Some(sum) => sum + gradient,
            None => gradient,
        });
    }

    fn take_gradient(&mut self) -> Option<Vec<f32>> {
        self.gradient.take().map(floats)
    }

    fn update(&mut self, rate: f64) -> Option<f64> {
        let gradient = self.gradient.take()?;
        let length = Some(norm(&gradient)).filter(|length| length.is_finite())?;
        let clipped = gradient * (self.max_grad_norm / (length + 1e-6)).min(1.0);
        let state = AdamWState::new(self.momentum.clone());
        let (parameters, state) =
            self.optimizer.step(rate, self.parameters.clone(), clipped, Some(state));
        norm(&parameters).is_finite().then_some(())?;
        (self.parameters, self.momentum) = (parameters, state?.momentum);
        Some(length)
    }

    fn updates(&self) -> u64 {
        self.momentum.time as u64
    }

    fn parameters(&self) -> Vec<f32> {
        floats(self.parameters.clone())
    }

    fn state(&self) -> LearnerState {
        let moments =
            [&self.momentum.moment_1, &self.momentum.moment_2].map(|moment| floats(moment.clone()));
        LearnerState { parameters: self.parameters(), moments, updates: self.updates() }
    }

    fn restore(&mut self, state: LearnerState) {
        let device = self.model.device();
        let [first, second] = state.moments.map(|moment| vector(moment, device));
        self.parameters = vector(state.parameters, device);
        self.momentum = AdaptiveMomentumState::new(state.updates as usize, first, second);
        self.gradient = None;
    }
}
