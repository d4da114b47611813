//! Where a mixer finds the earlier tokens.

use rollcage_kernels::{Attention, Fused, Kernels, Matrix, Projection, Recurrence, Rotary, ops};

use super::Pass;
use crate::small::MixerWeights;
use crate::{Architecture, Kept, Transformer};

pub(super) trait Context<B: Fused> {
    fn attend(
        &mut self,
        layer: usize,
        qkv: Projection<B>,
        rotary: Rotary<B::Base>,
        attention: &Attention<B::Base>,
    ) -> Matrix<B>;

    fn recur(
        &mut self,
        layer: usize,
        qkv: Projection<B>,
        gates: Projection<B>,
        recurrence: &Recurrence<B::Base>,
    ) -> Matrix<B>;
}

/// In the pass's own batch.
pub(super) struct Packed<'a, K: Kernels>(pub(super) &'a Pass<'a, K>);

/// The sum of a projection's terms.
fn whole<B: Fused>(x: Projection<B>) -> Matrix<B> {
    let is_narrow = x.values.dtype().size() == B::Base::element_bytes();
    if x.terms == 1 && is_narrow { x.values } else { ops::scaled(x, 1.0) }
}

impl<B: Fused> Context<B> for Packed<'_, B::Base> {
    fn attend(
        &mut self,
        layer: usize,
        qkv: Projection<B>,
        rotary: Rotary<B::Base>,
        attention: &Attention<B::Base>,
    ) -> Matrix<B> {
        let Pass { model, batch, gradients, .. } = *self.0;
        let mut rotated = ops::rotate(qkv.clone(), &rotary, batch);
        let mut of_sinks: Option<ops::Watcher<_>> = None;
        if let Some(gradients) = gradients
            && let MixerWeights::Attention { norms, sinks } = &model.small.layers[layer].mixer
        {
            if let Some(norms) = norms {
                rotated = gradients.watch_rotation(qkv.values, rotated, rotary, norms, batch);
            }
            if let Some((_, places)) = sinks {
                let watcher = gradients.watcher([places.clone()]);
                of_sinks = Some(Box::new(move |gradient| watcher([gradient])));
            }
        }
        ops::attention(rotated, attention, batch, of_sinks)
    }

    fn recur(
        &mut self,
        layer: usize,
        qkv: Projection<B>,
        gates: Projection<B>,
        recurrence: &Recurrence<B::Base>,
    ) -> Matrix<B> {
        let Pass { model, batch, gradients, .. } = *self.0;
        let watcher = match (gradients, &model.small.layers[layer].mixer) {
            (Some(sums), MixerWeights::Recurrent { places, .. }) => {
                Some(sums.watcher(places.clone()))
            }
            _ => None,
        };
        ops::recur(whole(qkv), whole(gates), recurrence, batch, watcher)
    }
}

/// What one layer keeps of the sequences that are being sampled.
pub enum Cache<K: Kernels> {
    Pages(K::KvCache),
    States(K::States),
    Nothing,
}

impl<K: Kernels> Transformer<K> {
    /// One for each layer. `room` gives the pages, or the states, of a layer that keeps such.
    pub fn caches(&self, room: impl Fn(Kept) -> usize) -> Vec<Cache<K>> {
        let model = self.architecture();
        let pages = |heads, kept| Cache::Pages(K::kv_cache(heads, room(kept), self.device()));
        let cache = |kept| match (kept, model.recurrent_heads) {
            (Kept::All, _) => pages(model.heads, kept),
            (Kept::Window, _) => pages(model.window_heads, kept),
            (Kept::State, Some(heads)) => {
                Cache::States(K::states(heads, room(kept), self.device()))
            }
            _ => Cache::Nothing,
        };
        model.layers.iter().map(|layer| cache(layer.kept())).collect()
    }
}

pub(super) struct Cached<'a, K: Kernels> {
    pub(super) model: &'a Architecture,
    pub(super) caches: &'a mut [Cache<K>],
    pub(super) batch: &'a K::Batch,
}

impl<K: Kernels> Context<K> for Cached<'_, K> {
    /// A layer that reads another's keys and values writes them once more, just as they are.
    fn attend(
        &mut self,
        layer: usize,
        qkv: Projection<K>,
        rotary: Rotary<K>,
        attention: &Attention<K>,
    ) -> Matrix<K> {
        let Cache::Pages(cache) = &mut self.caches[self.model.key_source(layer)] else {
            panic!("the layer has no pages")
        };
        K::paged_attention(qkv, &rotary, attention, cache, self.batch)
    }

    fn recur(
        &mut self,
        layer: usize,
        qkv: Projection<K>,
        gates: Projection<K>,
        recurrence: &Recurrence<K>,
    ) -> Matrix<K> {
        let Cache::States(states) = &mut self.caches[layer] else {
            panic!("the layer has no states")
        };
        K::carried_recur(qkv, gates, recurrence, states, self.batch)
    }
}
