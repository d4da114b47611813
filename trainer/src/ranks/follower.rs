//! A rank other than the lead: it runs what it is sent through its model.

use rollcage_kernels::Derivatives;
use tokio::task::{JoinSet, block_in_place};
use tokio_util::sync::CancellationToken;

use super::library::Library;
use super::link::Link;
use super::wire::pass::Kind;
use super::wire::{Body, Loaded, Pass};
use crate::Error;
use crate::learner::{Learner, Outputs};

pub(crate) struct Follower {
    pub(super) link: Link,
    pub(super) library: Option<Library>,
}

impl Follower {
    /// Until the lead ends the run, which `stop` only asks it to. Returns whether it was interrupted.
    pub(crate) async fn follow(
        mut self,
        learner: &mut dyn Learner,
        loaded: Loaded,
        stop: &CancellationToken,
    ) -> Result<bool, Error> {
        let (mut asking, stop, outbox) = (JoinSet::new(), stop.clone(), self.link.outbox.clone());
        asking.spawn(async move {
            stop.cancelled().await;
            outbox.send(Body::Stop(true)).await.ok();
        });
        let outcome = self.obey(learner, loaded).await;
        drop((asking, self.link));
        if let Some(library) = self.library {
            library.close(outcome.is_ok()).await;
        }
        outcome
    }

    async fn obey(&mut self, learner: &mut dyn Learner, loaded: Loaded) -> Result<bool, Error> {
        self.link.send(Body::Loaded(loaded)).await?;
        loop {
            match self.link.receive(Some).await? {
                Body::Parameters(len) => learner.set_parameters(self.broadcast(len).await?),
                Body::Reference(0) => learner.set_reference(None),
                Body::Reference(len) => learner.set_reference(Some(self.broadcast(len).await?)),
                Body::Pass(pass) => self.pass(learner, pass).await?,
                Body::Sum(len) => {
                    let gradient = block_in_place(|| learner.take_gradient());
                    let gradient = gradient.unwrap_or_else(|| vec![0.0; len as usize]);
                    match &self.library {
                        Some(library) => drop(library.sum(gradient).await?),
                        None => self.link.send_floats(&gradient).await?,
                    }
                }
                Body::End(interrupted) => return Ok(interrupted),
                _ => return Err(self.link.out_of_turn()),
            }
        }
    }

    async fn broadcast(&mut self, len: u64) -> Result<Vec<f32>, Error> {
        match &self.library {
            Some(library) => library.broadcast(vec![0.0; len as usize]).await,
            None => self.link.receive_floats(len as usize).await,
        }
    }

    async fn pass(&mut self, learner: &mut dyn Learner, pass: Pass) -> Result<(), Error> {
        let (kind, recompute, link) = (pass.kind(), pass.recompute, &mut self.link);
        let derivatives =
            if pass.with_entropy { Derivatives::LogprobAndEntropy } else { Derivatives::Logprob };
        let batch = pass.into_batch();
        let outputs = match kind {
            Kind::Outputs => block_in_place(|| learner.outputs(&batch)),
            Kind::ReferenceOutputs => block_in_place(|| learner.reference_outputs(&batch)),
            Kind::Gradient => {
                let mut ask_lead = |outputs: &[Outputs]| {
                    let slopes = link.runtime.clone().block_on(async {
                        link.send_floats(outputs.as_flattened()).await?;
                        link.receive_outputs(outputs.len()).await
                    });
                    // A pass cannot be left half done. The alarm is up, so the next send fails.
                    slopes.unwrap_or_else(|_| vec![Outputs::default(); outputs.len()])
                };
                block_in_place(|| {
                    learner.accumulate(&batch, derivatives, recompute, &mut ask_lead)
                });
                return link.send(Body::Done(true)).await;
            }
        };
        link.send_floats(outputs.as_flattened()).await
    }
}
