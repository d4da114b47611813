//! The environment host: loads what is registered, takes tickets, and pushes their results.

mod roots;

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture};
use rollcage_proto::client::{Backoff, Server, is_transient};
use rollcage_proto::rpc;
use rollcage_proto::v1::push_request::Outcome;
use rollcage_proto::v1::*;
use rollcage_telemetry::prometheus::{Counter, Gauge, Histogram};
use tokio::sync::watch;
use tokio::task::{AbortHandle, Id, JoinSet};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};
use tracing::Instrument;

use crate::EnvironmentOptions;
use crate::environment::{self, Context, RolloutError};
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

type Load = Result<Arc<dyn environment::Environment>, String>;

struct Slot {
    revision: u64,
    /// `None` while it is loading.
    load: Option<Load>,
}

struct Host {
    server: Server,
    name: String,
    settings: HostSettings,
    stop: CancellationToken,
    in_flight: watch::Sender<()>,
    view: HeartbeatResponse,
    workers: Arc<Workers>,
    slots: BTreeMap<String, Slot>,
    loading: JoinSet<(String, Slot)>,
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
        name: format!("host-{:08x}", rand::random::<u32>()),
        settings,
        stop: stop.clone(),
        in_flight,
        view: HeartbeatResponse::default(),
        workers: Arc::default(),
        slots: BTreeMap::new(),
        loading: JoinSet::new(),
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
            Some(Ok((name, slot))) = host.loading.join_next() => {
                if let Some(current) = host.slots.get_mut(&name).filter(|current| current.revision == slot.revision) {
                    *current = slot;
                }
                host.heartbeat().await?;
            }
            Some(ended) = host.rollouts.join_next_with_id() => {
                host.held.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
            }
        }
    }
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
        let loaded = self.slots.iter().map(|(name, slot)| {
            let outcome = slot.load.as_ref().map(|load| match load {
                Ok(environment) => loaded::Outcome::Profile(environment.profile()),
                Err(error) => loaded::Outcome::Error(error.clone()),
            });
            Loaded { name: name.clone(), revision: slot.revision, outcome }
        });
        let (held, handles): (Vec<_>, Vec<_>) = self.held.values().cloned().unzip();
        let request = HeartbeatRequest { host: self.name.clone(), loaded: loaded.collect(), held };
        let Some(mut view) = unless_transient(rpc!(self.server, heartbeat, request).await)? else {
            return Ok(false);
        };
        for lost in std::mem::take(&mut view.lost) {
            handles.get(lost as usize).inspect(|handle| handle.abort());
        }
        if view == self.view {
            return Ok(false);
        }
        if view.plan != self.view.plan {
            self.slots.clear();
            self.loading = JoinSet::new();
        }
        self.workers.set(&view.workers, &view.frozen);
        self.view = view;
        self.load_what_is_new();
        Ok(true)
    }

    fn load_what_is_new(&mut self) {
        let Some(plan) = &self.view.plan else { return };
        let context = Context {
            exclude_held_out: plan.exclude_held_out,
            ..Context::new(plan.seed, plan.context_length)
        };
        let registered =
            self.view.registrations.iter().filter_map(|Registration { environment, revision }| {
                let is_ours = |e: &Environment| {
                    self.settings.only.as_ref().is_none_or(|only| *only == e.name)
                };
                Some((environment.clone().filter(is_ours)?, *revision))
            });
        let registered: Vec<_> = registered.collect();
        self.slots
            .retain(|name, _| registered.iter().any(|(environment, _)| environment.name == *name));
        for (environment, revision) in registered {
            if self.slots.get(&environment.name).is_none_or(|slot| slot.revision != revision) {
                self.slots.insert(environment.name.clone(), Slot { revision, load: None });
                let policy =
                    Policy::new(self.workers.clone(), &self.server, plan, &Ticket::default());
                let roots = self.settings.data_roots.clone();
                self.loading.spawn(async move {
                    let load = Some(load(&environment, context, roots, &policy).await);
                    (environment.name, Slot { revision, load })
                });
            }
        }
    }

    /// Asks for as many tickets as there is room for, if there is any.
    fn take(&self) -> Option<BoxFuture<'static, Result<TakeResponse, Status>>> {
        let room = (self.settings.groups_per_worker * self.view.workers.len())
            .saturating_sub(self.held.len());
        let ready = self.slots.iter().filter(|(_, slot)| matches!(slot.load, Some(Ok(_))));
        let request = TakeRequest {
            environments: ready.map(|(name, _)| name.clone()).collect(),
            limit: room as u32,
            revision: Some(self.view.revision),
        };
        let server = self.server.clone();
        (room > 0 && !request.environments.is_empty() && !self.stop.is_cancelled())
            .then(|| async move { rpc!(server, take, request).await }.boxed())
    }

    /// A ticket whose environment has just been replaced is left to lapse.
    fn start(&mut self, ticket: Ticket) {
        let slot = ticket.id.as_ref().and_then(|id| self.slots.get(&id.environment));
        if let (Some(Slot { load: Some(Ok(environment)), .. }), Some(plan)) =
            (slot, &self.view.plan)
        {
            let policy = Policy::new(self.workers.clone(), &self.server, plan, &ticket);
            let rollout =
                roll_out(self.server.clone(), environment.clone(), ticket.clone(), policy);
            let (span, receiver) = (span_of(&ticket), self.in_flight.subscribe());
            let handle = self.rollouts.spawn(rollout.instrument(span).map(|()| drop(receiver)));
            self.held.insert(handle.id(), (ticket, handle));
        }
    }
}

async fn load(
    registered: &Environment,
    context: Context,
    roots: Vec<PathBuf>,
    policy: &Policy,
) -> Load {
    let Environment { name, kind, options_json } = registered.clone();
    let build = move || -> Result<_, Box<dyn std::error::Error + Send + Sync>> {
        let options = serde_json::from_str(&options_json)?;
        roots::check(&options, &roots)?;
        Ok(EnvironmentOptions::parse(&kind, &options)?.load(context)?)
    };
    let environment = async {
        let environment = tokio::task::spawn_blocking(build).await??;
        environment.check(policy).await?;
        Ok(environment)
    };
    let environment = environment
        .await
        .map_err(|error: Box<dyn std::error::Error + Send + Sync>| error.to_string());
    match &environment {
        Ok(environment) => {
            environment.notes().iter().for_each(|note| tracing::info!("{name}: {note}"))
        }
        Err(error) => tracing::error!("{name} cannot start: {error}"),
    }
    environment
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
        is_evaluation = id.is_evaluation(),
        weights_step = ticket.weights.as_ref().map(|weights| weights.step as i64),
        otel.status_code = tracing::field::Empty,
    )
}

async fn roll_out(
    server: Server,
    environment: Arc<dyn environment::Environment>,
    ticket: Ticket,
    policy: Policy,
) {
    let id = ticket.id.clone().unwrap_or_default();
    let (_in_flight, start) = (IN_FLIGHT.hold(), Instant::now());
    let alone = |report| Scored { group: None, report: Some(report) };
    let result = match &ticket.errand {
        Some(errand) => (environment.errand(errand, id.number, policy).await)
            .map(|seen| alone(Report { observation_json: seen.to_string(), ..Default::default() })),
        None if id.is_evaluation() => environment.evaluate(id.number, policy).await.map(alone),
        None => environment.train(id.number, policy).await,
    };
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
        Ok(PushResponse { accepted: true }) if !id.is_evaluation() => {
            tracing::debug!("stored {}/{}", id.environment, id.number);
        }
        Ok(_) => {}
        Err(status) => tracing::warn!(
            "a result was not stored, so its ticket will be taken again: {}",
            status.message()
        ),
    }
}
