//! From the loss's derivatives to the blocks' gradients.

use rollcage_kernels::{Derivatives, Kernels, ops};
use rollcage_model::Transformer;

use super::block::{Block, vector};
use super::pass::Tracked;
use super::{DeviceLearner, Slopes, Tuned};
use crate::Error;
use crate::packing::MicroBatch;
use crate::ranks::{Peers, Pending};

/// Sums over the ranks that are under way, each for a matrix.
type Sums<K> = Vec<(usize, Pending<K>)>;

fn finish_sums<K: Kernels>(
    sums: &mut Sums<K>,
    matrices: &mut [Block<K>],
    peers: &Peers,
) -> Result<(), Error> {
    sums.drain(..).try_for_each(|(matrix, sum)| matrices[matrix].add_summed(sum, peers))
}

impl<K: Kernels> DeviceLearner<K> {
    /// See [`super::Learner::accumulate`].
    pub(super) fn add_gradient(
        &mut self,
        batch: &MicroBatch,
        derivatives: Derivatives,
        recompute: bool,
        slopes: &mut Slopes,
        peers: &mut Peers,
    ) -> Result<(), Error> {
        let device = self.model.device();
        let policy = self.current.as_ref().expect("the parameters have been settled");
        let (first, matrices) = self.blocks.split_first_mut().expect("something is trained");
        let gradients = match &self.tuned {
            Tuned::Whole(gradients) => Some(gradients),
            Tuned::Adapter { .. } => None,
        };
        let loss = |model: &Transformer<K>, hidden: Tracked<K>| {
            let targets = &batch.targets;
            let mut scores = ops::score(hidden.clone(), model.head(), targets, derivatives);
            if let Some(gradients) = gradients {
                scores = gradients.watch_head(
                    hidden.clone(),
                    scores,
                    model.head(),
                    targets,
                    derivatives,
                );
            }
            let states = hidden.clone().inner();
            let slopes = slopes(&policy.read_outputs(scores.clone().inner(), &states));
            let rows = slopes.len();
            let by_score = slopes.iter().flat_map(|&[a, b, _]| [a, b]).collect();
            let loss =
                ops::seed(scores, vector::<K>(by_score, 2 * rows, device).reshape([rows, 2]));
            let Some((head, block)) = policy.value_head.as_ref().zip(self.value_head.as_mut())
            else {
                return loss;
            };
            let by_value =
                vector::<K>(slopes.iter().map(|slopes| slopes[2]).collect(), rows, device);
            let (by_hidden, own) = head.backward(states, by_value);
            block.add_local_gradient(own);
            loss + ops::seed(hidden, by_hidden)
        };

        // A sharded rank has no room for whole gradients, so each layer's leave as the next is computed.
        let to_send = gradients.filter(|_| !self.split.is_whole());
        let mut sums = Sums::new();
        let send = |peers: &mut Peers| {
            finish_sums(&mut sums, matrices, peers)?;
            for (matrix, whole) in to_send.into_iter().flat_map(|all| all.take_matrices()) {
                sums.push((matrix, matrices[matrix].start_sum(whole, peers)?));
            }
            Ok(())
        };
        let mut pass = policy.pass(batch, &batch.routes);
        pass.gradients = gradients;
        if let Some(of_adapter) = pass.gradient(recompute, peers, loss, send)? {
            first.add_local_gradient(of_adapter);
        }
        finish_sums(&mut sums, matrices, peers)
    }

    /// Moves what the passes have added up for a model's own weights to the blocks.
    pub(super) fn collect_gradients(&mut self) {
        let Tuned::Whole(gradients) = &self.tuned else { return };
        let (small, matrices) = self.blocks.split_first_mut().expect("something is trained");
        small.add_local_gradient(vector(
            gradients.take_small(),
            small.range.len(),
            self.model.device(),
        ));
        for (matrix, sum) in gradients.take_matrices() {
            matrices[matrix].add_local_gradient(sum);
        }
    }
}
