//! The protocol's state machine. Each public method is one atomic operation that is harmless to
//! repeat. There is no state outside the records, and no clock but the store's.

mod records;
mod registry;
mod rounds;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;
mod tickets;
mod training;

use serde::Serialize;
use serde::de::DeserializeOwned;

use self::records::{FORMAT, RunRecord, key};
use crate::store::{Records, Store};
use crate::{Error, QueueSettings};

pub(crate) struct Ledger<'a> {
    records: &'a mut dyn Records,
    settings: QueueSettings,
}

/// Runs `operation` as one transaction, and says whether it changed anything.
pub(crate) fn apply<T>(
    store: &dyn Store,
    settings: QueueSettings,
    operation: impl Fn(&mut Ledger) -> Result<T, Error>,
) -> Result<(T, bool), Error> {
    let mut answer = None;
    let changed = store.transact(&mut |records| {
        answer = Some(operation(&mut Ledger { records, settings })?);
        Ok(())
    })?;
    Ok((answer.expect("a transaction that succeeded ran its operation"), changed))
}

impl Ledger<'_> {
    /// Marks a new store with this format, and refuses one from a later release.
    pub(crate) fn check_format(&mut self) -> Result<(), Error> {
        match self.get::<u32>(key::FORMAT)? {
            Some(format) if format > FORMAT => Err(Error::Unworkable(format!(
                "the queue has format {format}, but this Rollcage reads up to {FORMAT}; upgrade it"
            ))),
            _ => self.put(key::FORMAT, &FORMAT),
        }
    }

    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Error> {
        let parse = |bytes: Vec<u8>| {
            serde_json::from_slice(&bytes)
                .map_err(|error| Error::Storage(format!("{key}: {error}")))
        };
        self.records.get(key)?.map(parse).transpose()
    }

    /// A record that other records promise is there.
    fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T, Error> {
        self.get(key)?.ok_or_else(|| Error::Storage(format!("the record {key} is missing")))
    }

    fn put(&mut self, key: &str, record: &impl Serialize) -> Result<(), Error> {
        self.records.put(key, &serde_json::to_vec(record).map_err(Error::storage)?)
    }

    fn all<T: DeserializeOwned>(&self, prefix: &str) -> Result<Vec<T>, Error> {
        self.records.keys(prefix, usize::MAX)?.iter().map(|key| self.require(key)).collect()
    }

    fn run(&self) -> Result<Option<RunRecord>, Error> {
        self.get(key::RUN)
    }

    /// The run, if `token` is its trainer's.
    fn run_of(&self, token: &str) -> Result<RunRecord, Error> {
        match self.run()? {
            Some(run) if run.token == token => Ok(run),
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
