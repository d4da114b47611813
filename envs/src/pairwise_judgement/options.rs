//! The environment's options. Their names are those of Atropos, where it has them.

use std::num::NonZeroU64;

use rollcage_proto::MAX_KEPT_TOKENS;
use rollcage_proto::v1::Sampling;
use serde::{Deserialize, Serialize};

use super::verdict::letters;
use crate::environment::first_broken;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Options {
    pub(super) train_dataset: Option<String>,
    pub(super) eval_dataset: Option<String>,
    pub(super) num_choices: usize,
    eval_num_choices: Option<usize>,
    pub(super) thinking_mode: bool,
    pub(super) verdict_only: bool,
    reply_prefix: Option<String>,
    pub(super) custom_judgment_prompt: Option<String>,
    pub(super) custom_thinking_prompt: Option<String>,
    pub(super) custom_system_prompt: Option<String>,
    pub(super) seed: Option<u64>,
    pub(super) group_size: u32,
    rollout_temperature: f64,
    rollout_top_k: Option<u32>,
    rollout_top_p: Option<f64>,
    eval_temperature: f64,
    pub(super) train_max_tokens: u32,
    pub(super) eval_max_tokens: u32,
    pub(super) max_token_length: u32,
    pub(super) ensure_scores_are_not_same: bool,
    pub(super) inference_weight: f64,
    steps_per_eval: NonZeroU64,
    pub(super) eval_categories: Option<Vec<String>>,
    /// -1 logs every completion.
    pub(super) num_rollouts_per_group_for_logging: i64,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            train_dataset: None,
            eval_dataset: None,
            num_choices: 4,
            eval_num_choices: None,
            thinking_mode: false,
            verdict_only: false,
            reply_prefix: None,
            custom_judgment_prompt: None,
            custom_thinking_prompt: None,
            custom_system_prompt: None,
            seed: None,
            group_size: 16,
            rollout_temperature: 0.8,
            rollout_top_k: None,
            rollout_top_p: None,
            eval_temperature: 0.0,
            train_max_tokens: 4096,
            eval_max_tokens: 4096,
            max_token_length: 16384,
            ensure_scores_are_not_same: true,
            inference_weight: 1.0,
            steps_per_eval: const { NonZeroU64::new(25).unwrap() },
            eval_categories: None,
            num_rollouts_per_group_for_logging: 1,
        }
    }
}

impl Options {
    pub(crate) fn validate(&self) -> Result<(), String> {
        let has_data = self.train_dataset.is_some() || self.eval_dataset.is_some();
        let is_temperature = |value| (1e-3..=100.0).contains(&value);
        first_broken(&[
            ("train_dataset", has_data, "be set: a file, a folder or \"builtin:easy\""),
            ("num_choices", (2..=26).contains(&self.num_choices), "be from 2 to 26"),
            ("eval_num_choices", (2..=26).contains(&self.eval_num_choices()), "be from 2 to 26"),
            (
                "verdict_only",
                !(self.verdict_only && self.thinking_mode),
                "be false when thinking_mode is true",
            ),
            (
                "verdict_only",
                !(self.verdict_only && self.reply_prefix.is_some()),
                "be false when reply_prefix is set",
            ),
            (
                "group_size",
                (2..=4096).contains(&self.group_size),
                "be from 2 to 4096, since a reply is judged against its group; try 16",
            ),
            (
                "rollout_temperature",
                is_temperature(self.rollout_temperature),
                "be from 0.001 to 100, since greedy replies do not differ",
            ),
            (
                "rollout_top_k",
                self.rollout_top_k.is_none_or(|k| (1..=MAX_KEPT_TOKENS).contains(&k)),
                "be from 1 to 1024",
            ),
            (
                "rollout_top_p",
                self.rollout_top_p.is_none_or(|p| p > 0.0 && p <= 1.0),
                "be above 0 and at most 1",
            ),
            (
                "eval_temperature",
                self.eval_temperature == 0.0 || is_temperature(self.eval_temperature),
                "be 0, or from 0.001 to 100",
            ),
            ("max_token_length", self.max_token_length > 1, "be at least 2"),
            ("inference_weight", self.inference_weight > 0.0, "be above 0"),
            (
                "num_rollouts_per_group_for_logging",
                self.num_rollouts_per_group_for_logging >= -1,
                "be -1 for all, or 0 or more",
            ),
        ])
    }

    pub(crate) fn steps_per_eval(&self) -> Option<u64> {
        self.eval_dataset.as_ref().map(|_| self.steps_per_eval.get())
    }

    pub(super) fn eval_num_choices(&self) -> usize {
        self.eval_num_choices.unwrap_or(self.num_choices)
    }

    pub(super) fn reply_prefix(&self) -> &str {
        if self.verdict_only { "[[" } else { self.reply_prefix.as_deref().unwrap_or_default() }
    }

    pub(super) fn train_sampling(&self) -> Sampling {
        Sampling {
            top_k: self.rollout_top_k,
            top_p: self.rollout_top_p.filter(|&p| p < 1.0).map(|p| p as f32),
            ..self.sampling(self.rollout_temperature, self.train_max_tokens, self.num_choices)
        }
    }

    pub(super) fn eval_sampling(&self) -> Sampling {
        self.sampling(self.eval_temperature, self.eval_max_tokens, self.eval_num_choices())
    }

    fn sampling(&self, temperature: f64, max_tokens: u32, choices: usize) -> Sampling {
        Sampling {
            temperature: temperature as f32,
            max_new_tokens: if self.verdict_only { 1 } else { max_tokens },
            max_total_tokens: self.max_token_length,
            allowed_texts: letters(if self.verdict_only { choices } else { 0 })
                .map(String::from)
                .collect(),
            ..Default::default()
        }
    }
}
