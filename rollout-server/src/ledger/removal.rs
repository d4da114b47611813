//! A run as one of several that a Redis holds, and its removal.

use serde::Serialize;

use super::Ledger;
use super::records::{Clock, key};
use crate::Error;
use crate::store::Millis;

/// A trainer outlives its server, and waits for another.
const TRAINER_PATIENCE: Millis = 60_000;

#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct StoredRun {
    pub name: String,
    /// That of its committed checkpoint.
    pub step: Option<u64>,
    pub is_complete: bool,
    /// A server or a trainer has just been at work on it.
    pub is_live: bool,
    /// Its removal was cut short.
    pub is_half_removed: bool,
    pub idle_seconds: u64,
    /// Where its published weights are, if that is known.
    pub weights: Option<String>,
}

impl Ledger<'_> {
    pub(crate) fn refuse_if_removed(&self) -> Result<(), Error> {
        match self.has(key::REMOVED)? {
            true => Err(Error::Unworkable("this run is half removed; finish that with `rollcage runs rm`, or choose another --namespace".into())),
            false => Ok(()),
        }
    }

    /// For a server that opens the run, and keeps its weights at `place`.
    pub(crate) fn settle_in(&mut self, place: &str) -> Result<(), Error> {
        self.wind_clock()?;
        self.put(key::WEIGHT_PLACE, &place)
    }

    pub(crate) fn stored_run(&self, name: &str) -> Result<StoredRun, Error> {
        let now = self.records.now();
        let clock = self.get::<Clock>(key::CLOCK)?;
        let is_served =
            |clock: &Clock| now < clock.ticked + clock.patience.unwrap_or(self.settings.silence());
        let is_trained =
            self.trainer()?.is_some_and(|trainer| now < trainer.seen + TRAINER_PATIENCE);
        let run = self.run()?.unwrap_or_default();
        Ok(StoredRun {
            name: name.into(),
            step: run
                .committed
                .as_ref()
                .map(|checkpoint| checkpoint.step())
                .or(run.puller.as_ref().map(|puller| puller.step)),
            is_complete: self.is_complete(&run)?,
            is_live: is_trained || clock.as_ref().is_some_and(is_served),
            is_half_removed: self.has(key::REMOVED)?,
            idle_seconds: clock.map_or(0, |clock| now.saturating_sub(clock.ticked) / 1000),
            weights: self.get(key::WEIGHT_PLACE)?,
        })
    }

    /// What the `id` file in its folder of weights holds.
    pub(crate) fn weight_store_id(&self) -> Result<Option<String>, Error> {
        self.get(key::WEIGHT_STORE)
    }

    /// From now on no server opens it.
    pub(crate) fn begin_removal(&mut self, name: &str) -> Result<(), Error> {
        self.stored_run(name)?.require_idle()?;
        self.put(key::REMOVED, &())
    }
}

impl StoredRun {
    pub(crate) fn require_idle(&self) -> Result<(), Error> {
        match self.is_live {
            true => Err(Error::Unworkable(format!(
                "the run `{}` is live; stop its trainer and its rollout servers, wait a minute, and try again",
                self.name
            ))),
            false => Ok(()),
        }
    }
}
