//! A run's time: what it spends running or asleep. Waiting for a core or a disk costs it nothing, and
//! neither does a pause of the whole job, so the load on the machine does not decide a reward.

use std::io;
use std::time::{Duration, Instant};

use procfs_core::FromRead;
use procfs_core::process::Stat;

use super::Job;

/// How often a run is looked at.
pub(super) const TICK: Duration = Duration::from_millis(25);
/// The unit of CPU time in /proc.
const JIFFY: Duration = Duration::from_millis(10);
/// What each dot from a supervisor adds to the limit.
const SECONDS_A_DOT: f64 = 0.1;
/// A run is given up when it has lasted this many times its limit, and at least ten minutes.
const PATIENCE: f64 = 100.0;
const LEAST_PATIENCE_SECONDS: f64 = 600.0;

pub(super) struct Clock {
    limit_seconds: f64,
    is_supervised: bool,
    last_look: Instant,
    cpu: Duration,
    /// All that follows counts from the start, or from when a supervisor last asked for a new start.
    start: Instant,
    cpu_at_start: Duration,
    asleep: Duration,
    /// Without pauses.
    watched: Duration,
    extra_seconds: f64,
}

impl Clock {
    pub(super) fn start(job: &Job) -> Self {
        Self {
            limit_seconds: job.limits.timeout_seconds,
            is_supervised: job.is_supervised,
            last_look: Instant::now(),
            cpu: Duration::ZERO,
            start: Instant::now(),
            cpu_at_start: Duration::ZERO,
            asleep: Duration::ZERO,
            watched: Duration::ZERO,
            extra_seconds: 0.0,
        }
    }

    /// Called every tick, with the run's processes and threads and what it has printed since the last.
    pub(super) fn has_run_out(
        &mut self,
        tasks: impl Iterator<Item = i32>,
        printed: &[u8],
    ) -> io::Result<bool> {
        // After a longer gap, we were paused or starved ourselves.
        let passed = self.last_look.elapsed().min(2 * TICK);
        self.last_look = Instant::now();
        self.watched += passed;
        let tasks = Vec::from_iter(tasks.filter_map(Task::read));
        self.cpu = self.cpu.max(tasks.iter().map(|task| task.cpu).sum());
        if !tasks.iter().any(|task| task.wants_to_run) {
            self.asleep += passed;
        }
        if self.is_supervised {
            self.obey(printed);
        }

        let limit = self.limit_seconds + self.extra_seconds;
        // Work on several cores at once counts once.
        let spent = (self.cpu - self.cpu_at_start + self.asleep).min(self.start.elapsed());
        if self.watched.as_secs_f64() > (PATIENCE * limit).max(LEAST_PATIENCE_SECONDS) {
            return Err(io::Error::other("the machine is too busy to give the program any time"));
        }
        Ok(spent.as_secs_f64() > limit)
    }

    fn obey(&mut self, printed: &[u8]) {
        for byte in printed {
            match byte {
                b'.' => self.extra_seconds += SECONDS_A_DOT,
                b'+' => {
                    self.start = Instant::now();
                    self.cpu_at_start = self.cpu;
                    self.asleep = Duration::ZERO;
                    self.watched = Duration::ZERO;
                    self.extra_seconds = 0.0;
                }
                _ => {}
            }
        }
    }
}

struct Task {
    wants_to_run: bool,
    /// Of its whole process, with the children that it has waited for. Zero for all threads but the first.
    cpu: Duration,
}

impl Task {
    /// `None` once it has gone, and where there is no /proc, which leaves the run asleep throughout.
    fn read(id: i32) -> Option<Self> {
        let stat = Stat::from_file(format!("/proc/{id}/stat")).ok()?;
        let is_first_thread = stat.exit_signal? != -1;
        let jiffies = (stat.utime + stat.stime).saturating_add_signed(stat.cutime + stat.cstime);
        Some(Self {
            // Running or ready to, waiting for a disk, or waiting for the keeper.
            wants_to_run: matches!(stat.state, 'R' | 'D' | 't'),
            cpu: if is_first_thread { JIFFY * jiffies as u32 } else { Duration::ZERO },
        })
    }
}
