//! The ledger for async callers: one transaction at a time, and a signal when the store changes.

mod batch;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, timeout_at};

use self::batch::Line;
pub(crate) use self::batch::lock;
use crate::ledger::{self, Bulletin, Ledger};
use crate::store::Store;
use crate::{Error, QueueSettings};

/// How long a call waits for something to happen before it answers anyway.
const LONG_POLL: Duration = Duration::from_secs(2);
/// A stream of heads has no answer to give, and looks again only in case it has missed a cue.
const HEAD_POLL: Duration = Duration::from_secs(20);
/// How long a call that is in no hurry waits for others to share its transaction.
const LINGER: Duration = Duration::from_millis(10);
/// A cue for work has every idle host look for tickets, so the more there are, the rarer it is.
const REST_FOR_EACH_WOKEN: Duration = Duration::from_micros(250);

#[derive(Clone)]
pub(crate) struct Queue {
    store: Arc<dyn Store>,
    settings: QueueSettings,
    line: Arc<Line>,
    /// Whoever holds this serves the line. The others wait for it, in order and with no thread.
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
        let (line, turn, changes, heads, work) = Default::default();
        Self { store, settings, line, turn, changes, heads, work }
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.store.is_shared()
    }

    /// Rises whenever this server learns that the store has changed.
    pub(crate) fn changes(&self) -> u64 {
        *self.changes.borrow()
    }

    /// For a server that does not serve yet.
    pub(crate) fn apply_blocking<T>(
        &self,
        operation: impl Fn(&mut Ledger) -> Result<T, Error>,
    ) -> Result<T, Error> {
        ledger::apply(&*self.store, self.settings, operation)
    }

    pub(crate) async fn apply<T: Send + 'static>(
        &self,
        operation: impl Fn(&mut Ledger) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.apply_after(async {}, operation).await
    }

    /// For a caller that may stop polling, as a stream does whose reader is slow. Under
    /// [`Self::apply`] it could hold the turn meanwhile, and so stop every other call.
    pub(crate) fn apply_apart<F, T>(&self, operation: F) -> BoxFuture<'static, Result<T, Error>>
    where
        F: Fn(&mut Ledger) -> Result<T, Error> + Send + 'static,
        T: Send + 'static,
    {
        let queue = self.clone();
        let task = tokio::spawn(async move { queue.apply(operation).await });
        Box::pin(async { task.await.map_err(Error::storage)? })
    }

    /// For what a thousand roles say every second. They share a few transactions.
    pub(crate) async fn apply_unhurried<T: Send + 'static>(
        &self,
        operation: impl Fn(&mut Ledger) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.apply_after(sleep(LINGER), operation).await
    }

    /// Joins the line, and after `pause` serves it, unless another caller has served this call.
    async fn apply_after<T: Send + 'static>(
        &self,
        pause: impl Future<Output = ()>,
        operation: impl Fn(&mut Ledger) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let call = self.line.join(operation);
        pause.await;
        let mut turn = self.turn.clone().lock_owned().await;
        loop {
            if let Some(answer) = lock(&call).take_answer() {
                return answer;
            }
            let queue = self.clone();
            let serving = tokio::task::spawn_blocking(move || {
                if queue.line.serve(&*queue.store, queue.settings) {
                    raise(&queue.changes);
                }
                turn
            });
            turn = serving.await.map_err(Error::storage)?;
        }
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
                sleep(REST_FOR_EACH_WOKEN * self.work.receiver_count() as u32).await;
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
        let (signal, patience) = match cue {
            Cue::AnyChange => (&self.changes, LONG_POLL),
            Cue::NewHead => (&self.heads, HEAD_POLL),
            Cue::Work => (&self.work, LONG_POLL),
        };
        let deadline = Instant::now() + patience;
        let mut changes = signal.subscribe();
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
