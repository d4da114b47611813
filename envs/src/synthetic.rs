//! Prompts and replies of fixed length with random rewards: a workload for measuring speed.

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rollcage_proto::derive_seed;
use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{Profile, Report, Sampling, Scored};
use serde::{Deserialize, Serialize};

use crate::environment::{Context, Environment, RolloutError, first_broken};
use crate::policy::Policy;

/// Each is one token in any English vocabulary.
const WORDS: [&str; 14] = [
    " the", " of", " and", " to", " in", " is", " that", " for", " it", " with", " as", " was",
    " on", " be",
];

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Options {
    group_size: u32,
    prompt_words: u32,
    /// Every reply has exactly this many tokens.
    train_max_tokens: u32,
}

impl Options {
    pub(crate) fn validate(&self) -> Result<(), String> {
        first_broken(&[
            ("group_size", self.group_size >= 2, "be at least 2"),
            ("prompt_words", (1..=1 << 20).contains(&self.prompt_words), "be from 1 to 1048576"),
            ("train_max_tokens", self.train_max_tokens > 0, "be at least 1"),
        ])
    }

    fn sampling(&self) -> Sampling {
        Sampling {
            temperature: 1.0,
            max_new_tokens: self.train_max_tokens,
            ignore_stop_tokens: true,
            ..Default::default()
        }
    }
}

pub(crate) struct Synthetic {
    pub(crate) options: Options,
    pub(crate) context: Context,
}

#[tonic::async_trait]
impl Environment for Synthetic {
    fn profile(&self) -> Profile {
        let group_size = self.options.group_size;
        let max_group_bytes = self.context.max_group_bytes(&self.options.sampling(), group_size);
        Profile {
            group_size,
            weight: 1.0,
            max_group_bytes,
            drop_flat_groups: false,
            ..Default::default()
        }
    }

    async fn train(&self, number: u64, mut policy: Policy) -> Result<Scored, RolloutError> {
        let mut random =
            ChaCha8Rng::seed_from_u64(derive_seed("synthetic", &[self.context.seed, number]));
        // Neighbouring prompts differ from their first token, so they share nothing.
        let mut prompt = WORDS[number as usize % WORDS.len()].to_owned();
        prompt.extend(
            (1..self.options.prompt_words).filter_map(|_| WORDS.choose(&mut random).copied()),
        );
        let sampling = self.options.sampling();
        let response =
            policy.generate(Kind::Text(prompt), &sampling, self.options.group_size).await?;
        let scores = response.completions.iter().map(|_| random.random()).collect();
        let (group, report) = self.context.scored(response, &sampling, scores);
        Ok(Scored { group: Some(group), report: Some(report) })
    }

    async fn evaluate(&self, _: u64, _: Policy) -> Result<Report, RolloutError> {
        Err(RolloutError::Skipped("the synthetic environment has no held-out items".into()))
    }
}
