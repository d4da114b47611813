//! One version of the parameters, in the form that passes compute with.

use std::sync::Arc;

use burn::tensor::Tensor;
use rollcage_kernels::{AdapterLayout, Kernels, Matrix, read};

use super::block::Block;
use super::pass::TrainingPass;
use super::value_head::ValueHead;
use super::weights::Weights;
use super::{DeviceLearner, Outputs, Tuned};
use crate::Error;
use crate::packing::MicroBatch;
use crate::ranks::Peers;

pub(super) struct Policy<K: Kernels> {
    pub(super) weights: Weights<K>,
    pub(super) adapter: Option<(Arc<AdapterLayout>, Tensor<K, 1>)>,
    pub(super) value_head: Option<ValueHead<K>>,
}

impl<K: Kernels> From<Weights<K>> for Policy<K> {
    fn from(weights: Weights<K>) -> Self {
        Self { weights, adapter: None, value_head: None }
    }
}

impl<K: Kernels> Policy<K> {
    /// The same with no value head, in memory that no update changes.
    pub(super) fn kept(&self) -> Self {
        let adapter = self.adapter.clone().map(|(layout, values)| (layout, values * 1.0));
        Self { adapter, ..self.weights.clone().into() }
    }

    /// The rows take the experts that `routes` name.
    pub(super) fn pass<'a>(&'a self, batch: &'a MicroBatch, routes: &[u16]) -> TrainingPass<'a, K> {
        K::release_idle_memory(self.weights.model.device());
        let adapter =
            self.adapter.as_ref().map(|(layout, values)| K::adapter(layout, values.clone()));
        TrainingPass::new(&self.weights, adapter, batch, routes)
    }

    /// `scores` are what the head has made of `hidden`.
    pub(super) fn read_outputs(&self, scores: Matrix<K>, hidden: &Matrix<K>) -> Vec<Outputs> {
        let values = self.value_head.as_ref().map(|head| head.values(hidden.clone()));
        let values = values.into_iter().flatten().chain(std::iter::repeat(0.0));
        let scores = read(scores);
        let rows = scores.as_chunks().0.iter().zip(values);
        rows.map(|(&[logprob, entropy], value)| [logprob, entropy, value]).collect()
    }

    pub(super) fn outputs(
        &self,
        batch: &MicroBatch,
        routes: &[u16],
        peers: &mut Peers,
    ) -> Result<Vec<Outputs>, Error> {
        let [scores, hidden] = self.pass(batch, routes).scores(peers)?;
        Ok(self.read_outputs(scores, &hidden))
    }
}

impl<K: Kernels> DeviceLearner<K> {
    /// Makes the current policy from the parameters as they are.
    pub(super) fn renew_policy(&mut self, peers: &mut Peers) -> Result<(), Error> {
        K::release_idle_memory(self.model.device());
        let (first, matrices) = self.blocks.split_first().expect("something is trained");
        let first = first.gathered(peers)?;
        let mut policy = match &self.tuned {
            Tuned::Adapter { layout, frozen } => {
                Policy { adapter: Some((layout.clone(), first)), ..frozen.clone().into() }
            }
            Tuned::Whole(_) => {
                let hollow = self.model.with_small(read(first));
                Weights::new(hollow, matrices.iter().map(Block::parameters), self.split).into()
            }
        };
        if let Some(block) = &self.value_head {
            policy.value_head = Some(ValueHead::new(block.gathered(peers)?));
        }
        self.current = Some(policy);
        Ok(())
    }
}
