//! All that a checkpoint keeps of a run, apart from its tensors.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::Evaluation;
use crate::gate::Gate;
use crate::headline::Headline;
use crate::refine::Pool;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Position {
    pub(crate) step: u64,
    /// In all phases, rolled back or not.
    pub(crate) updates: u64,
    pub(crate) place: Place,
    /// The digest of the last batch trained.
    pub(crate) history: String,
    /// Each environment's next ticket number.
    pub(crate) next_numbers: BTreeMap<String, u64>,
    pub(crate) first_evaluation: Option<Evaluation>,
    pub(crate) last_evaluation: Option<Evaluation>,
    /// The digest of the weights that the last evaluation is of.
    pub(crate) last_evaluated: String,
    /// The environments that have been evaluated at least once.
    #[serde(default)]
    pub(crate) baselined: BTreeSet<String>,
    #[serde(default)]
    pub(crate) headline: Headline,
    #[serde(default)]
    pub(crate) best: Option<Best>,
    /// Each was the best until the held-out items or their scoring changed.
    #[serde(default)]
    pub(crate) former_bests: Vec<Best>,
    /// Those of the newest checkpoints, oldest first.
    #[serde(default)]
    pub(crate) kept_steps: Vec<u64>,
    /// The checkpoints and snapshots of another run's folder, which it still points at.
    #[serde(default)]
    pub(crate) inherited: Vec<String>,
    /// As they were last recorded. Null until then.
    #[serde(default)]
    pub(crate) settings: serde_json::Value,
    pub(crate) gate: Gate,
    pub(crate) pool: Pool,
    /// Sums for the record of the gate's next decision.
    pub(crate) tally: BTreeMap<String, f64>,
    /// The length of each log, by its path in the run folder.
    pub(crate) log_lengths: BTreeMap<String, u64>,
}

/// The step with the best held-out score so far.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Best {
    pub step: u64,
    pub score: f64,
    /// Where every weight is trained, they may exist only here.
    pub(crate) snapshot: Option<String>,
}

/// The part of the course that is under way.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Place {
    /// Both from 0.
    pub(crate) round: u64,
    pub(crate) part: usize,
    /// The step after which it began, and each environment's next ticket number then.
    pub(crate) start: u64,
    pub(crate) first_numbers: BTreeMap<String, u64>,
    /// Its work is done, or its items have run out.
    pub(crate) is_done: bool,
    /// The snapshot that it began with, unless that was the base model.
    pub(crate) reference: Option<String>,
    /// PPO's, where it adapts.
    pub(crate) beta: Option<f64>,
}

impl Position {
    /// The weights with the digest `old` have the digest `new` from now on.
    pub(crate) fn rename_weights(&mut self, old: &str, new: &str) {
        for digest in [&mut self.last_evaluated, &mut self.gate.kept.digest] {
            if digest == old {
                *digest = new.into();
            }
        }
    }

    /// What it refers to, and so has to stay.
    pub(crate) fn snapshots(&self) -> Vec<String> {
        let best = self.best.iter().chain(&self.former_bests).flat_map(|best| &best.snapshot);
        let own = self.place.reference.iter().chain(best).chain([&self.gate.kept.snapshot]);
        own.chain(&self.inherited).cloned().collect()
    }
}
