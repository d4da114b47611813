//! Plays one episode: opens it on the endpoint, runs the agent, and waits for its reward.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::json;
use tokio::sync::{OnceCell, Semaphore};
use tokio::time::timeout;

use super::endpoint::Endpoint;
use super::episode::{Episode, POLICY, UNRECORDED, UNTRAINED};
use super::options::Running;
use crate::LoadError;
use crate::bridge::{Bridge, Fault, Launch};
use crate::tasks::Grade;

/// Why an episode has no reward.
pub(super) enum Failure {
    /// It crashed or hung.
    Agent(String),
    /// It was not the agent's fault, nor the policy's.
    Ours(String),
}

/// What the agent is told, besides its address.
pub(super) struct Briefing {
    /// In JSON.
    pub(super) item: String,
    pub(super) seed: u64,
    pub(super) is_training: bool,
}

pub(super) struct Runner {
    launch: Launch,
    started: OnceCell<(Endpoint, Bridge)>,
    turns: Semaphore,
    timeout: Duration,
}

impl Runner {
    pub(super) fn new(launch: Launch, running: &Running) -> Result<Self, LoadError> {
        Bridge::new(launch.clone())?;
        Ok(Self {
            launch,
            started: OnceCell::new(),
            turns: Semaphore::new(running.max_episodes.get().into()),
            timeout: Duration::from_secs_f64(running.timeout_seconds),
        })
    }

    pub(super) async fn start(&self) -> Result<&(Endpoint, Bridge), LoadError> {
        let start = || async {
            let endpoint = Endpoint::start().await;
            let endpoint = endpoint.map_err(|error| {
                LoadError(format!("cannot listen on loopback for agents: {error}"))
            })?;
            let mut launch = self.launch.clone();
            launch.settings["base_url"] = json!(endpoint.base_url);
            let bridge = Bridge::new(launch)?;
            bridge.start().await?;
            Ok((endpoint, bridge))
        };
        self.started.get_or_try_init(start).await
    }

    pub(super) async fn play(
        &self,
        episode: &Arc<Episode>,
        briefing: &Briefing,
    ) -> Result<Grade, Failure> {
        let (endpoint, bridge) = self.start().await.map_err(|error| Failure::Ours(error.0))?;
        let _turn = self.turns.acquire().await;
        let key = endpoint.open(episode.clone());
        let llm = json!({
            "base_url": endpoint.base_url,
            "api_key": key.text,
            "model": POLICY,
            "unrecorded_model": UNRECORDED,
            "untrained_model": UNTRAINED,
            "seed": briefing.seed,
            "is_training": briefing.is_training,
        });
        let request = format!(r#""item":{},"llm":{llm}"#, json!(briefing.item));
        let mut call = bridge.call(&request).await.map_err(Failure::Ours)?;
        call.turn().await;
        let start = Instant::now();
        let outcome = loop {
            let own_time = start.elapsed().saturating_sub(episode.sampling.total());
            let Some(left) = self.timeout.checked_sub(own_time) else {
                let why = format!(
                    "the agent was still running after {:?}; raise timeout_seconds if it needs longer",
                    self.timeout
                );
                return Err(Failure::Agent(why));
            };
            if let Ok(outcome) = timeout(left, call.outcome()).await {
                break outcome;
            }
        };
        match outcome {
            Ok(result) => {
                Grade::deserialize(result).map_err(|error| Failure::Agent(error.to_string()))
            }
            Err(Fault::Raised(why)) => Err(Failure::Agent(why)),
            Err(fault) => Err(Failure::Ours(fault.into_message())),
        }
    }
}
