//! The registrations that a host has loaded, or is loading.

use std::collections::BTreeMap;
use std::error::Error;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use rollcage_proto::FrozenModel;
use rollcage_proto::v1::{self, Activity, HeartbeatResponse, Loaded, Plan, Registration, loaded};
use tokio::task::JoinSet;

use super::{HostSettings, roots};
use crate::EnvironmentOptions;
use crate::activity::Tracker;
use crate::context::Context;
use crate::data::HeldOut;
use crate::environment::{Environment, data_digest};
use crate::policy::Policy;

/// With the digest of its data.
type Load = Result<(Arc<dyn Environment>, String), String>;
type Fault = Box<dyn Error + Send + Sync>;
/// Read once, by the first load that needs it.
type SharedHeldOut = Arc<LazyLock<HeldOut, Box<dyn FnOnce() -> HeldOut + Send>>>;

struct Slot {
    name: String,
    registration: Registration,
    /// `None` while it is loading.
    load: Option<Load>,
    tracker: Arc<Tracker>,
}

/// An environment whose tickets this host may take.
pub(super) struct Ready<'a> {
    pub(super) name: &'a str,
    pub(super) environment: &'a Arc<dyn Environment>,
    pub(super) tracker: &'a Arc<Tracker>,
}

#[derive(Default)]
pub(super) struct Slots {
    by_revision: BTreeMap<u64, Slot>,
    loading: JoinSet<(u64, Load)>,
}

impl Slot {
    fn has_other_data(&self) -> bool {
        let of_run = &self.registration.data_digest;
        matches!(&self.load, Some(Ok((_, own))) if !of_run.is_empty() && own != of_run)
    }

    fn has_the_runs_data(&self) -> bool {
        matches!(&self.load, Some(Ok((_, own))) if *own == self.registration.data_digest)
    }

    fn warn_of_other_data(&self) {
        if self.has_other_data() {
            let name = &self.name;
            tracing::warn!(
                "{name}: this host's data differs from the run's, so it gets no tickets unless the run takes it; give every host the same data"
            );
        }
    }
}

impl Slots {
    pub(super) fn report(&self) -> Vec<Loaded> {
        let report = |(&revision, Slot { name, load, .. }): (&u64, &Slot)| {
            let (outcome, data_digest) = match load {
                None => (None, ""),
                Some(Ok((environment, digest))) => {
                    (Some(loaded::Outcome::Profile(environment.profile())), &digest[..])
                }
                Some(Err(error)) => (Some(loaded::Outcome::Error(error.clone())), ""),
            };
            Loaded { name: name.clone(), revision, outcome, data_digest: data_digest.into() }
        };
        self.by_revision.iter().map(report).collect()
    }

    pub(super) fn activities(&self) -> Vec<Activity> {
        let running = self.by_revision.values().filter(|slot| !slot.registration.is_proposed);
        running.map(|slot| slot.tracker.report(&slot.name)).collect()
    }

    pub(super) fn ready(&self) -> impl Iterator<Item = Ready<'_>> {
        self.by_revision.values().filter_map(|Slot { name, registration, load, tracker }| {
            let (environment, digest) = load.as_ref()?.as_ref().ok()?;
            (*digest == registration.data_digest).then_some(Ready { name, environment, tracker })
        })
    }

    /// `None` if nothing is loading.
    pub(super) async fn next_loaded(&mut self) -> Option<()> {
        let (revision, load) = self.loading.join_next().await?.ok()?;
        if let Some(slot) = self.by_revision.get_mut(&revision) {
            slot.load = Some(load);
            slot.warn_of_other_data();
        }
        Some(())
    }

    /// Drops what is no longer registered, and starts to load what is new.
    pub(super) fn follow(
        &mut self,
        view: &HeartbeatResponse,
        plan: &Plan,
        settings: &HostSettings,
        policy: &Policy,
    ) {
        let mut earlier = std::mem::take(&mut self.by_revision);
        let of_recipe = held_out(view.offered.clone(), false, plan, settings);
        for registration in view.registrations.iter().cloned() {
            let (environment, revision) =
                (registration.environment.clone().unwrap_or_default(), registration.revision);
            let name = environment.name.clone();
            if settings.only.as_ref().is_some_and(|only| *only != name) {
                continue;
            }
            let known = earlier.remove(&revision);
            let had_other_data = known.as_ref().is_some_and(Slot::has_other_data);
            let tracker = known.as_ref().map(|slot| slot.tracker.clone()).unwrap_or_default();
            if known.is_none() {
                let held_out = match view.offered.contains(&environment) {
                    true => of_recipe.clone(),
                    false => held_out(forerunners(view, &name, revision), true, plan, settings),
                };
                let context = Context::of_run(plan);
                let loading = load(
                    environment,
                    context,
                    held_out,
                    settings.data_roots.clone(),
                    policy.clone(),
                    tracker.clone(),
                );
                self.loading.spawn(async move { (revision, loading.await) });
            }
            let slot = Slot { name, registration, load: known.and_then(|slot| slot.load), tracker };
            if !had_other_data {
                slot.warn_of_other_data();
            } else if slot.has_the_runs_data() {
                tracing::info!("{}: the run has taken this host's data", slot.name);
            }
            self.by_revision.insert(revision, slot);
        }
    }
}

fn options_of(
    environment: &v1::Environment,
    roots: &[PathBuf],
) -> Result<EnvironmentOptions, Fault> {
    let options = serde_json::from_str(&environment.options_json)?;
    roots::check(&options, roots)?;
    Ok(EnvironmentOptions::parse(&environment.kind, &options)?)
}

/// The recipe's environments, and those that were registered before this one.
fn forerunners(view: &HeartbeatResponse, name: &str, revision: u64) -> Vec<v1::Environment> {
    let earlier =
        view.registrations.iter().filter(|other| !other.is_proposed && other.revision < revision);
    let others = earlier.filter_map(|other| other.environment.clone());
    let others = others.filter(|other| other.name != name && !view.offered.contains(other));
    view.offered.iter().cloned().chain(others).collect()
}

fn held_out(
    others: Vec<v1::Environment>,
    is_late: bool,
    plan: &Plan,
    settings: &HostSettings,
) -> SharedHeldOut {
    let (Plan { seed, evaluates_only, .. }, roots) = (plan.clone(), settings.data_roots.clone());
    Arc::new(LazyLock::new(Box::new(move || {
        let others =
            Vec::from_iter(others.iter().filter_map(|other| options_of(other, &roots).ok()));
        match (evaluates_only, is_late) {
            (true, _) => HeldOut::without_training(),
            (_, true) => HeldOut::after(&others, seed),
            (_, false) => HeldOut::of(&others, seed),
        }
    })))
}

async fn load(
    registered: v1::Environment,
    context: Context,
    held_out: SharedHeldOut,
    roots: Vec<PathBuf>,
    policy: Policy,
    tracker: Arc<Tracker>,
) -> Load {
    let name = registered.name.clone();
    let build = move || -> Result<_, Fault> {
        let environment = options_of(&registered, &roots)?.load(context, &held_out)?;
        let digest = data_digest(&*environment);
        Ok((environment, digest))
    };
    let loading = async {
        let (environment, digest) = tokio::task::spawn_blocking(build).await??;
        tracker.need(environment.frozen_models().iter().map(FrozenModel::pool).collect());
        environment.start().await?;
        environment.check(&policy).await?;
        Ok((environment, digest))
    };
    let load = loading.await.map_err(|error: Fault| error.to_string());
    match &load {
        Ok((environment, _)) => {
            environment.notes().iter().for_each(|note| tracing::info!("{name}: {note}"))
        }
        Err(error) => tracing::error!("{name} cannot start: {error}"),
    }
    load
}
