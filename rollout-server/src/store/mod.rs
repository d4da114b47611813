//! What the ledger needs from storage: ordered records, and transactions over them.

mod embedded;

pub(crate) use embedded::EmbeddedStore;

use crate::Error;

/// Milliseconds on the store's clock.
pub(crate) type Millis = u64;

/// The records as one transaction sees them.
pub(crate) trait Records {
    fn now(&self) -> Millis;
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Error>;
    fn put(&mut self, key: &str, value: &[u8]) -> Result<(), Error>;
    fn delete(&mut self, key: &str) -> Result<(), Error>;
    /// The first `limit` keys that start with `prefix`, in order.
    fn keys(&self, prefix: &str, limit: usize) -> Result<Vec<String>, Error>;
}

pub(crate) type Operation<'a> = dyn FnMut(&mut dyn Records) -> Result<(), Error> + 'a;

pub(crate) trait Store: Send + Sync {
    /// Applies all of `operation`'s writes durably, or none if it fails, and says whether there
    /// were any. A store that detects conflicts may run the operation more than once.
    fn transact(&self, operation: &mut Operation) -> Result<bool, Error>;
}
