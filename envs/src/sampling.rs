//! The options that say how the policy is sampled, which every type with items shares.

use rollcage_proto::MAX_KEPT_TOKENS;
use rollcage_proto::v1::{Profile, Sampling};
use serde_json::{Value, json};

use crate::context::Context;
use crate::data::Purpose;
use crate::options::{OptionsError, Reader, section};

section! {
    pub(crate) struct SamplingOptions {
        /// Replies to each training item
        pub(crate) group_size: u32 = 16,
        /// The temperature of replies in training
        pub(crate) rollout_temperature: f64 = 0.8,
        /// Sample from this many of the likeliest tokens, at most 1024
        rollout_top_k: Option<u32> = None,
        /// Sample from the likeliest tokens that have this much probability, at most 1024 of them
        rollout_top_p: Option<f64> = None,
        /// The temperature of held-out replies; 0 is greedy
        pub(crate) eval_temperature: f64 = 0.0,
        /// Replies to each held-out item, for `eval/pass@K`. Unless set, 1
        pub(crate) eval_samples: Option<u32> = None,
        /// A reply's length in training; 0 is all the room left
        pub(crate) train_max_tokens: u32 = 4096,
        /// A held-out reply's length
        pub(crate) eval_max_tokens: u32 = 4096,
        /// Prompt plus reply; the model's context wins if it is shorter
        pub(crate) max_token_length: u32 = 16384,
        /// Replaces the whole system message
        pub(crate) custom_system_prompt: Option<String> = None,
        /// Prefills the reply. The prefix is scored with the reply and carries no loss
        pub(crate) reply_prefix: Option<String> = None,
        /// A reply ends at the first of these strings, which stays in it and is trained
        stop: Option<Vec<String>> = None,
        /// Drop groups whose rewards are all equal, and sample others in their place
        pub(crate) ensure_scores_are_not_same: bool = true,
        /// An item whose rewards were all equal sits out 2 passes over the data, then 4, and so on up to this many
        pub(crate) max_rest_epochs: Option<u32> = None,
        /// Replies of each group in samples/train.jsonl; -1 for all
        num_rollouts_per_group_for_logging: i64 = 1,
        /// How many of each step's groups are logged there, counting from the last
        pub(crate) num_rollouts_to_keep: usize = 32,
    }
}

impl SamplingOptions {
    pub(crate) fn read(reader: &mut Reader) -> Result<Self, OptionsError> {
        Self::read_with(reader, |_| ())
    }

    /// For a type with other defaults.
    pub(crate) fn read_with(
        reader: &mut Reader,
        change: impl FnOnce(&mut Self),
    ) -> Result<Self, OptionsError> {
        let mut defaults = Self::default();
        change(&mut defaults);
        let options = reader.read_over(defaults)?;
        let least = if options.ensure_scores_are_not_same { 2 } else { 1 };
        let is_temperature = |value| (1e-3..=100.0).contains(&value);
        let stops = options.stop.as_deref().unwrap_or_default();
        for (option, holds, rule) in [
            (
                "stop",
                stops.len() <= 32 && stops.iter().all(|stop| (1..=256).contains(&stop.len())),
                "be a list of at most 32 strings, each of 1 to 256 bytes",
            ),
            (
                "group_size",
                (least..=4096).contains(&options.group_size),
                "be from 2 to 4096, since a reply is judged against its group; try 16, or for 1 set ensure_scores_are_not_same = false",
            ),
            (
                "rollout_temperature",
                is_temperature(options.rollout_temperature),
                "be from 0.001 to 100, since greedy replies do not differ",
            ),
            (
                "rollout_top_k",
                options.rollout_top_k.is_none_or(|k| (1..=MAX_KEPT_TOKENS).contains(&k)),
                "be from 1 to 1024",
            ),
            (
                "rollout_top_p",
                options.rollout_top_p.is_none_or(|p| p > 0.0 && p <= 1.0),
                "be above 0 and at most 1",
            ),
            (
                "eval_temperature",
                options.eval_temperature == 0.0 || is_temperature(options.eval_temperature),
                "be 0, or from 0.001 to 100",
            ),
            (
                "eval_samples",
                options.eval_samples.is_none_or(|count| (1..=1024).contains(&count)),
                "be from 1 to 1024",
            ),
            (
                "eval_temperature",
                options.eval_temperature > 0.0 || options.eval_samples.unwrap_or(1) <= 1,
                "be above 0 with eval_samples, since greedy replies do not differ; try 0.8",
            ),
            ("max_token_length", options.max_token_length > 1, "be at least 2"),
            (
                "num_rollouts_per_group_for_logging",
                options.num_rollouts_per_group_for_logging >= -1,
                "be -1 for all, or 0 or more",
            ),
        ] {
            reader.require(option, holds, rule);
        }
        Ok(options)
    }

    pub(crate) fn sampling(&self, purpose: Purpose) -> Sampling {
        let both = Sampling {
            max_total_tokens: self.max_token_length,
            stop_strings: self.stop.clone().unwrap_or_default(),
            keeps_stop_string: true,
            ..Default::default()
        };
        match purpose {
            Purpose::Training => Sampling {
                temperature: self.rollout_temperature as f32,
                max_new_tokens: self.train_max_tokens,
                top_k: self.rollout_top_k,
                top_p: self.rollout_top_p.filter(|&p| p < 1.0).map(|p| p as f32),
                ..both
            },
            Purpose::Evaluation => Sampling {
                temperature: self.eval_temperature as f32,
                max_new_tokens: self.eval_max_tokens,
                ..both
            },
        }
    }

    pub(crate) fn evaluation_parameters(&self) -> Value {
        json!({"temperature": self.eval_temperature, "max_tokens": self.eval_max_tokens})
    }

    pub(crate) fn logged_replies(&self) -> usize {
        usize::try_from(self.num_rollouts_per_group_for_logging).unwrap_or(usize::MAX)
    }

    /// `items` counts the training items and the held-out ones.
    pub(crate) fn profile(
        &self,
        context: Context,
        sampling: &Sampling,
        items: [usize; 2],
    ) -> Profile {
        let group_size = if items[0] == 0 { 0 } else { self.group_size };
        Profile {
            group_size,
            max_group_bytes: context.max_group_bytes(sampling, group_size),
            drop_flat_groups: self.ensure_scores_are_not_same,
            training_items: items[0] as u64,
            evaluation_items: items[1] as u64,
            ..Default::default()
        }
    }
}
