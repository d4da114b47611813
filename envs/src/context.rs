//! What an environment knows of the run, and the parts of a result that follow from that.

use rollcage_proto::RouteRoom;
use rollcage_proto::v1::{GenerateResponse, Plan, Profile, Report, Sampling, ScoredDataGroup};

const ID_BYTES: u64 = 4;
/// An id, a log-probability, and a byte of mask.
const TOKEN_BYTES: u64 = 2 * ID_BYTES + 1;

/// What an environment may depend on besides its options.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Context {
    pub(crate) seed: u64,
    pub(crate) context_length: u32,
    /// The rollout server then knows an item by its place in an epoch.
    pub(crate) rests_items: bool,
    routes: RouteRoom,
}

impl Context {
    pub(crate) const fn new(seed: u64, context_length: u32) -> Self {
        Self { seed, context_length, rests_items: false, routes: RouteRoom::NONE }
    }

    pub(crate) fn resting(self, rests_items: bool) -> Self {
        Self { rests_items, ..self }
    }

    pub(crate) fn of_run(plan: &Plan) -> Self {
        Self { routes: RouteRoom::of(plan), ..Self::new(plan.seed, plan.context_length) }
    }

    /// What the experts' routes may add to a group of this profile.
    pub(crate) fn routes_bytes(self, profile: &Profile) -> u64 {
        self.routes.bytes(profile.group_size, profile.max_group_bytes / TOKEN_BYTES)
    }

    /// The most tokens that a reply under `sampling` can have.
    pub(crate) fn reply_limit(self, sampling: &Sampling) -> u32 {
        let limits = [sampling.max_new_tokens, sampling.max_total_tokens]
            .into_iter()
            .filter(|&limit| limit > 0);
        limits.fold(self.context_length, u32::min)
    }

    /// An upper bound on the encoded size of a group.
    pub(crate) fn max_group_bytes(self, sampling: &Sampling, group_size: u32) -> u64 {
        const OVERHEAD: u64 = 64;
        let cuts = sampling.top_k.is_some() || sampling.top_p.is_some();
        let kept = if cuts {
            u64::from(sampling.top_k.unwrap_or(rollcage_proto::MAX_KEPT_TOKENS)) + 2
        } else {
            0
        };
        let token = TOKEN_BYTES + kept * ID_BYTES;
        let reply = u64::from(self.reply_limit(sampling)) * token + OVERHEAD;
        let shared = u64::from(self.context_length)
            + (sampling.allowed_ids.len() + sampling.allowed_texts.len()) as u64;
        u64::from(group_size) * reply + shared * ID_BYTES + OVERHEAD
    }

    /// The worker's own ids and log-probabilities, with the score of each completion that has one.
    pub(crate) fn scored(
        self,
        response: GenerateResponse,
        sampling: &Sampling,
        scores: &[Option<impl Into<f64> + Copy>],
    ) -> (ScoredDataGroup, Report) {
        let mut trajectories = Vec::new();
        for (completion, score) in response.completions.into_iter().zip(scores) {
            let mut trajectory = completion.trajectory.unwrap_or_default();
            trajectory.set_reward(score.map(Into::into));
            trajectories.push(trajectory);
        }
        let max_new_tokens = self.reply_limit(sampling);
        let report = Report {
            completions: trajectories.len() as u32,
            truncated: trajectories.iter().filter(|trajectory| trajectory.is_truncated()).count()
                as u32,
            prompt_tokens: response.prompt.len() as u64,
            completion_tokens: trajectories
                .iter()
                .map(|trajectory| trajectory.tokens.len() as u64)
                .sum(),
            max_new_tokens,
            ..Report::of_scores(&trajectories)
        };
        let (prompt, allowed, temperature) =
            (response.prompt, response.allowed, sampling.temperature);
        (ScoredDataGroup { prompt, trajectories, temperature, allowed, max_new_tokens }, report)
    }
}
