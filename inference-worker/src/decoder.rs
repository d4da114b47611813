//! Runs a step on the device. Nothing past this file is generic over the back end.

use std::sync::Arc;

use burn::tensor::{Tensor, TensorData};
use rollcage_kernels::{AdapterLayout, Decoded, Derivatives, Drawn, Kernels, Layout, Rows, read};
use rollcage_model::{Adapter, Cache, Kept, Pass, Rotations, Transformer};

use crate::capacity::Capacity;
use crate::job::Question;
use crate::scheduler::Step;
use crate::weights::Weights;

pub(crate) trait Decoder: Send {
    /// Answers the step's questions, in order.
    fn run(&mut self, step: &Step, weights: &Weights) -> Decoded;
    /// These pages of such layers will be written before they are read again.
    fn discard(&mut self, kept: Kept, pages: &[usize]);
}

/// The adapter that is on the device.
struct Loaded<K: Kernels> {
    digest: String,
    layout: Arc<AdapterLayout>,
    adapter: K::Adapter,
    replays: K::Replays,
}

pub(crate) struct DeviceDecoder<K: Kernels> {
    model: Arc<Transformer<K>>,
    caches: Vec<Cache<K>>,
    rotations: Rotations<K>,
    loaded: Option<Loaded<K>>,
    /// Of steps with no adapter.
    base_replays: K::Replays,
}

impl<K: Kernels> DeviceDecoder<K> {
    pub(crate) fn new(model: Arc<Transformer<K>>, capacity: Capacity) -> Self {
        Self {
            caches: model.caches(|kept| capacity.room(kept)),
            rotations: model.rotations(0),
            model,
            loaded: None,
            base_replays: Default::default(),
        }
    }

    /// An adapter of the last one's shape takes its place, so that recorded steps stay good.
    fn load(&mut self, digest: &str, adapter: &Adapter) {
        if self.loaded.as_ref().is_some_and(|loaded| loaded.digest == digest) {
            return;
        }
        let device = self.model.device();
        let layout = adapter.shape.layout(self.model.architecture());
        // One of another shape leaves the device before this one comes.
        self.loaded.take_if(|loaded| loaded.layout != layout);
        K::release_idle_memory(device);
        let values = TensorData::new(adapter.values.clone(), [adapter.values.len()]);
        let values = Tensor::from_data(values, device);
        match &mut self.loaded {
            Some(loaded) => {
                K::replace_adapter(&mut loaded.adapter, values);
                loaded.digest = digest.into();
            }
            None => {
                let adapter = K::adapter(&layout, values);
                let replays = Default::default();
                self.loaded = Some(Loaded { digest: digest.into(), layout, adapter, replays });
            }
        }
    }

    /// Recorded steps read the table of angles that they were recorded with.
    fn lengthen_rotations(&mut self, positions: usize) {
        self.rotations = self.model.rotations(positions);
        self.base_replays = Default::default();
        if let Some(loaded) = &mut self.loaded {
            loaded.replays = Default::default();
        }
    }

    fn answer(&mut self, step: &Step, is_adapted: bool) -> Decoded {
        let mut draws = Vec::new();
        let mut draw_rows = Vec::new();
        let mut targets = Vec::new();
        let mut target_rows = Vec::new();
        for (row, question) in &step.questions {
            match question {
                Question::Draw(draw) => {
                    draws.push(draw.clone());
                    draw_rows.push(*row);
                }
                Question::Score(target) => {
                    targets.push(target.clone());
                    target_rows.push(*row);
                }
            }
        }
        let mut outputs = [draw_rows, target_rows].concat();
        if outputs.is_empty() {
            // The middle of a long prompt asks nothing, but a tensor needs a row.
            outputs.push(0);
        }

        let layout = &Arc::new(Layout::new(&step.runs));
        if layout.longest() > self.rotations.positions() {
            self.lengthen_rotations(layout.longest());
        }
        let model = &*self.model;
        let device = model.device();
        let (adapter, replays) = match &mut self.loaded {
            Some(loaded) if is_adapted => (Some(&loaded.adapter), &mut loaded.replays),
            _ => (None, &mut self.base_replays),
        };
        let mut forward = |batch: &K::Batch| {
            Pass::new(model, adapter, batch, &self.rotations).paged(&mut self.caches)
        };
        let window_pages = step.window_pages.as_deref().map(Vec::as_slice);
        let rows = Rows {
            window_pages,
            carries: &step.carries,
            ..model.rows(&step.tokens, layout, &outputs)
        };
        if targets.is_empty() {
            return K::decode(replays, rows, model.head(), &draws, device, &mut forward);
        }

        K::release_idle_memory(device);
        let batch = K::paged_batch(rows, device);
        let hidden = forward(&batch);
        let mut drawn = Vec::new().into_iter();
        if !draws.is_empty() {
            let rows = hidden.clone().narrow(0, 0, draws.len());
            drawn = K::sample(rows, model.head(), &draws).into_iter();
        }
        let rows = hidden.narrow(0, draws.len(), targets.len());
        let scores = read(K::score(rows, model.head(), &targets, Derivatives::None).values);
        let mut logprobs = scores.into_iter().step_by(2);
        let answer = |(_, question): &(usize, Question)| match question {
            Question::Draw(_) => drawn.next(),
            Question::Score(target) => {
                Some(Drawn { token: target.token, logprob: logprobs.next()?, ..Default::default() })
            }
        };
        let drawn = step.questions.iter().filter_map(answer).collect();
        Decoded { drawn, routes: K::routes_taken(&batch) }
    }
}

impl<K: Kernels> Decoder for DeviceDecoder<K> {
    fn run(&mut self, step: &Step, weights: &Weights) -> Decoded {
        if let Some(adapter) = &weights.adapter {
            self.load(&weights.digest, adapter);
        }
        let device = self.model.device().clone();
        K::enter(&device, || self.answer(step, weights.adapter.is_some()))
    }

    fn discard(&mut self, kept: Kept, pages: &[usize]) {
        for (layer, cache) in self.model.architecture().layers.iter().zip(&mut self.caches) {
            if let Cache::Pages(cache) = cache
                && layer.kept() == kept
            {
                K::discard_pages(cache, pages);
            }
        }
    }
}
