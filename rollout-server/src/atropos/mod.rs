//! Atropos's trajectory API, over the same queue.
//!
//! Its environments exit after about a second of failed polls, and drop a group after three failed
//! pushes. So polls are answered from the last known state while the store is away, and pushes wait.

mod pushes;
mod repeats;
mod routes;
mod temperature;
mod tokenizer_check;
mod wire;

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rollcage_transport::client::Backoff;
use tokio::time::{Instant, timeout};

pub(crate) use self::routes::router;
use crate::Error;
use crate::ledger::{Ledger, Outlook};
use crate::queue::{Queue, lock};

/// How long a request may wait for the store to come back. The clients wait for five minutes.
const PATIENCE: Duration = Duration::from_secs(240);
const POLL_PATIENCE: Duration = Duration::from_millis(500);
const WARNING_INTERVAL: Duration = Duration::from_secs(30);

pub(crate) struct Atropos {
    queue: Queue,
    /// With the queue's count of changes when it was read, and the time.
    outlook: Mutex<(Arc<Outlook>, u64, Instant)>,
    refreshing: tokio::sync::Mutex<()>,
    /// Environments that have polled since this was last written to the store.
    polled: Mutex<BTreeSet<u64>>,
    /// Environments whose ids have been seen to spell their messages.
    verified: Mutex<BTreeSet<u64>>,
    warned: Mutex<HashMap<String, Instant>>,
    notes: Arc<repeats::Notes>,
    temperatures: temperature::Temperatures,
}

impl Atropos {
    pub(crate) fn new(queue: Queue, outlook: Outlook) -> Self {
        Self {
            outlook: Mutex::new((Arc::new(outlook), queue.changes(), Instant::now())),
            refreshing: Default::default(),
            polled: Default::default(),
            verified: Default::default(),
            warned: Default::default(),
            notes: Default::default(),
            temperatures: Default::default(),
            queue,
        }
    }

    pub(crate) fn take_polls(&self) -> Vec<u64> {
        std::mem::take(&mut *lock(&self.polled)).into_iter().collect()
    }

    /// The last outlook, if it is current or at most `lenience` old.
    fn recent_outlook(
        &self,
        lenience: impl Fn(&Outlook) -> Duration,
    ) -> Result<Arc<Outlook>, Arc<Outlook>> {
        let (outlook, changes, read) = lock(&self.outlook).clone();
        match changes == self.queue.changes() || read.elapsed() < lenience(&outlook) {
            true => Ok(outlook),
            false => Err(outlook),
        }
    }

    /// Reading it costs more with each environment, so with many it may be a millisecond old for
    /// each, unless it `lacks` something. The last one serves while the store is away.
    async fn outlook(&self, lacks: impl Fn(&Outlook) -> bool) -> Arc<Outlook> {
        let lenience = |outlook: &Outlook| match outlook.clients.len() {
            many @ 16.. if !lacks(outlook) => Duration::from_millis(many.min(1000) as u64),
            _ => Duration::ZERO,
        };
        let stale = match self.recent_outlook(lenience) {
            Ok(outlook) => return outlook,
            Err(stale) => stale,
        };
        let refresh = async {
            let _alone = self.refreshing.lock().await;
            if let Ok(outlook) = self.recent_outlook(lenience) {
                return Some(outlook);
            }
            let changes = self.queue.changes();
            let outlook = Arc::new(self.queue.apply(|ledger| ledger.outlook()).await.ok()?);
            *lock(&self.outlook) = (outlook.clone(), changes, Instant::now());
            Some(outlook)
        };
        timeout(POLL_PATIENCE, refresh).await.ok().flatten().unwrap_or(stale)
    }

    /// Repeats `operation`, which must be harmless to repeat, while the store is away or full.
    async fn patiently<T: Send + 'static>(
        &self,
        operation: impl Fn(&mut Ledger) -> Result<T, Error> + Send + Sync + 'static,
    ) -> Result<T, Error> {
        let (operation, start, mut backoff) =
            (Arc::new(operation), Instant::now(), Backoff::default());
        loop {
            let operation = operation.clone();
            match self.queue.apply(move |ledger| operation(ledger)).await {
                Err(Error::Storage(_) | Error::StoreFull) if start.elapsed() < PATIENCE => {
                    backoff.pause().await
                }
                outcome => return outcome,
            }
        }
    }

    /// The clients ignore what a reply says, so this log is where a person learns of a fault.
    fn warn(&self, subject: String, message: &str) {
        let mut warned = lock(&self.warned);
        warned.retain(|_, when| when.elapsed() < WARNING_INTERVAL);
        if warned.len() < 64 && !warned.contains_key(&subject) {
            tracing::warn!("{subject}: {message}");
            warned.insert(subject, Instant::now());
        }
    }
}
