//! What is trained, and its optimizer, on the device. Nothing past this file is generic over the
//! back end.
//!
//! - A `block` is this rank's shard of a part of the table, which the `optimizer` changes.
//! - A `policy` is a version of the parameters, in the form that a `pass` computes with. Its `weights`
//!   are whole, or are gathered from the ranks layer by layer.
//! - `gradient` takes what the passes leave to the blocks.

mod block;
mod gradient;
mod optimizer;
mod pass;
mod policy;
#[cfg(test)]
mod testing;
mod value_head;
mod weights;

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use burn::tensor::Tensor;
use rollcage_kernels::{AdapterLayout, Derivatives, Kernels, MemoryPeaks, Routing, read};
use rollcage_model::whole::Shared;
use rollcage_model::{Adapter, ModelTable, Transformer, WeightGradients, WeightReader};

use self::block::Block;
use self::policy::Policy;
use self::weights::Weights;
use crate::packing::MicroBatch;
use crate::ranks::{Operation, Peers, Split};
use crate::trainee::Trainee;
use crate::{Error, OptimizerSettings};

/// A target's log-probability, entropy and value, or the loss's derivatives by them.
pub(crate) type Outputs = [f32; 3];
pub(crate) type Slopes<'a> = dyn FnMut(&[Outputs]) -> Vec<Outputs> + Send + 'a;

/// A method that takes `peers` is a collective. A `column` is one of [`rollcage_model::saved::COLUMNS`].
pub(crate) trait Learner: Send + Sync {
    /// If the model has experts.
    fn routing(&self) -> Option<Routing>;
    fn is_sharded(&self) -> bool;
    /// Changes the optimizer's settings, and not its state.
    fn configure(&mut self, settings: &OptimizerSettings, value_rate_multiple: f64);
    fn memory_peaks(&self) -> Option<MemoryPeaks>;

    /// With no gradient.
    fn outputs(&self, batch: &MicroBatch, peers: &mut Peers) -> Result<Vec<Outputs>, Error>;
    fn reference_outputs(
        &self,
        batch: &MicroBatch,
        peers: &mut Peers,
    ) -> Result<Vec<Outputs>, Error>;
    /// Adds a micro-batch's gradient to the pending one.
    fn accumulate(
        &mut self,
        batch: &MicroBatch,
        derivatives: Derivatives,
        recompute: bool,
        slopes: &mut Slopes,
        peers: &mut Peers,
    ) -> Result<(), Error>;
    /// The pending gradient becomes the sum of all the ranks'.
    fn sum_gradients(&mut self, peers: &mut Peers) -> Result<(), Error>;
    fn forget_gradient(&mut self);
    /// Clips and applies the summed gradient, and returns its norm before clipping. Changes nothing,
    /// and returns `None`, if the gradient or the new weights would not be finite.
    fn update(&mut self, rate: f64, peers: &mut Peers) -> Result<Option<f64>, Error>;
    fn updates(&self) -> u64;

    /// The places in the table that this rank has, block by block. Some may be empty.
    fn shares(&self) -> Vec<Range<usize>>;
    /// The bytes of some places of one share, in f32.
    fn saved(&self, column: usize, places: Range<usize>) -> Vec<u8>;
    /// Shows `reader` some of a matrix's parameters in the type that passes compute with.
    fn show_stored(&self, places: Range<usize>, reader: &mut dyn FnMut(&[u8]));
    /// Whether that type has 16 bits.
    fn stores_bf16(&self) -> bool;
    /// Replaces all of a share. Passes have to wait for [`Self::settle`].
    fn put(&mut self, column: usize, share: usize, values: Vec<f32>);
    /// Unless it is sharded, every rank takes the lead's state. With no `updates`, the optimizer is new.
    fn settle(&mut self, updates: u64, peers: &mut Peers) -> Result<(), Error>;
    /// The reference becomes the weights as they are now. If not, it is the model with no adapter.
    fn set_reference(&mut self, is_current: bool);
    /// All of an adapter's values, if one is trained.
    fn adapter(&self) -> Option<Vec<f32>>;
    /// The weights that passes compute with, for a worker on the same device.
    fn shared(&self) -> Shared;
}

impl dyn Learner + '_ {
    /// Puts in its shares of `adapter`, or with none, of the weights in the model's files.
    pub(crate) fn put_start(
        &mut self,
        trainee: &Trainee,
        adapter: Option<Adapter>,
    ) -> Result<(), Error> {
        let table = ModelTable::new(&trainee.files.architecture);
        let reader =
            adapter.is_none().then(|| WeightReader::new(&trainee.files, &table)).transpose()?;
        for (index, share) in self.shares().into_iter().enumerate() {
            let is_of_policy = index < trainee.blocks.len();
            let values = match (&adapter, &reader) {
                (Some(adapter), _) if is_of_policy => adapter.values[share].into(),
                (_, Some(reader)) if is_of_policy => reader.read(share)?,
                // A value head that starts at zero leaves the first advantages to the rewards.
                _ => vec![0.0; share.len()],
            };
            self.put(0, index, values);
        }
        Ok(())
    }
}

enum Tuned<K: Kernels> {
    Adapter { layout: Arc<AdapterLayout>, frozen: Weights<K> },
    Whole(WeightGradients<K>),
}

pub(crate) struct DeviceLearner<K: Kernels> {
    /// It is hollow.
    model: Transformer<K>,
    tuned: Tuned<K>,
    split: Split,
    /// An adapter, or a model's small tensors and then each of its matrices.
    blocks: Vec<Block<K>>,
    value_head: Option<Block<K>>,
    updates: u64,
    settings: OptimizerSettings,
    value_rate_multiple: f64,
    /// Absent while the parameters are being changed.
    current: Option<Policy<K>>,
    reference: Option<Policy<K>>,
}

impl<K: Kernels> DeviceLearner<K> {
    /// `model` may be hollow, unless an adapter is trained and `split` is whole.
    pub(crate) fn new(
        model: &Transformer<K>,
        trainee: &Trainee,
        split: Split,
    ) -> Result<Self, Error> {
        let tuned = match &trainee.shape {
            Some(shape) => Tuned::Adapter {
                layout: shape.layout(model.architecture()),
                frozen: Weights::frozen(model, split)?,
            },
            None => Tuned::Whole(WeightGradients::new(model)),
        };
        let block = |range: &Range<usize>| Block::new(range.clone(), split, model.device());
        Ok(Self {
            model: model.hollowed(),
            tuned,
            split,
            blocks: trainee.blocks.iter().map(block).collect(),
            value_head: trainee.value_head.as_ref().map(block),
            updates: 0,
            settings: OptimizerSettings::default(),
            value_rate_multiple: 1.0,
            current: None,
            reference: None,
        })
    }

    fn all_blocks(&self) -> impl Iterator<Item = &Block<K>> {
        self.blocks.iter().chain(&self.value_head)
    }

    fn all_blocks_mut(&mut self) -> impl Iterator<Item = &mut Block<K>> {
        self.blocks.iter_mut().chain(&mut self.value_head)
    }

    fn slice(&self, column: usize, places: Range<usize>) -> Tensor<K, 1> {
        let block = self.all_blocks().find(|block| block.share().contains(&places.start));
        block.expect("the places are this rank's").slice(column, places)
    }

    fn current(&self) -> &Policy<K> {
        self.current.as_ref().expect("the parameters have been settled")
    }
}

impl<K: Kernels> Learner for DeviceLearner<K> {
    fn routing(&self) -> Option<Routing> {
        self.model.architecture().routing
    }

    fn is_sharded(&self) -> bool {
        !self.split.is_whole()
    }

    fn configure(&mut self, settings: &OptimizerSettings, value_rate_multiple: f64) {
        self.settings = settings.clone();
        self.value_rate_multiple = value_rate_multiple;
    }

    fn memory_peaks(&self) -> Option<MemoryPeaks> {
        K::memory_peaks(self.model.device())
    }

    fn outputs(&self, batch: &MicroBatch, peers: &mut Peers) -> Result<Vec<Outputs>, Error> {
        K::enter(self.model.device(), || self.current().outputs(batch, &batch.routes, peers))
    }

    fn reference_outputs(
        &self,
        batch: &MicroBatch,
        peers: &mut Peers,
    ) -> Result<Vec<Outputs>, Error> {
        let reference = self.reference.as_ref().expect("a phase with a penalty has a reference");
        // The reference is another policy, whose own routers choose.
        K::enter(self.model.device(), || reference.outputs(batch, &[], peers))
    }

    fn accumulate(
        &mut self,
        batch: &MicroBatch,
        derivatives: Derivatives,
        recompute: bool,
        slopes: &mut Slopes,
        peers: &mut Peers,
    ) -> Result<(), Error> {
        // burn holds a global lock during a backward pass. A pool thread that waits inside one
        // picks up other work, which therefore must never be a second learner's pass.
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
        let device = self.model.device().clone();
        K::enter(&device, || self.add_gradient(batch, derivatives, recompute, slopes, peers))
    }

    fn sum_gradients(&mut self, peers: &mut Peers) -> Result<(), Error> {
        self.collect_gradients();
        self.all_blocks_mut().try_for_each(|block| block.sum_gradient(peers))
    }

    fn forget_gradient(&mut self) {
        self.collect_gradients();
        self.all_blocks_mut().for_each(Block::forget_gradient);
    }

    fn update(&mut self, rate: f64, peers: &mut Peers) -> Result<Option<f64>, Error> {
        let device = self.model.device().clone();
        let norm = K::enter(&device, || self.step(rate, peers));
        self.all_blocks_mut().for_each(Block::forget_gradient);
        norm
    }

    fn updates(&self) -> u64 {
        self.updates
    }

    fn shares(&self) -> Vec<Range<usize>> {
        self.all_blocks().map(Block::share).collect()
    }

    fn saved(&self, column: usize, places: Range<usize>) -> Vec<u8> {
        K::with_bytes(self.slice(column, places), <[u8]>::to_vec)
    }

    fn show_stored(&self, places: Range<usize>, reader: &mut dyn FnMut(&[u8])) {
        K::with_bytes(K::stored(self.slice(0, places)), reader);
    }

    fn stores_bf16(&self) -> bool {
        K::stored_bytes() == 2
    }

    fn put(&mut self, column: usize, share: usize, values: Vec<f32>) {
        self.current = None;
        self.all_blocks_mut().nth(share).expect("there is such a share").put(column, values);
    }

    fn settle(&mut self, updates: u64, peers: &mut Peers) -> Result<(), Error> {
        self.current = None;
        self.updates = updates;
        self.forget_gradient();
        let is_copied = !self.is_sharded();
        for block in self.all_blocks_mut() {
            if updates == 0 {
                block.forget_moments();
            }
            let columns = block.columns.iter_mut().take(if updates == 0 { 1 } else { 3 });
            for column in columns.filter(|_| is_copied) {
                *column = peers.collective(Operation::Broadcast, column.clone())?;
            }
        }
        let device = self.model.device().clone();
        K::enter(&device, || self.renew_policy(peers))
    }

    fn set_reference(&mut self, is_current: bool) {
        self.reference = match &self.tuned {
            _ if is_current => Some(self.current().kept()),
            Tuned::Adapter { frozen, .. } => Some(frozen.clone().into()),
            Tuned::Whole(_) => None,
        };
    }

    fn adapter(&self) -> Option<Vec<f32>> {
        self.current().adapter.as_ref().map(|(_, values)| read(values.clone()))
    }

    fn shared(&self) -> Shared {
        Arc::new(self.current().weights.model.clone())
    }
}
