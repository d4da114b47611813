//! From a reply to a prompt, and from a prompt's results to its reward.

use std::collections::HashSet;

use rollcage_proto::thinking::after_thinking;
use serde::{Deserialize, Serialize};

use super::options::Rules;

const MAX_PROMPT_CHARS: usize = 4000;
const GRAM_WORDS: usize = 4;
const PASS_MARK: f64 = 0.5;

/// The prompt in a reply, and whether it was between tags. A reply with none gives the empty prompt.
pub(super) fn extract(reply: &str) -> (String, bool) {
    let reply = after_thinking(reply);
    let reply = reply.split_once("<think>").map_or(reply, |(before, _)| before);
    let tagged = reply
        .split_once("<prompt>")
        .and_then(|(_, rest)| rest.split_once("</prompt>"))
        .map(|(span, _)| span.trim());
    let (tagged, bare) = (
        tagged.filter(|span| !span.is_empty()),
        reply.replace("<prompt>", "").replace("</prompt>", ""),
    );
    let prompt = tagged.or_else(|| bare.lines().map(str::trim).find(|line| !line.is_empty()));
    (prompt.unwrap_or_default().chars().take(MAX_PROMPT_CHARS).collect(), tagged.is_some())
}

fn words(text: &str) -> Vec<String> {
    text.to_lowercase()
        .split(|c: char| !c.is_alphanumeric())
        .filter(|word| !word.is_empty())
        .map(str::to_owned)
        .collect()
}

/// The share of the inputs' runs of four words that are in `prompt`. A shorter input is one run.
pub(super) fn overlap<'a>(prompt: &str, inputs: impl IntoIterator<Item = &'a str>) -> f64 {
    let prompt = words(prompt);
    let known = HashSet::<_>::from_iter((1..=GRAM_WORDS).flat_map(|length| prompt.windows(length)));
    let (mut found, mut all) = (0.0, 0.0f64);
    for input in inputs.into_iter().map(words) {
        for gram in input.windows(input.len().clamp(1, GRAM_WORDS)) {
            (found, all) = (found + f64::from(known.contains(gram)), all + 1.0);
        }
    }
    found / all.max(1.0)
}

/// An episode's figures. Each is averaged into a metric of its name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Outcome {
    pub(super) reward: f64,
    pub(super) raw_task_score: f64,
    pub(super) baseline_zero_shot_score: f64,
    gain_over_baseline: f64,
    pub(super) submitted_tokens: usize,
    prompt_budget: usize,
    leakage_penalty: f64,
    passed: bool,
}

impl Outcome {
    pub(super) fn new(
        rules: &Rules,
        [raw, baseline]: [f64; 2],
        [tokens, budget]: [usize; 2],
        overlap: f64,
    ) -> Self {
        let short = rules.min_tokens_penalty
            * (1.0 - tokens as f64 / f64::from(rules.min_tokens_floor)).max(0.0);
        let costs = rules.lambda_len * tokens as f64 + short + rules.lambda_leak * overlap.powi(2);
        let reward = (raw - rules.baseline_subtract * baseline - costs).clamp(-0.5, 1.3);
        Self {
            reward,
            raw_task_score: raw,
            baseline_zero_shot_score: baseline,
            gain_over_baseline: raw - baseline,
            submitted_tokens: tokens,
            prompt_budget: budget,
            leakage_penalty: 1.0 - overlap.powi(2),
            passed: reward >= PASS_MARK,
        }
    }
}
