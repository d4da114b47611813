//! The `[train]` and `[optimizer]` sections of a recipe.

use std::f64::consts::PI;
use std::num::{NonZeroU32, NonZeroU64};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::PassLimits;
use crate::rules::{first_broken, is_non_negative};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct TrainSettings {
    /// `grpo`, `ppo`, `sft` or `dpo`. Unless set, `sft` for environments that hold examples, `dpo`
    /// for those that hold pairs, and else `grpo`.
    pub objective: Option<ObjectiveKind>,
    /// What is trained: `lora`, an adapter, or `full`, every weight of the model.
    pub tuning: Tuning,
    /// `none`: each rank has the whole model. `full`: each has its share of the weights, the
    /// gradients and the optimizer, and every pass computes its layers twice.
    pub sharding: Sharding,
    /// In each phase. Fewer if an environment's `epochs` run out.
    pub steps: u64,
    /// How often the phases are gone through.
    pub rounds: NonZeroU64,
    /// Replies a step; a multiple of every environment's group size.
    pub batch_size: u32,
    /// How many steps old a group's weights may be. 0 is on-policy and repeatable; more lets
    /// sampling overlap training.
    pub max_staleness: u64,
    /// The updates that a batch is split into, each normalised by itself.
    pub(crate) substeps: NonZeroU32,
    /// Tokens in one backward pass, which sets the trainer's memory. Exceeded only by one long
    /// sequence, or up to twice a long prompt. Unless set, it follows the free memory: up to 16384
    /// on CUDA, and 1280 elsewhere.
    pub micro_batch_tokens: Option<NonZeroU32>,
    #[serde(skip)]
    pub(crate) limits: PassLimits,
    /// Keep only each layer's input and compute the rest twice: `always`, `never`, or `auto` for
    /// passes over the budget.
    pub(crate) recompute: Recompute,
    /// Steps between checkpoints.
    pub(crate) checkpoint_every: NonZeroU64,
    /// How many of the newest checkpoints to keep, besides one that a recovery may need. Each can
    /// be used as `RUN@STEP`.
    pub(crate) keep_checkpoints: NonZeroU32,
    /// After this many steps in a row with no update, or in which over a tenth of an environment's
    /// replies have no score, the run stops and says why.
    pub(crate) max_empty_steps: NonZeroU64,
    /// A control experiment: deal each group's rewards, and a teacher's ratings of its tokens, at
    /// random, so that nothing should be learned.
    pub(crate) shuffle_rewards: bool,
    /// Measure how far each step moved the policy, with one more forward pass.
    pub(crate) compute_post_kl: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ObjectiveKind {
    #[default]
    Grpo,
    Ppo,
    Sft,
    Dpo,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Tuning {
    Lora,
    Full,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Sharding {
    None,
    Full,
}

impl TrainSettings {
    pub fn validate(&self) -> Result<(), String> {
        let can_shard = self.sharding == Sharding::None || self.recompute != Recompute::Never;
        let rule = "not be \"never\" with train.sharding, since a rank keeps no layer's weights; leave it out";
        first_broken("train", &[("recompute", can_shard, rule)])
    }
}

impl Default for TrainSettings {
    fn default() -> Self {
        Self {
            objective: None,
            tuning: Tuning::Lora,
            sharding: Sharding::None,
            steps: 2000,
            rounds: NonZeroU64::MIN,
            substeps: NonZeroU32::MIN,
            compute_post_kl: false,
            batch_size: 1024,
            max_staleness: 4,
            micro_batch_tokens: None,
            limits: PassLimits::USUAL,
            recompute: Recompute::Auto,
            checkpoint_every: const { NonZeroU64::new(10).unwrap() },
            keep_checkpoints: NonZeroU32::MIN,
            max_empty_steps: const { NonZeroU64::new(5).unwrap() },
            shuffle_rewards: false,
        }
    }
}

/// When to keep only each layer's input, and compute the rest again in the backward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Recompute {
    /// For micro-batches that cannot be kept within the token budget.
    Auto,
    Always,
    Never,
}

/// AdamW, after clipping by the global norm.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct OptimizerSettings {
    /// Short runs on small models want more.
    pub learning_rate: f64,
    /// As in PyTorch's AdamW.
    pub(crate) betas: [f64; 2],
    /// As in PyTorch's AdamW.
    pub(crate) epsilon: f64,
    /// As in PyTorch's AdamW.
    pub(crate) weight_decay: f64,
    /// One norm over all that is trained; `inf` turns clipping off.
    pub(crate) max_grad_norm: f64,
    /// `constant`, `linear` or `cosine`, by updates, as in transformers.
    schedule: Schedule,
    /// Updates over which the rate rises from 0.
    warmup_steps: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Schedule {
    Constant,
    Linear,
    Cosine,
}

impl Default for OptimizerSettings {
    fn default() -> Self {
        Self {
            learning_rate: 1e-5,
            betas: [0.9, 0.999],
            epsilon: 1e-8,
            weight_decay: 0.0,
            max_grad_norm: 1.0,
            schedule: Schedule::Constant,
            warmup_steps: 0,
        }
    }
}

impl OptimizerSettings {
    pub fn validate(&self) -> Result<(), String> {
        first_broken(
            "optimizer",
            &[
                ("learning_rate", is_non_negative(self.learning_rate), "be 0 or more"),
                (
                    "betas",
                    self.betas.iter().all(|beta| (0.0..1.0).contains(beta)),
                    "be at least 0 and below 1",
                ),
                ("epsilon", self.epsilon.is_finite() && self.epsilon > 0.0, "be above 0"),
                ("weight_decay", is_non_negative(self.weight_decay), "be 0 or more"),
                ("max_grad_norm", self.max_grad_norm > 0.0, "be above 0, or inf for no clipping"),
            ],
        )
    }

    /// The rate after `done` of `total` updates, as in transformers.
    pub(crate) fn rate(&self, done: u64, total: u64) -> f64 {
        let warmup = self.warmup_steps;
        if done < warmup {
            return self.learning_rate * done as f64 / warmup as f64;
        }
        let progress = (done - warmup) as f64 / total.saturating_sub(warmup).max(1) as f64;
        let progress = progress.min(1.0);
        self.learning_rate
            * match self.schedule {
                Schedule::Constant => 1.0,
                Schedule::Linear => 1.0 - progress,
                Schedule::Cosine => (1.0 + (PI * progress).cos()) / 2.0,
            }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn schedules_warm_up_from_zero_and_then_decay() {
        for (schedule, late) in
            [(Schedule::Constant, 2.0), (Schedule::Linear, 0.5), (Schedule::Cosine, 0.292_893)]
        {
            let settings = OptimizerSettings {
                learning_rate: 2.0,
                schedule,
                warmup_steps: 2,
                ..Default::default()
            };
            assert_eq!([0, 1, 2].map(|done| settings.rate(done, 10)), [0.0, 1.0, 2.0]);
            assert!((settings.rate(8, 10) - late).abs() < 1e-6);
        }
    }
}
