//! One copy of a reward program, kept in step with its requests.

use std::io;
use std::time::{Duration, Instant};

use rollcage_text::{decode, printable};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::task::{JoinHandle, yield_now};
use tokio::time::sleep;

use super::answer::{Answer, parse};
use crate::program::{self, MAX_LINE_BYTES, relay};
use crate::tasks::Grade;

/// The shortest sleep. Most programs are back at their input sooner, so it is first spent awake.
const TICK: Duration = Duration::from_millis(1);
const SURPLUS: &str = "printed more than one line for a request; print all else to standard error";

/// Killed when dropped, with what it started.
pub(super) struct Process {
    child: Child,
    requests: ChildStdin,
    answers: BufReader<ChildStdout>,
    last_words: JoinHandle<String>,
    /// That of the latest request.
    request_id: u64,
    /// Once an answer has named its request, every later one must.
    repeats_ids: bool,
}

/// Whether a pipe holds bytes. Only Linux tells the end that writes.
#[cfg(unix)]
fn has_unread(pipe: &impl std::os::fd::AsFd) -> bool {
    rustix::io::ioctl_fionread(pipe).is_ok_and(|bytes| bytes > 0)
}

#[cfg(not(unix))]
fn has_unread<T>(_: &T) -> bool {
    false
}

#[cfg(unix)]
impl Drop for Process {
    fn drop(&mut self) {
        use rustix::process::{Pid, Signal, kill_process_group};
        if let Some(group) = self.child.id().and_then(|id| Pid::from_raw(id as i32)) {
            kill_process_group(group, Signal::KILL).ok();
        }
    }
}

impl Process {
    pub(super) fn start(words: &[String]) -> io::Result<Self> {
        let mut command = Command::from(program::command(words));
        command.kill_on_drop(true);
        let mut child = command.spawn()?;
        Ok(Self {
            requests: child.stdin.take().expect("it is piped"),
            answers: BufReader::new(child.stdout.take().expect("it is piped")),
            last_words: tokio::spawn(relay(child.stderr.take().expect("it is piped"))),
            child,
            request_id: 0,
            repeats_ids: false,
        })
    }

    pub(super) fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    /// `fields` are the request's, as JSON. The inner error is the program's own refusal to score.
    /// After an outer one, it is out of step.
    pub(super) async fn ask(&mut self, fields: &str) -> Result<Result<Grade, String>, String> {
        self.require_silence().await?;
        self.request_id += 1;
        let request = format!("{{{fields},\"request_id\":{}}}\n", self.request_id);
        // A program that has ended is told apart by what it printed, or failed to print.
        self.requests.write_all(request.as_bytes()).await.ok();
        let answer = self.read_answer().await?;
        match answer.request_id {
            Some(id) if id == self.request_id => self.repeats_ids = true,
            None if !self.repeats_ids => self.wait_until_it_reads_on().await?,
            _ => return Err(SURPLUS.into()),
        }
        self.require_silence().await?;
        Ok(answer.grade)
    }

    async fn read_answer(&mut self) -> Result<Answer, String> {
        let mut line = Vec::new();
        let mut answers = (&mut self.answers).take(MAX_LINE_BYTES);
        while line.trim_ascii().is_empty() {
            if !matches!(answers.read_until(b'\n', &mut line).await, Ok(1..)) {
                return Err(self.ending().await);
            }
        }
        let line = decode(line.trim_ascii())
            .map_err(|_| "printed a line that is not UTF-8; make it print UTF-8")?;
        parse(&line).ok_or_else(|| {
            format!(
                "printed `{:.100}`; print one line such as {{\"reward\": 1}} for each request, and all else to standard error",
                printable(&line)
            )
        })
    }

    async fn ending(&mut self) -> String {
        program::ending(&mut self.child, &mut self.last_words).await
    }

    /// Sends a space, as the start of the next request. When the program has taken it, it has
    /// printed all that it will for this one, however late a surplus line came.
    async fn wait_until_it_reads_on(&mut self) -> Result<(), String> {
        // Otherwise one read could take the request and the space together.
        self.wait_until_input_is_read().await?;
        self.requests.write_all(b" ").await.ok();
        self.wait_until_input_is_read().await
    }

    async fn wait_until_input_is_read(&mut self) -> Result<(), String> {
        let start = Instant::now();
        while has_unread(&self.requests) && self.is_running() {
            self.require_silence().await?;
            if start.elapsed() < TICK / 4 {
                yield_now().await;
            } else {
                sleep(TICK).await;
            }
        }
        Ok(())
    }

    /// Fails if anything but blank lines has been printed and not yet read.
    async fn require_silence(&mut self) -> Result<(), String> {
        while !self.answers.buffer().is_empty() || has_unread(self.answers.get_ref()) {
            let printed = self.answers.fill_buf().await.map_err(|error| error.to_string())?;
            if !printed.trim_ascii().is_empty() {
                return Err(SURPLUS.into());
            }
            let length = printed.len();
            self.answers.consume(length);
        }
        Ok(())
    }
}
