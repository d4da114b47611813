//! Runs a step on the device. Nothing past this file is generic over the back end.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::tensor::{Tensor, TensorData};
use rollcage_kernels::{AdapterLayout, Decoded, Derivatives, Drawn, Kernels, Layout, Rows, read};
use rollcage_model::whole::{HostCopy, Shared};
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
    /// Takes a version of every weight in place of the last. No request may be under way.
    fn replace(&mut self, weights: Arrival, keeps_untrained: bool);
}

/// Where a version of every weight comes from.
pub(crate) enum Arrival<'a> {
    Host(&'a HostCopy),
    /// It is on the device already.
    Trainer(Shared),
}

/// The engine runs it, and between requests it may be given other weights.
#[derive(Clone)]
pub(crate) struct SharedDecoder(pub(crate) Arc<Mutex<dyn Decoder>>);

impl SharedDecoder {
    pub(crate) fn lock(&self) -> MutexGuard<'_, dyn Decoder + 'static> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The adapter that is on the device.
struct Loaded<K: Kernels> {
    digest: String,
    layout: Arc<AdapterLayout>,
    adapter: K::Adapter,
    replays: K::Replays,
}

pub(crate) struct DeviceDecoder<K: Kernels> {
    /// The untrained weights. It is hollow once they have given way to `trained`.
    model: Transformer<K>,
    trained: Option<(Transformer<K>, K::Replays)>,
    caches: Vec<Cache<K>>,
    rotations: Rotations<K>,
    loaded: Option<Loaded<K>>,
    /// Of steps with no adapter.
    base_replays: K::Replays,
}

impl<K: Kernels> DeviceDecoder<K> {
    pub(crate) fn new(model: Transformer<K>, capacity: Capacity) -> Self {
        Self {
            caches: model.caches(|kept| capacity.room(kept)),
            rotations: model.rotations(0),
            model,
            trained: None,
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
        if let Some((_, replays)) = &mut self.trained {
            *replays = Default::default();
        }
    }

    fn answer(&mut self, step: &Step, weights: &Weights) -> Decoded {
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
        let (model, adapter, replays) = match (&mut self.trained, &mut self.loaded) {
            (Some((model, replays)), _) if weights.whole.is_some() => (&*model, None, replays),
            (_, Some(loaded)) if weights.adapter.is_some() => {
                (&self.model, Some(&loaded.adapter), &mut loaded.replays)
            }
            _ => (&self.model, None, &mut self.base_replays),
        };
        let device = model.device();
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
        K::enter(&device, || self.answer(step, weights))
    }

    fn replace(&mut self, weights: Arrival, keeps_untrained: bool) {
        // Two copies of a large model do not fit, so the old one goes first, with the steps that read it.
        self.trained = None;
        self.loaded = None;
        if !keeps_untrained {
            self.model = self.model.hollowed();
            self.base_replays = Default::default();
        }
        let model = &self.model;
        K::release_idle_memory(model.device());
        let trained = match weights {
            Arrival::Host(copy) => K::enter(model.device(), || copy.load(model)),
            Arrival::Trainer(shared) => {
                shared.downcast_ref::<Transformer<K>>().expect("they are on one device").clone()
            }
        };
        self.trained = Some((trained, Default::default()));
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
