//! A lone learner's whole vectors, for tests.

use rollcage_kernels::{Kernels, read};

use super::{DeviceLearner, Learner};
use crate::ranks::Peers;

impl<K: Kernels> DeviceLearner<K> {
    /// With a new optimizer.
    pub(crate) fn start_from(&mut self, parameters: &[f32]) {
        for (index, share) in self.shares().into_iter().enumerate() {
            self.put(0, index, parameters[share].into());
        }
        self.settle(0, &mut Peers::default()).unwrap();
    }

    pub(crate) fn column(&self, column: usize) -> Vec<f32> {
        self.all_blocks().flat_map(|block| read(block.columns[column].clone())).collect()
    }

    /// The summed one.
    pub(crate) fn gradient(&self) -> Option<Vec<f32>> {
        let blocks: Option<Vec<_>> =
            self.all_blocks().map(|block| block.gradient.clone()).collect();
        Some(blocks?.into_iter().flat_map(read).collect())
    }
}
