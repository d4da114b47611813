//! The copies of a reward program, which are started as they are needed and replaced when they fail.

use std::fmt::Display;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::future::join_all;
use rollcage_proto::thinking::after_thinking;
use serde_json::{Value, json};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use super::process::Process;
use crate::messages::{finish_reason, messages_json};
use crate::policy::Policy;
use crate::tasks::{Attempt, Grade, Reward};

const MORE_ROOM: &str = "raise the limit, as with `ulimit -n`, or lower `processes`";

pub(super) struct Pool {
    words: Vec<String>,
    timeout: Duration,
    turns: Semaphore,
    /// The number of turns, taken or not.
    size: AtomicUsize,
    has_warned: AtomicBool,
    /// A process comes back only after a proper answer, so none is ever out of step.
    idle: Mutex<Vec<Process>>,
}

/// How many pools this process has. They share its files equally.
static POOLS: AtomicUsize = AtomicUsize::new(0);

fn share_of_copies() -> usize {
    (most_copies() / POOLS.load(Ordering::Relaxed).max(1)).max(1)
}

/// Copies may take half of the files that this process can open. The run needs the rest.
#[cfg(unix)]
fn most_copies() -> usize {
    use rustix::process::{Resource, getrlimit};
    /// Three pipes, and a handle of the process.
    const FILES_OF_A_COPY: u64 = 4;
    let files = getrlimit(Resource::Nofile).current;
    files.map_or(usize::MAX, |files| (files / 2 / FILES_OF_A_COPY).max(1) as usize)
}

#[cfg(not(unix))]
fn most_copies() -> usize {
    usize::MAX
}

/// Whether the machine has no more files or processes to give.
fn is_shortage(error: &io::Error) -> bool {
    const ENFILE: i32 = 23;
    const EMFILE: i32 = 24;
    matches!(error.raw_os_error(), Some(ENFILE | EMFILE))
        || error.kind() == io::ErrorKind::WouldBlock
}

impl Drop for Pool {
    fn drop(&mut self) {
        POOLS.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Pool {
    pub(super) fn new(words: Vec<String>, processes: usize, timeout: Duration) -> Self {
        POOLS.fetch_add(1, Ordering::Relaxed);
        Self {
            words,
            timeout,
            turns: Semaphore::new(processes),
            size: processes.into(),
            has_warned: false.into(),
            idle: Mutex::default(),
        }
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Process>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes one turn off the count, unless it is the last.
    fn shrink(&self, cause: &dyn Display) -> bool {
        let one_less = |size| (size > 1).then(|| size - 1);
        let has_shrunk =
            self.size.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_less).is_ok();
        if has_shrunk && !self.has_warned.swap(true, Ordering::Relaxed) {
            tracing::warn!(
                "fewer reward programs will score than `processes` says ({cause}); {MORE_ROOM}"
            );
        }
        has_shrunk
    }

    /// If there is no room for another copy, the reply waits for one of those that run.
    async fn take(&self) -> Result<(SemaphorePermit<'_>, Process), String> {
        loop {
            let turn = self.turns.acquire().await.expect("it is never closed");
            let waiting = self.idle().pop();
            let is_over_share = self.size.load(Ordering::Relaxed) > share_of_copies();
            if is_over_share && self.shrink(&"the limit on open files leaves no room for more") {
                turn.forget();
                continue;
            }
            match waiting.map_or_else(|| Process::start(&self.words), Ok) {
                Ok(process) => return Ok((turn, process)),
                Err(error) if is_shortage(&error) && self.shrink(&error) => turn.forget(),
                Err(error) => return Err(format!("cannot start: {error}")),
            }
        }
    }

    async fn ask(
        &self,
        mut process: Process,
        fields: &str,
    ) -> Result<Result<Grade, String>, String> {
        let answer = timeout(self.timeout, process.ask(fields)).await.map_err(|_| {
            format!(
                "gave no answer in {:?}, or did not read on after it; flush its output after each line, or raise timeout_seconds",
                self.timeout
            )
        })??;
        if process.is_running() {
            self.idle().push(process);
        }
        Ok(answer)
    }

    /// After a fault, a new process is asked once more.
    async fn score(
        &self,
        fields: impl FnOnce() -> String,
        policy: Option<&Policy>,
    ) -> Result<Grade, String> {
        let (_turn, process) = self.take().await?;
        // Each request holds the whole group, so those that wait are not written out yet.
        let fields = &fields();
        let answer = match self.ask(process, fields).await {
            Ok(answer) => answer,
            Err(fault) => {
                let complaint = format!("`{}` {fault}", self.words.join(" "));
                policy.iter().for_each(|policy| policy.complain(&complaint));
                tracing::warn!("{complaint}; a new copy is asked");
                let fresh = Process::start(&self.words).map_err(|_| &fault)?;
                self.ask(fresh, fields).await?
            }
        };
        answer.map_err(|why| format!("gave no reward: {why}"))
    }

    /// `group` has all the attempts' replies, as JSON.
    async fn grade_member(
        &self,
        attempt: &Attempt<'_>,
        index: usize,
        group: &str,
    ) -> Result<Grade, String> {
        let fields = || {
            format!(
                r#""item":{},"completion":{},"answer":{},"messages":{},"completion_ids":{},"finish_reason":{},"group":{group},"index":{index}"#,
                attempt.row.item_json(),
                json!(attempt.reply),
                json!(after_thinking(attempt.reply)),
                messages_json(attempt.messages),
                json!(attempt.ids()),
                json!(
                    attempt
                        .sampled
                        .as_ref()
                        .map_or("stop", |sampled| finish_reason(sampled.trajectory))
                ),
            )
        };
        let grade = self.score(fields, attempt.policy.as_ref()).await;
        grade.map_err(|problem| format!("`{}` {problem}", self.words.join(" ")))
    }
}

#[tonic::async_trait]
impl Reward for Pool {
    async fn grade(&self, attempt: &Attempt<'_>) -> Result<Grade, String> {
        self.grade_member(attempt, 0, &json!([attempt.reply]).to_string()).await
    }

    async fn grade_group(&self, attempts: &[Attempt<'_>]) -> Vec<Result<Grade, String>> {
        let group = Value::from_iter(attempts.iter().map(|attempt| attempt.reply)).to_string();
        let members = attempts.iter().enumerate();
        join_all(members.map(|(index, attempt)| self.grade_member(attempt, index, &group))).await
    }
}
