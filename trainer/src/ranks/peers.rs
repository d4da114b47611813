//! One rank's ties to the others, and what passes over them besides collectives.

use std::time::Duration;

use futures::future::{join_all, try_join_all};
use prost::Message;
use rollcage_proto::ValidGroup;
use rollcage_proto::v1::ScoredDataGroup;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::Split;
use super::alarm::Alarm;
use super::library::Library;
use super::link::Link;
use super::wire::{Body, Failure, Loaded, Order};
use crate::{Error, PassLimits};

/// How long the followers get to hear that the run is over.
const FAREWELL_TIME: Duration = Duration::from_secs(3);

/// The default is a trainer that is one process.
#[derive(Default)]
pub(crate) struct Peers {
    /// This rank, among them all.
    pub(crate) split: Split,
    /// The lead has one to each follower, by rank. A follower has one, to the lead.
    pub(super) links: Vec<Link>,
    pub(super) library: Option<Library>,
    pub(super) tasks: JoinSet<()>,
    pub(super) alarm: Alarm,
}

/// What a follower hears between batches.
pub(crate) enum Next {
    /// With the rank's own groups.
    Order(Order, Vec<ScoredDataGroup>),
    /// As JSON.
    Task(String),
    End {
        is_interrupted: bool,
    },
}

fn mismatch(follower: usize) -> Error {
    Error::Ranks(format!(
        "rank {follower} has another model, adapter shape or training settings than rank 0; give all ranks the same recipe and files"
    ))
}

impl Peers {
    /// The first of `count` ranks, whose collectives move nothing. It shows what such a rank holds.
    pub(crate) fn rehearsal(count: usize) -> Self {
        Self { split: Split { rank: 0, count }, ..Default::default() }
    }

    pub(crate) fn is_follower(&self) -> bool {
        self.split.rank > 0
    }

    /// Of the lead.
    pub(crate) fn followers(&self) -> usize {
        self.links.len()
    }

    pub(crate) fn alarm(&self) -> Alarm {
        self.alarm.clone()
    }

    pub(super) async fn tell_all(&self, body: Body) -> Result<(), Error> {
        try_join_all(self.links.iter().map(|link| link.send(body.clone()))).await.map(drop)
    }

    /// From now on, cancelling any rank's `stop` cancels all the others'.
    pub(crate) fn share_stop(&mut self, stop: CancellationToken) {
        let asked = self.alarm.stop_asked.clone();
        let outboxes = Vec::from_iter(self.links.iter().map(|link| link.outbox.clone()));
        self.tasks.spawn(async move {
            stop.run_until_cancelled(asked.cancelled()).await;
            stop.cancel();
            join_all(outboxes.iter().map(|outbox| outbox.send(Body::Stop(true)))).await;
        });
    }

    /// From the lead to every follower, or from a follower to the lead.
    pub(crate) async fn tell(&self, message: &impl Serialize) -> Result<(), Error> {
        self.tell_all(Body::Json(serde_json::to_string(message).expect("its keys are text"))).await
    }

    /// What each of those has told this one, in their order.
    pub(crate) async fn hear<T: DeserializeOwned>(&mut self) -> Result<Vec<T>, Error> {
        let mut heard = Vec::new();
        for link in &mut self.links {
            let message = match link.receive(Some).await? {
                Body::Json(json) => serde_json::from_str(&json).ok(),
                _ => None,
            };
            heard.push(message.ok_or_else(|| mismatch(self.split.rank.max(link.peer() as usize)))?);
        }
        Ok(heard)
    }

    /// A follower says what it has loaded.
    pub(crate) async fn report_loading(&self, loaded: Loaded) -> Result<(), Error> {
        self.tell_all(Body::Loaded(loaded)).await
    }

    /// The lead waits until all have loaded what it has. Returns the passes that fit every rank.
    pub(crate) async fn await_loading(&mut self, loaded: &Loaded) -> Result<PassLimits, Error> {
        let mut limits = PassLimits::from(loaded.limits.unwrap_or_default());
        for link in &mut self.links {
            match link.receive(Some).await? {
                Body::Loaded(theirs) if theirs.terms == loaded.terms => {
                    limits = limits.least(theirs.limits.unwrap_or_default().into());
                }
                _ => return Err(mismatch(link.peer() as usize)),
            }
        }
        Ok(limits)
    }

    /// The lead sends each follower its order, and the groups of `batch` that it names. It blocks.
    pub(crate) fn give_orders(&self, orders: &[Order], batch: &[ValidGroup]) -> Result<(), Error> {
        let Some(first) = self.links.first() else { return Ok(()) };
        let give = async |link: &Link, order: &Order| {
            link.send(Body::Order(order.clone())).await?;
            for &place in order.places.iter().filter(|_| !order.is_fetched) {
                link.send(Body::Group(batch[place as usize].encode_to_vec())).await?;
            }
            Ok(())
        };
        let giving = self.links.iter().zip(orders).map(|(link, order)| give(link, order));
        first.runtime.block_on(try_join_all(giving)).map(drop)
    }

    /// Of a follower.
    pub(crate) async fn next(&mut self) -> Result<Next, Error> {
        let lead = &mut self.links[0];
        let order = match lead.receive(Some).await? {
            Body::Order(order) => order,
            Body::Json(task) => return Ok(Next::Task(task)),
            Body::End(is_interrupted) => return Ok(Next::End { is_interrupted }),
            _ => return Err(lead.out_of_turn()),
        };
        let as_group = |body| match body {
            Body::Group(bytes) => ScoredDataGroup::decode(&bytes[..]).ok(),
            _ => None,
        };
        let mut groups = Vec::new();
        for _ in order.places.iter().filter(|_| !order.is_fetched) {
            groups.push(lead.receive(as_group).await?);
        }
        Ok(Next::Order(order, groups))
    }

    /// Ends the ties. The lead tells the others whether the run was interrupted, or why it failed.
    pub(crate) async fn part(self, outcome: Result<bool, &Error>) {
        let is_follower = self.is_follower();
        let Self { links, library, tasks, .. } = self;
        if is_follower {
            drop((tasks, links));
        } else {
            let failure = |message, is_loss| Body::Failure(Failure { message, is_loss });
            let last = match outcome {
                Ok(is_interrupted) => Body::End(is_interrupted),
                Err(Error::RankLost(message)) => failure(message.clone(), true),
                Err(error) => failure(format!("rank 0 has failed: {error}"), false),
            };
            let farewells = join_all(links.into_iter().map(|link| link.close(last.clone())));
            timeout(FAREWELL_TIME, farewells).await.ok();
        }
        if let Some(library) = library {
            library.close(outcome.is_ok()).await;
        }
    }
}
