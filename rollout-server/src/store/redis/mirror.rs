//! The local copy of the records, and one run of a transaction on top of it.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound::{Excluded, Included};
use std::ops::Range;

use redis::{Connection, RedisError};

use crate::Error;
use crate::store::{Millis, Records};

/// The records as they were after one transaction.
#[derive(Default)]
pub(super) struct Mirror {
    pub(super) number: u64,
    /// Tells that transaction from another of the same number, made after a failover.
    pub(super) nonce: String,
    records: BTreeMap<String, Vec<u8>>,
}

impl Mirror {
    pub(super) fn clear(&mut self) {
        self.records.clear();
    }

    pub(super) fn apply(&mut self, changes: impl IntoIterator<Item = (String, Option<Vec<u8>>)>) {
        for (key, value) in changes {
            match value {
                Some(value) => self.records.insert(key, value),
                None => self.records.remove(&key),
            };
        }
    }
}

/// `None` deletes.
#[derive(Default)]
pub(super) struct Writes {
    pub(super) records: BTreeMap<String, Option<Vec<u8>>>,
    pub(super) bodies: BTreeMap<String, Option<Vec<u8>>>,
}

impl Writes {
    pub(super) fn is_empty(&self) -> bool {
        self.records.is_empty() && self.bodies.is_empty()
    }
}

pub(super) struct Attempt<'a> {
    mirror: &'a Mirror,
    now: Millis,
    redis: &'a mut Connection,
    bodies_key: &'a str,
    /// Bodies that earlier attempts at this transaction have read.
    fetched: &'a mut HashMap<String, Vec<u8>>,
    writes: Writes,
    missed_a_body: bool,
    failure: Option<RedisError>,
}

impl<'a> Attempt<'a> {
    pub(super) fn new(
        mirror: &'a Mirror,
        now: Millis,
        redis: &'a mut Connection,
        bodies_key: &'a str,
        fetched: &'a mut HashMap<String, Vec<u8>>,
    ) -> Self {
        let writes = Writes::default();
        Self {
            mirror,
            now,
            redis,
            bodies_key,
            fetched,
            writes,
            missed_a_body: false,
            failure: None,
        }
    }

    /// The writes, and whether a body was absent, perhaps because the mirror is out of date.
    pub(super) fn finish(self) -> Result<(Writes, bool), RedisError> {
        self.failure.map_or(Ok((self.writes, self.missed_a_body)), Err)
    }

    fn write(&mut self, key: &str, value: Option<&[u8]>) {
        match self.mirror.records.get(key).map(Vec::as_slice) == value {
            true => self.writes.records.remove(key),
            false => self.writes.records.insert(key.to_owned(), value.map(<[u8]>::to_vec)),
        };
    }
}

impl Records for Attempt<'_> {
    fn now(&self) -> Millis {
        self.now
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        let written = self.writes.records.get(key).cloned();
        Ok(written.unwrap_or_else(|| self.mirror.records.get(key).cloned()))
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<(), Error> {
        self.write(key, Some(value));
        Ok(())
    }

    fn delete(&mut self, key: &str) -> Result<(), Error> {
        self.write(key, None);
        Ok(())
    }

    fn keys_in(&self, range: Range<&str>, limit: usize) -> Result<Vec<String>, Error> {
        let written = &self.writes.records;
        let range = (Included(range.start), Excluded(range.end));
        let old = self.mirror.records.range::<str, _>(range).map(|(key, _)| key);
        let new =
            written.range::<str, _>(range).filter_map(|(key, value)| value.as_ref().and(Some(key)));
        let old = old.filter(|key| !written.contains_key(*key)).take(limit);
        let mut keys: Vec<String> = old.chain(new.take(limit)).cloned().collect();
        keys.sort();
        keys.truncate(limit);
        Ok(keys)
    }

    fn body(&mut self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        if let Some(written) = self.writes.bodies.get(key) {
            return Ok(written.clone());
        }
        if !self.fetched.contains_key(key) {
            match redis::cmd("HGET").arg(self.bodies_key).arg(key).query(self.redis) {
                Ok(Some(body)) => drop(self.fetched.insert(key.to_owned(), body)),
                Ok(None) => self.missed_a_body = true,
                Err(error) => return Err(Error::storage(self.failure.insert(error))),
            }
        }
        Ok(self.fetched.get(key).cloned())
    }

    fn put_body(&mut self, key: &str, body: &[u8]) -> Result<(), Error> {
        self.writes.bodies.insert(key.to_owned(), Some(body.to_vec()));
        Ok(())
    }

    fn delete_body(&mut self, key: &str) -> Result<(), Error> {
        self.writes.bodies.insert(key.to_owned(), None);
        Ok(())
    }
}
