//! Where an environment's time goes on this host, and what has lately gone wrong, for `rollcage status`.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rollcage_proto::v1::Activity;

/// The figures cover this long, or else the last [`FEWEST_KEPT`] rollouts.
const WINDOW: Duration = Duration::from_secs(60);
const FEWEST_KEPT: usize = 16;

/// No holder of these locks leaves its value half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Hands {
    open: usize,
    /// When the first [`Running`] began, or the last one ended.
    changed: Instant,
    earlier: Duration,
}

/// Counts the time in which at least one thing of a kind is going on.
#[derive(Clone)]
pub(crate) struct Dial(Arc<Mutex<Hands>>);

/// Its dial runs until it is dropped.
pub(crate) struct Running(Dial);

impl Default for Dial {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Hands {
            open: 0,
            changed: Instant::now(),
            earlier: Duration::ZERO,
        })))
    }
}

impl Dial {
    pub(crate) fn run(&self) -> Running {
        let mut hands = lock(&self.0);
        if hands.open == 0 {
            hands.changed = Instant::now();
        }
        hands.open += 1;
        Running(self.clone())
    }

    pub(crate) fn total(&self) -> Duration {
        let hands = lock(&self.0);
        hands.earlier + if hands.open > 0 { hands.changed.elapsed() } else { Duration::ZERO }
    }

    fn idle_for(&self) -> Duration {
        let hands = lock(&self.0);
        if hands.open == 0 { hands.changed.elapsed() } else { Duration::ZERO }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let mut hands = lock(&self.0.0);
        hands.open -= 1;
        if hands.open == 0 {
            let ran = hands.changed.elapsed();
            hands.earlier += ran;
            hands.changed = Instant::now();
        }
    }
}

/// One rollout's.
pub(crate) struct Stopwatch {
    start: Instant,
    pub(crate) sampling: Dial,
    /// Runs while it waits for another model than the policy.
    pub(crate) judging: Dial,
    trouble: Arc<Mutex<Trouble>>,
}

#[derive(Default)]
struct Trouble {
    last_error: String,
    is_current: bool,
}

#[derive(Clone, Copy)]
struct Times {
    whole: Duration,
    sampling: Duration,
    judging: Duration,
}

impl Stopwatch {
    /// Tells the operator now of a fault that the rollout may yet get over.
    pub(crate) fn complain(&self, why: &str) {
        *lock(&self.trouble) = Trouble { last_error: format!("{why:.500}"), is_current: true };
    }

    fn times(&self) -> Times {
        Times {
            sampling: self.sampling.total(),
            judging: self.judging.total(),
            whole: self.start.elapsed(),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    Scored,
    Flat,
    Skipped,
    Failed,
}

/// A time, with how long the environment had been busy by then.
#[derive(Clone, Copy)]
struct Moment {
    at: Instant,
    busy: Duration,
}

struct Ended {
    moment: Moment,
    ending: Ending,
    times: Times,
}

#[derive(Default)]
struct Log {
    /// `None` before the first rollout.
    window_start: Option<Moment>,
    ended: VecDeque<Ended>,
    in_flight: Vec<Arc<Stopwatch>>,
    pools: Vec<String>,
}

/// One environment's.
#[derive(Default)]
pub(crate) struct Tracker {
    log: Mutex<Log>,
    busy: Dial,
    trouble: Arc<Mutex<Trouble>>,
}

/// A rollout in flight. One that is dropped before its end is forgotten.
pub(crate) struct Tracked {
    tracker: Arc<Tracker>,
    pub(crate) stopwatch: Arc<Stopwatch>,
    _busy: Running,
}

impl Drop for Tracked {
    fn drop(&mut self) {
        lock(&self.tracker.log).in_flight.retain(|other| !Arc::ptr_eq(other, &self.stopwatch));
    }
}

impl Tracked {
    /// `fault` is why it failed, or why some of its replies have no score.
    pub(crate) fn end(self, ending: Ending, fault: &str) {
        if !fault.is_empty() {
            self.stopwatch.complain(fault);
        }
        if matches!(ending, Ending::Scored | Ending::Flat) {
            lock(&self.tracker.trouble).is_current = false;
        }
        let ended = Ended { moment: self.tracker.now(), ending, times: self.stopwatch.times() };
        lock(&self.tracker.log).ended.push_back(ended);
    }
}

impl Tracker {
    fn now(&self) -> Moment {
        Moment { at: Instant::now(), busy: self.busy.total() }
    }

    /// Notes the frozen models that the environment needs.
    pub(crate) fn need(&self, pools: Vec<String>) {
        lock(&self.log).pools = pools;
    }

    pub(crate) fn start(self: &Arc<Self>) -> Tracked {
        let stopwatch = Arc::new(Stopwatch {
            start: Instant::now(),
            sampling: Dial::default(),
            judging: Dial::default(),
            trouble: self.trouble.clone(),
        });
        let mut log = lock(&self.log);
        log.window_start.get_or_insert(self.now());
        log.in_flight.push(stopwatch.clone());
        Tracked { tracker: self.clone(), stopwatch, _busy: self.busy.run() }
    }

    pub(crate) fn report(&self, environment: &str) -> Activity {
        let mut log = lock(&self.log);
        while log.ended.len() > FEWEST_KEPT && log.ended[0].moment.at.elapsed() > WINDOW {
            log.window_start = log.ended.pop_front().map(|oldest| oldest.moment);
        }
        let now = self.now();
        let start = log.window_start.unwrap_or(now);
        let count = |ending| log.ended.iter().filter(|ended| ended.ending == ending).count() as u32;
        let ended_times = log.ended.iter().map(|ended| ended.times);
        let times =
            Vec::from_iter(ended_times.chain(log.in_flight.iter().map(|watch| watch.times())));
        let seconds =
            |part: fn(&Times) -> Duration| times.iter().map(part).sum::<Duration>().as_secs_f64();
        let since_last_end =
            log.ended.back().map_or(Duration::MAX, |last| last.moment.at.elapsed());
        let stalled =
            log.in_flight.iter().map(|watch| watch.sampling.idle_for().min(since_last_end));
        let trouble = lock(&self.trouble);
        Activity {
            environment: environment.into(),
            window_seconds: (now.at - start.at).as_secs_f64(),
            busy_seconds: now.busy.saturating_sub(start.busy).as_secs_f64(),
            ended: log.ended.len() as u32,
            flat: count(Ending::Flat),
            failed: count(Ending::Failed),
            in_flight: log.in_flight.len() as u32,
            sampling_seconds: seconds(|times| times.sampling),
            scoring_seconds: seconds(|times| times.whole.saturating_sub(times.sampling)),
            judging_seconds: seconds(|times| times.judging),
            stalled_seconds: stalled.min().unwrap_or_default().as_secs_f64(),
            last_error: trouble.last_error.clone(),
            is_error_current: trouble.is_current,
            pools: log.pools.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_is_current_until_a_rollout_is_scored() {
        let tracker = Arc::<Tracker>::default();
        let [first, second, dropped] = [(); 3].map(|()| tracker.start());
        drop(dropped);
        first.stopwatch.complain("no answer");
        let sampling = second.stopwatch.sampling.run();
        let during = tracker.report("e");
        assert_eq!(
            (during.in_flight, during.is_error_current, during.stalled_seconds),
            (2, true, 0.0)
        );

        drop(sampling);
        first.end(Ending::Failed, "gave up");
        assert!(tracker.report("e").is_error_current);
        second.end(Ending::Flat, "");
        let after = tracker.report("e");
        assert_eq!((after.ended, after.flat, after.failed, after.in_flight), (2, 1, 1, 0));
        assert_eq!((&after.last_error[..], after.is_error_current), ("gave up", false));
    }
}
