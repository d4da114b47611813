//! A process's plan for a device: how much of it to take, for what, and whether that can be.

use std::fmt;
use std::num::NonZeroUsize;
use std::sync::OnceLock;

use anyhow::{Result, bail, ensure};
use rollcage_inference_worker::{WorkerSizes, cache_bytes, least_cache_layers};
use rollcage_kernels::PAGE_TOKENS;
use rollcage_model::{Device, LoraSettings};
use rollcage_trainer::PassLimits;

use super::costs::{Costs, Parts, Sizes};
use super::{Place, Work};

/// Parameters. Software Vulkan silently ends a loop after 65,535 turns.
const MOST_IN_SOFTWARE: usize = 2_000_000;

static SHARE: OnceLock<f64> = OnceLock::new();

/// Keeps every plan of this process to this part of its device's memory.
pub(crate) fn keep_to_share(share: f64) {
    SHARE.get_or_init(|| share);
}

pub(crate) fn given_share() -> Option<f64> {
    SHARE.get().copied()
}

pub(crate) struct Plan {
    pub(super) place: Place,
    sizes: Sizes,
    parts: Parts,
    /// The bytes that it had to fit in, if they are known.
    room: Option<u64>,
    is_full: bool,
    /// The settings that came of it, in words.
    settings: Vec<String>,
}

fn gigabytes(bytes: u64) -> String {
    format!("{:.2} GB", bytes as f64 / 1e9)
}

/// The bytes that the work may plan for.
fn room(costs: &Costs, share: Option<f64>) -> Option<u64> {
    let memory = costs.place.memory?;
    // A role that is started by itself leaves half of a card to the next, if it can work so.
    let is_modest = costs.work.expects_company
        && costs.place.device != Device::Cpu
        && costs.of(costs.usual()).total() <= memory.total / 2;
    let share = share.unwrap_or(if is_modest { 0.5 } else { 1.0 });
    Some(memory.usable.min((memory.total as f64 * share) as u64))
}

/// The least that `work` needs, by which processes divide a device among them.
pub(super) fn least_bytes(place: &Place, work: &Work) -> u64 {
    let costs = Costs { place, work };
    costs.of(costs.least()).total()
}

impl Plan {
    /// Opens the work's device, and refuses what cannot fit there.
    pub(crate) fn new(work: &Work) -> Result<Self> {
        Self::within(work, given_share())
    }

    /// The plan of a process that is given this `--memory-share`.
    pub(crate) fn within(work: &Work, share: Option<f64>) -> Result<Self> {
        let place = Place::open(work.device)?;
        let costs = Costs { place: &place, work };
        let room = room(&costs, share);
        let sizes = room.map_or(costs.usual(), |room| costs.fill(room));
        let plan = Self {
            place: place.clone(),
            sizes,
            parts: costs.of(sizes),
            room,
            is_full: work.is_full(),
            settings: describe(work, sizes),
        };
        plan.check_buffers(&costs)?;
        plan.check_total(&costs)?;
        let is_tiny =
            work.models().iter().all(|files| files.architecture.parameters() <= MOST_IN_SOFTWARE);
        ensure!(
            is_tiny || !place.is_software,
            "{place} is no GPU, and would compute a model of this size wrongly; use the device `cpu`"
        );
        let longest = plan.pass_limits().longest;
        if work.trainer.is_some() && longest < work.longest_sequence {
            tracing::warn!(
                "{} has room to train on sequences of {longest} tokens, and the recipe allows {}; a \
                 longer one would stop the run, so set envs.NAME.max_token_length={longest}",
                place.device,
                work.longest_sequence
            );
        }
        Ok(plan)
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.parts.total()
    }

    pub(super) fn worker_sizes(&self) -> WorkerSizes {
        self.sizes.worker
    }

    /// Only on CUDA is a pass past the plan sure to fail. Elsewhere it is tried.
    pub(super) fn pass_limits(&self) -> PassLimits {
        match self.place.device {
            Device::Cuda(_) => self.sizes.passes,
            _ => PassLimits { longest: usize::MAX, ..self.sizes.passes },
        }
    }

    fn check_buffers(&self, costs: &Costs) -> Result<()> {
        let Place { device, max_buffer_bytes, element_bytes, stored_bytes, .. } = self.place;
        let check = |name: &str, bytes: u64, fix: &str| {
            ensure!(
                bytes <= max_buffer_bytes,
                "the {name} would need a buffer of {}, and {device} allows {}; {fix}",
                gigabytes(bytes),
                gigabytes(max_buffer_bytes)
            );
            Ok(())
        };
        for model in costs.work.models().iter().map(|files| &files.architecture) {
            let largest = model.largest_matrix() * stored_bytes;
            check("weights", largest as u64, "choose a smaller model.name")?;
        }
        for model in costs.work.workers.iter().map(|files| &files.architecture) {
            let WorkerSizes { kv_cache_mib, batch_tokens } = self.sizes.worker;
            let cache = ((kv_cache_mib as u64) << 20) / (2 * least_cache_layers(model) as u64);
            let least_mib = cache_bytes(model, 2 * PAGE_TOKENS, stored_bytes).div_ceil(1 << 20);
            ensure!(
                model.state_bytes() == 0 || kv_cache_mib >= least_mib,
                "worker.kv_cache_mib is {kv_cache_mib}, but this model's recurrent states need at least {least_mib} for one reply; raise it, or leave it out"
            );
            check("KV cache", cache, "lower worker.kv_cache_mib")?;
            let widths = model.widths().into_iter().map(|it| it.qkv.max(2 * it.inner));
            let widest = batch_tokens * widths.max().unwrap_or(0) * element_bytes;
            check("sampling", widest as u64, "lower worker.batch_tokens")?;
        }
        if let Some((files, _)) = costs.work.trainer {
            let gradient = costs.laid_out(&files.architecture) * size_of::<f32>() as u64;
            check("adapter", gradient, "lower lora.rank")?;
            if costs.work.is_full() {
                let largest = files.architecture.largest_matrix() * size_of::<f32>();
                check(
                    "gradient",
                    largest as u64,
                    "set train.tuning = \"lora\", or choose a smaller model.name",
                )?;
            }
        }
        Ok(())
    }

    fn check_total(&self, costs: &Costs) -> Result<()> {
        let excess = self.bytes().saturating_sub(self.room.unwrap_or(u64::MAX));
        if excess == 0 {
            return Ok(());
        }
        // What was not set is at its least already.
        let Work { sampling, trainer, .. } = costs.work;
        let mut phases = trainer.iter().flat_map(|(_, course)| &course.phases);
        let has_micro_batch = phases.any(|phase| phase.train.micro_batch_tokens.is_some());
        // A larger adapter also makes passes, updates and its way to a worker larger.
        let lora =
            costs.work.lora.clone().map(|lora| LoraSettings { rank: NonZeroUsize::MIN, ..lora });
        let narrow = Costs { work: &Work { lora, ..costs.work.clone() }, ..*costs };
        let for_rank = self.bytes() - narrow.of(self.sizes).total();
        let cures = [
            (sampling.kv_cache_mib.is_some(), self.parts.cache, "lower worker.kv_cache_mib"),
            (sampling.batch_tokens.is_some(), self.parts.sampling, "lower worker.batch_tokens"),
            (has_micro_batch, self.parts.activations, "lower train.micro_batch_tokens"),
            (trainer.is_some() && !self.is_full, for_rank, "lower lora.rank"),
        ];
        let cures = cures.iter().filter(|(applies, ..)| *applies);
        let is_curable = cures.clone().map(|(_, bytes, _)| bytes).sum::<u64>() > excess;
        let would_fit_all = self.place.memory.is_some_and(|memory| self.bytes() <= memory.usable);
        let can_shrink = costs.work.roles().any(|files| !files.architecture.is_nf4);
        // The model is the last thing that anyone would change.
        let fix = match cures.max_by_key(|(_, bytes, _)| bytes) {
            Some((.., fix)) if is_curable => fix,
            _ if would_fit_all => "raise --memory-share",
            _ if trainer.is_some() && self.is_full => {
                "divide it among more ranks with train.sharding = \"full\" and --trainer-devices, or set train.tuning = \"lora\""
            }
            _ if can_shrink => {
                "set model.quantize = \"nf4\", choose a smaller model.name, or give it more memory"
            }
            _ => "choose a smaller model.name, or give it more memory",
        };
        bail!("this cannot fit in {self}; {fix}")
    }
}

fn describe(work: &Work, sizes: Sizes) -> Vec<String> {
    let mut settings = Vec::new();
    if !work.workers.is_empty() {
        settings.push(format!("worker.kv_cache_mib={}", sizes.worker.kv_cache_mib));
        settings.push(format!("worker.batch_tokens={}", sizes.worker.batch_tokens));
    }
    if let Some((files, course)) = work.trainer {
        let tokens = course.phases.iter().map(|phase| {
            phase
                .train
                .micro_batch_tokens
                .map_or(sizes.passes.micro_batch, |set| set.get() as usize)
        });
        let tokens = tokens.max().unwrap_or_default();
        settings.push(format!("train.micro_batch_tokens={tokens}"));
        let longest = sizes.passes.longest.max(tokens).min(files.architecture.context_length);
        settings.push(format!("sequences of up to {longest} tokens"));
        settings.extend((work.shards > 1).then(|| format!("as one of {} shards", work.shards)));
    }
    settings
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Parts { weights, cache, sampling, trained, activations, overhead } = self.parts;
        let parts = [
            ("weights", weights),
            ("KV cache", cache),
            ("sampling", sampling),
            (
                if self.is_full { "master weights and optimizer" } else { "adapter and optimizer" },
                trained,
            ),
            ("activations", activations),
            ("overhead", overhead),
        ];
        let parts = parts.into_iter().filter(|&(_, bytes)| bytes > 0);
        let parts =
            Vec::from_iter(parts.map(|(name, bytes)| format!("{name} {}", gigabytes(bytes))));
        let total = gigabytes(self.bytes());
        write!(f, "memory on {}: {}; up to {total} in all, ", self.place, parts.join(", "))?;
        match (self.place.memory, self.room) {
            (Some(memory), Some(room)) if room < memory.free => {
                write!(f, "{} allowed, {} free", gigabytes(room), gigabytes(memory.free))?;
            }
            (Some(memory), _) => write!(f, "{} free", gigabytes(memory.free))?,
            (None, _) => write!(f, "free memory unknown")?,
        }
        write!(f, "; with {}", self.settings.join(", "))
    }
}
