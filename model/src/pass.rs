//! The one interpreter of an [`Architecture`](crate::Architecture), for sampling and for training.

use rollcage_kernels::ops::{self, Activation};
use rollcage_kernels::{Attention, Fused, Kernels, Matrix, Projection, Rotary, Update};

use crate::architecture::{Layer, Linear};
use crate::loader::NamedNorm;
use crate::{Rotations, Transformer, WeightGradients};

/// What goes from branch to branch, `[tokens, hidden_size]`.
pub struct Stream<B: Fused> {
    pub residual: Matrix<B>,
    /// As the next branch reads it, or after the last layer as the head does.
    pub normed: Activation<B>,
}

/// One batch on its way through a model. Callers drive it layer by layer, which lets the sampler
/// attend over its cache and the trainer recompute activations.
pub struct Pass<'a, K: Kernels> {
    pub model: &'a Transformer<K>,
    /// `None` is the base model.
    pub adapter: Option<&'a K::Adapter>,
    pub batch: &'a K::Batch,
    pub rotations: &'a Rotations<K>,
    /// Where a backward pass leaves the gradients of the layers' own weights, if those are trained.
    pub gradients: Option<&'a WeightGradients<K>>,
}

impl<K: Kernels> Pass<'_, K> {
    pub fn embed(&self) -> Matrix<K> {
        K::embed(&self.model.embedding, self.model.architecture().embedding_scale, self.batch)
    }

    /// The stream that enters layer `index`.
    pub fn enter<B: Fused<Base = K>>(&self, index: usize, residual: Matrix<B>) -> Stream<B> {
        let normed = match &self.model.layers[index].before_mixer {
            Some(norm) => self.norm(residual.clone().into(), norm),
            None => Activation::kept(residual.clone()),
        };
        Stream { residual, normed }
    }

    /// Runs layer `index`. `attend` maps queries, keys and values to the attention's output.
    ///
    /// The last layer goes on with only the batch's outputs, so the other rows skip its MLP.
    pub fn layer<B: Fused<Base = K>>(
        &self,
        index: usize,
        Stream { mut residual, normed }: Stream<B>,
        attend: impl FnOnce(Projection<B>, &Attention<K>) -> Matrix<B>,
    ) -> Stream<B> {
        let Layer { mixer, feed } = &self.model.architecture().layers[index];
        let weights = &self.model.layers[index];
        let next_layer = self.model.layers.get(index + 1);

        let attention =
            Attention { scale: mixer.scale, is_windowed: mixer.is_windowed, sinks: None };
        let mut attended = attend(self.linear(index, Linear::Qkv, normed), &attention);
        if next_layer.is_none() {
            residual = ops::select_outputs(residual, self.batch);
            attended = ops::select_outputs(attended, self.batch);
        }
        let branch = self.linear(index, Linear::Output, Activation::kept(attended));
        let Stream { residual, normed } =
            self.join(residual, branch, weights.after_mixer.as_ref(), weights.before_feed.as_ref());

        let gated = ops::gated(self.linear(index, Linear::GateUp, normed), feed.nonlinearity);
        let branch = self.linear(index, Linear::Down, gated);
        let next_norm =
            next_layer.map_or(Some(&self.model.norm), |next| next.before_mixer.as_ref());
        self.join(residual, branch, weights.after_feed.as_ref(), next_norm)
    }

    /// The same over a packed batch, in which tokens attend to each other and to no cache.
    pub fn packed_layer<B: Fused<Base = K>>(&self, index: usize, stream: Stream<B>) -> Stream<B> {
        self.layer(index, stream, |qkv, attention| {
            let rotary = self.rotary(index);
            let norms = self.model.layers[index].query_key_norms.as_ref();
            let mut rotated = ops::rotate(qkv.clone(), &rotary, self.batch);
            if let Some((gradients, norms)) = self.gradients.zip(norms) {
                rotated = gradients.watch_rotation(qkv.values, rotated, rotary, norms, self.batch);
            }
            ops::attention(rotated, attention, self.batch)
        })
    }

    /// What layer `index` does to its queries and keys before attention.
    pub fn rotary(&self, index: usize) -> Rotary<K> {
        let norms = self.model.layers[index].query_key_norms.as_ref();
        Rotary {
            norms: norms.map(|norms| norms.each_ref().map(|named| named.norm.clone())),
            rotation: self.rotations.0[self.model.architecture().layers[index].mixer.rope].clone(),
        }
    }

    fn linear<B: Fused<Base = K>>(
        &self,
        index: usize,
        linear: Linear,
        x: Activation<B>,
    ) -> Projection<B> {
        let weight = &self.model.layers[index].linears[linear as usize];
        let site = linear.site(index);
        let update = self.adapter.map(|adapter| Update { adapter: adapter.clone(), site });
        let mut output = ops::linear(&x, &weight.frozen, update);
        if let Some(gradients) = self.gradients {
            output.values = gradients.watch_linear(&x, output.values, &weight.parts);
        }
        output
    }

    fn norm<B: Fused<Base = K>>(&self, x: Projection<B>, norm: &NamedNorm<K>) -> Activation<B> {
        self.watched(&x.values, ops::rms_norm(x.clone(), &norm.norm), norm)
    }

    /// `normed` is what `norm` has made of `x`.
    fn watched<B: Fused<Base = K>>(
        &self,
        x: &Matrix<B>,
        mut normed: Activation<B>,
        norm: &NamedNorm<K>,
    ) -> Activation<B> {
        if let Some(gradients) = self.gradients {
            normed.value = gradients.watch_norm(x.clone(), normed.value, norm);
        }
        normed
    }

    /// Adds a branch's result, after the branch's own norm, and readies the sum for its next reader.
    fn join<B: Fused<Base = K>>(
        &self,
        residual: Matrix<B>,
        mut branch: Projection<B>,
        branch_norm: Option<&NamedNorm<K>>,
        next_norm: Option<&NamedNorm<K>>,
    ) -> Stream<B> {
        if let Some(norm) = branch_norm {
            branch = self.norm(branch, norm).value.into();
        }
        let Some(norm) = next_norm else {
            let residual = ops::add(residual, branch);
            return Stream { normed: Activation::kept(residual.clone()), residual };
        };
        let (residual, normed) = ops::add_and_norm(residual, branch, &norm.norm);
        Stream { normed: self.watched(&residual, normed, norm), residual }
    }
}
