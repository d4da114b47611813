//! This server's part in telling a repeated push from an equal one; see the ledger's `unanswered`.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rollcage_transport::client::Backoff;
use tokio::sync::Notify;

use super::{Atropos, lock};
use crate::Error;
use crate::ledger::{Arrival, Push};

/// A server that is alive clears its notes well within this.
const GRACE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Notes {
    /// Those of pushes that are being served, or that are answered and not cleared yet.
    in_hand: Mutex<HashSet<String>>,
    answered: Mutex<Vec<String>>,
    news: Notify,
}

/// Lets go of a note if its push ends with no answer, as when the sender hangs up.
struct Hold<'a> {
    notes: &'a Notes,
    note: Option<String>,
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        if let Some(note) = &self.note {
            lock(&self.notes.in_hand).remove(note);
        }
    }
}

impl Atropos {
    /// The caller answers as soon as this returns. `digest` is of the push's body.
    pub(super) async fn store_unless_repeated(
        &self,
        digest: &str,
        arrivals: Vec<Arrival>,
    ) -> Result<(), Error> {
        let push = Push::new(digest, if self.queue.is_shared() { GRACE } else { Duration::ZERO });
        lock(&self.notes.in_hand).insert(push.note.clone());
        let mut hold = Hold { notes: &self.notes, note: Some(push.note.clone()) };
        let (given, mut backoff) =
            (Arc::new((push, arrivals, self.notes.clone())), Backoff::default());
        loop {
            let given = given.clone();
            let storing = self.patiently(move |ledger| {
                let (push, arrivals, notes) = &*given;
                ledger.accept_push(push, arrivals, |note| lock(&notes.in_hand).contains(note))
            });
            if storing.await? {
                break;
            }
            backoff.pause().await;
        }
        lock(&self.notes.answered).extend(hold.note.take());
        self.notes.news.notify_one();
        Ok(())
    }

    pub(crate) async fn clear_answered(&self) -> ! {
        loop {
            self.notes.news.notified().await;
            let answered = Arc::new(std::mem::take(&mut *lock(&self.notes.answered)));
            loop {
                let notes = answered.clone();
                if self.patiently(move |ledger| ledger.clear_notes(&notes)).await.is_ok() {
                    break;
                }
            }
            lock(&self.notes.in_hand).retain(|note| !answered.contains(note));
        }
    }
}
