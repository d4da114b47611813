//! The trainer alone, on made-up tokens.

use std::sync::Arc;
use std::time::Instant;

use rollcage_kernels::{Derivatives, Extent, Kernels, Layout, Run, Target};
use rollcage_model::{Adapter, AdapterShape, LoraSettings, Transformer};

use crate::learner::{DeviceLearner, Learner};
use crate::packing::MicroBatch;
use crate::ranks::Peers;
use crate::trainee::Trainee;
use crate::{Error, TrainSettings, Trainer, Tuning};

impl Trainer {
    /// Seconds for each of `steps` updates on one sequence of `micro_batch_tokens` tokens, all of
    /// them trained. `stepped` is called after each. `None` if a gradient is not finite.
    ///
    /// It holds and computes what the first of `shards` ranks would, and sends nothing.
    #[doc(hidden)]
    pub fn time_updates<K: Kernels>(
        model: &Transformer<K>,
        lora: &LoraSettings,
        settings: &TrainSettings,
        shards: usize,
        stepped: &dyn Fn(),
    ) -> Result<Option<Vec<f64>>, Error> {
        let (len, recompute) = Self::timed_pass(settings);
        let vocab = model.architecture().vocab_size;
        let token = |position: usize| (position * 7919 % vocab) as u32;
        let target = |row| Target { token: token(row + 1), temperature: 1.0, allowed: None };
        let runs = vec![Run { rows: len, context: vec![Extent { slot: 0, len }] }];
        let batch = MicroBatch {
            routes: Vec::new(),
            tokens: (0..len).map(token).collect(),
            layout: Arc::new(Layout::new(&runs)),
            examples: Vec::new(),
            targets: (0..len).map(target).collect(),
            target_rows: (0..len).collect(),
        };
        let shape = (settings.tuning == Tuning::Lora)
            .then(|| AdapterShape::new(model.architecture(), lora));
        let trainee = Trainee::new(model, shape.clone(), false);
        let peers = &mut Peers::rehearsal(shards);
        let learner: &mut dyn Learner = &mut DeviceLearner::new(model, &trainee, peers.split)?;
        learner.put_start(&trainee, shape.map(|shape| Adapter::untrained(shape, 0)))?;
        learner.settle(0, peers)?;
        let step = |_| {
            let start = Instant::now();
            let mut slopes = |rows: &[_]| vec![[-1.0 / len as f32, 0.0, 0.0]; rows.len()];
            learner.accumulate(&batch, Derivatives::Logprob, recompute, &mut slopes, peers)?;
            learner.sum_gradients(peers)?;
            let norm = learner.update(1e-5, peers)?;
            let seconds = start.elapsed().as_secs_f64();
            stepped();
            Ok(norm.map(|_| seconds))
        };
        (0..settings.steps).map(step).collect()
    }

    /// The length of the sequence in [`Self::time_updates`], and whether it is computed twice.
    #[doc(hidden)]
    pub fn timed_pass(settings: &TrainSettings) -> (usize, bool) {
        (settings.budget(), settings.recomputes(settings.budget()))
    }
}
