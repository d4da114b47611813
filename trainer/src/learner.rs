//! What is trained, and its optimizer, on the device. Nothing past this file is generic over the
//! back end.

mod optimizer;
mod pass;
mod value_head;

use std::sync::{Arc, Mutex, PoisonError};

use burn::tensor::{Tensor, TensorData};
use rollcage_kernels::{
    AdapterLayout, Derivatives, Kernels, Matrix, MemoryPeaks, Routing, ops, read,
};
use rollcage_model::{AdapterShape, Table, Transformer};

use self::optimizer::{Optimized, Rates};
use self::pass::TrainingPass;
use self::value_head::ValueHead;
use crate::packing::MicroBatch;
use crate::ranks::Peers;
use crate::{Error, OptimizerSettings};

/// All that an update changes, as flat vectors of the learner's [`Table`].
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

pub(crate) trait Learner: Send + Sync {
    /// The adapter's tensors, and after them any others that are trained.
    fn table(&self) -> &Table;
    /// If the model has experts.
    fn routing(&self) -> Option<Routing>;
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
    /// A collective: every rank's pending gradient becomes the sum of them all.
    fn sum_gradients(&mut self, peers: &mut Peers) -> Result<(), Error>;
    /// A collective: every rank takes the lead's state and reference.
    fn copy_lead(&mut self, peers: &mut Peers) -> Result<(), Error>;
    /// A collective: clips and applies the pending gradient, and returns its norm before clipping.
    /// Changes nothing, and returns `None`, if the gradient or the new weights are not finite.
    fn update(&mut self, rate: f64, peers: &mut Peers) -> Result<Option<f64>, Error>;
    fn updates(&self) -> u64;
    fn parameters(&self) -> Vec<f32>;
    fn state(&self) -> LearnerState;
    fn restore(&mut self, state: LearnerState);
    fn memory_peaks(&self) -> Option<MemoryPeaks>;
}

pub(crate) struct DeviceLearner<K: Kernels> {
    model: Arc<Transformer<K>>,
    layout: Arc<AdapterLayout>,
    table: Table,
    settings: OptimizerSettings,
    value_rate_multiple: f64,
    trained: Optimized<K>,
    reference: Option<Tensor<K, 1>>,
    gradient: Option<Tensor<K, 1>>,
}

fn vector<K: Kernels>(values: Vec<f32>, device: &K::Device) -> Tensor<K, 1> {
    let len = values.len();
    Tensor::from_data(TensorData::new(values, [len]), device)
}

fn outputs<K: Kernels>(
    scores: Matrix<K>,
    hidden: &Matrix<K>,
    head: Option<&ValueHead<K>>,
) -> Vec<Outputs> {
    let values = head.map(|head| head.values(hidden.clone()));
    let values = values.into_iter().flatten().chain(std::iter::repeat(0.0));
    read(scores)
        .as_chunks()
        .0
        .iter()
        .zip(values)
        .map(|(&[logprob, entropy], value)| [logprob, entropy, value])
        .collect()
}

impl<K: Kernels> DeviceLearner<K> {
    /// All its values are zero at first.
    pub(crate) fn new(
        model: Arc<Transformer<K>>,
        shape: &AdapterShape,
        has_value_head: bool,
    ) -> Self {
        let mut table = shape.table();
        if has_value_head {
            value_head::add_to(&mut table, model.architecture().hidden_size);
        }
        let zeros = Tensor::zeros([table.values()], model.device());
        Self {
            layout: shape.layout(model.architecture()),
            model,
            table,
            settings: OptimizerSettings::default(),
            value_rate_multiple: 1.0,
            trained: Optimized {
                parameters: zeros.clone(),
                moments: [zeros.clone(), zeros],
                updates: 0,
            },
            reference: None,
            gradient: None,
        }
    }

    fn value_head(&self) -> Option<ValueHead<K>> {
        ValueHead::of(&self.table, &self.trained.parameters)
    }

    /// With no `parameters`, through the base model.
    fn pass(
        &self,
        batch: &MicroBatch,
        routes: &[u16],
        parameters: Option<&Tensor<K, 1>>,
    ) -> TrainingPass<'_, K> {
        K::release_idle_memory(self.model.device());
        let adapter = parameters.map(|values| K::adapter(&self.layout, values.clone()));
        TrainingPass::new(&self.model, adapter, batch, routes)
    }

    fn forward(
        &self,
        batch: &MicroBatch,
        routes: &[u16],
        parameters: Option<&Tensor<K, 1>>,
    ) -> Vec<Outputs> {
        K::enter(self.model.device(), || {
            let hidden = self.pass(batch, routes, parameters).hidden_states();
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
        let mut head_gradient = None;
        let pass = self.pass(batch, &batch.routes, Some(&self.trained.parameters));
        let gradient = pass.gradient(recompute, |hidden| {
            let states = hidden.clone().inner();
            let scores = ops::score(hidden.clone(), self.model.head(), &batch.targets, derivatives);
            let slopes = slopes(&outputs(scores.clone().inner(), &states, head.as_ref()));
            let by_score = slopes.iter().flat_map(|&[a, b, _]| [a, b]).collect();
            let loss = ops::seed(scores, vector::<K>(by_score, device).reshape([slopes.len(), 2]));
            let Some(head) = head else { return loss };
            let by_value = vector::<K>(slopes.iter().map(|slopes| slopes[2]).collect(), device);
            let (by_hidden, own) = head.backward(states, by_value);
            head_gradient = Some(own);
            loss + ops::seed(hidden, by_hidden)
        });
        match head_gradient {
            Some(of_head) => Tensor::cat(vec![gradient, of_head], 0),
            None => gradient,
        }
    }
}

impl<K: Kernels> Learner for DeviceLearner<K> {
    fn table(&self) -> &Table {
        &self.table
    }

    fn routing(&self) -> Option<Routing> {
        self.model.architecture().routing
    }

    fn configure(&mut self, settings: &OptimizerSettings, value_rate_multiple: f64) {
        self.settings = settings.clone();
        self.value_rate_multiple = value_rate_multiple;
    }

    fn set_reference(&mut self, parameters: Option<Vec<f32>>) {
        self.reference = parameters.map(|values| vector(values, self.model.device()));
    }

    fn outputs(&self, batch: &MicroBatch) -> Vec<Outputs> {
        self.forward(batch, &batch.routes, Some(&self.trained.parameters))
    }

    fn reference_outputs(&self, batch: &MicroBatch) -> Vec<Outputs> {
        // The reference is another policy, whose own routers choose.
        self.forward(batch, &[], self.reference.as_ref())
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

    fn sum_gradients(&mut self, peers: &mut Peers) -> Result<(), Error> {
        let own = self.gradient.take().expect("every rank has run a pass");
        self.gradient = Some(peers.sum(own)?);
        Ok(())
    }

    fn copy_lead(&mut self, peers: &mut Peers) -> Result<(), Error> {
        let Optimized { parameters, moments: [first, second], updates } = &mut self.trained;
        let mut facts = [*updates as f64, f64::from(u8::from(self.reference.is_some()))];
        peers.combine(&mut facts, |lead, _| lead)?;
        let [leads_updates, has_reference] = facts;
        *updates = leads_updates as u64;
        let reference = self.reference.take().unwrap_or_else(|| parameters.clone());
        self.reference = (has_reference > 0.0).then_some(reference);
        for tensor in [parameters, first, second].into_iter().chain(&mut self.reference) {
            *tensor = peers.broadcast(tensor.clone())?;
        }
        Ok(())
    }

    fn update(&mut self, rate: f64, peers: &mut Peers) -> Result<Option<f64>, Error> {
        let Some(gradient) = self.gradient.take() else { return Ok(None) };
        K::release_idle_memory(self.model.device());
        // A GPU adds in no fixed order, and ranks that clipped by norms of their own would drift apart.
        let mut norm = [K::norm(gradient.clone())];
        peers.combine(&mut norm, |lead, _| lead)?;
        let [norm] = norm;
        let of_head = value_head::entries(&self.table).into_iter().flatten();
        let exceptions = of_head.map(|entry| (entry.range.clone(), self.value_rate_multiple));
        let rates = Rates { usual: rate, exceptions: exceptions.collect() };
        let is_applied =
            norm.is_finite() && self.trained.update(gradient, norm, &self.settings, rates);
        Ok(is_applied.then_some(norm))
    }

    fn updates(&self) -> u64 {
        self.trained.updates
    }

    fn parameters(&self) -> Vec<f32> {
        read(self.trained.parameters.clone())
    }

    fn state(&self) -> LearnerState {
        let moments = self.trained.moments.clone().map(read);
        LearnerState { parameters: self.parameters(), moments, updates: self.updates() }
    }

    fn restore(&mut self, state: LearnerState) {
        let device = self.model.device();
        self.trained = Optimized {
            parameters: vector(state.parameters, device),
            moments: state.moments.map(|moment| vector(moment, device)),
            updates: state.updates,
        };
        self.gradient = None;
    }

    fn memory_peaks(&self) -> Option<MemoryPeaks> {
        K::memory_peaks(self.model.device())
    }
}
