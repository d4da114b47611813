//! What an environment is.

use std::fmt::Debug;

use rollcage_proto::FrozenModel;
use rollcage_proto::judge::Card;
use rollcage_proto::v1::{Errand, Profile, Report, Scored, TicketResult};
use serde_json::{Value, json};

use crate::context::Context;
use crate::data::{DataOptions, HeldOut, Purpose, Row};
use crate::error::{LoadError, RolloutError};
use crate::metrics::Metrics;
use crate::policy::Policy;
use crate::sampling::SamplingOptions;

const COUNTS: [&str; 3] = ["eval/evaluated_items", "eval/skipped_items", "eval/failed_requests"];

/// A type's checked options. Holding them loads no data, so the trainer has them too.
pub(crate) trait Blueprint: Debug + Send + Sync {
    fn load(&self, context: Context, held_out: &HeldOut)
    -> Result<Box<dyn Environment>, LoadError>;
    /// `None` for a type that reads no items.
    fn data(&self) -> Option<&DataOptions> {
        None
    }
    /// `None` for a type that has sampling options of its own.
    fn replies(&self) -> Option<&SamplingOptions> {
        None
    }
    /// `None` when there are no held-out items.
    fn steps_per_eval(&self) -> Option<u64> {
        self.data()?.steps_per_eval()
    }
    /// The one objective that can train on its groups, if they are not replies to compare.
    fn objective(&self) -> Option<&'static str> {
        None
    }
    /// The most tokens in a prompt and its reply, if the model's context allows.
    fn longest_sequence(&self) -> u32 {
        self.replies().map_or(u32::MAX, |replies| replies.max_token_length)
    }
    /// The type's own metrics, from its results in one batch or one evaluation.
    fn metrics(&self, _: Purpose, _: &[TicketResult]) -> Metrics {
        Metrics::new()
    }
    /// For one held-out reply, those of the metrics that are means over the items.
    fn item_scores(&self, result: &TicketResult) -> Metrics {
        let mut scores = self.metrics(Purpose::Evaluation, std::slice::from_ref(result));
        scores.retain(|name, _| !COUNTS.contains(&&name[..]));
        scores
    }
    /// How held-out replies are sampled, for the saved evaluations.
    fn generation_parameters(&self) -> Value {
        json!(self.replies().map(SamplingOptions::evaluation_parameters))
    }
    /// How the policy is asked, if it is trained as a judge.
    fn judge_card(&self) -> Option<Card> {
        None
    }
    /// Whether a teacher can rate its trajectories, which it cannot if they branch.
    fn takes_teacher(&self) -> bool {
        true
    }
    fn scorer(&self) -> Result<Box<dyn Scorer>, LoadError> {
        Err(LoadError("this type's rewards do not depend on the reply".into()))
    }
}

/// The reward alone, with no data set and no policy.
#[tonic::async_trait]
pub(crate) trait Scorer: Send + Sync {
    /// An object with `reward` in it.
    async fn score(&self, item: &Row, completion: &str) -> Result<Value, LoadError>;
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
    /// What the policy is shown for a ticket's number, and an `item` that a [`Scorer`] can read.
    fn preview(&self, purpose: Purpose, number: u64) -> Option<Value>;
    /// What a held-out item asks, without the system prompt or anything else that options add to it.
    fn held_out_item(&self, number: u64) -> Option<Value> {
        let mut shown = self.preview(Purpose::Evaluation, number)?;
        if let Some(item) = shown.get_mut("item") {
            return Some(item.take());
        }
        let messages = shown["messages"].as_array()?.iter();
        Some(messages.filter(|message| message["role"] != "system").cloned().collect())
    }
    /// What a held-out item may have in common with others, such as the question of several pairs.
    fn held_out_prompt(&self, _number: u64) -> Option<String> {
        None
    }
    async fn train(&self, number: u64, policy: Policy) -> Result<Scored, RolloutError>;
    async fn evaluate(&self, item: u64, policy: Policy) -> Result<Report, RolloutError>;
    /// The same with the reply's ids, where the type has them to give to a teacher.
    async fn evaluate_with_ids(&self, item: u64, policy: Policy) -> Result<Scored, RolloutError> {
        Ok(Scored { group: None, report: Some(self.evaluate(item, policy).await?) })
    }
    /// The models that it needs beside the policy.
    fn frozen_models(&self) -> Vec<FrozenModel> {
        Vec::new()
    }
    /// Starts the user's programs, so that a fault in them is found before any rollout.
    async fn start(&self) -> Result<(), LoadError> {
        Ok(())
    }
    /// The reward of a made-up reply to the first item, if it has one.
    async fn try_reward(&self, _reply: &str, _ids: &[u32]) -> Result<Option<f64>, String> {
        Ok(None)
    }
    /// What only the workers can tell. It gives no group until this has passed.
    async fn check(&self, _: &Policy) -> Result<(), LoadError> {
        Ok(())
    }
    /// Answers the report's observation.
    async fn errand(
        &self,
        errand: &Errand,
        _number: u64,
        _: Policy,
    ) -> Result<Value, RolloutError> {
        Err(RolloutError::unknown_errand(errand))
    }
}

/// Of every item as the policy and the reward get it, so the form of the file does not matter.
pub(crate) fn data_digest(environment: &dyn Environment) -> String {
    let (profile, mut hasher) = (environment.profile(), blake3::Hasher::new());
    for (purpose, count) in [
        (Purpose::Training, profile.training_items),
        (Purpose::Evaluation, profile.evaluation_items),
    ] {
        hasher.update(&count.to_le_bytes());
        for mut item in (0..count).filter_map(|number| environment.preview(purpose, number)) {
            item.sort_all_objects();
            hasher.update(item.to_string().as_bytes());
        }
    }
    hasher.finalize().to_hex().to_string()
}

/// Two evaluations with the same one are of the same items, in the same order.
pub(crate) fn held_out_digest(environment: &dyn Environment) -> String {
    let mut hasher = blake3::Hasher::new();
    for number in 0..environment.profile().evaluation_items {
        let mut item = environment.held_out_item(number).unwrap_or_default();
        item.sort_all_objects();
        hasher.update(item.to_string().as_bytes());
    }
    hasher.finalize().to_hex().to_string()
}
