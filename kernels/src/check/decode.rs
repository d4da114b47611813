//! Decode steps that a device may replay, against the same steps done plainly.

use std::slice::from_ref;
use std::sync::Arc;

use burn::tensor::Tensor;

use super::bench::Bench;
use super::head::{difference, draw, targets};
use super::layers::{Normed, Turning};
use super::linear::layout;
use crate::{
    AdapterLayout, Attention, Extent, Heads, Kernels, Layout, Matrix, Nonlinearity, Norm,
    PAGE_TOKENS, Rotary, Rows, Run, Update,
};

const HEADS: Heads = Heads { query: 4, key_value: 2, dim: 32 };
const HIDDEN: usize = 128;
const VOCAB: usize = 704;
/// The replies that are still running at each step.
const REPLIES: [usize; 6] = [9, 9, 9, 7, 6, 2];

/// An embedding that is its own head, one layer of windowed attention, and a gated layer.
struct Model<K: Kernels> {
    table: K::Frozen,
    linears: [K::Frozen; 3],
    norm: Norm<K>,
    rotary: Rotary<K>,
}

impl<K: Kernels> Model<K> {
    fn new(bench: &mut Bench<K>, layout: &AdapterLayout) -> Self {
        let mut frozen = |shape| {
            let weight = bench.matrix(shape) / 8.0;
            bench.freeze(&weight, None)
        };
        Self {
            table: frozen([VOCAB, HIDDEN]),
            linears: [0, 1, 2].map(|site| frozen([layout.sites[site].outputs, HIDDEN])),
            norm: bench.norm(HIDDEN).0,
            rotary: Turning::new(bench, HEADS, REPLIES.len(), Normed::EachHead).rotary,
        }
    }

    fn forward(&self, batch: &K::Batch, adapter: &K::Adapter, cache: &mut K::KvCache) -> Matrix<K> {
        let project = |site: usize, x| {
            K::project(x, &self.linears[site], Some(&Update { adapter: adapter.clone(), site }))
        };
        let hidden = K::embed(&self.table, 1.0, batch);
        let qkv = project(0, K::rms_norm(hidden.clone().into(), &self.norm));
        let attention = Attention { heads: HEADS, scale: 0.2, is_windowed: true, sinks: None };
        let attended = K::paged_attention(qkv, &self.rotary, &attention, cache, batch);
        let [_, normed] = K::add_and_norm(hidden, project(1, attended), &self.norm);
        K::gated(project(2, normed), Nonlinearity::Silu)
    }
}

/// From step to step the tokens, the draws, the number of rows and the adapter's values all change.
pub(super) fn replayed<K: Kernels>(bench: &mut Bench<K>) -> Vec<f32> {
    let sites = [
        (HIDDEN, 2 * HIDDEN, &HEADS.columns()[..]),
        (HIDDEN, HIDDEN, from_ref(&(0..HIDDEN))),
        (HIDDEN, 2 * HIDDEN, &[0..HIDDEN, HIDDEN..2 * HIDDEN]),
    ];
    let layout = layout(&sites, 8, 1.0 / 32.0);
    let model = Model::new(bench, &layout);
    let device = bench.device.clone();
    let mut kept = K::adapter(&layout, Tensor::zeros([layout.parameters()], &device));
    let mut caches = [(); 2].map(|()| K::kv_cache(HEADS, REPLIES[0], &device));
    let mut replays = K::Replays::default();
    let mut errors = Vec::new();
    for (step, replies) in REPLIES.into_iter().enumerate() {
        let values = bench.matrix([1, layout.parameters()]);
        let values = bench.upload(&values).flatten(0, 1);
        K::replace_adapter(&mut kept, values.clone());
        let fresh = K::adapter(&layout, values);

        let targets = targets(bench, replies, VOCAB);
        let tokens = Vec::from_iter(targets.iter().map(|target| target.token));
        let draws = targets.iter().enumerate().map(|(row, target)| draw(row, replies, target));
        let draws = Vec::from_iter(draws);
        let own_page = |reply| Extent { slot: reply * PAGE_TOKENS, len: step + 1 };
        let runs = (0..replies).map(|reply| Run { rows: 1, context: vec![own_page(reply)] });
        let layout = &Arc::new(Layout::new(&Vec::from_iter(runs)));
        let outputs = &Vec::from_iter(0..replies);
        let rows = Rows { window: Some(4), ..Rows::new(&tokens, layout, outputs, HEADS) };

        // A recording that still reads a buffer which it gave back now finds NaN there, or nothing.
        K::release_idle_memory(&device);
        let poison = (8..20).map(|bits| Tensor::<K, 1>::full([1 << bits], f32::NAN, &device));
        let _poison = Vec::from_iter(poison);

        let [cache, plain_cache] = &mut caches;
        let mut forward = |batch: &K::Batch| model.forward(batch, &kept, cache);
        let decoded = K::decode(&mut replays, rows, &model.table, &draws, &device, &mut forward);
        let hidden = model.forward(&K::paged_batch(rows, &device), &fresh, plain_cache);
        let expected = K::sample(hidden, &model.table, &draws);
        errors.extend(decoded.drawn.iter().zip(&expected).map(|(a, b)| difference(a, b)));
    }
    errors
}
