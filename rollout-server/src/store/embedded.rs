//! A store in one local file. Each transaction is on disk before it is acknowledged.

use std::path::Path;
use std::time::SystemTime;

use redb::{Database, DatabaseError, ReadableTable, Table, TableDefinition};

use super::{Millis, Operation, Records, Store};
use crate::Error;

const RECORDS: TableDefinition<&str, &[u8]> = TableDefinition::new("records");
const CACHE_BYTES: usize = 32 << 20;

pub(crate) struct EmbeddedStore {
    database: Database,
    clock: Box<dyn Fn() -> Millis + Send + Sync>,
}

impl EmbeddedStore {
    pub(crate) fn open(path: &Path) -> Result<Self, Error> {
        let database = Database::builder().set_cache_size(CACHE_BYTES).create(path);
        let database = database.map_err(|error| match error {
            DatabaseError::DatabaseAlreadyOpen => Error::Unworkable(format!(
                "{} is in use by another rollout server; stop that one, or choose another --data",
                path.display()
            )),
            error => Error::Storage(format!("{}: {error}", path.display())),
        })?;
        let clock = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as Millis;
        Ok(Self { database, clock: Box::new(clock) })
    }

    #[cfg(test)]
    pub(crate) fn in_memory(clock: impl Fn() -> Millis + Send + Sync + 'static) -> Self {
        let backend = redb::backends::InMemoryBackend::new();
        Self {
            database: Database::builder().create_with_backend(backend).unwrap(),
            clock: Box::new(clock),
        }
    }
}

impl Store for EmbeddedStore {
    fn transact(&self, operation: &mut Operation) -> Result<bool, Error> {
        let transaction = self.database.begin_write().map_err(Error::storage)?;
        let table = transaction.open_table(RECORDS).map_err(Error::storage)?;
        let mut open = Open { table, now: (self.clock)(), changed: false };
        operation(&mut open)?;
        let changed = open.changed;
        drop(open);
        if changed {
            transaction.commit().map_err(Error::storage)?;
        }
        Ok(changed)
    }
}

struct Open<'a> {
    table: Table<'a, &'static str, &'static [u8]>,
    now: Millis,
    changed: bool,
}

impl Records for Open<'_> {
    fn now(&self) -> Millis {
        self.now
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        Ok(self.table.get(key).map_err(Error::storage)?.map(|value| value.value().to_vec()))
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<(), Error> {
        let old = self.table.insert(key, value).map_err(Error::storage)?;
        self.changed |= old.is_none_or(|old| old.value() != value);
        Ok(())
    }

    fn delete(&mut self, key: &str) -> Result<(), Error> {
        self.changed |= self.table.remove(key).map_err(Error::storage)?.is_some();
        Ok(())
    }

    fn keys(&self, prefix: &str, limit: usize) -> Result<Vec<String>, Error> {
        let end = format!("{prefix}{}", char::MAX);
        let entries = self.table.range(prefix..end.as_str()).map_err(Error::storage)?.take(limit);
        entries.map(|entry| Ok(entry.map_err(Error::storage)?.0.value().to_owned())).collect()
    }
}
