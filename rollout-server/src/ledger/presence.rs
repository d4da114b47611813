//! Who is alive: the trainer, hosts, workers, and whatever runs each environment.

use rollcage_proto::v1::Worker;
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::Ledger;
use super::records::{Clock, HostRecord, Presence, WorkerRecord, key};
use crate::Error;
use crate::store::Millis;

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
        if worker.pool.is_empty() && self.model()?.is_some_and(|model| model != worker.model) {
            let problem = "this worker's model is not the one being trained; give it the recipe's model.name, or --frozen";
            return Err(Error::Unworkable(problem.into()));
        }
        if worker.pool.is_empty()
            && self.model()?.is_some()
            && self.plan()?.chat_template != worker.chat_template
        {
            let problem = "this worker's chat template is not the run's; give it the recipe's model.chat_template with --chat-template, or use --recipe";
            return Err(Error::Unworkable(problem.into()));
        }
        self.mark_alive(&key::hashed(key::WORKERS, &worker.url), worker.clone())
    }

    pub(crate) fn leave(&mut self, worker: &Worker) -> Result<(), Error> {
        self.records.delete(&key::hashed(key::WORKERS, &worker.url))
    }

    pub(crate) fn workers(&self) -> Result<Vec<String>, Error> {
        let model = self.model()?;
        let workers = self.all::<WorkerRecord>(key::WORKERS)?.into_iter().map(|record| record.who);
        let template = self.plan()?.chat_template;
        let suits = |worker: &Worker| {
            model
                .as_ref()
                .is_none_or(|model| *model == worker.model && template == worker.chat_template)
        };
        let usable = workers.filter(|worker| worker.pool.is_empty() && suits(worker));
        let mut urls = Vec::from_iter(usable.map(|worker| worker.url));
        urls.sort();
        Ok(urls)
    }

    pub(super) fn frozen_workers(&self) -> Result<Vec<Worker>, Error> {
        let workers = self.all::<WorkerRecord>(key::WORKERS)?.into_iter().map(|record| record.who);
        Ok(workers.filter(|worker| !worker.pool.is_empty()).collect())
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
        self.delete_all(key::WORKERS)
    }

    pub(super) fn forget_silent_members(&mut self) -> Result<(), Error> {
        let is_silent = self.silence_test()?;
        for prefix in [
            key::TRAINERS,
            key::HOSTS,
            key::HOST_REPORTS,
            key::ODD_HOSTS,
            key::FAILING_HOSTS,
            key::WORKERS,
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
