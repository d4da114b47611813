//! Starts a session, and another whenever the run has to go back to its committed checkpoint.

use rollcage_kernels::Kernels;
use rollcage_model::{AdapterShape, Transformer};
use rollcage_proto::client::Server;
use tokio_util::sync::CancellationToken;
use tonic::Code;

use crate::attachment::await_vacancy;
use crate::checkpoint::Checkpoints;
use crate::learner::{DeviceLearner, Learner};
use crate::publishing::Sender;
use crate::queue::Queue;
use crate::rank::Rank;
use crate::ranks::{Loaded, Peers, Ranks, Split};
use crate::session::Session;
use crate::trainee::Trainee;
use crate::{Error, Event, Summary, TrainerConfig};

/// Recoveries in one run of the program. More would mean a fault that recovery does not cure.
const MAX_RECOVERIES: u32 = 20;

pub struct Trainer {
    config: TrainerConfig,
    trainee: Trainee,
    learner: Box<dyn Learner>,
    peers: Peers,
}

impl Trainer {
    /// `model` may be hollow if every weight is trained, or if several ranks are sharded.
    pub fn new<K: Kernels>(
        model: &Transformer<K>,
        config: TrainerConfig,
        Ranks(peers): Ranks,
    ) -> Result<Self, Error> {
        let course = &config.course;
        let start = config.start.as_ref().map(|adapter| adapter.shape.clone());
        let shape =
            || start.unwrap_or_else(|| AdapterShape::new(model.architecture(), &config.lora));
        let trainee = Trainee::new(model, (!course.is_full()).then(shape), course.has_value_head());
        let split = if course.is_sharded() { peers.split } else { Split::default() };
        let learner = Box::new(DeviceLearner::new(model, &trainee, split)?);
        Ok(Self { config, trainee, learner, peers })
    }

    /// Trains to the last step, or until `stop`, and leaves a committed checkpoint either way.
    /// It blocks while it computes, so it needs a task of its own on a multi-threaded runtime.
    ///
    /// Any rank but the lead says no more than whether it was interrupted.
    pub async fn run(
        self,
        server: &Server,
        stop: &CancellationToken,
        events: &(dyn Fn(Event) + Sync),
    ) -> Result<Summary, Error> {
        let Self { config, trainee, learner, peers } = self;
        let terms = format!("{} {:?} {:?}", trainee.base, trainee.shape, config.course);
        let loaded = Loaded { terms, limits: Some(config.limits.into()) };
        let alarm = peers.alarm();
        let mut rank = Rank {
            config: &config,
            trainee: &trainee,
            server,
            learner,
            peers,
            limits: config.limits,
            sender: Sender::default(),
            fetched: Vec::new(),
        };
        rank.peers.share_stop(stop.clone());
        let work = async {
            if rank.peers.is_follower() {
                rank.peers.report_loading(loaded).await?;
                let interrupted = rank.follow(stop).await?;
                return Ok(Summary { interrupted, ..Default::default() });
            }
            let loading = rank.peers.await_loading(&loaded);
            if let Some(limits) = stop.run_until_cancelled(loading).await.transpose()? {
                rank.limits = limits;
            }
            lead(&mut rank, stop, events).await
        };
        // A batch may be half trained when a rank is lost, so nothing is saved then.
        let outcome = alarm.unless_raised(work).await.flatten();
        rank.peers.part(outcome.as_ref().map(|summary| summary.interrupted)).await;
        outcome
    }
}

async fn lead(
    rank: &mut Rank<'_>,
    stop: &CancellationToken,
    events: &(dyn Fn(Event) + Sync),
) -> Result<Summary, Error> {
    let mut earlier: Option<(Queue, String)> = None;
    let mut recoveries = 0;
    loop {
        let (last_queue, setback) = earlier.unzip();
        let attaching = attach(rank.config, rank.trainee, rank.server, last_queue);
        let Some(queue) = stop.run_until_cancelled(attaching).await.transpose()? else {
            return Ok(Summary { interrupted: true, ..Default::default() });
        };
        // Said only now, since a trainer that has been replaced does not go back.
        if let Some(setback) = setback {
            tracing::warn!("{setback}; going back to the committed checkpoint");
        }
        match Session::run(rank, &queue, stop, events).await {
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

/// A trainer that has been attached `earlier` attaches again only to a store that has lost the whole run.
async fn attach(
    config: &TrainerConfig,
    trainee: &Trainee,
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
        Checkpoints::at(&config.checkpoints, trainee)?.check(&committed.name).await?;
    }
    Ok(Queue::attach(server, &config.plan, &config.environments).await?)
}
