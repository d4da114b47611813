//! One rank's shard of a block of the table: its values, their moments and their gradient.

use std::ops::Range;

use burn::tensor::{Tensor, TensorData};
use rollcage_kernels::{AdamW, Kernels, Optimized};

use crate::Error;
use crate::ranks::{Operation, Peers, Pending, Split};

/// `values`, and then zeros up to `len`.
pub(super) fn vector<K: Kernels>(
    mut values: Vec<f32>,
    len: usize,
    device: &K::Device,
) -> Tensor<K, 1> {
    values.resize(len, 0.0);
    Tensor::from_data(TensorData::new(values, [len]), device)
}

fn add_to<K: Kernels>(sum: &mut Option<Tensor<K, 1>>, more: Tensor<K, 1>) {
    *sum = Some(match sum.take() {
        Some(earlier) => earlier + more,
        None => more,
    });
}

pub(super) struct Block<K: Kernels> {
    pub(super) range: Range<usize>,
    split: Split,
    /// The parameters and their two moments.
    pub(super) columns: [Tensor<K, 1>; 3],
    /// Of all the block, from this rank's passes alone.
    local_gradient: Option<Tensor<K, 1>>,
    /// Of the shard, from all the ranks' passes.
    pub(super) gradient: Option<Tensor<K, 1>>,
}

impl<K: Kernels> Block<K> {
    pub(super) fn new(range: Range<usize>, split: Split, device: &K::Device) -> Self {
        let columns = [(); 3].map(|()| Tensor::zeros([split.shard_len(&range)], device));
        Self { range, split, columns, local_gradient: None, gradient: None }
    }

    pub(super) fn share(&self) -> Range<usize> {
        self.split.share(&self.range)
    }

    fn shard_len(&self) -> usize {
        self.split.shard_len(&self.range)
    }

    pub(super) fn parameters(&self) -> Tensor<K, 1> {
        self.columns[0].clone()
    }

    /// `places` are within the share.
    pub(super) fn slice(&self, column: usize, places: Range<usize>) -> Tensor<K, 1> {
        self.columns[column].clone().narrow(0, places.start - self.share().start, places.len())
    }

    pub(super) fn put(&mut self, column: usize, values: Vec<f32>) {
        self.columns[column] = vector(values, self.shard_len(), &self.columns[0].device());
    }

    pub(super) fn forget_moments(&mut self) {
        for moment in &mut self.columns[1..] {
            *moment = moment.zeros_like();
        }
    }

    /// All the block's parameters, from every rank.
    pub(super) fn gathered(&self, peers: &mut Peers) -> Result<Tensor<K, 1>, Error> {
        if self.split.is_whole() {
            return Ok(self.parameters());
        }
        Ok(peers.collective(Operation::Gather, self.parameters())?.narrow(0, 0, self.range.len()))
    }

    pub(super) fn add_local_gradient(&mut self, whole: Tensor<K, 1>) {
        add_to(&mut self.local_gradient, whole);
    }

    /// Starts to add up the ranks' gradients of all the block, for [`Self::add_summed`].
    pub(super) fn start_sum(
        &self,
        mut whole: Tensor<K, 1>,
        peers: &mut Peers,
    ) -> Result<Pending<K>, Error> {
        if self.split.is_whole() {
            return peers.start(Operation::Sum, whole);
        }
        let padding = self.shard_len() * self.split.count - self.range.len();
        if padding > 0 {
            let zeros = Tensor::zeros([padding], &whole.device());
            whole = Tensor::cat(vec![whole, zeros], 0);
        }
        peers.start(Operation::Scatter, whole)
    }

    pub(super) fn add_summed(&mut self, sum: Pending<K>, peers: &Peers) -> Result<(), Error> {
        add_to(&mut self.gradient, peers.finish(sum)?);
        Ok(())
    }

    pub(super) fn sum_gradient(&mut self, peers: &mut Peers) -> Result<(), Error> {
        let Some(own) = self.local_gradient.take() else { return Ok(()) };
        let sum = self.start_sum(own, peers)?;
        self.add_summed(sum, peers)
    }

    pub(super) fn forget_gradient(&mut self) {
        self.local_gradient = None;
        self.gradient = None;
    }

    /// Applies the gradient in the block's own memory, which nothing else may share.
    pub(super) fn stepped(mut self, step: AdamW) -> Self {
        let Some(gradient) = self.gradient.take() else { return self };
        let [parameters, first, second] = self.columns;
        let Optimized { parameters, moments: [first, second] } =
            K::adamw(Optimized { parameters, moments: [first, second] }, gradient, step);
        Self { columns: [parameters, first, second], ..self }
    }
}
