//! The one interpreter of an [`Architecture`](crate::Architecture), for sampling and for training.

use rollcage_kernels::ops::{self, Activation};
use rollcage_kernels::{Attention, Fused, Kernels, Matrix, Norm, Projection, Rotary, Update};

use crate::architecture::{Layer, Linear};
use crate::{Rotations, Transformer};

/// What goes from branch to branch, `[tokens, hidden_size]`.
pub struct Stream<B: Fused> {
    pub residual: Matrix<B>,
    /// As the next branch reads it, or after the last layer as the head does.
    pub normed: Activation<B>,
}

impl<B: Fused> Stream<B> {
    fn new(residual: Matrix<B>, norm: Option<&Norm<B::Base>>) -> Self {
        let normed = match norm {
            Some(norm) => ops::rms_norm(residual.clone().into(), norm),
            None => Activation::kept(residual.clone()),
        };
        Self { residual, normed }
    }

    /// Adds a branch's result, after the branch's own norm, and readies the sum for its next reader.
    fn join(
        residual: Matrix<B>,
        mut branch: Projection<B>,
        branch_norm: Option<&Norm<B::Base>>,
        next_norm: Option<&Norm<B::Base>>,
    ) -> Self {
        if let Some(norm) = branch_norm {
            branch = ops::rms_norm(branch, norm).value.into();
        }
        let Some(norm) = next_norm else { return Self::new(ops::add(residual, branch), None) };
        let (residual, normed) = ops::add_and_norm(residual, branch, norm);
        Self { residual, normed }
    }
}

/// One batch on its way through a model. Callers drive it layer by layer, which lets the sampler
/// attend over its cache and the trainer recompute activations.
pub struct Pass<'a, K: Kernels> {
    pub model: &'a Transformer<K>,
    /// `None` is the base model.
    pub adapter: Option<&'a K::Adapter>,
    pub batch: &'a K::Batch,
    pub rotations: &'a Rotations<K>,
}

impl<K: Kernels> Pass<'_, K> {
    pub fn embed(&self) -> Matrix<K> {
        K::embed(&self.model.embedding, self.model.architecture().embedding_scale, self.batch)
    }

    /// The stream that enters layer `index`.
    pub fn enter<B: Fused<Base = K>>(&self, index: usize, residual: Matrix<B>) -> Stream<B> {
        Stream::new(residual, self.model.layers[index].before_mixer.as_ref())
    }

    /// Runs layer `index`. `attend` maps queries, keys and values to the attention's output.
    ///
    /// The last layer goes on with only the batch's outputs, so the other rows skip its MLP.
    pub fn layer<B: Fused<Base = K>>(
        &self,
        index: usize,
        Stream { mut residual, normed }: Stream<B>,
        attend: impl FnOnce(Projection<B>, &Rotary<K>, &Attention<K>) -> Matrix<B>,
    ) -> Stream<B> {
        let Layer { mixer, feed } = &self.model.architecture().layers[index];
        let weights = &self.model.layers[index];
        let next_layer = self.model.layers.get(index + 1);
        let linear = |linear: Linear, x: Activation<B>| {
            let site = linear.site(index);
            let update = self.adapter.map(|adapter| Update { adapter: adapter.clone(), site });
            ops::linear(&x, &weights.linears[linear as usize], update)
        };

        let rotary = Rotary {
            norms: weights.query_key_norms.clone(),
            rotation: self.rotations.0[mixer.rope].clone(),
        };
        let attention =
            Attention { scale: mixer.scale, is_windowed: mixer.is_windowed, sinks: None };
        let mut attended = attend(linear(Linear::Qkv, normed), &rotary, &attention);
        if next_layer.is_none() {
            residual = ops::select_outputs(residual, self.batch);
            attended = ops::select_outputs(attended, self.batch);
        }
        let branch = linear(Linear::Output, Activation::kept(attended));
        let Stream { residual, normed } = Stream::join(
            residual,
            branch,
            weights.after_mixer.as_ref(),
            weights.before_feed.as_ref(),
        );

        let gated = ops::gated(linear(Linear::GateUp, normed), feed.nonlinearity);
        let branch = linear(Linear::Down, gated);
        let next_norm =
            next_layer.map_or(Some(&self.model.norm), |next| next.before_mixer.as_ref());
        Stream::join(residual, branch, weights.after_feed.as_ref(), next_norm)
    }
}
