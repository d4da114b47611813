//! Prompts and replies of fixed length with random rewards: a workload for measuring speed.

use std::sync::Arc;

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rollcage_proto::derive_seed;
use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{Profile, Report, Sampling, Scored, Trajectory};
use serde_json::{Value, json};

use crate::LoadError;
use crate::context::Context;
use crate::data::{HeldOut, Purpose};
use crate::environment::{Blueprint, Environment};
use crate::error::RolloutError;
use crate::options::{OptionsError, Reader, section};
use crate::policy::Policy;

/// Each is one token in any English vocabulary.
const WORDS: [&str; 14] = [
    " the", " of", " and", " to", " in", " is", " that", " for", " it", " with", " as", " was",
    " on", " be",
];

section! {
    struct Options {
        /// Replies to each prompt
        group_size: u32 = 16,
        /// The prompt's length
        prompt_words: u32 = 64,
        /// Every reply has exactly this many tokens
        train_max_tokens: u32 = 16,
        /// Reward the share of even token ids, not a random number, and sample at temperature 0.5
        learnable: bool = false,
    }
}

pub(crate) fn read(reader: &mut Reader) -> Result<Arc<dyn Blueprint>, OptionsError> {
    let options: Options = reader.read()?;
    reader.require("group_size", options.group_size >= 2, "be at least 2");
    let has_words = (1..=1 << 20).contains(&options.prompt_words);
    reader.require("prompt_words", has_words, "be from 1 to 1048576");
    reader.require("train_max_tokens", options.train_max_tokens > 0, "be at least 1");
    Ok(Arc::new(options))
}

impl Blueprint for Options {
    fn load(&self, context: Context, _: &HeldOut) -> Result<Box<dyn Environment>, LoadError> {
        Ok(Box::new(Synthetic { options: self.clone(), context }))
    }
}

struct Synthetic {
    options: Options,
    context: Context,
}

impl Synthetic {
    fn sampling(&self) -> Sampling {
        Sampling {
            // A tiny model's logits are too small for it ever to be sure at temperature 1.
            temperature: if self.options.learnable { 0.5 } else { 1.0 },
            max_new_tokens: self.options.train_max_tokens,
            ignore_stop_tokens: true,
            ..Default::default()
        }
    }

    /// With the stream that it was drawn from.
    fn prompt(&self, number: u64) -> (String, ChaCha8Rng) {
        let mut random =
            ChaCha8Rng::seed_from_u64(derive_seed("synthetic", &[self.context.seed, number]));
        // Neighbouring prompts differ from their first token, so they share nothing.
        let mut prompt = WORDS[number as usize % WORDS.len()].to_owned();
        prompt.extend(
            (1..self.options.prompt_words).filter_map(|_| WORDS.choose(&mut random).copied()),
        );
        (prompt, random)
    }
}

#[tonic::async_trait]
impl Environment for Synthetic {
    fn profile(&self) -> Profile {
        let group_size = self.options.group_size;
        let max_group_bytes = self.context.max_group_bytes(&self.sampling(), group_size);
        Profile { group_size, max_group_bytes, ..Default::default() }
    }

    fn preview(&self, purpose: Purpose, number: u64) -> Option<Value> {
        (purpose == Purpose::Training).then(|| json!({"text": self.prompt(number).0}))
    }

    async fn train(&self, number: u64, mut policy: Policy) -> Result<Scored, RolloutError> {
        let ((prompt, mut random), sampling) = (self.prompt(number), self.sampling());
        let response =
            policy.generate(Kind::Text(prompt), &sampling, self.options.group_size).await?;
        let scores = Vec::from_iter(response.completions.iter().map(|completion| {
            Some(match completion.trajectory.as_ref().filter(|_| self.options.learnable) {
                Some(Trajectory { tokens, .. }) => {
                    tokens.iter().filter(|id| id.is_multiple_of(2)).count() as f32
                        / tokens.len() as f32
                }
                None => random.random(),
            })
        }));
        let (group, report) = self.context.scored(response, &sampling, &scores);
        Ok(Scored { group: Some(group), report: Some(report) })
    }

    async fn evaluate(&self, _: u64, _: Policy) -> Result<Report, RolloutError> {
        Err(RolloutError::Skipped("the synthetic environment has no held-out items".into()))
    }
}
