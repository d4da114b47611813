//! One rank's ties to the others, and what passes over them besides collectives.

use std::time::Duration;

use futures::future::{join_all, try_join_all};
use prost::Message;
use rollcage_proto::ValidGroup;
use rollcage_proto::v1::ScoredDataGroup;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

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
    pub(super) is_follower: bool,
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
    End {
        is_interrupted: bool,
    },
}

impl Peers {
    pub(crate) fn is_follower(&self) -> bool {
        self.is_follower
    }

    pub(crate) fn is_alone(&self) -> bool {
        self.links.is_empty()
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

    /// A follower says what it has loaded.
    pub(crate) async fn report_loading(&self, loaded: Loaded) -> Result<(), Error> {
        self.tell_all(Body::Loaded(loaded)).await
    }

    /// The lead waits until all have loaded what it has. Returns the passes that fit every rank.
    pub(crate) async fn await_loading(&mut self, loaded: &Loaded) -> Result<PassLimits, Error> {
        let mut limits = PassLimits::from(loaded.limits.unwrap_or_default());
        for link in &mut self.links {
            let as_loaded = |body| if let Body::Loaded(it) = body { Some(it) } else { None };
            let theirs = link.receive(as_loaded).await?;
            limits = limits.least(theirs.limits.unwrap_or_default().into());
            if theirs.terms != loaded.terms {
                return Err(Error::Ranks(format!(
                    "rank {} has another model, adapter shape or training settings than rank 0; give all ranks the same recipe and files",
                    link.peer()
                )));
            }
        }
        Ok(limits)
    }

    /// The lead sends each follower its order, and the groups of `batch` that it names. It blocks.
    pub(crate) fn give_orders(&self, orders: &[Order], batch: &[ValidGroup]) -> Result<(), Error> {
        let Some(first) = self.links.first() else { return Ok(()) };
        let give = async |link: &Link, order: &Order| {
            link.send(Body::Order(order.clone())).await?;
            for &place in &order.places {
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
            Body::End(is_interrupted) => return Ok(Next::End { is_interrupted }),
            _ => return Err(lead.out_of_turn()),
        };
        let as_group = |body| match body {
            Body::Group(bytes) => ScoredDataGroup::decode(&bytes[..]).ok(),
            _ => None,
        };
        let mut groups = Vec::new();
        for _ in &order.places {
            groups.push(lead.receive(as_group).await?);
        }
        Ok(Next::Order(order, groups))
    }

    /// Ends the ties. The lead tells the others whether the run was interrupted, or why it failed.
    pub(crate) async fn part(self, outcome: Result<bool, &Error>) {
        let Self { is_follower, links, library, tasks, .. } = self;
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
