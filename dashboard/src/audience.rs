//! Whether a page is open, so that a process that is about to end can show it the end.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

/// A page asks more often than this while a run is going, and less often once it has seen the end.
const QUIET: Duration = Duration::from_millis(2500);
const LONGEST_WAIT: Duration = Duration::from_secs(10);

static LAST_REQUEST: Mutex<Option<Instant>> = Mutex::new(None);

pub(crate) fn note_request() {
    *LAST_REQUEST.lock().unwrap_or_else(PoisonError::into_inner) = Some(Instant::now());
}

fn time_until_quiet() -> Option<Duration> {
    let last = *LAST_REQUEST.lock().unwrap_or_else(PoisonError::into_inner);
    QUIET.checked_sub(last?.elapsed())
}

/// Returns once the open pages have drawn a run's end, and at once if there is none.
pub async fn let_pages_catch_up() {
    let waiting = async {
        while let Some(time) = time_until_quiet() {
            tokio::time::sleep(time).await;
        }
    };
    tokio::time::timeout(LONGEST_WAIT, waiting).await.ok();
}
