//! What the ledger needs from storage: small ordered records, large bodies, and transactions.

#[cfg(test)]
pub(crate) mod contract;
mod embedded;
mod redis;
mod savepoint;

use std::ops::Range;

pub(crate) use self::embedded::EmbeddedStore;
pub(crate) use self::redis::RedisStore;
pub(crate) use self::savepoint::Savepoint;
use crate::Error;

/// Milliseconds on the store's clock.
pub(crate) type Millis = u64;

/// The store as one transaction sees it.
pub(crate) trait Records {
    fn now(&self) -> Millis;
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Error>;
    fn put(&mut self, key: &str, value: &[u8]) -> Result<(), Error>;
    fn delete(&mut self, key: &str) -> Result<(), Error>;
    /// The first `limit` records' keys in `range`, in order.
    fn keys_in(&self, range: Range<&str>, limit: usize) -> Result<Vec<String>, Error>;

    /// The same for those that start with `prefix`.
    fn keys(&self, prefix: &str, limit: usize) -> Result<Vec<String>, Error> {
        self.keys_in(prefix..&prefix_end(prefix), limit)
    }

    /// Bodies are written once, never changed, and found only through records.
    fn body(&mut self, key: &str) -> Result<Option<Vec<u8>>, Error>;
    fn put_body(&mut self, key: &str, body: &[u8]) -> Result<(), Error>;
    fn delete_body(&mut self, key: &str) -> Result<(), Error>;
}

pub(crate) type Operation<'a> = dyn FnMut(&mut dyn Records) -> Result<(), Error> + 'a;

pub(crate) trait Store: Send + Sync {
    /// Applies all of `operation`'s writes durably, or none if it fails, and says whether the store
    /// has changed. A store that detects conflicts may run the operation more than once.
    fn transact(&self, operation: &mut Operation) -> Result<bool, Error>;

    /// Whether other processes can change it.
    fn is_shared(&self) -> bool;
}

/// The end of the range of keys that start with `prefix`.
pub(crate) fn prefix_end(prefix: &str) -> String {
    format!("{prefix}{}", char::MAX)
}
