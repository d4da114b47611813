//! The lead rank's hold on the others.

use std::time::Duration;

use futures::future::{join_all, try_join_all};
use rollcage_kernels::Derivatives;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::alarm::Alarm;
use super::library::Library;
use super::link::Link;
use super::wire::pass::Kind;
use super::wire::{Body, Failure, Loaded, Pass};
use crate::learner::{Learner, Outputs, Slopes};
use crate::packing::MicroBatch;
use crate::{Error, PassLimits};

/// How long the followers get to hear that the run is over.
const FAREWELL_TIME: Duration = Duration::from_secs(3);

/// None, for a trainer that is one process.
#[derive(Default)]
pub(crate) struct Followers {
    /// By rank.
    pub(super) links: Vec<Link>,
    pub(super) library: Option<Library>,
    pub(super) server: JoinSet<()>,
    alarm: Alarm,
    /// Those that the followers hold. Comparing finds every change, be it an update or a rollback.
    parameters: Vec<f32>,
}

/// A device that takes micro-batches. Its methods block, and do what [`Learner`]'s do.
pub(crate) enum Rank<'a> {
    Lead(&'a mut dyn Learner, &'a Alarm),
    Follower(&'a mut Link),
}

impl Followers {
    /// With the lead.
    pub(crate) fn ranks(&self) -> usize {
        self.links.len() + 1
    }

    pub(crate) fn alarm(&self) -> Alarm {
        self.alarm.clone()
    }

    pub(super) async fn tell_all(&self, body: Body) -> Result<(), Error> {
        try_join_all(self.links.iter().map(|link| link.send(body.clone()))).await.map(drop)
    }

    /// Waits until each has loaded what the lead has, and returns the passes that fit every rank.
    /// From now on, any of them may cancel `stop`.
    pub(crate) async fn await_loading(
        &mut self,
        loaded: &Loaded,
        stop: CancellationToken,
    ) -> Result<PassLimits, Error> {
        let asked = self.alarm.stop_asked.clone();
        self.server.spawn(async move {
            asked.cancelled().await;
            stop.cancel();
        });
        let mut limits = loaded.limits();
        for link in &mut self.links {
            let as_loaded = |body| if let Body::Loaded(it) = body { Some(it) } else { None };
            let theirs = link.receive(as_loaded).await?;
            limits = limits.least(theirs.limits());
            if theirs.model != loaded.model {
                return Err(Error::Ranks(format!(
                    "rank {} has another model or adapter shape than rank 0; give all ranks the same recipe and files",
                    link.peer()
                )));
            }
        }
        Ok(limits)
    }

    async fn broadcast(&self, order: fn(u64) -> Body, values: &[f32]) -> Result<(), Error> {
        self.tell_all(order(values.len() as u64)).await?;
        match &self.library {
            _ if values.is_empty() => Ok(()),
            Some(library) => library.broadcast(values.into()).await.map(drop),
            None => {
                try_join_all(self.links.iter().map(|link| link.send_floats(values))).await.map(drop)
            }
        }
    }

    /// `None` is the base model.
    pub(crate) async fn set_reference(&self, parameters: Option<&[f32]>) -> Result<(), Error> {
        self.broadcast(Body::Reference, parameters.unwrap_or_default()).await
    }

    /// Runs `work` for all ranks at once, each with `learner`'s weights. It is told the rank's number.
    pub(crate) fn on_every_rank<T: Send>(
        &mut self,
        learner: &mut dyn Learner,
        work: impl Fn(usize, Rank) -> Result<T, Error> + Sync,
    ) -> Result<Vec<T>, Error> {
        if let Some(link) = self.links.first() {
            let parameters = learner.parameters();
            if parameters != self.parameters {
                link.runtime.block_on(self.broadcast(Body::Parameters, &parameters))?;
                self.parameters = parameters;
            }
        }
        let (work, alarm) = (&work, &self.alarm);
        std::thread::scope(|scope| {
            let others =
                Vec::from_iter(self.links.iter_mut().map(|link| {
                    scope.spawn(move || work(link.peer() as usize, Rank::Follower(link)))
                }));
            let own = work(0, Rank::Lead(learner, alarm));
            let others = others.into_iter().map(|thread| thread.join().expect("no pass panics"));
            [own].into_iter().chain(others).collect()
        })
    }

    /// Moves the followers' pending gradients into `learner`'s.
    pub(crate) fn sum_gradients(&mut self, learner: &mut dyn Learner) -> Result<(), Error> {
        let Some(runtime) = self.links.first().map(|link| link.runtime.clone()) else {
            return Ok(());
        };
        let mut sum = learner.take_gradient().unwrap_or_else(|| vec![0.0; self.parameters.len()]);
        let sum = runtime.block_on(async {
            self.tell_all(Body::Sum(sum.len() as u64)).await?;
            if let Some(library) = &self.library {
                return library.sum(sum).await;
            }
            for link in &mut self.links {
                let theirs = link.receive_floats(sum.len()).await?;
                sum.iter_mut().zip(theirs).for_each(|(sum, theirs)| *sum += theirs);
            }
            Ok(sum)
        })?;
        learner.set_gradient(sum);
        Ok(())
    }

    /// Tells the followers whether the run was interrupted, or why it failed.
    pub(crate) async fn dismiss(self, outcome: Result<bool, &Error>) {
        let failure = |message, is_loss| Body::Failure(Failure { message, is_loss });
        let last = match outcome {
            Ok(interrupted) => Body::End(interrupted),
            Err(Error::RankLost(message)) => failure(message.clone(), true),
            Err(error) => failure(format!("rank 0 has failed: {error}"), false),
        };
        let farewells = join_all(self.links.into_iter().map(|link| link.close(last.clone())));
        timeout(FAREWELL_TIME, farewells).await.ok();
        if let Some(library) = self.library {
            library.close(outcome.is_ok()).await;
        }
    }
}

impl Link {
    async fn outputs(&mut self, pass: Pass) -> Result<Vec<Outputs>, Error> {
        let targets = pass.targets.len();
        self.send(Body::Pass(pass)).await?;
        self.receive_outputs(targets).await
    }
}

impl Rank<'_> {
    fn forward(&mut self, kind: Kind, batch: &MicroBatch) -> Result<Vec<Outputs>, Error> {
        match self {
            Self::Lead(learner, alarm) => alarm.check().map(|()| match kind {
                Kind::ReferenceOutputs => learner.reference_outputs(batch),
                _ => learner.outputs(batch),
            }),
            Self::Follower(link) => {
                link.runtime.clone().block_on(link.outputs(Pass::new(kind, batch)))
            }
        }
    }

    pub(crate) fn outputs(&mut self, batch: &MicroBatch) -> Result<Vec<Outputs>, Error> {
        self.forward(Kind::Outputs, batch)
    }

    pub(crate) fn reference_outputs(&mut self, batch: &MicroBatch) -> Result<Vec<Outputs>, Error> {
        self.forward(Kind::ReferenceOutputs, batch)
    }

    pub(crate) fn accumulate(
        &mut self,
        batch: &MicroBatch,
        derivatives: Derivatives,
        recompute: bool,
        slopes: &mut Slopes,
    ) -> Result<(), Error> {
        match self {
            Self::Lead(learner, alarm) => {
                alarm.check().map(|()| learner.accumulate(batch, derivatives, recompute, slopes))
            }
            Self::Follower(link) => link.runtime.clone().block_on(async {
                let with_entropy = derivatives == Derivatives::LogprobAndEntropy;
                let pass = Pass { with_entropy, recompute, ..Pass::new(Kind::Gradient, batch) };
                let outputs = link.outputs(pass).await?;
                link.send_floats(slopes(&outputs).as_flattened()).await?;
                link.receive(|body| matches!(body, Body::Done(_)).then_some(())).await
            }),
        }
    }
}
