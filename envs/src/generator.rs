//! Samples and scores an environment's training items, with no server and no trainer.

use std::sync::Arc;

use rollcage_proto::v1::{Conversations, Plan, Report, Scored, Ticket, TicketId, Worker};
use serde_json::{Map, Value};
use tokio::task::block_in_place;

use crate::context::Context;
use crate::data::HeldOut;
use crate::environment::{Environment, data_digest};
use crate::error::RolloutError;
use crate::policy::{Policy, Workers};
use crate::tasks::ALL_ABSTAIN;
use crate::{EnvironmentOptions, LoadError};

const TRIES: u32 = 3;

pub struct Generator {
    name: String,
    environment: Arc<dyn Environment>,
    workers: Arc<Workers>,
    plan: Plan,
}

/// One item's scored replies, as chat messages.
pub struct GeneratedGroup {
    pub prompt: Vec<Value>,
    /// `tools`, and any other variables of the chat template.
    pub variables: Map<String, Value>,
    pub replies: Vec<GeneratedReply>,
    /// Why some replies are missing, if their scoring failed.
    pub fault: Option<String>,
}

#[derive(Clone)]
pub struct GeneratedReply {
    pub messages: Vec<Value>,
    pub reward: f64,
    /// The token limit ended it.
    pub is_cut: bool,
}

fn as_messages(Scored { group, report }: Scored) -> Option<GeneratedGroup> {
    let Report { conversations, fault, .. } = report?;
    let Conversations { prompt_json, variables_json, replies_json } = conversations?;
    let trajectories = group?.trajectories;
    let replies = trajectories.iter().zip(replies_json).filter_map(|(trajectory, json)| {
        let messages = serde_json::from_str(&json).ok()?;
        Some(GeneratedReply {
            messages,
            reward: trajectory.reward()?,
            is_cut: trajectory.is_truncated(),
        })
    });
    Some(GeneratedGroup {
        prompt: serde_json::from_str(&prompt_json).ok()?,
        variables: serde_json::from_str(&variables_json).unwrap_or_default(),
        replies: replies.collect(),
        fault: Some(fault).filter(|why| !why.is_empty() && why != ALL_ABSTAIN),
    })
}

impl Generator {
    /// `workers` are the policy's, which have no pool, and those of the frozen models.
    pub async fn start(
        name: &str,
        options: &EnvironmentOptions,
        plan: &Plan,
        held_out: &HeldOut,
        workers: &[Worker],
    ) -> Result<Self, LoadError> {
        let context = Context::new(plan.seed, plan.context_length);
        let environment = block_in_place(|| options.load(context, held_out))?;
        environment.start().await?;
        let live = Arc::<Workers>::default();
        live.set(&[], workers);
        let plan = Plan { wants_conversations: true, evaluates_only: true, ..plan.clone() };
        Ok(Self { name: name.into(), environment, workers: live, plan })
    }

    pub fn items(&self) -> u64 {
        self.environment.profile().training_items
    }

    /// Changes if any item does.
    pub fn data_digest(&self) -> String {
        data_digest(&*self.environment)
    }

    /// The group that a run's ticket of this number would get. `None` if the item cannot be used.
    pub async fn group(&self, number: u64) -> Result<Option<GeneratedGroup>, String> {
        let id = TicketId { environment: self.name.clone(), number, ..Default::default() };
        let policy = Policy::new(
            self.workers.clone(),
            None,
            &self.plan,
            &Ticket { id: Some(id), ..Default::default() },
        );
        let mut tried = 0;
        loop {
            tried += 1;
            match self.environment.train(number, policy.clone()).await {
                Ok(scored) => {
                    return as_messages(scored)
                        .map(Some)
                        .ok_or("this type's groups are not conversations".into());
                }
                Err(RolloutError::Skipped(why)) => {
                    tracing::warn!("{}: an item is left out: {why}", self.name);
                    return Ok(None);
                }
                Err(RolloutError::Failed(why)) if tried == TRIES => return Err(why),
                Err(RolloutError::Failed(_)) => {}
            }
        }
    }
}
