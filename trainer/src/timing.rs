//! The trainer alone, on made-up tokens.

use std::sync::Arc;
use std::time::Instant;

use rollcage_kernels::{Derivatives, Extent, Kernels, Layout, Run, Target};
use rollcage_model::{Adapter, AdapterShape, LoraSettings, Transformer};

use crate::learner::{DeviceLearner, Learner, LearnerState};
use crate::packing::MicroBatch;
use crate::ranks::Peers;
use crate::{TrainSettings, Trainer};

impl Trainer {
    /// Seconds for each of `steps` updates on one sequence of `micro_batch_tokens` tokens, all of
    /// them trained. `stepped` is called after each. `None` if a gradient is not finite.
    #[doc(hidden)]
    pub fn time_updates<K: Kernels>(
        model: Arc<Transformer<K>>,
        lora: &LoraSettings,
        settings: &TrainSettings,
        stepped: &dyn Fn(),
    ) -> Option<Vec<f64>> {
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
        let shape = AdapterShape::new(model.architecture(), lora);
        let mut learner = DeviceLearner::new(model, &shape, false);
        learner.restore(LearnerState::new(Adapter::untrained(shape, 0).values));
        let step = |_| {
            let (start, slopes) = (Instant::now(), [-1.0 / len as f32, 0.0, 0.0]);
            learner.accumulate(&batch, Derivatives::Logprob, recompute, &mut |rows| {
                vec![slopes; rows.len()]
            });
            learner.update(1e-5, &mut Peers::default()).ok().flatten()?;
            let seconds = start.elapsed().as_secs_f64();
            stepped();
            Some(seconds)
        };
        (0..settings.steps).map(step).collect()
    }

    /// The length of the sequence in [`Self::time_updates`], and whether it is computed twice.
    #[doc(hidden)]
    pub fn timed_pass(settings: &TrainSettings) -> (usize, bool) {
        (settings.budget(), settings.recomputes(settings.budget()))
    }
}
