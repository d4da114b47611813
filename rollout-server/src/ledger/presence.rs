//! Who is alive: the trainer, hosts, workers, and whatever runs each environment.

use rollcage_proto::v1::Worker;
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::Ledger;
use super::records::{Clock, HostRecord, Presence, Subject, WorkerRecord, key};
use crate::Error;
use crate::store::Millis;

/// Workers that may be sent work, each list in order of URL.
#[derive(Default)]
pub(super) struct WorkerLists {
    pub(super) of_policy: Vec<String>,
    pub(super) frozen: Vec<Worker>,
}

impl Ledger<'_> {
    /// The end of the last time in which no server could have heard anyone.
    fn listening_since(&self) -> Result<Millis, Error> {
        let now = self.records.now();
        let clock = self.get::<Clock>(key::CLOCK)?;
        let unbroken = clock.filter(|clock| now <= clock.ticked + self.settings.silence() * 2 / 3);
        Ok(unbroken.map_or(now, |clock| clock.listening_since))
    }

    pub(super) fn wind_clock(&mut self) -> Result<(), Error> {
        let now = self.records.now();
        match self.get::<Clock>(key::CLOCK)? {
            Some(clock) if now < clock.ticked + self.settings.refresh() => Ok(()),
            _ => {
                let patience = Some(self.settings.silence() / 2);
                self.put(
                    key::CLOCK,
                    &Clock { ticked: now, listening_since: self.listening_since()?, patience },
                )
            }
        }
    }

    /// Tells whether something last heard of at a given time counts as dead.
    pub(super) fn silence_test(&self) -> Result<impl Fn(Millis) -> bool + use<>, Error> {
        let (now, since, silence) =
            (self.records.now(), self.listening_since()?, self.settings.silence());
        Ok(move |seen: Millis| now >= seen.max(since) + silence)
    }

    pub(super) fn mark_alive<T: Serialize + DeserializeOwned + PartialEq>(
        &mut self,
        key: &str,
        who: T,
    ) -> Result<(), Error> {
        let now = self.records.now();
        match self.get::<Presence<T>>(key)? {
            Some(known) if known.who == who && now < known.seen + self.settings.refresh() => Ok(()),
            _ => self.put(key, &Presence { who, seen: now }),
        }
    }

    pub(super) fn mark_running(&mut self, name: &str) -> Result<(), Error> {
        self.mark_alive(&key::of(key::SEEN, name), ())
    }

    /// Whether anything has lately been running the environment or source.
    pub(super) fn is_heard(&self, name: &str) -> Result<bool, Error> {
        self.has(&key::of(key::SEEN, name))
    }

    /// The fingerprint that the policy's workers must have, if the run has one.
    fn model(&self) -> Result<Option<String>, Error> {
        Ok(self.run()?.filter(|run| run.puller.is_none()).and_then(|run| run.model))
    }

    pub(crate) fn join(&mut self, worker: &Worker) -> Result<(), Error> {
        if worker.pool.is_empty()
            && let Some(model) = self.model()?
        {
            if model != worker.model {
                let problem = "this worker's model is not the one being trained; give it the recipe's model.name, or --frozen";
                return Err(Error::Unworkable(problem.into()));
            }
            if self.plan()?.chat_template != worker.chat_template {
                let problem = "this worker's chat template is not the run's; give it the recipe's model.chat_template with --chat-template, or use --recipe";
                return Err(Error::Unworkable(problem.into()));
            }
        }
        let key = key::hashed(key::WORKERS, &worker.url);
        if self.get::<WorkerRecord>(&key)?.is_none_or(|known| known.who != *worker) {
            self.announce(Subject::Worker(worker.url.clone()))?;
        }
        self.mark_alive(&key, worker.clone())
    }

    pub(crate) fn leave(&mut self, worker: &Worker) -> Result<(), Error> {
        let key = key::hashed(key::WORKERS, &worker.url);
        if self.has(&key)? {
            self.announce(Subject::Worker(worker.url.clone()))?;
        }
        self.records.delete(&key)
    }

    /// Leaves out those that joined before the run began, and do not suit it.
    pub(super) fn worker_lists(
        &self,
        mut records: Vec<WorkerRecord>,
    ) -> Result<WorkerLists, Error> {
        let mut lists = WorkerLists::default();
        if records.is_empty() {
            return Ok(lists);
        }
        let model = self.model()?;
        let template = self.plan()?.chat_template;
        let suits = |worker: &Worker| {
            model
                .as_ref()
                .is_none_or(|model| *model == worker.model && template == worker.chat_template)
        };
        records.sort_by(|one, other| one.who.url.cmp(&other.who.url));
        for Presence { who: worker, .. } in records {
            if !worker.pool.is_empty() {
                lists.frozen.push(worker);
            } else if suits(&worker) {
                lists.of_policy.push(worker.url);
            }
        }
        Ok(lists)
    }

    pub(crate) fn workers(&self) -> Result<Vec<String>, Error> {
        Ok(self.worker_lists(self.all(key::WORKERS)?)?.of_policy)
    }

    pub(super) fn frozen_workers(&self) -> Result<Vec<Worker>, Error> {
        Ok(self.worker_lists(self.all(key::WORKERS)?)?.frozen)
    }

    pub(super) fn hosts(&self) -> Result<Vec<String>, Error> {
        Ok(self.all::<HostRecord>(key::HOSTS)?.into_iter().map(|record| record.who).collect())
    }

    /// For a store that one server has to itself. Those that outlived the last server will be back
    /// within seconds.
    pub(crate) fn start_listening(&mut self) -> Result<(), Error> {
        self.records.delete(key::CLOCK)?;
        self.records.delete(key::LISTENERS)?;
        self.delete_all(key::TRAINERS)?;
        self.delete_all(key::ODD_HOSTS)?;
        self.delete_all(key::FAILING_HOSTS)?;
        self.delete_all(key::HOST_REPORTS)?;
        self.delete_all(key::HOSTS)?;
        self.delete_all(key::WORKERS)?;
        self.announce(Subject::Everything)
    }

    pub(super) fn forget_silent_members(&mut self) -> Result<(), Error> {
        let is_silent = self.silence_test()?;
        for worker in self.all::<WorkerRecord>(key::WORKERS)? {
            if is_silent(worker.seen) {
                self.leave(&worker.who)?;
            }
        }
        for prefix in [
            key::TRAINERS,
            key::HOSTS,
            key::HOST_REPORTS,
            key::ODD_HOSTS,
            key::FAILING_HOSTS,
            key::SEEN,
            key::LISTENERS,
        ] {
            for key in self.records.keys(prefix, usize::MAX)? {
                if is_silent(self.require::<Presence<IgnoredAny>>(&key)?.seen) {
                    self.records.delete(&key)?;
                }
            }
        }
        Ok(())
    }
}
