//! The messages of `ranks.proto`, and micro-batches as such.

use std::sync::Arc;

use rollcage_kernels::{Extent, Layout, Run, Target};

pub(crate) use self::generated::Loaded;
pub(super) use self::generated::note::Body;
pub(super) use self::generated::*;
use crate::PassLimits;
use crate::packing::MicroBatch;

#[allow(clippy::all, unreachable_pub, reason = "generated code")]
mod generated {
    tonic::include_proto!("rollcage.ranks");
}

impl Pass {
    pub(super) fn new(kind: pass::Kind, batch: &MicroBatch) -> Self {
        let run = |run: &Run| pass::Run {
            rows: run.rows as u64,
            context: run
                .context
                .iter()
                .map(|&Extent { slot, len }| pass::Extent { slot: slot as u64, len: len as u64 })
                .collect(),
        };
        let mut sets = Vec::<pass::Set>::new();
        let target = |(target, &row): (&Target, &usize)| {
            // Neighbours mostly have one set, which then travels once.
            let allowed = target.allowed.as_deref().map(|ids| {
                if sets.last().is_none_or(|last| last.ids != ids) {
                    sets.push(pass::Set { ids: ids.into() });
                }
                sets.len() as u32 - 1
            });
            let Target { token, temperature, .. } = *target;
            pass::Target { row: row as u64, token, temperature, allowed }
        };
        Self {
            kind: kind.into(),
            tokens: batch.tokens.clone(),
            runs: batch.runs.iter().map(run).collect(),
            targets: batch.targets.iter().zip(&batch.target_rows).map(target).collect(),
            sets,
            ..Default::default()
        }
    }

    /// Without its `examples`, which are the lead's business.
    pub(super) fn into_batch(self) -> MicroBatch {
        let extent =
            |&pass::Extent { slot, len }| Extent { slot: slot as usize, len: len as usize };
        let runs = Vec::from_iter(self.runs.iter().map(|run| Run {
            rows: run.rows as usize,
            context: run.context.iter().map(extent).collect(),
        }));
        let sets = Vec::from_iter(self.sets.into_iter().map(|set| Arc::<[u32]>::from(set.ids)));
        let target = |&pass::Target { token, temperature, allowed, .. }| Target {
            token,
            temperature,
            allowed: allowed.map(|index| sets[index as usize].clone()),
        };
        MicroBatch {
            tokens: self.tokens,
            layout: Arc::new(Layout::new(&runs)),
            runs,
            examples: Vec::new(),
            targets: self.targets.iter().map(target).collect(),
            target_rows: self.targets.iter().map(|target| target.row as usize).collect(),
        }
    }
}

impl Loaded {
    pub(crate) fn new(model: String, limits: PassLimits) -> Self {
        Self { model, micro_batch: limits.micro_batch as u64, longest: limits.longest as u64 }
    }

    pub(super) fn limits(&self) -> PassLimits {
        PassLimits { micro_batch: self.micro_batch as usize, longest: self.longest as usize }
    }
}
