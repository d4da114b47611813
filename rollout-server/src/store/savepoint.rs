//! One operation's part of a transaction, which can be taken back without the others'.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Millis, Records};
use crate::Error;

pub(crate) struct Savepoint<'a> {
    records: &'a mut dyn Records,
    /// What each record held before a write, in the order of the writes.
    overwritten: Vec<(String, Option<Vec<u8>>)>,
    /// Held back until the end, since an old body is too dear to read and keep. `None` deletes.
    bodies: BTreeMap<String, Option<Vec<u8>>>,
    body_bytes: usize,
}

impl<'a> Savepoint<'a> {
    pub(crate) fn new(records: &'a mut dyn Records) -> Self {
        Self { records, overwritten: Vec::new(), bodies: BTreeMap::new(), body_bytes: 0 }
    }

    /// Of the bodies that were read or written.
    pub(crate) fn body_bytes(&self) -> usize {
        self.body_bytes
    }

    pub(crate) fn keep(self) -> Result<(), Error> {
        for (key, body) in self.bodies {
            match body {
                Some(body) => self.records.put_body(&key, &body)?,
                None => self.records.delete_body(&key)?,
            }
        }
        Ok(())
    }

    pub(crate) fn undo(self) -> Result<(), Error> {
        for (key, value) in self.overwritten.into_iter().rev() {
            match value {
                Some(value) => self.records.put(&key, &value)?,
                None => self.records.delete(&key)?,
            }
        }
        Ok(())
    }

    fn remember(&mut self, key: &str) -> Result<(), Error> {
        self.overwritten.push((key.to_owned(), self.records.get(key)?));
        Ok(())
    }
}

impl Records for Savepoint<'_> {
    fn now(&self) -> Millis {
        self.records.now()
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        self.records.get(key)
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<(), Error> {
        self.remember(key)?;
        self.records.put(key, value)
    }

    fn delete(&mut self, key: &str) -> Result<(), Error> {
        self.remember(key)?;
        self.records.delete(key)
    }

    fn keys_in(&self, range: Range<&str>, limit: usize) -> Result<Vec<String>, Error> {
        self.records.keys_in(range, limit)
    }

    fn body(&mut self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        let body = match self.bodies.get(key) {
            Some(written) => written.clone(),
            None => self.records.body(key)?,
        };
        self.body_bytes += body.as_ref().map_or(0, Vec::len);
        Ok(body)
    }

    fn put_body(&mut self, key: &str, body: &[u8]) -> Result<(), Error> {
        self.body_bytes += body.len();
        self.bodies.insert(key.to_owned(), Some(body.to_vec()));
        Ok(())
    }

    fn delete_body(&mut self, key: &str) -> Result<(), Error> {
        self.bodies.insert(key.to_owned(), None);
        Ok(())
    }
}
