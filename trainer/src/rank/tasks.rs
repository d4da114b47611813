//! What every rank does when the lead asks, and what it answers.

use rollcage_model::Adapter;
use rollcage_proto::derive_seed;
use rollcage_proto::v1::Version;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;
use tonic::Status;

use super::Rank;
use crate::Error;
use crate::batch::take_groups;
use crate::checkpoint::{Checkpoints, Extent};
use crate::publishing::Form;

#[derive(Serialize, Deserialize)]
pub(super) enum Task {
    /// Put in the parameters that a run starts from.
    Begin,
    Load {
        name: String,
        extent: Extent,
    },
    /// See [`crate::learner::Learner::settle`].
    Settle {
        updates: u64,
    },
    SetReference {
        is_current: bool,
    },
    /// Answer with the parts that [`Task::Save`] would write.
    Describe(Extent),
    /// `first_parts` has the number of each rank's first.
    Save {
        name: String,
        extent: Extent,
        first_parts: Vec<usize>,
    },
    /// `results` has the places of each rank's among those of the step's batch.
    Fetch {
        step: u64,
        part: usize,
        results: Vec<Vec<u64>>,
    },
    Measure,
    Send {
        form: Form,
        token: String,
        version: Version,
    },
}

/// A follower's [`Error`].
#[derive(Serialize, Deserialize)]
struct Fault {
    message: String,
    /// If it is the rollout server's, from which the lead may recover.
    code: Option<i32>,
}

/// JSON, or nothing from a rank that had no part in the task.
type Answer = Option<String>;

fn json(answer: impl Serialize) -> Answer {
    Some(serde_json::to_string(&answer).expect("its keys are text"))
}

impl Rank<'_> {
    /// Has all ranks do `task`, and gives the answers of those that had a part in it, in their order.
    pub(super) async fn command<T: DeserializeOwned>(
        &mut self,
        task: Task,
    ) -> Result<Vec<T>, Error> {
        self.peers.tell(&task).await?;
        let own = self.perform(task).await;
        // Even after a failure, so that no answer is left for the next task.
        let others: Vec<Result<Answer, Fault>> = self.peers.hear().await?;
        let error_of = |Fault { message, code }| match code {
            Some(code) => Status::new(code.into(), message).into(),
            None => Error::Ranks(message),
        };
        let answers =
            [own].into_iter().chain(others.into_iter().map(|answer| answer.map_err(error_of)));
        let read =
            |json: String| serde_json::from_str(&json).expect("all ranks are of one release");
        answers.filter_map(Result::transpose).map(|answer| answer.map(read)).collect()
    }

    /// A follower's side of that.
    pub(super) async fn answer(&mut self, task: &str) -> Result<(), Error> {
        let task = serde_json::from_str(task).expect("all ranks are of one release");
        let outcome = self.perform(task).await;
        self.peers.check()?;
        let fault = |error: Error| Fault {
            message: format!("rank {} has failed: {error}", self.peers.split.rank),
            code: if let Error::Server(status) = error { Some(status.code().into()) } else { None },
        };
        self.peers.tell(&outcome.map_err(fault)).await
    }

    async fn perform(&mut self, task: Task) -> Result<Answer, Error> {
        let Self { config, trainee, server, .. } = *self;
        let learner = &mut *self.learner;
        // Ranks that are not sharded get their state from the lead, and need no storage of their own.
        let has_own_state = learner.is_sharded() || !self.peers.is_follower();
        let checkpoints = || Checkpoints::at(&config.checkpoints, trainee);
        Ok(match task {
            Task::Settle { updates } => {
                json(block_in_place(|| learner.settle(updates, &mut self.peers))?)
            }
            Task::SetReference { is_current } => {
                learner.set_reference(is_current);
                json(())
            }
            _ if !has_own_state => None,
            Task::Begin => json(block_in_place(|| self.put_first_parameters())?),
            Task::Load { name, extent } => {
                let shares = learner.shares();
                let mut put = |column, share, values| learner.put(column, share, values);
                json(checkpoints()?.read(&name, extent, &shares, &mut put).await?)
            }
            Task::Describe(extent) => json(checkpoints()?.describe(learner, extent)),
            Task::Save { name, extent, first_parts } => json(
                checkpoints()?
                    .write(&name, first_parts[self.peers.split.rank], learner, extent)
                    .await?,
            ),
            Task::Fetch { step, part, mut results } => {
                let mut own =
                    server.read_share(step, results.swap_remove(self.peers.split.rank)).await?;
                self.fetched = take_groups(&mut own, config, &config.course.phase_of(part))?;
                json(())
            }
            Task::Measure => json(block_in_place(|| {
                self.sender.measure(learner, trainee, config.handover.is_none())
            })),
            Task::Send { form, token, version } => {
                json(self.sender.send(learner, trainee, form, (server, &token, &version)).await?)
            }
        })
    }

    fn put_first_parameters(&mut self) -> Result<(), Error> {
        let Self { config, trainee, .. } = *self;
        let untrained =
            |shape| Adapter::untrained(shape, derive_seed("adapter", &[config.plan.seed]));
        let adapter = config.start.clone().or_else(|| trainee.shape.clone().map(untrained));
        self.learner.put_start(trainee, adapter)
    }
}
