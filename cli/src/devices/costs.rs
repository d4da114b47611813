//! What work of given sizes takes of a device's memory.

use rollcage_inference_worker::{WorkerSizes, cache_bytes, least_cache_layers};
use rollcage_kernels::REPLAYED_ROWS;
use rollcage_model::{AdapterShape, Architecture, Device};
use rollcage_trainer::{PassCost, PassLimits};

use super::whole;
use super::{Place, Work};

/// The adapter, its two moments, a reference, and two gradients with their sum.
const ADAPTER_COPIES: u64 = 7;
/// What an update makes besides, when no pass is under way.
const UPDATE_COPIES: u64 = 3;
/// On a GPU: compiled kernels, their stacks, the tuner's trials, cuBLASLt, attention's partial
/// results, the table of angles, and the graphs' inputs.
const DRIVER_BYTES: u64 = 700_000_000;
/// On a CPU: the program itself, and its tokenizers.
const PROGRAM_BYTES: u64 = 300_000_000;
/// An allocator rounds sizes up and leaves gaps, for which it gets this part of all the rest.
const ALLOCATOR_SHARE: u64 = 25;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Sizes {
    /// Of each worker.
    pub(super) worker: WorkerSizes,
    pub(super) passes: PassLimits,
}

/// In bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Parts {
    pub(super) weights: u64,
    pub(super) cache: u64,
    pub(super) sampling: u64,
    /// What is trained, with its gradient and its optimizer.
    pub(super) trained: u64,
    pub(super) activations: u64,
    pub(super) overhead: u64,
}

impl Parts {
    pub(super) fn total(&self) -> u64 {
        self.weights + self.cache + self.sampling + self.trained + self.activations + self.overhead
    }
}

pub(super) struct Costs<'a> {
    pub(super) place: &'a Place,
    pub(super) work: &'a Work<'a>,
}

impl Costs<'_> {
    pub(super) fn of(&self, sizes: Sizes) -> Parts {
        let workers = &self.work.workers;
        let sampling = workers.iter().map(|files| self.sampling(&files.architecture, sizes.worker));
        let trained = self.work.trainer.map(|(files, _)| self.adapter_bytes(&files.architecture));
        // A pass has the adapter in the device's own layout, and there its gradient too.
        let laid_out = self.work.trainer.map_or(0, |(files, _)| self.laid_out(&files.architecture));
        let in_a_pass = laid_out * (self.place.element_bytes + size_of::<f32>()) as u64;
        let mut parts = Parts {
            weights: self.weights(),
            cache: (workers.len() * sizes.worker.kv_cache_mib) as u64 * (1 << 20),
            sampling: sampling.sum(),
            trained: ADAPTER_COPIES * trained.unwrap_or(0) + in_a_pass + whole::state(self),
            activations: self.passes(sizes.passes).max(UPDATE_COPIES * trained.unwrap_or(0))
                + whole::passing(self),
            overhead: 0,
        };
        let fixed = if self.place.device == Device::Cpu { PROGRAM_BYTES } else { DRIVER_BYTES };
        parts.overhead = fixed + parts.total() / ALLOCATOR_SHARE;
        parts
    }

    /// A cache in which any of the workers can keep this many tokens, in whole pages.
    pub(super) fn cache_mib(&self, tokens: usize) -> usize {
        // A prompt and its reply each end in a page that is partly empty.
        let slots = tokens + 2 * rollcage_kernels::PAGE_TOKENS;
        let models = self.work.workers.iter().map(|files| &files.architecture);
        let bytes = models.map(|model| cache_bytes(model, slots, self.place.stored_bytes));
        bytes.max().unwrap_or(0).div_ceil(1 << 20)
    }

    /// The largest cache whose buffers the device allows. Each layer has two.
    pub(super) fn most_cache_mib(&self) -> usize {
        let buffers =
            self.work.workers.iter().map(|files| 2 * least_cache_layers(&files.architecture)).min();
        let buffer_mib = (self.place.max_buffer_bytes >> 20) as usize;
        buffer_mib.saturating_mul(buffers.unwrap_or(1))
    }

    fn adapter(&self, model: &Architecture) -> Option<AdapterShape> {
        self.work.lora.as_ref().map(|lora| AdapterShape::new(model, lora))
    }

    fn adapter_bytes(&self, model: &Architecture) -> u64 {
        self.adapter(model).map_or(0, |shape| (shape.parameters() * size_of::<f32>()) as u64)
    }

    /// The numbers of an adapter in the device's own layout. A CPU reads the flat vector.
    pub(super) fn laid_out(&self, model: &Architecture) -> u64 {
        let shape = self.adapter(model).filter(|_| self.place.device != Device::Cpu);
        shape.map_or(0, |shape| shape.layout(model).padded_parameters() as u64)
    }

    /// What the graphs of decode steps keep for good: one buffer of logits, and the passes of each.
    fn replays(&self, model: &Architecture, sizes: WorkerSizes) -> u64 {
        if !matches!(self.place.device, Device::Cuda(_)) {
            return 0;
        }
        let most_rows = REPLAYED_ROWS[REPLAYED_ROWS.len() - 1].min(self.place.logit_rows(model));
        // A full step is padded to the first size that holds it.
        let smaller = REPLAYED_ROWS.partition_point(|&rows| rows < sizes.batch_tokens);
        let batch_tokens = REPLAYED_ROWS.iter().take(smaller + 1).sum();
        let passes =
            WorkerSizes { batch_tokens, ..sizes }.pass_bytes(model, self.place.element_bytes);
        passes + (most_rows * model.vocab_size * size_of::<f32>()) as u64
    }

    fn weights(&self) -> u64 {
        let is_cpu = self.place.device == Device::Cpu;
        let bytes = |model: &Architecture| {
            // A GPU widens a shrunk matrix for each product with many rows, in any of two roles.
            let widened = if is_cpu { 0 } else { 2 * model.widened_weights() };
            model.weight_bytes(self.place.weight_bytes(model)) + widened * self.place.element_bytes
        };
        let own = whole::weights(self);
        if self.work.workers.is_empty() && self.work.trainer_has_own_weights() {
            return own;
        }
        let models = self.work.models().into_iter().map(|files| &files.architecture);
        let mut total: usize = models.map(bytes).sum();
        if let Some((files, _)) = self.work.trainer.filter(|_| is_cpu) {
            // The CPU keeps a transposed copy of the head for the backward pass.
            let model = &files.architecture;
            total += model.matrix_parameters()[1] * self.place.weight_bytes(model);
        }
        total as u64 + own
    }

    fn sampling(&self, model: &Architecture, sizes: WorkerSizes) -> u64 {
        let logits = self.place.logit_rows(model) * model.vocab_size * size_of::<f32>();
        let pass = sizes.pass_bytes(model, self.place.element_bytes) + logits as u64;
        // A new adapter arrives in f32 between two passes, and a GPU lays it out anew.
        let adapter = self.adapter_bytes(model);
        let kept = adapter.max(self.laid_out(model) * self.place.element_bytes as u64);
        kept + pass.max(adapter) + self.replays(model, sizes)
    }

    fn passes(&self, limits: PassLimits) -> u64 {
        let Some((files, course)) = self.work.trainer else { return 0 };
        let model = &files.architecture;
        let rank = self.work.lora.as_ref().map_or(0, |lora| lora.rank.get().next_multiple_of(16));
        let cost =
            PassCost::new(model, rank, self.place.element_bytes, self.place.logit_rows(model));
        course.phases.iter().map(|phase| cost.most_bytes(&phase.train, limits)).max().unwrap_or(0)
    }
}
