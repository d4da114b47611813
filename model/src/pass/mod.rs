//! The one interpreter of an [`Architecture`](crate::Architecture), for sampling and for training.
//!
//! - `entry` comes before the first layer.
//! - `mixer` and `feed` are a layer's two branches.
//! - `context` is where a mixer finds the earlier tokens: in the batch, or in a cache.

mod context;
mod entry;
mod feed;
mod mixer;

use rollcage_kernels::ops::{self, Activation};
use rollcage_kernels::{Fused, Kernels, Matrix, Projection, Update};

pub use self::context::Cache;
use self::context::{Cached, Context, Packed};
use crate::architecture::Linear;
use crate::small::PlacedNorm;
use crate::{Rotations, Transformer, WeightGradients};

/// What goes from layer to layer.
#[derive(Clone)]
pub struct Carried<B: Fused> {
    /// `[tokens, hidden_size]`
    pub residual: Matrix<B>,
    /// The keys and values that later layers read, each with the layer that made them.
    pub lent: Vec<(usize, Matrix<B>)>,
    /// Each layer's own embedding of the tokens, side by side.
    pub layer_inputs: Option<Matrix<B>>,
}

pub struct Stream<B: Fused> {
    pub carried: Carried<B>,
    /// The residual as the next layer reads it, or after the last layer as the head does.
    pub normed: Activation<B>,
}

/// One batch on its way through a model. Callers drive it layer by layer, which lets the trainer
/// recompute activations.
pub struct Pass<'a, K: Kernels> {
    model: &'a Transformer<K>,
    /// `None` is the base model.
    adapter: Option<&'a K::Adapter>,
    batch: &'a K::Batch,
    rotations: &'a Rotations<K>,
    /// Where a backward pass leaves the gradients of the model's own weights, if those are trained.
    pub gradients: Option<&'a WeightGradients<K>>,
}

/// `x`, or the columns of it that are named.
fn arranged<B: Fused>(
    x: Projection<B>,
    columns: &Option<<B::Base as Kernels>::Columns>,
) -> Projection<B> {
    match columns {
        Some(columns) => ops::pick(x, columns).into(),
        None => x,
    }
}

impl<'a, K: Kernels> Pass<'a, K> {
    pub fn new(
        model: &'a Transformer<K>,
        adapter: Option<&'a K::Adapter>,
        batch: &'a K::Batch,
        rotations: &'a Rotations<K>,
    ) -> Self {
        Self { model, adapter, batch, rotations, gradients: None }
    }

    /// The stream that enters layer `index`.
    pub fn enter<B: Fused<Base = K>>(&self, index: usize, carried: Carried<B>) -> Stream<B> {
        let norm = self.model.small.layers[index].before_mixer.as_ref();
        Stream { normed: self.readied(carried.residual.clone(), norm), carried }
    }

    /// Runs layer `index` over a packed batch, in which tokens see each other and no cache.
    pub fn packed_layer<B: Fused<Base = K>>(&self, index: usize, stream: Stream<B>) -> Stream<B> {
        self.layer(index, stream, &mut Packed(self))
    }

    /// Runs the whole model over a paged batch, with each layer's cache. Gives what the head reads.
    pub fn paged(&self, caches: &mut [Cache<K>]) -> Matrix<K> {
        let context = &mut Cached { model: self.model.architecture(), caches, batch: self.batch };
        let first = self.enter::<K>(0, self.embed());
        let layers = 0..self.model.small.layers.len();
        layers.fold(first, |stream, index| self.layer(index, stream, context)).normed.value
    }

    /// The last layer goes on with only the batch's outputs, so the other rows skip its feed-forward.
    fn layer<B: Fused<Base = K>>(
        &self,
        index: usize,
        Stream { carried: Carried { mut residual, mut lent, layer_inputs }, normed }: Stream<B>,
        context: &mut impl Context<B>,
    ) -> Stream<B> {
        let small = &self.model.small;
        let weights = &small.layers[index];
        let mut mixed = self.mix(index, &normed, &mut lent, context);
        if self.is_last(index) {
            residual = ops::select_outputs(residual, self.batch);
            mixed = Activation::kept(ops::select_outputs(mixed.value, self.batch));
        }
        let branch = self.linear(index, Linear::Output, &mixed);
        let branch = self.finished(branch, weights.after_mixer.as_ref());
        let (mut residual, normed) = self.join(residual, branch, weights.before_feed.as_ref());

        let mut branch = self.finished(self.feed(index, &normed), weights.after_feed.as_ref());
        if let Some(inputs) = &layer_inputs {
            residual = ops::add(residual, branch);
            branch = self.layer_input(index, residual.clone(), inputs);
            branch = self.finished(branch, weights.after_layer_input.as_ref());
        }
        let next = small.layers.get(index + 1);
        let next_norm = next.map_or(Some(&small.norm), |next| next.before_mixer.as_ref());
        let scale = self.model.fixed(index).scale;
        let (residual, mut normed) = if scale == 1.0 {
            self.join(residual, branch, next_norm)
        } else {
            let residual = ops::scaled(ops::add(residual, branch).into(), scale);
            (residual.clone(), self.readied(residual, next_norm))
        };
        let logit_scale = self.model.architecture().logit_scale;
        if self.is_last(index) && logit_scale != 1.0 {
            normed = Activation::kept(ops::scaled(normed.value.into(), logit_scale));
        }
        Stream { carried: Carried { residual, lent, layer_inputs }, normed }
    }

    fn is_last(&self, index: usize) -> bool {
        index + 1 == self.model.small.layers.len()
    }

    fn update(&self, index: usize, linear: Linear) -> Option<Update<K>> {
        self.adapter.map(|adapter| Update { adapter: adapter.clone(), site: linear.site(index) })
    }

    fn linear<B: Fused<Base = K>>(
        &self,
        index: usize,
        linear: Linear,
        x: &Activation<B>,
    ) -> Projection<B> {
        let matrix = self.model.table().matrix_of(index, linear);
        let mut output = ops::linear(x, self.model.matrix(matrix), self.update(index, linear));
        if let Some(gradients) = self.gradients {
            output.values = gradients.watch_product(matrix, x, output.values, None);
        }
        output
    }

    fn norm<B: Fused<Base = K>>(&self, x: Projection<B>, norm: &PlacedNorm<K>) -> Activation<B> {
        self.watched(&x.values, ops::rms_norm(x.clone(), &norm.norm), norm)
    }

    /// The residual as a reader with this norm takes it.
    fn readied<B: Fused<Base = K>>(
        &self,
        residual: Matrix<B>,
        norm: Option<&PlacedNorm<K>>,
    ) -> Activation<B> {
        match norm {
            Some(norm) => self.norm(residual.into(), norm),
            None => Activation::kept(residual),
        }
    }

    /// `normed` is what `norm` has made of `x`.
    fn watched<B: Fused<Base = K>>(
        &self,
        x: &Matrix<B>,
        mut normed: Activation<B>,
        norm: &PlacedNorm<K>,
    ) -> Activation<B> {
        if let Some(gradients) = self.gradients {
            normed.value = gradients.watch_norm(x.clone(), normed.value, norm);
        }
        normed
    }

    /// A branch's result, after its own norm and its scale.
    fn finished<B: Fused<Base = K>>(
        &self,
        mut branch: Projection<B>,
        norm: Option<&PlacedNorm<K>>,
    ) -> Projection<B> {
        if let Some(norm) = norm {
            branch = self.norm(branch, norm).value.into();
        }
        let scale = self.model.architecture().branch_scale;
        if scale == 1.0 { branch } else { ops::scaled(branch, scale).into() }
    }

    /// Adds a branch's result. Gives the sum, and the same [readied](Self::readied) for its next reader.
    fn join<B: Fused<Base = K>>(
        &self,
        residual: Matrix<B>,
        branch: Projection<B>,
        next_norm: Option<&PlacedNorm<K>>,
    ) -> (Matrix<B>, Activation<B>) {
        let Some(norm) = next_norm else {
            let residual = ops::add(residual, branch);
            return (residual.clone(), Activation::kept(residual));
        };
        let (residual, normed) = ops::add_and_norm(residual, branch, &norm.norm);
        let normed = self.watched(&residual, normed, norm);
        (residual, normed)
    }
}
