//! The environment's options.

use super::bank;
use super::task::COLUMNS;
use crate::data::DataOptions;
use crate::options::{OptionsError, Reader, section};
use crate::sampling::SamplingOptions;

section! {
    pub(super) struct Rules {
        /// Examples that the policy is shown
        pub(super) train_examples_visible: usize = 3,
        /// Hidden examples that its prompt is scored on
        pub(super) test_examples_per_episode: usize = 6,
        /// The longest that the target's output may be
        pub(super) max_target_output_tokens: u32 = 48,
        /// Attempts in an episode. Only the last is rewarded
        pub(super) turn_limit: u32 = 1,
        /// With several turns, the hidden examples whose results are shown after an attempt
        pub(super) feedback_examples: usize = 2,
        /// With several turns, the other hidden examples, which the last attempt is scored on
        pub(super) scoring_examples: usize = 4,
        /// The share of the empty prompt's score that is taken off
        pub(super) baseline_subtract: f64 = 0.5,
        /// What each token of the prompt costs
        pub(super) lambda_len: f64 = 0.002,
        /// What it costs to copy all of the hidden inputs
        pub(super) lambda_leak: f64 = 1.0,
        /// A prompt with fewer tokens than this is penalised
        pub(super) min_tokens_floor: u32 = 5,
        /// That penalty, for an empty prompt
        pub(super) min_tokens_penalty: f64 = 0.25,
        /// Different draws of each task's examples in training
        pub(super) seeds_per_task: u64 = 4,
        /// Draws of each task in an evaluation. Training uses none of them
        pub(super) eval_seeds_per_task: u64 = 1,
        /// Evaluate on the training tasks too, and report them apart
        pub(super) eval_trained_tasks: bool = true,
    }
}

fn variable(name: &str, default: &str) -> String {
    let value = std::env::var(format!("PROMPT_GOLF_{name}")).unwrap_or_default();
    Some(value.trim()).filter(|value| !value.is_empty()).unwrap_or(default).into()
}

section! {
    struct Models {
        /// `hf` is a real model, and `mock` a few fixed rules. PROMPT_GOLF_TARGET_BACKEND sets the default
        target_backend: String = variable("TARGET_BACKEND", "hf"),
        /// The frozen model that is steered. PROMPT_GOLF_TARGET_MODEL sets the default
        target_model: String = variable("TARGET_MODEL", "Qwen/Qwen2.5-0.5B-Instruct"),
        /// The same for the judge, which is loaded only if a task needs it. From PROMPT_GOLF_JUDGE_BACKEND
        judge_backend: String = variable("JUDGE_BACKEND", "hf"),
        /// From PROMPT_GOLF_JUDGE_MODEL
        judge_model: String = variable("JUDGE_MODEL", "Qwen/Qwen3-8B"),
    }
}

#[derive(Clone, Debug)]
pub(super) struct Options {
    pub(super) rules: Rules,
    /// `None` is the rule-based one.
    pub(super) target: Option<String>,
    pub(super) judge: Option<String>,
    pub(super) data: DataOptions,
    pub(super) replies: SamplingOptions,
}

impl Options {
    pub(super) fn warn_of_mock(&self) {
        for (role, _) in [("target", &self.target), ("judge", &self.judge)]
            .iter()
            .filter(|(_, model)| model.is_none())
        {
            tracing::warn!(
                "the {role} is the rule-based mock, so scores say nothing of a real model; set {role}_backend = \"hf\" for one"
            );
        }
    }

    pub(super) fn read(reader: &mut Reader) -> Result<Self, OptionsError> {
        let (rules, models) = (reader.read::<Rules>()?, reader.read::<Models>()?);
        let mut model = |option: &str, backend: &str, name: String| {
            let backend = backend.trim().to_lowercase();
            reader.require(
                option,
                ["hf", "mock"].contains(&&backend[..]),
                "be hf or mock, as must its PROMPT_GOLF_ variable",
            );
            (backend != "mock").then_some(name)
        };
        let target = model("target_backend", &models.target_backend, models.target_model);
        let judge = model("judge_backend", &models.judge_backend, models.judge_model);
        for (option, value) in [
            ("test_examples_per_episode", rules.test_examples_per_episode as u64),
            ("max_target_output_tokens", rules.max_target_output_tokens.into()),
            ("turn_limit", rules.turn_limit.into()),
            ("feedback_examples", rules.feedback_examples as u64),
            ("scoring_examples", rules.scoring_examples as u64),
            ("seeds_per_task", rules.seeds_per_task),
            ("eval_seeds_per_task", rules.eval_seeds_per_task),
        ] {
            reader.require(option, (1..=1_000_000).contains(&value), "be from 1 to 1000000");
        }
        let data = DataOptions::read_with(reader, Some(&COLUMNS), |defaults| {
            defaults.train_dataset = Some(bank::NAME.into())
        })?;
        let replies = SamplingOptions::read_with(reader, |defaults| {
            (defaults.group_size, defaults.rollout_temperature) = (8, 0.9);
            (defaults.train_max_tokens, defaults.eval_max_tokens) = (256, 256);
        })?;
        Ok(Self { rules, target, judge, data, replies })
    }
}
