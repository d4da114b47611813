//! A store in one local file. Each transaction is on disk before it is acknowledged.

use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use redb::{Database, DatabaseError, ReadableTable, StorageError, Table, TableDefinition};

use super::{Millis, Operation, Records, Store};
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
    let mut builder = Database::builder();
    // Without the check, redb panics on a damaged page of a file that was closed in good order.
    builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true);
    let shown = path.display();
    builder.create(path).map_err(|error| match error {
        DatabaseError::DatabaseAlreadyOpen => Error::Unworkable(format!(
            "{shown} is in use by another rollout server; stop that one, or choose another --data"
        )),
        DatabaseError::Storage(error) if is_damage(&error) => Error::Unworkable(format!(
            "{shown} is damaged ({error}); delete it and start again, with --restore on `rollcage run` \
             or `rollcage trainer`, to go on from the newest checkpoint"
        )),
        error => Error::Storage(format!("{shown}: {error}")),
    })
}

fn is_damage(error: &StorageError) -> bool {
    match error {
        StorageError::Io(error) => {
            matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof)
        }
        error => matches!(error, StorageError::Corrupted(_)),
    }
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

    fn keys_in(&self, range: Range<&str>, limit: usize) -> Result<Vec<String>, Error> {
        let entries = self.records.range(range).map_err(Error::storage)?.take(limit);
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

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const PAGE: usize = 4096;

    fn stored_body(path: &Path) -> Result<Option<Vec<u8>>, Error> {
        let mut body = None;
        EmbeddedStore::open(path)?.transact(&mut |records| {
            body = records.body("group")?;
            Ok(())
        })?;
        Ok(body)
    }

    #[test]
    fn a_file_that_is_cut_or_overwritten_is_whole_or_is_called_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("queue.redb");
        let body = vec![7; 3 * PAGE];
        let store = EmbeddedStore::open(&path).unwrap();
        store.transact(&mut |records| records.put_body("group", &body)).unwrap();
        store.transact(&mut |records| records.put("later", b"1")).unwrap();
        let killed = fs::read(&path).unwrap();
        drop(store);
        let closed = fs::read(&path).unwrap();

        let mut refusals = 0;
        for whole in [killed, closed] {
            let pages = (0..whole.len()).step_by(PAGE);
            let used = pages.filter(|&start| whole[start..start + PAGE] != [0; PAGE]);
            let mut damaged = vec![whole[..5].to_vec(), whole[..100].to_vec()];
            for start in used {
                damaged.push(whole[..start + PAGE].to_vec());
                for filler in [0, 0xff] {
                    let mut overwritten = whole.clone();
                    overwritten[start + 2..start + PAGE].fill(filler);
                    damaged.push(overwritten);
                }
            }
            for bytes in damaged {
                fs::write(&path, bytes).unwrap();
                match stored_body(&path) {
                    Ok(found) => assert!(found.as_ref() == Some(&body)),
                    Err(error) => {
                        assert!(error.to_string().contains("queue.redb is damaged"), "{error}");
                        refusals += 1;
                    }
                }
            }
        }
        assert!(refusals > 10);
    }
}
