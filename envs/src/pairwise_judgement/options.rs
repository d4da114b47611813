//! The environment's options. Their names are those of Atropos, where it has them.

use std::num::{NonZeroU32, NonZeroUsize};

use rollcage_proto::v1::Sampling;

use super::pacing::Pacing;
use crate::data::{DataOptions, Purpose};
use crate::options::{OptionsError, Reader, section};
use crate::sampling::SamplingOptions;
use rollcage_proto::judge::letters;

const COLUMNS: [&str; 5] = ["prompt", "chosen", "rejected", "subset", "id"];

section! {
    pub(super) struct Own {
        /// Answers shown, from 2 to 26
        pub(super) num_choices: usize = 4,
        /// The same in evaluation, if it differs
        eval_num_choices: Option<usize> = None,
        /// The verdict must follow one think block. Also sets the chat template's enable_thinking
        pub(super) thinking_mode: bool = false,
        /// Prefill `[[` and sample one letter: the quickest way to train
        pub(super) verdict_only: bool = false,
        /// Give each training item with its right verdict, as an example for SFT
        pub(super) supervised: bool = false,
        /// Replaces that part of the system message
        pub(super) custom_judgment_prompt: Option<String> = None,
        /// Replaces that part of the system message
        pub(super) custom_thinking_prompt: Option<String> = None,
        /// The subsets to evaluate; all unless set
        pub(super) eval_categories: Option<Vec<String>> = None,
        /// Also show each held-out item in every other rotation of its answers, to measure position bias
        pub(super) eval_all_rotations: bool = false,
        /// The most answers rated in a Ties row. Every right one and one wrong one always stay
        pub(super) max_ties_responses: NonZeroUsize = const { NonZeroUsize::new(100).unwrap() },
        /// Attempts at a request that fails, in all
        pub(super) max_retries: NonZeroU32 = const { NonZeroU32::new(3).unwrap() },
        /// Seconds between them
        pub(super) retry_delay: f64 = 1.0,
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Options {
    pub(super) data: DataOptions,
    pub(super) own: Own,
    pub(super) replies: SamplingOptions,
    pub(super) pacing: Pacing,
}

impl Options {
    pub(super) fn read(reader: &mut Reader) -> Result<Self, OptionsError> {
        let options = Self {
            data: DataOptions::read(reader, Some(&COLUMNS))?,
            own: reader.read()?,
            replies: SamplingOptions::read(reader)?,
            pacing: Pacing::read(reader)?,
        };
        let Own { verdict_only, thinking_mode, retry_delay, .. } = options.own;
        for (option, purpose) in
            [("num_choices", Purpose::Training), ("eval_num_choices", Purpose::Evaluation)]
        {
            reader.require(option, (2..=26).contains(&options.choices(purpose)), "be from 2 to 26");
        }
        let has_prefix = options.replies.reply_prefix.is_some();
        for (clashes, rule) in [
            (thinking_mode, "be false when thinking_mode is true"),
            (has_prefix, "be false when reply_prefix is set"),
        ] {
            reader.require("verdict_only", !(verdict_only && clashes), rule);
        }
        reader.require(
            "supervised",
            !(options.own.supervised && thinking_mode),
            "be false when thinking_mode is true",
        );
        reader.require("retry_delay", (0.0..=3600.0).contains(&retry_delay), "be from 0 to 3600");
        Ok(options)
    }

    pub(super) fn choices(&self, purpose: Purpose) -> usize {
        let in_evaluation = self.own.eval_num_choices.filter(|_| purpose == Purpose::Evaluation);
        in_evaluation.unwrap_or(self.own.num_choices)
    }

    pub(super) fn reply_prefix(&self) -> &str {
        let own = self.replies.reply_prefix.as_deref().unwrap_or_default();
        if self.own.verdict_only { "[[" } else { own }
    }

    /// The whole reply to a choice, of which the policy wrote `sampled`.
    pub(super) fn whole_reply(&self, sampled: &str) -> String {
        format!("{}{sampled}{}", self.reply_prefix(), if self.own.verdict_only { "]]" } else { "" })
    }

    /// For a choice.
    pub(super) fn sampling(&self, purpose: Purpose) -> Sampling {
        let mut sampling = self.replies.sampling(purpose);
        if self.own.verdict_only {
            sampling.max_new_tokens = 1;
            sampling.allowed_texts = letters(self.choices(purpose)).map(String::from).collect();
        }
        sampling
    }
}
