//! A long-lived Python process with any number of calls in flight. It is started when it is needed,
//! and again after it has ended.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use rollcage_text::printable;
use serde::Deserialize;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, Command};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::Launch;
use crate::activity::lock;
use crate::{LoadError, program};

/// Imports can be slow, and one may download a model.
const START_TIMEOUT: Duration = Duration::from_secs(900);

#[derive(Clone)]
pub(crate) enum Fault {
    /// The user's code failed, in these words.
    Raised(String),
    /// The process ended in this way while the call ran, perhaps over another call.
    Ended(String),
    /// The process ended before the call's turn.
    Unstarted,
}

impl Fault {
    pub(crate) fn into_message(self) -> String {
        match self {
            Self::Raised(why) => why,
            Self::Ended(how) => format!("Python {how}"),
            Self::Unstarted => "Python ended before it had begun".into(),
        }
    }
}

#[derive(Clone)]
enum Progress {
    Queued,
    Started,
    Over(Result<Value, Fault>),
}

/// A line from the process. With neither a result nor an error, it says that the call has started.
#[derive(Deserialize)]
pub(super) struct News {
    id: u64,
    pub(super) result: Option<Value>,
    pub(super) error: Option<String>,
}

#[derive(Default)]
struct Calls {
    open: HashMap<u64, watch::Sender<Progress>>,
    next_id: u64,
    has_ended: bool,
}

#[derive(Clone)]
struct Process {
    calls: Arc<Mutex<Calls>>,
    /// It holds at most two lines for each open call.
    lines: mpsc::UnboundedSender<String>,
    stop: CancellationToken,
}

/// Asks the process and all in its group to end when it is dropped. One that runs agents ends them first.
struct Terminator(Child);

impl Drop for Terminator {
    fn drop(&mut self) {
        #[cfg(unix)]
        if let Some(group) = self.0.id().and_then(|id| rustix::process::Pid::from_raw(id as i32)) {
            rustix::process::kill_process_group(group, rustix::process::Signal::TERM).ok();
        }
        #[cfg(not(unix))]
        self.0.start_kill().ok();
    }
}

async fn feed(mut input: ChildStdin, mut lines: mpsc::UnboundedReceiver<String>) {
    while let Some(line) = lines.recv().await {
        // A process that has ended is told by its output.
        input.write_all(line.as_bytes()).await.ok();
    }
}

/// Passes the process's news to the calls, and gives how it ended.
async fn listen(mut child: Terminator, calls: &Mutex<Calls>) -> String {
    let mut last_words = tokio::spawn(program::relay(child.0.stderr.take().expect("it is piped")));
    let mut lines = BufReader::new(child.0.stdout.take().expect("it is piped")).split(b'\n');
    loop {
        // A child of the process may keep the pipe open after its end.
        let line = tokio::select! {
            biased;
            line = lines.next_segment() => line.ok().flatten(),
            _ = child.0.wait() => None,
        };
        let Some(line) = line else { return program::ending(&mut child.0, &mut last_words).await };
        // Something may print before the bridge has taken standard output for itself.
        let Ok(News { id, result, error }) = serde_json::from_slice(&line) else { continue };
        let progress = match (result, error) {
            (_, Some(why)) => Progress::Over(Err(Fault::Raised(printable(&why)))),
            (Some(result), _) => Progress::Over(Ok(result)),
            (None, None) => Progress::Started,
        };
        if let Some(call) = lock(calls).open.get(&id) {
            call.send_replace(progress);
        }
    }
}

impl Process {
    async fn start(launch: &Launch) -> Result<Self, LoadError> {
        let spawned = Command::from(launch.command()?).spawn();
        let mut child = spawned
            .map_err(|error| LoadError(format!("cannot start {}: {error}", launch.python)))?;
        let (lines, unsent) = mpsc::unbounded_channel();
        let process = Self { calls: Arc::default(), lines, stop: CancellationToken::new() };
        let ends_if_abandoned = process.stop.clone().drop_guard();
        // Call 0 stands for the start itself.
        let mut start = process.open(|_| launch.order("serve"));
        let feeding = feed(child.stdin.take().expect("it is piped"), unsent);
        let child = Terminator(child);
        let (calls, stop) = (process.calls.clone(), process.stop.clone());
        tokio::spawn(async move {
            let ending = tokio::select! {
                ending = listen(child, &calls) => ending,
                () = stop.run_until_cancelled(feeding).map(drop) => "was ended, since a call took too long".into(),
            };
            let mut calls = lock(&calls);
            calls.has_ended = true;
            for (id, call) in calls.open.drain() {
                call.send_modify(|progress| match progress {
                    Progress::Over(_) => {}
                    Progress::Queued if id > 0 => *progress = Progress::Over(Err(Fault::Unstarted)),
                    _ => *progress = Progress::Over(Err(Fault::Ended(ending.clone()))),
                });
            }
        });
        let late = |_| {
            LoadError(format!(
                "Python was still importing after {START_TIMEOUT:?}; look for code that waits at the top of the file"
            ))
        };
        timeout(START_TIMEOUT, start.outcome())
            .await
            .map_err(late)?
            .map_err(|fault| LoadError(fault.into_message()))?;
        ends_if_abandoned.disarm();
        Ok(process)
    }

    fn is_alive(&self) -> bool {
        !self.stop.is_cancelled() && !lock(&self.calls).has_ended
    }

    /// `line` is given the call's id.
    fn open(&self, line: impl FnOnce(u64) -> String) -> Call {
        let mut calls = lock(&self.calls);
        let id = calls.next_id;
        calls.next_id += 1;
        let ended = calls.has_ended.then_some(Progress::Over(Err(Fault::Unstarted)));
        let (sender, progress) = watch::channel(ended.unwrap_or(Progress::Queued));
        calls.open.insert(id, sender);
        self.lines.send(line(id)).ok();
        Call { id, progress, process: self.clone() }
    }
}

/// It is cancelled if it is dropped before its end.
pub(crate) struct Call {
    id: u64,
    progress: watch::Receiver<Progress>,
    process: Process,
}

impl Call {
    /// Waits until it has its turn, or is over.
    pub(crate) async fn turn(&mut self) {
        self.progress.wait_for(|progress| !matches!(progress, Progress::Queued)).await.ok();
    }

    pub(crate) async fn outcome(&mut self) -> Result<Value, Fault> {
        match self
            .progress
            .wait_for(|progress| matches!(progress, Progress::Over(_)))
            .await
            .as_deref()
        {
            Ok(Progress::Over(outcome)) => outcome.clone(),
            _ => Err(Fault::Unstarted),
        }
    }

    /// For code that hangs, which nothing else can stop.
    pub(crate) fn end_process(&self) {
        self.process.stop.cancel();
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        lock(&self.process.calls).open.remove(&self.id);
        if !matches!(*self.progress.borrow(), Progress::Over(_)) {
            self.process.lines.send(format!("{{\"id\":{},\"cancel\":true}}\n", self.id)).ok();
        }
    }
}

pub(crate) struct Bridge {
    launch: Launch,
    process: tokio::sync::Mutex<Option<Process>>,
}

impl Drop for Bridge {
    fn drop(&mut self) {
        self.process.get_mut().iter().for_each(|process| process.stop.cancel());
    }
}

impl Bridge {
    pub(crate) fn new(launch: Launch) -> Result<Self, LoadError> {
        launch.command()?;
        Ok(Self { launch, process: Default::default() })
    }

    async fn process(&self) -> Result<Process, LoadError> {
        let mut current = self.process.lock().await;
        match current.clone().filter(Process::is_alive) {
            Some(process) => Ok(process),
            None => Ok(current.insert(Process::start(&self.launch).await?).clone()),
        }
    }

    pub(crate) async fn start(&self) -> Result<(), LoadError> {
        self.process().await.map(drop)
    }

    /// `fields` are the request's, as JSON without its braces.
    pub(crate) async fn call(&self, fields: &str) -> Result<Call, String> {
        let process = self.process().await.map_err(|error| error.0)?;
        Ok(process.open(|id| format!("{{\"id\":{id},{fields}}}\n")))
    }
}
