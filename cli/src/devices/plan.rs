//! What a model's roles will take of a device's memory, against what it has.

use std::fmt;

use anyhow::{Result, ensure};
use rollcage_inference_worker::WorkerSettings;
use rollcage_model::{AdapterShape, Architecture, Device};

use super::Place;
use crate::machine;
use crate::recipe::Recipe;

/// The adapter, its two moments, two gradients, and what an update makes on the way.
const ADAPTER_COPIES: usize = 8;

struct Part {
    name: &'static str,
    bytes: u64,
    /// The largest single buffer.
    buffer: u64,
    fix: &'static str,
}

pub(crate) struct Plan {
    pub(super) place: Place,
    parts: Vec<Part>,
}

fn gigabytes(bytes: u64) -> String {
    format!("{:.2} GB", bytes as f64 / 1e9)
}

impl Plan {
    /// For a worker, a trainer, or both on one copy of the weights.
    pub(crate) fn new(
        place: &Place,
        model: &Architecture,
        worker: Option<WorkerSettings>,
        trainer: Option<&Recipe>,
    ) -> Self {
        let (element, stored) = (place.element_bytes(), place.weight_bytes(model));
        // The CPU keeps a transposed copy of the head for the backward pass.
        let is_copied = place.device == Device::Cpu && trainer.is_some();
        let copy = if is_copied { model.matrix_parameters()[1] } else { 0 };
        let mut parts = vec![Part {
            name: "weights",
            bytes: ((model.parameters() + copy) * stored) as u64,
            buffer: (model.matrix_parameters()[1] * stored) as u64,
            fix: "choose a smaller model.name",
        }];
        let mut passing = 0;
        if let Some(worker) = worker {
            let bytes = u64::from(worker.kv_cache_mib.get()) << 20;
            let (buffer, fix) = (bytes / (2 * model.layers as u64), "lower worker.kv_cache_mib");
            parts.push(Part { name: "KV cache", bytes, buffer, fix });
            let tokens = worker.batch_tokens.get() as usize;
            let buffer = (tokens * model.intermediate_size * element) as u64;
            passing = 6 * buffer + (tokens.min(512) * model.vocab_size * size_of::<f32>()) as u64;
            parts.push(Part {
                name: "sampling",
                bytes: passing,
                buffer,
                fix: "lower worker.batch_tokens",
            });
        }
        if let Some(recipe) = trainer {
            let buffer =
                (AdapterShape::new(model, &recipe.lora).parameters() * size_of::<f32>()) as u64;
            let bytes = ADAPTER_COPIES as u64 * buffer;
            parts.push(Part {
                name: "adapter and optimizer",
                bytes,
                buffer,
                fix: "lower lora.rank",
            });
            let passes =
                recipe.course.phases.iter().map(|phase| &phase.train).chain([&recipe.train]);
            let bytes =
                passes.map(|train| train.pass_bytes(model, recipe.lora.rank.get(), element)).max();
            let fix = "lower train.micro_batch_tokens, or set train.recompute to \"always\"";
            parts.push(Part { name: "activations", bytes: bytes.unwrap_or(0), buffer: 0, fix });
            passing += bytes.unwrap_or(0);
        }
        if let Some(page) = place.max_buffer_bytes {
            // CubeCL's pools grow by pages of a fixed share of the card.
            parts.push(Part {
                name: "allocator",
                bytes: page / 3 + passing / 4,
                buffer: 0,
                fix: "",
            });
        }
        Self { place: place.clone(), parts }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.parts.iter().map(|part| part.bytes).sum()
    }

    /// Refuses what cannot fit. On the CPU that is more than the machine has in all, since the KV
    /// cache takes memory only as it fills, and other programs can give way.
    pub(crate) fn checked(self) -> Result<Self> {
        let limit = self.place.max_buffer_bytes.unwrap_or(u64::MAX);
        for Part { name, buffer, fix, .. } in &self.parts {
            ensure!(
                *buffer <= limit,
                "the {name} would need a buffer of {}, and {} allows {}; {fix}",
                gigabytes(*buffer),
                self.place.device,
                gigabytes(limit)
            );
        }
        let room = match self.place.device {
            Device::Cpu => machine::total_memory(),
            _ => self.place.free_bytes,
        };
        let excess = self.bytes().saturating_sub(room.unwrap_or(u64::MAX));
        // The model is the last thing that anyone would change.
        let settings = self.parts[1..].iter().filter(|part| !part.fix.is_empty());
        let has_cure = settings.clone().map(|part| part.bytes).sum::<u64>() > excess;
        let largest = settings.max_by_key(|part| part.bytes).filter(|_| has_cure);
        ensure!(
            excess == 0,
            "this cannot fit in {self}; {}",
            largest.unwrap_or(&self.parts[0]).fix
        );
        Ok(self)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts =
            self.parts.iter().map(|part| format!("{} {}", part.name, gigabytes(part.bytes)));
        let free = self
            .place
            .free_bytes
            .map_or("free memory unknown".into(), |bytes| format!("{} free", gigabytes(bytes)));
        let (parts, total) = (Vec::from_iter(parts).join(", "), gigabytes(self.bytes()));
        write!(f, "memory on {}: {parts}; up to {total} in all, {free}", self.place)
    }
}
