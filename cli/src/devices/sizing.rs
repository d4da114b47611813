//! Choosing the sizes that a recipe leaves unset, to fill the memory that there is.

use std::num::NonZeroU32;
use std::ops::RangeInclusive;

use rollcage_inference_worker::WorkerSizes;
use rollcage_model::Device;
use rollcage_trainer::PassLimits;

use super::costs::{Costs, Sizes};

/// Passes are multiples of this many tokens.
const GRAIN: usize = 256;
/// With room for less, a plan is refused.
const SHORTEST_SEQUENCE: usize = 1024;
/// More cache than this would stay empty.
const MOST_CACHED_TOKENS: usize = 1 << 22;
/// A worker's passes take at most this part of the spare memory, on top of what its logits and
/// graphs need at any size. The cache serves it better.
const SAMPLING_SHARE: u64 = 20;

/// The last value that `fits`, or the first if none does. Any that fit come first.
fn largest(range: RangeInclusive<usize>, fits: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = range.into_inner();
    while low < high {
        let middle = high - (high - low) / 2;
        if fits(middle) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    low
}

impl Sizes {
    fn with_cache(self, kv_cache_mib: usize) -> Self {
        Self { worker: WorkerSizes { kv_cache_mib, ..self.worker }, ..self }
    }

    fn with_batch(self, batch_tokens: usize) -> Self {
        Self { worker: WorkerSizes { batch_tokens, ..self.worker }, ..self }
    }

    fn with_micro_batch(self, micro_batch: usize) -> Self {
        Self { passes: PassLimits { micro_batch, ..self.passes }, ..self }
    }

    fn with_longest(self, longest: usize) -> Self {
        Self { passes: PassLimits { longest, ..self.passes }, ..self }
    }
}

impl Costs<'_> {
    /// These sizes, but for those that the worker's settings fix. The trainer's phases each put
    /// their own micro-batch first.
    fn unless_set(&self, worker: WorkerSizes, passes: PassLimits) -> Sizes {
        let or = |set: Option<NonZeroU32>, size| set.map_or(size, |set| set.get() as usize);
        let settings = self.work.sampling;
        let worker = WorkerSizes {
            kv_cache_mib: or(settings.kv_cache_mib, worker.kv_cache_mib.min(self.most_cache_mib())),
            batch_tokens: or(settings.batch_tokens, worker.batch_tokens),
        };
        Sizes { worker, passes }
    }

    /// With less, the work cannot be done.
    pub(super) fn least(&self) -> Sizes {
        let longest = SHORTEST_SEQUENCE.min(self.work.longest_sequence);
        let worker = WorkerSizes { kv_cache_mib: self.cache_mib(longest), batch_tokens: GRAIN };
        self.unless_set(worker, PassLimits { micro_batch: GRAIN, longest })
    }

    /// With more, a CPU is no faster.
    pub(super) fn usual(&self) -> Sizes {
        let worker = WorkerSizes { kv_cache_mib: 2048, batch_tokens: 768 };
        let longest = self.work.longest_sequence;
        self.unless_set(worker, PassLimits { longest, ..PassLimits::USUAL })
    }

    fn most(&self) -> Sizes {
        if !matches!(self.place.device, Device::Cuda(_)) {
            return self.usual();
        }
        let kv_cache_mib = self.cache_mib(MOST_CACHED_TOKENS);
        let passes = PassLimits { micro_batch: 16_384, longest: self.work.longest_sequence };
        self.unless_set(WorkerSizes { kv_cache_mib, batch_tokens: 8192 }, passes)
    }

    /// The best sizes that fit in `room` bytes, or the least if none do.
    pub(super) fn fill(&self, room: u64) -> Sizes {
        let bytes = |sizes| self.of(sizes).total();
        let most = self.most();
        let mut sizes = self.least();

        let for_sampling = bytes(sizes) + room.saturating_sub(bytes(sizes)) / SAMPLING_SHARE;
        if self.work.sampling.batch_tokens.is_none() {
            let grains = largest(1..=most.worker.batch_tokens / GRAIN, |grains| {
                bytes(sizes.with_batch(grains * GRAIN)) <= for_sampling
            });
            sizes = sizes.with_batch(grains * GRAIN);
        }

        // Before anything grows for speed, the longest sequence has to fit the cache and a pass.
        let least_cache = sizes.worker.kv_cache_mib;
        let most_cache = most.worker.kv_cache_mib.max(least_cache);
        let holding = |tokens| {
            sizes
                .with_longest(tokens)
                .with_cache(self.cache_mib(tokens).clamp(least_cache, most_cache))
        };
        let lengths = sizes.passes.longest..=most.passes.longest;
        sizes = holding(largest(lengths, |tokens| bytes(holding(tokens)) <= room));

        // Activations and the cache share the rest evenly, unless the cache has no use for its half.
        let parts = self.of(sizes);
        let shared = parts.activations + parts.cache + room.saturating_sub(parts.total());
        let for_cache = (shared / 2).min(self.of(most).cache);
        let for_activations = (shared - for_cache).max(parts.activations);
        let grains = largest(1..=most.passes.micro_batch / GRAIN, |grains| {
            let parts = self.of(sizes.with_micro_batch(grains * GRAIN));
            parts.activations <= for_activations && parts.total() <= room
        });
        sizes = sizes.with_micro_batch(grains * GRAIN);
        let caches = sizes.worker.kv_cache_mib..=most_cache;
        sizes = sizes.with_cache(largest(caches, |mib| bytes(sizes.with_cache(mib)) <= room));

        // Longer passes may fit in what is planned already.
        let lengths = sizes.passes.longest..=2 * most.passes.longest;
        sizes.with_longest(largest(lengths, |tokens| {
            bytes(sizes.with_longest(tokens)) <= bytes(sizes)
        }))
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::seq::IndexedRandom;
    use rand::{RngExt, SeedableRng};
    use rollcage_model::ModelFiles;

    use super::*;
    use crate::devices::{Place, Work};
    use crate::recipe::Recipe;

    fn card() -> Place {
        Place {
            device: Device::Cuda(0),
            name: String::new(),
            memory: None,
            max_buffer_bytes: 8 << 30,
            element_bytes: 2,
            stored_bytes: 2,
            is_software: false,
        }
    }

    #[test]
    fn sizes_fit_keep_what_was_set_and_leave_little_unused() {
        let mut random = StdRng::seed_from_u64(0);
        let mut fitted = 0;
        for _ in 0..60 {
            let folder = tempfile::tempdir().unwrap();
            let shape = ModelFiles::random_shapes()[1..].choose(&mut random).copied().unwrap();
            let files = ModelFiles::random(shape, folder.path()).unwrap();
            let all =
                ["worker.kv_cache_mib=3000", "worker.batch_tokens=300", "train.recompute=never"];
            let mut sets = Vec::from_iter(all.map(String::from));
            sets.retain(|_| random.random_bool(0.3));
            sets.push("model.device=cpu".into());
            let recipe = Recipe::load("bench-reason", &sets).unwrap();
            let work = Work::of_run(&files, &[], &recipe).unwrap().remove(0);
            let costs = Costs { place: &card(), work: &work };
            let room = random.random_range(2..80) * 1_000_000_000;

            let sizes = costs.fill(room);
            let bytes = costs.of(sizes).total();
            let case = format!("{shape} in {room} with {sets:?}: {sizes:?}");
            assert_eq!(bytes <= room, costs.of(costs.least()).total() <= room, "{case}");
            assert!(
                recipe.worker.batch_tokens.is_none() || sizes.worker.batch_tokens == 300,
                "{case}"
            );
            match recipe.worker.kv_cache_mib {
                Some(_) => assert_eq!(sizes.worker.kv_cache_mib, 3000, "{case}"),
                None => assert!(bytes + 10_000_000 > room, "{case}"),
            }
            fitted += usize::from(bytes <= room);
        }
        assert!((40..60).contains(&fitted), "{fitted}");
    }
}
