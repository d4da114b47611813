//! Runs a step on the device. Nothing past this file is generic over the back end.

use std::sync::Arc;

use burn::tensor::{Tensor, TensorData};
use rollcage_kernels::{Derivatives, Drawn, Kernels, Layout, read};
use rollcage_model::{LayerLora, Transformer};

use crate::job::Question;
use crate::scheduler::Step;
use crate::weights::Weights;

pub(crate) trait Decoder: Send {
    /// Answers the step's questions, in order.
    fn run(&mut self, step: &Step, weights: &Weights) -> Vec<Drawn>;
    /// These pages will be written before they are read again.
    fn discard(&mut self, pages: &[usize]);
}

pub(crate) struct DeviceDecoder<K: Kernels> {
    model: Arc<Transformer<K>>,
    caches: Vec<K::KvCache>,
    /// The adapter that is on the device, and its digest.
    loaded: Option<(String, Vec<LayerLora<K>>)>,
}

impl<K: Kernels> DeviceDecoder<K> {
    pub(crate) fn new(model: Arc<Transformer<K>>, pages: usize) -> Self {
        let architecture = model.architecture();
        let caches = (0..architecture.layers)
            .map(|_| K::kv_cache(architecture.heads, pages, model.device()));
        Self { caches: caches.collect(), model, loaded: None }
    }

    fn upload(&self, weights: &Weights) -> Vec<LayerLora<K>> {
        let Some(adapter) = &weights.adapter else {
            return vec![LayerLora::default(); self.caches.len()];
        };
        K::release_idle_memory(self.model.device());
        let flat = TensorData::new(adapter.values.clone(), [adapter.values.len()]);
        adapter.shape.unflatten(&K::narrowed(Tensor::from_data(flat, self.model.device())))
    }

    fn answer(&mut self, step: &Step, loras: &[LayerLora<K>]) -> Vec<Drawn> {
        let (mut draws, mut draw_rows, mut targets, mut target_rows) =
            (vec![], vec![], vec![], vec![]);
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

        let (model, layout) = (&self.model, Layout::new(&step.runs));
        let rotation = model.rotation(layout.positions());
        let mut hidden = model.embed(&step.tokens);
        for (index, (cache, lora)) in self.caches.iter_mut().zip(loras).enumerate() {
            let attend = |qkv| K::paged_attention(qkv, cache, &layout);
            hidden = model.layer::<K>(index, hidden, lora, &rotation, &outputs, attend);
        }

        let (mut drawn, mut scores) = (Vec::new(), Vec::new());
        if !draws.is_empty() {
            drawn = K::sample(hidden.clone().narrow(0, 0, draws.len()), model.head(), &draws);
        }
        if !targets.is_empty() {
            let rows = hidden.narrow(0, draws.len(), targets.len());
            scores = read(K::score(rows, model.head(), &targets, Derivatives::None).values);
        }
        let (mut drawn, mut logprobs) = (drawn.into_iter(), scores.into_iter().step_by(2));
        let answer = |(_, question): &(usize, Question)| match question {
            Question::Draw(_) => drawn.next(),
            Question::Score(target) => {
                Some(Drawn { token: target.token, logprob: logprobs.next()?, ..Default::default() })
            }
        };
        step.questions.iter().filter_map(answer).collect()
    }
}

impl<K: Kernels> Decoder for DeviceDecoder<K> {
    fn run(&mut self, step: &Step, weights: &Weights) -> Vec<Drawn> {
        // Another adapter leaves the device before this one comes.
        let loaded = self.loaded.take().filter(|(digest, _)| *digest == weights.digest);
        let (digest, loras) =
            loaded.unwrap_or_else(|| (weights.digest.clone(), self.upload(weights)));
        K::release_idle_memory(self.model.device());
        let device = self.model.device().clone();
        let answers = K::enter(&device, || self.answer(step, &loras));
        self.loaded = Some((digest, loras));
        answers
    }

    fn discard(&mut self, pages: &[usize]) {
        self.caches.iter_mut().for_each(|cache| K::discard_pages(cache, pages));
    }
}
