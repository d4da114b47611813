//! Starts a session, and another whenever the run has to go back to its committed checkpoint.

use std::sync::Arc;

use rollcage_kernels::Kernels;
use rollcage_model::{AdapterShape, Transformer};
use rollcage_proto::client::Server;
use tokio_util::sync::CancellationToken;
use tonic::Code;

use crate::attachment::await_vacancy;
use crate::checkpoint::Checkpoints;
use crate::learner::DeviceLearner;
use crate::queue::Queue;
use crate::ranks::{Followers, Loaded, Ranks, Role};
use crate::session::{Session, Trainee};
use crate::{Error, Event, Summary, TrainerConfig};

/// Recoveries in one run of the program. More would mean a fault that recovery does not cure.
const MAX_RECOVERIES: u32 = 20;

pub struct Trainer {
    config: TrainerConfig,
    trainee: Trainee,
}

impl Trainer {
    pub fn new<K: Kernels>(model: Arc<Transformer<K>>, config: TrainerConfig) -> Self {
        let start = config.start.as_ref().map(|adapter| adapter.shape.clone());
        let shape = start.unwrap_or_else(|| AdapterShape::new(model.architecture(), &config.lora));
        let value_head =
            if config.course.has_value_head() { model.architecture().hidden_size + 1 } else { 0 };
        let learner = Box::new(DeviceLearner::new(model, shape.clone()));
        Self { config, trainee: Trainee { shape, value_head, learner } }
    }

    /// Trains to the last step, or until `stop`, and leaves a committed checkpoint either way.
    /// It blocks while it computes, so it needs a task of its own on a multi-threaded runtime.
    ///
    /// Any rank but the lead only helps it, and says no more than whether it was interrupted.
    pub async fn run(
        mut self,
        ranks: Ranks,
        server: &Server,
        stop: &CancellationToken,
        events: &(dyn Fn(Event) + Sync),
    ) -> Result<Summary, Error> {
        let model = format!("{} {:?}", self.config.plan.model, self.trainee.shape);
        let loaded = Loaded::new(model, self.config.limits);
        let mut followers = match ranks.0 {
            Role::Lead(followers) => followers,
            Role::Follower(follower) => {
                let interrupted =
                    follower.follow(self.trainee.learner.as_mut(), loaded, stop).await?;
                return Ok(Summary { interrupted, ..Default::default() });
            }
        };
        let alarm = followers.alarm();
        let leading = async {
            let loading = followers.await_loading(&loaded, stop.clone());
            if let Some(limits) = stop.run_until_cancelled(loading).await.transpose()? {
                self.config.course.keep_within(limits);
            }
            self.lead(&mut followers, server, stop, events).await
        };
        // A batch may be half trained when a rank is lost, so nothing is saved then.
        let outcome = alarm.unless_raised(leading).await.flatten();
        followers.dismiss(outcome.as_ref().map(|summary| summary.interrupted)).await;
        outcome
    }

    async fn lead(
        &mut self,
        followers: &mut Followers,
        server: &Server,
        stop: &CancellationToken,
        events: &(dyn Fn(Event) + Sync),
    ) -> Result<Summary, Error> {
        let mut earlier: Option<(Queue, String)> = None;
        let mut recoveries = 0;
        loop {
            let (last_queue, setback) = earlier.unzip();
            let attaching = attach(&self.config, &self.trainee.shape, server, last_queue);
            let Some(queue) = stop.run_until_cancelled(attaching).await.transpose()? else {
                return Ok(Summary { interrupted: true, ..Default::default() });
            };
            // Said only now, since a trainer that has been replaced does not go back.
            if let Some(setback) = setback {
                tracing::warn!("{setback}; going back to the committed checkpoint");
            }
            match Session::run(&self.config, &mut self.trainee, followers, &queue, stop, events)
                .await
            {
                Err(Error::Server(status))
                    if status.code() == Code::Aborted && recoveries < MAX_RECOVERIES =>
                {
                    earlier = Some((queue, status.message().to_owned()));
                    recoveries += 1;
                }
                outcome => return outcome,
            }
        }
    }
}

/// A trainer that has been attached `earlier` attaches again only to a store that has lost the whole run.
async fn attach(
    config: &TrainerConfig,
    shape: &AdapterShape,
    server: &Server,
    earlier: Option<Queue>,
) -> Result<Queue, Error> {
    if let Some(queue) = earlier {
        match queue.confirm().await {
            Err(status) if status.code() == Code::Aborted => {}
            outcome => return Ok(outcome.map(|_| queue)?),
        }
    }
    // The last trainer may only be paused, and one that cannot go on in its place must not displace it.
    if let Some(committed) = await_vacancy(server, &config.plan).await? {
        let checkpoints =
            Checkpoints::at(&config.checkpoints, &config.plan.model, shape.settings())?;
        checkpoints.load(&committed.name).await?;
    }
    Ok(Queue::attach(server, &config.plan, &config.environments).await?)
}
