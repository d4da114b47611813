//! The environment host: loads what is registered, takes tickets, and pushes their results.

mod roots;
mod slots;

use std::collections::HashMap;
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture};
use rollcage_proto::Work;
use rollcage_proto::client::Server;
use rollcage_proto::rpc;
use rollcage_proto::v1::push_request::Outcome;
use rollcage_proto::v1::*;
use rollcage_telemetry::prometheus::{Counter, Gauge, Histogram};
use rollcage_transport::caller::machine_name;
use rollcage_transport::client::{Backoff, is_transient};
use tokio::sync::watch;
use tokio::task::{AbortHandle, Id, JoinSet};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};
use tracing::Instrument;

use self::slots::Slots;
use crate::activity::{Ending, Tracked};
use crate::environment;
use crate::error::RolloutError;
use crate::policy::{Policy, Workers};

static IN_FLIGHT: Gauge = Gauge::new("host_rollouts_in_flight", "Rollouts under way", []);
static ROLLOUTS: Counter<2> =
    Counter::new("host_rollouts", "Rollouts that ended", ["environment", "outcome"]);
static DURATIONS: Histogram<1> = Histogram::new(
    "host_rollout_duration_seconds",
    "Time to sample and score a group",
    ["environment"],
);

pub struct HostSettings {
    /// The most rollouts in flight for each worker.
    pub groups_per_worker: usize,
    /// The one environment to run, and not every registered one.
    pub only: Option<String>,
    /// The folders in which registrations may name files. With none, they may name any.
    pub data_roots: Vec<PathBuf>,
}

struct Host {
    server: Server,
    name: String,
    settings: HostSettings,
    stop: CancellationToken,
    in_flight: watch::Sender<()>,
    view: HeartbeatResponse,
    workers: Arc<Workers>,
    slots: Slots,
    rollouts: JoinSet<()>,
    held: HashMap<Id, (Ticket, AbortHandle)>,
}

/// Runs until it is dropped; or, after `stop`, until it has pushed the results of its tickets.
/// It waits out any absence of the server, and fails only if the server refuses it.
pub async fn host(
    server: Server,
    settings: HostSettings,
    stop: CancellationToken,
) -> Result<(), Status> {
    // Each rollout holds a receiver. The loop may be stuck on a server that is away.
    let in_flight = watch::Sender::new(());
    let drained = async {
        stop.cancelled().await;
        in_flight.closed().await;
    };
    IN_FLIGHT.shift([], 0.0);
    tokio::select! {
        Err(status) = run(server, settings, stop.clone(), in_flight.clone()) => Err(status),
        () = drained => Ok(()),
    }
}

async fn run(
    server: Server,
    settings: HostSettings,
    stop: CancellationToken,
    in_flight: watch::Sender<()>,
) -> Result<Infallible, Status> {
    let mut host = Host {
        server,
        name: own_name(),
        settings,
        stop: stop.clone(),
        in_flight,
        view: HeartbeatResponse::default(),
        workers: Arc::default(),
        slots: Slots::default(),
        rollouts: JoinSet::new(),
        held: HashMap::new(),
    };
    // Kept across turns of the loop: dropping a `Take` could lose tickets until they lapse.
    let mut taking: Option<BoxFuture<'static, Result<TakeResponse, Status>>> = None;
    let mut backoff = Backoff::default();
    let mut pause = Box::pin(backoff.pause());
    loop {
        taking = taking.or_else(|| host.take());
        tokio::select! {
            () = &mut pause => {
                if host.heartbeat().await? {
                    backoff = Backoff::default();
                }
                pause.set(backoff.pause());
            }
            Some(taken) = OptionFuture::from(taking.as_mut()) => {
                taking = None;
                let tickets = unless_transient(taken)?.unwrap_or_default().tickets;
                if tickets.is_empty() {
                    // The server gives none to a host that has missed a change.
                    host.heartbeat().await?;
                }
                tickets.into_iter().for_each(|ticket| host.start(ticket));
            }
            () = stop.cancelled(), if taking.is_some() => taking = None,
            Some(()) = host.slots.next_loaded() => {
                host.heartbeat().await?;
            }
            Some(ended) = host.rollouts.join_next_with_id() => {
                host.held.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
            }
        }
    }
}

/// It tells a person which machine or pod to look at.
fn own_name() -> String {
    format!("{}/{}", machine_name(), std::process::id())
}

fn unless_transient<T>(answer: Result<T, Status>) -> Result<Option<T>, Status> {
    match answer {
        Err(status) if is_transient(&status) => Ok(None),
        answer => answer.map(Some),
    }
}

impl Host {
    /// Whether anything has changed.
    async fn heartbeat(&mut self) -> Result<bool, Status> {
        let (held, handles): (Vec<_>, Vec<_>) = self.held.values().cloned().unzip();
        let request = HeartbeatRequest {
            host: self.name.clone(),
            loaded: self.slots.report(),
            held,
            revision: self.settings.only.is_none().then_some(self.view.revision),
            capacity: self.capacity() as u32,
            activities: self.slots.activities(),
            edition: self.view.edition.clone(),
        };
        let Some(mut answer) = unless_transient(rpc!(self.server, heartbeat, request).await)?
        else {
            return Ok(false);
        };
        for lost in std::mem::take(&mut answer.lost) {
            handles.get(lost as usize).inspect(|handle| handle.abort());
        }
        let mut view = self.view.clone();
        view.update(answer);
        if view == self.view {
            return Ok(false);
        }
        if view.plan != self.view.plan {
            self.slots = Slots::default();
        }
        self.workers.set(&view.workers, &view.frozen);
        self.view = view;
        if let Some(plan) = &self.view.plan {
            let policy =
                Policy::new(self.workers.clone(), Some(&self.server), plan, &Ticket::default());
            self.slots.follow(&self.view, plan, &self.settings, &policy);
        }
        Ok(true)
    }

    fn capacity(&self) -> usize {
        self.settings.groups_per_worker * self.view.workers.len()
    }

    /// Asks for as many tickets as there is room for, if there is any.
    fn take(&self) -> Option<BoxFuture<'static, Result<TakeResponse, Status>>> {
        let room = self.capacity().saturating_sub(self.held.len());
        let request = TakeRequest {
            environments: self.slots.ready().map(|ready| ready.name.into()).collect(),
            limit: room as u32,
            revision: Some(self.view.revision),
        };
        let server = self.server.clone();
        (room > 0 && !request.environments.is_empty() && !self.stop.is_cancelled())
            .then(|| async move { rpc!(server, take, request).await }.boxed())
    }

    /// A ticket whose environment has just been replaced is left to lapse.
    fn start(&mut self, ticket: Ticket) {
        let wanted = ticket.id.as_ref().map(|id| &id.environment[..]);
        let found = self.slots.ready().find(|ready| Some(ready.name) == wanted);
        if let (Some(ready), Some(plan)) = (found, &self.view.plan) {
            let policy = Policy::new(self.workers.clone(), Some(&self.server), plan, &ticket);
            let rollout = roll_out(
                self.server.clone(),
                ready.environment.clone(),
                ticket.clone(),
                policy,
                ready.tracker.start(),
            );
            let (span, receiver) = (span_of(&ticket), self.in_flight.subscribe());
            let handle = self.rollouts.spawn(rollout.instrument(span).map(|()| drop(receiver)));
            self.held.insert(handle.id(), (ticket, handle));
        }
    }
}

/// The root of a group's trace.
fn span_of(ticket: &Ticket) -> tracing::Span {
    let id = ticket.id.clone().unwrap_or_default();
    tracing::info_span!(
        parent: None,
        "rollout",
        environment = id.environment,
        number = id.number as i64,
        step = id.round.as_ref().map(|round| round.step as i64),
        is_evaluation = id.work() == Work::Evaluation,
        weights_step = ticket.weights.as_ref().map(|weights| weights.step as i64),
        otel.status_code = tracing::field::Empty,
    )
}

/// With its fault, if it had one.
fn ending(result: &Result<Scored, RolloutError>, work: Work) -> (Ending, &str) {
    match result.as_ref().map(|scored| &scored.report) {
        Ok(Some(report)) => {
            let is_flat = work == Work::Training && report.scores.len() > 1 && report.is_flat();
            (if is_flat { Ending::Flat } else { Ending::Scored }, &report.fault)
        }
        Ok(None) => (Ending::Scored, ""),
        Err(RolloutError::Skipped(_)) => (Ending::Skipped, ""),
        Err(RolloutError::Failed(why)) => (Ending::Failed, why),
    }
}

async fn roll_out(
    server: Server,
    environment: Arc<dyn environment::Environment>,
    ticket: Ticket,
    policy: Policy,
    tracked: Tracked,
) {
    let policy = policy.timed_by(tracked.stopwatch.clone());
    let id = ticket.id.clone().unwrap_or_default();
    let (_in_flight, start) = (IN_FLIGHT.hold(), Instant::now());
    let alone = |report| Scored { group: None, report: Some(report) };
    let result = match &ticket.errand {
        Some(errand) => (environment.errand(errand, id.number, policy).await)
            .map(|seen| alone(Report { observation_json: seen.to_string(), ..Default::default() })),
        None if id.work() == Work::Evaluation => {
            environment.evaluate(id.number, policy).await.map(alone)
        }
        None => environment.train(id.number, policy).await,
    };
    let (ending, fault) = ending(&result, id.work());
    tracked.end(ending, fault);
    let push = |outcome| {
        rpc!(server, push, PushRequest { ticket: Some(ticket.clone()), outcome: Some(outcome) })
    };
    let (label, outcome) = match result {
        Ok(scored) => ("scored", Outcome::Scored(scored)),
        Err(RolloutError::Skipped(why)) => ("skipped", Outcome::Skipped(why)),
        Err(RolloutError::Failed(why)) => {
            tracing::Span::current().record("otel.status_code", "error");
            ("failed", Outcome::Error(why))
        }
    };
    ROLLOUTS.add([&id.environment, label], 1.0);
    DURATIONS.observe([&id.environment], start.elapsed());
    let mut answer = push(outcome).await;
    if let Err(refusal) = &answer
        && matches!(refusal.code(), Code::InvalidArgument | Code::OutOfRange)
    {
        answer = push(Outcome::Error(format!(
            "the rollout server refused the group: {}",
            refusal.message()
        )))
        .await;
    }
    match answer {
        Ok(PushResponse { accepted: true }) if id.work() == Work::Training => {
            tracing::debug!("stored {}/{}", id.environment, id.number);
        }
        Ok(_) => {}
        Err(status) => tracing::warn!(
            "a result was not stored, so its ticket will be taken again: {}",
            status.message()
        ),
    }
}
