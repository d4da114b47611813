//! Keeps the compute threads awake during a pass through the model.
//!
//! A decode step is hundreds of short parallel kernels. Left alone, a thread falls asleep between
//! two of them, and waking it takes as long as the kernel does.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rayon::Yield;

/// A thread that finds no work for this long sleeps after all. It may have been waiting inside a
/// pass when it began to stand by, so it must never wait for the pass to end.
const PATIENCE: Duration = Duration::from_millis(1);

static PASSES: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// Whether this thread leads a pass or stands by already.
    static IS_ENGAGED: Cell<bool> = const { Cell::new(false) };
}

struct Pass {
    was_engaged: bool,
}

impl Pass {
    fn begin() -> Self {
        PASSES.fetch_add(1, Ordering::Relaxed);
        rayon::spawn_broadcast(|_| stand_by());
        Self { was_engaged: IS_ENGAGED.replace(true) }
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        IS_ENGAGED.set(self.was_engaged);
        PASSES.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Runs `work` on a compute thread, while the others look out for its kernels.
pub(super) fn enter<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    rayon::scope(|_| {
        let _pass = Pass::begin();
        work()
    })
}

fn stand_by() {
    if IS_ENGAGED.replace(true) {
        return;
    }
    let mut last_work = Instant::now();
    while PASSES.load(Ordering::Relaxed) > 0 && last_work.elapsed() < PATIENCE {
        match rayon::yield_now() {
            Some(Yield::Executed) => last_work = Instant::now(),
            // Another program may need the core.
            _ => std::thread::yield_now(),
        }
    }
    IS_ENGAGED.set(false);
}
