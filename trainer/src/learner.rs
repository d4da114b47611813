//! The adapter and its optimizer, on the device. Nothing past this file is generic over the back end.

mod pass;

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use burn::optim::{AdamW, AdamWConfig, AdamWState, AdaptiveMomentumState, SimpleOptimizer};
use burn::tensor::{DType, Tensor, TensorData};
use rollcage_kernels::{AdapterLayout, Derivatives, Kernels, Matrix, MemoryPeaks, ops, read};
use rollcage_model::{AdapterShape, Transformer};

use self::pass::TrainingPass;
use crate::OptimizerSettings;
use crate::packing::MicroBatch;

/// All that an update changes, as flat vectors of one length. A value head's weights and then its
/// bias come after the adapter's values.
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

/// A target's log-probability, entropy and value, or the loss's derivatives by them.
pub(crate) type Outputs = [f32; 3];
pub(crate) type Slopes<'a> = dyn FnMut(&[Outputs]) -> Vec<Outputs> + Send + 'a;

pub(crate) trait Learner: Send {
    /// Changes the optimizer's settings, and not its state.
    fn configure(&mut self, settings: &OptimizerSettings, value_rate_multiple: f64);
    /// `None` is the base model.
    fn set_reference(&mut self, parameters: Option<Vec<f32>>);
    /// With no gradient.
    fn outputs(&self, batch: &MicroBatch) -> Vec<Outputs>;
    fn reference_outputs(&self, batch: &MicroBatch) -> Vec<Outputs>;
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
    /// Replaces the pending gradient.
    fn set_gradient(&mut self, gradient: Vec<f32>);
    /// Leaves the optimizer's state as it is.
    fn set_parameters(&mut self, parameters: Vec<f32>);
    /// Clips and applies the pending gradient, and returns its norm before clipping. Changes
    /// nothing, and returns `None`, if the gradient or the new weights are not finite.
    fn update(&mut self, rate: f64) -> Option<f64>;
    fn updates(&self) -> u64;
    fn parameters(&self) -> Vec<f32>;
    fn state(&self) -> LearnerState;
    fn restore(&mut self, state: LearnerState);
    fn memory_peaks(&self) -> Option<MemoryPeaks>;
}

pub(crate) struct DeviceLearner<K: Kernels> {
    model: Arc<Transformer<K>>,
    layout: Arc<AdapterLayout>,
    optimizer: AdamW,
    max_grad_norm: f64,
    value_rate_multiple: f64,
    reference: Option<Tensor<K, 1>>,
    parameters: Tensor<K, 1>,
    momentum: AdaptiveMomentumState<K, 1>,
    gradient: Option<Tensor<K, 1>>,
}

fn vector<K: Kernels>(values: Vec<f32>, device: &K::Device) -> Tensor<K, 1> {
    let len = values.len();
    Tensor::from_data(TensorData::new(values, [len]), device)
}

/// A linear map of the last hidden state.
struct ValueHead<K: Kernels> {
    /// `[1, hidden_size]`
    weights: Matrix<K>,
    /// `[1, 1]`
    bias: Matrix<K>,
}

fn outputs<K: Kernels>(
    scores: Matrix<K>,
    hidden: &Matrix<K>,
    head: Option<&ValueHead<K>>,
) -> Vec<Outputs> {
    let values = head.map(|head| {
        read(
            (hidden.clone().cast(DType::F32) * head.weights.clone()).sum_dim(1) + head.bias.clone(),
        )
    });
    let values = values.into_iter().flatten().chain(std::iter::repeat(0.0));
    read(scores)
        .as_chunks()
        .0
        .iter()
        .zip(values)
        .map(|(&[logprob, entropy], value)| [logprob, entropy, value])
        .collect()
}

fn adamw(settings: &OptimizerSettings) -> AdamW {
    AdamWConfig::new()
        .with_beta_1(settings.betas[0] as f32)
        .with_beta_2(settings.betas[1] as f32)
        .with_epsilon(settings.epsilon as f32)
        .with_weight_decay(settings.weight_decay as f32)
        .build()
}

impl<K: Kernels> DeviceLearner<K> {
    /// Holds no values until [`Learner::restore`].
    pub(crate) fn new(model: Arc<Transformer<K>>, shape: AdapterShape) -> Self {
        let (settings, parameters) =
            (OptimizerSettings::default(), Tensor::zeros([1], model.device()));
        Self {
            layout: shape.layout(model.architecture()),
            model,
            optimizer: adamw(&settings),
            max_grad_norm: settings.max_grad_norm,
            value_rate_multiple: 1.0,
            reference: None,
            momentum: AdaptiveMomentumState::new(0, parameters.clone(), parameters.clone()),
            parameters,
            gradient: None,
        }
    }

    /// Where the value head is in the flat vector, if there is one.
    fn head_range(&self) -> Option<Range<usize>> {
        Some(self.layout.parameters()..self.parameters.dims()[0]).filter(|range| !range.is_empty())
    }

    fn value_head(&self) -> Option<ValueHead<K>> {
        let Range { start, end } = self.head_range()?;
        let part = |range: Range<usize>| self.parameters.clone().slice([range]).unsqueeze();
        Some(ValueHead { weights: part(start..end - 1), bias: part(end - 1..end) })
    }

    /// With no `parameters`, through the base model.
    fn pass(&self, batch: &MicroBatch, parameters: Option<&Tensor<K, 1>>) -> TrainingPass<'_, K> {
        K::release_idle_memory(self.model.device());
        let adapter = parameters.map(|values| K::adapter(&self.layout, values.clone()));
        TrainingPass::new(&self.model, adapter, batch)
    }

    fn forward(&self, batch: &MicroBatch, parameters: Option<&Tensor<K, 1>>) -> Vec<Outputs> {
        K::enter(self.model.device(), || {
            let hidden = self.pass(batch, parameters).hidden_states();
            let head = self.model.head();
            let scores = ops::score::<K>(hidden.clone(), head, &batch.targets, Derivatives::None);
            outputs(scores, &hidden, self.value_head().as_ref())
        })
    }

    fn gradient_of(
        &self,
        batch: &MicroBatch,
        derivatives: Derivatives,
        recompute: bool,
        slopes: &mut Slopes,
    ) -> Tensor<K, 1> {
        let device = self.model.device();
        let head = self.value_head();
        let mut head_gradient = Vec::new();
        let gradient = self.pass(batch, Some(&self.parameters)).gradient(recompute, |hidden| {
            let states = hidden.clone().inner();
            let scores = ops::score(hidden.clone(), self.model.head(), &batch.targets, derivatives);
            let slopes = slopes(&outputs(scores.clone().inner(), &states, head.as_ref()));
            let by_score = slopes.iter().flat_map(|&[a, b, _]| [a, b]).collect();
            let loss = ops::seed(scores, vector::<K>(by_score, device).reshape([slopes.len(), 2]));
            let Some(head) = head else { return loss };
            let by_value = vector::<K>(slopes.iter().map(|slopes| slopes[2]).collect(), device);
            let column: Matrix<K> = by_value.clone().unsqueeze_dim(1);
            head_gradient = vec![
                (states.cast(DType::F32) * column.clone()).sum_dim(0).flatten(0, 1),
                by_value.sum(),
            ];
            loss + ops::seed(hidden, K::narrowed(column * head.weights))
        });
        if head_gradient.is_empty() {
            return gradient;
        }
        Tensor::cat([vec![gradient], head_gradient].concat(), 0)
    }
}

impl<K: Kernels> Learner for DeviceLearner<K> {
    fn configure(&mut self, settings: &OptimizerSettings, value_rate_multiple: f64) {
        (self.optimizer, self.max_grad_norm) = (adamw(settings), settings.max_grad_norm);
        self.value_rate_multiple = value_rate_multiple;
    }

    fn set_reference(&mut self, parameters: Option<Vec<f32>>) {
        self.reference = parameters.map(|values| vector(values, self.model.device()));
    }

    fn outputs(&self, batch: &MicroBatch) -> Vec<Outputs> {
        self.forward(batch, Some(&self.parameters))
    }

    fn reference_outputs(&self, batch: &MicroBatch) -> Vec<Outputs> {
        self.forward(batch, self.reference.as_ref())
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
        let pass = || self.gradient_of(batch, derivatives, recompute, slopes);
        let gradient = K::enter(self.model.device(), pass);
        self.gradient = Some(match self.gradient.take() {
            Some(sum) => sum + gradient,
            None => gradient,
        });
    }

    fn take_gradient(&mut self) -> Option<Vec<f32>> {
        self.gradient.take().map(read)
    }

    fn set_gradient(&mut self, gradient: Vec<f32>) {
        self.gradient = Some(vector(gradient, self.model.device()));
    }

    fn set_parameters(&mut self, parameters: Vec<f32>) {
        self.parameters = vector(parameters, self.model.device());
    }

    fn update(&mut self, rate: f64) -> Option<f64> {
        let gradient = self.gradient.take()?;
        K::release_idle_memory(self.model.device());
        let length = Some(K::norm(gradient.clone())).filter(|length| length.is_finite())?;
        let clipped = gradient * (self.max_grad_norm / (length + 1e-6)).min(1.0);
        let state = AdamWState::new(self.momentum.clone());
        let (mut parameters, state) =
            self.optimizer.step(rate, self.parameters.clone(), clipped, Some(state));
        if let Some(head) = self.head_range() {
            // An AdamW step is linear in its rate.
            let [old, new] =
                [&self.parameters, &parameters].map(|flat| flat.clone().slice([head.clone()]));
            parameters = parameters
                .slice_assign([head], (new - old.clone()) * self.value_rate_multiple + old);
        }
        K::norm(parameters.clone()).is_finite().then_some(())?;
        (self.parameters, self.momentum) = (parameters, state?.momentum);
        Some(length)
    }

    fn updates(&self) -> u64 {
        self.momentum.time as u64
    }

    fn parameters(&self) -> Vec<f32> {
        read(self.parameters.clone())
    }

    fn state(&self) -> LearnerState {
        let moments =
            [&self.momentum.moment_1, &self.momentum.moment_2].map(|moment| read(moment.clone()));
        LearnerState { parameters: self.parameters(), moments, updates: self.updates() }
    }

    fn restore(&mut self, state: LearnerState) {
        let device = self.model.device();
        let [first, second] = state.moments.map(|moment| vector(moment, device));
        self.parameters = vector(state.parameters, device);
        self.momentum = AdaptiveMomentumState::new(state.updates as usize, first, second);
        self.gradient = None;
    }

    fn memory_peaks(&self) -> Option<MemoryPeaks> {
        K::memory_peaks(self.model.device())
    }
}
