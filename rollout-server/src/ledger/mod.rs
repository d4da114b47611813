//! The protocol's state machine. Each public method is one atomic operation. There is no state
//! outside the records, and no clock but the store's.
//!
//! - `presence` knows who is alive; `registry`, which environments there are and how they stand.
//! - `offers` brings in the recipe's environments; `loading` hears what hosts have made of any.
//! - `attendance` says who is the trainer; `unanswered`, which push repeats another.
//! - `rounds` opens steps and shares them out as lanes, which `tickets` or an `inbox` fill.
//! - `admission` checks what a host pushes; `resting` passes over items that teach nothing.
//! - `training` and `pinned` serve our trainer; `pulling`, an Atropos trainer; `clients`, Atropos environments.
//! - `feedback` carries questions from rollouts to a person, and `wishes` requests to the trainer.
//! - `hosts` keeps what hosts say of themselves, and `editions` what they are told.
//! - `format` opens older stores, and `removal` ends a run.

mod admission;
mod attendance;
mod clients;
mod editions;
mod feedback;
mod format;
mod hosts;
mod inbox;
mod loading;
mod offers;
mod pinned;
mod presence;
mod pulling;
mod records;
mod registry;
mod removal;
mod resting;
mod rounds;
mod status;
#[cfg(test)]
mod tests;
mod tickets;
mod training;
mod unanswered;
mod wishes;

use rollcage_proto::GroupLimits;
use rollcage_proto::v1::Counts;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::clients::{Admission, Outlook};
pub(crate) use self::inbox::{Arrival, Payload};
pub(crate) use self::pulling::Pulled;
pub(crate) use self::records::{Client, Puller};
use self::records::{RunRecord, key};
pub use self::removal::StoredRun;
pub(crate) use self::status::{Bulletin, Census};
pub(crate) use self::unanswered::Push;
use crate::store::{Records, Store};
use crate::{Error, QueueSettings};

pub(crate) struct Ledger<'a> {
    records: &'a mut dyn Records,
    settings: QueueSettings,
}

impl<'a> Ledger<'a> {
    pub(crate) fn new(records: &'a mut dyn Records, settings: QueueSettings) -> Self {
        Self { records, settings }
    }
}

/// Runs `operation` as a transaction of its own.
pub(crate) fn apply<T>(
    store: &dyn Store,
    settings: QueueSettings,
    operation: impl Fn(&mut Ledger) -> Result<T, Error>,
) -> Result<T, Error> {
    let mut answer = None;
    store.transact(&mut |records| {
        answer = Some(operation(&mut Ledger::new(records, settings))?);
        Ok(())
    })?;
    Ok(answer.expect("a transaction that succeeded ran its operation"))
}

/// Names appear in keys and in the names of metrics.
pub(crate) fn check_name(name: &str, what: &str) -> Result<(), Error> {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    if plain && (1..=64).contains(&name.len()) {
        return Ok(());
    }
    let name = String::from_iter(name.chars().take(80));
    Err(Error::Invalid(format!(
        "`{name}` cannot name {what}; use 1 to 64 letters, digits, `_` and `-`"
    )))
}

impl RunRecord {
    fn limits(&self) -> GroupLimits {
        GroupLimits { vocab_size: self.vocab_size, context_length: self.context_length }
    }
}

impl Ledger<'_> {
    #[cfg(test)]
    pub(crate) fn records(&mut self) -> &mut dyn Records {
        self.records
    }

    /// The name of this store's place for weights. The first to ask sets it to `id`.
    pub(crate) fn claim_weight_store(&mut self, id: &str) -> Result<String, Error> {
        match self.get(key::WEIGHT_STORE)? {
            Some(claimed) => Ok(claimed),
            None => self.put(key::WEIGHT_STORE, &id).map(|()| id.into()),
        }
    }

    /// Acts on the passing of time.
    pub(crate) fn tick(&mut self) -> Result<(), Error> {
        self.wind_clock()?;
        self.forget_silent_members()?;
        self.expire_holds()?;
        self.expire_keys()?;
        self.expire_unanswered()?;
        self.replan()
    }

    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Error> {
        let parse = |bytes: Vec<u8>| {
            serde_json::from_slice(&bytes)
                .map_err(|error| Error::Storage(format!("{key}: {error}")))
        };
        self.records.get(key)?.map(parse).transpose()
    }

    fn get_or_default<T: DeserializeOwned + Default>(&self, key: &str) -> Result<T, Error> {
        Ok(self.get(key)?.unwrap_or_default())
    }

    /// A record that other records promise is there.
    fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T, Error> {
        self.get(key)?.ok_or_else(|| Error::Storage(format!("the record {key} is missing")))
    }

    fn has(&self, key: &str) -> Result<bool, Error> {
        Ok(self.records.get(key)?.is_some())
    }

    fn put(&mut self, key: &str, record: &impl Serialize) -> Result<(), Error> {
        self.records.put(key, &serde_json::to_vec(record).map_err(Error::storage)?)
    }

    fn update<R: Serialize + DeserializeOwned + Default, T>(
        &mut self,
        key: &str,
        change: impl FnOnce(&mut R) -> T,
    ) -> Result<T, Error> {
        let mut record = self.get_or_default(key)?;
        let answer = change(&mut record);
        self.put(key, &record).map(|()| answer)
    }

    fn count(&mut self, change: impl FnOnce(&mut Counts)) -> Result<(), Error> {
        self.update(key::COUNTS, change)
    }

    /// Moves one group from `queued` to `dropped`.
    fn count_drop(&mut self, reason: &str) -> Result<(), Error> {
        self.count(|counts| {
            counts.queued -= 1;
            counts.dropped += 1;
            *counts.dropped_by_reason.entry(reason.into()).or_default() += 1;
        })
    }

    fn count_arrival(&mut self) -> Result<(), Error> {
        self.count(|counts| {
            counts.accepted += 1;
            counts.queued += 1;
        })
    }

    fn first<T: DeserializeOwned>(&self, prefix: &str, limit: usize) -> Result<Vec<T>, Error> {
        self.records.keys(prefix, limit)?.iter().map(|key| self.require(key)).collect()
    }

    fn all<T: DeserializeOwned>(&self, prefix: &str) -> Result<Vec<T>, Error> {
        self.first(prefix, usize::MAX)
    }

    fn delete_all(&mut self, prefix: &str) -> Result<(), Error> {
        self.records.keys(prefix, usize::MAX)?.iter().try_for_each(|key| self.records.delete(key))
    }

    fn run(&self) -> Result<Option<RunRecord>, Error> {
        self.get(key::RUN)
    }

    /// The run, if `token` is its trainer's.
    fn run_of(&self, token: &str) -> Result<RunRecord, Error> {
        match self.run()? {
            Some(run) if run.puller.is_none() && run.token == token => Ok(run),
            Some(_) => Err(Error::Fenced),
            None => Err(Error::Diverged),
        }
    }

    /// Opens whatever steps the change has made possible, and stores the run.
    fn save(&mut self, mut run: RunRecord) -> Result<(), Error> {
        while self.open_next_step(&mut run)?.is_none() {}
        self.put(key::RUN, &run)
    }
}
