//! Environments, and the hosts and workers that are alive.

use rollcage_proto::v1::loaded::Outcome;
use rollcage_proto::v1::{
    Environment, HeartbeatRequest, HeartbeatResponse, Loaded, Profile, Registration,
    StatusResponse, Worker,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Ledger;
use super::records::{EnvironmentRecord, HostRecord, Presence, WorkerRecord, key};
use crate::Error;
use crate::store::Millis;

/// A host, a worker or a hold that has been silent for this long is taken for dead.
pub(super) const SILENCE: Millis = 30_000;
/// Signs of life are written no more often than this, since each write waits for the disk.
pub(super) const REFRESH: Millis = 5_000;

impl Ledger<'_> {
    /// The same environment again changes nothing, unless it failed to load: then hosts retry.
    pub(crate) fn register(&mut self, environment: &Environment) -> Result<(), Error> {
        let name = &environment.name;
        let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
        if !plain || !(1..=64).contains(&name.len()) {
            let rule = "use 1 to 64 letters, digits, `_` and `-`";
            return Err(Error::Invalid(format!("`{name}` cannot name an environment; {rule}")));
        }
        let revision = match self.get::<EnvironmentRecord>(&key::environment(name))? {
            Some(old) if old.environment == *environment && !matches!(old.loaded, Some(Err(_))) => {
                return Ok(());
            }
            Some(old) => old.revision + 1,
            None => 1,
        };
        let record = EnvironmentRecord { environment: environment.clone(), revision, loaded: None };
        self.put(&key::environment(name), &record)
    }

    pub(crate) fn heartbeat(
        &mut self,
        request: &HeartbeatRequest,
    ) -> Result<HeartbeatResponse, Error> {
        self.mark_alive(&format!("{}{}", key::HOSTS, request.host), request.host.clone())?;
        for loaded in &request.loaded {
            self.record_load(loaded)?;
        }
        let mut lost = Vec::new();
        for (index, ticket) in (0..).zip(&request.held) {
            if !self.renew(ticket)? {
                lost.push(index);
            }
        }
        let environments = self.all::<EnvironmentRecord>(key::ENVIRONMENTS)?.into_iter();
        Ok(HeartbeatResponse {
            plan: self.run()?.map(|run| run.plan),
            registrations: environments
                .map(|record| Registration {
                    environment: Some(record.environment),
                    revision: record.revision,
                })
                .collect(),
            workers: self.workers()?,
            lost,
        })
    }

    /// The first host to succeed sets the profile; a failure stands only until one does.
    fn record_load(&mut self, loaded: &Loaded) -> Result<(), Error> {
        let key = key::environment(&loaded.name);
        let record = self.get::<EnvironmentRecord>(&key)?;
        let pending = |record: &EnvironmentRecord| {
            record.revision == loaded.revision && !matches!(record.loaded, Some(Ok(_)))
        };
        let (Some(mut record), Some(outcome)) = (record.filter(pending), &loaded.outcome) else {
            return Ok(());
        };
        record.loaded = Some(match outcome {
            Outcome::Profile(profile) if profile.weight.is_finite() && profile.weight > 0.0 => {
                Ok(*profile)
            }
            Outcome::Profile(_) => Err("its weight must be above 0".into()),
            Outcome::Error(error) => Err(error.clone()),
        });
        self.put(&key, &record)?;
        self.run()?.map_or(Ok(()), |run| self.save(run))
    }

    /// The profiles of `names`, or `None` while a host has yet to load one of them.
    pub(super) fn profiles(&self, names: &[String]) -> Result<Option<Vec<Profile>>, Error> {
        let profile = |name: &String| {
            let record = self.get::<EnvironmentRecord>(&key::environment(name))?;
            let failed = |error| {
                Error::Unworkable(format!("the environment `{name}` cannot start: {error}"))
            };
            record.and_then(|record| record.loaded).transpose().map_err(failed)
        };
        let profiles: Vec<Option<Profile>> = names.iter().map(profile).collect::<Result<_, _>>()?;
        Ok(profiles.into_iter().collect())
    }

    pub(crate) fn join(&mut self, worker: &Worker) -> Result<(), Error> {
        if self.run()?.is_some_and(|run| run.plan.model != worker.model) {
            let problem =
                "this worker's model is not the one being trained; give it the recipe's model.name";
            return Err(Error::Unworkable(problem.into()));
        }
        self.mark_alive(&format!("{}{}", key::WORKERS, worker.url), worker.clone())
    }

    pub(super) fn workers(&self) -> Result<Vec<String>, Error> {
        let model = self.run()?.map(|run| run.plan.model);
        let workers = self.all::<WorkerRecord>(key::WORKERS)?.into_iter().map(|record| record.who);
        Ok(workers
            .filter(|w| model.as_ref().is_none_or(|model| *model == w.model))
            .map(|w| w.url)
            .collect())
    }

    pub(super) fn hosts(&self) -> Result<Vec<String>, Error> {
        Ok(self.all::<HostRecord>(key::HOSTS)?.into_iter().map(|record| record.who).collect())
    }

    fn mark_alive<T: Serialize + DeserializeOwned + PartialEq>(
        &mut self,
        key: &str,
        who: T,
    ) -> Result<(), Error> {
        let now = self.records.now();
        match self.get::<Presence<T>>(key)? {
            Some(known) if known.who == who && now < known.seen + REFRESH => Ok(()),
            _ => self.put(key, &Presence { who, seen: now }),
        }
    }

    /// Forgets the hosts and workers that have been silent for `silence`.
    pub(crate) fn forget_members(&mut self, silence: Millis) -> Result<(), Error> {
        for prefix in [key::HOSTS, key::WORKERS] {
            for key in self.records.keys(prefix, usize::MAX)? {
                let presence: Presence<serde::de::IgnoredAny> = self.require(&key)?;
                if self.records.now().saturating_sub(presence.seen) >= silence {
                    self.records.delete(&key)?;
                }
            }
        }
        Ok(())
    }

    /// Acts on the passing of time.
    pub(crate) fn tick(&mut self) -> Result<(), Error> {
        self.forget_members(SILENCE)?;
        self.expire_holds()
    }

    pub(crate) fn status(&self) -> Result<StatusResponse, Error> {
        let environments = self.all::<EnvironmentRecord>(key::ENVIRONMENTS)?;
        let mut status = StatusResponse {
            counts: Some(Default::default()),
            environments: environments.into_iter().map(|record| record.environment.name).collect(),
            hosts: self.hosts()?,
            workers: self.workers()?,
            waiting_for: "a trainer".into(),
            ..Default::default()
        };
        if let Some(run) = self.run()? {
            status.waiting_for = self.bottleneck(&run)?;
            (status.counts, status.head, status.committed) =
                (Some(run.counts), run.head, run.committed);
        }
        Ok(status)
    }
}
