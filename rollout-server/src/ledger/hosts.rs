//! What hosts say of themselves, and the flow of each environment's groups that follows from it.

use std::collections::BTreeMap;

use rollcage_proto::v1::{Activity, HeartbeatRequest};

use super::Ledger;
use super::records::{EnvironmentRecord, HostReport, LoadFailure, Presence, RunRecord, key};
use super::registry::Standing;
use crate::Error;
use crate::diagnosis::{Cluster, Environment};

/// A batch of at least this many sequences shows the shares that smaller ones have on average.
const TELLING_BATCH: u32 = 4096;

fn failures_of(name: &str) -> String {
    format!("{}{name}/", key::FAILING_HOSTS)
}

impl HostReport {
    /// Whether the two differ in more than their figures, which may wait for the next refresh.
    fn differs_from(&self, other: &Self) -> bool {
        fn news(activity: &Activity) -> (&str, bool, &[String]) {
            (&activity.environment, activity.is_error_current, &activity.pools)
        }
        (self.revision, &self.loading) != (other.revision, &other.loading)
            || !self.activities.iter().map(news).eq(other.activities.iter().map(news))
    }
}

impl Ledger<'_> {
    pub(super) fn record_report(&mut self, request: &HeartbeatRequest) -> Result<(), Error> {
        let loading = request.loaded.iter().filter(|loaded| loaded.outcome.is_none());
        let mut activities = request.activities.clone();
        // JSON could not hold them.
        activities.retain(|it| {
            (it.window_seconds
                + it.busy_seconds
                + it.sampling_seconds
                + it.scoring_seconds
                + it.judging_seconds
                + it.stalled_seconds)
                .is_finite()
        });
        let report = HostReport {
            name: request.host.clone(),
            revision: request.revision,
            loading: loading.map(|loaded| loaded.revision).collect(),
            capacity: request.capacity,
            activities,
        };
        let key = key::hashed(key::HOST_REPORTS, &request.host);
        let now = self.records.now();
        match self.get::<Presence<HostReport>>(&key)? {
            Some(known)
                if now < known.seen + self.settings.refresh()
                    && !known.who.differs_from(&report) =>
            {
                Ok(())
            }
            _ => self.put(&key, &Presence { who: report, seen: now }),
        }
    }

    pub(super) fn record_failure(&mut self, name: &str, failure: LoadFailure) -> Result<(), Error> {
        let key =
            key::hashed(&failures_of(name), &format!("{}/{}", failure.revision, failure.host));
        self.mark_alive(&key, failure)
    }

    /// Whether a host that has just been heard from may yet load this revision of an environment.
    pub(super) fn may_still_load(&self, revision: u64) -> Result<bool, Error> {
        let lately = self.records.now().saturating_sub(2 * self.settings.refresh());
        let reports = self.all::<Presence<HostReport>>(key::HOST_REPORTS)?;
        let is_pending = |host: &HostReport| {
            host.loading.contains(&revision) || host.revision.is_some_and(|heard| heard < revision)
        };
        Ok(reports.iter().any(|report| report.seen >= lately && is_pending(&report.who)))
    }

    /// Each as `HOST: why`.
    pub(super) fn failing_hosts(&self, name: &str) -> Result<Vec<String>, Error> {
        let failures = self.all::<Presence<LoadFailure>>(&failures_of(name))?;
        if failures.is_empty() {
            return Ok(Vec::new());
        }
        let Some(record) = self.get::<EnvironmentRecord>(&key::of(key::ENVIRONMENTS, name))? else {
            return Ok(Vec::new());
        };
        let current = [Some(record.revision), record.proposal.map(|proposal| proposal.revision)];
        let failures = failures
            .into_iter()
            .map(|failure| failure.who)
            .filter(|failure| current.contains(&Some(failure.revision)));
        let mut named = Vec::from_iter(
            failures.map(|LoadFailure { host, error, .. }| format!("{host}: {error}")),
        );
        named.sort();
        named.dedup();
        Ok(named)
    }

    fn tickets_by_environment(&self, prefix: &str) -> Result<BTreeMap<String, u64>, Error> {
        let mut counts = BTreeMap::new();
        for key in self.records.keys(prefix, usize::MAX)? {
            *counts.entry(key::environment_of(&key).to_owned()).or_default() += 1;
        }
        Ok(counts)
    }

    fn batch_shares(
        &self,
        run: Option<&RunRecord>,
        standings: &[Standing],
    ) -> Result<BTreeMap<String, f64>, Error> {
        let Some(run) = run else { return Ok(BTreeMap::new()) };
        let portions = self.divide(run.batch_size.max(TELLING_BATCH), standings)?;
        let sequences = Vec::from_iter(
            portions.iter().map(|it| f64::from(it.groups) * f64::from(it.claim.profile.group_size)),
        );
        let all = sequences.iter().sum::<f64>().max(1.0);
        Ok(portions
            .into_iter()
            .zip(sequences)
            .map(|(portion, own)| (portion.name, own / all))
            .collect())
    }

    pub(crate) fn cluster(&self) -> Result<Cluster, Error> {
        let run = self.run()?;
        let standings = self.standings(run.as_ref())?;
        let shares = self.batch_shares(run.as_ref(), &standings)?;
        let held = self.tickets_by_environment(key::HOLDS)?;
        let open = self.tickets_by_environment(key::OPEN)?;
        let mut capacity = 0;
        let mut activities = BTreeMap::<_, Vec<_>>::new();
        for Presence { who: host, .. } in self.all::<Presence<HostReport>>(key::HOST_REPORTS)? {
            capacity += u64::from(host.capacity);
            for activity in host.activities {
                activities
                    .entry(activity.environment.clone())
                    .or_default()
                    .push((host.name.clone(), activity));
            }
        }
        let environment = |standing: Standing| {
            let name = standing.name;
            Ok(Environment {
                in_flight: held.get(&name).copied().unwrap_or(0),
                waiting: open.get(&name).copied().unwrap_or(0),
                batch_share: shares.get(&name).copied().unwrap_or(0.0),
                is_wanted: !standing.resting && !self.is_paused(&name)?,
                failing_hosts: self.failing_hosts(&name)?,
                odd_hosts: standing.odd_hosts,
                activities: activities.remove(&name).unwrap_or_default(),
                name,
            })
        };
        Ok(Cluster {
            environments: standings
                .into_iter()
                .filter(|standing| !standing.outside)
                .map(environment)
                .collect::<Result<_, Error>>()?,
            workers: self.workers()?.len() as u64,
            pools: self.frozen_workers()?.into_iter().map(|worker| worker.pool).collect(),
            hosts: self.hosts()?.len() as u64,
            capacity,
            max_staleness: run.as_ref().map_or(0, |run| run.max_staleness),
            is_complete: run.as_ref().map_or(Ok(false), |run| self.is_complete(run))?,
        })
    }
}
