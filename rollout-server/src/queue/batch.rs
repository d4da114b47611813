//! Calls that wait together share one transaction, and so one trip to Redis and one write to the disk.
//! Each is still atomic: one that fails leaves nothing, and does not harm the others.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::ledger::Ledger;
use crate::store::{Savepoint, Store};
use crate::{Error, QueueSettings};

const MAX_CALLS: usize = 256;
/// A batch ends with the call that takes its bodies past this.
pub(super) const MAX_BODY_BYTES: usize = 4 << 20;

pub(crate) fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An operation on the ledger, and what came of it.
pub(super) struct Call<F, T> {
    operation: F,
    /// Of its latest run. It counts only once the transaction has ended.
    outcome: Option<Result<T, Error>>,
    is_settled: bool,
}

impl<F, T> Call<F, T> {
    pub(super) fn take_answer(&mut self) -> Option<Result<T, Error>> {
        if self.is_settled { self.outcome.take() } else { None }
    }
}

/// A [`Call`] of any type.
trait Pending: Send {
    /// Says whether the operation succeeded.
    fn run(&mut self, ledger: &mut Ledger) -> bool;
    /// With the transaction's failure, if it had one.
    fn settle(&mut self, failure: Option<Error>);
    fn is_settled(&self) -> bool;
}

impl<F, T> Pending for Call<F, T>
where
    F: Fn(&mut Ledger) -> Result<T, Error> + Send,
    T: Send,
{
    fn run(&mut self, ledger: &mut Ledger) -> bool {
        self.outcome.insert((self.operation)(ledger)).is_ok()
    }

    fn settle(&mut self, failure: Option<Error>) {
        if let Some(error) = failure {
            self.outcome = Some(Err(error));
        }
        self.is_settled = true;
    }

    fn is_settled(&self) -> bool {
        self.is_settled
    }
}

type Shared = Arc<Mutex<dyn Pending>>;

/// Calls in order of arrival. Their callers own them, so one that is given up is dropped.
#[derive(Default)]
pub(super) struct Line(Mutex<VecDeque<Weak<Mutex<dyn Pending>>>>);

impl Line {
    pub(super) fn join<F, T>(&self, operation: F) -> Arc<Mutex<Call<F, T>>>
    where
        F: Fn(&mut Ledger) -> Result<T, Error> + Send + 'static,
        T: Send + 'static,
    {
        let call = Arc::new(Mutex::new(Call { operation, outcome: None, is_settled: false }));
        let shared: Shared = call.clone();
        lock(&self.0).push_back(Arc::downgrade(&shared));
        call
    }

    /// The first calls that still want an answer.
    fn front(&self) -> Vec<Shared> {
        let mut line = lock(&self.0);
        line.retain(|call| call.upgrade().is_some_and(|call| !lock(&call).is_settled()));
        line.iter().filter_map(Weak::upgrade).take(MAX_CALLS).collect()
    }

    /// Settles some of the first calls, and says whether the store may have changed. Only one
    /// thread at a time may do this.
    pub(super) fn serve(&self, store: &dyn Store, settings: QueueSettings) -> bool {
        serve(&self.front(), store, settings)
    }
}

fn serve(calls: &[Shared], store: &dyn Store, settings: QueueSettings) -> bool {
    // A store that is away fails them all without running any.
    let mut served = calls.len();
    let outcome = store.transact(&mut |records| {
        let mut body_bytes = 0;
        for (index, call) in calls.iter().enumerate() {
            served = index + 1;
            let mut savepoint = Savepoint::new(records);
            let has_succeeded = lock(call).run(&mut Ledger::new(&mut savepoint, settings));
            body_bytes += savepoint.body_bytes();
            if has_succeeded { savepoint.keep() } else { savepoint.undo() }?;
            if body_bytes > MAX_BODY_BYTES {
                break;
            }
        }
        Ok(())
    });
    let calls = &calls[..served];
    match outcome {
        Ok(has_changed) => {
            calls.iter().for_each(|call| lock(call).settle(None));
            has_changed
        }
        // Only bodies are refused. The other calls have to go on, since a commit frees memory.
        Err(Error::StoreFull) if calls.len() > 1 => {
            for call in calls {
                serve(std::slice::from_ref(call), store, settings);
            }
            true
        }
        Err(Error::StoreFull) => {
            let noted = store.transact(&mut |records| Ledger::new(records, settings).note_full());
            lock(&calls[0]).settle(Some(noted.err().unwrap_or(Error::StoreFull)));
            true
        }
        Err(error) => {
            let cause = match error {
                Error::Storage(cause) => cause,
                other => other.to_string(),
            };
            calls.iter().for_each(|call| lock(call).settle(Some(Error::storage(&cause))));
            false
        }
    }
}
