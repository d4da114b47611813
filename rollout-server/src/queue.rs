//! The ledger for async callers: one transaction at a time, and a signal when the store changes.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, timeout_at};

use crate::ledger::{self, Bulletin, Ledger};
use crate::store::Store;
use crate::{Error, QueueSettings};

/// How long a call waits for something to happen before it answers anyway.
const LONG_POLL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(crate) struct Queue {
    store: Arc<dyn Store>,
    settings: QueueSettings,
    /// Callers wait here, in order and with no thread, and one that goes away costs nothing.
    turn: Arc<Mutex<()>>,
    changes: watch::Sender<u64>,
    heads: watch::Sender<u64>,
    work: watch::Sender<u64>,
}

/// What a call waits for. There may be a thousand idle workers and hosts, so they are not woken by
/// every change.
#[derive(Clone, Copy)]
pub(crate) enum Cue {
    AnyChange,
    NewHead,
    /// Tickets are open, or a registration has changed.
    Work,
}

fn raise(signal: &watch::Sender<u64>) {
    signal.send_modify(|count| *count += 1);
}

impl Queue {
    pub(crate) fn new(store: Arc<dyn Store>, settings: QueueSettings) -> Self {
        let (turn, changes, heads, work) = Default::default();
        Self { store, settings, turn, changes, heads, work }
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.store.is_shared()
    }

    /// Rises whenever this server learns that the store has changed.
    pub(crate) fn changes(&self) -> u64 {
        *self.changes.borrow()
    }

    pub(crate) fn apply_blocking<T>(
        &self,
        operation: impl Fn(&mut Ledger) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let outcome = ledger::apply(&*self.store, self.settings, operation);
        if matches!(outcome, Err(Error::StoreFull)) {
            ledger::apply(&*self.store, self.settings, |ledger| ledger.note_full())?;
        }
        // A transaction that failed may still have learned of another server's changes.
        if !matches!(outcome, Ok((_, false)) | Err(Error::Storage(_))) {
            raise(&self.changes);
        }
        outcome.map(|(answer, _)| answer)
    }

    pub(crate) async fn apply<T: Send + 'static>(
        &self,
        operation: impl Fn(&mut Ledger) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (queue, turn) = (self.clone(), self.turn.clone().lock_owned().await);
        let transaction = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            queue.apply_blocking(operation)
        });
        transaction.await.map_err(Error::storage)?
    }

    /// Turns changes into the rarer cues, with one transaction for all who wait.
    pub(crate) async fn give_cues(&self) -> ! {
        let (mut changes, mut last) = (self.changes.subscribe(), Bulletin::default());
        loop {
            changes.changed().await.expect("the queue holds the sender");
            if self.heads.is_closed() && self.work.is_closed() {
                continue;
            }
            // Those who wait learn of a failure when their polls end.
            let Ok(now) = self.apply(|ledger| ledger.bulletin()).await else { continue };
            if now.head != last.head {
                raise(&self.heads);
            }
            if now.has_open_tickets || now.revision != last.revision {
                raise(&self.work);
            }
            last = now;
        }
    }

    /// Repeats `operation` after each `cue`, until its answer is `wanted` or the poll ends.
    pub(crate) async fn poll<T: Send + 'static>(
        &self,
        cue: Cue,
        operation: impl Fn(&mut Ledger) -> Result<T, Error> + Send + Sync + 'static,
        wanted: impl Fn(&T) -> bool,
    ) -> Result<T, Error> {
        let signal = match cue {
            Cue::AnyChange => &self.changes,
            Cue::NewHead => &self.heads,
            Cue::Work => &self.work,
        };
        let (deadline, mut changes) = (Instant::now() + LONG_POLL, signal.subscribe());
        let operation = Arc::new(operation);
        loop {
            let operation = operation.clone();
            let answer = self.apply(move |ledger| operation(ledger)).await?;
            if wanted(&answer)
                || Instant::now() >= deadline
                || timeout_at(deadline, changes.changed()).await.is_err()
            {
                return Ok(answer);
            }
        }
    }
}
