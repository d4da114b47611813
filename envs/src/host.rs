//! The environment host: loads what is registered, takes tickets, and pushes their results.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture};
use rollcage_proto::client::{Backoff, Server, is_transient};
use rollcage_proto::rpc;
use rollcage_proto::v1::push_request::Outcome;
use rollcage_proto::v1::*;
use tokio::task::{AbortHandle, Id, JoinSet};
use tonic::{Code, Status};

use crate::EnvironmentOptions;
use crate::environment::{self, Context, RolloutError};
use crate::policy::{Policy, Workers};

type Load = Result<Arc<dyn environment::Environment>, String>;

struct Slot {
    revision: u64,
    /// `None` while it is loading.
    load: Option<Load>,
}

struct Host {
    server: Server,
    name: String,
    groups_per_worker: usize,
    only: Option<String>,
    view: HeartbeatResponse,
    workers: Arc<Workers>,
    slots: BTreeMap<String, Slot>,
    loading: JoinSet<(String, Slot)>,
    rollouts: JoinSet<()>,
    held: HashMap<Id, (Ticket, AbortHandle)>,
}

/// Runs until it is dropped, with up to `groups_per_worker` rollouts in flight for each worker.
/// It waits out any absence of the server, and returns only if the server refuses it.
/// It runs every registered environment, or `only` one.
pub async fn host(
    server: Server,
    groups_per_worker: usize,
    only: Option<String>,
) -> Result<Infallible, Status> {
    let mut host = Host {
        server,
        name: format!("host-{:08x}", rand::random::<u32>()),
        groups_per_worker,
        only,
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
                let is_ours =
                    |e: &Environment| self.only.as_ref().is_none_or(|only| *only == e.name);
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
                self.loading.spawn(async move {
                    let load = Some(load(&environment, context, &policy).await);
                    (environment.name, Slot { revision, load })
                });
            }
        }
    }

    /// Asks for as many tickets as there is room for, if there is any.
    fn take(&self) -> Option<BoxFuture<'static, Result<TakeResponse, Status>>> {
        let room =
            (self.groups_per_worker * self.view.workers.len()).saturating_sub(self.held.len());
        let ready = self.slots.iter().filter(|(_, slot)| matches!(slot.load, Some(Ok(_))));
        let request = TakeRequest {
            environments: ready.map(|(name, _)| name.clone()).collect(),
            limit: room as u32,
            revision: Some(self.view.revision),
        };
        let server = self.server.clone();
        (room > 0 && !request.environments.is_empty())
            .then(|| async move { rpc!(server, take, request).await }.boxed())
    }

    /// A ticket whose environment has just been replaced is left to lapse.
    fn start(&mut self, ticket: Ticket) {
        let slot = ticket.id.as_ref().and_then(|id| self.slots.get(&id.environment));
        if let (Some(Slot { load: Some(Ok(environment)), .. }), Some(plan)) =
            (slot, &self.view.plan)
        {
            let policy = Policy::new(self.workers.clone(), &self.server, plan, &ticket);
            let handle = self.rollouts.spawn(roll_out(
                self.server.clone(),
                environment.clone(),
                ticket.clone(),
                policy,
            ));
            self.held.insert(handle.id(), (ticket, handle));
        }
    }
}

async fn load(registered: &Environment, context: Context, policy: &Policy) -> Load {
    let Environment { name, kind, options_json } = registered.clone();
    let build = move || -> Result<_, Box<dyn std::error::Error + Send + Sync>> {
        Ok(EnvironmentOptions::parse(&kind, &serde_json::from_str(&options_json)?)?
            .load(context)?)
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

async fn roll_out(
    server: Server,
    environment: Arc<dyn environment::Environment>,
    ticket: Ticket,
    policy: Policy,
) {
    let id = ticket.id.clone().unwrap_or_default();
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
    let mut answer = match result {
        Ok(scored) => push(Outcome::Scored(scored)).await,
        Err(RolloutError::Skipped(why)) => push(Outcome::Skipped(why)).await,
        Err(RolloutError::Failed(why)) => push(Outcome::Error(why)).await,
    };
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
