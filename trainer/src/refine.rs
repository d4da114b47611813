//! The pairs that a round of refinement gathers, and those that earlier rounds left for replay.

use std::collections::BTreeSet;
use std::num::{NonZeroU32, NonZeroUsize};

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use rollcage_proto::errand::Pair;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::rules::{first_broken, is_non_negative};

/// The `[refine]` section of a recipe.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct RefineSettings {
    /// The rate for a round's pairs; `optimizer.learning_rate` unless set.
    pub(crate) sft_learning_rate: Option<f64>,
    /// Passes over the pairs.
    pub(crate) sft_epochs: NonZeroU32,
    /// Pairs in one update.
    pub(crate) sft_batch_size: NonZeroUsize,
    /// The share of a kept round's pairs, best first, that later rounds train on again.
    replay_fraction: f64,
    /// When the replay buffer holds this many, the lowest scores leave, oldest first.
    replay_max: usize,
    /// If false, each round's pairs stay in `samples/pairs/`.
    pub(crate) discard_raw_after_distill: bool,
}

impl Default for RefineSettings {
    fn default() -> Self {
        Self {
            sft_learning_rate: None,
            sft_epochs: NonZeroU32::MIN,
            sft_batch_size: const { NonZeroUsize::new(8).unwrap() },
            replay_fraction: 0.2,
            replay_max: 2000,
            discard_raw_after_distill: true,
        }
    }
}

impl RefineSettings {
    pub fn validate(&self) -> Result<(), String> {
        first_broken(
            "refine",
            &[
                (
                    "sft_learning_rate",
                    self.sft_learning_rate.is_none_or(is_non_negative),
                    "be 0 or more",
                ),
                ("replay_fraction", (0.0..=1.0).contains(&self.replay_fraction), "be from 0 to 1"),
                (
                    "replay_max",
                    self.replay_max <= 10_000,
                    "be at most 10000, since every checkpoint holds them",
                ),
            ],
        )
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pool {
    /// This round's.
    pub(crate) accepted: Vec<Pair>,
    /// Oldest first.
    pub(crate) replay: Vec<Pair>,
    /// Digests of the chunks that any round has rated.
    pub(crate) seen: BTreeSet<String>,
}

impl Pool {
    /// What one epoch trains on. Replay alone would teach nothing new.
    pub(crate) fn lesson(&self, seed: u64) -> Vec<&Pair> {
        let replay = self.replay.iter().filter(|_| !self.accepted.is_empty());
        let mut pairs = Vec::from_iter(self.accepted.iter().chain(replay));
        pairs.shuffle(&mut ChaCha8Rng::seed_from_u64(seed));
        pairs
    }

    /// Ends the round. Only one that is kept leaves anything for later rounds to train on.
    pub(crate) fn settle(&mut self, settings: &RefineSettings, is_kept: bool) {
        let mut accepted = std::mem::take(&mut self.accepted);
        let count = (settings.replay_fraction * accepted.len() as f64 - 1e-9).ceil() as usize;
        accepted.sort_by(|a, b| b.score.total_cmp(&a.score));
        self.replay.extend(accepted.into_iter().take(if is_kept { count } else { 0 }));
        while self.replay.len() > settings.replay_max {
            let score = |at: &usize| self.replay[*at].score;
            let lowest = (0..self.replay.len()).min_by(|a, b| score(a).total_cmp(&score(b)));
            self.replay.remove(lowest.unwrap_or(0));
        }
    }
}

/// JSON Lines, without the ids.
pub(crate) fn lines(pairs: &[Pair]) -> String {
    let plain =
        |pair: &Pair| Pair { prompt_ids: Vec::new(), response_ids: Vec::new(), ..pair.clone() };
    pairs.iter().map(|pair| format!("{}\n", serde_json::json!(plain(pair)))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replay_takes_the_best_of_kept_rounds_and_sheds_the_lowest_oldest_first() {
        let (settings, mut pool) = (
            RefineSettings { replay_fraction: 0.5, replay_max: 3, ..Default::default() },
            Pool::default(),
        );
        let mut round = |round, scores: &[f64], is_kept| {
            pool.accepted =
                scores.iter().map(|&score| Pair { score, round, ..Default::default() }).collect();
            let trained = pool.lesson(0).len();
            pool.settle(&settings, is_kept);
            (trained, Vec::from_iter(pool.replay.iter().map(|pair| (pair.round, pair.score))))
        };
        assert_eq!(round(1, &[0.7, 0.9, 0.8], true), (3, vec![(1, 0.9), (1, 0.8)]));
        assert_eq!(round(2, &[1.0], false), (3, vec![(1, 0.9), (1, 0.8)]));
        assert_eq!(round(3, &[], true).0, 0);
        assert_eq!(round(4, &[0.8, 1.0, 0.7], true), (5, vec![(1, 0.9), (4, 1.0), (4, 0.8)]));
    }
}
