//! A store in one local file. Each transaction is on disk before it is acknowledged.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use redb::{Database, DatabaseError, ReadableTable, Table, TableDefinition};

use super::{Millis, Operation, Records, Store, prefix_end};
use crate::Error;

const RECORDS: TableDefinition<&str, &[u8]> = TableDefinition::new("records");
const BODIES: TableDefinition<&str, &[u8]> = TableDefinition::new("bodies");
const CACHE_BYTES: usize = 32 << 20;

pub(crate) struct EmbeddedStore {
    /// `None` in memory.
    path: Option<PathBuf>,
    /// After a failed write, as on a full disk, redb works again only once it is reopened.
    database: Mutex<Option<Database>>,
}

fn open(path: &Path) -> Result<Database, Error> {
    Database::builder().set_cache_size(CACHE_BYTES).create(path).map_err(|error| match error {
        DatabaseError::DatabaseAlreadyOpen => Error::Unworkable(format!(
            "{} is in use by another rollout server; stop that one, or choose another --data",
            path.display()
        )),
        error => Error::Storage(format!("{}: {error}", path.display())),
    })
}

impl EmbeddedStore {
    pub(crate) fn open(path: &Path) -> Result<Self, Error> {
        Ok(Self { database: Mutex::new(Some(open(path)?)), path: Some(path.to_owned()) })
    }

    #[cfg(test)]
    pub(crate) fn in_memory() -> Self {
        let backend = redb::backends::InMemoryBackend::new();
        let database = Database::builder().create_with_backend(backend).unwrap();
        Self { path: None, database: Mutex::new(Some(database)) }
    }
}

impl Store for EmbeddedStore {
    fn transact(&self, operation: &mut Operation) -> Result<bool, Error> {
        let mut slot = self.database.lock().unwrap_or_else(PoisonError::into_inner);
        let database = match slot.take() {
            Some(database) => database,
            None => open(self.path.as_ref().expect("a store in memory is never closed"))?,
        };
        let outcome = transact(&database, operation);
        if self.path.is_none() || !matches!(outcome, Err(Error::Storage(_))) {
            *slot = Some(database);
        }
        outcome
    }

    fn is_shared(&self) -> bool {
        false
    }
}

fn transact(database: &Database, operation: &mut Operation) -> Result<bool, Error> {
    let transaction = database.begin_write().map_err(Error::storage)?;
    let mut open = Open {
        records: transaction.open_table(RECORDS).map_err(Error::storage)?,
        bodies: transaction.open_table(BODIES).map_err(Error::storage)?,
        now: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as Millis,
        changed: false,
    };
    operation(&mut open)?;
    let changed = open.changed;
    drop(open);
    if changed {
        transaction.commit().map_err(Error::storage)?;
    }
    Ok(changed)
}

type Bytes<'a> = Table<'a, &'static str, &'static [u8]>;

struct Open<'a> {
    records: Bytes<'a>,
    bodies: Bytes<'a>,
    now: Millis,
    changed: bool,
}

fn get(table: &Bytes, key: &str) -> Result<Option<Vec<u8>>, Error> {
    Ok(table.get(key).map_err(Error::storage)?.map(|value| value.value().to_vec()))
}

impl Records for Open<'_> {
    fn now(&self) -> Millis {
        self.now
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        get(&self.records, key)
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<(), Error> {
        let old = self.records.insert(key, value).map_err(Error::storage)?;
        self.changed |= old.is_none_or(|old| old.value() != value);
        Ok(())
    }

    fn delete(&mut self, key: &str) -> Result<(), Error> {
        self.changed |= self.records.remove(key).map_err(Error::storage)?.is_some();
        Ok(())
    }

    fn keys(&self, prefix: &str, limit: usize) -> Result<Vec<String>, Error> {
        let end = prefix_end(prefix);
        let entries = self.records.range(prefix..end.as_str()).map_err(Error::storage)?.take(limit);
        entries.map(|entry| Ok(entry.map_err(Error::storage)?.0.value().to_owned())).collect()
    }

    fn body(&mut self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        get(&self.bodies, key)
    }

    fn put_body(&mut self, key: &str, body: &[u8]) -> Result<(), Error> {
        self.changed = true;
        self.bodies.insert(key, body).map(drop).map_err(Error::storage)
    }

    fn delete_body(&mut self, key: &str) -> Result<(), Error> {
        self.changed |= self.bodies.remove(key).map_err(Error::storage)?.is_some();
        Ok(())
    }
}
