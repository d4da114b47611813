//! A model's matrices as passes get them: all at hand, or gathered from the ranks stage by stage.

use std::borrow::Cow;

use burn::tensor::Tensor;
use rollcage_kernels::Kernels;
use rollcage_model::{Stage, Transformer, WeightReader};

use super::block::vector;
use crate::Error;
use crate::ranks::{Operation, Peers, Pending, Split};

#[derive(Clone)]
pub(super) struct Weights<K: Kernels> {
    /// It is hollow if there are `shards`.
    pub(super) model: Transformer<K>,
    /// This rank's shard of each matrix, [stored](Kernels::stored).
    shards: Vec<Tensor<K, 1>>,
}

impl<K: Kernels> Weights<K> {
    /// Those of the model's files. A rank reads only its own shards.
    pub(super) fn frozen(model: &Transformer<K>, split: Split) -> Result<Self, Error> {
        if split.is_whole() {
            return Ok(Self { model: model.clone(), shards: Vec::new() });
        }
        let reader = WeightReader::new(model.files(), model.table())?;
        let mut shards = Vec::new();
        for matrix in model.table().matrices() {
            let values = reader.read(split.share(&matrix))?;
            shards.push(K::stored(vector(values, split.shard_len(&matrix), model.device())));
        }
        Ok(Self { model: model.hollowed(), shards })
    }

    /// `shards` are this rank's of each matrix that the hollow `model` lacks, in f32.
    pub(super) fn new(
        mut model: Transformer<K>,
        shards: impl Iterator<Item = Tensor<K, 1>>,
        split: Split,
    ) -> Self {
        let shards = shards.map(K::stored);
        if !split.is_whole() {
            return Self { model, shards: shards.collect() };
        }
        shards.enumerate().for_each(|(matrix, values)| model.fill(matrix, values));
        Self { model, shards: Vec::new() }
    }

    /// For a pass that takes these legs in turn.
    pub(super) fn along(
        &self,
        legs: Vec<Vec<Stage>>,
        peers: &mut Peers,
    ) -> Result<Legs<'_, K>, Error> {
        let mut legs = Legs { weights: self, later: legs.into_iter(), coming: Vec::new() };
        legs.send_for_next(peers)?;
        Ok(legs)
    }
}

/// Gives a model for each leg of a pass. One leg's matrices travel while the one before is computed.
pub(super) struct Legs<'a, K: Kernels> {
    weights: &'a Weights<K>,
    later: std::vec::IntoIter<Vec<Stage>>,
    coming: Vec<(usize, Pending<K>)>,
}

impl<'a, K: Kernels> Legs<'a, K> {
    fn send_for_next(&mut self, peers: &mut Peers) -> Result<(), Error> {
        let Weights { model, shards } = self.weights;
        let stages = self.later.next().filter(|_| !shards.is_empty()).unwrap_or_default();
        for matrix in stages.into_iter().flat_map(|stage| model.table().read_by(stage)) {
            self.coming.push((matrix, peers.start(Operation::Gather, shards[matrix].clone())?));
        }
        Ok(())
    }

    pub(super) fn next(&mut self, peers: &mut Peers) -> Result<Cow<'a, Transformer<K>>, Error> {
        let mut model = Cow::Borrowed(&self.weights.model);
        for (matrix, pending) in std::mem::take(&mut self.coming) {
            model.to_mut().fill(matrix, peers.finish(pending)?);
        }
        self.send_for_next(peers)?;
        Ok(model)
    }
}
