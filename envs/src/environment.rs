//! What an environment is, and the parts of a result that all of them build alike.

use rollcage_proto::v1::{
    GenerateResponse, Profile, Report, Sampling, Scored, ScoredDataGroup, Trajectory,
};
use tonic::{Code, Status};

use crate::policy::Policy;

/// An environment cannot start. The message names the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct LoadError(pub(crate) String);

/// Why a rollout has no score. Neither is ever turned into a reward.
#[derive(Debug)]
pub(crate) enum RolloutError {
    /// The item cannot be used.
    Skipped(String),
    /// Something broke, and another try may work.
    Failed(String),
}

impl From<Status> for RolloutError {
    fn from(status: Status) -> Self {
        match status.code() {
            Code::OutOfRange => Self::Skipped(status.message().into()),
            _ => Self::Failed(status.message().into()),
        }
    }
}

/// The item must be a pure function of the seed, the data and the ticket's number, so that any
/// host can take any ticket and none keeps a position.
#[tonic::async_trait]
pub(crate) trait Environment: Send + Sync {
    fn profile(&self) -> Profile;
    /// What the user should know about the data that was loaded.
    fn notes(&self) -> &[String] {
        &[]
    }
    async fn train(&self, number: u64, policy: Policy) -> Result<Scored, RolloutError>;
    async fn evaluate(&self, item: u64, policy: Policy) -> Result<Report, RolloutError>;
}

/// What an environment may depend on besides its options.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Context {
    pub(crate) seed: u64,
    pub(crate) context_length: u32,
}

impl Context {
    /// The most tokens that a reply under `sampling` can have.
    pub(crate) fn reply_limit(self, sampling: &Sampling) -> u32 {
        let limits = [sampling.max_new_tokens, sampling.max_total_tokens]
            .into_iter()
            .filter(|&limit| limit > 0);
        limits.fold(self.context_length, u32::min)
    }

    /// An upper bound on the encoded size of a group of single-turn replies.
    pub(crate) fn max_group_bytes(self, sampling: &Sampling, group_size: u32) -> u64 {
        const ID_BYTES: u64 = 4;
        const OVERHEAD: u64 = 64;
        let cuts = sampling.top_k.is_some() || sampling.top_p.is_some();
        let kept = if cuts {
            u64::from(sampling.top_k.unwrap_or(rollcage_proto::MAX_KEPT_TOKENS)) + 2
        } else {
            0
        };
        let reply = u64::from(self.reply_limit(sampling)) * (2 + kept) * ID_BYTES + OVERHEAD;
        let shared = u64::from(self.context_length)
            + (sampling.allowed_ids.len() + sampling.allowed_texts.len()) as u64;
        u64::from(group_size) * reply + shared * ID_BYTES + OVERHEAD
    }

    /// The worker's own ids and log-probabilities, with a score for each completion.
    pub(crate) fn scored(
        self,
        response: GenerateResponse,
        sampling: &Sampling,
        scores: Vec<f32>,
    ) -> (ScoredDataGroup, Report) {
        let trajectories = response
            .completions
            .into_iter()
            .map(|completion| completion.trajectory.unwrap_or_default());
        let trajectories: Vec<_> = trajectories
            .zip(&scores)
            .map(|(t, &score)| Trajectory { score: Some(score), ..t })
            .collect();
        let max_new_tokens = self.reply_limit(sampling);
        let report = Report {
            scores,
            completions: trajectories.len() as u32,
            truncated: trajectories.iter().filter(|trajectory| trajectory.is_truncated()).count()
                as u32,
            prompt_tokens: response.prompt.len() as u64,
            completion_tokens: trajectories
                .iter()
                .map(|trajectory| trajectory.tokens.len() as u64)
                .sum(),
            max_new_tokens,
            ..Default::default()
        };
        let (prompt, allowed, temperature) =
            (response.prompt, response.allowed, sampling.temperature);
        (ScoredDataGroup { prompt, trajectories, temperature, allowed, max_new_tokens }, report)
    }
}

/// The first of `(option, holds, rule)` that does not hold, as a message that starts with its name.
pub(crate) fn first_broken(rules: &[(&str, bool, &str)]) -> Result<(), String> {
    match rules.iter().find(|(_, holds, _)| !holds) {
        Some((option, _, rule)) => Err(format!("{option} must {rule}")),
        None => Ok(()),
    }
}
